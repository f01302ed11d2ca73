"""Records of `input_ids` and `labels` teach what they teach in transformers."""

import pytest
import torch
from support import runs
from support.text_data import learnt_texts, make_tokenizer, open_all, open_data, rows_of, write_jsonl
from support.tuning_jobs import TOKENIZER, save_base

from ane_train import Error

PROMPT, REPLY = TOKENIZER.encode("the cat"), TOKENIZER.encode(" sleeps<|eot_id|>", start=False)
IDS = PROMPT + REPLY
MASK = [0] * len(PROMPT) + [1] * len(REPLY)
LABELS = [-100] * len(PROMPT) + REPLY
MASKED = {"input_ids": IDS, "labels": LABELS}


@pytest.mark.parametrize(
    "record",
    [
        MASKED,
        MASKED | {"text": "the cat sleeps", "id": 3},
        *({"input_ids": IDS, key: MASK} for key in ("completion_mask", "assistant_masks", "loss_mask")),
        {"input_ids": [9, *IDS, 9], "labels": [9, *LABELS, 9], "attention_mask": [0, *[1] * len(IDS), 0]},
        {"input_ids": IDS[1:], "labels": LABELS[1:]},
    ],
)
def test_only_the_marked_tokens_are_learnt(record):
    data = open_all([record])
    assert learnt_texts(data) == [" sleeps<|eot_id|>"]
    assert [(each.prompt_ids, each.reply) for each in data.exchanges(held_out=False)] == [(PROMPT, " sleeps")]


@pytest.mark.parametrize(
    "packing", [{"seq_lengths": [len(IDS)] * 2}, {"position_ids": [*range(len(IDS))] * 2}]
)
def test_a_packed_record_is_its_examples(packing):
    packed = {"input_ids": IDS * 2, "labels": LABELS * 2} | packing
    assert rows_of(open_all([packed])) == rows_of(open_all([MASKED, MASKED]))


def test_unmasked_ids_go_on_in_further_rows_and_give_way_to_their_text():
    assert "".join(learnt_texts(open_all([{"input_ids": IDS}], seq_len=2))) == "the cat sleeps<|eot_id|>"
    assert learnt_texts(open_all([{"input_ids": IDS, "labels": IDS, "text": "a"}])) == ["a<|end_of_text|>"]
    for key in ("label", "labels"):
        assert learnt_texts(open_all([{"input_ids": IDS, key: 1, "text": "a"}])) == ["1<|eot_id|>"]


def test_tables_hold_them_too(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame([MASKED, MASKED])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.json")
    for source in tmp_path.glob("a.*"):
        assert rows_of(open_all(source)) == rows_of(open_all([MASKED, MASKED]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [*LABELS[1:], -100]}, "do not shift them"),
        ({"labels": REPLY}, "they must be as many"),
        ({"labels": 1}, "come with a class"),
        ({"labels": None, "input_ids": [1, 9999]}, "has 9999, and the tokenizer has"),
        ({"labels": None, "input_ids": [1, -1]}, "has -1"),
        ({"input_ids": [IDS]}, "a list of whole numbers"),
        ({"input_ids": None}, '"input_ids" is null'),
        ({"attention_mask": [2] * len(IDS)}, "only 0 and 1"),
        ({"seq_lengths": [1]}, "add up to"),
        ({"text": "a river"}, "made for another model.*allow=.tokenizer"),
        ({"pixel_values": [0.5]}, "allow=.unused-keys"),
    ],
)
def test_what_cannot_be_meant_is_refused(change, cause, tmp_path):
    with pytest.raises(Error, match=cause) as refusal:
        open_all(write_jsonl(tmp_path / "a.jsonl", [MASKED, MASKED | change]), make_tokenizer("llama3"))
    assert "line 2" in str(refusal.value)


def test_no_tokenizer_is_trained_for_ids():
    with pytest.raises(Error, match="tokenizer"):
        open_data([MASKED])


def test_the_loss_is_that_of_transformers(tmp_path):
    from transformers import AutoModelForCausalLM

    base = save_base(tmp_path / "base")
    theirs = AutoModelForCausalLM.from_pretrained(base)(torch.tensor([IDS]), labels=torch.tensor([LABELS]))
    ours = runs.evaluated(base, write_jsonl(tmp_path / "a.jsonl", [MASKED]))
    assert ours == pytest.approx(theirs.loss.item(), abs=5e-3)
