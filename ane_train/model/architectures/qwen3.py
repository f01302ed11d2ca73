"""Qwen3: Llama's layer, with a norm over each head of the queries and keys."""

from typing import ClassVar

from ane_train.model.architectures.base import Settings
from ane_train.model.architectures.llama import Llama


class Qwen3(Llama):
    model_type = "qwen3"
    title = "Qwen3"
    transformers_class = "Qwen3ForCausalLM"
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "head_dim": 128,
    }
    switches: ClassVar[Settings] = {"qkv_bias": False, "qk_norm": True}
    handled = ("sliding_window",)  # only use_sliding_window turns it on
    example: ClassVar[Settings] = {"rope_theta": 1e6, "tie_word_embeddings": True}
