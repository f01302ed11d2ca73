"""`ane-train embed`, and an embedding model's way through a run."""

import json

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from support.encoders import WORDS, save_embedding_model

import ane_train
from ane_train import formats
from ane_train.cli.main import main

TEXTS = ["my card is lost", "where is the money"]


@pytest.fixture
def command(tmp_path):
    (tmp_path / "texts.csv").write_text(
        "id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(TEXTS))
    )
    model = save_embedding_model(tmp_path / "model")
    return ["embed", "--model", str(model), "--device", "gpu", "--data", str(tmp_path / "texts.csv")]


def test_it_prints_each_record_with_its_vector_or_writes_an_array(command, tmp_path, capsys):
    expected = ane_train.embed(tmp_path / "model", TEXTS, prompt="query", device="gpu")
    assert main([*command, "--prompt", "query"]) == 0
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(each["id"], each["text"]) for each in records] == [("0", TEXTS[0]), ("1", TEXTS[1])]
    np.testing.assert_array_equal(np.float32([each["embedding"] for each in records]), expected)
    to = ["--to", str(tmp_path / "vectors.npy")]
    assert main([*command, "--prompt", "query", *to]) == 0
    assert main([*command, *to]) == 1 and "exists already" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(tmp_path / "vectors.npy"), expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"text\nlate\n{'late ' * 200}\n", "texts.csv, line 3 has 202 tokens"),
        ("query,passage\nlate,money\n", "--columns text=passage"),
    ],
)
def test_a_record_that_it_cannot_take_is_named(content, cause, command, tmp_path, capsys):
    (tmp_path / "texts.csv").write_text(content)
    assert main(command) == 1
    captured = capsys.readouterr()
    assert cause in captured.err and not captured.out


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_keeps_the_pooling_the_prompts_and_the_longest_text(lora_rank, tmp_path):
    source = save_embedding_model(tmp_path / "model", mode="cls", default_prompt_name="query")
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    words = ["card", "money", "bank", "late", "lost", "where"]
    pairs = [{"anchor": f"my {a} is {b}", "positive": f"the {b} {a}"} for a in words for b in words]
    run = tmp_path / "run"
    ane_train.finetune(source, pairs, out=run, steps=2, lr=0.01, lora_rank=lora_rank, device="emulator")
    vectors = ane_train.embed(run, TEXTS, device="gpu")
    assert np.abs(vectors - ane_train.embed(source, TEXTS, device="gpu")).max() > 0.003
    assert main(["export", str(run), "--to", str(tmp_path / "export")]) == 0
    theirs = SentenceTransformer(str(tmp_path / "export"), device="cpu")
    np.testing.assert_allclose(theirs.encode(TEXTS), vectors, atol=1e-4)
    assert theirs.max_seq_length == 20 and theirs.default_prompt_name == "query"
    kept = formats.export(ane_train.load(run), tmp_path / "gguf", "gguf", device="gpu")
    assert kept.losses["export"] == pytest.approx(kept.losses["run"], abs=0.01) and kept.losses["base"] > 0


@pytest.mark.parametrize(("label", "lora_rank"), [("label", 2), ("score", 0)])
def test_a_rounded_export_of_a_classifier_is_scored_by_its_own_loss(label, lora_rank, tmp_path):
    source, run = save_embedding_model(tmp_path / "model"), tmp_path / "run"
    records = [
        {"text": f"{a} {b}", label: a if label == "label" else len(a) / 3} for a in WORDS[:3] for b in WORDS
    ]
    ane_train.finetune(source, records, out=run, steps=2, lora_rank=lora_rank, device="emulator")
    kept = formats.export(model := ane_train.load(run), tmp_path / "half", "hf", "fp16", device="gpu")
    scores = ane_train.evaluate(run, device="gpu")
    assert kept.losses["export"] == pytest.approx(kept.losses["run"], rel=0.01)
    if label == "label":
        assert kept.losses["run"] == pytest.approx(scores["loss"], rel=1e-4)
    else:  # The mean of the squares is at least the square of the mean.
        assert kept.losses["run"] >= scores["mean_error"] ** 2 > 0
    with pytest.raises(ane_train.Error, match="--dtype fp16"):
        formats.export(model, tmp_path / "codes", quantize="int8")


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("lines.txt", "late\r\n\r\nmoney\r\n", 2),
        ("one.csv", "text\nlate\n\nmoney\n", 3),
        ("two.csv", "id,text\n1,late\n,\n2,money\n", 3),
        ("end.txt", "late\nmoney\n\n", None),
    ],
)
def test_an_arrays_rows_are_never_shifted_by_a_blank_line(name, content, line, command, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    status = main([*command[:-1], str(tmp_path / name), "--to", str(array := tmp_path / "vectors.npy")])
    if line:
        assert status == 1 and f"line {line} is blank" in capsys.readouterr().err and not array.exists()
    else:
        assert len(np.load(array)) == 2
