"""What an objective that takes its own steps may ask of the trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ane_train.data import Batch
from ane_train.inference.samples import Samples
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.schedule import Counters


class Learner(Protocol):
    """`Trainer` has these members, and describes them."""

    model: Model
    ranks: Ranks
    options: Options
    samples: Samples
    steps_done: int

    @property
    def counters(self) -> Counters: ...

    def step_over(
        self,
        batches: Sequence[Batch],
        count: int,
        metrics: Mapping[str, float],
        before_update: Callable[[], None],
    ) -> None: ...
