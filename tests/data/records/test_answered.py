"""Training on what `generate --prompts` wrote learns the model's replies, and nothing of the old ones."""

import pytest
from support.text_data import conversation, learnt_texts, make_tokenizer, open_all, write_jsonl

from ane_train.data.records.rules import parse_columns
from ane_train.data.tokens.prompts import encode_prompts, read_prompts

TOKENIZER = make_tokenizer("llama3")
SHARE_GPT = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "old"}]


@pytest.mark.parametrize(
    ("record", "columns", "expected"),
    [
        ("Who?", (), ...),
        ({"text": "Who?"}, (), ...),
        ({"messages": conversation("Who?", "old", "Why?")}, (), ...),
        ({"question": "Who?", "answer": "old"}, (), None),
        ({"conversations": SHARE_GPT[:1]}, (), None),
        ({"messages": conversation("Who?", "")}, (), None),
        ({"messages": conversation("Who?", "old"), "label": False}, (), None),
        ({"prompt": "Who?", "label": False}, (), None),
        ({"prompt": "Who?", "completion": "old"}, (), "old"),
        ({"prompt": "Who?", "response": "old", "system": "Be brief."}, (), "old"),
        ({"instruction": "Who?", "input": "She.", "output": "old"}, (), "old"),
        ({"messages": conversation("Hi.", "older", "Who?", "old")}, (), "old"),
        ({"conversations": SHARE_GPT}, (), "old"),
        ({"prompt": "Who?", "chosen": "old", "rejected": "older"}, (), "old"),
        ({"text": "Who?", "label": "old"}, (), "old"),
        ({"q": "Who?", "a": "old"}, ("prompt=q", "completion=a"), "old"),
    ],
)
def test_only_the_new_reply_is_learnt_after_the_prompt_that_it_answered(record, columns, expected, tmp_path):
    path = write_jsonl(tmp_path / "asked.jsonl", [record])
    (prompt,) = read_prompts(path, parse_columns(columns))
    written = prompt.answered("the river")
    assert written.get("expected", ...) == expected
    path = write_jsonl(tmp_path / "answered.jsonl", [written])
    dataset = open_all(path, TOKENIZER, columns=columns[:1])
    (exchange,) = dataset.exchanges(held_out=False)
    assert [exchange.prompt_ids] == encode_prompts([prompt], "", TOKENIZER, None, None)
    assert exchange.reply == "the river" and "old" not in str(learnt_texts(dataset))
    (again,) = read_prompts(path, parse_columns(columns))
    assert [exchange.prompt_ids] == encode_prompts([again], "", TOKENIZER, None, None)
