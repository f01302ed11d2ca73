"""What the architectures have in common: most of config.json, and the parts around the layers."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ane_train.model.architectures.mixtures import BALANCING
from ane_train.model.architectures.settings import Settings, rope_key
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Norm
from ane_train.model.network import Dense, Head, Network, PooledHead, Stem
from ane_train.model.pooling import PooledToken
from ane_train.model.rope import (
    ORIGINAL_LENGTH,
    RopeScaling,
    Rotation,
    not_implemented,
    read_rope,
    rope_entries,
)
from ane_train.support.errors import Error

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")

# Settings that change the mathematics, and the values, besides null, at which they change nothing.
# Dropout is not among them: it is off in training too, whatever a model's settings say.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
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
    "sliding_window": (),
}


class Architecture(ABC):
    """One family of models: its config.json, what of that is refused, and its network."""

    model_type: ClassVar[str]
    title: ClassVar[str]
    """As people call it."""
    transformers_class: ClassVar[str]
    embedding: ClassVar[str] = "model.embed_tokens"
    layer_prefix: ClassVar[str] = "model.layers"
    final_norm: ClassVar[str] = "model.norm"
    lm_head: ClassVar[str] = "lm_head"
    """These four are the names of its modules in transformers."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other model_types that it reads, each with its class in transformers."""
    known_code: ClassVar[tuple[str, ...]] = ()
    """What its makers' `auto_map` names. transformers has that code built in, so the entry is ignored."""
    projections: ClassVar[tuple[str, ...]] = ()
    """The names of those that Llama lacks, as targets for LoRA."""
    wrapped_in: ClassVar[str | None] = None
    """The model_type of checkpoints that hold this model as their `text_config`, beside other towers."""
    other_wrappers: ClassVar[dict[str, str]] = {}
    """More such model_types, each with the alias that its text model has."""
    is_always_wrapped: ClassVar[bool] = False
    """Whether mlx-lm knows it only as that checkpoint's text model."""
    experts_in_mlx_lm: ClassVar[str] = ""
    """The path of the module that holds a layer's routed experts there."""
    spare_weights: ClassVar[re.Pattern[str] | None] = None
    """Tensors that a checkpoint may hold although the model has no use for them."""
    defaults: ClassVar[Settings] = {}
    """What transformers assumes for a key that is absent."""
    handled: ClassVar[tuple[str, ...]] = ()
    """Keys of NEUTRAL_VALUES that it reads itself, or that transformers ignores in this family."""
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention",)
    example: ClassVar[Settings] = {}
    """The settings that set it apart, for a small model of two layers. Tests and `doctor` build that."""

    @abstractmethod
    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        """Records the layer at `index`."""

    def norm(self, c: Hyperparameters, module: str) -> Norm:
        return Norm(module, c.rms_norm_eps)

    def rotation(self, c: Hyperparameters) -> Rotation:
        """Of the layers with full attention."""
        return Rotation(c.head_dim, c.rope_theta, c.rope_scaling)

    def branch_factor(self, c: Hyperparameters) -> float:
        """Gives what multiplies each branch's output. Unlike `residual_scale`, exports keep it apart."""
        return 1.0

    def stem(self, c: Hyperparameters) -> Stem:
        return Stem(f"{self.embedding}.weight", c.vocab_size, c.hidden_size)

    def head(self, c: Hyperparameters) -> Head:
        table = self.embedding if c.tie_word_embeddings else self.lm_head
        return Head(self.norm(c, self.final_norm), f"{table}.weight", c.vocab_size)

    @property
    def classifier_class(self) -> str:
        """The class in transformers that has this family's layers under a classifier."""
        return re.sub(
            r"(For[A-Z]\w*|LMHeadModel|Model)$", "ForSequenceClassification", self.transformers_class
        )

    @property
    def bare_class(self) -> str:
        """The class in transformers that has this family's layers and no head."""
        return self.classifier_class.replace("ForSequenceClassification", "Model")

    @property
    def root(self) -> str:
        """What the names of its parameters begin with, but for a head's. The bare class leaves it out."""
        return f"{self.layer_prefix.partition('.')[0]}."

    def last_norm(self, c: Hyperparameters) -> Norm | None:
        """Gives the norm between the last layer and a pooled head."""
        return self.head(c).norm

    def classifier_token(self, settings: Settings) -> PooledToken:
        """Gives the token that this class pools."""
        return "last"

    def classifier_layers(self, c: Hyperparameters, outputs: int) -> tuple[Dense, ...]:
        """Gives the layers that follow the pooling in this class."""
        return (Dense("score", c.hidden_size, outputs, has_bias=False),)

    def pooled_head(self, c: Hyperparameters) -> PooledHead:
        pooling = c.pooling
        assert pooling
        layers = self.classifier_layers(c, len(pooling.labels)) if pooling.labels else ()
        outputs = len(pooling.labels) or c.hidden_size
        norm = self.last_norm(c)
        return PooledHead(
            norm, pooling.token, outputs, layers, pooling.normalize, pooling.scale, pooling.shift
        )

    def describes(self, c: Hyperparameters) -> bool:
        """Whether transformers' class of this family has the mathematics of `c`."""
        return c.model_type == self.model_type

    def network(self, c: Hyperparameters) -> Network:
        layers, factor = [], self.branch_factor(c) * c.residual_scale
        follows_norm = self.stem(c).norm is not None
        for index in range(c.num_hidden_layers):
            self.layer(builder := LayerBuilder(c.hidden_size, factor, follows_norm), c, index)
            layers.append(tuple(builder.branches))
            follows_norm = builder.follows_norm
        if factor != 1 and any(branch.post_norm for layer in layers for branch in layer):
            raise Error(f"residual_scale must be 1 in {self.title}, whose branches end with a norm")
        head = self.pooled_head(c) if c.pooling else self.head(c)
        return Network(self.stem(c), tuple(layers), head, self.layer_prefix, c.own.get(BALANCING, 0.0))

    def with_defaults(self, settings: Settings) -> dict[str, Any]:
        return {**self.defaults, **settings}

    def read(self, settings: Settings) -> dict[str, Any]:
        """The fields of a ModelConfig, which checks their values. `settings` already has the defaults."""
        self.refuse_unimplemented(settings)
        for name in SIZES:
            if name not in settings:
                raise Error(f"{name} is missing")
        width, heads = settings["hidden_size"], settings["num_attention_heads"]
        head_dim, kv_heads = settings.get("head_dim"), settings.get("num_key_value_heads")
        if head_dim is None and isinstance(width, int) and isinstance(heads, int) and heads:
            head_dim = width // heads
        theta, scaling = self.read_rope(settings)
        return {
            "model_type": self.model_type,
            **{name: settings[name] for name in SIZES},
            "num_key_value_heads": heads if kv_heads is None else kv_heads,
            "head_dim": head_dim,
            "max_position_embeddings": settings["max_position_embeddings"],
            "rms_norm_eps": settings.get("rms_norm_eps", 1e-6),
            "rope_theta": theta,
            "rope_scaling": scaling,
            "tie_word_embeddings": settings.get("tie_word_embeddings", False),
        }

    def read_rope(self, settings: Settings) -> tuple[float, RopeScaling | None]:
        rope = rope_entries(key := rope_key(settings), settings.get(key))
        if settings.get(ORIGINAL_LENGTH) is not None:  # transformers prefers this one to RoPE's own
            rope[ORIGINAL_LENGTH] = settings[ORIGINAL_LENGTH]
        return read_rope(key, rope, settings.get("rope_theta", 10000.0), settings["max_position_embeddings"])

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        """config.json, with RoPE as in transformers 4, which version 5, mlx-lm and llama.cpp all read."""
        return {
            "architectures": [self.transformers_class],
            "model_type": self.model_type,
            **{name: getattr(c, name) for name in SIZES},
            "num_key_value_heads": c.num_key_value_heads,
            "head_dim": c.head_dim,
            "max_position_embeddings": c.max_position_embeddings,
            "rms_norm_eps": float(c.rms_norm_eps),
            "rope_theta": float(c.rope_theta),
            "rope_scaling": c.rope_scaling.to_settings() if c.rope_scaling else None,
            "tie_word_embeddings": c.tie_word_embeddings,
        }

    def stored_name(self, name: str) -> str:
        """Gives a parameter's name in an exported checkpoint."""
        return name

    def stored_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Gives the tensors that hold a parameter's values, in their order, in an exported checkpoint."""
        return {self.stored_name(name): shape}

    def name_in_mlx_lm(self, name: str) -> str:
        """Gives mlx-lm's name for a parameter, or for an adapter's."""
        return name

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:  # noqa: B027
        """Brings a checkpoint's tensors to the names and layout of transformers, in place."""

    def refuse_unimplemented(self, settings: Settings) -> None:
        # Case aside, because the first conversions of Llama wrote "LLaMA".
        named = settings.get("architectures")
        known = [str([name]).lower() for name in (self.transformers_class, *self.aliases.values())]
        if named and str(named).lower() not in known:
            raise not_implemented("architectures", named)
        for name, neutral in NEUTRAL_VALUES.items():
            if name not in self.handled and settings.get(name) not in (None, *neutral):
                raise not_implemented(name, settings[name])
        layer_types = settings.get("layer_types") or []
        for kind in layer_types if isinstance(layer_types, list) else [layer_types]:
            if kind not in self.layer_types:
                raise not_implemented("layer_types", kind)
