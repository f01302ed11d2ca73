"""The cost model's GPU: it counts a pass's arithmetic and its weights, and charges published rates."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from ane_train.kernels import Spec
from ane_train.model.experts import experts_of
from ane_train.model.layers import Attention, Branch

CORE_FLOPS = {"m1": 0.21e12, "m2": 0.25e12, "m3": 0.26e12, "m4": 0.315e12, "m5": 0.7e12}
"""One GPU core's rate over a prompt. M1's and M4's follow from published rates; M2's and M3's are assumed.

M5's follows from the LoRA runs in github.com/taneja-rohit/mac-ml-benchmark. A lone product is twice as quick.
"""

CORES_AND_BANDWIDTH = {
    "m1": {"": (8, 68e9), "pro": (16, 200e9), "max": (32, 400e9), "ultra": (64, 800e9)},
    "m2": {"": (10, 100e9), "pro": (19, 200e9), "max": (38, 400e9), "ultra": (76, 800e9)},
    "m3": {"": (10, 100e9), "pro": (18, 150e9), "max": (40, 400e9), "ultra": (80, 819e9)},
    "m4": {"": (10, 120e9), "pro": (20, 273e9), "max": (40, 546e9)},
    "m5": {"": (10, 153e9), "pro": (20, 307e9), "max": (40, 614e9)},
}
"""Apple's figures for the largest GPU that each chip comes with."""

TRAINING_SHARE = 0.6
"""Published LoRA runs reach 0.45 to 0.9 of the rate over a prompt.

They are from mlx-tune's performance page and, on GitHub, taneja-rohit/mac-ml-benchmark,
Gautam-Diwan/MacReduce, ml-explore/mlx-lm (mlx_lm/LORA.md) and unslothai/unsloth (issue 1289).
"""

BANDWIDTH_SHARE = 0.74
"""Generation reads its weights at this share of the memory's bandwidth: 21 tokens/s for 4-bit 8B on M4."""

BESIDE_DEVICE = 1.2
"""The GPU has been 10 to 33% slower while the Neural Engine was busy (github.com/incoai/splash)."""

_CHIP_NAME = re.compile(r"(?:apple )?(m\d+)(?:[ -]?(pro|max|ultra))?")


def chip_and_tier(name: str) -> tuple[str, str]:
    """Splits `Apple M4 Pro` or `m4-pro` into `m4` and `pro`. Any other name comes back whole."""
    match = _CHIP_NAME.fullmatch(name.lower())
    return (match[1], match[2] or "") if match else (name, "")


@dataclass(frozen=True)
class GpuModel:
    """Estimates the seconds of work on one GPU. `weight_bytes` is what a pass reads of the model, one way."""

    name: str
    flops: float
    bandwidth: float

    @classmethod
    def of(cls, chip: str, tier: str = "") -> GpuModel:
        """A chip without figures gets those of the newest that has some, and its name says so."""
        chip = chip if chip in CORE_FLOPS else list(CORE_FLOPS)[-1]
        tier = tier if tier in CORES_AND_BANDWIDTH[chip] else "max"
        cores, bandwidth = CORES_AND_BANDWIDTH[chip][tier]
        return cls(f"{chip} {tier}".strip(), cores * CORE_FLOPS[chip], bandwidth)

    def pass_seconds(self, spec: Spec, rows: int, weight_bytes: int, target_share: float = 1.0) -> float:
        """Only the `target_share` of the tokens go through the head."""
        flops = rows * spec.seq_len * token_flops(spec, target_share)
        reads = 1 + spec.backward + spec.recompute
        return max(flops / (TRAINING_SHARE * self.flops), reads * self.token_seconds(weight_bytes))

    def token_seconds(self, weight_bytes: int) -> float:
        """Gives the time to write one token of a short sequence."""
        return weight_bytes / (BANDWIDTH_SHARE * self.bandwidth)


def token_flops(spec: Spec, target_share: float = 1.0) -> float:
    """Counts the operations that the GPU's path spends on one token. An adapter's own are negligible."""
    network = spec.config.network
    backward_products = spec.backward + spec.trains_base
    total = target_share * 2 * network.head.outputs * network.stem.width * (1 + backward_products)
    for index, layer in enumerate(network.layers):
        has_backward = index >= len(network.layers) - spec.backward_layers
        for branch in layer:
            products = 2 * sum(math.prod(linear.shape) for linear in branch.linears)
            total += products * (1 + has_backward * (backward_products + spec.recompute))
            if experts := experts_of(branch):  # Their products are never kept.
                products = 2 * experts.router.top_k * experts.values_per_expert
                total += products * (1 + has_backward * (backward_products + 1))
            # The backward pass makes the scores again, and then has two products for each of the forward's.
            total += _attention_flops(branch, spec.seq_len) * (4 if has_backward else 1)
    return total


def _attention_flops(branch: Branch, length: int) -> int:
    nodes = (node for node in branch.nodes if isinstance(node, Attention))
    return sum(4 * node.result.width * min(length, node.window or length) for node in nodes)
