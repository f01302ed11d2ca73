"""The numbers and switches that decide a model's mathematics, under the names that transformers uses."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ane_train.model.pooling import Pooling
from ane_train.model.rope import RopeScaling
from ane_train.support.checks import POSITIVE, integer
from ane_train.support.errors import Error

MOST_LAYERS = 1 << 10

# Far above any published model; they keep a damaged file from sizing a loop or a table.
_LARGEST = {
    "hidden_size": 1 << 17,
    "intermediate_size": 1 << 20,
    "num_hidden_layers": MOST_LAYERS,
    "num_attention_heads": 1 << 12,
    "num_key_value_heads": 1 << 12,
    "head_dim": 1 << 12,
    "vocab_size": 1 << 24,
    "max_position_embeddings": 1 << 27,
}


class OwnSettings(Mapping[str, Any]):
    """The settings that only one architecture has, as JSON values. They can be hashed, and never change."""

    def __init__(self, settings: Mapping[str, Any] | None = None) -> None:
        self._text = json.dumps(dict(settings or {}), sort_keys=True)
        self._settings: dict[str, Any] = json.loads(self._text)

    def __getitem__(self, name: str) -> Any:
        return self._settings[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings)

    def __len__(self) -> int:
        return len(self._settings)

    def __hash__(self) -> int:
        return hash(frozenset(self._settings))

    def __repr__(self) -> str:
        return self._text


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """What an architecture reads as it describes a layer. `ModelConfig` adds all that follows from it."""

    model_type: str = "llama"
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    residual_scale: float = 1.0  # multiplies the output of each attention and feed-forward branch
    own: OwnSettings = field(default_factory=OwnSettings)
    pooling: Pooling | None = None  # A language model has none.

    def __post_init__(self) -> None:
        object.__setattr__(self, "own", OwnSettings(self.own))
        for name, largest in _LARGEST.items():
            object.__setattr__(self, name, integer(1, largest).check(name, getattr(self, name)))
        for name in ("rms_norm_eps", "rope_theta", "residual_scale"):
            POSITIVE.check(name, getattr(self, name))
        for name in ("tie_word_embeddings", "qkv_bias", "qk_norm"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be true or false, not {getattr(self, name)!r:.60}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise Error(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise Error(f"head_dim must be even, because RoPE turns pairs of channels; it is {self.head_dim}")
