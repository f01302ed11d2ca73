"""RoPE's frequencies, and how config.json spells them."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ane_train.checks import POSITIVE
from ane_train.errors import Error


@dataclass(frozen=True)
class RopeScaling:
    """Slows RoPE down by `factor`: "linear" for every frequency, "llama3" for the low ones."""

    rope_type: str
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        if self.rope_type not in ("linear", "llama3"):
            raise Error(f"rope_type {self.rope_type!r:.60} is not implemented; 'linear' and 'llama3' are")
        for field in dataclasses.fields(self)[1:]:
            POSITIVE.check(f"the RoPE scaling's {field.name}", getattr(self, field.name))
        if self.high_freq_factor <= self.low_freq_factor:
            raise Error("the RoPE scaling's high_freq_factor must be above its low_freq_factor")

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        slowed = frequencies / self.factor
        if self.rope_type == "linear":
            return slowed
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * slowed

    def to_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("rope_type", *_scaling_keys(self.rope_type))}


@dataclass(frozen=True)
class Rotation:
    """How far RoPE turns a head of `size` channels at each position."""

    size: int
    theta: float
    scaling: RopeScaling | None = None

    def frequencies(self) -> np.ndarray:
        """Radians per position, in float64; frequency i turns channels i and i + size/2."""
        frequencies = float(self.theta) ** (-np.arange(0, self.size, 2) / self.size)
        return self.scaling.apply(frequencies) if self.scaling else frequencies

    def tables(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Cosines and sines, [size, positions]."""
        angles = np.outer(np.tile(self.frequencies(), 2), positions.astype(np.float64))
        return np.cos(angles), np.sin(angles)


def not_implemented(name: str, value: object) -> Error:
    return Error(f"{name} = {json.dumps(value):.100} is not implemented")


def read_rope(key: str, settings: Any, theta: Any) -> tuple[float, RopeScaling | None]:
    """The base and the scaling in what config.json has under `key`; `theta` is the base if it names none."""
    if not isinstance(settings or {}, Mapping):
        raise not_implemented(key, settings)
    rope = {name: value for name, value in (settings or {}).items() if value is not None}
    theta = rope.pop("rope_theta", theta)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise Error(f"{key}: rope_type {kind!r:.60} is not implemented; 'linear' and 'llama3' are")
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise not_implemented(f"{key}.partial_rotary_factor", share)
    needed = _scaling_keys(kind)
    for name in needed:
        if name not in rope:
            raise Error(f"{key}.{name} is missing")
    for name in rope:
        if name not in (*needed, "original_max_position_embeddings"):
            raise not_implemented(f"{key}.{name}", rope[name])
    return theta, RopeScaling(kind, **{name: rope[name] for name in needed}) if needed else None


def _scaling_keys(kind: str) -> list[str]:
    every = [field.name for field in dataclasses.fields(RopeScaling)[1:]]
    return {"default": [], "linear": ["factor"], "llama3": every}[kind]
