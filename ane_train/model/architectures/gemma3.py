"""Gemma 3: GeGLU, a norm after each branch, gains of 1 + w, and sliding layers with their own RoPE."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

from ane_train.checks import POSITIVE, integer
from ane_train.errors import Error
from ane_train.model.architectures.base import Architecture, Settings
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Norm
from ane_train.model.rope import RopeScaling, Rotation, not_implemented, read_rope

FULL, SLIDING = "full_attention", "sliding_attention"


class Gemma3(Architecture):
    model_type = "gemma3_text"
    title = "Gemma 3"
    transformers_class = "Gemma3ForCausalLM"
    wrapped_in = "gemma3"
    defaults: ClassVar[Settings] = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    handled = ("sliding_window", "hidden_act")  # its activation is hidden_activation
    layer_types = (FULL, SLIDING)
    example: ClassVar[Settings] = {
        "sliding_window": 20,
        "layer_types": [SLIDING, FULL],
        "query_pre_attn_scalar": 24,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 100.0,
    }

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        size, slides = c.head_dim, _layer_types(c)[index] == SLIDING
        rotation = Rotation(size, c.rope_theta, c.rope_scaling)
        rotation = Rotation(size, c.own["rope_local_base_freq"]) if slides else rotation
        window, scale = c.own["sliding_window"] if slides else None, c.own["query_pre_attn_scalar"] ** -0.5
        heads = {"q": c.num_attention_heads, "k": c.num_key_value_heads, "v": c.num_key_value_heads}
        # Here post_attention_layernorm follows attention; in Llama it begins the feed-forward branch.
        with b.branch("attn", self.norm(c, "input_layernorm"), self.norm(c, "post_attention_layernorm")) as x:
            q, k, v = (b.linear(f"self_attn.{n}_proj", x, heads[n] * size, size) for n in heads)
            q = b.rope(b.head_norm(self.norm(c, "self_attn.q_norm"), q), rotation, scale)
            k = b.rope(b.head_norm(self.norm(c, "self_attn.k_norm"), k), rotation)
            b.output("self_attn.o_proj", b.attention(q, k, v, window))
        with b.branch("ffn", *(self.norm(c, f"{at}_feedforward_layernorm") for at in ("pre", "post"))) as x:
            gate, up = (b.linear(f"mlp.{n}_proj", x, c.intermediate_size) for n in ("gate", "up"))
            b.output("mlp.down_proj", b.glu(gate, up, "gelu_tanh"))

    def norm(self, c: Hyperparameters, module: str) -> Norm:
        return Norm(module, c.rms_norm_eps, offset=1.0)

    def embedding_scale(self, c: Hyperparameters) -> float:
        return math.sqrt(c.hidden_size)

    def read(self, settings: Settings) -> dict[str, Any]:
        neutral = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
        for name, value in neutral.items():
            if settings.get(name) not in (None, value):
                raise not_implemented(name, settings[name])
        key = f"rope_parameters.{SLIDING}"
        theta, scaling = read_rope(key, _rope_of(settings, SLIDING), settings["rope_local_base_freq"])
        if scaling:
            raise not_implemented(f"{key}.rope_type", scaling.rope_type)
        types = settings.get("layer_types")
        pattern = integer(1).check("sliding_window_pattern", settings["sliding_window_pattern"])
        own = {
            "query_pre_attn_scalar": integer(1).check(
                "query_pre_attn_scalar", settings["query_pre_attn_scalar"]
            ),
            "sliding_window": integer(1).check("sliding_window", settings["sliding_window"]),
            "rope_local_base_freq": POSITIVE.check("rope_local_base_freq", theta),
            "layer_types": _repeating(types) if isinstance(types, list) else _pattern(pattern),
        }
        fields = super().read(settings)
        if types is not None and (not isinstance(types, list) or len(types) != fields["num_hidden_layers"]):
            raise Error("layer_types must list one type for each of num_hidden_layers")
        return fields | {"own": own}

    def read_rope(self, settings: Settings) -> tuple[float, RopeScaling | None]:
        key = "rope_scaling" if settings.get("rope_scaling") else f"rope_parameters.{FULL}"
        theta, scaling = read_rope(key, _rope_of(settings, FULL), settings["rope_theta"])
        return read_rope(key, settings["rope_scaling"], theta) if key == "rope_scaling" else (theta, scaling)

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        own = {**c.own, "layer_types": _layer_types(c), "hidden_activation": "gelu_pytorch_tanh"}
        # mlx-lm and llama.cpp read only the pattern.
        pattern = (
            own["layer_types"].index(FULL) + 1 if FULL in own["layer_types"] else c.num_hidden_layers + 1
        )
        if _repeating(own["layer_types"]) in (_pattern(pattern), [SLIDING]):
            own["sliding_window_pattern"] = pattern
        return super().write(c) | own


def _rope_of(settings: Settings, layer_type: str) -> Any:
    by_type = settings.get("rope_parameters") or {}
    if not isinstance(by_type, Mapping) or by_type.keys() - {FULL, SLIDING}:
        raise not_implemented("rope_parameters", by_type)
    return by_type.get(layer_type)


def _pattern(length: int) -> list[str]:
    return [*[SLIDING] * (min(length, 2048) - 1), FULL]


def _repeating(types: list[str]) -> list[str]:
    """The shortest beginning that gives them all when it is repeated."""
    return next((types[:n] for n in range(1, len(types)) if types[n:] == types[:-n]), types)


def _layer_types(c: Hyperparameters) -> list[str]:
    if "layer_types" not in c.own:
        raise Error("a Gemma 3 model has settings of its own; load its shape from a config.json")
    period = c.own["layer_types"]
    return [period[index % len(period)] for index in range(c.num_hidden_layers)]
