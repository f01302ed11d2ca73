import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from ane_train.inference.sampling import Sampler
from ane_train.options import Request


@pytest.mark.parametrize("top_p", [1e-6, 0.3, 0.9, 0.999, 1.0])
@pytest.mark.parametrize("temperature", [0.2, 1.0, 3.0])
def test_probabilities_are_those_of_transformers(temperature, top_p):
    logits = np.random.default_rng(0).normal(0, 3, 500).astype(np.float32)
    scores = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(logits).double()[None])
    expected = TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    np.testing.assert_allclose(
        Sampler(Request(temperature=temperature, top_p=top_p)).probabilities(logits), expected, rtol=1e-9
    )


def test_draws_follow_the_probabilities():
    sampler, logits = Sampler(Request(temperature=1.0, top_p=0.85, seed=3)), np.log([0.1, 0.5, 0.04, 0.36])
    counts = np.bincount([sampler.choose(logits) for _ in range(2000)], minlength=4)
    assert counts[0] == counts[2] == 0
    assert counts[1] / 2000 == pytest.approx(0.5 / 0.86, abs=0.04)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [0, 1e-320])
def test_the_lowest_temperatures_take_the_likeliest_token(temperature):
    assert Sampler(Request(temperature=temperature)).choose(np.array([1, 30, 29.99, -5], np.float32)) == 1


@pytest.mark.parametrize("size", [3, 7, 49, 1000])
def test_equal_logits_with_a_tiny_top_p_keep_one_token(size):
    assert (
        np.count_nonzero(Sampler(Request(temperature=1.0, top_p=1e-300)).probabilities(np.zeros(size))) == 1
    )


def test_top_p_alone_gives_a_notice(caplog):
    Sampler(Request(top_p=0.9))
    assert "--top-p has no effect" in caplog.text
