"""SmolLM3: Llama's layer, of which every fourth has no RoPE."""

from __future__ import annotations

from typing import Any, ClassVar

from ane_train.model.architectures.llama import Llama
from ane_train.model.architectures.settings import Settings, by_layer, count, read_by_layer
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Value
from ane_train.model.rope import not_implemented

USES_ROPE = "no_rope_layers"
"""Despite its name, 1 marks a layer that has RoPE."""


class SmolLM3(Llama):
    model_type = "smollm3"
    title = "SmolLM3"
    transformers_class = "SmolLM3ForCausalLM"
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
    }
    handled = ("sliding_window",)  # only use_sliding_window turns it on
    example: ClassVar[Settings] = {"no_rope_layer_interval": 2}

    def queries(self, b: LayerBuilder, c: Hyperparameters, index: int, q: Value) -> Value:
        turns = by_layer(c, USES_ROPE)[index]
        return super().queries(b, c, index, q) if turns else b.times(q, c.head_dim**-0.5)

    def keys(self, b: LayerBuilder, c: Hyperparameters, index: int, k: Value) -> Value:
        return super().keys(b, c, index, k) if by_layer(c, USES_ROPE)[index] else k

    def read(self, settings: Settings) -> dict[str, Any]:
        period = count(settings, "no_rope_layer_interval")
        marks = read_by_layer(settings, USES_ROPE, lambda index: int((index + 1) % period != 0))
        if any(mark not in (0, 1) for mark in marks):
            raise not_implemented(USES_ROPE, marks)
        return super().read(settings) | {"own": {USES_ROPE: marks}}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        return super().write(c) | {USES_ROPE: by_layer(c, USES_ROPE)}
