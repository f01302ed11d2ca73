"""Qwen2 and Qwen2.5: Llama's layer, with biases on the queries, keys and values."""

from typing import ClassVar

from ane_train.model.architectures.base import Settings
from ane_train.model.architectures.llama import Llama


class Qwen2(Llama):
    model_type = "qwen2"
    title = "Qwen2"
    transformers_class = "Qwen2ForCausalLM"
    defaults: ClassVar[Settings] = {"max_position_embeddings": 32768, "num_key_value_heads": 32}
    switches: ClassVar[Settings] = {"qkv_bias": True, "qk_norm": False}
    # It has its biases whatever attention_bias says, and a window that only use_sliding_window turns on.
    handled = ("attention_bias", "sliding_window")
    example: ClassVar[Settings] = {"rope_theta": 1e6}
