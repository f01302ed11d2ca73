"""The plans: which stages share a dispatch."""

from __future__ import annotations

from dataclasses import dataclass

from ane_train import mil
from ane_train.errors import Error
from ane_train.kernels import attention, ffn, offload
from ane_train.kernels.kernel import Kernel, Stage, make_kernels
from ane_train.kernels.norms import residual_norm
from ane_train.kernels.recipe import ATTENTION, BLOCKS, FFN, Block, Recipe, aligned

Groups = dict[str, list[Stage]]

_QKV_ATTENTION: list[Stage] = [attention.project_qkv, attention.position_qk, attention.attend]
_FFN: Groups = {"ffn": [ffn.swiglu, ffn.project_hidden]}

FORWARD: dict[str, dict[Block, Groups]] = {
    "classic": {ATTENTION: {"attention": _QKV_ATTENTION, "wo": [attention.project_context]}, FFN: _FFN},
    "fused": {ATTENTION: {"attention": [*_QKV_ATTENTION, attention.project_context]}, FFN: _FFN},
}

# Attention's backward stays in two kernels: as one, the hardware's compiler reports a cycle in the graph.
BACKWARD: dict[str, dict[Block, Groups]] = {
    "classic": {
        FFN: {
            "ffn_w2_backward": [ffn.project_hidden_backward],
            "ffn_w13_backward": [ffn.project_gate_up_backward],
        },
        ATTENTION: {
            "wo_backward": [attention.project_context_backward],
            "attention_backward_1": [attention.mix_values_backward],
            "attention_backward_2": [attention.probabilities_backward],
            "q_backward": [attention.project_q_backward],
            "kv_backward": [attention.project_kv_backward],
        },
    },
    "fused": {
        FFN: {"ffn_backward": [ffn.project_hidden_backward, ffn.silu_backward, ffn.project_gate_up_backward]},
        ATTENTION: {
            "attention_backward_1": [attention.project_context_backward, attention.mix_values_backward],
            "attention_backward_2": [attention.probabilities_backward],
            "qkv_backward": [
                attention.project_q_backward,
                attention.project_kv_backward,
                attention.sum_qkv_backward,
            ],
        },
    },
}


@dataclass(frozen=True)
class GradientTerm:
    """The gradient of a parameter is `left @ right.T`; with no `right`, `left` summed over tokens."""

    parameter: str
    left: str
    right: str | None


class Plan:
    """The kernels that one recipe needs, in the order in which a layer runs them."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        forward = {block: dict(groups) for block, groups in FORWARD[recipe.plan].items()}
        if recipe.norm_on_device:
            for block, groups in forward.items():
                first = next(iter(groups))
                groups[first] = [residual_norm(block), *groups[first]]
        backward = BACKWARD[recipe.plan] if recipe.backward else {}
        offloads = recipe.any_dw_on_device
        dw = {f"{block.name}_dw": [offload.weight_gradients(block)] for block in BLOCKS if offloads}

        merged = {
            name: group
            for each in (*forward.values(), *backward.values(), dw)
            for name, group in each.items()
        }
        self.kernels = make_kernels(recipe, merged, self._host_reads(), never_packed=dw)
        self.forward = {block: [self.kernels[name] for name in groups] for block, groups in forward.items()}
        self.backward = {block: [self.kernels[name] for name in groups] for block, groups in backward.items()}
        self.dw = {block: self.kernels[f"{block.name}_dw"] for block in BLOCKS if offloads}

    @property
    def silu_on_host(self) -> bool:
        return self.recipe.plan == "classic"

    @property
    def taps(self) -> set[str]:
        """The values of the forward pass that each layer keeps for its backward pass."""
        if not self.recipe.backward:
            return set()
        made = {
            name for kernels in self.forward.values() for kernel in kernels for name in kernel.outputs.slots
        }
        inputs = {f"{block.name}_in" for block in self.dw}
        return (made | inputs) - {f"{block.name}_out" for block in BLOCKS}

    def input_gradients(self, block: Block) -> list[str]:
        """The values whose sum is the gradient of a block's normalised input."""
        if block is ATTENTION and self.recipe.plan == "classic":
            return ["d_attn_in_q", "d_attn_in_kv"]
        return [f"d_{block.name}_in"]

    def gradient_terms(self, block: Block) -> list[GradientTerm]:
        """For a projection with an adapter, the term is that of its frozen weight."""
        recipe, config = self.recipe, self.recipe.config
        trained = [p for p in block.projections if recipe.trains_base or p.name in recipe.lora_targets]
        terms = [GradientTerm(f"{p.path}.weight", f"d_{p.result}", p.source) for p in trained]
        if block is ATTENTION and recipe.trains_base:
            if config.qkv_bias:
                terms += [GradientTerm(f"{p.path}.bias", f"d_{p.result}", None) for p in trained[:3]]
            if config.qk_norm:
                terms += [GradientTerm(f"self_attn.{n}_norm.weight", f"d_{n}_norm", None) for n in "qk"]
        return terms

    def all_kernels(self, vocabulary: int | None = None) -> list[Kernel]:
        """The layers' kernels, then the classifier's."""
        rows = vocabulary or self.recipe.config.vocab_size
        return [*self.kernels.values(), *classifier_kernels(self.recipe, rows).values()]

    def check(self, chip: mil.Chip) -> None:
        """Refuses, before anything compiles, a model or batch too large for one program on this chip."""
        recipe = self.recipe
        for kernel in self.all_kernels():
            source = kernel.source()
            try:
                mil.check(mil.parse(source.text), source.blobs, chip, label=f"kernel {kernel.name}")
            except Error as refusal:
                ways = "--weights separate, " if kernel.packed else ""
                raise Error(
                    f"this model does not fit {chip.name} with --plan {recipe.plan} "
                    f"--weights {recipe.weights} at {recipe.rows} x {recipe.seq_len} tokens; "
                    f"try {ways}a smaller --batch-size or a shorter --seq-len. {refusal}"
                ) from None

    def _host_reads(self) -> set[str]:
        reads = {f"{block.name}_out" for block in BLOCKS}
        if not self.recipe.backward:
            return reads
        if self.silu_on_host:
            reads |= {"d_hidden", "gate", "up"}
        for block in BLOCKS:
            reads.update(self.input_gradients(block), (f"dw_{p.name}" for p in block.projections))
            for term in self.gradient_terms(block):
                reads.add(term.left)
                # The host recomputes a block's normalised input in fp32.
                if term.right not in (None, f"{block.name}_in"):
                    reads.add(str(term.right))
        return reads


def classifier_kernels(recipe: Recipe, vocabulary: int) -> dict[str, Kernel]:
    """One pair of programs serves every chunk of the vocabulary; there are none if the host does it all."""
    chunks = offload.classifier_chunks(recipe, vocabulary)
    if not chunks:
        return {}
    rows = aligned(chunks[0].stop)
    groups = {"classifier": [offload.classify(rows, backward=False)]}
    if recipe.backward:
        groups["classifier_backward"] = [offload.classify(rows, backward=True)]
    return make_kernels(recipe, groups, {"logits", "d_features"}, never_packed=groups)
