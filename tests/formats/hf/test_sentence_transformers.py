"""Embedding models and classifiers, read from and written for sentence-transformers and transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.encoders import batch_of, random_encoder, save_embedding_model, save_tokenizer
from support.models import load_reference
from support.pooled import random_classifier

import ane_train
from ane_train import formats
from ane_train.model.heads import set_head
from ane_train.model.pooling import Pooling
from ane_train.runtime.pooling import example_places
from ane_train.training import Evaluator

TEXTS = ["my card is lost", "Where is the money", "late", "the bank was late " * 8, "late"]
PAIRS = [("where is my card", "the card was lost"), ("late", "the bank"), ("money", "my cards")]


def encoded(folder, texts=TEXTS, **keywords):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, **keywords)


def outputs(model, texts):
    batch = batch_of(model, [texts], seq_len=64)
    with Evaluator(model, batch_size=1, seq_len=64, device="gpu") as evaluator:
        return evaluator.logprobs(batch)[example_places(batch)]


@pytest.mark.parametrize(
    ("kind", "mode", "normalize", "device"),
    [
        ("bert", "mean", True, "emulator"),
        ("xlm-roberta", "cls", False, "gpu"),
        ("modernbert", "mean", False, "gpu"),
        ("qwen3", "lasttoken", True, "emulator"),
    ],
)
def test_vectors_are_the_same_here_there_and_from_an_export(kind, mode, normalize, device, tmp_path):
    source = save_embedding_model(tmp_path / "source", kind, mode, normalize)
    model, expected = ane_train.load(source), encoded(source, prompt_name="query")
    assert (
        formats.peek_config(source) == model.config
        and formats.peek_tokenizer(source) == model.tokenizer_files
    )
    vectors = ane_train.embed(model, TEXTS, prompt="query", device=device)
    assert (np.linalg.norm(vectors - expected, axis=1) < 0.004 * np.linalg.norm(expected, axis=1)).all()
    model.save(tmp_path / "export")
    np.testing.assert_allclose(encoded(tmp_path / "export", prompt_name="query"), expected, atol=1e-5)
    again = ane_train.load(tmp_path / "export")
    assert again.config == model.config
    np.testing.assert_array_equal(ane_train.embed(again, TEXTS, prompt="query", device=device), vectors)


def test_the_default_prompt_and_lower_case_are_followed(tmp_path):
    source = save_embedding_model(tmp_path / "source", "roberta", default_prompt_name="query")
    (source / "sentence_bert_config.json").write_text('{"do_lower_case": true, "max_seq_length": 100}')
    model, expected = ane_train.load(source), encoded(source)
    np.testing.assert_allclose(ane_train.embed(model, TEXTS, device="gpu"), expected, atol=1e-4)
    model.save(tmp_path / "export")
    np.testing.assert_allclose(encoded(tmp_path / "export"), expected, atol=1e-5)


def test_a_long_text_is_cut_only_if_that_is_allowed(tmp_path, caplog):
    source = save_embedding_model(tmp_path)
    (source / "sentence_bert_config.json").write_text('{"max_seq_length": 20}')
    with pytest.raises(
        ane_train.Error, match=r'text 4 has 34 tokens.* the 20 .*up to 130.*allow="truncation"'
    ):
        ane_train.embed(source, TEXTS)
    cut = ane_train.embed(source, TEXTS, allow=["truncation"], device="gpu")
    assert "1 text would lose the end" in caplog.text
    np.testing.assert_allclose(cut, encoded(source), atol=1e-4)
    assert np.abs(ane_train.embed(source, TEXTS, seq_len=34, device="gpu") - cut)[3].max() > 0.01
    with pytest.raises(ane_train.Error, match="longer than the 130 positions"):
        ane_train.embed(source, TEXTS, seq_len=131)


def test_what_cannot_be_embedded_is_named(tmp_path):
    model = ane_train.load(save_embedding_model(tmp_path))
    assert ane_train.embed(model, []).shape == (0, 48)
    for texts, keywords, cause in [
        ("one text", {}, r"give \[text\]"),
        (["a", None], {}, "text 2 is None"),
        (["\ud800"], {}, "text 1 is not valid Unicode"),
        (["a"], {"prompt": "qery"}, "no prompt named 'qery'.*query"),
        (["a"], {"lr": 1}, "no option lr"),
    ]:
        with pytest.raises(ane_train.Error, match=cause):
            ane_train.embed(model, texts, **keywords)
    with pytest.raises(ane_train.Error, match="writes text"):
        ane_train.embed("tiny", ["a"])
    set_head(model, Pooling("first", "class", ("a", "b")))
    with pytest.raises(ane_train.Error, match="predict"):
        ane_train.embed(model, ["a"])


def modules(*kinds, path=""):
    return [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind in kinds]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", modules("Transformer", "Pooling", "Dense"), "Transformer, Pooling, Dense are not"),
        ("modules.json", modules("Transformer", "Pooling", path="../x"), "not the name of a subfolder"),
        ("modules.json", {}, "must hold a list"),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling by max"),
        (
            "1_Pooling/config.json",
            {"pooling_mode_cls_token": 1, "pooling_mode_mean_tokens": 1},
            "cls and mean",
        ),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt"),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ("config_sentence_transformers.json", {"prompts": ["a"]}, "prompts must"),
        ("config_sentence_transformers.json", {"default_prompt_name": "a"}, "default_prompt_name"),
    ],
)
def test_what_would_give_other_vectors_is_refused(file, content, cause, tmp_path):
    (save_embedding_model(tmp_path) / file).write_text(json.dumps(content))
    with pytest.raises(ane_train.Error, match=f"{file}: .*{cause}"):
        ane_train.embed(tmp_path, ["a"])


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert", "qwen3"])
def test_an_exported_classifier_reads_pairs_as_it_did_here(kind, tmp_path):
    save_tokenizer(tmp_path, kind)
    model = load_reference(random_classifier(kind) if kind == "qwen3" else random_encoder(kind), tmp_path)
    model.save(folder := tmp_path / "export")
    loaded, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(PAIRS, padding=True, return_tensors="pt")
    assert ("token_type_ids" in inputs) == (kind in ("bert", "roberta"))
    with torch.no_grad():
        np.testing.assert_allclose(outputs(model, PAIRS), loaded(**inputs).logits, atol=1e-4)


@pytest.mark.parametrize("answer", ["number", "probability"])
def test_an_exported_reranker_gives_the_same_scores_in_cross_encoder(answer, tmp_path):
    model = ane_train.load(save_embedding_model(tmp_path / "source"))
    model.add_adapter(2)
    set_head(
        model,
        Pooling("first", answer, ("score",), **{"scale": 3.0, "shift": 2.0} if answer == "number" else {}),
    )
    for each in model.adapter.parameters.values():
        each += np.random.default_rng(0).normal(0, 0.1, each.shape)
    scores = outputs(model, PAIRS)[:, 0]
    model.save(tmp_path / "export")
    theirs = CrossEncoder(str(tmp_path / "export"), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(theirs, scores if answer == "number" else 1 / (1 + np.exp(-scores)), atol=1e-4)
    with pytest.raises(ane_train.Error, match="export with the format hf"):
        formats.export(model, tmp_path / "adapter", "peft")
