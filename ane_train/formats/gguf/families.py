"""How llama.cpp names each family of models, its settings and its tensors."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ane_train.formats.gguf.blocks import GROUP_SIZE
from ane_train.formats.gguf.embedding import modernbert_settings, pooling_settings
from ane_train.formats.hf.config import model_type_of
from ane_train.formats.io.raw_tensors import halves_to_pairs
from ane_train.model import ModelConfig
from ane_train.model.architectures.gemma4 import GLOBAL_HEADS, INPUT_WIDTH
from ane_train.model.architectures.lfm2 import TAPS
from ane_train.model.architectures.ministral3 import GROWTH
from ane_train.model.architectures.settings import FULL, SLIDING, by_layer, period_of
from ane_train.model.architectures.smollm3 import USES_ROPE
from ane_train.model.layers import Rope
from ane_train.model.rope import ORIGINAL_LENGTH, RopeScaling
from ane_train.support.errors import Error

Settings = dict[str, int | float | str | list[int] | list[bool]]
Tables = dict[str, np.ndarray]


@dataclass(frozen=True)
class Family:
    """One of llama.cpp's architectures. Each field but the first says how it differs from the usual."""

    architecture: str
    # Brings the weight of this name to llama.cpp's convention. In a matrix it only reorders the values.
    convert: Callable[[ModelConfig, str, np.ndarray], np.ndarray] = lambda config, name, weight: weight
    # The matrices whose columns that moves in smaller pieces than a block of codes.
    split_in_blocks: Callable[[ModelConfig], list[str]] = field(default=lambda config: [], kw_only=True)
    # llama.cpp's names for a layer's parameters, where the package gguf has none or another.
    # A stack of experts may have a name for each equal band of an expert's rows.
    own_names: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)
    own_settings: Callable[[ModelConfig], Settings] = lambda config: {}
    rope_types: tuple[str, ...] = ("linear", "yarn")
    has_windows: bool = False
    own_tables: Callable[[ModelConfig], Tables] = lambda config: {}
    # Ollama runs some architectures in an engine of its own, which always applies these tokenizer rules.
    rules_in_ollama: str | None = None

    def tensor_names(self, config: ModelConfig) -> dict[str, list[str]]:
        """Gives the names of llama.cpp's tensors for each parameter that it runs."""
        import gguf

        architectures = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
        if self.architecture not in architectures:
            raise Error(
                f"this version of the package gguf does not know {self.architecture}: pip install -U gguf"
            )
        known = gguf.get_tensor_name_map(architectures[self.architecture], config.num_hidden_layers)
        own = {
            config.network.parameter_name(layer, path): [
                f"blk.{layer}.{name}" for name in ([names] if isinstance(names, str) else names)
            ]
            for layer in range(config.num_hidden_layers)
            for path, names in self.own_names.items()
        }
        found = {}
        for name in config.parameter_shapes():
            if name in config.network.idle_parameters:
                continue
            # Encoders are known by the second spelling.
            spellings = name, name.removeprefix(config.architecture.root)
            by_package = (known.get_name(each, (".weight", ".bias")) for each in spellings)
            found[name] = own.get(name) or [each for each in by_package if each][:1]
            if not found[name]:
                raise Error(f"this version of the package gguf has no name for {name}: pip install -U gguf")
        return found

    def settings(self, config: ModelConfig) -> Settings:
        """Gives the keys that follow the architecture's name."""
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
        }
        epsilon = "rms_epsilon" if config.architecture.norm(config, "").kind == "rms" else "epsilon"
        settings[f"attention.layer_norm_{epsilon}"] = float(config.rms_norm_eps)
        if any(
            isinstance(node, Rope)
            for layer in config.network.layers
            for branch in layer
            for node in branch.nodes
        ):
            settings["rope.dimension_count"] = 2 * len(config.rope_frequencies())
            settings["rope.freq_base"] = float(config.rope_theta)
        if config.pooling:
            settings |= pooling_settings(config, self.architecture)
        settings |= _scaling_settings(config.rope_scaling) | _expert_settings(config)
        return settings | self.own_settings(config)

    def tables(self, config: ModelConfig) -> Tables:
        """Gives the tensors that are no parameters of the model."""
        return _scaling_tables(config) | self.own_tables(config)

    def context_length(self, config: ModelConfig) -> int:
        """Gives the context length to store.

        Where llama.cpp ignores a window, it is right only for text that fits in one.
        """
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


