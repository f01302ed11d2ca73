"""Qwen3.5-MoE: Qwen3.5's layers, with routed experts and a gated shared one as the feed-forward network."""

from __future__ import annotations

from typing import Any, ClassVar

from ane_train.model.architectures.mixtures import BALANCING, name_parts, read_experts
from ane_train.model.architectures.qwen3_5 import Qwen35
from ane_train.model.architectures.settings import Settings, count, require
from ane_train.model.experts import EXPERTS, Experts, Router, mixing, shared_expert
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder

_SHARED_WIDTH = "shared_expert_intermediate_size"


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    title = "Qwen3.5-MoE"
    transformers_class = "Qwen3_5MoeForCausalLM"
    wrapped_in = "qwen3_5_moe"
    experts_in_mlx_lm = "mlp.switch_mlp"
    defaults: ClassVar[Settings] = {
        **Qwen35.defaults,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        _SHARED_WIDTH: 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        BALANCING: 0.001,
    }
    example: ClassVar[Settings] = {
        **Qwen35.example,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        _SHARED_WIDTH: 128,
        BALANCING: 0.0,
    }

    def feed_forward(self, b: LayerBuilder, c: Hyperparameters) -> None:
        norm, router = (
            self.norm(c, "post_attention_layernorm"),
            Router("mlp.gate", c.own["num_experts_per_tok"]),
        )
        sizes, gate = (c.own["num_experts"], c.own["moe_intermediate_size"]), "mlp.shared_expert_gate.weight"
        with b.branch(EXPERTS, norm) as x:
            shared = shared_expert(b, "mlp.shared_expert", x, c.intermediate_size, "silu")
            b.add(Experts(*mixing(x, shared), "mlp.experts", *sizes, "silu", norm, router, shared_gate=gate))

    def read(self, settings: Settings) -> dict[str, Any]:
        require(settings, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
        dense = {"intermediate_size": count(settings, _SHARED_WIDTH), "num_experts": 0}
        fields = super().read({**settings, **dense})
        return fields | {"own": fields["own"] | read_experts(settings, "num_experts_per_tok")}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        written = super().write(c)
        written[_SHARED_WIDTH] = written.pop("intermediate_size")
        return written

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        super().undo_conversion(c, tensors)
        name_parts(c, tensors, "mlp.experts", self.experts_in_mlx_lm)
