"""Chooses what to hold out for validation: a fair sample, none of which is trained on.

Neither the seed nor the order of the examples has a say in it.
"""

import hashlib
import logging
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from ane_train.data.notes import counted
from ane_train.data.records import Completion, Pair, Record, Text

Span = tuple[int, int]  # A start and a stop in a stream of tokens.

_ONE_IN = 10
_MAX_TOKENS = 1 << 20
_MAX_EXAMPLES = 1000
_MAX_SPANS = 16
_WANTED_SPANS = 8

logger = logging.getLogger("ane_train")


def keys_of(record: Record) -> tuple[int, int]:
    """Hashes of the record's words, and of its prompt's. Its form, case and spacing make no difference."""
    if isinstance(record, Pair):
        return keys_of(record.chosen)
    if isinstance(record, Text):
        return (_key(record.text),) * 2
    if isinstance(record, Completion):
        prompt = f"{record.system} {record.prompt}"
        return _key(f"{prompt} {record.completion}"), _key(prompt)
    texts = [f"{turn['content']} {turn.get('tool_calls', '')}" for turn in record.messages]
    learnt = (
        n for n, turn in enumerate(record.messages) if turn["role"] == "assistant" and turn.get("weight", 1)
    )
    return _key(" ".join(texts)), _key(" ".join(texts[: next(learnt, 0)]))


def example_quota(size: int) -> int:
    return min(max(1, size // _ONE_IN), _MAX_EXAMPLES, size - 1)


def held_out_examples(content_keys: np.ndarray, prompt_keys: np.ndarray, files: np.ndarray) -> np.ndarray:
    """True for each example to hold out. `files` has the number of the file that each came from."""
    quota = example_quota(len(files))
    # Answers to one question stay together. A prompt that very many share is a task, not a question.
    _, prompt_of, sharing = np.unique(prompt_keys, return_inverse=True, return_counts=True)
    keys = np.where(sharing[prompt_of] <= min(max(2, quota // 2), len(files) - 1), prompt_keys, content_keys)
    _, group_of, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    held = np.zeros(len(sizes), bool)
    if len(sizes) < 2:
        return held[group_of]
    # Each file keeps a group for training, unless the files are so small that too little would be left.
    kept = np.zeros(files.max() + 1, np.int64)
    np.maximum.at(kept, files, group_of)
    free = np.setdiff1d(np.arange(len(sizes)), kept)
    if 2 * sizes[free].sum() < quota:
        free = np.arange(len(sizes) - 1)
    room = quota
    for group in free[sizes[free] <= quota]:  # In the order of their hashes, which is a random one.
        if sizes[group] <= room:
            held[group] = True
            room -= sizes[group]
        if not room:
            break
    if not held.any():
        held[free[sizes[free].argmin()]] = True
    chosen = held[group_of]
    _announce_whole(len(np.setdiff1d(files[chosen], files[~chosen])))
    return chosen


def token_quota(size: int, seq_len: int) -> int:
    held = min(max(2, size // _ONE_IN), _MAX_TOKENS, size - seq_len - 1)
    return held if held >= 2 else 0


def held_out_spans(
    size: int, seq_len: int, file_starts: Sequence[int], whole_rows: bool = True
) -> list[Span]:
    """Spans spread evenly over a stream, with at least a row's tokens before, between and after them.

    With `whole_rows`, the text before each fills its rows exactly, so that an epoch repeats none of it.
    """
    held, window = token_quota(size, seq_len), seq_len + 1
    count = min(max(held // window, _WANTED_SPANS), _MAX_SPANS, (size - held) // (2 * window), held // 2)
    edges = [*file_starts, size]

    def placed(sparing: bool) -> list[Span]:
        spans: list[Span] = []
        for n in range(count or int(held > 0)):
            start, stop = size - held, size
            if count:
                start = (size - held) * (2 * n + 1) // (2 * count) + held * n // count
                start -= (start - (spans[-1][1] if spans else 0) - 1) % seq_len * whole_rows
                stop = start + held * (n + 1) // count - held * n // count
            spans.append(_sparing_files((start, stop), edges) if sparing else (start, stop))
        return spans

    spared = placed(sparing=True)
    if 2 * sum(stop - start for start, stop in spared) >= held:
        return [(start, stop) for start, stop in spared if stop - start >= 2]
    spans = placed(sparing=False)
    _announce_whole(sum(max(0, bisect_left(edges, b + 1) - bisect_left(edges, a) - 1) for a, b in spans))
    return spans


def _sparing_files(span: Span, edges: list[int]) -> Span:
    """The span, ended in the middle of the first file that it would hold out whole."""
    start, stop = span
    first = bisect_left(edges, start)
    if first + 1 < len(edges) and edges[first + 1] <= stop:
        return start, (edges[first] + edges[first + 1]) // 2
    return span


def _announce_whole(files: int) -> None:
    if files:
        logger.warning("The files are so small that validation takes %s whole.", counted(files, "file"))


def _key(text: str) -> int:
    words = " ".join(text.casefold().split())
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), signed=True)
