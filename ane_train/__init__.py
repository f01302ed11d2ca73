"""Train and fine-tune Llama- and Qwen-style transformers on the Apple Neural Engine."""

import logging as _logging
from importlib import import_module as _import_module
from importlib.util import find_spec as _find_spec
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ane_train.support.checkout import find_native_modules as _find_native_modules
from ane_train.support.interrupts import held_for_imports as _held_for_imports
from ane_train.support.version import __version__ as __version__
from ane_train.support.wording import spell_out as _spell_out

_find_native_modules(__path__)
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
    "embed",
    "evaluate",
    "finetune",
    "generate",
    "load",
    "predict",
]

# Each is imported when it is first used, so that a command pays only for what it needs.
_NAMES_IN = {
    "runs.finetune": ("finetune",),
    "device": ("compile",),
    "support.errors": ("CompileBudgetError", "DeviceError", "Error"),
    "formats": ("load",),
    "inference": ("Generator", "generate"),
    "mil": ("Graph", "Source", "build", "check_source"),
    "model": ("Model",),
    "runs.callbacks": ("Callback",),
    "runs.embedding": ("embed",),
    "runs.scoring.evaluation": ("evaluate",),
    "runs.prediction": ("predict",),
    "runs.trainer": ("Trainer",),
}

if _TYPE_CHECKING:
    from ane_train.device import compile
    from ane_train.formats import load
    from ane_train.inference import Generator, generate
    from ane_train.mil import Graph, Source, build, check_source
    from ane_train.model import Model
    from ane_train.runs.callbacks import Callback
    from ane_train.runs.embedding import embed
    from ane_train.runs.finetune import finetune
    from ane_train.runs.prediction import predict
    from ane_train.runs.scoring.evaluation import evaluate
    from ane_train.runs.trainer import Trainer
    from ane_train.support.errors import CompileBudgetError, DeviceError, Error
else:

    def __getattr__(name: str) -> object:
        """A name of `__all__`, or a subpackage, as in `ane_train.formats.export`."""
        home = next((module for module, names in _NAMES_IN.items() if name in names), None)
        if not home and not (name.isidentifier() and _find_spec(f"{__name__}.{name}")):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with _held_for_imports():
            module = _import_module(f"{__name__}.{home or name}")
        return globals().setdefault(name, getattr(module, name) if home else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
