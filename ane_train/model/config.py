"""A model's configuration, and the names of its parameters."""

import dataclasses
import json
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train.errors import Error
from ane_train.model.architectures import Architecture, architecture_of
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import Kind, Network, Parameter, parameter_name
from ane_train.model.rope import RopeScaling, Rotation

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


def writes_to_residual(name: str) -> bool:
    """Whether a parameter belongs to a projection whose output `residual_scale` multiplies."""
    return ".o_proj." in name or ".down_proj." in name


def deepnet_scale(layers: int) -> float:
    return 1 / math.sqrt(2 * layers)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Hyperparameters):
    """A pre-norm decoder: its hyperparameters, and the layers and parameters that they give."""

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self)

    @cached_property
    def network(self) -> Network:
        return self.architecture.network(self)

    def projection_shape(self, projection: str) -> tuple[int, int]:
        """The [out, in] shape of a projection such as `q_proj`, in the first layer that has it."""
        layers = reversed(range(self.num_hidden_layers))
        return {each.name: each.shape for i in layers for each in self.network.linears(i)}[projection]

    def parameters(self) -> dict[str, Parameter]:
        """By name, in the order of the forward pass, with a layer's parameters together."""
        table = Parameter(EMBEDDING, (self.vocab_size, self.hidden_size), Kind.WEIGHT)
        found = {EMBEDDING: table}
        for index, layer in enumerate(self.network.layers):
            own = sorted((each for branch in layer for each in branch.parameters()), key=lambda p: p.kind)
            found |= {parameter_name(index, each.path): each for each in own}
        found[FINAL_NORM] = self.network.final_norm.gain(self.hidden_size)
        if not self.tie_word_embeddings:
            found[CLASSIFIER] = dataclasses.replace(table, path=CLASSIFIER)
        return found

    def parameter_shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.parameters().items()}

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.parameter_shapes().values())

    @property
    def classifier_name(self) -> str:
        return EMBEDDING if self.tie_word_embeddings else CLASSIFIER

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, in float64; frequency i turns channels i and i + head_dim/2 of a head."""
        return Rotation(self.head_dim, self.rope_theta, self.rope_scaling).frequencies()

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        if own := fields.pop("own"):
            fields["own"] = dict(own)
        return json.dumps({"format_version": _FORMAT_VERSION, **fields}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> "ModelConfig":
        try:
            fields = dict(json.loads(text))
            if (version := fields.pop("format_version", None)) != _FORMAT_VERSION:
                raise Error(f"the model configuration has format version {version!r}, not {_FORMAT_VERSION}")
            if fields.get("rope_scaling") is not None:
                fields["rope_scaling"] = RopeScaling(**fields["rope_scaling"])
            config = cls(**fields)
            config.parameters()
            return config
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"the model configuration is damaged: {error}") from error
