"""Train and fine-tune Llama- and Qwen-style transformers on the Apple Neural Engine."""

from ane_train.device import compile
from ane_train.errors import CompileBudgetError, DeviceError, Error
from ane_train.formats import load
from ane_train.inference import Generator, generate
from ane_train.mil import Graph, Source, build, check_source
from ane_train.model import Model
from ane_train.runs.callbacks import Callback
from ane_train.training import Trainer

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
    "generate",
    "load",
]
