"""Opens a data set: selects its files, tokenises them, holds some out, and lays the rest in rows."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from ane_train.data.bpe import tokenizer_for
from ane_train.data.dataset import Dataset
from ane_train.data.examples import Placement
from ane_train.data.in_memory import as_sources
from ane_train.data.inputs import Input, Kind
from ane_train.data.lengths import Lengths
from ane_train.data.notes import Notes, counted, summarise
from ane_train.data.packing import PackedRows
from ane_train.data.rows import ExampleRows, Rows
from ane_train.data.rules import RULES_VERSION, Rules, parse_columns
from ane_train.data.sources import Selection, select
from ane_train.data.streams import StreamRows, stream_rows
from ane_train.data.summary import Summary, decoded
from ane_train.data.token_cache import NO_TARGET, TARGET_BIT, CachedTokens
from ane_train.data.token_files import TokenFile, check_ids, open_token_file
from ane_train.data.tokenising import tokenise
from ane_train.data.tokenizer import Tokenizer
from ane_train.errors import Error

RowLength = int | Callable[[Lengths], int]

logger = logging.getLogger("ane_train")


def open_dataset(
    sources: Any,
    *,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    seq_len: RowLength,
    seed: int,
    mask_prompt: bool = True,
    training: bool = True,
    rules: int = RULES_VERSION,
    columns: Mapping[str, str] | Iterable[str] | None = None,
    pack: bool = False,
    pairs: bool = True,
) -> Dataset:
    """Checks and tokenises `sources`; with none, TinyStories, or else Python's language reference.

    `sources` are paths and names, a list of records, a `datasets.Dataset`, or a dictionary of splits.
    `seq_len` may be a function that chooses it from the examples' lengths.
    With `training=False` the data is only for `all_batches`: none is held out, and less than a row will do.
    `rules` is the version of the data rules: the latest, unless a stored run has its own.
    With `pairs=False`, a preference record is its chosen reply alone. Pairs and streams are never packed.
    """
    settings = Rules(rules, parse_columns(columns), mask_prompt, pairs)
    # Published models often list an added token, such as a pad, that has no row; data seldom uses it.
    if tokenizer and not tokenizer.has_only_added_tokens_from(vocab_size):
        raise Error(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, more than the model's vocabulary of "
            f"{vocab_size:,}; use the model's own tokenizer, or a model with a larger vocabulary"
        )
    selection = select(as_sources(sources), settings, training)
    tokenizer = tokenizer or _tokenizer_if_needed(selection, vocab_size, settings)
    has_records = Kind.RECORDS in selection.kinds
    if tokenizer and has_records:
        tokenizer = tokenizer.dated()
    reader = _Reader(tokenizer, vocab_size, settings, training)
    examples = reader.read_examples(selection, seq_len) if has_records else ()
    paired = any(part.paired for part in examples)
    packed = pack and has_records and not paired
    parts: tuple[Rows, ...] = examples or reader.read_streams(selection, seq_len)
    train, valid = map(PackedRows, examples) if packed else parts
    if training and not len(valid):
        logger.warning("%s is too small to hold any out, so there is no validation loss.", selection.label)

    notes = reader.notes
    stop_ids = frozenset(token for each in notes for token in each.stop_ids)
    if tokenizer and stop_ids:
        tokenizer = tokenizer.stopping_at(stop_ids)
    forms = sum((Counter(each.forms) for each in notes), Counter[str]())
    used_keys = dict.fromkeys(key for each in notes for key in each.used_keys)
    summary = Summary(
        forms=dict(forms or Counter(item.kind.value for item in selection.train + selection.valid)),
        used_keys=tuple(used_keys),
        ignored_keys=tuple(dict.fromkeys(key for each in notes for key in each.ignored_keys)),
        training_files=tuple(selection.short(item.label) for item in selection.train),
        validation_files=tuple(selection.short(item.label) for item in selection.valid),
        left_out_files={selection.short(name): reason for name, reason in selection.left_out.items()},
        example=decoded(parts[0].row(0), tokenizer) if tokenizer else (),
        unit="pair" if paired else "example" if has_records else "token",
        training_size=train.size,
        held_out_size=valid.size,
        skipped=reader.skipped + sum(each.left_out for each in notes),
        truncated=reader.truncated,
        seq_len=reader.seq_len,
        rows_per_epoch=train.epoch_length,
        packed=packed,
        padding_share=train.padding_share,
        notices=tuple(reader.notices),
    )
    description = f"{summarise([os.path.basename(source) for source in selection.sources])}: "
    description += counted(train.size, summary.unit) + (
        f", and {valid.size:,} held out" if len(valid) else ""
    )
    return Dataset(
        tokenizer=tokenizer,
        sources=tuple(selection.sources),
        description=description,
        fingerprint=reader.digest.hexdigest(),
        rules=rules,
        summary=summary,
        lengths=reader.lengths,
        stop_ids=stop_ids,
        paired=paired,
        _train=train,
        _valid=valid,
        _examples=examples,
        _vocab_size=vocab_size,
        _seed=seed,
    )


def _tokenizer_if_needed(selection: Selection, vocab_size: int, rules: Rules) -> Tokenizer | None:
    kinds = selection.kinds
    if Kind.TOKENS not in kinds:
        return tokenizer_for(selection.train, vocab_size, rules)
    if Kind.TEXT in kinds:
        raise Error(
            f"{kinds[Kind.TEXT]} holds text but {kinds[Kind.TOKENS]} holds token ids; "
            "to use both, give the tokenizer that made the ids with --tokenizer"
        )
    return None


class _Reader:
    """Turns a selection into its training and validation rows, keeping the totals over all that it read."""

    seq_len: int
    lengths: Lengths

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, rules: Rules, training: bool) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._rules = rules
        self._training = training
        self.digest = hashlib.sha256(b"" if rules.legacy else b"rules %d" % rules.version)
        self.notes: list[Notes] = []
        self.notices: list[str] = []
        self.skipped = 0
        self.truncated = 0

    def read_streams(self, selection: Selection, seq_len: RowLength) -> tuple[StreamRows, StreamRows]:
        files, input_starts = self._stream_files(selection.train)
        self._choose(seq_len, Lengths(np.array([sum(file.count for file in files)]), np.array([True])))
        train = self._stream(files, selection.train, self.seq_len + 1 if self._training else 2)
        if selection.valid:
            return train, self._stream(self._stream_files(selection.valid)[0], selection.valid, 2)
        if self._training:
            return train.split(input_starts)
        return train, StreamRows([], self.seq_len)

    def read_examples(self, selection: Selection, seq_len: RowLength) -> tuple[ExampleRows, ExampleRows]:
        groups = [inputs for inputs in (selection.train, selection.valid) if inputs]
        caches = [self._cached_examples(inputs) for inputs in groups]
        table = np.concatenate([cached.examples for cached in caches])
        if len(np.unique(table["placement"] >= Placement.CHOSEN)) > 1:
            raise Error(
                f"{selection.label} has both preference pairs and other examples; a run takes one kind"
            )
        table = table[table["first_target"] != NO_TARGET]
        paired = bool((table["placement"] >= Placement.CHOSEN).any())
        self._choose(
            seq_len, Lengths(table["length"].copy(), table["placement"] == Placement.DIVISIBLE, paired)
        )
        train, *given = (
            self._in_reach(cached, inputs) for cached, inputs in zip(caches, groups, strict=True)
        )
        if given and self._training and not self._rules.legacy:
            given = [self._without_copies(given[0], train, selection.valid)]
        if given and given[0].size:
            return train, given[0]
        if self._training:
            return train.split(self._rules.legacy)
        return train, train.only(np.zeros(train.size, bool))

    def _choose(self, seq_len: RowLength, lengths: Lengths) -> None:
        self.lengths = lengths
        self.seq_len = seq_len(lengths) if callable(seq_len) else seq_len
        if self.seq_len < 1:
            raise Error(f"the sequence length must be at least 1, not {self.seq_len}")

    def _stream_files(self, inputs: list[Input]) -> tuple[list[TokenFile], list[int]]:
        """The files of ids, and the position in them at which each input starts."""
        self.digest.update(b"part")
        files, starts, position = [], [], 0
        for kind, group in groupby(inputs, lambda item: item.kind):
            for items in [[item] for item in group] if kind is Kind.TOKENS else [list(group)]:
                if kind is Kind.TOKENS:
                    file, within = open_token_file(items[0].path), [0]
                    self.digest.update(check_ids(file, self._vocab_size).encode())
                else:
                    cached = self._tokenise(items)
                    file, within = cached.tokens, cached.notes.input_starts
                files.append(file)
                starts += [position + start for start in within]
                position += file.count
        return files, starts

    def _stream(self, files: list[TokenFile], inputs: list[Input], least_tokens: int) -> StreamRows:
        rows = stream_rows(files, self.seq_len, self._rules.version)
        if rows.size < least_tokens:
            advice = "give more data" + (", or a shorter --seq-len" if rows.size > 1 else "")
            raise Error(
                f"{_label(inputs)} is too short: it has {counted(rows.size, 'token')}, "
                f"and a row needs {least_tokens:,}; {advice}"
            )
        return rows

    def _cached_examples(self, inputs: list[Input]) -> CachedTokens:
        self.digest.update(b"part")
        cached = self._tokenise(inputs)
        if not self._rules.legacy:  # These decide the split.
            self.digest.update(
                cached.details["content_key"].tobytes() + repr(cached.notes.input_starts).encode()
            )
        if (cached.examples["first_target"] == NO_TARGET).all():
            raise Error(f"{_label(inputs)} has no example with anything to learn")
        return cached

    def _in_reach(self, cached: CachedTokens, inputs: list[Input]) -> ExampleRows:
        rows = ExampleRows(cached, self.seq_len)
        too_long = f"the prompt leaves no room for a reply in --seq-len {self.seq_len}"
        if not rows.size:
            needed = min(first for first in cached.examples["first_target"] if first > 0)
            raise Error(
                f"{_label(inputs)}: every example is skipped, as {too_long}; "
                f"the shortest has {needed:,} tokens"
            )
        total = counted(rows.size + rows.out_of_reach + rows.empty, "example")
        for count, what in [
            (rows.out_of_reach, f"skipped, as {too_long}"),
            (rows.empty, "skipped, with nothing to learn"),
            (
                rows.truncated,
                f"truncated to --seq-len {self.seq_len}, so they do not teach the model to stop",
            ),
        ]:
            if count:
                self._notice(f"{_label(inputs)}: {count:,} of {total} {what}.")
        self.skipped += rows.out_of_reach + rows.empty
        self.truncated += rows.truncated
        return rows

    def _without_copies(self, valid: ExampleRows, train: ExampleRows, inputs: list[Input]) -> ExampleRows:
        copied = np.isin(valid.details["content_key"], train.details["content_key"])
        if count := int(copied.sum()):
            instead = ", and some of that is held out instead" if copied.all() else ""
            self._notice(
                f"{_label(inputs)}: {count:,} of {counted(valid.size, 'example')} left out of validation, "
                f"as the training data has them too{instead}."
            )
            self.skipped += count
        return valid.only(~copied)

    def _tokenise(self, inputs: list[Input]) -> CachedTokens:
        assert self._tokenizer is not None
        cached = tokenise(inputs, self._tokenizer, self._rules)
        self.digest.update(cached.digest.encode())
        self.notes.append(cached.notes)
        for notice in cached.notes.notices([item.label for item in inputs]):
            self._notice(notice)
        if self._tokenizer.vocab_size > self._vocab_size:
            highest = max(
                (int((ids % np.uint32(TARGET_BIT)).max()) for _, ids in cached.tokens.scan()), default=0
            )
            if highest >= self._vocab_size:
                token = self._tokenizer.decode([highest], keep_special=True)
                raise Error(
                    f"{_label(inputs)} needs the token {token!r}, whose id {highest} is outside "
                    f"the model's vocabulary of {self._vocab_size:,}; is the tokenizer this model's own?"
                )
        return cached

    def _notice(self, text: str) -> None:
        self.notices.append(text)
        logger.warning("%s", text)


def _label(inputs: list[Input]) -> str:
    return summarise([item.label for item in inputs])
