"""Scores a model with a pooled head on some data, in the way that suits what it answers with."""

from __future__ import annotations

import logging

import numpy as np

from ane_train.data.pooled.batches import distinct_texts
from ane_train.data.pooled.corpus import read_pooled
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.data.pooled.labels import match_classes
from ane_train.data.pooled.table import TextTable
from ane_train.data.records.sources import select_for_scoring
from ane_train.model import Model
from ane_train.model.pooling import UNNAMED, Pooling
from ane_train.options import Options
from ane_train.runs.loading import inputs, pooled_data
from ane_train.runs.pooled_outputs import outputs_of_texts
from ane_train.runs.scoring import scores
from ane_train.runs.scoring.scores import Scores
from ane_train.runtime.pooling import unit_vectors
from ane_train.support import shell
from ane_train.support.errors import Error
from ane_train.support.wording import counted, summarise
from ane_train.training.logits import log_softmax, sigmoid, surprise
from ane_train.training.objectives.contrastive import SCALE

LOSSES = "losses"
"""Under this key, scores hold each example's loss, by which an export's rounding is judged."""


def score_data(model: Model, asked: Options) -> Scores:
    """Scores all the records of `--data`."""
    pooling = _pooling_of(model)
    if asked.mix or asked.eval_batches:
        raise Error("a pooled head is scored on all of the data alike, so leave out --mix and --eval-batches")
    if not pooling.labels and asked.loss in ("classify", "regress", "reward"):
        raise _other_job(pooling, "the data", asked.loss)
    rules = pooled_data.rules_for(asked.replace(loss=pooling.loss))
    selection = select_for_scoring(asked.data, rules)
    corpus = read_pooled(selection, rules, pooled_data.known_kind(model.config), is_scored=True)
    tokenizer = inputs.tokenizer_for(model, asked, selection)
    reader = pooled_data.reader_for(
        model, tokenizer, corpus.loss, asked.seq_len if "seq_len" in asked.given else None
    )
    table = reader.table(corpus.records, corpus.labels, corpus.loss, corpus.kind)
    names = summarise([selection.short(item.label) for item in selection.train])
    result = _score(model, table, np.arange(len(table)), asked)
    return result | {"data": f"{names}: {counted(len(table), 'example')}"}


def score_held_out(model: Model, dataset: PooledDataset, asked: Options) -> Scores:
    pooling, table = _pooling_of(model), dataset.table
    if pooling.loss != table.loss.replace("reward", "regress"):
        raise _other_job(pooling, "the data that the run held out", table.loss)
    if dataset.tokenizer and inputs.changes_ids(model.tokenizer_files, dataset.tokenizer.files):
        raise Error("it has another tokenizer than the run that held the data out; give --data")
    return _score(model, table, dataset.records_of(dataset.validation), asked)


def _other_job(pooling: Pooling, data: str, loss: str) -> Error:
    return Error(
        f"it {pooling.job}, and {data} is for --loss {loss}; score only a model that is tuned for that"
    )


def _pooling_of(model: Model) -> Pooling:
    if not model.config.pooling:
        raise Error(
            f"it writes text, and has no pooled head to score; `{shell.command('finetune')}` gives it one, "
            "with --loss classify, regress or contrastive"
        )
    return model.config.pooling


def _score(model: Model, table: TextTable, records: np.ndarray, asked: Options) -> Scores:
    texts = [text for record in records for text in table.texts_of(record)]
    distinct, index_of = distinct_texts(table, texts)
    outputs, units = outputs_of_texts(model, [table.tokens(text) for text in distinct], asked, "Evaluating")
    of_texts = outputs[[index_of[text] for text in texts]]
    if table.loss == "contrastive":
        result = _of_embeddings(table, records, dict(zip(texts, of_texts, strict=True)))
    elif table.loss == "classify":
        result = _of_classes(model, table, records, of_texts.astype(np.float64))
    else:
        result = _of_numbers(_pooling_of(model), table, records, of_texts.astype(np.float64))
    return result | {"examples": len(records), "device": units, "objective": table.loss}


