"""Embedding models in llama.cpp, against sentence-transformers."""

import json

import numpy as np
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from support.encoders import random_encoder, save_embedding_model, save_tokenizer
from support.gguf_programs import llama_ids, llama_vectors
from support.models import load_reference

import ane_train
from ane_train import formats

TEXTS = ["my card is lost", "Where is the money", "the bank was late " * 7 + "cards"]
REAL_TEXTS = [
    "Why was I charged €3.50 at the Café Müller?",
    "unaffordable  fees,   again!",
    "我的卡丢了 привет",
]


def assert_same_vectors(source, folder, texts, tolerance):
    expected = SentenceTransformer(str(source), device="cpu").encode(texts, normalize_embeddings=True)
    assert np.linalg.norm(llama_vectors(folder, texts) - expected, axis=1).max() < tolerance


@pytest.mark.parametrize(
    ("kind", "mode", "settings"),
    [
        ("bert", "mean", {}),
        ("roberta", "cls", {"type_vocab_size": 1}),
        ("modernbert", "mean", {"num_hidden_layers": 4}),
        ("qwen3", "lasttoken", {}),
    ],
)
def test_llama_cpp_gives_the_same_vectors(kind, mode, settings, tmp_path):
    source = save_embedding_model(tmp_path / "source", kind, mode, **settings)
    formats.export(
        ane_train.load(source), tmp_path / "gguf", "gguf", "fp32", allow=["other-tokens"] * (kind == "qwen3")
    )
    assert_same_vectors(source, tmp_path / "gguf", TEXTS, 0.003)


def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path):
    save_tokenizer(tmp_path)
    with pytest.raises(ane_train.Error, match="gives a text a class"):
        formats.export(load_reference(random_encoder(), tmp_path), tmp_path / "gguf", "gguf")
    source = save_embedding_model(tmp_path / "cased")
    description = json.loads((source / "tokenizer.json").read_text())
    description["normalizer"]["lowercase"] = False
    (source / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(ane_train.Error, match="keeps capitals"):
        formats.export(ane_train.load(source), tmp_path / "gguf", "gguf")
    with pytest.raises(ane_train.Error, match="has no mlp_bias"):
        formats.export(
            ane_train.load(save_embedding_model(tmp_path / "b", "modernbert", mlp_bias=True)),
            tmp_path / "gguf",
            "gguf",
        )


@pytest.mark.slow
@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.01), ("int8", 0.05)])
def test_a_published_model_gives_the_same_vectors(quantize, tolerance, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    formats.export(ane_train.load(name), tmp_path, "gguf", quantize=quantize)
    assert_same_vectors(name, tmp_path, REAL_TEXTS, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta"])
def test_published_tokenizers_give_the_same_ids(kind, tmp_path):
    name = f"FacebookAI/{kind}-base"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = random_encoder(kind, transformers.AutoModel, vocab_size=len(tokenizer), pad_token_id=1)
    model = load_reference(reference, tmp_path / "source")
    model.tokenizer_files = formats.peek_tokenizer(name)
    formats.export(model, tmp_path / "gguf", "gguf")
    assert [llama_ids(tmp_path / "gguf", text) for text in REAL_TEXTS] == tokenizer(REAL_TEXTS).input_ids
