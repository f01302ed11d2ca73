"""The same examples give the same rows in every form, and nothing in a record is lost unannounced."""

import csv
import io
import json
import random
import re
import sys

import numpy as np
import pytest
from support.text_data import (
    conversation,
    learnt_texts,
    make_tokenizer,
    open_all,
    open_data,
    rows_of,
    write_jsonl,
)

from ane_train import Error
from ane_train.data import as_sources
from ane_train.data.records import json_values

SYSTEM = "Be brief."
EXCHANGES = [
    ("What is 2+2,\n\nroughly?", "4"),
    ('Say "café";\tplease\n\n日本語', '    "quoted", and\ntwo lines'),
    *((f"Count\n\nto {n}", f"{n}.50") for n in range(20)),
]
PLAIN = [{"system": SYSTEM, "prompt": prompt, "completion": reply} for prompt, reply in EXCHANGES]


def alpaca(prompt, reply, input_key="input", output_key="output"):
    instruction, addition = prompt.split("\n\n")
    return {"system": SYSTEM, "instruction": instruction, input_key: addition, output_key: reply}


def spoken(roles, *texts, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles.split(), texts, strict=True)]


FORMS = {
    "messages": lambda p, r: {"messages": conversation(p, r, system=SYSTEM)},
    "capital roles": lambda p, r: {"Messages": spoken("System User Assistant", SYSTEM, p, r)},
    "ShareGPT": lambda p, r: {
        "conversations": spoken("system human gpt", SYSTEM, p, r, keys=("from", "value"))
    },
    "ShareGPT with a system key": lambda p, r: {"conversations": spoken("human gpt", p, r), "system": SYSTEM},
    "Alpaca": alpaca,
    "Alpaca with its text": lambda p, r: alpaca(p, r) | {"text": f"### {p} ### {r}"},
    "Dolly": lambda p, r: alpaca(p, r, "context", "response"),
    "numbers": lambda p, r: {"system": SYSTEM, "prompt": p, "completion": 4 if r == "4" else r},
    "lists": lambda p, r: {"prompt": conversation(p, system=SYSTEM), "completion": spoken("assistant", r)},
    "messages and completion": lambda p, r: {"messages": conversation(p, system=SYSTEM), "completion": r},
    "text and completion": lambda p, r: {"system": SYSTEM, "text": p, "completion": r},
    "parts": lambda p, r: {"messages": conversation([{"type": "input_text", "text": p}], r, system=SYSTEM)},
    "messages in a cell": lambda p, r: {"messages": json.dumps(conversation(p, r, system=SYSTEM))},
    "labelled good": lambda p, r: {"system": SYSTEM, "prompt": p, "completion": r, "label": True},
    "a conversation's number": lambda p, r: alpaca(p, r) | {"conversation": 17},
    "a conversation's name": lambda p, r: alpaca(p, r) | {"conversations": "c-17"},
    "marked as chosen": lambda p, r: alpaca(p, r) | {"chosen": True, "rejected": False},
    "nulls": lambda p, r: {"system": SYSTEM, "prompt": p, "completion": r, "messages": None, "text": None},
}


def table(records=PLAIN, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


FILES = {
    "a.csv": table().encode(),
    "excel.CSV": table(delimiter=";").encode("utf-8-sig"),
    "quoted.csv": table(quoting=csv.QUOTE_ALL, lineterminator="\r").encode(),
    "a.tsv": table(delimiter="\t").encode(),
    "unicode text.txt": table(delimiter="\t").encode("utf-16"),
    "titled.csv": ("sep=,\nMy data,,\n,,\n" + table() + ",,\n\n").encode(),
    "titled text.csv": ("Text\n" + table()).encode(),
    "header.csv": table().replace("system,prompt,completion", "SYSTEM,Prompt ,Completion ").encode(),
    "trailing.csv": table([record | {"": ""} for record in PLAIN]).encode(),
    "joined.csv": (table(PLAIN[:5]) + table(PLAIN[5:])).encode(),
    "wrapped.json": json.dumps({"name": "x", "data": PLAIN}).encode(),
    "alpaca.txt": "\n".join(json.dumps(alpaca(*exchange)) for exchange in EXCHANGES).encode(),
}


def batches(source, **options):
    """Training's and validation's, so that the split and the order have to agree too."""
    data = open_data(source, tokenizer=make_tokenizer("qwen3"), seq_len=128, **options)
    some = [data.train_batch(0, 40), *data.validation_batches(1, 9)]
    return [(batch.tokens.tolist(), batch.mask.tolist()) for batch in some]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return batches(write_jsonl(tmp_path_factory.mktemp("plain") / "a.jsonl", PLAIN))


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record(form, expected, tmp_path):
    assert batches(write_jsonl(tmp_path / "a.jsonl", [FORMS[form](*each) for each in EXCHANGES])) == expected


@pytest.mark.parametrize("name", FILES)
def test_each_form_of_file(name, expected, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert batches(tmp_path / name) == expected


def test_columns_name_other_keys_and_beat_the_usual_ones(expected, tmp_path):
    records = [{"Q": p, "A": r, "rules": SYSTEM, "text": "no", "messages": "no"} for p, r in EXCHANGES]
    (path := tmp_path / "a.csv").write_text(table(records), "utf-8", newline="")
    assert batches(path, columns=["prompt=Q", "completion=a", "system=rules"]) == expected
    assert batches(records, columns={"prompt": "Q", "completion": "A", "system": "rules"}) == expected
    assert learnt_texts(open_all(records[:1], columns="text=A")) == ["4<|end_of_text|>"]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (None, r"its keys are: 'q', 'a'; say which is which, as in columns="),
        (["prompt=q"], 'columns={"prompt": "q"} does not give'),
        (["prompt=q", "completion=b"], "its keys are: 'q', 'a'"),
        (["answer=a"], "the roles are prompt"),
        (["prompt=q", "completion=q"], "names q twice"),
    ],
)
def test_keys_that_give_no_form_are_listed(columns, cause):
    with pytest.raises(Error, match=cause):
        open_all([{"q": "x", "a": "y"}], columns=columns)


