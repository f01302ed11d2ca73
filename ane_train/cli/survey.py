"""What `inspect` knows of a model from its configuration alone: its programs, and what they would cost."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ane_train import mil
from ane_train.autotune.autotuner import layouts, sharings
from ane_train.autotune.cost import CostModel, StepEstimate
from ane_train.autotune.folds import best_fold
from ane_train.autotune.forecast import Forecaster
from ane_train.autotune.memory import Budget, available_memory
from ane_train.autotune.split import Split
from ane_train.device import surface_bytes
from ane_train.kernels import Kernel, Spec
from ane_train.kernels.choices import CHOICES, folded_steps, with_defaults
from ane_train.kernels.ports import Ports
from ane_train.kernels.spec import aligned
from ane_train.options import Options
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase

MASK_BYTES = 16
"""For each element of the causal mask, while a program that holds it is built and checked."""


def check_size(options: Options, chip: mil.Chip) -> None:
    """Refuses a batch whose programs are too large even to write down."""
    length = aligned(options.seq_len)
    if (tokens := options.batch_size * folded_steps(options) // (options.lanes or 1) * length) > max(
        each.max_extent for each in mil.CHIPS.values()
    ):
        raise Error(
            f"a batch of {tokens:,} tokens is wider than any chip takes ({chip.name}: {chip.max_extent:,}); "
            "use a smaller --batch-size or a shorter --seq-len"
        )
    if "attention-blocks" in options.avoid and MASK_BYTES * length**2 > available_memory():
        raise Error(f"the attention mask of --seq-len {options.seq_len} does not fit in memory; shorten it")


def describe_program(kernel: Kernel, source: mil.Source, costs: CostModel) -> dict[str, Any]:
    module = mil.parse(source.text)
    function, cost = module.functions["main"], costs.kernel(kernel, module)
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
        "violations": [str(violation) for violation in mil.violations(module, source.blobs, costs.chip)],
    }


def describe_step(estimate: StepEstimate) -> dict[str, Any]:
    derived = ("seconds", "tokens_per_s", "tokens_per_s_range")
    return {name: getattr(estimate, name) for name in derived} | asdict(estimate)


def describe_options(options: Options) -> dict[str, Any]:
    names = (*CHOICES, "recompute", "offload", "batch_size", "seq_len", "accum", "lora_rank")
    return {name: getattr(options, name) for name in names} | {"gpu_share": Split.of(options).share}


def compare_units(forecaster: Forecaster, asked: Options) -> dict[str, dict[str, Any]]:
    """Describes the run on the Neural Engine, on the GPU, and on both if its rows can be shared."""
    forecasts = {
        "ane": forecaster.on_device(asked),
        "gpu": forecaster.on_gpu(asked),
        "both": forecaster.on_both(asked),
    }
    return {
        name: {"options": describe_options(each.options), "memory_bytes": each.memory.total}
        | {"fits": each.memory.fits, **describe_step(each.step)}
        for name, each in forecasts.items()
        if each
    }


def compare_choices(budget: Budget, asked: Options, model: CostModel) -> Iterator[dict[str, Any]]:
    """Each plan and place of the weights that `asked` leaves open: as it is, then as a Mac would run it."""
    config, usual = budget.config, with_defaults(asked)

    def estimate(options: Options) -> StepEstimate:
        return model.step(Spec.of(config, options), options.accum)

    choices = sorted(layouts(asked, usual, ("packed", "separate", "baked")), key=lambda each: each.plan)
    for plain in Phase("Modelling the choices", len(choices)).over(choices):
        fold = best_fold(asked.replace(weights=plain.weights), budget)
        shared = sharings(asked.replace(fold=fold), plain.replace(fold=fold), Spec.of(config, plain))
        for options in dict.fromkeys([plain, min(shared, key=lambda options: estimate(options).seconds)]):
            yield {name: getattr(options, name) for name in CHOICES} | describe_step(estimate(options))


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
