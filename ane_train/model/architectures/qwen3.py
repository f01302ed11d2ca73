"""Qwen3: Llama's layer, with a norm over each head of the queries and keys."""

from typing import ClassVar

from ane_train.model.architectures.qwen2 import Qwen2
from ane_train.model.architectures.settings import Settings


class Qwen3(Qwen2):
    model_type = "qwen3"
    title = "Qwen3"
    transformers_class = "Qwen3ForCausalLM"
    defaults: ClassVar[Settings] = {**Qwen2.defaults, "head_dim": 128}
    switches: ClassVar[Settings] = {"qkv_bias": False, "qk_norm": True}
    handled = ("sliding_window", "use_sliding_window")
    example: ClassVar[Settings] = {"rope_theta": 1e6, "tie_word_embeddings": True}
