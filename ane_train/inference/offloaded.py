"""Generation from weights that stay on disk, where every token has to read them again."""

from __future__ import annotations

import logging
from dataclasses import replace

from ane_train import mil
from ane_train.autotune.cost import CostModel
from ane_train.autotune.disk import DISK_RATE, bytes_read
from ane_train.autotune.forecast import SHORT_CACHE, token_seconds
from ane_train.autotune.memory import OWN_SHARE, Budget, available_memory, own_memory
from ane_train.kernels import Spec
from ane_train.model import Model
from ane_train.options import Options
from ane_train.support import shell
from ane_train.support.terminal import duration

REPLY_TOKENS = 200
SAMPLE_SECONDS = 90
"""The reading that a sample may take if nobody has asked for its length."""
SAMPLE_PROMPT = 512
"""The longest prompt that a run picks for itself. Every 32 of its tokens read the weights."""


def warn_if_offloaded(model: Model, asked: Options, chip: mil.Chip, source: str) -> None:
    """Says how slowly a model that is beyond memory will write, and how to export `source` instead."""
    budget = Budget.of(model, backward=False, cache=SHORT_CACHE)
    if not budget.offloads(asked) or not (read := budget.disk_bytes(options := budget.choose(asked))):
        return
    seconds = token_seconds(budget, options, CostModel(chip, budget.bytes_per_weight(options)))
    size, memory = budget.storage.nbytes(model.config.parameter_shapes()), available_memory()
    why = "--offload is on" if asked.offload == "on" else f"{memory / 1e9:,.1f} GB of memory is too little"
    logging.getLogger("ane_train").warning(
        f"this model's {size / 1e9:,.1f} GB of weights stay on disk, as {why}, so every token reads "
        f"{read / 1e9:,.1f} GB. With a disk of {DISK_RATE / 1e9:g} GB/s, a token is modelled to take "
        f"{duration(seconds)}, and a reply of {REPLY_TOKENS} tokens {duration(REPLY_TOKENS * seconds)}. "
        f"{_advice(source, budget)}"
    )


def _advice(source: str, budget: Budget) -> str:
    in_four_bits = replace(budget, storage=replace(budget.storage, rounded_to=4), cache=0)
    needed = in_four_bits.estimate(Options(device="gpu"))
    export = "export", source, "--to", "small", "--quantize", "int4"
    if not budget.storage.quantization and in_four_bits.is_within(needed.options, own_memory()):
        return f"In 4 bits it would fit: run `{shell.command(*export)}`, and use that folder"
    return (
        f"For quick replies, run `{shell.command(*export, '--format', 'gguf')}`, and use that in Ollama or "
        f"LM Studio on a machine with {needed.total / OWN_SHARE / 1e9:,.0f} GB or more"
    )


def affordable_tokens(model: Model, options: Options) -> int | None:
    """Gives how many tokens a run's own samples have time for, or None if its weights are in memory."""
    if not (budget := Budget.of(model)).offloads(options):
        return None
    spec = Spec.of(model.config, Options(offload="on"), backward=False, cache=SHORT_CACHE)
    read = sum(bytes_read(spec, budget.storage.nbytes))
    return max(1, int(SAMPLE_SECONDS * DISK_RATE / read)) if read else None
