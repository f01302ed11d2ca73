"""`ane_train.predict`: gives each text its class with every class's probability, or its number."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from ane_train.data import as_sources
from ane_train.data.pooled.records import PooledRecord, is_blank, read_records
from ane_train.data.records.notes import Notes
from ane_train.data.records.pooled_forms import PREDICT
from ane_train.data.records.rules import Rules, parse_columns
from ane_train.data.records.sources import Selection, select_for_scoring
from ane_train.formats.run import folder as run_folder
from ane_train.formats.sources import Source
from ane_train.model import Model
from ane_train.model.pooling import Pooling
from ane_train.options import Options
from ane_train.runs.loading import inputs, pooled_data
from ane_train.runs.pooled_outputs import READING_OPTIONS, outputs_of_texts
from ane_train.support import shell
from ane_train.support.allowances import allowing
from ane_train.support.errors import Error
from ane_train.support.keywords import RecordKeywords
from ane_train.support.wording import counted
from ane_train.training.logits import log_softmax, sigmoid

OPTIONS = ("columns", *READING_OPTIONS)
DIGITS = 6

log = logging.getLogger("ane_train")

Answer = dict[str, Any]


def predict(model: Model | Source, data: Any, **options: Unpack[RecordKeywords]) -> list[Answer]:
    """Gives each record with `prediction`, and for classes `probabilities`, the likeliest first.

    `model` is a Model, or what `load` takes. `data` is a path, or a list of texts, of pairs or of records.
    An empty text has the prediction None.
    """
    if unknown := options.keys() - set(OPTIONS):
        raise Error(f"predict has no option {min(unknown)}; it has {', '.join(OPTIONS)}")
    if isinstance(data, str) and _is_sentence(data):
        raise Error(f"there is no file {data!r:.80}; for a single text, give [text]")
    is_column = getattr(data, "ndim", None) == 1  # An array of numpy's, or a series of pandas'.
    if isinstance(data, list | tuple | Iterator) or is_column:
        data = [_as_record(item) for item in data]
        if not data:
            return []
    asked = Options.from_keywords(**inputs.checked_keywords(options), data=as_sources(data))
    return list(answers(model, asked))


def answers(source: Model | Source, asked: Options) -> Iterator[Answer]:
    """Yields what `predict` gives, for the records of `--data`."""
    with allowing(asked.allow):
        model, pooling = _model_with_labels(source)
        selection, records = read_texts(asked, () if asked.columns else _run_columns(source))
        _check_pairs(model, pooling, records)
        written = [record for record in records if not is_blank(record.texts[0])]
        row = asked.seq_len if "seq_len" in asked.given else None
        reader = pooled_data.reader_for(model, inputs.tokenizer_for(model, asked, selection), PREDICT, row)
        table = reader.table(written, [None] * len(written), PREDICT, "") if written else None
    if blanks := [record.place for record in records if is_blank(record.texts[0])]:
        log.warning(f"no prediction for {counted(len(blanks), 'empty text')} (the first is in {blanks[0]})")
    outputs = np.empty((0, len(pooling.labels)))
    if table is not None:
        texts = list(map(table.tokens, range(len(table))))
        outputs, units = outputs_of_texts(model, texts, asked, "Predicting")
        log.info("device: %s", units)
    rows = iter(outputs.astype(np.float64))
    for record in records:
        answer = _no_answer(pooling) if is_blank(record.texts[0]) else _answer(pooling, next(rows))
        yield (record.fields or {}) | answer


def _check_pairs(model: Model, pooling: Pooling, records: Sequence[PooledRecord]) -> None:
    """Refuses a lone text for a reranker. Only pairs make a run's number a probability."""
    if pooling.answer != "probability" or not model.run_id:
        return
    if lone := next((record for record in records if isinstance(record.texts[0], str)), None):
        raise Error(
            f"{lone.place}: {model.name} says how well two texts fit, and only one is read here; give both, "
            "as in --columns text=query text_pair=passage"
        )


