"""Mistral 7B, Nemo and Ministral 8B: Llama's layer, with a window on all layers, on some or on none."""

from __future__ import annotations

from typing import Any, ClassVar

from ane_train.model.architectures.llama import Llama
from ane_train.model.architectures.settings import FULL, SLIDING, Settings, read_windows
from ane_train.model.hyperparameters import Hyperparameters

MIXED_CLASS = "MinistralForCausalLM"


class Mistral(Llama):
    model_type = "mistral"
    title = "Mistral"
    transformers_class = "MistralForCausalLM"
    aliases: ClassVar[dict[str, str]] = {"ministral": MIXED_CLASS}
    wrapped_in = "mistral3"
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    handled = ("sliding_window",)
    layer_types = (FULL, SLIDING)
    example: ClassVar[Settings] = {"sliding_window": 24}

    def read(self, settings: Settings) -> dict[str, Any]:
        own = read_windows(settings, lambda _: settings["sliding_window"] is not None)
        return super().read(settings) | {"own": own}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        """With layer_types, transformers takes it for its Ministral. mlx-lm knows only this model_type."""
        written: dict[str, Any] = {"sliding_window": None} | super().write(c)
        if FULL in written.get("layer_types", ()):
            return written | {"architectures": [MIXED_CLASS]}
        return {name: value for name, value in written.items() if name != "layer_types"}
