import json
import os
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.text_data import QWEN3, conversation, make_tokenizer, open_all, prose, write_jsonl

from ane_train import Error
from ane_train.data.records.kinds import Completion
from ane_train.data.tokens.prompts import encode_prompts, read_prompts

PROMPTS = ["Où est le café, alors?", "12"]
ASKED = {"role": "user", "content": "Who?"}
TOLD = {"role": "assistant", "content": "Me."}


def read(folder, name, contents, columns=(), encoding="utf-8"):
    (folder / name).write_bytes(contents.encode(encoding))
    return read_prompts(folder / name, columns)


def asked(prompts):
    """Each prompt's text, or its messages."""
    return [
        record.prompt
        if isinstance(record := each.record, Completion)
        else [{key: turn[key] for key in ASKED} for turn in record.messages[:-1]]
        for each in prompts
    ]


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
        ("p.txt", '{"prompt": "Où est le café, alors?"}\n{"prompt": "12", "completion": null}\n'),
        ("p.csv", ',question,kind\n0,"Où est le café, alors?",prompt\n1,12,messages\n'),
        ("p.CSV", "prompt\nOù est le café, alors?\nprompt\n12\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents, encoding):
    assert asked(read(tmp_path, name, contents, encoding=encoding)) == PROMPTS


@pytest.mark.parametrize("line", [str, lambda prompt: json.dumps({"ask": prompt})])
def test_prompts_may_come_through_a_pipe(line):
    reader, writer = os.pipe()
    os.write(writer, "\n".join(map(line, PROMPTS)).encode())
    os.close(writer)
    with open(reader):
        assert asked(read_prompts(Path(f"/dev/fd/{reader}"), run_columns=(("prompt", "ask"),))) == PROMPTS


def test_no_break_spaces_are_kept_with_a_notice(tmp_path, caplog):
    tokenizer, prompts = make_tokenizer(), read(tmp_path, "p.txt", "a b\na\xa0b")
    assert encode_prompts(prompts, "p.txt", tokenizer, None, None)[1] == tokenizer.encode_prompt("a\xa0b")
    assert "no-break spaces" in caplog.text and "p.txt, line 2" in caplog.text


@pytest.mark.parametrize(
    ("name", "contents", "prompt"),
    [
        ("p.jsonl", '{"prompt": "no", "Q": "a", "doc": "b", "A": "c"}', "a\n\nb"),
        ("p.jsonl", '{"text": "no", "q": "a"}', "a"),
        ("p.jsonl", '{"prompt": "a", "a": "c"}', "a"),
        ("p.csv", "text,q,doc\nno,a,b\n", "a\n\nb"),
        ("p.csv", "prompt,doc\na,b\n", "a\n\nb"),
        ("p.txt", "q", "q"),
    ],
)
def test_a_runs_columns_are_taken_where_the_file_has_them(tmp_path, name, contents, prompt):
    (tmp_path / name).write_text(contents)
    trained = (("completion", "a"), ("input", "doc"), ("prompt", "q"))
    assert asked(read_prompts(tmp_path / name, run_columns=trained)) == [prompt]


def spoken(turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in turns]


# Each takes the earlier turns, a question and two replies.
FORMS = [
    lambda old, q, a, b: {"prompt": q, "completion": a},
    lambda old, q, a, b: {"text": q, "completion": a, "system": b},
    lambda old, q, a, b: {"instruction": q, "input": b, "output": a, "text": f"Q: {q} {b} A: {a}"},
    lambda old, q, a, b: {"instruction": q, "context": b, "response": a},
    lambda old, q, a, b: {"instruction": q, "output": a, "history": [[b, b]]},
    lambda old, q, a, b: {"prompt": q, "messages": conversation(*old, q, a, system=b)},
    lambda old, q, a, b: {"conversations": spoken(conversation(*old, q, a)), "system": b},
    lambda old, q, a, b: {"messages": conversation(*old, q), "completion": a},
    lambda old, q, a, b: {"prompt": conversation(*old, q), "completion": [TOLD | {"content": a}]},
    lambda old, q, a, b: {"messages": [*conversation(*old, q, a, b), TOLD | {"weight": 0}]},
    lambda old, q, a, b: {"question": q, "chosen": a, "rejected": b},
    lambda old, q, a, b: {"chosen": conversation(*old, q, a), "rejected": conversation(*old, q, b)},
    lambda old, q, a, b: {"query": q, "chosen": f"x{a}", "rejected": f"y{b}"},
    lambda old, q, a, b: {"prompt": f"<|begin_of_text|>{q}", "completion": a},
    lambda old, q, a, b: {
        "prompt": f"<|im_start|>user\n{q}<|im_end|>\n<|im_start|>assistant",
        "completion": a,
    },
]
TOKENIZERS = {
    "llama3": lambda: make_tokenizer("llama3"),
    "llama2": lambda: make_tokenizer("llama2"),
    "qwen3": make_tokenizer,
    "dated": lambda: make_tokenizer(chat_template="{{ strftime_now('%Y') }}" + QWEN3),
    "no template": lambda: make_tokenizer("llama2", chat_template=None),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_record_gives_the_prompt_ids_that_training_and_eval_feed(name, tmp_path):
    generator, tokenizer = random.Random(name), TOKENIZERS[name]()

    def text():
        return generator.choice(["", "", " ", "\n"]) + prose(generator.randint(1, 4), generator.random())

    forms = FORMS if "<|im_end|>" in tokenizer.control_tokens else FORMS[:-1]
    if not tokenizer.has_chat_template:
        forms = [*FORMS[:4], FORMS[10], FORMS[12]]
    earlier = ([text() for _ in range(2 * generator.randrange(3))] for _ in range(4 * len(forms)))
    records = [form(old, text(), text(), text()) for form, old in zip(forms * 4, earlier, strict=True)]
    data = open_all(path := write_jsonl(tmp_path / "a.jsonl", records), tokenizer, pairs=False)
    fed = sorted(each.prompt_ids for each in data.exchanges(held_out=False))
    assert len(fed) == len(records)
    assert sorted(encode_prompts(read_prompts(path), "a.jsonl", data.tokenizer, None, None)) == fed


def test_parquet_and_named_columns(tmp_path):
    table = pyarrow.table({"ask": PROMPTS, "prompt": ["a", "b"], "role": ["Be brief.", None]})
    pyarrow.parquet.write_table(table, tmp_path / "p.parquet")
    prompts = read_prompts(tmp_path / "p.parquet", (("prompt", "ask"), ("system", "role")))
    assert [(each.record.prompt, each.record.system) for each in prompts] == [
        (PROMPTS[0], "Be brief."),
        ("12", ""),
    ]


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"instruction": "Add.", "input": "1 2", "output": "3"}, "Add.\n\n1 2"),
        ({"prompt": "Who?", "chosen": "a", "rejected": "b"}, "Who?"),
        ({"messages": [ASKED]}, [ASKED]),
        ({"messages": [ASKED, TOLD], "completion": "An earlier answer."}, [ASKED]),
        ({"messages": [ASKED, TOLD, ASKED]}, [ASKED, TOLD, ASKED]),
        ({"prompt": [ASKED], "completion": [TOLD]}, [ASKED]),
        ({"messages": [ASKED, TOLD, ASKED, TOLD]}, [ASKED, TOLD, ASKED]),
        ({"conversations": [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Me."}]}, [ASKED]),
        ({"system": "Hm.", "messages": [ASKED]}, [{"role": "system", "content": "Hm."}, ASKED]),
    ],
)
def test_a_training_record_gives_its_prompt(tmp_path, record, prompt):
    (found,) = read(tmp_path, "p.jsonl", json.dumps(record))
    assert (asked([found]), found.fields) == ([prompt], record)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.txt", "\n \n", "p.txt is empty"),
        ("p.csv", "prompt\n", "p.csv holds no prompt"),
        ("p.txt", '{"ask": "a"}\n', "its keys are: 'ask'"),
        ("p.jsonl", '{"question": "a", "context": "b"}', '"context" is not used.* allow=.unused-keys'),
        ("p.txt", "a\n\0", "line 2: a zero byte"),
        ("p.jsonl", '"a"\n{"ask": "b"}', "line 2: expected .* columns=.*prompt.*NAME"),
        ("p.jsonl", '"a"\n\n{"prompt": " "}', 'line 3: "prompt" is empty'),
        ("p.jsonl", '{"prompt": []}', '"prompt" is empty'),
        ("p.jsonl", '{"prompt": null}', '"prompt" is null'),
        ("p.jsonl", '"a"\nb', "line 2: not valid JSON"),
        ("p.jsonl", '"\\ud800"', "half of a character"),
        ("p.jsonl", "[true]", "expected a string or an object, but found a boolean"),
        ("p.json", json.dumps([ASKED]), "this is one message"),
        ("p.jsonl", json.dumps({"messages": [TOLD]}), "nothing to answer"),
        ("p.csv", "a,b\n1,2\n", "its columns are: 'a', 'b'"),
        ("p.csv", ",ask,kind\n0,Who?,question\n1,Why?,other\n", "its columns are: '', 'ask', 'kind'"),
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
        assert "any.jsonl, line 1" in str(error)
    else:
        assert asked([found])[0]
