"""A record means what its author meant: its content is learnt as intended, or the job stops."""

import json

import pytest
from support.text_data import conversation, learnt_texts, open_all, rows_of, write_jsonl

from ane_train import Error
from ane_train.data.records.inputs import recognise
from ane_train.data.records.kinds import Chat, Completion, Pair, Text
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules, parse_columns
from ane_train.data.tokens.prompts import read_prompts

PLAIN = {"prompt": "Is it late?", "completion": "No."}
NAN = float("nan")


@pytest.fixture
def read(tmp_path):
    def records(*values, columns=()):
        rules, notes = Rules(parse_columns(columns)), Notes()
        source = recognise(write_jsonl(tmp_path / "a.jsonl", values), rules)
        found = [record for _, record in source.records(rules, notes)]
        notes.report(["a.jsonl"])
        return found

    return records


def chat(*texts):
    """Only its last turn is learnt."""
    *earlier, last = conversation(*texts)
    return Chat([*(turn | {"weight": 0} for turn in earlier), last])


@pytest.mark.parametrize("key", ["label", "Category", "sentiment", "labels"])
def test_a_table_of_texts_and_classes_learns_the_class(key, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"id,text,{key}\n1,Fine.,good\n2,Dull.,0\n3,Hm.,false\n4,New.,\n")
    assert learnt_texts(open_all(path)) == ["good<|eot_id|>", "0<|eot_id|>", "false<|eot_id|>"]
    assert learnt_texts(open_all(path, columns="text=text"))[0] == "Fine.<|end_of_text|>"
    assert [each.record.prompt for each in read_prompts(path)] == ["Fine.", "Dull.", "Hm.", "New."]


@pytest.mark.parametrize(
    ("key", "values"),
    [("Topic", ["pos", "neg"]), ("stars", [1, 5]), ("isSpam", [True, False]), ("topic_id", [0, 1])],
)
def test_a_few_repeating_values_beside_a_lone_text_are_not_passed_over(key, values, tmp_path):
    for number, value in enumerate(values):  # Neither file shows it by itself.
        write_jsonl(
            tmp_path / f"{number}.jsonl", [{"text": f"cat {number}{n}", key: value} for n in range(3)]
        )
    with pytest.raises(Error, match=f"6 of 6 records: .*columns=.*text.*completion.*{key}.*unused-keys"):
        open_all(tmp_path)
    answers = learnt_texts(open_all(tmp_path, columns=["prompt=text", f"completion={key}"]))
    assert answers[-1].lower() == f"{values[1]}<|eot_id|>".lower()
    for options in ({"columns": "text=text"}, {"allow": "unused-keys"}):
        assert learnt_texts(open_all(tmp_path, **options))[0] == "cat 00<|end_of_text|>"


def test_bookkeeping_and_values_that_are_no_class_stop_nothing():
    def record(n):
        repeating = dict.fromkeys(["docId", "Source", "url", "language", "date", "token_count"], n % 2)
        return repeating | {"text": "a", "own": n, "same": "x", "long": "ab"[n % 2] * 99, "odd": [n % 2]}

    assert len(learnt_texts(open_all([record(n) for n in range(8)]))) == 8


