import json

import pyarrow.parquet
import pytest
from support.text_data import conversation, make_tokenizer, open_data, prose, write_jsonl

from ane_train import Error
from ane_train.data.records import json_values, text
from ane_train.data.records import kinds as records
from ane_train.data.records.inputs import FileKind, Input
from ane_train.data.records.kinds import Chat, Completion, Text
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.inference.text import encode_prompt

MESSAGES = [{"role": "user", "content": "a\u2028b"}, {"role": "assistant", "content": "日本語 🙂"}]
RECORDS = [
    {"text": prose(9)},
    {"prompt": "2+2=", "completion": "4", "id": [1.5e3, None]},
    {"messages": MESSAGES},
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED_AS = {
    "BOM": lambda content: content.encode("utf-8-sig"),
    "CRLF": lambda content: content.replace("\n", "\r\n").encode(),
    "CR": lambda content: content.replace("\n", "\r").encode(),
    "UTF-16 LE": lambda content: ("\ufeff" + content.replace("\n", "\r\n")).encode("utf-16-le"),
    "UTF-16 BE": lambda content: ("\ufeff" + content).encode("utf-16-be"),
    "UTF-32": lambda content: content.encode("utf-32"),
}
LAYOUTS = {
    "lines": LINES,
    "blank lines": "\n \n" + LINES.replace("\n", "\n\t\n\n"),
    "no last newline": LINES.rstrip(),
    "joined with cat": LINES.replace("\n", "\n\ufeff", 1),
    "escaped": "\n".join(map(json.dumps, RECORDS)),
    "array": json.dumps(RECORDS),
    "indented array": json.dumps(RECORDS, indent=2),
    "indented records": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped": json.dumps({"version": 1.25, "data": RECORDS, "about": {"data": []}}, indent=1),
}


def read_records(path):
    return Input(path, FileKind.RECORDS).records(Rules(), Notes())


@pytest.mark.parametrize("block_size", [1, 7, 65536])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_encoding_gives_the_same_records(layout, block_size, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", block_size)
    for save in (str.encode, *SAVED_AS.values()):
        (path := tmp_path / "a.json").write_bytes(save(LAYOUTS[layout]))
        found = [record for _, record in read_records(path)]
        assert found == [Text(prose(9)), Completion("2+2=", "4"), Chat(MESSAGES)]


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("content", [prose(15_000), LINES], ids=["text", "records"])
def test_a_file_saved_another_way_is_the_same_data_whatever_its_name(content, saved_as, tmp_path):
    (clean := tmp_path / "clean.txt").write_bytes(content.encode())
    (other := tmp_path / "my café [1] data").write_bytes(SAVED_AS[saved_as](content))
    first, second = open_data(clean, seq_len=64), open_data(other, seq_len=64)
    assert ("examples" in second.description) == (content is LINES)
    assert first.fingerprint == second.fingerprint
    assert first.tokenizer.files == second.tokenizer.files


@pytest.mark.parametrize("start", ["[1] A note.", "{braces} first", '{"a": 1} is JSON'])
def test_text_that_only_starts_like_json_is_text(start, tmp_path):
    (path := tmp_path / "a.txt").write_text(start + prose(100), "utf-8")
    assert "tokens" in open_data(path).description


def chat(*messages):
    return json.dumps({"messages": messages}).encode()


@pytest.mark.parametrize(
    ("third_line", "cause"),
    [
        (b'{"text": "a"', "not valid JSON.* on line 4"),
        (b"{'text': 'a'}", "not valid JSON.*double quotes"),
        (b'{"text": "caf\xe9"}', "byte 0xe9 is not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a character"),
        (b'{"text": "a", "text": "b"}', "'text' appears twice"),
        (b'{"text": 5}', '"text" must be a string, not a number'),
        (b'"a"', "but found a string"),
        (b'{"question": "a", "answer": "b"}', "its keys are: 'question', 'answer'"),
        (b'{"prompt": "a"}', "its keys are: 'prompt'.*no replies need reward or teacher"),
        (b'{"messages": null}', "null"),
        (b'{"messages": "a"}', "must be a list"),
        (chat({"speaker": "human"}), 'message 1: expected an object with "role"'),
        (chat(MESSAGES[0], {"role": "Critic", "content": "a"}), "message 2: the role 'critic'"),
        (chat(MESSAGES[0], {"role": "assistant"}), 'message 2: "content" is missing'),
        (chat({"role": "user", "content": [{"type": "image"}]}), 'the type "text"'),
        (chat(MESSAGES[0]), "nothing to learn"),
        (chat(*MESSAGES * 501), "limit of 1,000"),
        (b'{"text": "a", "b": ' + b"[" * 32 + b"]" * 32 + b"}", "more than 32 levels"),
        (b'{"b":' * 200_000, "more than 32 levels"),
        (b'{"text": "a", "n": ' + b"1" * 5000 + b"}", "digits"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_bad_record_names_file_line_and_cause(third_line, cause, tmp_path):
    (path := tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + third_line + b'\r\n{"text": "b"}')
    with pytest.raises(Error, match=f"a.jsonl, line 3: .*{cause}"):
        open_data(path, tokenizer=make_tokenizer())


@pytest.mark.parametrize(
    ("content", "cause"),
    [('[\n{"text": "a"}', "closing ]"), ('[{"text": "a"}\n{"text": "b"}]', "expected a comma")],
)
def test_a_broken_array_is_refused(content, cause, tmp_path):
    (path := tmp_path / "a.json").write_text(content)
    with pytest.raises(Error, match=f"line 2: .*{cause}"):
        list(read_records(path))


def test_content_in_parts_is_joined(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    (path := tmp_path / "a.json").write_bytes(chat({"role": "assistant", "content": parts, "name": None}))
    assert list(read_records(path)) == [("line 1", Chat([{"role": "assistant", "content": "ab"}]))]


def test_the_limit_on_length_is_exact(tmp_path):
    path, room = tmp_path / "a.jsonl", records.MAX_RECORD_CHARACTERS - len('{"text": ""}')
    path.write_text(json.dumps({"text": "a" * room}))
    assert len(list(read_records(path))) == 1
    path.write_text(json.dumps({"text": "a" * (room + 1)}))
    with pytest.raises(Error, match=r"line 1: .*4,194,304 characters"):
        list(read_records(path))


def test_an_endless_record_is_refused_without_reading_it_all(monkeypatch):
    def endless(path):
        yield '{"text": "'
        while True:
            yield "a" * 65536

    monkeypatch.setattr(json_values, "read_text", endless)
    monkeypatch.setattr(text, "read_text", endless)
    with pytest.raises(Error, match="longer than the limit"):
        list(read_records("a.jsonl"))


@pytest.mark.parametrize("third_line", ['{"text": "a"', '{"text": [', '{"text": "a', "{", "a"])
def test_json_lines_are_not_read_far_beyond_a_fault(third_line, monkeypatch):
    def blocks(path):
        yield '{"text": "a"}\n' * 2 + third_line + "\n"
        yield from ['{"text": "a"}\n'] * 10
        pytest.fail("the reader went on")

    monkeypatch.setattr(json_values, "read_text", blocks)
    monkeypatch.setattr(text, "read_text", blocks)
    with pytest.raises(Error, match="line 3: not valid JSON"):
        list(read_records("a.jsonl"))


@pytest.mark.parametrize("around", ["[\n%s]", '{"v": [1, {}], "data": [\n%s], "w": 2}'])
def test_a_fault_in_a_document_names_the_line_of_its_record(around, tmp_path):
    (path := tmp_path / "a.json").write_text(around % '{"text":\n"a"},\n{"text": "a",\n"text": "b"}')
    with pytest.raises(Error, match="line 4: the key 'text' appears twice"):
        list(read_records(path))


@pytest.mark.parametrize("source", ["Python", "a.jsonl", "a.parquet", "prompt", "messages"])
@pytest.mark.parametrize("piece", ["word, ", "日本"])
def test_a_huge_message_is_refused_before_it_is_tokenised(source, piece, tmp_path, monkeypatch):
    tokenizer, turns = make_tokenizer(), conversation(piece * 1_000_000, "b")
    encode = tokenizer.encode

    def encode_short(text, **keywords):
        assert len(text) < 1000
        return encode(text, **keywords)

    monkeypatch.setattr(tokenizer, "encode", encode_short)
    data = [{"messages": turns}]
    if source == "a.jsonl":
        data = write_jsonl(tmp_path / source, data)
    elif source == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(data), data := tmp_path / source)
    with pytest.raises(Error, match=r"than the limit of (4,194,304|1,048,576)"):
        if source in ("prompt", "messages"):
            encode_prompt(tokenizer, turns[0]["content"] if source == "prompt" else turns[:1], None, None)
        else:
            open_data(data, tokenizer=tokenizer)


@pytest.mark.parametrize(("bad", "cause"), [(b"\xff", "0xff"), (b"\0", "zero byte"), (b"\xe6\x97", "0xe6")])
def test_a_bad_byte_deep_in_a_text_names_its_line(bad, cause, tmp_path):
    (path := tmp_path / "a.txt").write_bytes("é line\r\n".encode() * 20_000 + bad)
    with pytest.raises(Error, match=f"a.txt, line 20001: .*{cause}"):
        list(text.read_text(path))


def test_tool_messages_as_apis_log_them(tmp_path):
    calls = [{"function": {"name": "f"}}]
    logged = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": {"sum": 4}},
        {"role": "assistant", "content": "4", "tool_calls": []},
    ]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": logged}))
    expected = [logged[0] | {"content": ""}, logged[1], {"role": "assistant", "content": "4"}]
    assert list(read_records(path)) == [("line 1", Chat(expected))]
