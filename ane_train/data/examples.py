"""Turns a record into tokens, and says which of them the model learns to write."""

from typing import NamedTuple

import numpy as np

from ane_train.data.records import Chat, Completion, Record, Text
from ane_train.data.tokenizer import Tokenizer


class Example(NamedTuple):
    ids: list[int]
    targets: np.ndarray  # One boolean for each id.
    divisible: bool = False  # Plain text may go on in another row; a reply may not leave its prompt.


def encode_record(record: Record, tokenizer: Tokenizer, mask_prompt: bool) -> Example:
    if isinstance(record, Text):
        ids = _ended(tokenizer.encode_started(record.text), tokenizer) if record.text.strip() else []
        return Example(ids, np.ones(len(ids), bool), divisible=True)
    if isinstance(record, Chat):
        example = _encode_chat(record, tokenizer)
    elif tokenizer.has_chat_template:
        turns = [
            {"role": "user", "content": record.prompt},
            {"role": "assistant", "content": record.completion},
        ]
        example = _encode_chat(Chat(turns), tokenizer)
    else:
        example = _encode_completion(record, tokenizer)
    if not mask_prompt:
        example.targets[:] = True
    return example


def _encode_chat(chat: Chat, tokenizer: Tokenizer) -> Example:
    text, replies = tokenizer.data_template.render_with_replies(chat.messages, chat.tools)
    ids, offsets = tokenizer.encode_with_offsets(text)
    starts, ends = np.array(offsets, np.int64).reshape(-1, 2).T
    targets = np.zeros(len(ids), bool)
    for index, (start, end) in replies.items():
        if chat.messages[index].get("weight", 1):
            targets |= (ends > start) & (starts < end)
    return Example(ids, targets)


def _encode_completion(record: Completion, tokenizer: Tokenizer) -> Example:
    """The prompt keeps the tokens that it has in generation, where no completion follows it."""
    prompt = tokenizer.encode_prompt(record.prompt, chat=False)
    ids = _ended(prompt + _continuation(record, tokenizer), tokenizer)
    return Example(ids, np.arange(len(ids)) >= len(prompt))


def _continuation(record: Completion, tokenizer: Tokenizer) -> list[int]:
    # Encoded alone, the completion would gain a leading space from SentencePiece tokenizers. Where a
    # token would span the prompt's end, a line break stands in for the prompt.
    for context in (record.prompt, "\n"):
        head, whole = tokenizer.encode_many([context, context + record.completion])
        if whole[: len(head)] == head:
            return whole[len(head) :]
    return tokenizer.encode(record.completion, start=False)


def _ended(ids: list[int], tokenizer: Tokenizer) -> list[int]:
    return ids if tokenizer.end_id is None or ids[-1:] == [tokenizer.end_id] else [*ids, tokenizer.end_id]
