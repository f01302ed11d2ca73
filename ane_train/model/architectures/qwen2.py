"""Qwen2 and Qwen2.5: Llama's layer, with biases on the queries, keys and values."""

from typing import Any, ClassVar

from ane_train.model.architectures.llama import Llama
from ane_train.model.architectures.settings import FULL, SLIDING, Settings, count, read_windows
from ane_train.model.hyperparameters import Hyperparameters


class Qwen2(Llama):
    model_type = "qwen2"
    title = "Qwen2"
    transformers_class = "Qwen2ForCausalLM"
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    switches: ClassVar[Settings] = {"qkv_bias": True, "qk_norm": False}
    # It has its biases whatever attention_bias says.
    handled: ClassVar[tuple[str, ...]] = ("attention_bias", "sliding_window", "use_sliding_window")
    layer_types = (FULL, SLIDING)
    example: ClassVar[Settings] = {"rope_theta": 1e6}

    def read(self, settings: Settings) -> dict[str, Any]:
        """Only use_sliding_window turns the window on, for the layers from max_window_layers up."""
        fields = super().read(settings)
        window = settings.get("use_sliding_window") and settings["sliding_window"]
        own = read_windows(
            {**settings, "sliding_window": window or None},
            lambda index: bool(window) and index >= count(settings, "max_window_layers", least=0),
        )
        return fields | {"own": own}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        return super().write(c) | ({"use_sliding_window": True} if "sliding_window" in c.own else {})