def _of_classes(model: Model, table: TextTable, records: np.ndarray, logits: np.ndarray) -> Scores:
    pooling, counts = _pooling_of(model), table.class_counts(records)
    if pooling.answer == "class" and table.kind == "classes":
        raise Error("it gives a text one class, and in this data a text may have several")
    present = [name for name, count in zip(table.names, counts, strict=True) if count]
    outputs = match_classes(present, pooling.labels)
    if present and not outputs:
        raise Error(
            f"it knows none of the data's classes ({summarise(present)}); "
            f"its own are {summarise(pooling.labels)}"
        )
    pooled_data.note_numbered_classes(model.name, pooling.labels, outputs)
    names = [pooling.labels[outputs[name]] if name in outputs else name for name in table.names]
    expected = [[names[index] for index in table.classes_of(record)] for record in records]
    unknown = [name for name in present if name not in outputs]
    if unknown:
        count = sum(not set(each).isdisjoint(unknown) for each in expected)
        logging.getLogger("ane_train").warning(
            f"{model.name} was never trained on the class {summarise([repr(name) for name in unknown])}, "
            f"so it gets {counted(count, 'example')} wrong for certain"
        )
    if pooling.answer == "classes":
        predicted = [{pooling.labels[index] for index in np.flatnonzero(row > 0)} for row in logits]
        marks = np.array([[name in each for name in pooling.labels] for each in expected])
        result = scores.several_class_scores(list(map(set, expected)), predicted)
        losses = (surprise(-logits) - marks * logits).mean(axis=1)
    else:
        result = scores.class_scores(
            [one for (one,) in expected], [pooling.labels[i] for i in logits.argmax(1)]
        )
        right = np.array([outputs.get(table.names[index], -1) for index in table.labels_of(records)])
        # No rounding of the model changes how it does on a class that it lacks.
        losses = np.where(right < 0, 0.0, -log_softmax(logits)[np.arange(len(right)), right])
    result |= {"unknown_classes": unknown, LOSSES: losses}
    return {"loss": None if unknown else float(losses.mean()), **result}


def _of_numbers(pooling: Pooling, table: TextTable, records: np.ndarray, outputs: np.ndarray) -> Scores:
    if outputs.shape[1] > 1:
        raise Error(f"it gives {outputs.shape[1]} numbers for a text, and only one can be scored")
    predicted = outputs[:, 0]
    if table.loss == "reward":
        margins = predicted[::2] - predicted[1::2]
        accuracy = float((1 + np.sign(margins)).mean() / 2)
        return {
            "loss": float(surprise(margins).mean()),
            "accuracy": accuracy,
            "reward_margin": float(margins.mean()),
            LOSSES: surprise(margins),
        }
    expected = table.numbers[records]
    # Rerankers such as MS MARCO's give logits, and no setting tells them from a regression on 0 to 1.
    is_far_outside = bool(np.abs(predicted - 0.5).max() > 1.5)
    gives_logits = (
        pooling.labels == UNNAMED and is_far_outside and pooled_data.are_probabilities(table, expected)
    )
    numbers = sigmoid(predicted) if pooling.answer == "probability" or gives_logits else predicted
    result = scores.number_scores(expected, numbers) | {LOSSES: np.square(numbers - expected)}
    if table.has_pairs and np.isin(expected, (0, 1)).all():
        result |= scores.reranking_scores(table.group_keys[records].tolist(), expected == 1, predicted)
    return result


def _of_embeddings(table: TextTable, records: np.ndarray, vectors: dict[int, np.ndarray]) -> Scores:
    """Has each anchor search all the positives and negatives. Equal texts are one."""
    queries, documents = dict[int, int](), dict[int, tuple[int, int]]()
    relevant: dict[int, set[int]] = {}
    for record in records:
        anchor, *others = table.texts_of(record)
        found = [documents.setdefault(table.text_keys[text], (len(documents), text))[0] for text in others]
        queries.setdefault(table.text_keys[anchor], anchor)
        relevant.setdefault(table.text_keys[anchor], set()).add(found[0])
    asking = np.array([vectors[text] for text in queries.values()])
    offered, wanted = np.array([vectors[text] for _, text in documents.values()]), list(relevant.values())
    return scores.search_scores(asking, offered, wanted) | {LOSSES: _search_losses(asking, offered, wanted)}


def _search_losses(queries: np.ndarray, documents: np.ndarray, relevant: list[set[int]]) -> np.ndarray:
    """Gives each query's contrastive loss, with all the other documents as its negatives."""
    queries, documents = unit_vectors(queries)[0], unit_vectors(documents)[0]
    losses = []
    for first in range(0, len(queries), scores.QUERIES_AT_ONCE):
        shares = log_softmax(SCALE * queries[first : first + scores.QUERIES_AT_ONCE] @ documents.T)
        losses += [
            -np.logaddexp.reduce(row[list(own)]) for row, own in zip(shares, relevant[first:], strict=False)
        ]
    return np.array(losses)
