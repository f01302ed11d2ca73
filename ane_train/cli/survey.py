"""What `inspect` knows of a model from its configuration alone: its programs, and what they would cost."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ane_train import mil
from ane_train.device import surface_bytes
from ane_train.errors import Error
from ane_train.kernels import Kernel
from ane_train.kernels.ports import Ports
from ane_train.kernels.recipe import aligned
from ane_train.model import ModelConfig
from ane_train.options import CHOICES, Options, is_auto, lane_counts, with_defaults
from ane_train.tuning.autotuner import SHARES
from ane_train.tuning.choices import make_recipe
from ane_train.tuning.cost import CostModel, Projection
from ane_train.tuning.memory import available_memory

MASK_BYTES = 16
"""For each element of the causal mask, while a program that holds it is built and checked."""


def check_size(options: Options, chip: mil.Chip) -> None:
    """Refuses a batch whose programs are too large even to write down."""
    length = aligned(options.seq_len)
    if (tokens := options.batch_size // (options.lanes or 1) * length) > max(
        each.max_extent for each in mil.CHIPS.values()
    ):
        raise Error(
            f"a batch of {tokens:,} tokens is wider than any chip takes ({chip.name}: {chip.max_extent:,}); "
            "use a smaller --batch-size or a shorter --seq-len"
        )
    if MASK_BYTES * length**2 > available_memory():
        raise Error(f"the attention mask of --seq-len {options.seq_len} does not fit in memory; shorten it")


def describe_program(kernel: Kernel, source: mil.Source, chip: mil.Chip) -> dict[str, Any]:
    module = mil.parse(source.text)
    function = module.functions["main"]
    cost = mil.estimate(function, chip)
    return {
        "name": kernel.name,
        "inputs": _ports(kernel.inputs),
        "outputs": _ports(kernel.outputs),
        "baked": list(kernel.baked),
        "ops": len(function.ops),
        "text_bytes": len(source.text.encode()),
        "blob_bytes": sum(map(len, source.blobs.values())),
        "flops": cost.flops,
        "modelled_seconds": cost.seconds,
        "violations": [str(violation) for violation in mil.violations(module, source.blobs, chip)],
    }


def describe_step(projection: Projection) -> dict[str, Any]:
    return {"seconds": projection.seconds, "tokens_per_s": projection.tokens_per_s, **asdict(projection)}


def compare_choices(config: ModelConfig, asked: Options, model: CostModel) -> Iterator[dict[str, Any]]:
    """Each plan and place of the weights that `asked` leaves open: as it is, then with its best shares."""
    usual = with_defaults(asked)

    def values(name: str, free: tuple[Any, ...], applies: bool = True) -> tuple[Any, ...]:
        return free if applies and is_auto(asked, name) else (getattr(usual, name),)

    def project(options: Options) -> Projection:
        return model.step(make_recipe(config, options), options.accum)

    weights = values("weights", ("packed", "separate", "baked"), asked.quantize == "none")
    shares = values("dw_share", SHARES, not asked.lora_rank), values("classifier_share", SHARES)
    for plan, place in itertools.product(values("plan", ("classic", "fused")), weights):
        if not (lanes := lane_counts(asked, place)):
            continue
        plain = usual.replace(plan=plan, weights=place)
        shared = [
            plain.replace(dw_share=d, classifier_share=c, lanes=n)
            for d, c, n in itertools.product(*shares, lanes)
        ]
        for options in dict.fromkeys([plain, min(shared, key=lambda options: project(options).seconds)]):
            yield {name: getattr(options, name) for name in CHOICES} | describe_step(project(options))


def _ports(ports: Ports) -> list[dict[str, Any]]:
    return [
        {
            "name": port,
            "shape": list(kind.shape),
            "bytes": surface_bytes(kind),
            "holds": [name for name, slot in ports.slots.items() if slot.port == port],
        }
        for port, kind in ports.types.items()
    ]
