"""What a run optimises. Each objective is one file, and one line here."""

from ane_train.options import Options
from ane_train.training.objectives.base import Objective, Scorer
from ane_train.training.objectives.classify import Classify
from ane_train.training.objectives.contrastive import Contrastive
from ane_train.training.objectives.distil import Distil
from ane_train.training.objectives.dpo import Dpo
from ane_train.training.objectives.grpo import Grpo
from ane_train.training.objectives.orpo import Orpo
from ane_train.training.objectives.regress import Regress
from ane_train.training.objectives.reward import Reward
from ane_train.training.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {
    "sft": Sft,
    "dpo": Dpo,
    "orpo": Orpo,
    "grpo": Grpo,
    "distill": Distil,
    "classify": Classify,
    "regress": Regress,
    "reward": Reward,
    "contrastive": Contrastive,
}
"""By their names in `--loss`. For `auto`, the first that takes the data's kind of record is used."""


def named_objective(options: Options) -> str:
    """Gives the objective that `--loss` or another option asks for, or "auto" if the data is to decide."""
    if options.loss != "auto":
        return options.loss
    asked = (name for name, kind in OBJECTIVES.items() if kind.chosen_by and getattr(options, kind.chosen_by))
    return next(asked, "auto")


def objective_name(asked: str, paired: bool) -> str:
    """Gives the objective that `--loss` names, or for `auto` the one that suits the data."""
    if asked != "auto":
        return asked
    return next(name for name, kind in OBJECTIVES.items() if kind.takes_pairs == paired)


def may_take_pairs(asked: str) -> bool:
    """Tells whether preference records are to be read as pairs, and not as their chosen reply alone."""
    return asked == "auto" or OBJECTIVES[asked].takes_pairs


def writes_replies(options: Options) -> bool:
    """Tells whether the model is to write the replies that it trains on."""
    return OBJECTIVES[objective_name(named_objective(options), paired=False)].writes_replies(options)


__all__ = [
    "OBJECTIVES",
    "Objective",
    "Scorer",
    "may_take_pairs",
    "named_objective",
    "objective_name",
    "writes_replies",
]
