"""What the model would not see of a record stops the job, unless it is allowed. Ordinary data never does."""

import json

import pytest
from support.text_data import conversation, make_tokenizer, write_jsonl

from ane_train import Error
from ane_train.data.records.inputs import recognise
from ane_train.data.records.notes import Notes
from ane_train.data.records.rules import Rules
from ane_train.data.tokens.examples import Encoder
from ane_train.support.allowances import allowing

TRIMS_AND_HAS_NO_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}"
    "<|im_start|>{{ m.role + '\n' + m.content | trim }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
PLAIN = {"prompt": "Is it late?", "completion": "Not yet."}
CHAT = conversation("Is it late?", "Not yet.")
OTHER_CHAT = conversation("Is it late?", "Very.")


def notes_on(records, folder, **settings):
    """The notes as the cache gives them back."""
    rules, notes = Rules(**settings), Notes()
    encoder = Encoder(make_tokenizer(chat_template=TRIMS_AND_HAS_NO_SYSTEM), rules, notes)
    for _, record in recognise(write_jsonl(folder / "a.jsonl", records), rules).records(rules, notes):
        encoder.encode(record)
    return Notes.from_bytes(notes.to_bytes())


@pytest.mark.parametrize(
    ("record", "word"),
    [
        ({"messages": [CHAT[0], CHAT[1] | {"thinking": "It is noon."}]}, "thoughts"),
        (PLAIN | {"tools": [{"name": "clock"}]}, "tools"),
        (PLAIN | {"system": "Be brief."}, "turns"),
        (PLAIN | {"prompt": "[INST] Is it late? [/INST]"}, "double-template"),
        ({"messages": CHAT, "context": "It is noon."}, "unused-keys"),
        ({"messages": CHAT, "context": "Is it late? Not yet. It is noon."}, "unused-keys"),
        (PLAIN | {"text": "A report on the hour."}, "unused-keys"),
        ({"messages": CHAT, "prompt": "What time is it?"}, "unused-keys"),
        ({"text": "Is it late?", "output": 0}, "unused-keys"),
        ({"chosen": CHAT, "rejected": OTHER_CHAT, "messages": conversation("Why?", "So.")}, "unused-keys"),
        ({"messages": conversation("a", "b", system="a"), "system": "Be brief."}, "unused-keys"),
    ],
)
def test_a_loss_stops_with_its_count_its_first_place_and_its_word(record, word, tmp_path, caplog):
    notes = notes_on([PLAIN, record, record], tmp_path)
    with pytest.raises(Error, match=rf"2 of 3 records: .*first is in a.jsonl, line 2.* allow=.{word}.$"):
        notes.report(["a.jsonl"])
    with allowing(word):
        (notice,) = notes.report(["a.jsonl"])
    assert notice.removesuffix(".").replace("--columns", "columns") in caplog.text


ALPACA = {"instruction": "Add these.", "input": "1\n2", "output": "3"}
LAID_OUT = "Below is a task.\n\n### Instruction:\nAdd these.\n\n### Input:\n1\n2\n\n### Response:\n"
ULTRAFEEDBACK = {"prompt": "Is it late?", "chosen": CHAT, "rejected": OTHER_CHAT, "messages": CHAT}


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (ALPACA | {"text": LAID_OUT + "3"}, {}),
        (ALPACA | {"prompt": LAID_OUT}, {}),
        (ALPACA | {"prompt": LAID_OUT, "completion": "3"}, {}),
        ({"prompt": "is it late? ", "prompt_id": "f0e3", "messages": CHAT}, {}),
        (ULTRAFEEDBACK, {}),
        (ULTRAFEEDBACK, {"pairs": False}),
        (ULTRAFEEDBACK | {"messages": json.dumps(CHAT)}, {}),
        (PLAIN | {"context": "It is noon."}, {"columns": (("prompt", "prompt"),)}),
        (PLAIN | {"context": " ", "history": "[]", "conversation": 17, "chosen": True}, {}),
        ({"prompt": "\n Is it late? ", "completion": " Not yet.\n"}, {}),
    ],
)
def test_ordinary_data_needs_no_word(record, settings, tmp_path):
    assert notes_on([record], tmp_path, **settings).report(["a.jsonl"]) == []


def test_records_with_nothing_to_score_are_counted_apart_from_those_marked_bad(tmp_path, caplog):
    same = {"prompt": "a", "chosen": "b", "rejected": "b"}
    notes = notes_on([PLAIN, PLAIN | {"label": False}, PLAIN | {"completion": " "}, same], tmp_path)
    assert (notes.left_out, notes.unscorable) == (3, 2)
    assert notes.report(["a.jsonl"]) == caplog.messages and len(caplog.messages) == 3
