"""How llama.cpp names each family of models, its settings and its tensors."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ane_train.errors import Error
from ane_train.formats.huggingface_config import model_type_of
from ane_train.formats.raw_tensors import halves_to_pairs
from ane_train.model import ModelConfig

Settings = dict[str, int | float | str]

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
    reads_rope_factors: bool = False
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
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": config.head_dim,
            "attention.value_length": config.head_dim,
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.dimension_count": config.head_dim,
            "rope.freq_base": float(config.rope_theta),
        }
        if config.rope_scaling and not _needs_rope_factors(config):
            settings |= {
                "rope.scaling.type": "linear",
                "rope.scaling.factor": float(config.rope_scaling.factor),
            }
        return settings | self.own_settings(config)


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


_GEMMA_NORMS = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_FAMILIES = {
    "llama": Family("llama", _pair_rope_channels, reads_rope_factors=True),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", rules_in_ollama="qwen2"),
    "gemma3_text": Family("gemma3", _gemma3_gains, _GEMMA_NORMS, _gemma3_settings, rules_in_ollama="default"),
}


def family_of(config: ModelConfig) -> Family:
    """The architecture in which llama.cpp computes this model, or else an Error."""
    model_type = model_type_of(config)
    has_own_head_size = config.head_dim * config.num_attention_heads != config.hidden_size
    if model_type == "qwen2" and (has_own_head_size or _needs_rope_factors(config)):
        model_type = "llama"  # llama.cpp's qwen2 allows neither, and its llama takes the biases
    family = _FAMILIES.get(model_type)
    if family is None:
        raise Error(f"the format gguf is not implemented for {model_type} models; export with the format hf")
    if _needs_rope_factors(config) and not family.reads_rope_factors:
        raise Error(
            f"llama.cpp has no llama3 RoPE scaling for {model_type} models; export with the format hf"
        )
    family.settings(config)  # which may refuse
    return family


def _needs_rope_factors(config: ModelConfig) -> bool:
    return config.rope_scaling is not None and config.rope_scaling.rope_type != "linear"


def rope_tensors(config: ModelConfig) -> dict[str, np.ndarray]:
    """A scaling that differs between RoPE's frequencies is stored as one divisor for each."""
    if not _needs_rope_factors(config):
        return {}
    unscaled = dataclasses.replace(config, rope_scaling=None).rope_frequencies()
    return {"rope_freqs.weight": (unscaled / config.rope_frequencies()).astype(np.float32)}
