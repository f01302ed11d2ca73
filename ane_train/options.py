"""The options of a run. This one class gives the flags, the keys of a TOML file and Trainer's keywords."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ane_train.model.config import EVERY_PROJECTION, TARGETS, ModelConfig
from ane_train.support.allowances import WORDS
from ane_train.support.checks import (
    COUNT_OR_SHARE,
    DURATION,
    JSON_OBJECT,
    NAMES_BY_ROLE,
    NOT_NEGATIVE,
    POSITIVE,
    SHARE,
    SHARE_OR_AUTO,
    SHARES,
    SWITCH,
    TOKENS,
    ValueKind,
    choice,
    integer,
    multiple,
    real,
    several,
    text,
)
from ane_train.support.errors import Error
from ane_train.support.functions import FUNCTIONS
from ane_train.support.wording import suggestion

LONGEST_SEQUENCE = 65536
"""In training and in generation. It is the widest tensor that any chip takes."""

TILES = (2048, 1024)
"""The sides of a tile that others have found quickest."""

RATES = {"adamw": 3e-4, "muon": 3e-3}
"""Each optimizer's default learning rate."""


def option(default: Any, kind: ValueKind, group: str, help: str, in_words: str = "") -> Any:
    """A field of options. `in_words` is how the help shows a default whose value says too little."""
    metadata = {"kind": kind, "group": group, "help": help, "in_words": in_words}
    return dataclasses.field(default=default, metadata=metadata)


PAIRED_LOSSES = ("dpo", "orpo")
POOLED_LOSSES = ("classify", "regress", "reward", "contrastive")
PROGRAM_OPTIONS = ("chip", "arithmetic", "plan", "weights", "activation", "avoid")
"""The options that say how the Neural Engine's programs are made."""
DEVICE_OPTIONS = ("device", *PROGRAM_OPTIONS, "offload")
PIECE_TOKENS = 1024
"""About the most that a pooled head's run gives the device at once, by default."""
BETA = real("0, or a number from 0.0001 to 100", lambda x: x == 0 or 1e-4 <= x <= 100)
TEMPERATURE = real("a number from 0.05 to 10", lambda x: 0.05 <= x <= 10)
WEIGHTS = dataclasses.replace(SHARES, convert=several(real("", lambda _: True)).convert, expected="numbers")

INPUT, RATE, LORA = "model and data", "optimization", "LoRA"
REWARD = "rewards, and replies that the model writes"
RUN, DEVICE = "saving, validating and watching", "device and tuning (few runs need these)"


