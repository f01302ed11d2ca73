"""The options of a run. This one class gives the flags, the keys of a TOML file and Trainer's keywords."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ane_train.errors import Error
from ane_train.model import PROJECTION_PATHS

LORA_TARGETS = tuple(PROJECTION_PATHS)
SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Kind:
    """The values that an option takes. `convert` gives their one stored form, or raises ValueError."""

    expected: str
    metavar: str
    convert: Callable[[Any], Any]
    from_text: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()
    many: bool = False


def _accept(value: Any, valid: bool) -> Any:
    if not valid:
        raise ValueError(value)
    return value


def integer(least: int, most: int = 2**31 - 1) -> Kind:
    def convert(value: Any) -> int:
        whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        return int(_accept(value, whole and least <= value <= most))

    return Kind(f"a whole number from {least} to {most:,}", "N", convert, int)


def real(expected: str, within: Callable[[float], bool]) -> Kind:
    def convert(value: Any) -> float:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return float(_accept(value, is_number and math.isfinite(value) and within(float(value))))

    return Kind(expected, "X", convert, float)


def choice(*names: str) -> Kind:
    def convert(value: Any) -> str:
        return str(_accept(value, isinstance(value, str) and value in names))

    return Kind(f"one of {', '.join(names)}", "|".join(names), convert, choices=names)


def text(metavar: str) -> Kind:
    def convert(value: Any) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        return str(_accept(value, isinstance(value, str) and value != "" and "\0" not in value))

    return Kind("text that is not empty", metavar, convert)


def several(kind: Kind, allow_none: bool = True) -> Kind:
    def convert(value: Any) -> tuple[Any, ...]:
        items = list(value) if isinstance(value, list | tuple) else [value]
        _accept(value, allow_none or bool(items))
        if not kind.choices:
            return tuple(kind.convert(item) for item in items)
        names = {kind.convert(name.strip()) for item in items for name in str(item).split(",")}
        return tuple(name for name in kind.choices if name in names)

    expected = f"one or more of {', '.join(kind.choices)}" if kind.choices else "one or more paths or names"
    return Kind(expected, "NAME" if kind.choices else kind.metavar, convert, choices=kind.choices, many=True)


def _seconds(value: Any) -> float:
    if isinstance(value, str):
        spelled = re.sub(r"\s", "", value.lower())
        parts = re.findall(r"([\d.]+)([smhd])", spelled)
        has_units = "".join(map("".join, parts)) == spelled
        value = sum(float(n) * SECONDS_IN[unit] for n, unit in parts) if has_units else float(value)
    return float(POSITIVE.convert(value))


POSITIVE = real("a finite number above 0", lambda x: x > 0)
NOT_NEGATIVE = real("a finite number, 0 or more", lambda x: x >= 0)
SHARE = real("a number from 0 to 1", lambda x: 0 <= x <= 1)
DURATION = Kind("a time above 0: seconds, or such as 45m or 1h30m", "TIME", _seconds)
SWITCH = Kind("true or false", "", lambda value: bool(_accept(value, isinstance(value, bool | np.bool_))))


def option(default: Any, kind: Kind, group: str, help: str) -> Any:
    return dataclasses.field(default=default, metadata={"kind": kind, "group": group, "help": help})


INPUT, RATE, LORA, RUN, DEVICE = "model and data", "optimization", "LoRA", "the run", "device"


@dataclass(frozen=True, kw_only=True)
class Options:
    """Everything that can be set about training. An instance is always valid."""

    model: str | None = option(
        None, text("SOURCE"), INPUT, "a preset, a Hugging Face id or folder, a model file or a run folder"
    )
    scratch: bool = option(False, SWITCH, INPUT, "take only the shape of the model, with random weights")
    data: tuple[str, ...] = option(
        (), several(text("PATH")), INPUT, "files, a folder or a data set's name; tinystories-small if not set"
    )
    tokenizer: str | None = option(
        None, text("SOURCE"), INPUT, "use this one, not the model's; with neither, one is trained on the text"
    )
    mask_prompt: bool = option(True, SWITCH, INPUT, "learn only completions and the assistant's turns")
    compact_vocab: bool = option(
        False, SWITCH, INPUT, "take the softmax over the tokens in the data only, which is a different loss"
    )

    steps: int = option(10000, integer(1), RATE, "a step is one batch, forward and backward")
    warmup: int = option(100, integer(0), RATE, "steps of linear warm-up, before the cosine decay to a tenth")
    accum: int = option(10, integer(1), RATE, "steps for each update of the weights")
    batch_size: int = option(1, integer(1, 4096), RATE, "rows in a step, for each process")
    seq_len: int = option(256, integer(1, 2**20), RATE, "tokens in a row")
    lr: float = option(3e-4, NOT_NEGATIVE, RATE, "peak learning rate of AdamW")
    clip: float = option(1.0, NOT_NEGATIVE, RATE, "largest norm of the gradient; 0 turns clipping off")
    weight_decay: float = option(0.1, NOT_NEGATIVE, RATE, "weight decay of AdamW; norms have none")
    seed: int = option(42, integer(0, 2**32 - 1), RATE, "seed of the random weights and the order of data")

    lora_rank: int = option(0, integer(0, 4096), LORA, "rank of the adapter; 0 trains every weight")
    lora_alpha: float | None = option(None, POSITIVE, LORA, "the adapter's alpha; twice the rank if not set")
    lora_targets: tuple[str, ...] = option(
        LORA_TARGETS, several(choice(*LORA_TARGETS), allow_none=False), LORA, "the projections to adapt"
    )
    adapter: str | None = option(None, text("FOLDER"), LORA, "a PEFT adapter to start from")
    quantize: str = option("none", choice("none", "int8"), LORA, "how frozen weights are held on the device")

    out: str | None = option(None, text("FOLDER"), RUN, "the run folder; runs/<model> if not set")
    resume: bool = option(False, SWITCH, RUN, "go on with the run in that folder, with its stored options")
    save_every: int = option(500, integer(0), RUN, "steps between checkpoints; 0 saves only at the end")
    keep_checkpoints: int = option(3, integer(1), RUN, "how many of the last to keep, besides the best")
    eval_every: int = option(500, integer(0), RUN, "steps between validations; 0: only at the start and end")
    eval_batches: int = option(16, integer(0), RUN, "most batches in a validation; 0 turns validation off")
    max_time: float | None = option(None, DURATION, RUN, "save and stop after this long, such as 90s or 8h")
    sample_prompt: str | None = option(None, text("TEXT"), RUN, "continue this text at each validation")
    sample_tokens: int = option(48, integer(1, 2**20), RUN, "most tokens in a sample")
    dashboard: bool = option(False, SWITCH, RUN, "show the live dashboard in place of the progress bar")
    report_to: tuple[str, ...] = option(
        (), several(choice("tensorboard", "wandb")), RUN, "also send the metrics to tensorboard or wandb"
    )

    device: str = option(
        "auto", choice("auto", "ane", "emulator"), DEVICE, "auto takes the Neural Engine where there is one"
    )
    chip: str | None = option(
        None, text("CHIP"), DEVICE, "whose rules and arithmetic to follow, m1 to m5; the host's, or else m4"
    )
    plan: str = option("auto", choice("auto", "classic", "fused"), DEVICE, "how stages form programs")
    weights: str = option(
        "auto", choice("auto", "packed", "separate", "baked"), DEVICE, "how weights reach a program"
    )
    activation: str = option("auto", choice("auto", "exp", "sigmoid"), DEVICE, "the op that SiLU is built on")
    dw_share: float | None = option(
        None, SHARE, DEVICE, "share of the weight gradients computed on the device; chosen if not set"
    )
    classifier_share: float | None = option(
        None, SHARE, DEVICE, "share of the classifier computed on the device; chosen if not set"
    )
    lanes: int | None = option(
        None, integer(1, 2), DEVICE, "2 overlaps host and device, on halves of the batch; chosen if not set"
    )
    compile_budget: int | None = option(
        None, integer(1), DEVICE, "compiles before the command restarts itself; if not set, 100 on an ANE"
    )

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, checked(name, getattr(self, name)))

    @classmethod
    def from_keywords(cls, /, **keywords: Any) -> Options:
        return cls().replace(**keywords)

    def replace(self, /, **keywords: Any) -> Options:
        """A copy with these changes."""
        for name in keywords:
            check_name(name)
        return dataclasses.replace(self, **keywords)

    def to_json(self) -> dict[str, Any]:
        values = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


FIELDS: Mapping[str, dataclasses.Field[Any]] = {field.name: field for field in dataclasses.fields(Options)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def suggestion(word: str, candidates: Iterable[str]) -> str:
    """The end of a message about a misspelt word; empty if nothing is like it."""
    close = difflib.get_close_matches(word.lower(), list(candidates), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def check_name(name: str) -> None:
    if name not in FIELDS:
        raise Error(f"there is no option {name}{suggestion(name, FIELDS)}")


def checked(name: str, value: Any) -> Any:
    """The stored form of an option's value."""
    check_name(name)
    field = FIELDS[name]
    if value is None and field.default in (None, ()):
        return field.default
    return checked_as(name, value, field.metadata["kind"])


def checked_as(name: str, value: Any, kind: Kind) -> Any:
    """The same for a flag that need not be one of the options."""
    try:
        return kind.convert(value)
    except (ValueError, OverflowError) as problem:
        culprit = problem.args[0] if problem.args else value
        hint = suggestion(culprit, kind.choices) if isinstance(culprit, str) else ""
        raise Error(f"{flag(name)} must be {kind.expected}, not {value!r:.80}{hint}") from None
