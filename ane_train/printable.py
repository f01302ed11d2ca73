"""Makes text from data, models and file names harmless to a terminal."""

import logging
import re

# Controls but for tab and newline, the marks that reorder or break a line, and halves of surrogate pairs.
UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each character that a terminal would act on spelled out, as in \\x1b."""
    return UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def spell_out(record: logging.LogRecord) -> bool:
    """A filter for the package's log, so that it is harmless whichever handler shows it."""
    record.msg, record.args = printable(record.getMessage()), None
    return True
