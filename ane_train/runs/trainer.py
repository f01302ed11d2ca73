"""What a run needs of the trainer that takes its steps."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ane_train.data import Batch
from ane_train.device import Device
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.schedule import Counters


@dataclass(frozen=True)
class StepReport:
    """What the last step did."""

    step: int
    loss: float
    lr: float
    tokens: int
    updated: bool
    skipped: bool
    grad_norm: float | None
    loss_scale: float
    scale_at_floor: bool
    ahead: int = 0
    """Later steps that have shared its dispatches, and so are done but for their turn."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Besides the loss, such as the reward margin of preference pairs."""


@dataclass(frozen=True)
class TrainerState:
    """All but the weights that it takes to go on exactly. The arrays are views, valid until the next step."""

    arrays: dict[str, np.ndarray]
    values: dict[str, Any]


class Trainer(Protocol):
    """`ane_train.Trainer` is one, and says what each member means."""

    model: Model
    options: Options
    resolved_options: Options
    device: Device
    ranks: Ranks
    steps_done: int
    skipped_updates: int
    last: StepReport | None

    @property
    def updates(self) -> int: ...

    @property
    def counters(self) -> Counters: ...

    @property
    def phase_seconds(self) -> dict[str, float]: ...

    def step(
        self, tokens: np.ndarray | Batch, mask: np.ndarray | None = ..., *, ahead: Iterable[Batch] = ...
    ) -> float: ...

    def evaluate(self, tokens: np.ndarray, mask: np.ndarray | None = ...) -> tuple[float, int]: ...

    def measure(self, tokens: Batch) -> tuple[dict[str, float], int]: ...

    def reply_logprobs(self, batches: Iterable[Batch]) -> list[np.ndarray]: ...

    def evaluating(self) -> AbstractContextManager[None]: ...

    def sample(self, prompt: str | list[int], max_tokens: int = ...) -> str: ...

    def state(self) -> TrainerState: ...

    def restore(self, state: TrainerState) -> None: ...


def is_plain(batch: Batch) -> bool:
    """Whether tokens and a mask say it all. A run then gives just those, which a subclass may expect."""
    return batch.segments is None and not batch.paired
