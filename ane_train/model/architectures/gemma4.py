"""Gemma 4, with two head sizes.

The small ones have an embedding for each layer, and layers that share keys and values. The large ones make
keys and values with one projection where attention is full, and 26B-A4B has routed experts.
"""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any, ClassVar

from ane_train.model.architectures.base import Architecture
from ane_train.model.architectures.mixtures import name_parts, read_experts
from ane_train.model.architectures.settings import (
    FRACTION,
    FULL,
    SLIDING,
    Settings,
    by_layer,
    count,
    every_nth,
    read_by_layer,
    require,
    rope_by_type,
    unscaled_theta,
    window_of,
)
from ane_train.model.experts import EXPERTS, Experts, Router, mixing, shared_expert
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LAYER_INPUT, LayerBuilder, Norm, Value
from ane_train.model.network import Head, LayerInputs, Stem
from ane_train.model.rope import RopeScaling, Rotation, not_implemented, rope_entries
from ane_train.support.checks import POSITIVE, SWITCH
from ane_train.support.errors import Error

INPUT_WIDTH = "hidden_size_per_layer_input"
GLOBAL_HEADS = "num_global_key_value_heads"
_UNIFIED = "gemma4_unified_text"
"""Gemma 4 12B goes by this name, because it has no encoders for images and sound."""
_LARGEST_WIDTH = 1 << 12
_USUAL_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class Gemma4(Architecture):
    model_type = "gemma4_text"
    title = "Gemma 4"
    transformers_class = "Gemma4ForCausalLM"
    wrapped_in = "gemma4"
    aliases: ClassVar[dict[str, str]] = {_UNIFIED: "Gemma4UnifiedForCausalLM"}
    other_wrappers: ClassVar[dict[str, str]] = {"gemma4_unified": _UNIFIED}
    projections = ("per_layer_input_gate", "per_layer_projection")
    experts_in_mlx_lm = "experts.switch_glu"
    # Published checkpoints hold these even for the layers that use another's keys and values.
    spare_weights = re.compile(r"model\.layers\.\d+\.self_attn\.(k_proj|v_proj|k_norm)\.\w+")
    defaults: ClassVar[Settings] = {
        "vocab_size": 262144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        INPUT_WIDTH: 256,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "rope_parameters": _USUAL_ROPE,
    }
    handled = ("sliding_window", "hidden_act", "final_logit_softcapping", "per_layer_config")
    layer_types = (FULL, SLIDING)
    example: ClassVar[Settings] = {
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, FULL] * 3,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": 20,
        INPUT_WIDTH: 24,
        "final_logit_softcapping": 3.0,
        "rope_parameters": _USUAL_ROPE | {SLIDING: {"rope_type": "default", "rope_theta": 100.0}},
    }

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        kind, shares = by_layer(c, "layer_types")[index], index >= c.own["first_sharing_layer"]
        rotation = self.rotation(c) if kind == FULL else Rotation(c.head_dim, c.own["rope_local_base_freq"])
        size, is_one_projection = rotation.size, kind == FULL and "attention_k_eq_v" in c.own
        heads = c.own[GLOBAL_HEADS] if is_one_projection else c.num_key_value_heads
        with b.branch("attn", self.norm(c, "input_layernorm"), self.norm(c, "post_attention_layernorm")) as x:
            q = b.linear("self_attn.q_proj", x, c.num_attention_heads * size, size)
            # Nothing but the norms' weights scale the scores.
            q = b.rope(b.head_norm(Norm("self_attn.q_norm", c.rms_norm_eps, usual=size**-0.5), q), rotation)
            shared = [Value(f"{kind}_{name}", heads * size, size) for name in ("keys", "values")]
            if shares:
                k, v = map(b.receive, shared)
            else:
                k = b.linear("self_attn.k_proj", x, heads * size, size)
                v = k if is_one_projection else b.linear("self_attn.v_proj", x, heads * size, size)
                k = b.rope(b.head_norm(self.norm(c, "self_attn.k_norm"), k), rotation)
                v = b.head_norm(Norm("self_attn.v_norm", c.rms_norm_eps, has_weight=False), v)
                if c.own["first_sharing_layer"] < c.num_hidden_layers:  # All send, so as to share programs.
                    k, v = b.send(k, shared[0].name), b.send(v, shared[1].name)
            b.output("self_attn.o_proj", b.attention(q, k, v, window_of(c, index)))
        inner = c.intermediate_size * (2 if shares and c.own["use_double_wide_mlp"] else 1)
        before, after = (self.norm(c, f"{at}_feedforward_layernorm") for at in ("pre", "post"))
        if "enable_moe_block" in c.own:
            with b.branch(EXPERTS, before, after) as x:
                b.add(self._experts(c, x, shared_expert(b, "mlp", x, inner, "gelu_tanh")))
        else:
            with b.branch("ffn", before, after) as x:
                b.mlp(x, inner, "gelu_tanh")
        if width := c.own[INPUT_WIDTH]:
            with b.branch("token", None, self.norm(c, "post_per_layer_input_norm")) as x:
                gate, own = b.linear("per_layer_input_gate", x, width), b.receive(Value(LAYER_INPUT, width))
                b.output("per_layer_projection", b.glu(gate, own, "gelu_tanh", name="gated_input"))
        b.scale_residual("layer_scalar")

    def _experts(self, c: Hyperparameters, x: Value, shared: Value) -> Experts:
        router = Router(
            "router.proj",
            c.own["top_k_experts"],
            norm=Norm("router", c.rms_norm_eps, weight_name="scale"),
            factor=c.hidden_size**-0.5,
            expert_scales="router.per_expert_scale",
        )
        return Experts(
            *mixing(x, shared),
            "experts",
            c.own["num_experts"],
            c.own["moe_intermediate_size"],
            "gelu_tanh",
            self.norm(c, "pre_feedforward_layernorm_2"),
            router,
            routed_norm=self.norm(c, "post_feedforward_layernorm_2"),
            shared_norm=self.norm(c, "post_feedforward_layernorm_1"),
        )

    def rotation(self, c: Hyperparameters) -> Rotation:
        size = c.own["global_head_dim"]
        return Rotation(size, c.rope_theta, still=size // 2 - int(c.own["partial_rotary_factor"] * size // 2))

    def stem(self, c: Hyperparameters) -> Stem:
        inputs = LayerInputs(
            c.own[INPUT_WIDTH],
            table="model.embed_tokens_per_layer.weight",
            projection="model.per_layer_model_projection.weight",
            norm=self.norm(c, "model.per_layer_projection_norm"),
        )
        return dataclasses.replace(
            super().stem(c), scale=math.sqrt(c.hidden_size), layer_inputs=inputs if inputs.width else None
        )

    def head(self, c: Hyperparameters) -> Head:
        return dataclasses.replace(super().head(c), cap=c.own["final_logit_softcapping"] or 0.0)

    def with_defaults(self, settings: Settings) -> dict[str, Any]:
        if settings.get("model_type") == _UNIFIED:
            usual = {"max_position_embeddings": 262144, "sliding_window": 1024}
            settings = {**usual, **settings, INPUT_WIDTH: 0, "enable_moe_block": False}
        return super().with_defaults(settings)

    def read(self, settings: Settings) -> dict[str, Any]:
        require(
            settings,
            rope_scaling=None,
            hidden_activation="gelu_pytorch_tanh",
            use_bidirectional_attention="vision",  # which leaves text causal
        )
        fields, cap = super().read(settings), settings.get("final_logit_softcapping")
        layers, usual = settings["num_hidden_layers"], every_nth(6, SLIDING)
        period = read_by_layer(settings, "layer_types", lambda n: FULL if n == layers - 1 else usual(n))
        types = (period * layers)[:layers]
        first_sharing = layers - count(settings, "num_kv_shared_layers", 0, layers - 1)
        if types[-1] != FULL or set(types[:first_sharing]) != set(types):
            raise Error(
                "layer_types must end with full_attention, and have each type before num_kv_shared_layers"
            )
        if width := count(settings, INPUT_WIDTH, 0, _LARGEST_WIDTH):
            require(settings, vocab_size_per_layer_input=settings["vocab_size"])
        of_full_layers = _settings_of_full_layers(settings, types, fields["num_key_value_heads"])
        own = {
            "layer_types": period,
            "first_sharing_layer": first_sharing,
            "sliding_window": count(settings, "sliding_window"),
            "global_head_dim": count(of_full_layers, "head_dim", 2, _LARGEST_WIDTH),
            "rope_local_base_freq": unscaled_theta(SLIDING, rope_by_type(settings, SLIDING)),
            "partial_rotary_factor": _full_rope(settings)[1],
            "use_double_wide_mlp": SWITCH.check("use_double_wide_mlp", settings["use_double_wide_mlp"]),
            "final_logit_softcapping": None
            if cap is None
            else POSITIVE.check("final_logit_softcapping", cap),
            INPUT_WIDTH: width,
        }
        if SWITCH.check("attention_k_eq_v", settings.get("attention_k_eq_v") or False):
            heads = count({GLOBAL_HEADS: of_full_layers["num_key_value_heads"]}, GLOBAL_HEADS)
            if count(settings, "num_attention_heads") % heads:
                raise Error(f"num_attention_heads must be a multiple of {GLOBAL_HEADS}")
            own |= {"attention_k_eq_v": True, GLOBAL_HEADS: heads}
        elif of_full_layers["num_key_value_heads"] != fields["num_key_value_heads"]:
            raise not_implemented("per_layer_config", settings["per_layer_config"])
        if SWITCH.check("enable_moe_block", settings.get("enable_moe_block") or False):
            own |= {"enable_moe_block": True, **read_experts(settings, "top_k_experts")}
        return fields | {"own": own}

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        name_parts(c, tensors, "experts", self.experts_in_mlx_lm)

    def read_rope(self, settings: Settings) -> tuple[float, RopeScaling | None]:
        return _full_rope(settings)[0], None

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        written = super().write(c) | dict(c.own)
        del written["rope_scaling"]
        full = {name: written.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
        sliding = {"rope_type": "default", "rope_theta": written.pop("rope_local_base_freq")}
        sharing = max(0, c.num_hidden_layers - written.pop("first_sharing_layer"))
        return written | {
            "rope_parameters": {FULL: {"rope_type": "proportional", **full}, SLIDING: sliding},
            "layer_types": by_layer(c, "layer_types"),
            "num_kv_shared_layers": sharing,
            "vocab_size_per_layer_input": c.vocab_size,
            "hidden_activation": "gelu_pytorch_tanh",
        }


def _full_rope(settings: Settings) -> tuple[float, float]:
    """The base, and the share of the pairs that turn."""
    key = f"rope_parameters.{FULL}"
    rope = rope_entries(key, rope_by_type(settings, FULL))
    is_partial = rope.get("rope_type") == "proportional"
    share = rope.pop("partial_rotary_factor", 1.0) if is_partial else 1.0
    theta = unscaled_theta(FULL, rope | ({"rope_type": "default"} if is_partial else {}))
    return theta, FRACTION.check(f"{key}.partial_rotary_factor", share)


def _settings_of_full_layers(settings: Settings, types: list[str], usual_heads: int) -> dict[str, Any]:
    """Gives their head_dim and num_key_value_heads, which transformers saves with each such layer."""
    usual = {"head_dim": settings["head_dim"], "num_key_value_heads": usual_heads}
    if (by_index := settings.get("per_layer_config")) is None:
        size = count(settings, "global_head_dim", 2, _LARGEST_WIDTH)
        heads = settings.get(GLOBAL_HEADS) if settings.get("attention_k_eq_v") else None
        return {"head_dim": size, "num_key_value_heads": usual_heads if heads is None else heads}
    if not by_index:
        return usual
    full = {index for index, kind in enumerate(types) if kind == FULL}
    if isinstance(by_index, dict) and {int(key) if key.isdecimal() else key for key in by_index} == full:
        first, *others = by_index.values()
        if isinstance(first, dict) and first.keys() <= usual.keys() and all(each == first for each in others):
            return usual | first
    raise not_implemented("per_layer_config", by_index)
