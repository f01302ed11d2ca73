"""A model's configuration, and the names of its parameters."""

import dataclasses
import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ane_train.model.architectures import FAMILIES, Architecture, architecture_of
from ane_train.model.experts import EXPERTS, experts_of
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import Parameter
from ane_train.model.network import Network
from ane_train.model.pooling import Pooling
from ane_train.model.rope import RopeScaling
from ane_train.support.checks import choice, several
from ane_train.support.errors import Error

Shapes = dict[str, tuple[int, ...]]

# Llama's names, for the formats that hold no other family.
EMBEDDING = f"{Architecture.embedding}.weight"
FINAL_NORM = f"{Architecture.final_norm}.weight"
LM_HEAD = f"{Architecture.lm_head}.weight"

# Each linear layer of Llama's block, and its path below "model.layers.N".
PROJECTION_PATHS = {
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "o_proj": "self_attn.o_proj",
    "gate_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "down_proj": "mlp.down_proj",
}
EVERY_PROJECTION = tuple(PROJECTION_PATHS)
"""As LoRA's targets, exactly these stand for all projections of a model's layers, whatever their names.

Routed experts are not among them, and may be named beside them.
"""

LORA_TARGETS = tuple(
    dict.fromkeys([*PROJECTION_PATHS, *(name for each in FAMILIES.values() for name in each.projections)])
)

_PLAIN_TARGETS = several(choice(*LORA_TARGETS), allow_none=False)
_IN_TWO_BRANCHES = ("c_proj", "out_proj", "dense", "Wo")
"""Some families have two projections of these names, and a target adapts both."""


def _targets(value: Any) -> tuple[str, ...]:
    """Takes targets also as PEFT and mlx-lm spell them: all-linear, and with a module's name in front."""
    items = value if isinstance(value, list | tuple) else [value]
    names: list[str] = []
    for name in (name.strip() for item in items for name in str(item).split(",")):
        last = name.rpartition(".")[2]
        names.append(last if name.count(".") == 1 and last not in _IN_TWO_BRANCHES else name)
    if "all-linear" in names:
        return (*EVERY_PROJECTION, EXPERTS) if EXPERTS in names else EVERY_PROJECTION
    return tuple(_PLAIN_TARGETS.convert(names))


TARGETS = dataclasses.replace(_PLAIN_TARGETS, convert=_targets)

_FORMAT_VERSION = 1


def deepnet_scale(layers: int) -> float:
    return 1 / math.sqrt(2 * layers)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Hyperparameters):
    """A model's hyperparameters, and the network that they give."""

    @cached_property
    def architecture(self) -> Architecture:
        return architecture_of(self)

    @cached_property
    def network(self) -> Network:
        return self.architecture.network(self)

    def adapted_projections(self, targets: tuple[str, ...]) -> tuple[str, ...]:
        """Gives the names of the projections that LoRA's `targets` stand for."""
        names = tuple(dict.fromkeys(self.network.projections.values()))
        if tuple(name for name in targets if name != EXPERTS) == EVERY_PROJECTION:
            targets = (*names, EXPERTS) if EXPERTS in targets else names
        if self.network.experts:
            names = (*names, EXPERTS)
        if missing := [name for name in targets if name not in names]:
            raise Error(
                f"LoRA cannot target {missing[0]} in {self.architecture.title}; "
                f"its projections are {', '.join(names)}"
            )
        return targets

    def writes_to_residual(self, name: str) -> bool:
        """Whether a parameter, or an adapter's, belongs to a projection that ends a branch."""
        return name.startswith(self._last_modules)

    @cached_property
    def _last_modules(self) -> tuple[str, ...]:
        network, modules = self.network, []
        for index, layer in enumerate(network.layers):
            for branch in layer:
                paths = [f"{linear.module}." for linear in branch.linears[-1:]]
                if experts := experts_of(branch):
                    paths += [f"{experts.module}.down_proj", f"{experts.module}.lora_"]
                modules += [network.parameter_name(index, path) for path in paths]
        return tuple(modules)

    @property
    def most_positions(self) -> int | None:
        """The longest that a sequence can be, if the model has learned a row for each position."""
        positions = self.network.stem.positions
        return positions.count if positions else None

    @property
    def longest_text(self) -> int:
        """The most tokens that the model is made for."""
        return self.most_positions or self.max_position_embeddings

    def is_long(self, length: int) -> bool:
        """Whether LongRoPE turns every token of a sequence with so many inputs by its long factors."""
        return self.rope_scaling is not None and self.rope_scaling.is_long(length)

    def can_share_prefixes(self, longest: int) -> bool:
        """Tells whether examples of up to so many tokens may share one copy of a prefix."""
        return not (self.network.is_recurrent or self.is_long(longest))

    def parameters(self) -> dict[str, Parameter]:
        return self.network.parameters()

    def parameter_shapes(self) -> Shapes:
        return {name: parameter.shape for name, parameter in self.parameters().items()}

    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.parameter_shapes().values())

    def active_parameter_count(self) -> int:
        """Counts those that one token meets, which leaves out the experts that it did not choose."""
        idle = (
            (each.count - each.router.top_k) * each.values_per_expert
            for each in self.network.experts.values()
        )
        return self.parameter_count() - sum(idle)

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position, in float64, for each pair of channels in the layers with full attention."""
        return self.architecture.rotation(self).frequencies()

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        if scaling := fields["rope_scaling"]:
            fields["rope_scaling"] = {name: x for name, x in scaling.items() if x not in (None, ())}
        if not self.pooling:
            del fields["pooling"]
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
            if fields.get("pooling") is not None:
                fields["pooling"] = Pooling(**fields["pooling"])
            config = cls(**fields)
            config.parameters()
            return config
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"the model configuration is damaged: {error}") from error