@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """Everything that can be set about training. An instance is always valid."""

    model: str | None = option(
        None,
        text("SOURCE"),
        INPUT,
        "a Hugging Face id, a model's folder or file, a run folder, or a preset such as tiny",
    )
    scratch: bool = option(False, SWITCH, INPUT, "take only the model's shape, and start from random weights")
    data: tuple[str, ...] = option(
        (),
        several(text("PATH")),
        INPUT,
        "files, a folder, or a data set's name on Hugging Face",
        "tinystories-small",
    )
    eval_data: tuple[str, ...] = option(
        (),
        several(text("PATH")),
        INPUT,
        "the validation data; everything in --data is then trained on",
        "held out from --data",
    )
    tokenizer: str | None = option(
        None,
        text("SOURCE"),
        INPUT,
        "a tokenizer's file, folder or Hugging Face id",
        "the model's; if it has none, one is trained on the data",
    )
    columns: tuple[str, ...] = option(
        (),
        NAMES_BY_ROLE,
        INPUT,
        "which keys or columns hold the data, as in prompt=question completion=answer",
    )
    mix: tuple[float, ...] = option(
        (),
        SHARES,
        INPUT,
        "the share of training that each --data gets, as in 3 1",
        "in proportion to their sizes",
    )
    chat_template: str | None = option(
        None,
        text("SOURCE"),
        INPUT,
        "another chat template: a file, a model that has one, or chatml",
        "the model's",
    )
    template_args: str | None = option(
        None, JSON_OBJECT, INPUT, 'settings of the chat template, as in {"enable_thinking": false}'
    )
    add_tokens: tuple[str, ...] = option(
        (), TOKENS, INPUT, "new tokens, each kept whole, whose embeddings are trained, with LoRA too"
    )
    pack: bool = option(False, SWITCH, INPUT, "let several short examples share a row, which saves time")
    share_prefixes: bool = option(
        False,
        SWITCH,
        INPUT,
        "in a packed row, compute a system prompt or a pair's prompt only once",
    )
    mask_prompt: bool = option(True, SWITCH, INPUT, "learn only the replies, and not the prompts")
    compact_vocab: bool = option(
        False,
        SWITCH,
        INPUT,
        "predict only the tokens that occur in the data; this is quicker, but gives a different loss",
    )
    allow: tuple[str, ...] = option(
        (), WORDS, INPUT, "go on despite a loss that would stop the command; each such error names its word"
    )

    loss: str = option(
        "auto",
        choice("auto", "sft", *PAIRED_LOSSES, "grpo", "distill", *POOLED_LOSSES),
        RATE,
        "sft learns the replies, while dpo and orpo learn from pairs of a chosen and a rejected reply; auto"
        " takes dpo for such pairs, grpo with --reward, and distill with --teacher. classify, regress, reward"
        " and contrastive train one answer for a whole text: a class, a number, a reward or a vector. For an "
        "encoder, auto takes the one that the data suits",
    )
    beta: float = option(
        0.1,
        BETA,
        RATE,
        "for dpo and grpo, how close the model stays to its start; for orpo, the weight of the preference",
        "0.1, or 0 for grpo",
    )
    teacher: str | None = option(
        None,
        text("SOURCE"),
        RATE,
        "a model with the same vocabulary, whose probabilities are learnt in place of the data's tokens",
    )
    teacher_quantize: str = option(
        "none", choice("none", "int4", "int8"), RATE, "round the teacher to 4 or 8 bits, to save memory"
    )
    divergence: str = option(
        "forward",
        choice("forward", "reverse"),
        RATE,
        "the direction of the KL divergence: forward covers all that the teacher might say, and reverse "
        "keeps to what it is likely to say",
        "forward, or reverse where the student writes",
    )
    on_policy: float = option(
        0.0,
        SHARE,
        RATE,
        "with --teacher, the share of the replies that the student writes itself",
        "0, or 1 for records with no reply",
    )
    steps: int = option(
        10000, integer(1), RATE, "how many steps to train for", "10000, or fewer for little data"
    )
    epochs: float | None = option(
        None, POSITIVE, RATE, "how many passes to make over the data; give this or --steps"
    )
    warmup: float = option(
        100,
        COUNT_OR_SHARE,
        RATE,
        "steps over which the learning rate rises; below 1, that share of the run",
        "100, or a tenth of a shorter run",
    )
    schedule: str = option(
        "cosine",
        choice("cosine", "linear", "constant"),
        RATE,
        "after the warm-up, cosine lowers the learning rate to a tenth, and linear to zero",
    )
    accum: int = option(
        10, integer(1), RATE, "steps whose gradients are added up for each update of the weights"
    )
    batch_size: int = option(1, integer(1, 4096), RATE, "rows in a batch; for contrastive, its records")
    mini_batch_size: int | None = option(
        None,
        integer(1, 4096),
        RATE,
        "for contrastive, the rows that run at once; this sets the memory, and does not change the gradient",
        f"up to {PIECE_TOKENS:,} tokens",
    )
    seq_len: int = option(
        256,
        integer(1, LONGEST_SEQUENCE),
        RATE,
        "tokens in a row",
        "256 for text; enough for the longest example",
    )
    optimizer: str = option(
        "adamw", choice("adamw", "muon"), RATE, "muon needs fewer updates than adamw, but each takes longer"
    )
    lr: float = option(
        RATES["adamw"],
        NOT_NEGATIVE,
        RATE,
        "the learning rate at its peak",
        f"{RATES['adamw']:g}, or {RATES['muon']:g} with muon",
    )
    clip: float = option(1.0, NOT_NEGATIVE, RATE, "the largest norm of the gradient; 0 turns clipping off")
    weight_decay: float = option(0.1, NOT_NEGATIVE, RATE, "how strongly the weights are pulled towards zero")
    seed: int = option(42, integer(0, 2**32 - 1), RATE, "the seed of random weights and of the data's order")

    reward: tuple[str, ...] = option(
        (),
        FUNCTIONS,
        REWARD,
        "learn from the sum of these rewards: exact-match, final-number, json, regex:PATTERN, or a function "
        "of yours as FILE.py:NAME",
    )
    reward_weights: tuple[float, ...] = option((), WEIGHTS, REWARD, "the weight of each reward", "1 for each")
    group_size: int = option(
        8, integer(1, 1024), REWARD, "how many replies are written to each prompt", "8, or 1 with a teacher"
    )
    prompts_per_step: int = option(4, integer(1, 4096), REWARD, "how many prompts a step writes replies to")
    max_tokens: int | None = option(
        None,
        integer(1, LONGEST_SEQUENCE),
        REWARD,
        "the most tokens in such a reply",
        "256, or with exact-match a few more than the longest answer",
    )
    temperature: float = option(1.0, TEMPERATURE, REWARD, "how freely those replies are drawn")

    lora_rank: int = option(
        0,
        integer(0, 4096),
        LORA,
        "train a LoRA adapter, a small set of extra weights, of this rank; 0 trains every weight instead",
    )
    lora_alpha: float | None = option(
        None, POSITIVE, LORA, "the adapter's output is scaled by alpha / rank", "twice the rank"
    )
    lora_targets: tuple[str, ...] = option(
        EVERY_PROJECTION,
        TARGETS,
        LORA,
        "the projections to adapt, such as q_proj v_proj, or all-linear; experts adds routed experts",
        "every projection",
    )
    lora_layers: int | None = option(
        None, integer(1), LORA, "adapt only this many of the last layers, which is quicker", "every layer"
    )
    adapter: str | None = option(None, text("FOLDER"), LORA, "a PEFT or mlx-lm adapter to start from")
    quantize: str = option(
        "none",
        choice("none", "int4", "int8"),
        LORA,
        "round the weights that are not trained to 4 or 8 bits, to save memory",
    )

    out: str | None = option(
        None, text("FOLDER"), RUN, "the run folder, which gets the checkpoints and the logs", "runs/MODEL"
    )
    resume: bool = option(False, SWITCH, RUN, "go on with the run in --out, with the options that it stored")
    save_every: int = option(500, integer(0), RUN, "steps between checkpoints; 0 saves only at the end")
    keep_checkpoints: int = option(
        3, integer(1), RUN, "how many of the latest checkpoints to keep, besides the best"
    )
    eval_every: int = option(
        500,
        integer(0),
        RUN,
        "steps between validations, which measure the loss on held-out data; 0 validates only at the start "
        "and the end",
    )
    eval_batches: int | None = option(
        None,
        integer(0),
        RUN,
        "the most batches in a validation; no more is held out than they hold, and 0 trains on everything",
        "as many as the held-out data fills",
    )
    patience: int | None = option(
        None, integer(1), RUN, "end after this many validations in a row with no new best loss"
    )
    max_time: float | None = option(None, DURATION, RUN, "save and stop after this long, such as 90s or 8h")
    sample_prompt: str | None = option(
        None, text("TEXT"), RUN, "have the model continue this text at each validation"
    )
    sample_tokens: int = option(48, integer(0, 2**20), RUN, "the most tokens in a sample; 0 writes none")
    dashboard: bool = option(False, SWITCH, RUN, "show a live dashboard in place of the progress bar")
    profile: bool = option(False, SWITCH, RUN, "also print the device's settings, and where the time went")
    report_to: tuple[str, ...] = option(
        (),
        several(choice("tensorboard", "wandb")),
        RUN,
        "also send the metrics to tensorboard, wandb or both",
    )

    device: str = option(
        "auto",
        choice("auto", "ane", "gpu", "emulator"),
        DEVICE,
        "on a Mac, auto trains on the Neural Engine (ane) and writes text on the GPU; elsewhere it takes the "
        "emulator",
    )
    gpu_share: float | str = option(
        0.0,
        SHARE_OR_AUTO,
        DEVICE,
        "the share of each update's rows that the GPU runs beside the device; auto times both and chooses",
        "0",
    )
    sample_on: str = option(
        "auto",
        choice("auto", "gpu", "device"),
        DEVICE,
        "where the model writes the replies that it trains on; the GPU writes the next while the device "
        "trains, and auto takes it on a Mac if memory allows",
    )
    chip: str | None = option(
        None,
        text("CHIP"),
        DEVICE,
        "the chip whose limits and arithmetic to follow, from m1 to m6",
        "this Mac's, or else m4",
    )
    arithmetic: str = option(
        "auto",
        choice("auto", "exact", "fast"),
        DEVICE,
        "exact makes the emulator round as the chip does, which is slower; auto is exact if you give --chip",
    )
    plan: str = option(
        "auto",
        choice("auto", "classic", "fused"),
        DEVICE,
        "fused runs a layer as a few large programs, and classic as more and smaller ones",
    )
    weights: str = option(
        "auto",
        choice("auto", "packed", "separate", "baked", "streamed"),
        DEVICE,
        "how the weights reach the device: packed into one input, as separate inputs, baked into the "
        "programs, or streamed a layer at a time to save memory",
    )
    recompute: str = option(
        "auto",
        choice("auto", "on", "off"),
        DEVICE,
        "run each layer again in the backward pass, to save memory; auto does so if the run would not fit",
    )
    offload: str = option(
        "auto",
        choice("auto", "on", "off"),
        DEVICE,
        "leave frozen weights on disk, and read each layer as it is needed; auto does so if they do not fit",
    )
    activation: str = option(
        "auto",
        choice("auto", "exp", "sigmoid"),
        DEVICE,
        "the operation that SiLU and GELU are built on; sigmoid is a less accurate fallback",
    )
    avoid: tuple[str, ...] = option(
        (),
        several(text("FORM")),
        DEVICE,
        "techniques for the programs to do without, such as tiles",
    )
    tile: int | None = option(
        None,
        multiple(32, TILES[0]),
        DEVICE,
        "cut large matrix products into tiles of about this many rows and columns",
        "chosen for you",
    )
    dw_share: float | None = option(
        None,
        SHARE,
        DEVICE,
        "the share of the weights' gradients that the device computes in place of the CPU, from 0 to 1",
        "chosen for you",
    )
    classifier_share: float | None = option(
        None,
        SHARE,
        DEVICE,
        "the share of the output layer that the device computes in place of the CPU, from 0 to 1",
        "chosen for you",
    )
    fold: int | None = option(
        None,
        integer(1, 4096),
        DEVICE,
        "run this many steps of an update together, as one large batch",
        "chosen for you",
    )
    lanes: int | None = option(
        None,
        integer(1, 2),
        DEVICE,
        "2 splits each batch, so that the CPU and the device work at the same time",
        "chosen for you",
    )
    compile_budget: int | None = option(
        None,
        integer(1),
        DEVICE,
        "how many programs a process may compile before it saves and restarts",
        "100 on a Neural Engine",
    )

    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False, repr=False)
    """The names of those that the user set, which no default may change."""

    def __post_init__(self) -> None:
        for name in FIELDS:
            object.__setattr__(self, name, checked(name, getattr(self, name)))

    def __repr__(self) -> str:
        changed = (name for name in FIELDS if getattr(self, name) != FIELDS[name].default)
        return f"Options({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def is_paired(self) -> bool:
        """Whether the loss takes replies in twos."""
        return self.loss in PAIRED_LOSSES

    @property
    def rows_together(self) -> int:
        """The rows that one example takes: two for a pair, unless it is packed."""
        return 2 if self.is_paired and not self.share_prefixes else 1

    @property
    def policy_temperature(self) -> float:
        """What divides the logits in training. A reward's gradient is that of the policy that was sampled."""
        return self.temperature if self.loss == "grpo" else 1.0

    def in_pieces(self) -> Options:
        """Gives the options of what the device runs at once. A contrastive batch is run in such pieces."""
        if self.loss != "contrastive":
            return self
        unit = self.lanes or 1
        rows = self.mini_batch_size or unit * max(1, PIECE_TOKENS // (unit * self.seq_len))
        return self.replace(batch_size=rows, mini_batch_size=rows, fold=1, pack=True)

    @property
    def warmup_steps(self) -> int:
        """The warm-up in steps, whether it was given so or as a share."""
        return math.ceil(round(self.warmup * self.steps, 9)) if self.warmup < 1 else int(self.warmup)

    @classmethod
    def from_keywords(cls, /, **keywords: Any) -> Options:
        return cls().giving(**keywords)

    def giving(self, /, **keywords: Any) -> Options:
        """Gives a copy with these values, which count as the user's own."""
        return dataclasses.replace(self.replace(**keywords), given=self.given.union(keywords))

    def with_changes_given(self) -> Options:
        """Gives a copy in which each value that is not the default counts as the user's own."""
        changed = [name for name in FIELDS if getattr(self, name) != FIELDS[name].default]
        return dataclasses.replace(self, given=self.given.union(changed))

    def defaulting(self, /, **keywords: Any) -> Options:
        """Gives a copy with those of these values that the user has not set."""
        return self.replace(**{name: value for name, value in keywords.items() if name not in self.given})

    def replace(self, /, **keywords: Any) -> Options:
        """Gives a copy with these changes. A default learning rate follows the optimizer."""
        for name in keywords:
            check_name(name)
        if "optimizer" in keywords and "lr" not in self.given and self.lr == RATES[self.optimizer]:
            keywords.setdefault("lr", RATES[checked("optimizer", keywords["optimizer"])])
        return dataclasses.replace(self, **keywords)

    def given_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS if name in self.given}

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in FIELDS}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


