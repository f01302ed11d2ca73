"""Generation with a cache that attention reads in blocks."""

import pytest
from support.generation import assert_greedy, model_pair, random_ids
from support.models import KINDS

from ane_train import Generator

PROMPT = random_ids(270)


@pytest.mark.parametrize(("kind", "prefill"), [("llama", "device"), *((kind, "gpu") for kind in KINDS)])
def test_greedy_text_is_that_of_transformers(kind, prefill, small_blocks):
    reference, model = model_pair(kind)
    with Generator(model, device="emulator", prefill=prefill) as generator:
        assert_greedy(reference, PROMPT, list(generator.tokens(PROMPT, max_tokens=8)))
        assert "decode_attention_block" in generator._decoder.plan.kernels


@pytest.mark.parametrize("options", [{"weights": "packed"}, {"weights": "baked", "plan": "classic"}], ids=str)
def test_every_form_of_weights_on_m1(options, small_blocks, exact_arithmetic):
    reference, model = model_pair("qwen2", head_dim=12)
    with Generator(model, device="emulator", chip="m1", **options) as generator:
        assert_greedy(reference, PROMPT, list(generator.tokens(PROMPT, max_tokens=8)))


def test_prompts_side_by_side_in_a_cache_that_grows_into_blocks(small_blocks):
    reference, model = model_pair("gemma3_text")
    prompts = [random_ids(20 + seed, seed) for seed in range(6)]
    with Generator(model, device="emulator") as generator:
        for prompt, tokens in zip(prompts, generator.tokens_many(prompts, max_tokens=24), strict=True):
            assert_greedy(reference, prompt, tokens)
        assert generator._decoder.plan.spec.attends_in_blocks


def test_an_empty_part_of_the_cache_costs_no_dispatch(small_blocks):
    _, model = model_pair()
    dispatches = []
    for context in (256, 2048):
        with Generator(model, device="emulator", context=context) as generator:
            list(generator.tokens(PROMPT[:140], max_tokens=4))
            dispatches.append(generator.counters.dispatches)
    assert dispatches[0] == dispatches[1]


@pytest.mark.slow
@pytest.mark.parametrize(("prefill", "chip"), [("device", "m1"), ("device", "m4"), ("gpu", "m4")])
def test_a_sequence_of_8192_tokens(prefill, chip, exact_arithmetic):
    reference, model = model_pair("llama3", max_position_embeddings=8192)
    reference.set_attn_implementation("sdpa")
    prompt = random_ids(8192 - 16)
    with Generator(model, device="emulator", prefill=prefill, chip=chip) as generator:
        assert_greedy(reference, prompt, list(generator.tokens(prompt, max_tokens=16)))