def test_records_from_python_can_be_opened_again_by_their_sources(expected):
    assert batches(PLAIN) == batches(iter(PLAIN)) == batches(as_sources(PLAIN)) == expected
    assert learnt_texts(open_all([{"prompt": "a", "completion": np.int64(4)}])) == ["4<|eot_id|>"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"text": "a"}, "put a single record in a list"),
        ([{"text": "a"}, "b.txt"], "record 2 cannot be read: it is a str"),
        ([{"text": object()}], "record 1 cannot be read: it holds a"),
        ([1], "holds int items"),
        (iter([]), "holds no records"),
        (5, "not int"),
    ],
)
def test_other_things_from_python_are_refused(data, cause):
    with pytest.raises(Error, match=cause):
        open_all(data)


def test_parquet_and_the_datasets_library(expected, tmp_path):
    datasets = pytest.importorskip("datasets")
    for records in (PLAIN, [FORMS["ShareGPT"](*each) for each in EXCHANGES]):
        dataset = datasets.Dataset.from_list(records)
        dataset.to_parquet(tmp_path / "a.parquet")
        dataset.save_to_disk(tmp_path / "saved")
        assert batches(dataset) == batches(tmp_path / "a.parquet") == batches(tmp_path / "saved") == expected
    assert rows_of(open_all(dataset.select([3, 1]))) == rows_of(open_all([PLAIN[3], PLAIN[1]]))
    (tmp_path / "a.parquet").write_bytes((tmp_path / "a.parquet").read_bytes()[:-9])
    with pytest.raises(Error, match=r"cannot read .*a\.parquet"):
        batches(tmp_path / "a.parquet")


def test_arrow_neither_adds_arguments_nor_turns_classes_into_numbers(tmp_path):
    datasets = pytest.importorskip("datasets")
    calls = [[{"function": {"name": "f", "arguments": arguments}}] for arguments in ({"a": 1}, {"b": "x"})]
    records = [
        {"messages": [*conversation("go"), {"role": "assistant", "tool_calls": each}]} for each in calls
    ]
    dataset = datasets.Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "a.parquet")
    assert (
        rows_of(open_all(dataset)) == rows_of(open_all(tmp_path / "a.parquet")) == rows_of(open_all(records))
    )

    reviews = datasets.Dataset.from_dict({"text": ["fine"], "label": [1]})
    reviews = reviews.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    reviews.to_parquet(tmp_path / "b.parquet")
    for source in (reviews, tmp_path / "b.parquet"):
        assert learnt_texts(open_all(source, columns=["completion=label"])) == ["good<|eot_id|>"]


@pytest.mark.parametrize("source", ["a.parquet", "owner/name"])
def test_without_the_extra_one_line_names_it(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.parquet").write_bytes(b"PAR1\x15")
    for module in ("datasets", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Error, match=r"\A.*needs the datasets extra: pip install datasets\Z"):
        open_all(source)


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"prompt": "hi", "completion": "bad", "label": False}, '"label" is false'),
        ({"messages": conversation("hi", "bad"), "Label": "FALSE"}, '"label" is false'),
        ({"prompt": "hi", "completion": " "}, "there is no reply to learn"),
    ],
)
def test_what_must_not_be_learnt_is_left_out_and_counted_at_each_start(record, reason, caplog):
    for _ in range(2):
        caplog.clear()
        data = open_all([{"prompt": "hi", "completion": "good"}, record, record])
        assert (learnt_texts(data), data.summary.skipped) == (["good<|eot_id|>"], 2)
        assert re.search(
            rf"2 of 3 records: left out, as {reason}.* \(the first is in .*line 2\)", caplog.text
        )


