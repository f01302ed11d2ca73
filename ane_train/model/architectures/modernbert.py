"""ModernBERT: a norm before each branch, RoPE, GeGLU, and local attention in two layers of every three."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from ane_train.model.architectures.encoder import Encoder
from ane_train.model.architectures.settings import (
    FULL,
    SLIDING,
    Settings,
    by_layer,
    count,
    read_by_layer,
    require,
    rope_by_type,
    unscaled_theta,
)
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder, Norm
from ane_train.model.network import Dense, Stem
from ane_train.model.pooling import PooledToken
from ane_train.model.rope import Rotation, not_implemented

_BIASES = ("attention_bias", "mlp_bias", "norm_bias", "classifier_bias")
_POOLED_TOKENS: dict[str, PooledToken] = {"cls": "first", "mean": "mean"}


class ModernBert(Encoder):
    model_type = "modernbert"
    title = "ModernBERT"
    transformers_class = "ModernBertModel"
    embedding, final_norm = "model.embeddings.tok_embeddings", "model.final_norm"
    projections = ("Wqkv", "Wo", "Wi")
    epsilon_key, activation_key = "norm_eps", "hidden_activation"
    other_heads = ("head.", "decoder.", "classifier.")
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "hidden_activation": "gelu",
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160_000.0,
        "local_rope_theta": 10_000.0,
        "classifier_pooling": "cls",
    }
    example: ClassVar[Settings] = {"local_attention": 12}

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        size, width, inner = c.head_dim, c.hidden_size, c.intermediate_size
        is_local = by_layer(c, "layer_types")[index] == SLIDING
        rotation = Rotation(size, c.own["local_rope_theta"] if is_local else c.rope_theta)
        window = c.own["local_attention"] // 2 + 1 if is_local else None
        with b.branch("attn", self.norm(c, "attn_norm") if index else None) as x:
            bias = c.own["attention_bias"]
            q, k, v = b.split(
                b.linear("attn.Wqkv", x, 3 * width, size, bias), dict.fromkeys("qkv", width), size
            )
            q, k = b.rope(q, rotation, size**-0.5), b.rope(k, rotation)
            b.output("attn.Wo", b.attention(q, k, v, window, causal=False), bias)
        with b.branch("ffn", self.norm(c, "mlp_norm")) as x:
            bias = c.own["mlp_bias"]
            gate, up = b.split(b.linear("mlp.Wi", x, 2 * inner, bias=bias), {"gate": inner, "up": inner})
            b.output("mlp.Wo", b.glu(gate, up, self.activation(c)), bias)

    def stem(self, c: Hyperparameters) -> Stem:
        return dataclasses.replace(super().stem(c), norm=self.norm(c, "model.embeddings.norm"))

    def last_norm(self, c: Hyperparameters) -> Norm:
        return self.norm(c, self.final_norm)

    def classifier_token(self, settings: Settings) -> PooledToken:
        if str(pooling := settings.get("classifier_pooling", "cls")) not in _POOLED_TOKENS:
            raise not_implemented("classifier_pooling", pooling)
        return _POOLED_TOKENS[pooling]

    def classifier_layers(self, c: Hyperparameters, outputs: int) -> tuple[Dense, ...]:
        width, norm = c.hidden_size, self.norm(c, "head.norm")
        return Dense("head.dense", width, width, c.own["classifier_bias"], "gelu", norm), Dense(
            "classifier", width, outputs
        )

    def read_own(self, settings: Settings) -> dict[str, Any]:
        require(settings, classifier_activation="gelu", rope_scaling=None)
        self.classifier_token(settings)  # which may refuse
        period = count(settings, "global_attn_every_n_layers")
        types = read_by_layer(settings, "layer_types", lambda index: SLIDING if index % period else FULL)
        if unknown := [kind for kind in types if kind not in (FULL, SLIDING)]:
            raise not_implemented("layer_types", unknown[0])
        theta = unscaled_theta(FULL, rope_by_type(settings, FULL), settings["global_rope_theta"])
        local = unscaled_theta(
            SLIDING, rope_by_type(settings, SLIDING), settings["local_rope_theta"] or theta
        )
        own = {
            **{name: bool(settings.get(name)) for name in _BIASES},
            "layer_types": types,
            "local_attention": count(settings, "local_attention"),
            "local_rope_theta": local,
            "classifier_pooling": settings["classifier_pooling"],
        }
        return {"rope_theta": theta, "own": own}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        types = by_layer(c, "layer_types")
        written = super().write(c) | {"layer_types": types, "global_rope_theta": float(c.rope_theta)}
        written["global_attn_every_n_layers"] = [*types[1:], FULL].index(
            FULL
        ) + 1  # transformers 4 reads this.
        if c.pooling and c.pooling.labels:
            written["classifier_pooling"] = "mean" if c.pooling.token == "mean" else "cls"
        return written