FIELDS: Mapping[str, dataclasses.Field[Any]] = {
    field.name: field for field in dataclasses.fields(Options) if field.metadata
}


def longest_row(config: ModelConfig) -> int:
    """Gives the most tokens that both the model and the chips take."""
    return min(LONGEST_SEQUENCE, config.max_position_embeddings)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_name(name: str, others: tuple[str, ...] = ()) -> None:
    """Refuses a name that is no option's. The error may suggest one of `others` too."""
    if name in FIELDS:
        return
    if (switch := name.removeprefix("no_")) in FIELDS and isinstance(FIELDS[switch].default, bool):
        raise Error(f"there is no option {name}; did you mean {switch}=False?")
    raise Error(f"there is no option {name}{suggestion(name, [*FIELDS, *others])}")


def checked(name: str, value: Any, others: tuple[str, ...] = ()) -> Any:
    """The stored form of an option's value. `others` is as for `check_name`."""
    check_name(name, others)
    field = FIELDS[name]
    if value is None and field.default in (None, ()):
        return field.default
    return checked_as(name, value, field.metadata["kind"])


def checked_as(name: str, value: Any, kind: ValueKind) -> Any:
    """The same for a flag that need not be one of the options."""
    return kind.check(flag(name), value)


def shown(value: object) -> str:
    """An option's value, for a message."""
    if isinstance(value, bool):
        return "on" if value else "off"
    if value is None or value == ():
        return "not set"
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
