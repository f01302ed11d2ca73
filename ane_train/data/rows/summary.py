"""What a data set will teach, for the user to check before the first step."""

from dataclasses import dataclass, field
from itertools import groupby

from ane_train.data.rows.examples import Row
from ane_train.support.wording import counted, printable, summarise
from ane_train.tokenizer.tokenizer import Tokenizer

_SHOWN_CHARACTERS = 240  # Of each part of the example.
_SHOWN_PARTS = 8
_BREAKS = str.maketrans({"\n": "\\n", "\t": "\\t"})


@dataclass(frozen=True)
class Stretch:
    """A stretch of an example that is all learnt, or all given."""

    text: str
    learnt: bool


@dataclass(frozen=True)
class SourceSummary:
    """What one source of a mixture gives. One that is only for validation has a share of 0."""

    name: str
    unit: str
    training_size: int
    held_out: str  # A count with its unit, which need not be that of training.
    share: float  # Of the training rows.
    passes_per_epoch: float
    example: tuple[Stretch, ...]

    def __str__(self) -> str:
        if not self.share:
            return f"{self.name}: {self.held_out} for validation"
        return (
            f"{self.name}: {100 * self.share:.3g}% of the rows; {counted(self.training_size, self.unit)} to "
            f"train on, {self.held_out} held out; {passes(self.passes_per_epoch)} in an epoch"
        )


@dataclass(frozen=True)
class Summary:
    """What was read, and how. `str()` gives it as plain text, and `dataclasses.asdict` as JSON's types."""

    example: tuple[Stretch, ...]  # Empty if there is no tokenizer.
    unit: str  # What the next two count: "example", "pair", "prompt" or "token", which a mixture has last.
    training_size: int
    held_out_size: int
    seq_len: int
    rows_per_epoch: int
    packed: bool
    padding_share: float
    shares_prefixes: bool = False
    sources: tuple[SourceSummary, ...] = ()  # Empty unless several are mixed.
    # The rest is known only where the files were read, and not to a run that resumes on its own tokens.
    forms: dict[str, int] = field(default_factory=dict)  # How many records, or files, are in each form.
    used_keys: tuple[str, ...] = ()
    ignored_keys: tuple[str, ...] = ()
    training_files: tuple[str, ...] = ()
    validation_files: tuple[str, ...] = ()  # Empty if the held-out part is taken from the training files.
    left_out_files: dict[str, str] = field(default_factory=dict)  # With the reason.
    skipped: int = 0
    truncated: int = 0
    notices: tuple[str, ...] = ()  # About the records. These were logged too, so `lines` leaves them out.

    def lines(self) -> list[tuple[str, str]]:
        """A label and its text for each line. No text holds a control character."""
        several = len(self.forms) > 1
        left_out = [f"{name} ({reason})" for name, reason in self.left_out_files.items()]
        keys = ", ".join(self.used_keys)
        sizes = [f"{counted(self.training_size, self.unit)} to train on", f"{self.held_out_size:,} held out"]
        if self.sources:
            sizes = []
        sizes += [
            f"{n:,} {what}" for n, what in [(self.skipped, "left out"), (self.truncated, "truncated")] if n
        ]
        rows = f"{self.rows_per_epoch:,} in an epoch, each of {counted(self.seq_len, 'token')}"
        rows += f"{', packed' if self.packed else ''}; {self.padding_share:.1%} is padding"
        lines = [
            (
                "form",
                ", ".join(f"{name} ({count:,})" if several else name for name, count in self.forms.items()),
            ),
            ("keys", keys + (f"; ignored: {summarise(self.ignored_keys, 12)}" if self.ignored_keys else "")),
            ("files", summarise(self.training_files, 6)),
            ("validation", summarise(self.validation_files, 6)),
            ("not used", summarise(left_out, 6)),
            ("size", ", ".join(sizes)),
            ("rows", "" if self.unit == "prompt" else rows),
        ]
        for source in self.sources:
            lines += [("source", str(source)), *_example_lines(source.example)]
        if not self.sources:
            lines += _example_lines(self.example)
        return [(label, printable(text).translate(_BREAKS)) for label, text in lines if text]

    def __str__(self) -> str:
        return "\n".join(f"{label + ':':<12}{text}" for label, text in self.lines())


def _example_lines(example: tuple[Stretch, ...]) -> list[tuple[str, str]]:
    return [
        ("learns" if part.learnt else "is given", shortened(part.text)) for part in example[:_SHOWN_PARTS]
    ]


def passes(count: float) -> str:
    """Words a number of passes over some data."""
    shown = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    return f"{shown} {'pass' if shown == '1' else 'passes'}"


def decoded(row: Row, tokenizer: Tokenizer) -> tuple[Stretch, ...]:
    """The row's text, cut where its targets begin and end."""
    learnt = [False, *row.targets] if row.targets is not None else [True] * len(row.ids)
    parts, before, start = [], 0, 0
    for is_target, run in groupby(learnt):
        stop = start + len(list(run))
        # A token's text depends on the one before, so each stretch is decoded behind the last.
        shown, text = (tokenizer.decode(row.ids[before:end], keep_special=True) for end in (start, stop))
        parts.append(Stretch(text[len(shown) :], bool(is_target)))
        before, start = start, stop
    return tuple(parts if parts[-1].learnt or parts[-1].text.strip() else parts[:-1])


def shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS + 7 else f"{text[:half]} [...] {text[-half:]}"
