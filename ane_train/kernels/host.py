"""Work between kernels that needs more than surfaces: parameters, a state, or another layer's values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from ane_train.kernels.builder import HostFragment
from ane_train.kernels.operands import Positions


class Host(Protocol):
    """What the host holds for one branch of one layer. Its arrays are fp32 and carry no scale."""

    def parameter(self, path: str) -> np.ndarray:
        """As a matrix."""

    def add_gradient(self, path: str, scaled: np.ndarray) -> None:
        """Takes it at the branch's loss scale."""

    def loss_scale(self) -> float: ...

    def shared(self, name: str) -> np.ndarray:
        """A value that passes between layers, [width, tokens]."""

    def shared_gradient(self, name: str) -> np.ndarray | None:
        """None if nothing that makes the value learns."""

    def states(self) -> dict[int, Any] | None:
        """In generation: the layer's recurrent state, by the position that it has reached."""


class Place(IntEnum):
    """In its branch's pass. At either end, work cuts no program in two."""

    FIRST = -1
    HERE = 0
    LAST = 1


@dataclass(frozen=True)
class LayerWork(HostFragment):
    """One whose `run` is also given the `Host`."""

    run: Callable[[Positions, Sequence[np.ndarray], Host], object]  # type: ignore[assignment]
    flops: int = 0
    place: Place = Place.HERE
