"""The options that shape the kernels: what `auto` means for them, and which of them go together."""

from __future__ import annotations

from ane_train.model import ModelConfig
from ane_train.options import TILES, Options, flag
from ane_train.support.errors import Error

CHOICES = ("plan", "weights", "activation", "tile", "dw_share", "classifier_share", "fold", "lanes")
"""The options that `auto` settles."""


def check_combination(options: Options, backward: bool) -> None:
    if options.lora_rank and (options.lora_alpha or 0) / options.lora_rank > 65504:
        raise Error(
            f"--lora-alpha {options.lora_alpha:g} is too large: alpha / rank must fit fp16, which ends at "
            f"65504. The usual value is twice the rank, {2 * options.lora_rank}"
        )
    if options.quantize != "none" and backward and not options.lora_rank:
        raise Error("--quantize is for frozen weights: add --lora-rank, or train without it")
    forms = ("streamed", "baked") if options.quantize == "int8" else ("streamed",)
    if options.quantize != "none" and options.weights not in ("auto", *forms):
        raise Error(
            f"--quantize {options.quantize} needs weights that are {' or '.join(forms)}, "
            f"so it excludes --weights {options.weights}"
        )
    if options.weights == "streamed" and backward and not options.lora_rank:
        raise Error("--weights streamed is for frozen weights: add --lora-rank, or train without it")
    if options.offload == "on":
        _check_offloading(options, backward)
    if backward and options.rows_together > 1 and options.batch_size % (step := 2 * (options.lanes or 1)):
        halves = ", and each of --lanes 2 takes whole pairs" if options.lanes == 2 else ""
        raise Error(
            f"a preference pair takes two rows{halves}, so --batch-size must be a multiple of {step}, "
            f"not {options.batch_size}"
        )
    if options.lanes == 2 and options.batch_size * folded_steps(options) % 2:
        raise Error(
            f"--lanes 2 splits the batch in half, which --batch-size {options.batch_size} does not allow"
        )
    if options.lanes == 2 and options.weights == "packed":
        raise Error(
            "--lanes 2 needs weights that both halves can read: use --weights separate, streamed or baked"
        )


def _check_offloading(options: Options, backward: bool) -> None:
    if backward and not options.lora_rank:
        raise Error("--offload on is for frozen weights: add --lora-rank, or train without it")
    if options.weights not in ("auto", "streamed"):
        raise Error(f"--offload on streams the weights, so it excludes --weights {options.weights}")
    if options.device == "gpu" or options.gpu_share not in (0, "auto"):
        raise Error(
            "the GPU holds all weights in memory, so --offload on excludes --device gpu and --gpu-share"
        )


def folded_steps(options: Options) -> int:
    """Gives how many steps share a dispatch. None can be folded across an update."""
    return min(options.fold or 1, options.accum)


def is_auto(options: Options, name: str) -> bool:
    return getattr(options, name) in ("auto", None)


def is_exact(options: Options) -> bool:
    """Whether the emulator is to have the chip's own arithmetic."""
    return options.chip is not None if is_auto(options, "arithmetic") else options.arithmetic == "exact"


def with_defaults(options: Options) -> Options:
    """Gives each `auto` the fixed meaning that it has on the emulator, so equal runs give equal bits."""
    defaults = {
        "plan": "fused",
        "weights": "streamed" if options.quantize != "none" or options.offload == "on" else "separate",
        "recompute": "off",
        "offload": "off",
        "activation": "exp",
        "tile": TILES[0],
        "dw_share": 0.0,
        "classifier_share": 0.0,
        "fold": 1,
        "lanes": 1,
    }
    return options.replace(**{k: v for k, v in defaults.items() if is_auto(options, k)})


def lane_counts(asked: Options, weights: str, config: ModelConfig | None = None) -> tuple[int, ...]:
    """Gives the numbers of lanes that `asked` leaves open, and that its batch and these weights allow."""
    if config and config.network.experts and asked.lanes is None:
        return (1,)  # Each lane would read every expert again.
    most = (
        2
        if asked.batch_size * folded_steps(asked) % (2 * asked.rows_together) == 0 and weights != "packed"
        else 1
    )
    return tuple(count for count in range(1, most + 1) if asked.lanes in (None, count))


def as_flags(options: Options, other_than: Options | None = None) -> str:
    """Writes the options' choices as flags: all of them, or those that differ from `other_than`."""
    names = [n for n in (*CHOICES, "quantize") if getattr(options, n) != getattr(other_than, n, "none")]
    names += [
        n for n in ("recompute", "offload") if getattr(options, n) == "on" != getattr(other_than, n, "")
    ]
    values = [getattr(options, name) for name in names]
    words = [f"{flag(n)} {v if isinstance(v, str) else f'{v:g}'}" for n, v in zip(names, values, strict=True)]
    if options.avoid and options.avoid != getattr(other_than, "avoid", ()):
        words += ["--avoid", *options.avoid]
    return " ".join(words)