def test_null_and_nan_in_a_csv_file_are_text(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,completion\na,null\nb,NaN\n")
    assert learnt_texts(open_all(path)) == ["null<|eot_id|>", "NaN<|eot_id|>"]


def test_a_class_is_taken_by_name_and_an_unlabelled_text_is_left_out(read):
    named = {"text": "a", "label": 1, "label_text": "good"}
    assert read(named, {"text": "b", "label": None}, {"text": "c", "label": NAN}) == [Completion("a", "good")]
    assert read({"text": "a", "input_ids": [1], "labels": [1]}) == [Text("a")]


@pytest.mark.parametrize("reply", ["I think not.", "I say:\n\nAssistant: no."])
def test_transcripts_are_cut_at_the_last_turn(reply, read, tmp_path):
    start = "\n\nHuman: Hi\n\nAssistant: Hello.\n\nHuman: Is it late?\n\nAssistant: "
    earlier = ("Hi", "Hello.", "Is it late?")
    found = read({"chosen": start + reply, "rejected": start + "I think so."})
    assert found == [Pair(chat(*earlier, reply), chat(*earlier, "I think so."))]
    (prompt,) = read_prompts(tmp_path / "a.jsonl")
    assert tuple(turn["content"] for turn in prompt.record.messages[:-1]) == earlier


def test_a_pairs_prompt_is_never_guessed(read):
    replies = {"chosen": "I think not.", "rejected": "I think so."}
    expected = [Pair(Completion("Late?", "I think not."), Completion("Late?", "I think so."))]
    for key in ("question", "query", "input"):
        assert read(replies | {key: "Late?"}) == expected
    assert read(replies | {"ask": "Late?"}, columns="prompt=ask") == expected
    for record in (replies, replies | {"ask": "Late?"}):
        with pytest.raises(Error, match=r"line 1: the pair has no \"prompt\".*columns=.*prompt.*NAME"):
            read(record)


def span(first, last, train):
    return {"begin_offset": first, "end_offset": last, "train": train}


@pytest.mark.parametrize(
    ("mark", "is_learnt"),
    [
        *(({key: on}, on) for key in ("train", "training", "loss", "weight") for on in (False, True)),
        ({"train": "False"}, False),
        ({"train": None}, True),
        ({"loss_weight": 0.0, "content": [{"type": "text", "value": "bad"}]}, False),
        ({"loss_weight": 1.0, "content": [{"type": "text", "value": "bad"}]}, True),
        ({"masked": True, "content": [{"type": "text", "content": "bad"}]}, False),
        ({"masked": False}, True),
        ({"content": [{"type": "text", "text": "bad", "train": False}]}, False),
        ({"train_detail": [span(0, 2, False)]}, False),
        ({"train_detail": [span(0, 2, True)]}, True),
    ],
)
def test_each_trainers_mark_decides_whether_a_turn_is_learnt(mark, is_learnt):
    turns = conversation("a", "bad", "b", "good")
    turns[1] |= mark
    assert learnt_texts(open_all([{"messages": turns}])) == ["bad<|eot_id|>" * is_learnt + "good<|eot_id|>"]


@pytest.mark.parametrize(
    ("mark", "cause"),
    [
        ({"loss_weight": 0.5}, '"loss_weight" must be 0 or 1'),
        ({"train": False, "weight": 1}, '"train" and "weight"'),
        ({"train_detail": [span(0, 0, False), span(1, 2, True)]}, '"train_detail", only part'),
        ({"train_detail": [span(1, 2, True)]}, '"train_detail", only part'),
        ({"train_detail": [1]}, "must be a list of objects"),
        (
            {"content": [{"type": "text", "text": "a", "weight": 0}, {"type": "text", "text": "b"}]},
            "only part",
        ),
    ],
)
def test_a_mark_that_cannot_be_followed_is_refused(mark, cause, read):
    asked, told = conversation("a", "bad")
    with pytest.raises(Error, match=f"line 1: .*{cause}"):
        read({"messages": [asked, told | mark]})


def test_a_context_is_used_once_or_stops_the_job(read, tmp_path):
    expected = [Completion("Is it late?\n\nIt is noon.", "No.")]
    assert read(PLAIN | {"context": "It is noon."}) == expected
    assert read_prompts(tmp_path / "a.jsonl")[0].record.prompt == expected[0].prompt
    assert read(PLAIN | {"prompt": expected[0].prompt, "context": "It is noon."}) == expected
    squad, columns = {"q": "Is it late?", "a": "No.", "context": "It is noon."}, ["prompt=q", "completion=a"]
    assert read(squad, columns=[*columns, "input=context"]) == expected
    with pytest.raises(Error, match=r'columns={"input": "context"}.*allow="unused-keys"'):
        read(squad, columns=columns)


@pytest.mark.parametrize("columns", [(), "prompt=prompt"])
@pytest.mark.parametrize(
    "media", [{"images": ["a.png"]}, {"image": {"path": "a.png"}}, {"audios": ["a.wav"]}, {"Video": "a.mp4"}]
)
def test_media_stop_the_job_with_their_count(media, columns, read):
    (key,) = media
    with pytest.raises(Error, match=rf'2 of 3 records: .*"{key}" is not used.*line 2.*allow=.unused-keys'):
        read(PLAIN, PLAIN | media, PLAIN | media, columns=columns)


def test_bookkeeping_stops_nothing_but_content_does(read):
    kept = {"id": 7, "source": "web", "category": "time", "meta": {"a": "b"}, "images": [], "video": False}
    assert read(PLAIN | kept) == [Completion("Is it late?", "No.")]
    asked, told = conversation("a", "b")
    for record in (
        PLAIN | {"documents": [{"text": "It is noon."}]},
        {"text": "A long report.", "summary": "Short."},
        {"text": "It rains.", "text_pair": "It is wet.", "label": 1},
        PLAIN | {"options": ["Surely", "Hardly"]},
        PLAIN | {"reasoning": "The sun is high."},
        {"messages": [asked, told], "Complex_CoT": "The sun is high."},
        {"messages": [asked | {"images": ["a.png"]}, told]},
    ):
        with pytest.raises(Error, match='allow="unused-keys"'):
            read(record)


@pytest.mark.parametrize("key", ["thought", "context"])
def test_a_messages_content_that_the_template_leaves_out_stops_the_job(key):
    asked, told = conversation("a", "b")
    open_all([{"messages": [asked, told | {key: "", "id": "7"}]}])
    with pytest.raises(Error, match=f'a message\'s "{key}".*allow=.unused-keys'):
        open_all([{"messages": [asked, told | {key: "It is noon."}]}])


def test_llama_factorys_tag_is_a_verdict(read):
    assert read(PLAIN | {"kto_tag": False}, PLAIN | {"kto_tag": True}) == read(PLAIN)


CALLED = {"name": "f", "arguments": {"a": 1}}
SPELLED = json.dumps(CALLED)


@pytest.mark.parametrize(
    "turn",
    [
        {"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n[{SPELLED}, {SPELLED}]"},
        {
            "from": "function_call",
            "value": "<think>Hm.</think>" + f"\n<tool_call>\n{SPELLED}\n</tool_call>" * 2,
        },
        *(
            {"role": "assistant", "content": [thought, *[{"type": "tool_call", "value": SPELLED}] * 2]}
            for thought in ({"type": "reasoning", "value": "Hm."}, {"type": "thinking", "thinking": "Hm."})
        ),
    ],
)
def test_thoughts_and_calls_are_found_in_a_turns_text_or_parts(turn, read):
    calls = [{"type": "function", "function": CALLED}] * 2
    plain = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": calls}
    assert read({"messages": [*conversation("a"), turn]}) == read({"messages": [*conversation("a"), plain]})


def test_a_call_that_is_no_json_is_refused(read):
    with pytest.raises(Error, match="line 1: a tool call must be JSON"):
        read({"messages": [*conversation("a"), {"from": "function_call", "value": "f(a=1)"}]})


def test_nan_is_an_empty_cell(read):
    row = {"instruction": "a", "input": NAN, "output": "b", "system": NAN, "messages": NAN}
    assert read(row, row | {"output": NAN}, row | {"output": "NaN"}) == [
        Completion("a", "b"),
        Completion("a", "NaN"),
    ]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_a_cell_that_spells_out_messages_is_the_messages(spell, read):
    asked, good = conversation("It's late?", "No.")
    bad = good | {"content": "Yes."}
    for record in (
        {"prompt": [asked], "completion": [good]},
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
    ):
        assert read({key: spell(item) for key, item in record.items()}) == read(record)
    for text in (spell([asked, good]), spell([{"role": "cook", "name": "Al"}])):
        assert read({"prompt": "Write JSON.", "completion": text}) == [Completion("Write JSON.", text)]
    with pytest.raises(Error, match='"prompt" is text that is not valid JSON'):
        read({"prompt": spell([asked])[:-1], "completion": "No."})


def test_a_heading_changes_no_cell(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt,completion,"notes, if any"\n  a,    return 1,\n')
    found = [record for _, record in recognise(path, Rules()).records(Rules(), Notes())]
    assert found == [Completion("  a", "    return 1")]


TABLES = {
    "Alpaca": [
        {"instruction": 'Say "é", twice', "input": None, "output": "  é,\né"},
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Wait.", "input": "x", "output": None},
    ],
    "classes": [{"text": "Fine.", "label": 1}, {"text": "text", "label": 0}],
    "texts": [{"text": "One, two."}, {"text": None}, {"text": "Three."}],
    "chats": [{"messages": conversation('It\'s "late"?', "No.\n")}, {"messages": conversation("a", "b")}],
}


def write_in_every_way(frame, folder):
    for index in (True, False):
        frame.to_csv(folder / f"{index}.csv", index=index)
        frame.to_csv(folder / f"{index}.tsv", index=index, sep="\t")
        frame.to_parquet(folder / f"{index}.parquet", index=index)
        for orient in ("split", "table"):
            frame.to_json(folder / f"{index} {orient}.json", orient=orient, index=index)
    for orient in ("records", "columns", "index"):
        frame.to_json(folder / f"{orient}.json", orient=orient)
        frame.to_json(folder / f"indented {orient}.json", orient=orient, indent=2)
    frame.to_json(folder / "lines.jsonl", orient="records", lines=True)
    write_jsonl(folder / "dumped.jsonl", frame.to_dict("records"))
    frame.to_feather(folder / "a.feather")
    frame.reset_index(drop=True).to_orc(folder / "a.orc")


@pytest.mark.parametrize("labels", [range(3), [7, 2, 5], ["x", "y", "z"]], ids=["plain", "shuffled", "named"])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_same_rows_however_pandas_writes_it(name, labels, tmp_path):
    pandas = pytest.importorskip("pandas")
    table = TABLES[name]
    write_in_every_way(pandas.DataFrame(table, index=labels[: len(table)]), tmp_path)
    expected = rows_of(
        open_all([{key: "" if cell is None else cell for key, cell in row.items()} for row in table])
    )
    assert len(expected) == 2
    for path in sorted(tmp_path.glob("*.*")):
        assert rows_of(open_all(path)) == expected, path.name


def test_a_frame_is_told_from_a_record_and_needs_its_columns_names(read):
    record = {"prompt": {"a": 1}, "completion": {"a": 2}}
    assert read(record, record) == [Completion('{"a": 1}', '{"a": 2}')] * 2
    with pytest.raises(Error, match=r"row 1: .*its keys are: 'q', 'a'"):
        read({"q": {"0": "x"}, "a": {"0": "y"}})
    with pytest.raises(Error, match="needs the names of its columns"):
        read([["x", "y"]])
