"""Checks a batch that a caller gave, and lays it out as the kernels expect."""

from __future__ import annotations

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from ane_train.data import Batch
from ane_train.data.segments import depths_and_ends
from ane_train.kernels import Positions, Spec
from ane_train.model import ModelConfig
from ane_train.runtime.pooling import example_places
from ane_train.support.errors import Error


def counted(batch: Batch) -> np.ndarray:
    """Gives a mask that is True for each target that counts."""
    return np.ones(batch.tokens[:, 1:].shape, bool) if batch.mask is None else batch.mask


def trial_weights(config: ModelConfig, batch: Batch) -> np.ndarray:
    """Gives weights for a pass that is only timed or checked: 1, or for a pooled head random directions."""
    if not (shape := config.network.head.output_shape):
        return counted(batch)
    places = example_places(batch)
    directions = np.random.default_rng(0).standard_normal((*places.shape, *shape), np.float32)
    return np.multiply(directions, places[..., None] * np.float32(shape[0] ** -0.5))


def lane_part(spec: Spec, lane: int, rows: np.ndarray) -> np.ndarray:
    return rows[lane * spec.rows : (lane + 1) * spec.rows]


def lay_out(spec: Spec, rows: np.ndarray, columns: np.ndarray) -> None:
    """Puts rows side by side. Padding follows each row, and attention never sees it."""
    columns.fill(0)
    columns.reshape(spec.rows, -1, *columns.shape[1:])[: len(rows), : rows.shape[1]] = rows


def positions(spec: Spec, lane: int, batch: Batch) -> Positions:
    """Counts the columns of a lane from the start of their example.

    Padding goes on with the last. In an encoder, which would see it there, it is an example of its own.
    """
    starts, columns = np.zeros(spec.tokens, bool), np.arange(spec.tokens)
    if batch.segments is not None:
        own = lane_part(spec, lane, batch.segments[:, :-1])
        lay_out(spec, own != np.roll(own, 1, axis=1), starts)
    starts[:: spec.row_length] = True
    is_causal, width = spec.config.network.is_causal, batch.tokens.shape[1] - 1
    if not is_causal:
        starts[width :: spec.row_length] = True
    placed = Positions(columns - np.maximum.accumulate(columns * starts), spec.tokens)
    if batch.token_types is not None:
        placed.types = np.zeros(spec.tokens, np.int32)
        lay_out(spec, lane_part(spec, lane, batch.token_types[:, :-1]), placed.types)
    if not is_causal:
        lasts = np.flatnonzero(np.r_[starts[1:], True])
        placed.ends = lasts[starts.cumsum() - 1] % spec.row_length + 1
    elif spec.branching:
        placed.of_columns, placed.ends = _branches(spec, lane, batch)
    if spec.config.is_long(spec.seq_len):
        is_input = np.zeros(spec.tokens, bool)
        lay_out(spec, lane_part(spec, lane, _inputs_of_examples(spec.config, batch)), is_input)
        lengths = np.maximum.reduceat((placed.of_columns + 1) * is_input, np.flatnonzero(starts))
        placed.is_long = np.array([spec.config.is_long(each) for each in lengths])[starts.cumsum() - 1]
    if spec.config.network.experts:
        placed.is_seen = _seen_columns(spec, lane_part(spec, lane, counted(batch)), starts, placed.ends)
    return placed


def _seen_columns(spec: Spec, counts: np.ndarray, starts: np.ndarray, ends: np.ndarray | None) -> np.ndarray:
    """Marks the columns on which a target that counts depends."""
    columns, is_counted = np.arange(spec.tokens), np.zeros(spec.tokens, bool)
    lay_out(spec, counts, is_counted)
    if ends is None:
        stops = np.r_[np.flatnonzero(starts)[1:], spec.tokens][starts.cumsum() - 1]
    else:
        stops = columns // spec.row_length * spec.row_length + ends
    earlier = np.r_[0, is_counted.cumsum()]
    return np.asarray(earlier[stops] > earlier[columns])


def _branches(spec: Spec, lane: int, batch: Batch) -> np.ndarray:
    """Gives the positions and the ends of a lane's columns."""
    numbers, parents = np.zeros((2, spec.rows, spec.row_length), np.int64)
    for laid_out, given in ((numbers, batch.segments), (parents, batch.parents)):
        if given is not None and len(own := lane_part(spec, lane, given[:, :-1])):
            laid_out[: len(own)] = np.pad(own, [(0, 0), (0, spec.row_length - own.shape[1])], "edge")
    return np.concatenate(list(map(depths_and_ends, numbers, parents)), axis=1)


def _inputs_of_examples(config: ModelConfig, batch: Batch) -> np.ndarray:
    """Marks each example's inputs. With no segments, all after the last target that counts is padding."""
    if batch.segments is None:
        return counted(batch)
    return _may_count(config, batch.segments)


def _may_count(config: ModelConfig, segments: np.ndarray) -> np.ndarray:
    """Marks the inputs that a target of their own example follows. A pooled head takes all but padding."""
    marks: np.ndarray = segments[:, :-1] != 0 if config.pooling else segments[:, 1:] == segments[:, :-1]
    return marks


