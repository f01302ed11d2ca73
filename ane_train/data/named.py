"""The corpora that have a name: TinyStories from the hub, and Python's language reference."""

import hashlib
import logging
import re
import textwrap
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

from ane_train.cache import cache_folder, write_whole
from ane_train.data.bpe import END_OF_TEXT
from ane_train.data.inputs import Input, Kind
from ane_train.errors import Error

DEFAULT = "tinystories-small"
OFFLINE = "python-docs"
ANSWER_SECONDS = 5.0

_REPOSITORY = "roneneldan/TinyStories"
_TRAIN, _VALID = "TinyStoriesV2-GPT4-train.txt", "TinyStoriesV2-GPT4-valid.txt"
# name: the files to train on, and those to validate on
_HUB_FILES: dict[str, tuple[list[str], list[str]]] = {
    "tinystories": ([_TRAIN], [_VALID]),
    DEFAULT: ([_VALID], []),
}
NAMES = (*_HUB_FILES, OFFLINE)

logger = logging.getLogger("ane_train")


class FetchError(Error):
    def __init__(self, cause: str) -> None:
        super().__init__(f"cannot fetch TinyStories ({_REPOSITORY}) from the Hugging Face hub: {cause}")
        self.cause = cause


def open_named(name: str) -> tuple[list[Input], list[Input]]:
    """The training inputs and the validation inputs."""
    if name == OFFLINE:
        return [Input(_language_reference(), Kind.TEXT, END_OF_TEXT)], []
    train, valid = (
        [Input(_fetch(file), Kind.TEXT, END_OF_TEXT) for file in files] for files in _HUB_FILES[name]
    )
    return train, valid


def _fetch(filename: str) -> Path:
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(_REPOSITORY, filename, repo_type="dataset")
        if isinstance(cached, str):
            return Path(cached)
        size = _ask_size(hub.hf_hub_url(_REPOSITORY, filename, repo_type="dataset"))
        logger.info("Downloading %s (%.0f MB)", filename, size / 1e6)
        return Path(hub.hf_hub_download(_REPOSITORY, filename, repo_type="dataset"))
    except Exception as error:  # Which classes these are depends on the HTTP library that the hub uses.
        raise FetchError(short_cause(error)) from None


def short_cause(error: Exception, lines: int = 1) -> str:
    """A failed download's message on one line, without the address that would crowd out the cause."""
    cause = re.sub(r"https?://([^/\s]+)/\S*\w", r"\1", " ".join(str(error).strip().splitlines()[:lines]))
    return textwrap.shorten(cause, 160 * lines, placeholder="...") or type(error).__name__


def _ask_size(url: str) -> int:
    """One question with a deadline, since a download retries for long, and a name look-up has no timeout."""
    import huggingface_hub as hub

    answer: Future[int] = Future()

    def ask() -> None:
        try:
            answer.set_result(hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS).size or 0)
        except Exception as error:
            answer.set_exception(error)

    thread = Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if not answer.done():
        raise TimeoutError(f"no answer in {ANSWER_SECONDS:g} seconds")
    return answer.result()


def _language_reference() -> Path:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise Error("this Python has no language reference (pydoc_data.topics); give --data") from None
    # Several topics have the same text, which must not be on both sides of the split.
    content = END_OF_TEXT.join(dict.fromkeys(topics[name] for name in sorted(topics))).encode()
    path = cache_folder("corpora") / f"{OFFLINE}-{hashlib.sha256(content).hexdigest()[:16]}.txt"
    try:
        if not path.exists() or path.read_bytes() != content:
            write_whole(path, content)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    return path
