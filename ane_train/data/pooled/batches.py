"""Makes the batches of a pooled head from the records of a table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ane_train.data.batch import Batch
from ane_train.data.pooled.table import TextTable, Tokens
from ane_train.data.rows.packing import Deal


def batch_of_texts(rows: Sequence[Sequence[Tokens]], count: int, seq_len: int, **rest: Any) -> Batch:
    """Gives `count` rows, the first of which hold these texts."""
    tokens, types, segments = np.zeros((3, count, seq_len + 1), np.int32)
    for row, texts in enumerate(rows):
        end = 0
        for number, text in enumerate(texts, 1):
            start, end = end, end + len(text.ids)
            tokens[row, start:end], types[row, start:end] = text
            segments[row, start:end] = number
    return Batch(tokens, segments[:, :-1] != 0, segments, token_types=types if types.any() else None, **rest)


def batch_of_records(table: TextTable, rows: Sequence[np.ndarray], count: int, seq_len: int) -> Batch:
    """Gives rows of whole records. Its `labels` are those of its examples, in their order."""
    records = np.concatenate(rows)
    texts = [[table.tokens(text) for record in row for text in table.texts_of(record)] for row in rows]
    labels = table.labels_of(records) if table.kind else None
    return batch_of_texts(texts, count, seq_len, examples=len(records), labels=labels)


def contrastive_batch(table: TextTable, records: np.ndarray, seq_len: int) -> Batch:
    """Gives these records' texts, each once, in as many rows as they take.

    A row of `texts` has the examples that are a record's anchor, its positive and its negatives, and then -1.
    """
    listed = [table.texts_of(record) for record in records]
    distinct, index_of = distinct_texts(table, [text for each in listed for text in each])
    rows = packed_texts(table, distinct, seq_len)
    order = [text for row in rows for text in row]
    example_of = {text: example for example, text in enumerate(order)}
    texts = np.full((len(records), max(map(len, listed))), -1)
    for row, each in zip(texts, listed, strict=True):
        row[: len(each)] = [example_of[distinct[index_of[text]]] for text in each]
    arrays = {"texts": texts, "text_keys": table.text_keys[order]}
    laid = [list(map(table.tokens, row)) for row in rows]
    return batch_of_texts(laid, len(rows), seq_len, examples=len(records), arrays=arrays)


def distinct_texts(table: TextTable, texts: Sequence[int]) -> tuple[list[int], dict[int, int]]:
    """Gives one of each set of texts with the same tokens, and for each text the index of its own there."""
    found: dict[bytes, int] = {}
    distinct, index_of = list[int](), dict[int, int]()
    for text in texts:
        index_of[text] = found.setdefault(np.concatenate(table.tokens(text)).tobytes(), len(found))
        if len(found) > len(distinct):
            distinct.append(text)
    return distinct, index_of


def packed_texts(table: TextTable, texts: Sequence[int], seq_len: int) -> list[list[int]]:
    deal = Deal(table.text_lengths[texts], seq_len)
    return [[texts[item] for item in deal.items(row, key=0)] for row in range(len(deal))]
