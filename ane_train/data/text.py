"""Reads text files as people save them, a block at a time."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ane_train.errors import Error

BLOCK_BYTES = 1 << 16

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def byte_order_mark(head: bytes) -> bytes:
    return next((mark for mark in _BYTE_ORDER_MARKS if head.startswith(mark)), b"")


def read_text(path: Path) -> Iterator[str]:
    """The file's text in blocks, without its byte-order mark, and with each line ending in "\\n"."""
    with reading(path) as file:
        mark = byte_order_mark(file.read(4))
        file.seek(len(mark))
        encoding = _BYTE_ORDER_MARKS.get(mark, "UTF-8")
        decoder = codecs.getincrementaldecoder(encoding)()
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        line = 1
        at_end = False
        while not at_end:
            block = file.read(BLOCK_BYTES)
            at_end = not block
            try:
                text = newlines.decode(decoder.decode(block, at_end), at_end)
            except UnicodeDecodeError as error:
                line += newlines.decode(error.object[: error.start].decode(encoding), True).count("\n")
                raise Error(
                    f"{path}, line {line}: byte 0x{error.object[error.start]:02x} is not valid {encoding}; "
                    "save the file as UTF-8"
                ) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise Error(f"{path}, line {line}: a zero byte, which text does not hold; save it as UTF-8")
            line += text.count("\n")
            if text:
                yield text
