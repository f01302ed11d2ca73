"""What reading found out about the data. It is cached with the tokens, so each start can say it again."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.wording import counted

SPELLS_CONTROL_TOKEN = "the text spells out a control token, and the model gets that token, not the letters"

_MAX_KEYS = 64  # Some data uses its ids as keys.

logger = logging.getLogger("ane_train")


@dataclass
class Notes:
    """Counts of the records, of their keys, and of each remark that the user should hear."""

    records: int = 0
    left_out: int = 0
    unscorable: int = 0  # Those of `left_out` that were meant as examples, but have nothing to score.
    forms: dict[str, int] = field(default_factory=dict)
    used_keys: dict[str, int] = field(default_factory=dict)
    ignored_keys: dict[str, int] = field(default_factory=dict)
    stop_ids: list[int] = field(default_factory=list)
    input_starts: list[int] = field(default_factory=list)  # Each input's first example, or first token.
    counts: dict[str, int] = field(default_factory=dict)  # Of each remark.
    firsts: dict[str, tuple[int, str, str]] = field(default_factory=dict)  # Its input, place and detail.
    words: dict[str, str] = field(default_factory=dict)  # The --allow word of each that admits a loss.

    def __post_init__(self) -> None:
        self.move_to(0, "")
        self._first_blank: tuple[int, int, int] | None = None  # Its input, its line, and the records before.

    def move_to(self, input_number: int, place: str) -> None:
        """Makes later remarks refer to this record."""
        if not place:  # A new file begins.
            self._splits: set[bool] = set()
        self._input_number, self._place = input_number, place
        self._made: set[str] = set()

    def remark(self, text: str, detail: str = "", count: int = 1, *, word: str = "") -> None:
        """Counts a remark, once for a record. With an --allow `word`, it will stop the job."""
        if text not in self._made:
            self._made.add(text)
            self.counts[text] = self.counts.get(text, 0) + count
            self.firsts.setdefault(text, (self._input_number, self._place, detail))
            if word:
                self.words[text] = word

    def note_split(self, key: str, is_for_training: bool) -> None:
        """Stops the job once a key has marked both records for training and held-out ones."""
        if is_for_training not in self._splits and self._splits:
            text = f'"{key}" changes between training and held-out data; put each split in its own file'
            self.remark(text, word="mixed-splits")
        self._splits.add(is_for_training)

    def leave_out(self, reason: str, *, unscorable: bool = False) -> None:
        self.left_out += 1
        self.unscorable += unscorable
        self.remark(f"left out, as {reason}")

    def pass_blank(self, line: int) -> None:
        """Remembers the first line that stands where a record would, and is blank."""
        self._first_blank = self._first_blank or (self._input_number, line, self.records)

    def first_gap(self, labels: Sequence[str]) -> str:
        """Gives the place of that line, if a record follows it. `labels` name the inputs."""
        if not self._first_blank:
            return ""
        number, line, records_before = self._first_blank
        return f"{labels[number]}, line {line}" if self.records > records_before else ""

    def report(self, labels: Sequence[str]) -> list[str]:
        """Stops at a loss that the user has not allowed, logs the other remarks, and gives all of them."""
        notices = list(self._notices(labels))
        for text, notice in zip(self.counts, notices, strict=True):
            if text in self.words:
                stop_unless_allowed(self.words[text], notice)
            else:
                logger.warning("%s", notice)
        return notices

    def _notices(self, labels: Sequence[str]) -> Iterator[str]:
        """Gives a sentence for each remark. `labels` name the inputs."""
        for text, count in self.counts.items():
            number, place, detail = self.firsts[text]
            where = ", ".join(filter(None, [labels[number], place])) + (f": {detail}" if detail else "")
            amount = f"{count:,} of {counted(self.records, 'record')}" if place else counted(count, "place")
            yield f"{amount}: {text} ({'the first is ' if count > 1 else ''}in {where})."

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Notes":
        return cls(**json.loads(content))


def tally(counts: dict[str, int], names: Iterable[str]) -> None:
    for name in names:
        if name in counts or len(counts) < _MAX_KEYS:
            counts[name] = counts.get(name, 0) + 1
