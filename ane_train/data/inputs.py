"""One input, and what its content shows it to be."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ane_train.data.documents import Document
from ane_train.data.text import byte_order_mark, read_text, reading
from ane_train.data.token_files import has_llmc_magic
from ane_train.errors import Error

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_RECORD_KEY = re.compile(r'"(text|prompt|completion|messages)"\s*:')
_OTHER_FORMATS = {
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard; unpack it first",
    b"\xfd7zXZ\0": "compressed with xz; unpack it first",
    b"PK\x03\x04": "a zip archive or an office document; unpack it, or save it as text",
    b"PAR1\x15": "a Parquet file; convert it to JSON Lines",
    b"%PDF-": "a PDF; save it as text",
    b"{\\rtf": "rich text; save it as plain text",
    b"\x93NUMPY": "a NumPy file; write its ids with array.astype('uint16').tofile('tokens.bin')",
}
_LFS_POINTER = b"version https://git-lfs"


class Kind(Enum):
    TEXT = "text"
    RECORDS = "examples"
    TOKENS = "token ids"


class NotDataError(Error):
    """The file is empty or of a foreign kind: an error if it was named, passed over in a folder."""


@dataclass(frozen=True)
class Input:
    path: Path
    kind: Kind
    separator: str | None = None  # Stands between the documents of a text that has several.

    def documents(self) -> Iterator[Document]:
        if self.separator is None:
            yield Document(str(self.path), read_text(self.path))
            return
        rest = ""
        for block in read_text(self.path):
            *whole, rest = (rest + block).split(self.separator)
            yield from (Document(str(self.path), [text.strip()]) for text in whole if text.strip())
        if rest.strip():
            yield Document(str(self.path), [rest.strip()])

    def digest(self) -> str:
        """Of all that decides the tokens, apart from the tokenizer."""
        digest = hashlib.sha256(repr((self.kind.name, self.separator)).encode())
        with reading(self.path) as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.hexdigest()


def recognise(path: Path) -> Input:
    with reading(path) as file:
        head = file.read(4096)
    suffix = path.suffix.lower()
    if not head:
        raise NotDataError(f"{path} is empty")
    if head.startswith(_LFS_POINTER):
        raise Error(f"{path} is a Git LFS pointer, not the data; fetch the data with `git lfs pull`")
    for magic, what in _OTHER_FORMATS.items():
        # Two bytes are just one id, and a token file may begin with any.
        if head.startswith(magic) and (suffix != ".bin" or len(magic) > 2):
            raise NotDataError(f"{path} is {what}")
    if suffix == ".bin" or has_llmc_magic(head):
        return Input(path, Kind.TOKENS)
    if b"\0" in head and not byte_order_mark(head):
        problem = Error if suffix in (".txt", *_JSON_SUFFIXES) else NotDataError
        line = head.count(b"\n", 0, head.index(b"\0")) + 1
        raise problem(
            f"{path}, line {line}: a zero byte, so the file is binary, or UTF-16 with no byte-order mark; "
            "save text as UTF-8, and give a file of uint16 token ids a name that ends in .bin"
        )
    start = next((text for block in read_text(path) if (text := block.lstrip())), "")
    if not start:
        raise NotDataError(f"{path} is empty, apart from white space")
    if suffix in _JSON_SUFFIXES or (_JSON_START.match(start) and _RECORD_KEY.search(start)):
        return Input(path, Kind.RECORDS)
    return Input(path, Kind.TEXT)
