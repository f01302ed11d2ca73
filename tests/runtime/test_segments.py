"""Examples that share a row, against transformers on the same examples one by one."""

import numpy as np
import pytest
import torch
from support.gradients import gradients_of, random_tokens, relative_errors, usual_tolerance
from support.models import KINDS, load_reference, random_reference

import ane_train

LENGTHS = [(23, 1, 30, 7), (2, 58, 1), (61,), (12, 49)]
SEGMENTS = np.array([np.repeat(np.arange(len(row)) % 2 + 5, row) for row in LENGTHS])
"""Numbers recur in a row: only neighbours make an example."""
TOKENS = random_tokens(320, 4, 60)
MASK = np.random.default_rng(1).random((4, 60)) < 0.7
WITHIN = SEGMENTS[:, 1:] == SEGMENTS[:, :-1]

PLANS = [
    {"plan": plan, "weights": weights, "lanes": lanes}
    for plan in ("classic", "fused")
    for weights, lanes in (("packed", 1), ("separate", 1), ("separate", 2), ("baked", 2))
]


def one_by_one(reference):
    logprobs = torch.zeros(MASK.shape)
    for row, lengths in enumerate(LENGTHS):
        for stop, length in zip(np.cumsum(lengths), lengths, strict=True):
            ids = torch.as_tensor(TOKENS[row, stop - length : stop])
            scores = reference(ids[None]).logits[0, :-1].log_softmax(-1)
            logprobs[row, stop - length : stop - 1] = scores.gather(1, ids[1:, None])[:, 0]
    return logprobs


def emulated(model, batch_size=4, **options):
    return ane_train.Trainer(model, device="emulator", batch_size=batch_size, seq_len=60, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_loss_and_gradients_are_those_of_the_examples_alone(kind, tmp_path):
    reference = random_reference(kind)
    expected_loss = -one_by_one(reference)[torch.as_tensor(MASK & WITHIN)].mean()
    expected_loss.backward()
    model = load_reference(reference, tmp_path)
    for options in PLANS if kind == "qwen3" else PLANS[KINDS.index(kind) % 4 :: 5]:
        with emulated(model, **options) as trainer:
            loss, grads = trainer.loss_and_grads(TOKENS, MASK, SEGMENTS)
        assert loss == pytest.approx(expected_loss.item(), abs=2e-3), options
        assert max(relative_errors(grads, gradients_of(reference)).values()) < usual_tolerance(reference), (
            options
        )


@pytest.mark.parametrize("rows", [1, 4])
def test_logprobs_and_evaluate_take_segments(rows, tmp_path):
    reference = random_reference()
    expected = one_by_one(reference).detach().numpy()[:1]
    with emulated(load_reference(reference, tmp_path), rows, lora_rank=4) as trainer:
        trainer.step(TOKENS[:rows])
        np.testing.assert_allclose(trainer.logprobs(TOKENS[:1], SEGMENTS[:1], False), expected, atol=0.01)
        total, count = trainer.evaluate(TOKENS[:1, :40], segments=SEGMENTS[:1, :40])
    assert count == 39 - 2
    assert total / count == pytest.approx(-expected[:, :39].sum() / count, abs=2e-3)


def test_weights_do_not_count_a_target_that_starts_an_example(tmp_path):
    reference, weights = random_reference(), np.random.default_rng(2).normal(size=MASK.shape) / 100
    expected_loss = -(one_by_one(reference) * torch.as_tensor(weights)).sum()
    expected_loss.backward()
    with emulated(load_reference(reference, tmp_path)) as trainer:
        loss, grads = trainer.loss_and_grads(TOKENS, segments=SEGMENTS, weights=weights)
    assert loss == pytest.approx(expected_loss.item(), abs=2e-3)
    assert max(relative_errors(grads, gradients_of(reference)).values()) < 0.01


def test_segments_in_the_middle_of_an_update_change_nothing_else(tmp_path):
    losses = []
    for peeks in (False, True):
        with emulated(load_reference(random_reference(), tmp_path), accum=2, warmup=0) as trainer:
            trainer.step(TOKENS)
            if peeks:
                trainer.evaluate(TOKENS, segments=SEGMENTS)
            losses.append([trainer.step(TOKENS) for _ in range(3)])
    assert losses[0] == losses[1]
    assert losses[0][-1] < losses[0][0]


@pytest.mark.parametrize("segments", [SEGMENTS[:, 1:], SEGMENTS / 2, [[1], [1, 2]]])
def test_bad_segments_are_refused(segments):
    with emulated(ane_train.load("tiny")) as trainer, pytest.raises(ane_train.Error, match="segments"):
        trainer.step(TOKENS % 200, segments=segments)
