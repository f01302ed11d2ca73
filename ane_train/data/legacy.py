"""Where version 1 of the data rules differs from today's. Runs that began with it resume with it.

Nothing here may change. Version 1 also takes records only in their plain form (`records.to_record`), reads a
table as text, adds start and end tokens to a text file whatever it spells out, and has rows of its own in
`streams`.
"""

import logging
import re
from collections.abc import Sequence

import numpy as np

from ane_train.data.records import Chat
from ane_train.data.shuffle import shuffled
from ane_train.data.split_names import Split
from ane_train.data.tokenizer import Tokenizer

RECORD_KEY = re.compile(r'"(text|prompt|completion|messages)"\s*:')
_OTHER_SPLITS = {"test", "dev", "eval"}

logger = logging.getLogger("ane_train")


def is_about_the_data(name: str) -> bool:
    return name.lower().partition(".")[0] in ("readme", "license", "licence")


def splits_in_folder(names: Sequence[str]) -> list[Split | None]:
    splits = [_split(name) for name in names]
    train = [name for name, split in zip(names, splits, strict=True) if split is Split.TRAIN]
    by_role = Split.VALID in splits or all(_words(name) & {"train", *_OTHER_SPLITS} for name in names)
    if (train and by_role) or any(re.match(r"train[./]", name.lower()) for name in train):
        return splits
    return [None] * len(names)


def splits_of_files(names: Sequence[str]) -> list[Split | None]:
    splits = [_split(name) for name in names]
    if Split.TRAIN not in splits:
        return [None] * len(names)
    for name, split in zip(names, splits, strict=True):
        if split is None and _words(name) & _OTHER_SPLITS:
            logger.warning('%s counts as training data; to validate on it, put "valid" in its name.', name)
    return splits


def encode_chat(chat: Chat, tokenizer: Tokenizer) -> tuple[list[int], np.ndarray]:
    text, replies = tokenizer.data_template.render_with_replies(chat.messages, chat.tools)
    ids, offsets = tokenizer.encode_with_offsets(text)
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    targets = np.zeros(len(ids), bool)
    for index, (start, end) in replies.items():
        if chat.messages[index].get("weight", 1):
            targets |= (ends > start) & (starts < end)
    return ids, targets


def held_out_examples(size: int, count: int) -> np.ndarray:
    held = np.zeros(size, bool)
    held[[shuffled(index, size, key=0) for index in range(count)]] = True
    return held


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+", name.lower()))


def _split(name: str) -> Split | None:
    if _words(name) & {"val", "valid", "validation"}:
        return Split.VALID
    return Split.TRAIN if "train" in _words(name) else None
