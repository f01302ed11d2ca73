"""How llama.cpp names each family of models, its settings and its tensors."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ane_train.errors import Error
from ane_train.formats.huggingface_config import model_type_of
from ane_train.formats.raw_tensors import halves_to_pairs
from ane_train.model import ModelConfig
from ane_train.model.architectures.ministral3 import GROWTH
from ane_train.model.architectures.settings import by_layer
from ane_train.model.architectures.smollm3 import USES_ROPE
from ane_train.model.rope import ORIGINAL_LENGTH, RopeScaling

Settings = dict[str, int | float | str | list[int] | list[bool]]
Tables = dict[str, np.ndarray]

_MODULE_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    # Within a layer:
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


@dataclass(frozen=True)
class Family:
    """One of llama.cpp's architectures. Each field but the first says how it differs from the usual."""

    architecture: str
    # Brings the weight of this name to llama.cpp's convention.
    convert: Callable[[ModelConfig, str, np.ndarray], np.ndarray] = lambda config, name, weight: weight
    module_names: Mapping[str, str] = field(default_factory=dict)
    own_settings: Callable[[ModelConfig], Settings] = lambda config: {}
    rope_types: tuple[str, ...] = ("linear", "yarn")
    has_windows: bool = False
    # Ollama runs some architectures in an engine of its own, which always applies these tokenizer rules.
    rules_in_ollama: str | None = None

    def tensor_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        block = ""
        if module.startswith("model.layers."):
            layer, _, module = module.removeprefix("model.layers.").partition(".")
            block = f"blk.{layer}."
        return f"{block}{self.module_names.get(module) or _MODULE_NAMES[module]}.{kind}"

    def settings(self, config: ModelConfig) -> Settings:
        """The keys that follow the architecture's name."""
        settings: Settings = {
            "vocab_size": config.vocab_size,
            "context_length": self.context_length(config),
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": 2 * len(config.rope_frequencies()),
            "rope.freq_base": float(config.rope_theta),
        }
        return settings | _scaling_settings(config.rope_scaling) | self.own_settings(config)

    def context_length(self, config: ModelConfig) -> int:
        """Where llama.cpp ignores a window, it is right only for text that fits in one."""
        window = None if self.has_windows else config.own.get("sliding_window")
        return min(config.max_position_embeddings, window or config.max_position_embeddings)

    def warn_if_window_is_ignored(self, config: ModelConfig) -> None:
        if (length := self.context_length(config)) < config.max_position_embeddings:
            logging.getLogger("ane_train").warning(
                f"llama.cpp ignores this model's sliding window, so the file's context is {length:,} tokens."
            )


def _scaling_settings(scaling: RopeScaling | None) -> Settings:
    if scaling is None or scaling.rope_type == "llama3":
        return {}
    settings: Settings = {}
    if scaling.rope_type != "longrope":
        settings |= {"type": scaling.rope_type, "factor": float(scaling.factor)}
    if scaling.rope_type != "linear":
        assumed = RopeScaling("yarn", scaling.factor).magnitude if scaling.rope_type == "yarn" else 1
        settings["original_context_length"] = int(scaling.original_max_position_embeddings)
        settings["attn_factor"] = float(scaling.magnitude / assumed)
    if (scaling.beta_fast or 32, scaling.beta_slow or 1) != (32, 1) or scaling.truncate is False:
        raise Error("llama.cpp's YaRN takes no other beta_fast, beta_slow or truncate than the usual")
    return {f"rope.scaling.{key}": value for key, value in settings.items()}


