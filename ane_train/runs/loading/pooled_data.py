"""Reads the data of a pooled head's run, and gives the model the head that this data needs."""

from __future__ import annotations

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ane_train import formats
from ane_train.data import Dataset, Tokenizer
from ane_train.data.pooled import dataset as pooled
from ane_train.data.pooled.corpus import PooledCorpus, read_pooled
from ane_train.data.pooled.labels import check_classes, label_key, match_classes
from ane_train.data.pooled.table import TextTable
from ane_train.data.pooled.tokenising import Reader
from ane_train.data.records.rules import Rules, parse_columns
from ane_train.data.records.sources import select
from ane_train.data.rows.lengths import Lengths
from ane_train.formats.sources import Source
from ane_train.model import Model, ModelConfig
from ane_train.model.heads import set_head
from ane_train.model.pooling import UNNAMED, Answer, Pooling
from ane_train.options import LONGEST_SEQUENCE, POOLED_LOSSES, Options
from ane_train.runs.callbacks import ENDS, Report
from ane_train.runs.loading import inputs
from ane_train.support.errors import Error
from ane_train.support.wording import summarise
from ane_train.tokenizer.whole_texts import TextRules

log = logging.getLogger("ane_train")

LOGIT_SCALE = 4.0
"""Multiplies a new classifier's outputs, which would else need many updates just to grow confident."""
_KINDS = {"class": "class", "classes": "classes", "number": "number", "probability": "number"}


def named_model(source: Model | Source) -> Model:
    """Loads a model under the name that it was asked for. A run would else go by that of its base."""
    if isinstance(source, Model):
        return source
    model = formats.load(source)
    model.name = os.fspath(source)
    return model


def rules_for(options: Options) -> Rules:
    loss = options.loss if options.loss in POOLED_LOSSES else "auto"
    return Rules(columns=parse_columns(options.columns), pooled=loss)


def known_kind(config: ModelConfig) -> str | None:
    """Gives the kind of label that the model answers with, if it has one."""
    return _KINDS.get(config.pooling.answer) if config.pooling else None


def read_corpus(config: ModelConfig, options: Options) -> PooledCorpus:
    rules = rules_for(options)
    return read_pooled(select(options.data, rules, options.eval_data, options.mix), rules, known_kind(config))


def reader_for(model: Model, tokenizer: Tokenizer | None, loss: str, row: int | None) -> Reader:
    """Gives what tokenises a model's texts. `row` is the length of a row, if that is fixed."""
    if not tokenizer:
        raise Error(f"{model.name} has no tokenizer.json, so it cannot read texts")
    config, limit = model.config, f"the most that {model.name} is made for"
    longest = min(LONGEST_SEQUENCE, config.longest_text)
    if row is None and loss == "contrastive":
        longest = TextRules.of(tokenizer).longest_in(longest)
    elif row is not None and loss == "reward" and row // 2 < longest:
        longest, limit = row // 2, f"half of --seq-len {row}, as a row holds both of a pair"
    elif row is not None and row < longest:
        longest, limit = row, "as --seq-len says"
    return Reader(tokenizer, config.network.is_causal, config.vocab_size, longest, limit)


def open_training_data(
    model: Model, asked: Options, has_fixed_rows: bool, settled_for: Callable[[Lengths], Options]
) -> pooled.PooledDataset:
    """Reads, splits and lays out the data of a new run. The model gets its head."""
    inputs.check_sources(asked)
    corpus = read_corpus(model.config, asked)
    row = asked.seq_len if has_fixed_rows or "seq_len" in asked.given else None
    reader = reader_for(model, inputs.tokenizer_for(model, asked, corpus.selection), corpus.loss, row)
    table = reader.table(corpus.records, corpus.labels, corpus.loss, corpus.kind)
    options = settled_for(pooled.lengths_of(table))
    most_held = None if options.eval_batches is None else options.eval_batches * options.batch_size
    training, validation = pooled.split(corpus, table, most_held, inputs.trained_keys(model))
    trained = np.concatenate([share.records for share in training])
    pooling = _pooling_for(model, corpus, table, trained)
    if table.kind in ("class", "classes"):
        outputs = match_classes(table.names, pooling.labels)
        is_known = np.array([name in outputs for name in table.names])
        validation = [pooled.with_known_classes(corpus, table, share, is_known) for share in validation]
        table = table.renamed(pooling.labels, [outputs.get(name, 0) for name in table.names])
    if table.loss == "contrastive":
        _check_negatives(table, trained, options.batch_size)
    set_head(model, pooling, options.seed)
    model.tokenizer_files = reader.tokenizer.files
    dataset = pooled.PooledDataset.of_shares(
        table,
        training,
        validation,
        reader.tokenizer,
        options.seq_len,
        options.pack,
        sources=tuple(corpus.selection.sources),
        description="",
        fingerprint=corpus.fingerprint,
        vocab_size=model.config.vocab_size,
        seed=options.seed,
    )
    return pooled.described(dataset, corpus)


