"""The shape and the mathematics of a model, under the names that transformers uses."""

import dataclasses
import json
import math
from dataclasses import dataclass

import numpy as np

from ane_train.checks import POSITIVE, integer
from ane_train.errors import Error

Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
CLASSIFIER = "lm_head.weight"

# Each linear layer of a block, and its path below "model.layers.N".
PROJECTION_PATHS = {
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "o_proj": "self_attn.o_proj",
    "gate_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "down_proj": "mlp.down_proj",
}

_FORMAT_VERSION = 1

# Far above any published model; they keep a damaged file from sizing a loop or a table.
_LARGEST = {
    "hidden_size": 1 << 17,
    "intermediate_size": 1 << 20,
    "num_hidden_layers": 1 << 10,
    "num_attention_heads": 1 << 12,
    "num_key_value_heads": 1 << 12,
    "head_dim": 1 << 12,
    "vocab_size": 1 << 24,
    "max_position_embeddings": 1 << 27,
}


def writes_to_residual(name: str) -> bool:
    """Whether a parameter belongs to a projection whose output `residual_scale` multiplies."""
    return ".o_proj." in name or ".down_proj." in name


def deepnet_scale(layers: int) -> float:
    return 1 / math.sqrt(2 * layers)


@dataclass(frozen=True)
class RopeScaling:
    """Slows RoPE down by `factor`: "linear" for every frequency, "llama3" for the low ones."""

    rope_type: str
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        if self.rope_type not in ("linear", "llama3"):
            raise Error(f"rope_type {self.rope_type!r:.60} is not implemented; 'linear' and 'llama3' are")
        for field in dataclasses.fields(self)[1:]:
            POSITIVE.check(f"the RoPE scaling's {field.name}", getattr(self, field.name))
        if self.high_freq_factor <= self.low_freq_factor:
            raise Error("the RoPE scaling's high_freq_factor must be above its low_freq_factor")

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        slowed = frequencies / self.factor
        if self.rope_type == "linear":
            return slowed
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * slowed


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """A pre-norm decoder with RMSNorm, RoPE, grouped-query attention and SwiGLU."""

    model_type: str = "llama"
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    residual_scale: float = 1.0  # multiplies the output of each attention and feed-forward branch

    def __post_init__(self) -> None:
        for name, largest in _LARGEST.items():
            object.__setattr__(self, name, integer(1, largest).check(name, getattr(self, name)))
        for name in ("rms_norm_eps", "rope_theta", "residual_scale"):
            POSITIVE.check(name, getattr(self, name))
        for name in ("tie_word_embeddings", "qkv_bias", "qk_norm"):
            if not isinstance(getattr(self, name), bool):
                raise Error(f"{name} must be true or false, not {getattr(self, name)!r:.60}")
        if self.num_attention_heads % self.num_key_value_heads:
            raise Error(
                f"num_attention_heads ({self.num_attention_heads}) must be a multiple of "
                f"num_key_value_heads ({self.num_key_value_heads})"
            )
        if self.head_dim % 2:
            raise Error(f"head_dim must be even, because RoPE turns pairs of channels; it is {self.head_dim}")

    def projection_shape(self, projection: str) -> tuple[int, int]:
        """The [out, in] shape of one of PROJECTION_PATHS."""
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        return {
            "q_proj": (queries, width),
            "k_proj": (keys, width),
            "v_proj": (keys, width),
            "o_proj": (width, queries),
            "gate_proj": (inner, width),
            "up_proj": (inner, width),
            "down_proj": (width, inner),
        }[projection]

    def parameter_shapes(self) -> Shapes:
        """Every parameter, in the order of the forward pass, with a layer's parameters together."""
        block: Shapes = {
            f"{path}.weight": self.projection_shape(name) for name, path in PROJECTION_PATHS.items()
        }
        if self.qkv_bias:
            for name in ("q_proj", "k_proj", "v_proj"):
                block[f"{PROJECTION_PATHS[name]}.bias"] = self.projection_shape(name)[:1]
        if self.qk_norm:
            block["self_attn.q_norm.weight"] = block["self_attn.k_norm.weight"] = (self.head_dim,)
        block["input_layernorm.weight"] = block["post_attention_layernorm.weight"] = (self.hidden_size,)

        shapes: Shapes = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for layer in range(self.num_hidden_layers):
            shapes.update({f"model.layers.{layer}.{name}": shape for name, shape in block.items()})
        shapes[FINAL_NORM] = (self.hidden_size,)
        if not self.tie_word_embeddings:
            shapes[CLASSIFIER] = shapes[EMBEDDING]
        return shapes

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.parameter_shapes().values())

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, in float64; frequency i turns channels i and i + head_dim/2 of a head."""
        frequencies = float(self.rope_theta) ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        return self.rope_scaling.apply(frequencies) if self.rope_scaling else frequencies

    def to_json(self) -> str:
        return json.dumps({"format_version": _FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "ModelConfig":
        try:
            fields = dict(json.loads(text))
            if (version := fields.pop("format_version", None)) != _FORMAT_VERSION:
                raise Error(f"the model configuration has format version {version!r}, not {_FORMAT_VERSION}")
            if fields.get("rope_scaling") is not None:
                fields["rope_scaling"] = RopeScaling(**fields["rope_scaling"])
            return cls(**fields)
        except (TypeError, ValueError, RecursionError) as error:
            raise Error(f"the model configuration is damaged: {error}") from error