def token_weight(spec: Spec) -> float:
    """Gives a target's weight in the loss.

    It is the same in every step, so accumulated steps equal one large batch whatever the masks.
    """
    return float(np.float32(1 / (spec.batch_size * spec.seq_len)))


def check_batch(spec: Spec, batch: Batch, may_be_smaller: bool = False) -> Batch:
    """Checks a batch, and gives it with arrays that suit the model.

    A target that starts an example does not count.
    """
    ids, full = as_array("tokens", batch.tokens), (spec.batch_size, spec.seq_len + 1)
    smaller = (
        may_be_smaller and ids.ndim == 2 and 1 <= len(ids) <= spec.step_rows and 2 <= ids.shape[1] <= full[1]
    )
    # A contrastive batch has as many rows as its texts take, and is run in pieces.
    is_contrastive = "texts" in batch.arrays and ids.shape[1:] == full[1:] and len(ids) > 0
    if ids.shape != full and not smaller and not is_contrastive:
        raise Error(f"tokens must have shape [batch_size, seq_len + 1] = {list(full)}, not {list(ids.shape)}")
    if ids.dtype.kind not in "iu":
        raise Error(f"tokens must be integers, not {ids.dtype}")
    vocabulary = spec.config.vocab_size
    if ids.min() < 0 or ids.max() >= vocabulary:
        row, position = np.argwhere((ids < 0) | (ids >= vocabulary))[0]
        raise Error(
            f"token {ids[row, position]} in row {row} at position {position} is outside "
            f"the model's vocabulary of {vocabulary}"
        )
    mask = None if batch.mask is None else for_each_target("mask", batch.mask, ids)
    if mask is not None and mask.dtype != bool and not np.isin(mask, (0, 1)).all():
        raise Error("mask must hold booleans, true where a target counts")
    mask = None if mask is None else mask.astype(bool)
    if batch.token_types is not None:
        batch = dataclasses.replace(batch, token_types=_checked_types(spec.config, batch.token_types, ids))
    if batch.segments is None:
        if batch.parents is not None:
            raise Error("parents says from which segment each goes on, so it needs segments")
        return dataclasses.replace(batch, tokens=ids, mask=mask)
    segments = _for_each_token("segments", batch.segments, ids)
    parents = None if batch.parents is None else _for_each_token("parents", batch.parents, ids)
    if parents is not None and spec.config.network.is_recurrent:
        raise Error(
            "this model hands a state from token to token, so examples cannot share a prefix, as those of "
            "this batch do"
        )
    if parents is not None and not spec.config.network.is_causal:
        raise Error("an encoder's tokens see those after them, so its examples cannot share a prefix")
    if spec.config.pooling and (parents is not None or segments[:, -1].any()):
        raise Error(
            "a pooled head takes examples that share no prefix, and never reads the last column of tokens, "
            "so that must be padding, with the segment 0"
        )
    within = _may_count(spec.config, segments)
    mask = within if mask is None else within & mask
    return dataclasses.replace(batch, tokens=ids, mask=mask, segments=segments, parents=parents)


def _checked_types(config: ModelConfig, values: ArrayLike, tokens: np.ndarray) -> np.ndarray | None:
    """Gives the token types that the model reads. As in transformers, one with no table ignores them."""
    types, table = _for_each_token("token_types", values, tokens), config.network.stem.types
    if table and (types.min() < 0 or types.max() >= table.count):
        raise Error(f"token_types must be from 0 to {table.count - 1} for this model")
    return types if table else None


def _for_each_token(name: str, values: ArrayLike, tokens: np.ndarray) -> np.ndarray:
    array = as_array(name, values)
    if array.shape != tokens.shape or array.dtype.kind not in "iu":
        raise Error(
            f"{name} must be integers with the shape of tokens, {list(tokens.shape)}, "
            f"not {array.dtype} with shape {list(array.shape)}"
        )
    return array


def for_each_target(
    name: str, values: ArrayLike, tokens: np.ndarray, each: tuple[int, ...] = ()
) -> np.ndarray:
    array, shape = as_array(name, values), (*tokens[:, 1:].shape, *each)
    if array.shape != shape:
        raise Error(f"{name} must have shape {list(shape)}, one for each target, not {list(array.shape)}")
    return array


def check_vocabulary(config: ModelConfig, vocabulary: ArrayLike) -> np.ndarray:
    """Checks the ids of a compact vocabulary, and gives each once and in order."""
    ids = as_array("vocabulary", vocabulary)
    if not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= config.vocab_size:
        raise Error(f"vocabulary must list token ids, whole numbers from 0 to {config.vocab_size - 1}")
    return np.unique(ids)


def as_array(name: str, values: ArrayLike) -> np.ndarray:
    try:
        return np.asarray(values)
    except (ValueError, TypeError) as problem:
        raise Error(f"{name} is not a rectangular array: {problem}") from None