def _expert_settings(config: ModelConfig) -> Settings:
    if not (experts := config.network.experts):
        return {}
    node = next(iter(experts.values()))
    if len(experts) < config.num_hidden_layers or not node.router.renormalises:
        raise Error("llama.cpp needs experts in every layer, and norm_topk_prob; export with the format hf")
    shared = {"expert_shared_feed_forward_length": config.intermediate_size} if node.shared_gate else {}
    return {
        "expert_count": node.count,
        "expert_used_count": node.router.top_k,
        "expert_feed_forward_length": node.width,
        **shared,
    }


def _pair_rope_channels(config: ModelConfig, name: str, weight: np.ndarray) -> np.ndarray:
    """Reorders the rows of q and k, for the architectures whose RoPE turns neighbouring channels."""
    if ".q_proj." not in name and ".k_proj." not in name:
        return weight
    return halves_to_pairs(weight.reshape(len(weight), -1), config.head_dim).reshape(weight.shape)


def _gemma3_norm_weights(config: ModelConfig, name: str, weight: np.ndarray) -> np.ndarray:
    """Adds 1 to the norms' weights, as llama.cpp wants.

    It assumes a scale for the scores, which the queries' norm corrects.
    """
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


def _granite_settings(config: ModelConfig) -> Settings:
    return {
        "embedding_scale": config.own["embedding_multiplier"],
        "attention.scale": config.own["attention_multiplier"],
        "residual_scale": config.own["residual_multiplier"],
        "logit_scale": config.own["logits_scaling"],
    }


def _olmo_settings(config: ModelConfig) -> Settings:
    if config.tie_word_embeddings:
        raise Error("llama.cpp needs an OLMo without tie_word_embeddings")
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        raise Error("llama.cpp needs an OLMo whose head_dim is hidden_size / num_attention_heads")
    if "sliding_window" not in config.own:
        return {}
    if any((kind == FULL) != (index % 4 == 3) for index, kind in enumerate(by_layer(config, "layer_types"))):
        raise Error(
            "llama.cpp needs layer_types in which every fourth layer has full attention, and no other"
        )
    return {"attention.sliding_window": config.own["sliding_window"]}


def _gemma4_settings(config: ModelConfig) -> Settings:
    own, types = config.own, by_layer(config, "layer_types")
    sliding, full = config.head_dim, own["global_head_dim"]
    first = min(own["first_sharing_layer"], len(types))
    if first < len(types) and types[:first][-2:] != [SLIDING, FULL]:
        raise Error(
            "llama.cpp needs layer_types with a sliding layer, then a full one, before those that share"
        )
    heads: Settings = {}
    if of_full := own.get(GLOBAL_HEADS):
        heads["attention.head_count_kv"] = [
            of_full if kind == FULL else config.num_key_value_heads for kind in types
        ]
    return heads | {
        "feed_forward_length": [layer[1].linears[0].shape[0] for layer in config.network.layers],
        "embedding_length_per_layer_input": own[INPUT_WIDTH],
        "final_logit_softcapping": config.network.lm_head.cap,
        "attention.sliding_window": own["sliding_window"],
        "attention.sliding_window_pattern": [kind == SLIDING for kind in types],
        "attention.shared_kv_layers": len(types) - first,
        **{f"attention.{name}_length": full for name in ("key", "value")},
        **{f"attention.{name}_length_swa": sliding for name in ("key", "value")},
        "rope.dimension_count_swa": sliding,
        "rope.freq_base_swa": float(own["rope_local_base_freq"]),
    }


def _gemma4_tables(config: ModelConfig) -> Tables:
    """Gives RoPE's divisors, of which a huge one stops each pair that does not turn."""
    return {"rope_freqs.weight": np.where(config.rope_frequencies() > 0, 1, 1e30).astype(np.float32)}


def _qwen35_weights(config: ModelConfig, name: str, weight: np.ndarray) -> np.ndarray:
    """Converts a weight for llama.cpp, which wants 1 + w in norms.

    There, value head h reads key head h % key heads.
    """
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return weight + 1 if name.endswith("norm.weight") and ".linear_attn." not in name else weight
    heads, size = config.own["linear_num_value_heads"], config.own["linear_value_head_dim"]
    order = np.arange(heads).reshape(config.own["linear_num_key_heads"], -1).T.ravel()
    channels = (order[:, None] * size + np.arange(size)).ravel()
    if name.endswith("A_log"):
        return -np.exp(weight[order])
    if name.endswith(("dt_bias", "in_proj_a.weight", "in_proj_b.weight")):
        return weight[order]
    if name.endswith("out_proj.weight"):
        return weight[:, channels]
    first_value = len(weight) - len(channels)
    return weight[np.r_[:first_value, first_value + channels]].reshape(len(weight), -1)


