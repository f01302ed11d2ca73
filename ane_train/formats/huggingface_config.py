"""config.json, as transformers 4 and 5 write it."""

import dataclasses
import json
from typing import Any

from ane_train.errors import Error
from ane_train.model import ModelConfig, RopeScaling

_ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_TYPE_BY_BIAS_AND_NORM = {(False, False): "llama", (True, False): "qwen2", (False, True): "qwen3"}
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")

# What transformers assumes for a key that is absent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}

# Settings that change the mathematics, and the values, besides null, at which they change nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "use_sliding_window": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "rope_traditional": (False,),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "per_layer_config": ({},),
}


def parse_config(settings: dict[str, Any]) -> ModelConfig:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in _ARCHITECTURES:
        named = f" ({settings['architectures']!s:.80})" if settings.get("architectures") else ""
        raise Error(
            f"model_type {model_type!r:.60}{named} is not implemented; "
            f"the types that are: {', '.join(_ARCHITECTURES)}"
        )
    _refuse_unimplemented(settings, model_type)
    settings = _DEFAULTS[model_type] | settings
    for name in _SIZES:
        if name not in settings:
            raise Error(f"{name} is missing")
    width, heads = settings["hidden_size"], settings["num_attention_heads"]
    head_dim, kv_heads = settings.get("head_dim"), settings.get("num_key_value_heads")
    if head_dim is None and isinstance(width, int) and isinstance(heads, int) and heads:
        head_dim = width // heads
    theta, scaling = _parse_rope(settings)
    return ModelConfig(
        model_type=model_type,
        **{name: settings[name] for name in _SIZES},
        num_key_value_heads=heads if kv_heads is None else kv_heads,
        head_dim=head_dim,  # type: ignore[arg-type]  # ModelConfig names whatever is not a count
        max_position_embeddings=settings["max_position_embeddings"],
        rms_norm_eps=settings.get("rms_norm_eps", 1e-6),
        rope_theta=theta,
        rope_scaling=scaling,
        tie_word_embeddings=settings.get("tie_word_embeddings", False),
        qkv_bias=model_type == "qwen2",
        qk_norm=model_type == "qwen3",
    )


def _not_implemented(name: str, value: object) -> Error:
    return Error(f"{name} = {json.dumps(value):.100} is not implemented")


def _refuse_unimplemented(settings: dict[str, Any], model_type: str) -> None:
    for name in ("quantization_config", "quantization"):
        if settings.get(name):
            raise Error(f"{name}: quantised weights are not read; use the model's fp32, fp16 or bf16 release")
    # Case aside, because the first conversions of Llama wrote "LLaMA".
    named = settings.get("architectures")
    if named and str(named).lower() != str([_ARCHITECTURES[model_type]]).lower():
        raise _not_implemented("architectures", named)
    if settings.get("auto_map"):
        raise Error("auto_map: the model asks for code of its own, which is never run")
    for name, neutral in _NEUTRAL_VALUES.items():
        # Qwen2 has its Q, K and V biases whatever this key says.
        if settings.get(name) not in (None, *neutral) and (model_type, name) != ("qwen2", "attention_bias"):
            raise _not_implemented(name, settings[name])
    # Qwen's configs carry a window that only use_sliding_window turns on.
    if model_type == "llama" and settings.get("sliding_window") is not None:
        raise _not_implemented("sliding_window", settings["sliding_window"])
    layer_types = settings.get("layer_types") or []
    for kind in layer_types if isinstance(layer_types, list) else [layer_types]:
        if kind != "full_attention":
            raise _not_implemented("layer_types", kind)


def _parse_rope(settings: dict[str, Any]) -> tuple[float, RopeScaling | None]:
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(settings.get(key) or {}, dict):
        raise _not_implemented(key, settings[key])
    rope = {name: value for name, value in (settings.get(key) or {}).items() if value is not None}
    theta = rope.pop("rope_theta", settings.get("rope_theta", 10000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise Error(f"{key}: rope_type {kind!r:.60} is not implemented; 'linear' and 'llama3' are")
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise _not_implemented(f"{key}.partial_rotary_factor", share)
    needed = _scaling_keys(kind)
    for name in needed:
        if name not in rope:
            raise Error(f"{key}.{name} is missing")
    for name in rope:
        if name not in (*needed, "original_max_position_embeddings"):
            raise _not_implemented(f"{key}.{name}", rope[name])
    return theta, RopeScaling(kind, **{name: rope[name] for name in needed}) if needed else None


def _scaling_keys(kind: str) -> list[str]:
    every = [field.name for field in dataclasses.fields(RopeScaling)[1:]]
    return {"default": [], "linear": ["factor"], "llama3": every}[kind]


def model_type_of(config: ModelConfig) -> str:
    """The transformers architecture with this model's mathematics."""
    model_type = _TYPE_BY_BIAS_AND_NORM.get((config.qkv_bias, config.qk_norm))
    if model_type is None:
        raise Error("no transformers architecture has both Q, K and V biases and Q and K norms")
    return model_type


def config_settings(config: ModelConfig) -> dict[str, Any]:
    """RoPE is spelled as in transformers 4, which version 5, mlx-lm and llama.cpp all read."""
    model_type = model_type_of(config)
    scaling = None
    if config.rope_scaling:
        keys = ["rope_type", *_scaling_keys(config.rope_scaling.rope_type)]
        scaling = {name: getattr(config.rope_scaling, name) for name in keys}
    return {
        "architectures": [_ARCHITECTURES[model_type]],
        "model_type": model_type,
        **{name: getattr(config, name) for name in _SIZES},
        "num_key_value_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "max_position_embeddings": config.max_position_embeddings,
        "rms_norm_eps": float(config.rms_norm_eps),
        "rope_theta": float(config.rope_theta),
        "rope_scaling": scaling,
        "tie_word_embeddings": config.tie_word_embeddings,
        "dtype": "float32",
        "torch_dtype": "float32",
    }
