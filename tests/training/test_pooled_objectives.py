"""The losses of a pooled head against PyTorch's and sentence-transformers', whole and in pieces."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from support.encoders import logits_one_by_one, random_encoder
from support.gradients import gradients_of, relative_errors
from support.models import load_reference
from support.pooled import one_by_one, packed
from support.thread_ranks import two_ranks
from torch.nn import functional

import ane_train
from ane_train.data import Batch
from ane_train.model.pooling import Pooling
from ane_train.training.objectives.contrastive import ContrastiveLoss

BATCH = packed([[9, 3, 20], [5, 17, 4]], seq_len=32)[0]
RANDOM = np.random.default_rng(0)
CLASSES, MARKS, SHARES = RANDOM.integers(0, 3, 6), RANDOM.integers(0, 2, (6, 3)), RANDOM.random(6)


def tensor(values):
    return torch.as_tensor(values, dtype=torch.float32)


def assert_same_gradients(ours, theirs, tolerance):
    """A softmax ignores the keys' bias, and a difference of rewards the last bias."""
    names = [
        name for name, each in theirs.items() if np.abs(each).max() > 1e-6 and not name.endswith("key.bias")
    ]
    errors = relative_errors({name: ours[name] for name in names}, {name: theirs[name] for name in names})
    assert len(errors) > 15 and max(errors.values()) < tolerance


@pytest.mark.parametrize(
    ("loss", "answer", "labels", "expected"),
    [
        ("classify", "class", CLASSES, lambda out: functional.cross_entropy(out, torch.as_tensor(CLASSES))),
        (
            "classify",
            "classes",
            MARKS,
            lambda out: functional.binary_cross_entropy_with_logits(out, tensor(MARKS)),
        ),
        ("regress", "number", 9 * SHARES, lambda out: functional.mse_loss(out[:, 0], tensor(9 * SHARES))),
        (
            "regress",
            "probability",
            SHARES,
            lambda out: functional.binary_cross_entropy_with_logits(out[:, 0], tensor(SHARES)),
        ),
        ("reward", "number", None, lambda out: -functional.logsigmoid(out[::2] - out[1::2]).mean()),
    ],
)
def test_a_loss_and_its_gradients_match_pytorch(loss, answer, labels, expected, tmp_path):
    names = ("a", "b", "c") if loss == "classify" else ("a",)
    reference = random_encoder(id2label=dict(enumerate(names)), num_hidden_layers=1)
    model = load_reference(reference, tmp_path)
    model.config = replace(model.config, pooling=Pooling("first", answer, names))
    (wanted := expected(logits_one_by_one(reference, BATCH))).backward()
    with ane_train.Trainer(model, batch_size=2, seq_len=32, loss=loss, device="gpu") as trainer:
        found, gradients = trainer.loss_and_grads(Batch(BATCH.tokens, None, BATCH.segments, labels=labels))
    assert found == pytest.approx(wanted.item(), rel=1e-4)
    assert_same_gradients(gradients, gradients_of(reference), 2e-3)


def related(rows):
    """Gives a batch with an anchor, its positive and a negative in each row, and their tokens."""
    batch, examples = packed([[4 + row % 5, 9, 12 - row % 3] for row in range(rows)], seq_len=32)
    texts = np.random.default_rng(1).permutation(3 * rows).reshape(rows, 3)
    return Batch(batch.tokens, None, batch.segments, rows, texts=texts), examples


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    reference = random_encoder(auto=transformers.AutoModel, num_hidden_layers=1)
    reference.save_pretrained(folder := tmp_path_factory.mktemp("embedder"))
    return reference, folder


@pytest.mark.parametrize(
    "unit", [{"device": "emulator"}, {"device": "gpu"}, {"device": "emulator", "gpu_share": 0.5}], ids=str
)
def test_a_batch_in_pieces_has_the_gradient_of_the_undivided_loss(embedder, unit):
    (reference, folder), (batch, examples) = embedder, related(9)
    reference.zero_grad()
    vectors = one_by_one(lambda ids: reference(ids).last_hidden_state.mean(1), examples)
    columns = [vectors[each] for each in batch.arrays["texts"].T]
    (wanted := MultipleNegativesRankingLoss(None).compute_loss_from_embeddings(columns, None)).backward()
    expected = {
        f"bert.{n}": each.grad.numpy() for n, each in reference.named_parameters() if each.grad is not None
    }
    options = {
        "loss": "contrastive",
        "batch_size": 9,
        "mini_batch_size": 2,
        "seq_len": 32,
        "lr": 0,
        "clip": 0,
    }
    with ane_train.Trainer(ane_train.load(folder), **options | unit) as trainer:
        found, gradients = trainer.loss_and_grads(batch)
        assert found == pytest.approx(wanted.item(), rel=2e-3) == trainer.score(batch).means["loss"]
        assert_same_gradients(gradients, expected, 0.01)
        for _ in range(2):  # The second has found its scales, and runs its last piece only once.
            trainer.step(batch)
        # With no clipping, AdamW's first moment is a known share of a gradient that never changes.
        moments = trainer._optimizer.state["first_moment"].arrays
        assert_same_gradients({name: each / 0.19 for name, each in moments.items()}, expected, 0.01)


def test_ranks_with_different_numbers_of_pieces_keep_in_step(embedder):
    def train(rows, ranks=None):
        options = {"loss": "contrastive", "mini_batch_size": 2, "seq_len": 32, "lr": 0, "clip": 0}
        with ane_train.Trainer(
            ane_train.load(embedder[1]), ranks=ranks, device="emulator", **options
        ) as trainer:
            for _ in range(2):
                trainer.step(related(rows)[0])
            return trainer._optimizer.state["first_moment"].buffer.copy()

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(train, (2, 5), two_ranks()))
    expected = (2 * train(2) + 5 * train(5)) / 7
    assert np.array_equal(*both) and np.linalg.norm(both[0] - expected) < 0.01 * np.linalg.norm(expected)


def test_equal_texts_and_an_anchors_other_positives_are_no_negatives():
    batch = packed([[2] * 8], seq_len=32)[0]
    vectors = RANDOM.standard_normal((8, 5)) + 3
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    # 1 and 3 are the same text, 4 is the anchor 0 again, and the negative 7 is the text of the anchor 2.
    texts, keys = np.array([[0, 1, -1], [2, 3, 7], [4, 5, 6]]), np.array([0, 1, 2, 1, 0, 5, 6, 2])
    loss = ContrastiveLoss(
        Batch(batch.tokens, batch.segments[:, :-1] != 0, batch.segments, texts=texts, text_keys=keys)
    )
    for found, anchor, candidates in zip(
        loss.losses(vectors), (0, 2, 4), ([1, 6, 7], [3, 5, 6], [5, 6, 7]), strict=True
    ):
        logits = 20 * units[candidates] @ units[anchor]
        assert found == pytest.approx(np.logaddexp.reduce(logits) - logits[0])