@pytest.mark.parametrize("spelled", [int, str, float])
def test_a_label_of_0_is_a_class_and_leaves_nothing_out(spelled):
    records = [{"prompt": "a", "completion": f"class {n}", "label": spelled(n)} for n in range(3)]
    assert learnt_texts(open_all(records)) == [f"class {n}<|eot_id|>" for n in range(3)]


def test_the_choice_among_keys_is_told():
    summary = open_all([alpaca("a\n\nb", "c") | {"text": "Q: a b A: c", "id": 7}]).summary
    assert (summary.forms, summary.ignored_keys) == ({"Alpaca": 1}, ("text", "id"))
    assert set(summary.used_keys) == {"instruction", "input", "output", "system"}
    with pytest.raises(Error, match="the completion is another"):
        open_all([{"messages": conversation("a", "b"), "completion": "c"}])


def test_a_reply_that_is_not_text_is_learnt_as_it_was_written(tmp_path, caplog):
    replies = ["4.50", "1e3", "true", '{"é": [1]}']
    (path := tmp_path / "a.jsonl").write_text(
        "".join(f'{{"prompt": "a", "completion": {reply}}}\n' for reply in replies), "utf-8"
    )
    assert learnt_texts(open_all(path)) == [f"{reply}<|eot_id|>" for reply in replies]
    assert "1 of 4 records: an object or a list" in caplog.text


