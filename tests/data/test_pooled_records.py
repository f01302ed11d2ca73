"""The records of a pooled head, as people save them, and their split."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text_data import learnt_texts, make_tokenizer, open_all, write_jsonl

from ane_train.data.pooled.corpus import read_pooled
from ane_train.data.pooled.holdout import held_out
from ane_train.data.pooled.labels import match_classes
from ane_train.data.pooled.records import PooledRecord, words_of
from ane_train.data.pooled.tokenising import Reader
from ane_train.data.records.forms import Form
from ane_train.data.records.rules import Rules, parse_columns
from ane_train.data.records.sources import select
from ane_train.support.errors import Error
from ane_train.support.flag_words import naming_flags

TOKENIZER = make_tokenizer()
WRITERS = {
    "data.csv": lambda frame, path: frame.to_csv(path),
    "data.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "excel.csv": lambda frame, path: frame.to_csv(
        path, sep=";", decimal=",", index=False, encoding="utf-8-sig"
    ),
    "data.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "data.json": lambda frame, path: frame.to_json(path, orient="records"),
    "data.parquet": lambda frame, path: frame.to_parquet(path),
}
A, B, C, D = "a, one", 'b "two"', "c\nthree", "d's four"
TURNS = [{"role": "user", "content": A}, {"role": "assistant", "content": B}]


def read(path, loss="auto", columns=(), known=None):
    rules = Rules(columns=parse_columns(columns), pooled=loss)
    corpus = read_pooled(select([str(path)], rules), rules, known)
    texts = [[part for text in record.texts for part in words_of(text)] for record in corpus.records]
    return f"{corpus.loss} {corpus.kind}".strip(), texts, corpus.labels


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"Text": [A, B], "Category": ["x, y", "Z"]}, ("classify class", [[A], [B]], [("x, y",), ("Z",)])),
        (
            {"id": [7, 8], "message": [A, C], "team": ["x", "y"]},
            ("classify class", [[A], [C]], [("x",), ("y",)]),
        ),
        (
            {"text": [A, B], "label": [1, 0], "label_text": ["x", "y"]},
            ("classify class", [[A], [B]], [("x",), ("y",)]),
        ),
        ({"premise": [A], "hypothesis": [B], "label": [2]}, ("classify class", [[A, B]], [("2",)])),
        ({"subject": [A], "body": [C], "category": ["x"]}, ("classify class", [[A, C]], [("x",)])),
        (
            {"text": [A, B], "labels": [["x", "y z"], []]},
            ("classify classes", [[A], [B]], [("x", "y z"), ()]),
        ),
        ({"text": [A, B], "tags": ["x|y", "y"]}, ("classify classes", [[A], [B]], [("x", "y"), ("y",)])),
        (
            {"text": [A, B], "labels": [[1, 0, 1], [0, 1, 0]]},
            ("classify classes", [[A], [B]], [("0", "2"), ("1",)]),
        ),
        ({"text": [A, B], "labels": [[0, 3], [1]]}, ("classify classes", [[A], [B]], [("0", "3"), ("1",)])),
        ({"sentence1": [A], "sentence2": [B], "score": [2.5]}, ("regress number", [[A, B]], [2.5])),
        (
            {"query": [A, A], "passage": [B, C], "label": [1, 0]},
            ("regress number", [[A, B], [A, C]], [1.0, 0.0]),
        ),
        ({"prompt": [A], "chosen": [B], "rejected": [D]}, ("reward", [[A, B, A, D]], [()])),
        ({"chosen": [B], "rejected": [D]}, ("reward", [[B, D]], [()])),
        ({"question": [A], "answer": [C]}, ("contrastive", [[A, C]], [()])),
        (
            {"anchor": [A], "positive": [B], "negative_1": [C], "negative_2": [None]},
            ("contrastive", [[A, B, C]], [()]),
        ),
        ({"query": [A], "pos": [[B, D]], "neg": [[C]]}, ("contrastive", [[A, B, C], [A, D, C]], [(), ()])),
    ],
)
def test_each_form_is_read_from_each_kind_of_file(columns, expected, name, tmp_path):
    WRITERS[name](pd.DataFrame(columns), tmp_path / name)
    assert read(tmp_path / name) == expected


def test_lists_that_went_through_parquet_to_csv(tmp_path):
    frame = pd.DataFrame(
        {"text": [A, B], "labels": [np.array(["x", "y z"], object), np.array(["x"], object)]}
    )
    frame.to_csv(tmp_path / "names.csv")
    assert read(tmp_path / "names.csv")[2] == [("x", "y z"), ("x",)]
    frame.assign(labels=[np.array([10, 3]), np.array([3])]).to_csv(tmp_path / "numbers.csv")
    assert read(tmp_path / "numbers.csv")[2] == [("10", "3"), ("3",)]


def test_a_data_sets_class_numbers_get_their_names(tmp_path):
    names = datasets.ClassLabel(names=["x", "y", "z"])
    features = datasets.Features({"text": datasets.Value("string"), "labels": datasets.Sequence(names)})
    datasets.Dataset.from_dict({"text": [A, B], "labels": [[2, 0], [1]]}, features).to_parquet(
        tmp_path / "d.parquet"
    )
    assert read(tmp_path / "d.parquet")[2] == [("z", "x"), ("y",)]


@pytest.mark.parametrize(
    ("record", "asked", "expected"),
    [
        ({"text": A, "label": 3}, {"loss": "regress"}, ("regress number", [[A]], [3.0])),
        ({"text": A, "label": 3}, {"known": "number"}, ("regress number", [[A]], [3.0])),
        ({"text": A, "score": 3}, {"loss": "classify"}, ("classify class", [[A]], [("3",)])),
        ({"text": A, "label": True}, {}, ("classify class", [[A]], [("true",)])),
        ({"text": A, "label": "x y"}, {"loss": "contrastive"}, ("contrastive", [[A, "x y"]], [()])),
        ({"messages": TURNS, "label": "x"}, {}, ("classify class", [[A, B]], [("x",)])),
        (
            {"q": A, "text": B, "k": "x"},
            {"columns": ["text=q", "label=k"]},
            ("classify class", [[A]], [("x",)]),
        ),
        (
            {"q": A, "p": B, "label": "x"},
            {"columns": ["text=q", "text_pair=p"]},
            ("classify class", [[A, B]], [("x",)]),
        ),
        ({"text": A, "x": 1, "y": 0}, {"columns": ["labels=x,y"]}, ("classify classes", [[A]], [("x",)])),
        (
            {"q": A, "p": B, "n": C},
            {"columns": ["anchor=q", "positive=p", "negative=n"]},
            ("contrastive", [[A, B, C]], [()]),
        ),
    ],
)
def test_the_loss_the_model_and_columns_say_how_a_record_is_meant(record, asked, expected, tmp_path):
    write_jsonl(tmp_path / "data.jsonl", [record])
    assert read(tmp_path / "data.jsonl", **asked) == expected


@pytest.mark.parametrize(
    ("records", "loss", "message"),
    [
        ([{"text": A}], "auto", r"line 1: expected .*--columns text=message label=team"),
        ([{"text": A, "x": "a", "y": "b"}], "auto", "its keys are: 'text', 'x', 'y'"),
        ([{"text": A, "review": B, "label": "x"}], "auto", 'not "review".*--allow unused-keys'),
        ([{"sentence1": A, "sentence2": B, "label": 0}], "contrastive", 'not "label".*--allow unused-keys'),
        (
            [{"text": A, "score": 0.5}] * 20 + [{"text": A, "score": "n/a"}],
            "auto",
            'line 21: "score" must be a number',
        ),
        (
            [{"text": A, "label": "x"}, {"anchor": A, "positive": B}],
            "auto",
            "line 2 has .* a job takes one kind",
        ),
        (
            [{"text": A, "label": "x"}] + [{"text": B, "label": None}] * 3,
            "auto",
            "3 of 4 examples would be skipped",
        ),
        ([{"text": A, "label": {"x": 1}}], "auto", '"label" must name a class, but has an object'),
        ([{"text": [A], "label": "x"}], "auto", '"text" must be a text, not a list'),
        (
            [{"text": A, "label": "x", "split": each} for each in ("train", "test")],
            "auto",
            "--allow mixed-splits",
        ),
    ],
)
def test_what_would_be_misread_is_refused(records, loss, message, tmp_path):
    write_jsonl(tmp_path / "data.jsonl", records)
    with naming_flags(), pytest.raises(Error, match=message):
        read(tmp_path / "data.jsonl", loss)


def test_a_model_that_writes_text_takes_the_same_columns(tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"q": "why", "k": "billing"}))
    (learnt,) = learnt_texts(open_all(tmp_path / "data.jsonl", TOKENIZER, columns=["text=q", "label=k"]))
    assert "billing" in learnt and "why" not in learnt


def test_classes_are_matched_by_name_and_only_then_by_number():
    assert match_classes(["b", "A", "new"], ["a", "b"]) == {"b": 1, "A": 0}
    assert match_classes(["1", "0.0"], ["NEGATIVE", "POSITIVE"]) == {"1": 1, "0.0": 0}
    assert match_classes(["1", "2"], ["NEGATIVE", "POSITIVE"]) == {}
    assert match_classes(["0"], ["1", "2"]) == {}


def table_of(texts, labels, kind):
    records = [PooledRecord("", Form("", {}), (text,)) for text in texts]
    return Reader(TOKENIZER, True, 10**6, 99, "").table(records, labels, "classify", kind)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.sets(st.sampled_from("abcdefg"), max_size=3)),
        min_size=1,
        max_size=60,
    )
)
def test_the_split_keeps_each_class_in_training_and_each_text_on_one_side(examples):
    texts = [f"text {number}" for number, _ in examples]
    table = table_of(texts, [tuple(classes) for _, classes in examples], "classes")
    held = held_out(table, every := np.arange(len(table)), len(table) // 3, np.zeros(0, np.int64))
    trained = np.setdiff1d(every, held)
    assert len(held) <= len(table) // 3 and table.class_counts(trained).all()
    assert {texts[each] for each in held}.isdisjoint(texts[each] for each in trained)


def test_each_class_gives_its_share_whatever_the_order():
    labels = [("a",)] * 120 + [("b",)] * 60 + [("c",)] * 19 + [("d",)]
    texts, chosen = [f"text {number}" for number in range(200)], []
    for order in (slice(None), slice(None, None, -1)):
        table = table_of(texts[order], labels[order], "class")
        held = held_out(table, np.arange(200), 20, np.zeros(0, np.int64))
        assert table.class_counts(held).tolist() == [12, 6, 2, 0]
        chosen.append({texts[order][each] for each in held})
    assert chosen[0] == chosen[1]
