"""No kernel runs on a Neural Engine before it has matched the emulator there.

The hardware can report success and return wrong numbers, and its compiler refuses programs without a reason.
"""

from ane_train.selftest.cases import function_name
from ane_train.selftest.comparison import TOLERANCE, SelfTestError, WrongNumbersError, relative_error
from ane_train.selftest.form_search import FailedForms, FormSearch
from ane_train.selftest.verifier import Structure, Verifier, structure_key

__all__ = [
    "TOLERANCE",
    "FailedForms",
    "FormSearch",
    "SelfTestError",
    "Structure",
    "Verifier",
    "WrongNumbersError",
    "function_name",
    "relative_error",
    "structure_key",
]
