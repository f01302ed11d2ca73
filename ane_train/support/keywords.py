"""The options as typed keywords, which an editor completes and checks. `options.py` describes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

Path = str | os.PathLike[str]
Data = Path | Iterable[Any]
"""Paths and names, records, a `datasets.Dataset`, or a dictionary of splits."""
Names = str | Sequence[str]
Reward = Literal["exact-match", "final-number", "json"] | str | Callable[..., Any]
Allowance = Literal[
    "truncation",
    "skipped",
    "unscored",
    "unused-keys",
    "unused-tokens",
    "mixed-splits",
    "thoughts",
    "tools",
    "turns",
    "double-template",
    "tokenizer",
    "changed-data",
    "other-base",
    "partial-adapter",
    "rounding",
    "other-tokens",
    "no-template",
]
Bits = Literal["none", "int4", "int8"]
Switch = Literal["auto", "on", "off"]


class DeviceKeywords(TypedDict, total=False):
    """Say where a model runs, and how."""

    device: Literal["auto", "ane", "gpu", "emulator"]
    chip: str | None
    arithmetic: Literal["auto", "exact", "fast"]
    plan: Literal["auto", "classic", "fused"]
    weights: Literal["auto", "packed", "separate", "baked", "streamed"]
    activation: Literal["auto", "exp", "sigmoid"]
    offload: Switch
    avoid: Names
    quantize: Bits


class ReadingKeywords(DeviceKeywords, total=False):
    """Those of `embed`."""

    seq_len: int
    batch_size: int
    allow: Allowance | Sequence[Allowance]


class RecordKeywords(ReadingKeywords, total=False):
    """Those of `predict`."""

    columns: Mapping[str, str] | Names


class ScoringKeywords(RecordKeywords, total=False):
    """Those of `evaluate`."""

    tokenizer: Path | None
    adapter: Path | None
    mix: Sequence[float]
    mask_prompt: bool
    pack: bool
    loss: Literal[
        "auto", "sft", "dpo", "orpo", "grpo", "distill", "classify", "regress", "reward", "contrastive"
    ]
    beta: float
    seed: int
    reward: Reward | Sequence[Reward]
    reward_weights: Sequence[float]
    max_tokens: int | None
    teacher: Path | None
    teacher_quantize: Bits
    divergence: Literal["forward", "reverse"]
    on_policy: float
    eval_batches: int | None


class TrainingKeywords(ScoringKeywords, total=False):
    """Those of `finetune`, `Trainer` and `fit`."""

    scratch: bool
    eval_data: Data
    chat_template: Path | None
    template_args: str | Mapping[str, Any] | None
    add_tokens: Names
    share_prefixes: bool
    compact_vocab: bool
    steps: int
    epochs: float | None
    warmup: float
    schedule: Literal["cosine", "linear", "constant"]
    accum: int
    mini_batch_size: int | None
    optimizer: Literal["adamw", "muon"]
    lr: float
    clip: float
    weight_decay: float
    group_size: int
    prompts_per_step: int
    temperature: float
    lora_rank: int
    lora_alpha: float | None
    lora_targets: Names
    lora_layers: int | None
    out: Path | None
    resume: bool
    save_every: int
    keep_checkpoints: int
    eval_every: int
    patience: int | None
    max_time: float | str | None
    sample_prompt: str | None
    sample_tokens: int
    profile: bool
    report_to: Names
    gpu_share: float | Literal["auto"]
    sample_on: Literal["auto", "gpu", "device"]
    recompute: Switch
    tile: int | None
    dw_share: float | None
    classifier_share: float | None
    fold: int | None
    lanes: int | None
    compile_budget: int | None


class FilterKeywords(TypedDict, total=False):
    """Narrow the choice of the next token."""

    top_k: int
    min_p: float
    repetition_penalty: float


class SamplingKeywords(FilterKeywords, total=False):
    """Say how the next token is chosen."""

    temperature: float
    top_p: float


class RequestKeywords(SamplingKeywords, total=False):
    """Those of a request for text."""

    system: str | None
    chat: bool | None
    tools: list[Any] | None
    enable_thinking: bool | None
    template_args: str | Mapping[str, Any] | None
    max_tokens: int | None
    stop: Names
    seed: int | None


class GenerateKeywords(RequestKeywords, DeviceKeywords, total=False):
    """Those of `generate`, which makes a generator for one request."""

    tokenizer: Path | None
    adapter: Path | None
    prefill: Literal["device", "gpu"]
    context: int
