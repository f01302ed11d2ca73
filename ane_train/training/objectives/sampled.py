"""What the objectives share whose replies the model writes as it trains."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ane_train.data import Batch, Dataset
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.prompts import Prompt, Prompts
from ane_train.data.rows.replies import Written, reply_batches
from ane_train.options import Options
from ane_train.training.learner import Learner
from ane_train.training.losses import Score
from ane_train.training.objectives.base import Arrays, Objective, Scorer
from ane_train.training.rollouts import Group, Rollouts

SAMPLING_OPTIONS = ("group_size", "prompts_per_step", "max_tokens", "temperature", "sample_on")


@dataclass(frozen=True)
class Lesson:
    """What one step learns from."""

    batches: list[Batch]
    """This rank's, from `own_batches`."""
    count: int
    """How many things the loss is a mean over, on all ranks. Replies that need no pass count too."""
    metrics: dict[str, float] = field(default_factory=dict)


class SampledObjective(Objective):
    """Takes steps of any number of passes, on replies that are drawn for each.

    The `options` of its methods are the run's, which the data has settled further than the trainer's.
    """

    def __init__(self, scorer: Scorer, options: Options) -> None:
        super().__init__(scorer, options)
        self.rollouts = Rollouts()

    @classmethod
    def writes_replies(cls, options: Options) -> bool:
        return True

    def begin(self, dataset: Dataset, options: Options) -> None:
        """Checks the data, before a run's first step in this process."""

    def take_step(self, trainer: Learner, prompts: Prompts, options: Options) -> list[Group]:
        """Samples, learns and updates, and gives what was sampled."""
        with self.rollouts.of_step(trainer, prompts, options) as groups:
            lesson = self.lesson(trainer, groups, options)
            trainer.step_over(lesson.batches, lesson.count, lesson.metrics, self.rollouts.wait)
        return groups

    @abstractmethod
    def lesson(self, trainer: Learner, groups: list[Group], options: Options) -> Lesson:
        """Makes the batches of a step from all ranks' groups."""

    @abstractmethod
    def held_out_score(self, trainer: Learner, prompts: Sequence[Prompt], options: Options) -> Score:
        """Gives the validation's score, which must be the same on every rank."""

    def dead_end(self, options: Options, is_last_step: bool) -> str | None:
        """Says why more steps would teach nothing, if so. It raises if none has taught anything."""
        return None

    def state(self) -> Arrays:
        return self.rollouts.state()

    def restore(self, state: Arrays) -> None:
        self.rollouts.restore(state)


def own_batches(trainer: Learner, replies: Sequence[Written]) -> list[Batch]:
    """Lays out all ranks' replies, and gives this rank's share. Every rank gets as many batches."""
    options, ranks = trainer.options, trainer.ranks
    packing = Packing.of(options.pack, options.share_prefixes)
    batches = list(reply_batches(replies, options.batch_size, options.seq_len, packing))
    own = batches[ranks.rank :: ranks.size]
    if len(own) * ranks.size < len(batches):
        last = batches[-1]
        no_targets = np.zeros_like(last.full_mask)
        own.append(Batch(last.tokens, no_targets, last.segments, arrays=last.arrays, parents=last.parents))
    return own
