"""Hashes records by their words, so that copies, and answers to one prompt, can be found."""

import hashlib

from ane_train.data.records.kinds import Completion, Pair, Record, Text, Tokens


def keys_of(record: Record) -> tuple[int, int]:
    """Hashes of the record's words, and of its prompt's. Its form, case and spacing make no difference."""
    if isinstance(record, Pair):
        return keys_of(record.chosen)
    if isinstance(record, Text):
        return (key_of_words(record.text),) * 2
    if isinstance(record, Tokens):
        return _keys_of_ids(record)
    if isinstance(record, Completion):
        prompt = f"{record.system} {record.prompt}"
        return key_of_words(f"{prompt} {record.completion}"), key_of_words(prompt)
    texts = [f"{turn['content']} {turn.get('tool_calls', '')}" for turn in record.messages]
    learnt = (
        n for n, turn in enumerate(record.messages) if turn["role"] == "assistant" and turn.get("weight", 1)
    )
    return key_of_words(" ".join(texts)), key_of_words(" ".join(texts[: next(learnt, 0)]))


def _keys_of_ids(record: Tokens) -> tuple[int, int]:
    whole = key_of_words(str([ids for ids, _ in record.sequences]))
    ids, learnt = record.sequences[0]
    given = [*learnt[1:], True].index(True)
    return whole, key_of_words(str(ids[: given + 1])) if given else whole


def key_of_words(text: str) -> int:
    words = " ".join(text.casefold().split())
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), signed=True)
