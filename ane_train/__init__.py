"""Train and fine-tune Llama- and Qwen-style transformers on the Apple Neural Engine."""

import logging as _logging

from ane_train.checkout import find_native_modules as _find_native_modules
from ane_train.interrupts import held_for_imports as _held_for_imports
from ane_train.printable import spell_out as _spell_out

with _held_for_imports():
    _find_native_modules(__path__)

    from ane_train.cli.train_setup import finetune
    from ane_train.device import compile
    from ane_train.errors import CompileBudgetError, DeviceError, Error
    from ane_train.formats import load
    from ane_train.inference import Generator, generate
    from ane_train.mil import Graph, Source, build, check_source
    from ane_train.model import Model
    from ane_train.runs.callbacks import Callback
    from ane_train.training import Trainer

_logging.getLogger("ane_train").addFilter(_spell_out)

__all__ = [
    "Callback",
    "CompileBudgetError",
    "DeviceError",
    "Error",
    "Generator",
    "Graph",
    "Model",
    "Source",
    "Trainer",
    "build",
    "check_source",
    "compile",
    "finetune",
    "generate",
    "load",
]
