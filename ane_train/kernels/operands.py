"""The tensors that cross a kernel's boundary, each with its shape, scale, limit and typical values."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from ane_train import mil
from ane_train.kernels.spec import Spec, aligned
from ane_train.model.layers import Value

LARGEST_HALF = float(np.finfo(np.float16).max)

MATMUL_LIMIT = min(chip.matmul_limit for chip in mil.CHIPS.values())

ALARM = MATMUL_LIMIT / 2
"""The limit of a value whose scale the host steers. So high a peak may hide a sum that overflowed."""

LARGEST_WEIGHT = min(chip.slice_clip for chip in mil.CHIPS.values() if chip.slice_clip)
"""M1 to M3 turn anything larger into inf when it is sliced out of a packed input."""

GRADIENT_RMS = 32.0
"""The usual size of a gradient that carries the loss scale."""

Distribution = Callable[[np.ndarray], np.ndarray]
"""Turns standard normal noise, [rows, columns], into the values of a healthy run."""


class Role(Enum):
    ACTIVATION = "changes with every batch"
    PARAMETER = "belongs to the model, and is staged again after an update"
    STATE = "belongs to a layer, and stays from one pass to the next"
    SCALE = "one number that the host sets to keep values inside fp16's range"


class Scale(Enum):
    """The power of two that a value on the device has been multiplied by."""

    NONE = "none"
    OUTPUT = "its branch's output scale"
    LOSS = "its branch's loss scale"
    DW = "its weight's dW scale"


TARGET_PEAKS = {Scale.OUTPUT: 2.0**12, Scale.LOSS: 2.0**10, Scale.DW: 2.0**10}
"""Each scale is steered so that the largest value that carries it lies just under this."""


@dataclass
class Positions:
    """Where the columns of a pass lie in their sequence."""

    of_columns: np.ndarray
    """Each column's position.

    In training it is 0 where a row or an example begins. No column may see past that.
    """
    count: int
    """The leading columns that hold tokens of their own."""
    slots: slice | np.ndarray | None = None
    """Where in generation's KV cache those columns go. If not given, at its start."""
    of_slots: np.ndarray | None = None
    """[columns, slots]: the position of each slot in each column's sequence. Sequences share the cache, and
    one that is another's lies far in the future. If not given, one sequence fills the cache in order."""
    is_long: np.ndarray | bool = False
    """Whether LongRoPE takes its long factors, for each column's sequence or for all."""
    ends: np.ndarray | None = None
    """In an encoder, and in rows that branch: the place in its row before which all that see a column lie."""
    types: np.ndarray | None = None
    """Each column's token type, for a model that has them. If not given, all are 0."""
    is_seen: np.ndarray | None = None
    """In a model with experts: whether a target that counts sees the column. All others are padding."""

    def routed_columns(self) -> np.ndarray:
        return np.arange(self.count) if self.is_seen is None else np.flatnonzero(self.is_seen)

    def hidden(self, first: int, queries: np.ndarray, keys: np.ndarray, window: int | None) -> np.ndarray:
        """Marks the keys that each query may not see, in the branching row that begins at column `first`."""
        assert self.ends is not None
        hidden: np.ndarray = (keys > queries[:, None]) | (queries[:, None] >= self.ends[first + keys])
        if window:
            hidden |= self.of_columns[first + queries][:, None] - self.of_columns[first + keys] >= window
        return hidden


@dataclass(frozen=True, kw_only=True)
class Operand:
    """A named tensor. Matrices are [1, rows, 1, columns]."""

    name: str
    role: Role
    shape: tuple[int, ...]
    limit: float
    """A magnitude from here up counts as an overflow."""
    typical: Distribution = field(compare=False, repr=False)
    scale: Scale = Scale.NONE
    padding: int = 0
    """The last rows, which are zero."""
    can_bake: bool = False
    """Whether it becomes a constant of the program when weights are baked."""
    is_transposed: bool = False
    """Whether it is a projection's weight that lies as [in, out]."""
    repeats: bool = False
    """Whether it is a vector, which the host writes into every column."""
    from_positions: Callable[[Positions], np.ndarray] | None = field(default=None, compare=False, repr=False)
    """Makes its values, if it is an input that the host works out before each pass."""

    def __post_init__(self) -> None:
        if not 0 < self.limit < math.inf:
            raise ValueError(f"{self.name} states no limit, so its overflows would go unseen")

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        """The rows that hold numbers of the model."""
        return self.rows - self.padding

    def gradient(self, suffix: str = "") -> Operand:
        typical = normal(GRADIENT_RMS)
        name = f"d_{self.name}{suffix}"
        return dataclasses.replace(self, name=name, limit=ALARM, typical=typical, scale=Scale.LOSS)


def normal(deviation: float = 1.0, mean: float = 0.0) -> Distribution:
    return lambda noise: mean + deviation * noise


def channels(value: Value) -> int:
    """Gives a value's width on the device. Heads are never padded, or they would not line up."""
    return value.width if value.head_size else aligned(value.width)


def activation(
    spec: Spec, value: Value, limit: float, typical: Distribution | None = None, scale: Scale = Scale.NONE
) -> Operand:
    return Operand(
        name=value.name,
        role=Role.ACTIVATION,
        shape=(1, channels(value), 1, spec.tokens),
        limit=limit,
        typical=typical or normal(),
        scale=scale,
        padding=channels(value) - value.width,
    )


def parameter(path: str, rows: int, columns: int, typical: Distribution, can_bake: bool = True) -> Operand:
    shape, role = (1, rows, 1, columns), Role.PARAMETER
    return Operand(
        name=path, role=role, shape=shape, limit=LARGEST_WEIGHT, typical=typical, can_bake=can_bake
    )


def repeated(vector: Operand) -> Operand:
    """Gives a vector's operand as a kernel reads it, repeated in every column.

    No published program slices a width of 1, and a port's row has the room.
    """

    def typical(noise: np.ndarray) -> np.ndarray:
        return np.repeat(vector.typical(noise[:, :1]), noise.shape[1], axis=1)

    return dataclasses.replace(vector, shape=(1, vector.rows, 1, aligned(1)), typical=typical, repeats=True)


def scale_operand(spec: Spec, name: str, size: float = 1.0, scale: Scale = Scale.NONE) -> Operand:
    """Makes the operand for one number that the host sets.

    It is repeated for each token: a row is the broadcast that hardware is known to take.
    """

    def typical(noise: np.ndarray) -> np.ndarray:
        return np.full_like(noise, size / (1 + abs(noise[0, 0])))

    return Operand(
        name=name,
        role=Role.SCALE,
        shape=(1, 1, 1, spec.tokens),
        limit=LARGEST_HALF,
        typical=typical,
        scale=scale,
    )
