"""The usual scores of classes, of numbers and of search, as scikit-learn and sentence-transformers count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np

from ane_train.data.pooled.labels import in_order
from ane_train.inference.exact_match import Miss

Scores = dict[str, Any]

CUTOFF = 10
QUERIES_AT_ONCE = 256


def class_scores(expected: Sequence[str], predicted: Sequence[str | None]) -> Scores:
    """Scores one class for each example. A prediction of None is no class at all."""
    pairs = list(zip(expected, predicted, strict=True))
    scores = several_class_scores([{one} for one, _ in pairs], [{one} - {None} for _, one in pairs])
    del scores["micro_f1"]
    confusions = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common()
    return scores | {
        "confusions": [
            {"expected": one, "predicted": other, "count": count} for (one, other), count in confusions
        ]
    }


def written_class_scores(replies: Sequence[str], misses: Sequence[Miss]) -> Scores:
    """Scores a model that writes its class. What it writes that is none of the replies is no class."""
    right = list((Counter(replies) - Counter(miss.expected for miss in misses)).elements())
    known = set(replies)
    written = [miss.generated if miss.generated in known else None for miss in misses]
    return class_scores([*right, *(miss.expected for miss in misses)], [*right, *written])


def several_class_scores(expected: Sequence[set[Any]], predicted: Sequence[set[Any]]) -> Scores:
    """Scores each class that occurs on either side. For the accuracy, all of an example's must be right."""
    pairs = list(zip(expected, predicted, strict=True))
    wanted, given = (Counter(name for each in side for name in each) for side in (expected, predicted))
    right = Counter(name for one, other in pairs for name in one & other)
    classes = {
        name: {
            "precision": right[name] / max(1, given[name]),
            "recall": right[name] / max(1, wanted[name]),
            "f1": 2 * right[name] / (wanted[name] + given[name]),
            "examples": wanted[name],
        }
        for name in in_order(wanted + given)
    }
    return {
        "accuracy": sum(one == other for one, other in pairs) / len(pairs),
        "macro_f1": sum(each["f1"] for each in classes.values()) / max(1, len(classes)),
        "micro_f1": 2 * right.total() / max(1, wanted.total() + given.total()),
        "classes": classes,
    }


def number_scores(expected: np.ndarray, predicted: np.ndarray) -> Scores:
    """Gives the mean absolute error, and the correlations. Those are None if one side never changes."""
    return {
        "mean_error": float(np.abs(expected - predicted).mean()),
        "pearson": _correlation(expected, predicted),
        "spearman": _correlation(_ranks(expected), _ranks(predicted)),
    }


def search_scores(queries: np.ndarray, documents: np.ndarray, relevant: Sequence[Collection[int]]) -> Scores:
    """Ranks all the documents for each query, by the cosine of their vectors."""
    documents = documents / np.maximum(np.linalg.norm(documents, axis=1, keepdims=True), 1e-12)
    hits = []
    for first in range(0, len(queries), QUERIES_AT_ONCE):
        likeness = queries[first : first + QUERIES_AT_ONCE] @ documents.T
        nearest = np.argsort(-likeness, axis=1, kind="stable")[:, :CUTOFF].tolist()
        hits += [
            [each in own for each in found] for found, own in zip(nearest, relevant[first:], strict=False)
        ]
    return _ranking_scores(hits, list(map(len, relevant))) | {"documents": len(documents)}


def reranking_scores(queries: Sequence[Hashable], is_relevant: np.ndarray, predicted: np.ndarray) -> Scores:
    """Ranks each query's own passages. It gives nothing if no query has both a relevant one and another."""
    by_query: dict[Hashable, list[bool]] = {}
    for index in np.lexsort((is_relevant, -predicted)):  # A tie counts against the model.
        by_query.setdefault(queries[index], []).append(bool(is_relevant[index]))
    mixed = [each for each in by_query.values() if any(each) and not all(each)]
    return _ranking_scores([each[:CUTOFF] for each in mixed], list(map(sum, mixed))) if mixed else {}


def _ranking_scores(hits: list[list[bool]], relevant: list[int]) -> Scores:
    """`hits` says for each query whether its first results are relevant, and `relevant` how many could be."""
    recalls = {
        f"recall_at_{count}": float(
            np.mean([sum(own[:count]) / n for own, n in zip(hits, relevant, strict=True)])
        )
        for count in (1, CUTOFF)
    }
    reciprocals = [1 / (own.index(True) + 1) if any(own) else 0.0 for own in hits]
    return recalls | {f"mrr_at_{CUTOFF}": float(np.mean(reciprocals)), "queries": len(hits)}


def _correlation(one: np.ndarray, other: np.ndarray) -> float | None:
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else None


def _ranks(values: np.ndarray) -> np.ndarray:
    """Gives equal values the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (np.cumsum(counts) - (counts - 1) / 2)[inverse]
    return ranks
