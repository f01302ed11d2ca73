"""Qwen3.5: three layers of the gated delta rule to each of gated attention, and 1 + w in norms."""

from __future__ import annotations

import re
from typing import Any, ClassVar

import numpy as np

from ane_train.model.architectures.base import Architecture
from ane_train.model.architectures.settings import (
    FRACTION,
    FULL,
    ROTARY_SHARE,
    Settings,
    by_layer,
    count,
    every_nth,
    partial_rotation,
    period_of,
    read_by_layer,
    require,
    take_from_rope,
)
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import DeltaRule, LayerBuilder, Norm, Value
from ane_train.model.rope import Rotation
from ane_train.support.errors import Error

LINEAR = "linear_attention"
_LINEAR_SIZES = {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")
"""They deal RoPE's frequencies out to time, height and width, which are all the same for text."""


class Qwen35(Architecture):
    model_type = "qwen3_5_text"
    title = "Qwen3.5"
    transformers_class = "Qwen3_5ForCausalLM"
    wrapped_in = "qwen3_5"
    is_always_wrapped = True
    projections = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj")
    spare_weights = re.compile(r"mtp\..*")  # They draft tokens for speculative decoding.
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "full_attention_interval": 4,
        ROTARY_SHARE: 0.25,
        **_LINEAR_SIZES,
    }
    handled = (ROTARY_SHARE,)
    layer_types = (FULL, LINEAR)
    example: ClassVar[Settings] = {
        "layer_types": [LINEAR, FULL],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {"rope_theta": 100.0, ROTARY_SHARE: 0.25, "mrope_section": [2, 1, 1]},
    }

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        attends = by_layer(c, "layer_types")[index] == FULL
        with b.branch("attn" if attends else "delta", self.norm(c, "input_layernorm")) as x:
            (self._attention if attends else self._delta_rule)(b, c, x)
        self.feed_forward(b, c)

    def feed_forward(self, b: LayerBuilder, c: Hyperparameters) -> None:
        with b.branch("ffn", self.norm(c, "post_attention_layernorm")) as x:
            b.mlp(x, c.intermediate_size, "silu")

    def _attention(self, b: LayerBuilder, c: Hyperparameters, x: Value) -> None:
        size, heads, rotation = c.head_dim, c.num_attention_heads, self.rotation(c)
        both = b.linear("self_attn.q_proj", x, 2 * heads * size, size)
        q, gate = b.split(both, {"q": heads * size, "gate": heads * size}, size, runs=heads)
        k, v = (b.linear(f"self_attn.{n}_proj", x, c.num_key_value_heads * size, size) for n in "kv")
        q = b.rope(b.head_norm(self.norm(c, "self_attn.q_norm"), q), rotation, size**-0.5)
        k = b.rope(b.head_norm(self.norm(c, "self_attn.k_norm"), k), rotation)
        b.output("self_attn.o_proj", b.glu(gate, b.attention(q, k, v), "sigmoid", name="gated"))

    def _delta_rule(self, b: LayerBuilder, c: Hyperparameters, x: Value) -> None:
        taps, key_size, size, key_heads, heads = (c.own[name] for name in _LINEAR_SIZES)
        widths = {"qkv": 2 * key_heads * key_size + heads * size, "b": heads, "a": heads}
        inputs = tuple(b.linear(f"linear_attn.in_proj_{name}", x, width) for name, width in widths.items())
        gate = b.linear("linear_attn.in_proj_z", x, heads * size, size)
        norm, result = Norm("linear_attn.norm", c.rms_norm_eps), Value("recalled", heads * size, size)
        b.add(DeltaRule(inputs, result, "linear_attn", key_heads, key_size, taps, norm))
        b.output("linear_attn.out_proj", b.glu(gate, result, "silu", name="gated"))

    def norm(self, c: Hyperparameters, module: str) -> Norm:
        return Norm(module, c.rms_norm_eps, offset=1.0)

    def rotation(self, c: Hyperparameters) -> Rotation:
        return partial_rotation(c)

    def read(self, settings: Settings) -> dict[str, Any]:
        require(settings, attn_output_gate=True, output_gate_type="swish", num_experts=0)
        rest, taken = take_from_rope(settings, ROTARY_SHARE, *_FOR_IMAGES)
        pattern = every_nth(count(settings, "full_attention_interval"), LINEAR)
        own = {
            **taken,
            **{name: count(settings, name, most=1 << 12) for name in _LINEAR_SIZES},
            ROTARY_SHARE: FRACTION.check(ROTARY_SHARE, taken.get(ROTARY_SHARE, settings[ROTARY_SHARE])),
            "layer_types": read_by_layer(settings, "layer_types", pattern),
        }
        if own["linear_num_value_heads"] % own["linear_num_key_heads"]:
            raise Error("linear_num_value_heads must be a multiple of linear_num_key_heads")
        return super().read(rest) | {"own": own}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        written: dict[str, Any] = super().write(c) | dict(c.own) | {"layer_types": by_layer(c, "layer_types")}
        rope = written.pop("rope_scaling") or {"rope_type": "default"}
        rope |= {
            name: written.pop(name) for name in ("rope_theta", ROTARY_SHARE, *_FOR_IMAGES) if name in written
        }
        if period := period_of(written["layer_types"]):  # mlx-lm and llama.cpp read only this
            written["full_attention_interval"] = period
        return written | {"rope_parameters": rope, "hidden_act": "silu"}

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        """mlx-lm turns the convolution's axes, and adds the 1 to the norm weights."""
        convolutions = (name for name, each in tensors.items() if "conv1d" in name and each.ndim == 3)
        if not (turned := [name for name in convolutions if tensors[name].shape[1] > 1]):
            return
        for name in turned:
            tensors[name] = np.ascontiguousarray(tensors[name].swapaxes(1, 2))
        for name in tensors:
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                tensors[name] = np.asarray(tensors[name], np.float32) - 1
