"""BERT, RoBERTa and XLM-R: a norm after each sum, learned positions and token types, and biases throughout.

RoBERTa's positions begin after the row of its padding token. XLM-R is RoBERTa with another vocabulary.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import numpy as np

from ane_train.model.architectures.encoder import Encoder
from ane_train.model.architectures.settings import Settings, count, require
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder
from ane_train.model.network import Dense, LearnedPositions, PooledHead, Stem, TokenTypes


class Bert(Encoder):
    model_type = "bert"
    title = "BERT"
    transformers_class = "BertModel"
    embedding, layer_prefix = "bert.embeddings.word_embeddings", "bert.encoder.layer"
    projections = ("query", "key", "value", "dense")
    epsilon_key, activation_key = "layer_norm_eps", "hidden_act"
    other_heads: ClassVar[tuple[str, ...]] = ("cls.", "classifier.", "qa_outputs.")
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
        "hidden_act": "gelu",
    }

    def layer(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        size, width = c.head_dim, c.hidden_size
        with b.branch("attn", None, sum_norm=self.norm(c, "attention.output.LayerNorm")) as x:
            q, k, v = (
                b.linear(f"attention.self.{n}", x, width, size, bias=True) for n in ("query", "key", "value")
            )
            context = b.attention(b.times(q, size**-0.5), k, v, causal=False)
            b.output("attention.output.dense", context, bias=True)
        with b.branch("ffn", None, sum_norm=self.norm(c, "output.LayerNorm")) as x:
            hidden = b.linear("intermediate.dense", x, c.intermediate_size, bias=True)
            b.output("output.dense", b.activation(hidden, self.activation(c)), bias=True)

    def stem(self, c: Hyperparameters) -> Stem:
        prefix, padding_id = f"{self.root}embeddings", c.own.get("pad_token_id")
        positions = c.max_position_embeddings - (0 if padding_id is None else padding_id + 1)
        return dataclasses.replace(
            super().stem(c),
            positions=LearnedPositions(f"{prefix}.position_embeddings.weight", positions, padding_id),
            types=TokenTypes(f"{prefix}.token_type_embeddings.weight", c.own["type_vocab_size"]),
            norm=self.norm(c, f"{prefix}.LayerNorm"),
        )

    def last_norm(self, c: Hyperparameters) -> None:
        return None

    def classifier_layers(self, c: Hyperparameters, outputs: int) -> tuple[Dense, ...]:
        return self._pooler(c), Dense("classifier", c.hidden_size, outputs)

    def pooled_head(self, c: Hyperparameters) -> PooledHead:
        head = super().pooled_head(c)
        return dataclasses.replace(head, idle_layers=self._idle_layers(c) if not head.layers else ())

    def read_own(self, settings: Settings) -> dict[str, Any]:
        require(settings, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False)
        return {"own": {"type_vocab_size": count(settings, "type_vocab_size", most=1 << 16)}}

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        """Also gives a checkpoint that has no pooler one that passes its input on."""
        super().undo_conversion(c, tensors)
        for pooler in self.pooled_head(c).idle_layers:
            tensors.setdefault(pooler.weight, np.eye(c.hidden_size, dtype=np.float32))
            tensors.setdefault(pooler.bias, np.zeros(c.hidden_size, np.float32))

    def _idle_layers(self, c: Hyperparameters) -> tuple[Dense, ...]:
        """Gives what an embedding model keeps: a classifier that is made of it starts from this pooler."""
        return (self._pooler(c),)

    def _pooler(self, c: Hyperparameters) -> Dense:
        return Dense("bert.pooler.dense", c.hidden_size, c.hidden_size, activation="tanh")


class Roberta(Bert):
    model_type = "roberta"
    title = "RoBERTa"
    transformers_class = "RobertaModel"
    embedding, layer_prefix = "roberta.embeddings.word_embeddings", "roberta.encoder.layer"
    other_heads = ("lm_head.", "classifier.", "qa_outputs.", "roberta.pooler.")
    defaults: ClassVar[Settings] = {**Bert.defaults, "pad_token_id": 1}
    special_tokens: ClassVar[dict[str, str]] = {
        **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
        **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
        **{f"{role}_token": f"<{role}>" for role in ("pad", "unk", "mask")},
    }

    def classifier_layers(self, c: Hyperparameters, outputs: int) -> tuple[Dense, ...]:
        width = c.hidden_size
        return Dense("classifier.dense", width, width, activation="tanh"), Dense(
            "classifier.out_proj", width, outputs
        )

    def read_own(self, settings: Settings) -> dict[str, Any]:
        padding_id = count(settings, "pad_token_id", least=0, most=settings["max_position_embeddings"] - 2)
        return {"own": super().read_own(settings)["own"] | {"pad_token_id": padding_id}}

    def _idle_layers(self, c: Hyperparameters) -> tuple[Dense, ...]:
        return ()


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    title = "XLM-R"
    transformers_class = "XLMRobertaModel"
