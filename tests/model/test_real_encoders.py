"""Published encoders, with their real weights, against transformers and sentence-transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from support.encoders import batch_of, errors_against
from support.pooled import LABELS

import ane_train
from ane_train.model.heads import set_head
from ane_train.model.pooling import Pooling
from ane_train.runtime.pooling import example_places
from ane_train.training import Evaluator

pytestmark = pytest.mark.slow

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "google-bert/bert-base-uncased",
    "FacebookAI/roberta-base",
    "answerdotai/ModernBERT-base",
)
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ARITHMETICS = {
    "fast": {"device": "emulator"},
    "exact": {"device": "emulator", "chip": "m4", "arithmetic": "exact"},
}
TEXTS = [
    "My new card still hasn't arrived. How long does delivery take?",
    "Why was I charged €3.50 at the café?",
    "Refund",
    "I sent money to my sister on Monday, and she says that her account shows nothing yet.",
    "The cash machine kept my card!",
]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("name", MODELS)
def test_embeddings_match_sentence_transformers_packed_or_alone(name, arithmetic):
    model, expected = ane_train.load(name), SentenceTransformer(name, device="cpu").encode(TEXTS)
    packed = ane_train.embed(model, TEXTS, **ARITHMETICS[arithmetic])
    np.testing.assert_allclose(np.linalg.norm(packed, axis=1), np.linalg.norm(expected, axis=1), rtol=0.005)
    distance = np.linalg.norm(unit(packed) - unit(expected), axis=1).max()
    alone = np.concatenate([ane_train.embed(model, [text], **ARITHMETICS[arithmetic]) for text in TEXTS[1:3]])
    apart = np.linalg.norm(unit(alone) - unit(packed[1:3]), axis=1).max()
    print(f"{name}, {arithmetic}: {distance:.4f} from the reference, {apart:.4f} from one by one")
    assert distance < 0.01 and apart < 0.005


@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_transformers(name, arithmetic):
    model = ane_train.load(name)
    set_head(model, Pooling(model.config.architecture.classifier_token(model.config.own), "class", LABELS))
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(LABELS))
    for each in model.config.network.head_parameters():
        if ".pooler." not in each:
            reference.get_parameter(each).data = torch.tensor(model.parameters[each])
    batch = batch_of(model, [TEXTS[:3], [tuple(TEXTS[3:])]], seq_len=64)
    _, errors = errors_against(reference.eval(), model, batch, **ARITHMETICS[arithmetic])
    median, worst = np.median(list(errors.values())), max(errors, key=errors.get)
    print(f"{name}, {arithmetic}: median {median:.2%}, worst {errors[worst]:.2%} in {worst}")
    assert median < 0.01 and errors[worst] < 0.08


def test_a_reranker_ranks_as_in_sentence_transformers_and_so_does_its_export(tmp_path):
    pairs = [(query, text) for query in ("when will my card come", "missing transfer") for text in TEXTS]
    expected, model = CrossEncoder(RERANKER, device="cpu").predict(pairs), ane_train.load(RERANKER)
    batch = batch_of(model, [pairs[:5], pairs[5:]], seq_len=128)
    with Evaluator(model, batch_size=2, seq_len=128, device="emulator") as evaluator:
        scores = evaluator.logprobs(batch)[example_places(batch)][:, 0]
    print(f"scores are up to {np.abs(scores - expected).max():.4f} apart")
    np.testing.assert_allclose(scores, expected, atol=0.02)
    np.testing.assert_array_equal(scores.reshape(2, -1).argsort(), expected.reshape(2, -1).argsort())
    model.save(tmp_path)
    np.testing.assert_allclose(CrossEncoder(str(tmp_path), device="cpu").predict(pairs), expected, atol=1e-4)
