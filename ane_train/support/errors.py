"""The errors that a user can cause. Commands print them without a traceback."""

import re
import textwrap

from ane_train.support.flag_words import for_reader
from ane_train.support.wording import printable


class Error(Exception):
    """Bad input, or a failure with a known cause; the message says what to do."""

    def __str__(self) -> str:
        return for_reader(printable(super().__str__()))


class DeviceError(Error):
    """The device refused or failed a compile, load or evaluation."""


class WeightFileError(Error):
    """The file that a model's weights stay in has changed, or can no longer be read."""


class CompileBudgetError(Error):
    """This process has used the compiles that it may make."""


class RangeError(Error):
    """A pass overflows fp16 at every scale."""


class DivergenceError(Error):
    """Training cannot go on usefully. The weights that show it are not saved."""

    @classmethod
    def at(cls, step: int, problem: str, lr: float) -> "DivergenceError":
        return cls(
            f"training diverged at step {step}: {problem}. Try a lower --lr (it is {lr:g}) or a longer "
            "--warmup in a new run. If this one has a folder, RUN/best keeps what it had learnt"
        )


def short_cause(error: Exception, lines: int = 1) -> str:
    """A library's error message on one line, without any address that would crowd out the cause."""
    cause = re.sub(r"https?://([^/\s]+)/\S*\w", r"\1", " ".join(str(error).strip().splitlines()[:lines]))
    return textwrap.shorten(cause, 160 * lines, placeholder="...") or type(error).__name__
