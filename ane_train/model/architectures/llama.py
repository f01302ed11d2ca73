"""Llama 2 and 3, SmolLM2, and the layer that most other families vary."""

from __future__ import annotations

import math
from typing import Any, ClassVar

from ane_train.model.architectures.base import Architecture
from ane_train.model.architectures.settings import Settings, window_of, write_windows
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Value


class Llama(Architecture):
    model_type = "llama"
    title = "Llama"
    transformers_class = "LlamaForCausalLM"
    defaults: ClassVar[Settings] = {"max_position_embeddings": 2048}
    example: ClassVar[Settings] = {"rms_norm_eps": 1e-5}
    switches: ClassVar[Settings] = {"qkv_bias": False, "qk_norm": False}
    """The fields of the configuration that tell this family from its relatives."""

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        size = c.head_dim
        heads = {"q": c.num_attention_heads, "k": c.num_key_value_heads, "v": c.num_key_value_heads}
        with b.branch("attn", self.norm(c, "input_layernorm")) as x:
            q, k, v = (b.linear(f"self_attn.{n}_proj", x, heads[n] * size, size, c.qkv_bias) for n in heads)
            q = b.head_norm(self.norm(c, "self_attn.q_norm"), q) if c.qk_norm else q
            q = self.queries(b, c, index, q)
            k = b.head_norm(self.norm(c, "self_attn.k_norm"), k) if c.qk_norm else k
            b.output("self_attn.o_proj", b.attention(q, self.keys(b, c, index, k), v, window_of(c, index)))
        self.feed_forward(b, c, index)

    def feed_forward(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        with b.branch("ffn", self.norm(c, "post_attention_layernorm")) as x:
            b.mlp(x, c.intermediate_size, "silu")

    def queries(self, b: LayerBuilder, c: Hyperparameters, index: int, q: Value) -> Value:
        """Gives them their positions, and the scale of the scores."""
        return b.rope(q, self.rotation(c), scale=1 / math.sqrt(c.head_dim))

    def keys(self, b: LayerBuilder, c: Hyperparameters, index: int, k: Value) -> Value:
        return b.rope(k, self.rotation(c))

    def describes(self, c: Hyperparameters) -> bool:
        return all(getattr(c, name) == value for name, value in self.switches.items())

    def read(self, settings: Settings) -> dict[str, Any]:
        return {**super().read(settings), **self.switches}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        return super().write(c) | write_windows(c) | {"hidden_act": "silu"}
