"""Rounds rows of weights to codes of a few bits, with a scale and a bias for each group of a row.

A fine-tune may change a weight by a hundredth of a step. If the base already lies on the grid, rounding to
the nearest code undoes all such changes. Stochastic rounding goes up or down in proportion to the distance,
so a few weights move by a whole step and each sum over a row keeps its change.
"""

from dataclasses import dataclass, replace

import numpy as np

from ane_train.model.quantized import QuantizedWeight, arrays_of, quantize

_PACK = 8  # So many codes fill whole bytes, whatever their bits.
_CACHED_VALUES = 1 << 17  # The many passes over so few stay in the processor's cache.
SYMMETRIC_ZERO = 128


@dataclass(frozen=True)
class Codes:
    """A kind of codes. Symmetric ones have 8 bits and no bias of their own, as in GGUF's Q8_0."""

    bits: int
    group_size: int
    is_symmetric: bool = False

    @property
    def last(self) -> int:
        return (1 << self.bits) - 1

    def can_hold(self, weight: QuantizedWeight) -> bool:
        """Says whether these codes can have every value of that weight's grid."""
        return not self.is_symmetric and weight.bits <= self.bits and weight.group_size % self.group_size == 0


def rounded(values: np.ndarray, kind: Codes, dtype: np.dtype, chance: np.ndarray | None) -> QuantizedWeight:
    """Fits a grid to each group. With `chance`, uniform in [0, 1), the rounding is stochastic."""
    if chance is None and not kind.is_symmetric and kind.bits in (4, 8):
        weight = quantize(values, kind.bits, kind.group_size)
        return replace(weight, scales=weight.scales.astype(dtype), biases=weight.biases.astype(dtype))
    groups = values.reshape(len(values), -1, kind.group_size)
    if chance is not None:
        chance = chance.reshape(groups.shape)
    fit = _symmetric if kind.is_symmetric else _affine
    return _packed(*fit(groups, kind, dtype, chance), kind.bits)


def rounded_on_grid(
    values: np.ndarray, base: QuantizedWeight, kind: Codes, dtype: np.dtype, chance: np.ndarray
) -> QuantizedWeight:
    """Rounds stochastically on the base's grid, which more bits make finer. An unchanged value is exact.

    A group that has grown out of its grid gets a new one, as do the rows that the base lacks.
    """
    step = max(1, _CACHED_VALUES // values.shape[1])
    bands = (slice(first, first + step) for first in range(0, len(values), step))
    parts = [arrays_of(_on_grid(values[rows], base[rows], kind, dtype, chance[rows])) for rows in bands]
    codes, scales, biases = map(np.concatenate, zip(*parts, strict=True))
    return QuantizedWeight(codes, scales, biases, kind.bits)


def _on_grid(
    values: np.ndarray, base: QuantizedWeight, kind: Codes, dtype: np.dtype, chance: np.ndarray
) -> QuantizedWeight:
    if not len(base):
        return rounded(values, kind, dtype, chance)
    known, finer = len(base), 1 << (kind.bits - base.bits)
    repeats = base.group_size // kind.group_size
    shape = (len(values), values.shape[1] // kind.group_size, kind.group_size)
    scales, biases = np.zeros((2, *shape[:2]), dtype)
    scales[:known] = np.repeat(base.scales.astype(np.float32) / finer, repeats, axis=1)
    biases[:known] = np.repeat(base.biases.astype(np.float32), repeats, axis=1)
    steps = scales.astype(np.float32)
    grid = QuantizedWeight(base.codes, steps[:known] * finer, biases[:known].astype(np.float32), base.bits)

    moves = values.reshape(shape).copy()
    moves[:known] -= np.asarray(grid).reshape(known, *shape[1:])
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        moves /= steps[..., None]
    codes = np.zeros(shape, np.uint8)
    codes[:known] = unpack(base).reshape(known, *shape[1:]) * np.uint8(finer)
    places = codes + moves
    places -= np.float32(kind.last / 2)
    is_inside = np.abs(places, out=places) <= (kind.last + 1) / 2
    outgrown = np.zeros(shape[:2], bool) if is_inside.all() else ~is_inside.all(axis=2)
    moves[outgrown] = 0
    moves += (chance := chance.reshape(shape))
    codes = np.clip(np.add(np.floor(moves, out=moves), codes, out=moves), 0, kind.last).astype(np.uint8)
    if outgrown.any():
        refitted = _affine(values.reshape(shape)[outgrown], kind, dtype, chance[outgrown])
        codes[outgrown], scales[outgrown], biases[outgrown] = refitted
    return _packed(codes, scales, biases, kind.bits)


def unpack(weight: QuantizedWeight) -> np.ndarray:
    """Gives a byte for each code, in the weight's shape."""
    stored, bits = np.ascontiguousarray(weight.codes).view(np.uint8), weight.bits
    if bits == 8:
        return stored
    if bits == 4:
        pairs = stored.astype("<u2")
        return ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    packs = np.zeros((weight.size // _PACK, _PACK), np.uint8)
    packs[:, :bits] = stored.reshape(-1, bits)
    shifted = packs.view("<u8") >> np.arange(0, _PACK * bits, bits, dtype=np.uint64)
    return (shifted.astype(np.uint8) & ((1 << bits) - 1)).reshape(weight.shape)


def _packed(codes: np.ndarray, scales: np.ndarray, biases: np.ndarray, bits: int) -> QuantizedWeight:
    if bits == 4:
        pairs = codes.view("<u2")
        codes = (pairs | pairs >> 4).astype(np.uint8)
    elif bits != 8:
        packs = codes.reshape(-1, _PACK)
        words = np.zeros((len(packs), 1), "<u8")
        for place in range(_PACK):
            words[:, 0] |= packs[:, place].astype("<u8") << np.uint64(place * bits)
        codes = np.ascontiguousarray(words.view(np.uint8)[:, :bits])
    return QuantizedWeight(codes.reshape(len(scales), -1).view(np.uint32), scales, biases, bits)


def _affine(
    groups: np.ndarray, kind: Codes, dtype: np.dtype, chance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Spans each group from its least value to its largest, with the scale and bias as they are stored."""
    biases = groups.min(axis=-1).astype(dtype)
    places = groups - biases.astype(np.float32)[..., None]
    scales = (places.max(axis=-1) / kind.last).astype(dtype)
    places *= _inverse(scales)
    places += np.float32(0.5) if chance is None else chance
    return np.clip(places, 0, kind.last, out=places).astype(np.uint8), scales, biases


def _symmetric(
    groups: np.ndarray, kind: Codes, dtype: np.dtype, chance: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rounds as llama.cpp does. The bias only moves the codes to zero, and needs fp32 to do so exactly."""
    reach = kind.last - SYMMETRIC_ZERO
    exact = np.abs(groups).max(axis=-1) / np.float32(reach)
    scales = exact.astype(dtype).astype(np.float32)
    if chance is None:
        places = groups * _inverse(exact)
        steps = np.trunc(places + np.copysign(np.float32(0.5), places))
    else:
        steps = np.floor(groups * _inverse(scales) + chance)
    codes = (np.clip(steps, -reach, reach, out=steps) + SYMMETRIC_ZERO).astype(np.uint8)
    return codes, scales, scales * np.float32(-SYMMETRIC_ZERO)


def _inverse(scales: np.ndarray) -> np.ndarray:
    wide = scales.astype(np.float32)[..., None]
    return np.divide(1, wide, out=np.zeros_like(wide), where=np.abs(wide) > np.finfo(np.float32).tiny)
