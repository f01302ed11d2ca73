"""What the encoders have in common: they write no text, and their checkpoints come under many heads."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any, ClassVar

from ane_train.model.architectures.base import SIZES, Architecture
from ane_train.model.architectures.settings import Settings, count
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import Norm
from ane_train.model.network import Head
from ane_train.model.pooling import PooledToken, Pooling
from ane_train.model.rope import not_implemented
from ane_train.support.errors import Error

ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}
"""Our name for each of those that transformers has."""


class Encoder(Architecture):
    """A family whose attention goes both ways. Under any head but a classifier's, it gives the mean token."""

    epsilon_key: ClassVar[str]
    activation_key: ClassVar[str]
    """These two are its keys in config.json."""
    other_heads: ClassVar[tuple[str, ...]]
    """What the names begin with in the heads for masked words, answers and the like. They are not read."""
    special_tokens: ClassVar[dict[str, str]] = {
        f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "pad", "unk", "mask")
    }
    """The tokens that its class of tokenizer names, where tokenizer_config.json does not."""

    @abstractmethod
    def read_own(self, settings: Settings) -> dict[str, Any]:
        """Gives the fields of a ModelConfig that the family sets itself, with at least `own`."""

    def norm(self, c: Hyperparameters, module: str) -> Norm:
        return Norm(module, c.rms_norm_eps, kind="layer", has_bias=c.own.get("norm_bias", True))

    def activation(self, c: Hyperparameters) -> str:
        return ACTIVATIONS[c.own[self.activation_key]]

    def head(self, c: Hyperparameters) -> Head:
        raise Error(f"{self.title} is an encoder, so it needs a pooled head and cannot write text")

    def classifier_token(self, settings: Settings) -> PooledToken:
        return "first"

    def read(self, settings: Settings) -> dict[str, Any]:
        sizes = {name: count(settings, name) for name in (*SIZES, "max_position_embeddings")}
        width, heads = sizes["hidden_size"], sizes["num_attention_heads"]
        if width % heads:
            raise Error(f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads})")
        if str(activation := settings[self.activation_key]) not in ACTIVATIONS:
            raise not_implemented(self.activation_key, activation)
        fields = self.read_own(settings)
        return {
            "model_type": self.model_type,
            **sizes,
            "num_key_value_heads": heads,
            "head_dim": width // heads,
            "rms_norm_eps": settings[self.epsilon_key],
            "pooling": Pooling("mean"),
            **fields,
            "own": fields["own"] | {self.activation_key: activation},
        }

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        return {
            "architectures": [self.transformers_class],
            "model_type": self.model_type,
            **{name: getattr(c, name) for name in (*SIZES, "max_position_embeddings")},
            self.epsilon_key: float(c.rms_norm_eps),
            **c.own,
        }

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        """Gives the norms today's names, and leaves out the heads that it has no use for."""
        for old, new in ((".gamma", ".weight"), (".beta", ".bias")):
            for name in [name for name in tensors if name.endswith(old)]:
                tensors[name.removesuffix(old) + new] = tensors.pop(name)
        for name in tensors.keys() - self.network(c).parameters().keys():
            if name.startswith(self.other_heads):
                del tensors[name]
