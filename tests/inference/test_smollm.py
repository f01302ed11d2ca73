"""A real model, fetched from the Hugging Face hub."""

from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from support.generation import assert_greedy
from support.real_data import real_file

import ane_train
from ane_train.data import Tokenizer
from ane_train.training import Evaluator

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain why the sky is blue."


@pytest.fixture(scope="module")
def model():
    return ane_train.load(NAME)


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def expected(reference):
    """The prompt's ids, and the 32 greedy tokens of transformers with their text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)[0, len(prompt) :]
    return prompt, tokens.tolist(), tokenizer.decode(tokens)


@pytest.mark.parametrize(
    "options",
    [{}, {"prefill": "gpu"}, {"chip": "m1", "weights": "packed"}, {"chip": "m3", "weights": "baked"}],
    ids=str,
)
def test_32_greedy_tokens_are_those_of_transformers(model, reference, expected, options):
    prompt, their_tokens, their_text = expected
    with ane_train.Generator(model, device="emulator", **options) as generator:
        tokens = list(generator.tokens(prompt, max_tokens=32))
        near_ties = assert_greedy(reference, prompt, tokens, near_tie=0.1)
        print(f"{options}: {near_ties} near ties, {generator.counters.dispatches} dispatches")
        assert len(tokens) == 32 and (tokens == their_tokens or near_ties)
        if not options and not near_ties:
            assert generator.generate(QUESTION, max_tokens=32) == their_text


def test_a_reply_ends_at_the_end_of_its_turn(model):
    reply = ane_train.generate(model, "What is the capital of France?", max_tokens=40, device="emulator")
    assert reply == "The capital of France is Paris."


def test_int8_weights_raise_the_loss_on_shakespeare_by_less_than_0_05(model):
    path = real_file("tinyshakespeare.txt")
    ids = np.array(Tokenizer(model.tokenizer_files).encode(path.read_text()))
    rows = [ids[None, start : start + 257] for start in np.linspace(0, len(ids) - 257, 8, dtype=int)]
    losses = {}
    for quantize in ("none", "int8"):
        with closing(Evaluator(model, device="emulator", quantize=quantize)) as evaluator:
            total, count = np.sum([evaluator.evaluate(row) for row in rows], axis=0)
        losses[quantize] = total / count
    print(losses)
    assert losses["int8"] != losses["none"] and losses["int8"] < losses["none"] + 0.05