def _pair_rope_channels(config: ModelConfig, name: str, weight: np.ndarray) -> np.ndarray:
    """For the architectures whose RoPE turns neighbouring channels."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    return halves_to_pairs(weight.reshape(len(weight), -1), config.head_dim).reshape(weight.shape)


def _gemma3_gains(config: ModelConfig, name: str, weight: np.ndarray) -> np.ndarray:
    """llama.cpp wants whole gains. It assumes a scale for the scores, so the queries' gain corrects that."""
    if not name.endswith("norm.weight"):
        return weight
    if ".q_norm." not in name:
        return weight + 1
    is_27b = config.num_hidden_layers == 62
    assumed = config.hidden_size // config.num_attention_heads if is_27b else config.head_dim
    return (weight + 1) * math.sqrt(assumed / config.own["query_pre_attn_scalar"])


def _gemma3_settings(config: ModelConfig) -> Settings:
    pattern = config.architecture.write(config).get("sliding_window_pattern")
    if pattern is None:
        raise Error("llama.cpp needs layer_types in which every Nth layer has full attention, and no other")
    if pattern == 1:
        return {}  # llama.cpp aborts on a window that no layer uses
    return {
        "attention.sliding_window": config.own["sliding_window"],
        "rope.freq_base_swa": float(config.own["rope_local_base_freq"]),
        "rope.local.freq_base": float(config.own["rope_local_base_freq"]),  # Ollama's key
    } | ({} if pattern == 6 else {"attention.sliding_window_pattern": pattern})


def _ministral3_settings(config: ModelConfig) -> Settings:
    return {
        "attention.temperature_scale": float(config.own[GROWTH]),
        "rope.scaling.original_context_length": config.own[ORIGINAL_LENGTH],
    }


def _smollm3_settings(config: ModelConfig) -> Settings:
    if any(turns != (index % 4 != 3) for index, turns in enumerate(by_layer(config, USES_ROPE))):
        raise Error(f"llama.cpp needs {USES_ROPE} in which every fourth layer has no RoPE, and no other")
    return {}


_LLAMA = Family("llama", _pair_rope_channels, rope_types=("linear", "yarn", "llama3"))
_PHI3_NAMES = {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Family("mistral3", _pair_rope_channels, {}, _ministral3_settings, rules_in_ollama="tekken"),
    "smollm3": Family("smollm3", _pair_rope_channels, {}, _smollm3_settings),
    "phi3": Family("phi3", module_names=_PHI3_NAMES, rope_types=("longrope",)),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", rules_in_ollama="qwen2"),
    "gemma3_text": Family(
        "gemma3", _gemma3_gains, _GEMMA_NORMS, _gemma3_settings, has_windows=True, rules_in_ollama="default"
    ),
}


def family_of(config: ModelConfig) -> Family:
    """The architecture in which llama.cpp computes this model, or else an Error."""
    model_type, rope_type = model_type_of(config), config.rope_scaling and config.rope_scaling.rope_type
    has_own_head_size = config.head_dim * config.num_attention_heads != config.hidden_size
    if model_type == "qwen2" and (has_own_head_size or rope_type == "llama3"):
        model_type = "llama"  # llama.cpp's qwen2 allows neither, and its llama takes the biases
    family = _FAMILIES.get(model_type)
    if family is None:
        raise Error(f"the format gguf is not implemented for {model_type} models; export with the format hf")
    if rope_type and rope_type not in family.rope_types:
        raise Error(
            f"llama.cpp has no {rope_type} RoPE scaling for {model_type} models; export with the format hf"
        )
    family.settings(config)  # which may refuse
    return family


def rope_tensors(config: ModelConfig) -> Tables:
    """A scaling that differs between RoPE's frequencies is stored as one divisor for each."""
    if not (scaling := config.rope_scaling):
        return {}
    divisors = {}
    if scaling.rope_type == "llama3":
        unscaled = dataclasses.replace(config, rope_scaling=None).rope_frequencies()
        divisors = {"rope_freqs": unscaled / config.rope_frequencies()}
    elif scaling.rope_type == "longrope":
        divisors = {"rope_factors_long": scaling.long_factor, "rope_factors_short": scaling.short_factor}
    return {f"{name}.weight": np.asarray(values, np.float32) for name, values in divisors.items()}
