import json

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ane_train import Error
from ane_train.inference.request import Request
from ane_train.inference.sampling import Sampler, warn_of_idle_filters, with_model_sampling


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
    warn_of_idle_filters(Request(top_p=0.9))
    assert "top_p has no effect" in caplog.text


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 1.0, 0), (20, 0.8, 0), (900, 0.99, 0.05), (1, 1.0, 1.0)]
)
def test_all_settings_together_are_those_of_transformers(top_k, top_p, min_p):
    logits = np.random.default_rng(1).normal(-5, 2, 500).astype(np.float32)
    earlier = [*np.argsort(-logits)[:12:2].tolist(), int(logits.argmax())]
    assert logits[earlier].min() < 0 < logits[earlier].max()
    scores = torch.from_numpy(logits).double()[None]
    for step in (
        RepetitionPenaltyLogitsProcessor(1.3),
        TemperatureLogitsWarper(0.7),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        scores = step(torch.tensor([earlier]), scores)
    request = Request(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=1.3)
    np.testing.assert_allclose(
        Sampler(request).probabilities(logits, earlier), scores.softmax(-1)[0], rtol=1e-9
    )


def test_the_penalty_applies_to_greedy_choices_too():
    assert Sampler(Request(repetition_penalty=1.2)).choose(np.array([3.0, 2.6, 0]), [0, 7]) == 1


QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        ({}, {}, {"temperature": 0}),
        ({"do_sample": True}, {}, {"temperature": 1}),
        ({"do_sample": True, "top_k": -1}, {}, {"temperature": 1}),
        ({"do_sample": True, **QWEN}, {"top_k": 5}, QWEN | {"top_k": 5}),
        ({"do_sample": True, **QWEN}, {"temperature": 0}, {"temperature": 0, "repetition_penalty": 1.1}),
        (QWEN, {}, {"temperature": 0, "repetition_penalty": 1.1}),
        (QWEN, {"temperature": 2}, QWEN | {"temperature": 2}),
        ({"do_sample": True, "top_p": 7}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0.5}),
    ],
)
def test_the_models_own_settings_fill_in_what_is_not_given(stored, given, expected):
    assert with_model_sampling(given, {"generation_config.json": json.dumps(stored).encode()}) == expected


def test_a_bad_setting_of_the_model_names_its_file():
    with pytest.raises(Error, match=r"generation_config\.json: top_p must be"):
        with_model_sampling({}, {"generation_config.json": b'{"do_sample": true, "top_p": 7}'})