def _qwen35_split_in_blocks(config: ModelConfig) -> list[str]:
    if config.own["linear_value_head_dim"] % GROUP_SIZE == 0:
        return []
    return [name for name in config.parameter_shapes() if name.endswith("linear_attn.out_proj.weight")]


def _qwen35_settings(config: ModelConfig) -> Settings:
    own, period = config.own, period_of(by_layer(config, "layer_types"))
    if period is None:
        raise Error("llama.cpp needs layer_types in which every Nth layer has full attention, and no other")
    if own["linear_key_head_dim"] != own["linear_value_head_dim"]:
        raise Error("llama.cpp needs a linear_key_head_dim that equals linear_value_head_dim")
    pairs = len(config.rope_frequencies())
    return {
        "full_attention_interval": period,
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],  # time, height, width
        "ssm.conv_kernel": own["linear_conv_kernel_dim"],
        "ssm.state_size": own["linear_key_head_dim"],
        "ssm.group_count": own["linear_num_key_heads"],
        "ssm.time_step_rank": own["linear_num_value_heads"],
        "ssm.inner_size": own["linear_num_value_heads"] * own["linear_value_head_dim"],
    }


def _lfm2_settings(config: ModelConfig) -> Settings:
    if config.own["conv_bias"]:
        raise Error("llama.cpp has no conv_bias; export with the format hf")
    if config.own[TAPS] < 2:
        raise Error(f"llama.cpp needs a {TAPS} of 2 or more")
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        raise Error("llama.cpp needs a head_dim with which LFM2's heads fill hidden_size")
    heads = [config.num_key_value_heads if kind == FULL else 0 for kind in by_layer(config, "layer_types")]
    return {"attention.head_count_kv": heads, "shortconv.l_cache": config.own[TAPS]}


_LLAMA = Family("llama", _pair_rope_channels, rope_types=("linear", "yarn", "llama3"))
_OLMO = Family("olmo2", own_settings=_olmo_settings, has_windows=True)
_QWEN_EXPERTS: dict[str, str | tuple[str, ...]] = {
    "mlp.experts.gate_up_proj": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "mlp.experts.down_proj": "ffn_down_exps.weight",
}
_QWEN35 = Family(
    "qwen35",
    _qwen35_weights,
    {"linear_attn.dt_bias": "ssm_dt.bias", **_QWEN_EXPERTS},
    _qwen35_settings,
    split_in_blocks=_qwen35_split_in_blocks,
    rules_in_ollama="qwen35",
)
_FAMILIES = {
    "gemma4_text": Family(
        "gemma4",
        own_names={
            "layer_scalar": "layer_output_scale.weight",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            "experts.gate_up_proj": "ffn_gate_up_exps.weight",
            "experts.down_proj": "ffn_down_exps.weight",
        },
        own_settings=_gemma4_settings,
        has_windows=True,
        own_tables=_gemma4_tables,
        rules_in_ollama="default",
    ),
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": dataclasses.replace(_QWEN35, architecture="qwen35moe"),
    "qwen3_moe": Family("qwen3moe", own_names=_QWEN_EXPERTS, rules_in_ollama="qwen2"),
    "lfm2": Family("lfm2", own_settings=_lfm2_settings, rules_in_ollama="llama-bpe"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral3": Family("mistral3", _pair_rope_channels, {}, _ministral3_settings, rules_in_ollama="tekken"),
    "smollm3": Family("smollm3", _pair_rope_channels, {}, _smollm3_settings),
    "granite": Family("granite", _pair_rope_channels, {}, _granite_settings),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "phi3": Family("phi3", rope_types=("longrope",)),
    "gpt2": Family("gpt2"),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), Family("bert")),
    "modernbert": Family("modern-bert", own_settings=modernbert_settings),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3", rules_in_ollama="qwen2"),
    "gemma3_text": Family(
        "gemma3", _gemma3_norm_weights, {}, _gemma3_settings, has_windows=True, rules_in_ollama="default"
    ),
}


def family_of(config: ModelConfig) -> Family:
    """Gives the architecture in which llama.cpp computes this model, or raises an Error."""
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


def _scaling_tables(config: ModelConfig) -> Tables:
    """Gives one divisor for each of RoPE's frequencies, if its scaling differs between them."""
    if not (scaling := config.rope_scaling):
        return {}
    divisors = {}
    if scaling.rope_type == "llama3":
        unscaled = dataclasses.replace(config, rope_scaling=None).rope_frequencies()
        divisors = {"rope_freqs": unscaled / config.rope_frequencies()}
    elif scaling.rope_type == "longrope":
        divisors = {"rope_factors_long": scaling.long_factor, "rope_factors_short": scaling.short_factor}
    return {f"{name}.weight": np.asarray(values, np.float32) for name, values in divisors.items()}
