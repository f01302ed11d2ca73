"""Training: the Trainer and its optimizer, the loop, checkpoints and what a run records."""

from ane_train.parallel.ranks import Ranks
from ane_train.planning.options import Options
from ane_train.training.callbacks import Callback
from ane_train.training.evaluator import Evaluator
from ane_train.training.trainer import StepReport, Trainer, TrainerState

__all__ = ["Callback", "Evaluator", "Options", "Ranks", "StepReport", "Trainer", "TrainerState"]