def warn_if_guessing(dataset: Dataset, report: Report) -> None:
    """Says so if a classifier has learnt only which class is the commonest, which no loss shows."""
    if not isinstance(dataset, pooled.PooledDataset) or dataset.table.kind != "class":
        return
    key = "val_accuracy" if report["model_step"] == report["step"] else "best_val_accuracy"
    counts = dataset.table.class_counts(dataset.records_of(dataset.validation))
    if report["status"] in ENDS and report.get(key, 1) <= counts.max() / max(1, counts.sum()) < 1:
        log.warning(
            f"the model gets {report[key]:.0%} of the held-out examples right, which is no more than always "
            f"answering {dataset.table.names[counts.argmax()]!r:.60}; try a lower --lr, or more --epochs"
        )


def are_probabilities(table: TextTable, numbers: np.ndarray) -> bool:
    """Says whether these labels are a reranker's, which say from 0 to 1 how well two texts fit."""
    return bool(table.has_pairs and numbers.min() >= 0 and numbers.max() <= 1)


def _pooling_for(model: Model, corpus: PooledCorpus, table: TextTable, trained: np.ndarray) -> Pooling:
    """Gives the head for these training records. It is the model's own, if that will do."""
    config, own = model.config, model.config.pooling
    if table.loss == "contrastive":
        return own if own and not own.labels else Pooling("mean", normalize=True)
    token = config.architecture.classifier_token(config.own)
    gives_number = own is not None and known_kind(config) == "number" and len(own.labels) == 1
    if table.loss == "reward":
        return own if own and gives_number else Pooling(token, "number", ("reward",))
    key, place = label_key(corpus.records[0]), corpus.selection.label
    if table.kind == "number":
        numbers = table.numbers[trained]
        if not np.ptp(numbers):
            raise Error(f'every "{key}" of {place} is {numbers[0]:g}, so there is nothing to learn')
        has_own_unit = own and gives_number and own.answer == "number" and own.labels != UNNAMED
        if are_probabilities(table, numbers) and not has_own_unit:
            return Pooling(token, "probability", table.names)
        # An export holds the shift in the output layer's bias, which not every family has.
        has_bias = config.architecture.classifier_layers(config, 1)[-1].has_bias
        shift = float(numbers.mean()) if has_bias else 0.0
        return Pooling(token, "number", table.names, scale=float(np.std(numbers)), shift=shift)
    counts = Counter(dict(zip(table.names, table.class_counts(trained).tolist(), strict=True)))
    names = list(+counts)
    answer: Answer = "class" if table.kind == "class" else "classes"
    if own and own.answer == answer and (outputs := match_classes(names, own.labels)):
        _note_matches(model.name, own.labels, outputs, new := [name for name in names if name not in outputs])
        return replace(own, labels=(*own.labels, *new))
    check_classes(+counts, len(trained), key, place)
    return Pooling(token, answer, tuple(names), scale=LOGIT_SCALE)


def _note_matches(name: str, labels: tuple[str, ...], outputs: dict[str, int], new: list[str]) -> None:
    note_numbered_classes(name, labels, outputs)
    if new:
        log.warning(f"{name} keeps its {len(labels):,} classes, and gains {summarise(new, 6)}")


def note_numbered_classes(name: str, labels: tuple[str, ...], outputs: dict[str, int]) -> None:
    """Says which of the model's classes the data's stand for, where they are spelled otherwise."""
    if others := [f"{own} is {labels[index]}" for own, index in outputs.items() if own != labels[index]]:
        log.warning(f"the data's classes are taken for those of {name}: {summarise(others)}")


def _check_negatives(table: TextTable, trained: np.ndarray, batch_size: int) -> None:
    if np.diff(table.text_bounds)[trained].max() > 2:
        return
    if batch_size < 2 or len(np.unique(table.text_keys[table.text_bounds[trained] + 1])) < 2:
        cause = "--batch-size is 1" if batch_size < 2 else "all have the same positive"
        raise Error(
            f"the records have no negatives, and {cause}, so an anchor has nothing to be told apart from"
        )
