"""Qwen3-MoE: Qwen3's attention, and routed experts in place of the feed-forward network."""

from __future__ import annotations

from typing import Any, ClassVar

from ane_train.model.architectures.mixtures import BALANCING, name_parts, read_experts
from ane_train.model.architectures.qwen3 import Qwen3
from ane_train.model.architectures.settings import Settings, by_layer, count, read_by_layer, read_one_window
from ane_train.model.experts import EXPERTS, Experts, Router, mixing
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.layers import LayerBuilder
from ane_train.support.checks import SWITCH
from ane_train.support.errors import Error


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    title = "Qwen3-MoE"
    transformers_class = "Qwen3MoeForCausalLM"
    projections = (EXPERTS,)
    experts_in_mlx_lm = "mlp.switch_mlp"
    defaults: ClassVar[Settings] = {
        "max_position_embeddings": 32768,
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
        BALANCING: 0.001,
    }
    # Every token takes every expert, so that no comparison turns on how a near tie was rounded.
    example: ClassVar[Settings] = {
        "rope_theta": 1e6,
        "num_experts": 3,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "moe_intermediate_size": 64,
        BALANCING: 0.0,
    }

    def feed_forward(self, b: LayerBuilder, c: Hyperparameters, index: int) -> None:
        if not by_layer(c, "has_experts")[index]:
            return super().feed_forward(b, c, index)
        own, norm = c.own, self.norm(c, "post_attention_layernorm")
        router = Router("mlp.gate", own["num_experts_per_tok"], own["norm_topk_prob"])
        sizes = own["num_experts"], own["moe_intermediate_size"]
        with b.branch(EXPERTS, norm) as x:
            b.add(Experts(*mixing(x), "mlp.experts", *sizes, "silu", norm, router))

    def read(self, settings: Settings) -> dict[str, Any]:
        fields = super().read({**settings, "use_sliding_window": False, "layer_types": None})
        step, dense = count(settings, "decoder_sparse_step"), settings.get("mlp_only_layers") or []
        if not isinstance(dense, list):
            raise Error(f"mlp_only_layers must list the numbers of layers, not {dense!r:.60}")
        own = {
            **read_experts(settings, "num_experts_per_tok"),
            **(read_one_window(settings) if settings.get("use_sliding_window") else {}),
            "norm_topk_prob": SWITCH.check("norm_topk_prob", settings["norm_topk_prob"]),
            "has_experts": read_by_layer(
                settings, "has_experts", lambda n: n not in dense and not (n + 1) % step
            ),
        }
        return fields | {"own": own}

    def write(self, c: Hyperparameters) -> dict[str, Any]:
        written = dict(c.own) | super().write(c)
        del written["has_experts"]
        dense = [index for index, has_experts in enumerate(by_layer(c, "has_experts")) if not has_experts]
        return written | {"decoder_sparse_step": 1, "mlp_only_layers": dense}

    def stored_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """Gives each expert its own matrices, as transformers does when it saves. mlx-lm reads no stacks."""
        if len(shape) != 3:
            return super().stored_shapes(name, shape)
        (module, _, stack), (experts, rows, columns) = self.stored_name(name).rpartition("."), shape
        kinds = stack.split("_")[:-1]
        names = (f"{module}.{expert}.{kind}_proj.weight" for expert in range(experts) for kind in kinds)
        return dict.fromkeys(names, (rows // len(kinds), columns))

    def undo_conversion(self, c: Hyperparameters, tensors: dict[str, Any]) -> None:
        name_parts(c, tensors, "mlp.experts", self.experts_in_mlx_lm)