def test_alpacas_history_is_context():
    turns = conversation("a", "b", "c", "d")
    given = open_all([{"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}])
    assert rows_of(given) == rows_of(open_all([{"prompt": turns[:3], "completion": turns[3:]}]))


def test_each_spelling_of_a_tool_call_gives_the_object_forms_rows():
    function, as_text = {"name": "w", "arguments": {"days": 2}}, {"name": "w", "arguments": '{"days": 2}'}
    tools = [{"type": "function", "function": {"name": "w"}}]

    def chat(call, role="tool"):
        return [
            *conversation("go"),
            {"role": "assistant"} | call,
            *spoken(f"{role} assistant", "sun", "Sun."),
        ]

    shared = spoken(
        "human function_call observation gpt",
        "go",
        json.dumps(function),
        "sun",
        "Sun.",
        keys=("from", "value"),
    )
    data = open_all(
        [
            {"messages": chat({"tool_calls": [{"function": function}]}), "tools": tools},
            {"messages": chat({"tool_calls": [{"function": as_text}], "content": None}), "tools": tools},
            {
                "messages": chat({"function_call": as_text, "content": ""}, "function"),
                "functions": [{"name": "w"}],
            },
            {"conversations": shared, "tools": json.dumps(tools)},
        ],
        make_tokenizer("qwen3"),
    )
    assert rows_of(data) == rows_of(data)[:1] * 4
    assert learnt_texts(data)[0].startswith('<tool_call>\n{"name": "w", "arguments": {"days": 2}}\n')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,completion\na,b\nc,d,e\n", "line 3: the header has 2 columns, but this row has 3"),
        ('prompt,completion\n"a\nb",c\nd\n', "line 4: .*this row has 1"),
        ('prompt,completion\na,b\n"c,d\ne,f\n', "line 3: .*must end with one"),
        ('prompt\tcompletion\n"Hi" he said\tb\n', "line 2: .*written twice"),
        ("prompt,completion,Prompt\na,b,c\n", "line 1: two columns are named 'prompt'"),
        ("q;a\n1;2\n", "line 1: .*its columns are: 'q', 'a'.*columns="),
        ("q,a\nWhich type?,text\nb,c\n", "its columns are: 'q', 'a'"),
        (",q,a\n0,Which type?,text\n", "its columns are: '', 'q', 'a'"),
        (",q,a\n0,prompt,completion\n1,b,c\n", "its columns are: '', 'q', 'a'"),
        ('"","q"\n"1","a;text;b"\n', "its columns are: '', 'q'"),
        ("```csv\ntext\na\n```\n", "code fence"),
        ("prompt,completion\n", "no example"),
    ],
)
def test_a_faulty_table_names_line_and_cause(content, cause, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(Error, match=f"a.csv.*{cause}"):
        open_all(tmp_path / "a.csv")


def test_no_row_below_a_header_is_taken_for_a_better_one(tmp_path):
    (tmp_path / "a.csv").write_text("text,note\na b,c\nprompt,completion\n")
    assert learnt_texts(open_all(tmp_path / "a.csv")) == ["a b<|end_of_text|>", "prompt<|end_of_text|>"]


def test_in_a_table_of_one_column_a_comma_is_text(tmp_path):
    (tmp_path / "a.csv").write_text('text\nYes, no; maybe\n"a\nb"\n')
    assert learnt_texts(open_all(tmp_path / "a.csv")) == [
        "Yes, no; maybe<|end_of_text|>",
        "a\nb<|end_of_text|>",
    ]


@pytest.mark.parametrize("separator", ",;\t")
def test_any_cells_come_back_from_a_table(separator, tmp_path):
    generator = random.Random(separator)
    cells = ["x" + "".join(generator.choices("a\"',;\t\n\\ é|\u2028\x1f", k=9)) for _ in range(120)]
    records = [{"prompt": " " + a, "completion": b} for a, b in zip(cells[::2], cells[1::2], strict=True)]
    (tmp_path / "a.csv").write_text(table(records, delimiter=separator), "utf-8", newline="")
    tokenizer = make_tokenizer(chat_template=None)
    assert rows_of(open_all(tmp_path / "a.csv", tokenizer)) == rows_of(open_all(records, tokenizer))


def test_a_wrapper_may_be_longer_than_a_record_and_a_record_may_have_data(tmp_path, monkeypatch):
    monkeypatch.setattr(json_values, "MAX_RECORD_CHARACTERS", 1000)
    (path := tmp_path / "a.json").write_text(json.dumps({"data": [{"text": "a " * 100}] * 1500, "v": 1}))
    summary = open_all(path).summary
    assert (summary.training_size, summary.ignored_keys) == (1500, ("v",))
    path.write_text(json.dumps({"data": [{"text": "no"}], "text": "yes"}))
    assert learnt_texts(open_all(path)) == ["yes<|end_of_text|>"]


PREFERENCES = {
    "text": lambda p, a, b: {"prompt": p, "chosen": a, "rejected": b},
    "messages": lambda p, a, b: {
        "prompt": conversation(p),
        "chosen": spoken("assistant", a),
        "rejected": spoken("assistant", b),
    },
    "whole chats": lambda p, a, b: {
        "prompt": p,
        "chosen": conversation(p, a),
        "rejected": conversation(p, b),
    },
    "ShareGPT": lambda p, a, b: {
        "conversations": [{"from": "human", "value": p}],
        "chosen": {"from": "gpt", "value": a},
        "rejected": {"from": "gpt", "value": b},
    },
    "OpenAI": lambda p, a, b: {
        "input": {"messages": conversation(p)},
        "preferred_output": spoken("assistant", a),
        "non_preferred_output": spoken("assistant", b),
    },
}


@pytest.mark.parametrize("form", PREFERENCES)
def test_a_preference_is_two_rows_or_its_chosen_reply(form):
    records = [PREFERENCES[form]("2+2=", "4", "five")]
    sides = [{"prompt": "2+2=", "completion": reply} for reply in ("4", "five")]
    assert rows_of(open_all(records, pairs=False)) == rows_of(open_all(sides[:1]))
    (pair,), (expected,) = open_all(records).all_batches(2), open_all(sides).all_batches(2)
    assert (pair.tokens.tolist(), pair.mask.tolist()) == (expected.tokens.tolist(), expected.mask.tolist())


def test_a_pair_is_never_split_up():
    records = [{"prompt": f"{n}?", "chosen": f"yes {n}", "rejected": f"no {n}"} for n in range(40)]
    records += [{"prompt": "a", "chosen": "b", "rejected": "b"}, records[0] | {"prompt": "Z" * 99}]
    data = open_data(records, tokenizer=make_tokenizer(chat_template=None), pack=True)
    # Four pairs are held out, and the one that is too long is among them.
    assert (data.paired, data.rows_per_epoch, data.validation_rows, data.summary.skipped) == (True, 74, 6, 2)
    numbers = []
    for batch in [*(data.train_batch(row, 2) for row in range(0, 74, 2)), *data.validation_batches(2, 9)]:
        chosen, rejected = map(data.tokenizer.decode, batch.tokens)
        assert (chosen.replace("yes", "no"), "yes" in chosen, batch.examples) == (rejected, True, 1)
        numbers.append(int(chosen.split()[-1]))
    assert sorted(numbers) == list(range(40))
    for first_row, rows in [(0, 3), (1, 2)]:
        with pytest.raises(Error, match="must be even"):
            data.train_batch(first_row, rows)
    with pytest.raises(Error, match="both preference pairs and other examples"):
        open_all([records[0], {"text": "a b"}])
