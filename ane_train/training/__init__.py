"""Training: options, forward and backward, the optimizer, checkpoints and the loop."""

from ane_train.training.callbacks import Callback
from ane_train.training.evaluator import Evaluator
from ane_train.training.options import Options
from ane_train.training.ranks import Ranks
from ane_train.training.trainer import StepReport, Trainer, TrainerState

__all__ = ["Callback", "Evaluator", "Options", "Ranks", "StepReport", "Trainer", "TrainerState"]
