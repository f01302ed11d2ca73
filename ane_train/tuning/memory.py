"""Estimates the memory of a run before anything is allocated, and refuses one that cannot fit."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from ane_train.errors import Error
from ane_train.kernels import BLOCKS, Plan, Recipe
from ane_train.kernels.offload import classifier_tokens, logit_buffers
from ane_train.model import ModelConfig
from ane_train.options import Options, with_defaults
from ane_train.runtime.workspace import workspace_bytes
from ane_train.tuning.choices import make_recipe
from ane_train.tuning.cost import baked_bytes

INTERPRETER = 200_000_000
LIMIT_VARIABLE = "ANE_TRAIN_MEMORY_GB"
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class MemoryEstimate:
    parts: dict[str, int]
    available: int

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts.items() if size >= 5e7)
        return f"about {self.total / 1e9:.1f} GB of {self.available / 1e9:.1f} GB ({parts})"


def check_memory(config: ModelConfig, options: Options) -> MemoryEstimate:
    estimate = estimate_memory(config, options)
    if estimate.total <= estimate.available:
        return estimate
    separate = with_defaults(options).weights == "separate"
    changes: dict[str, dict[str, object]] = {
        "--weights separate": {} if separate else {"weights": "separate", "quantize": "none"},
        "--batch-size 1 (with a higher --accum)": {"batch_size": 1, "lanes": options.lanes and 1},
        f"--seq-len {min(options.seq_len, 256)}": {"seq_len": min(options.seq_len, 256)},
        "--lora-rank 8": {} if options.lora_rank else {"lora_rank": 8, "dw_share": None},
    }

    def fits(change: dict[str, object]) -> bool:
        return estimate_memory(config, options.replace(**change)).total <= estimate.available

    useful = {name: change for name, change in changes.items() if options.replace(**change) != options}
    if alone := [name for name, change in useful.items() if fits(change)]:
        advice = f"It would fit with {' or '.join(alone)}"
    elif fits({key: value for change in useful.values() for key, value in change.items()}):
        advice = f"It would fit with all of {', '.join(useful)}"
    else:
        advice = "Even LoRA on one short row would not fit: choose a smaller model"
    raise Error(f"this run needs {estimate}. {advice}; or set {LIMIT_VARIABLE} to allow swapping")


def estimate_memory(config: ModelConfig, options: Options) -> MemoryEstimate:
    """Frozen weights are counted in fp32; a model stored in 16 bits takes less."""
    recipe = make_recipe(config, options)
    scratch, available = _scratch(recipe), available_memory()
    if scratch > available:  # Even planning would not fit: it builds the causal mask.
        return MemoryEstimate({"device": scratch}, available)
    plan = Plan(recipe)
    layers, tokens = config.num_hidden_layers, recipe.tokens
    weights, adapter = config.parameter_count(), recipe.adapter_size
    baked = 2 * layers * baked_bytes(plan.kernels.values())  # our blob, and the device's copy
    taps = {
        name for block in BLOCKS for term in plan.gradient_terms(block) for name in (term.left, term.right)
    }
    host_rows = (2 * layers + 5) * config.hidden_size + recipe.queued_layers * sum(
        recipe.size(name) for name in taps if name
    )
    return MemoryEstimate(
        {
            "weights": 4 * (weights + adapter),
            "optimizer": 12 * (adapter or weights),
            "device": workspace_bytes(plan.kernels.values(), plan.taps, layers, recipe.lanes)
            + baked
            + scratch,
            "activations": 4 * recipe.lanes * (host_rows * tokens + _logits(recipe)),
            "Python": INTERPRETER,
        },
        available,
    )


def available_memory() -> int:
    if text := os.environ.get(LIMIT_VARIABLE):
        try:
            return int(float(text) * 1e9)
        except (ValueError, OverflowError):
            raise Error(f"{LIMIT_VARIABLE} must be a number of gigabytes, not {text!r}") from None
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in map(Path, CONTAINER_LIMITS):
        if os.access(path, os.R_OK) and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def _scratch(recipe: Recipe) -> int:
    """The intermediates of the largest kernel, and the classifier's share of the device."""
    config = recipe.config
    scores = config.num_attention_heads * recipe.row_length
    table = recipe.classifier_share * config.vocab_size * (config.hidden_size + 2 * classifier_tokens(recipe))
    return 8 * recipe.tokens * max(scores, config.intermediate_size) + int(2 * table)


def _logits(recipe: Recipe) -> int:
    return recipe.config.vocab_size * classifier_tokens(recipe) * logit_buffers(recipe)
