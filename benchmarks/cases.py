"""What the training benchmarks run. Each case gets a fresh process, so that its peak memory is its own."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

SHARES = (0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Case:
    name: str
    runner: str
    """A key of `RUNNERS` in measure.py."""
    model: str
    batch_size: int = 1
    seq_len: int = 256
    steps: int = 6
    options: dict[str, Any] = field(default_factory=dict)
    prompt_len: int = 0
    """The first targets of each row, which do not count."""

    def but(self, name: str, **changes: Any) -> Case:
        options = self.options | changes.pop("options", {})
        return replace(self, name=name, options=options, **changes)


def peers(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """The other trainers that are installed, and a note for each that is not."""
    wanted: dict[str, tuple[str, ...]] = {"torch-cpu": ("torch", "transformers")}
    if on_mac:
        wanted |= {"torch-mps": ("torch", "transformers"), "mlx-lm": ("mlx_lm",)}
    found = [runner for runner, modules in wanted.items() if all(map(find_spec, modules))]
    notes = [f"{r} is left out: pip install {' '.join(m)}" for r, m in wanted.items() if r not in found]
    return [base.but(runner, runner=runner) for runner in found], notes


def step_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    others, notes = peers(base, on_mac)
    classic = base.but("classic, packed", options={"plan": "classic", "weights": "packed"})
    single = [base.but("auto"), classic, *others]
    batched = [
        case.but(case.name, batch_size=4 * base.batch_size, steps=max(2, base.steps // 2))
        for case in (single[0], *others)
    ]
    return [*single, *batched, base.but("auto", runner="python-time")], notes


def plan_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    plans = [
        base.but(f"{plan}, {weights}", options={"plan": plan, "weights": weights})
        for plan in ("classic", "fused")
        for weights in ("packed", "separate")
    ]
    shared = base.but("dW and classifier on the device", options={"dw_share": 1.0, "classifier_share": 1.0})
    lora = base.but("LoRA", options={"lora_rank": 8})
    baked = lora.but("LoRA, baked", options={"weights": "baked"})
    return [*plans, shared, lora, baked], []


def lora_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """Rank 8 on every projection of every layer. The first half of each row is a prompt."""
    ours = base.but(
        "LoRA", batch_size=4 * base.batch_size, prompt_len=base.seq_len // 2, options={"lora_rank": 8}
    )
    on_gpu = [
        ours.but("LoRA, GPU", options={"device": "gpu"}),
        ours.but("LoRA, both", options={"gpu_share": "auto" if on_mac else 0.25}),
    ]
    return _if_installed([ours], on_gpu, ours.but("LoRA, mlx-lm", runner="mlx-lm"))


def generation_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """A quarter of each sequence is its prompt."""
    ours = base.but("GPU", runner="generate", prompt_len=max(1, base.seq_len // 4), options={"device": "gpu"})
    device = "ane" if on_mac and base.options["device"] != "emulator" else "emulator"
    on_device = ours.but(device, options={"device": device})
    return _if_installed([on_device], [ours], ours.but("mlx-lm", runner="mlx-lm-generate"))


def overlap_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    cases = [
        Case(
            f"{device:g} s a row on the device, {gpu:g} on the GPU",
            "overlap",
            "tiny",
            8,
            16,
            base.steps,
            base.options | {"lora_rank": 4, "row_seconds": (device, gpu)},
        )
        for device, gpu in ((0.3, 0.9), (0.5, 0.5), (0.9, 0.3))
    ]
    return _if_installed([], cases)


def _if_installed(
    always: list[Case], with_mlx: list[Case], with_mlx_lm: Case | None = None
) -> tuple[list[Case], list[str]]:
    if not find_spec("mlx"):
        return always, ['the GPU is left out: pip install ".[mlx]" mlx-lm']
    if with_mlx_lm and not find_spec("mlx_lm"):
        return [*always, *with_mlx], ["mlx-lm is left out: pip install mlx-lm"]
    return [*always, *with_mlx, *filter(None, [with_mlx_lm])], []


def large_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    qwen = base.but("auto", model="qwen3-0.6b", steps=max(2, base.steps // 2))
    return [qwen, qwen.but("LoRA", options={"lora_rank": 8})], []


def scaling_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    tenfold = base.but("auto", batch_size=10 * base.batch_size, steps=2)
    corpora = [
        base.but(f"{size} MB of text", runner="corpus", options={"megabytes": size}) for size in (5, 50)
    ]
    return [base.but("auto"), tenfold, *corpora], []


def memory_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """Each LoRA run is given the memory that it has to stay within, and the rest is left to `auto`."""

    def peak(model: str, bits: int, seq_len: int, limit_gb: float | None, lora_rank: int = 8) -> Case:
        options = {"bits": bits, "limit_gb": limit_gb, "lora_rank": lora_rank, "quick": False} | base.options
        name = f"{'LoRA' if lora_rank else 'every weight'}, {bits} bits"
        return Case(name, "peak", model, 1, seq_len, 1, options)

    return [
        peak("SmolLM2-135M", 16, 256, None, lora_rank=0),
        peak("Llama-3.2-1B", 4, 256, 2.0),
        peak("Llama-3.2-3B", 16, 1024, 9.0),
        peak("Llama-3.1-8B", 4, 1024, 7.5),
        peak("SmolLM2-135M", 16, 8192, 3.0),
    ], []


def sharing_memory_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    options = {"bits": 4, "limit_gb": None, "lora_rank": 8, "quick": False} | base.options
    alone = Case("LoRA, 4 bits", "peak", "Llama-3.2-1B", 4, base.seq_len, 1, options)
    shared = [alone.but(f"{alone.name}, share {share:g}", options={"gpu_share": share}) for share in SHARES]
    return [alone, *shared], []


def teacher_memory_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """The teacher is in 4 bits. The run is given a Mac of 16 GB, and the rest is left to `auto`."""
    options = {"bits": 16, "limit_gb": 0.8 * 16, "lora_rank": 16, "quick": False, "teacher": "Llama-3.1-8B"}
    student = "Qwen3-0.6B, with Llama's vocabulary"
    return [Case("LoRA, taught by Llama-3.1-8B", "peak", student, 1, 1024, 2, options | base.options)], []


def beyond_memory_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    """Each run is given less memory than its weights take, and the rest is left to `auto`."""
    options = {"bits": 4, "lora_rank": 8, "quick": False, "once": True} | base.options
    limits = {"Qwen3-30B-A3B": 7.0, "Qwen3.5-27B": 9.0}
    return [
        Case("LoRA, 4 bits", "peak", model, 1, 2048, 1, options | {"limit_gb": limit})
        for model, limit in limits.items()
        if base.model == model or base.model not in limits
    ], []


def reading_suite(base: Case, on_mac: bool) -> tuple[list[Case], list[str]]:
    options = {"lora_rank": 8, "ratios": (0.5, 1, 2)}
    return [
        Case(f"recompute {way}", "reading", model, 1, 32, 2, options | {"recompute": way})
        for model in ("narrow", "narrow-experts")
        for way in ("off", "on")
    ], []


SUITES = {
    "beyond-memory": beyond_memory_suite,
    "teacher-memory": teacher_memory_suite,
    "reading": reading_suite,
    "memory": memory_suite,
    "sharing-memory": sharing_memory_suite,
    "step": step_suite,
    "plans": plan_suite,
    "lora": lora_suite,
    "generate": generation_suite,
    "overlap": overlap_suite,
    "large": large_suite,
    "scaling": scaling_suite,
}