def _is_sentence(data: str) -> bool:
    is_like_path = "*" in data or os.path.splitext(data)[1][1:].isalnum()
    return " " in data and not is_like_path and not os.path.exists(os.path.expanduser(data))


def _as_record(item: Any) -> Mapping[str, Any]:
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(each, str) for each in item):
        return {"text": item[0], "text_pair": item[1]}
    if not isinstance(item, Mapping):
        raise Error(f"{item!r:.40} is not a text, a pair of texts or a record")
    return item


def _model_with_labels(source: Model | Source) -> tuple[Model, Pooling]:
    model = pooled_data.named_model(source)
    if not (pooling := model.config.pooling):
        raise Error(
            f"{model.name} writes text, so it gives no probabilities for classes. Have it answer with "
            f"`{shell.command('generate')} --prompts FILE`, or fine-tune it with --loss classify"
        )
    if not pooling.labels:
        raise Error(
            f"{model.name} {pooling.job}, and knows no classes. Teach it yours with "
            f"`{shell.command('finetune')}`, or get the vectors with `{shell.command('embed')}`"
        )
    return model, pooling


def _run_columns(source: Model | Source) -> tuple[str, ...]:
    """Gives the --columns that the model was trained with, if it is a run."""
    if isinstance(source, Model) or not run_folder.is_run_folder(path := os.path.expanduser(source)):
        return ()
    return tuple(run_folder.run_of(path).description().options.get("columns", ()))


def read_texts(
    asked: Options, run_columns: Sequence[str], is_for_array: bool = False
) -> tuple[Selection, list[PooledRecord]]:
    """Reads the records by a run's columns if they have those, and otherwise by the usual keys.

    Only its place ties an array's row to a record, so for an array no blank line may lie between them.
    """
    rules = Rules(columns=parse_columns(asked.columns), prompts_only=True, pooled=PREDICT)
    if run_columns:
        try:
            return _read_by(asked.data, replace(rules, columns=parse_columns(run_columns)), is_for_array)
        except Error as misfit:
            try:
                found = _read_by(asked.data, rules, is_for_array)
            except Error:
                raise misfit from None
            log.warning(f"the data is read without the run's --columns: {misfit}")
            return found
    return _read_by(asked.data, rules, is_for_array)


def _read_by(
    sources: Iterable[str], rules: Rules, is_for_array: bool
) -> tuple[Selection, list[PooledRecord]]:
    selection, notes = select_for_scoring(list(sources), rules), Notes()
    records = read_records(selection.train, rules, notes)
    notes.report(labels := [item.label for item in selection.train])
    if is_for_array and (gap := notes.first_gap(labels)):
        raise Error(
            f"{gap} is blank, so the array's rows would not match the file's; remove the blank lines, "
            "or leave out --to to get each text with its vector"
        )
    if not records:
        raise Error(f"{selection.label} holds no text")
    return selection, records


def _no_answer(pooling: Pooling) -> Answer:
    return {"prediction": None} | ({"probabilities": {}} if pooling.loss == "classify" else {})


def _answer(pooling: Pooling, outputs: np.ndarray) -> Answer:
    if pooling.answer in ("number", "probability"):
        numbers = [_rounded(each) for each in (outputs if pooling.answer == "number" else sigmoid(outputs))]
        return {"prediction": numbers[0] if len(numbers) == 1 else numbers}
    shares = np.exp(log_softmax(outputs[None])[0]) if pooling.answer == "class" else sigmoid(outputs)
    order = np.argsort(-outputs, kind="stable")
    likely = [pooling.labels[index] for index in order if outputs[index] > 0]
    return {
        "prediction": pooling.labels[order[0]] if pooling.answer == "class" else likely,
        "probabilities": {pooling.labels[index]: _rounded(shares[index]) for index in order},
    }


def _rounded(number: float) -> float:
    return float(f"{number:.{DIGITS}g}")
