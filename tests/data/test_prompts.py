import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ane_train import Error
from ane_train.data.prompts import read_prompts

PROMPTS = ["Où est le café, alors?", "12"]
ASKED = {"role": "user", "content": "Who?"}
TOLD = {"role": "assistant", "content": "Me."}


def read(folder, name, contents, columns=(), encoding="utf-8"):
    (folder / name).write_bytes(contents.encode(encoding))
    return read_prompts(folder / name, columns)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("p.txt", "\r\nOù est le café, alors? \r\n\r\n12"),
        ("p", "Où est le café, alors?\n12\n"),
        ("p.json", json.dumps(PROMPTS, indent=1)),
        ("p.jsonl", '{"id": 1, "Prompt": "Où est le café, alors?", "completion": ""}\n{"question": 12}\n'),
        ("p.jsonl", '{"text": "Où est le café, alors?", "label": false}\n"12"\n'),
        ("p.csv", 'My prompts\nid;prompt;answer\n1;"Où est le café, alors?";\n;;\n2;12;x\n'),
        ("p.CSV", "prompt\nOù est le café, alors?\nprompt\n12\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents, encoding):
    assert [each.prompt for each in read(tmp_path, name, contents, encoding=encoding)] == PROMPTS


def test_prompts_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, "\n".join(PROMPTS).encode())
    os.close(writer)
    with open(reader):
        assert [each.prompt for each in read_prompts(Path(f"/dev/fd/{reader}"))] == PROMPTS


def test_no_break_spaces_are_kept_with_a_notice(tmp_path, caplog):
    assert read(tmp_path, "p.txt", "a b\na\xa0b")[1].prompt == "a\xa0b"
    assert "line 2: no-break spaces" in caplog.text


def test_parquet_and_named_columns(tmp_path):
    table = pyarrow.table({"ask": PROMPTS, "prompt": ["a", "b"], "role": ["Be brief.", None]})
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    prompts = read_prompts(tmp_path / "p.parquet", (("prompt", "ask"), ("system", "role")))
    assert [(each.prompt, each.system) for each in prompts] == [(PROMPTS[0], "Be brief."), ("12", None)]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2"),
        ({"prompt": "Who?", "chosen": "a", "rejected": "b"}, "Who?"),
        ({"messages": [ASKED]}, [ASKED]),
        ({"prompt": [ASKED], "completion": [TOLD]}, [ASKED]),
        ({"messages": [ASKED, TOLD, ASKED, TOLD]}, [ASKED, TOLD, ASKED]),
        ({"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Me."}]}, [ASKED]),
        ({"system": "Hm.", "messages": [ASKED]}, [{"role": "system", "content": "Hm."}, ASKED]),
    ],
)
def test_a_training_record_gives_its_prompt(tmp_path, record, prompt):
    (found,) = read(tmp_path, "p.jsonl", json.dumps(record))
    turns = found.prompt if isinstance(prompt, str) else [{k: m[k] for k in ASKED} for m in found.prompt]
    assert (turns, found.record) == (prompt, record)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.txt", "\n \n", "p.txt holds no prompt"),
        ("p.txt", '{"prompt": "a"}\n', "seems to hold JSON Lines"),
        ("p.txt", "a\n\0", "line 2: a zero byte"),
        ("p.jsonl", '"a"\n{"ask": "b"}', "line 2: none of its keys is prompt, .* --columns prompt=NAME"),
        ("p.jsonl", '"a"\n\n{"prompt": " "}', 'line 3: "prompt" is empty'),
        ("p.jsonl", '{"prompt": null}', '"prompt" is null'),
        ("p.jsonl", '"a"\nb', "line 2: not valid JSON"),
        ("p.jsonl", '"\\ud800"', "half of a character"),
        ("p.jsonl", "[true]", "expected a string or an object, but found a boolean"),
        ("p.json", json.dumps([ASKED]), "this is one message"),
        ("p.jsonl", json.dumps({"messages": [TOLD]}), "list of messages is empty"),
        ("p.csv", "a,b\n1,2\n", "has no column named prompt"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, contents, message):
    with pytest.raises(Error, match=message):
        read(tmp_path, name, contents)


KEYS = st.sampled_from(
    [
        "prompt",
        "messages",
        "instruction",
        "input",
        "history",
        "system",
        "tools",
        "role",
        "content",
        "text",
        "from",
        "value",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 1.5, "", "user", "assistant", "[", ASKED, TOLD]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=4))
def test_any_record_gives_a_prompt_or_an_error(tmp_path_factory, record):
    try:
        (found,) = read(tmp_path_factory.getbasetemp(), "any.jsonl", json.dumps(record))
    except Error as error:
        assert "any.jsonl, line 1: " in str(error)
    else:
        assert isinstance(found.prompt, str) or found.prompt[-1]["role"] != "assistant"
