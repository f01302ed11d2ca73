"""The scores of classes, numbers and search, against scikit-learn and SciPy."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

from ane_train.inference.exact_match import Miss
from ane_train.runs.scoring import scores

RANDOM = np.random.default_rng(0)


def assert_classes_match(found, expected, predicted, **which):
    theirs = metrics.precision_recall_fscore_support(expected, predicted, zero_division=0, **which)
    np.testing.assert_allclose(
        [list(own.values()) for own in found["classes"].values()], np.transpose(theirs)
    )
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(expected, predicted))
    assert found["macro_f1"] == pytest.approx(theirs[2].mean())


def test_one_class_for_each_text():
    expected, predicted = (RANDOM.choice(list(names), 200).tolist() for names in ("aabcd", "abbce"))
    assert_classes_match(found := scores.class_scores(expected, predicted), expected, predicted)
    matrix = metrics.confusion_matrix(expected, predicted) * (1 - np.eye(5))
    counts = [each["count"] for each in found["confusions"]]
    assert counts == sorted(matrix[matrix > 0], reverse=True)
    for each in found["confusions"]:
        assert matrix["abcde".index(each["expected"]), "abcde".index(each["predicted"])] == each["count"]


def test_several_classes_for_each_text():
    sides = [[set(RANDOM.choice(list("abc"), RANDOM.integers(3))) for _ in range(99)] for _ in range(2)]
    marks = [MultiLabelBinarizer().fit_transform(side) for side in sides]
    assert_classes_match(found := scores.several_class_scores(*sides), *marks)
    assert found["micro_f1"] == pytest.approx(metrics.f1_score(*marks, average="micro"))


def test_a_written_reply_that_is_no_class_counts_only_against_recall():
    found = scores.written_class_scores(list("aabb"), [Miss("", "a", "b"), Miss("", "b", "I think")])
    assert_classes_match(found, list("aabb"), ["a", "b", "b", "I think"], labels=["a", "b"])


def test_numbers_with_ties():
    expected = RANDOM.integers(0, 5, 50).astype(float)
    predicted = (expected + RANDOM.normal(size=50)).round(1)
    assert scores.number_scores(expected, predicted) == pytest.approx(
        {
            "mean_error": metrics.mean_absolute_error(expected, predicted),
            "pearson": stats.pearsonr(expected, predicted).statistic,
            "spearman": stats.spearmanr(expected, predicted).statistic,
        }
    )
    assert scores.number_scores(expected, np.ones(50))["pearson"] is None


def test_a_reranker_ranks_each_querys_own_passages():
    queries, is_relevant = list("aaabbcc"), np.array([0, 1, 0, 1, 0, 1, 1], bool)
    found = scores.reranking_scores(queries, is_relevant, np.array([3.0, 2, 1, 9, 8, 0, 0]))
    assert found == {"recall_at_1": 0.5, "recall_at_10": 1.0, "mrr_at_10": 0.75, "queries": 2}
