import json

import numpy as np
import pytest
import torch
from support.generation import assert_greedy, model_pair, random_ids, tokenizer_files

import ane_train
from ane_train import Error, Generator
from ane_train.data import Tokenizer

PROMPT = "The miller carried"


@pytest.fixture
def model():
    _, model = model_pair()
    model.tokenizer_files = dict(tokenizer_files())
    return model


def test_greedy_tokens_are_those_of_transformers():
    reference, model = model_pair()
    prompt = random_ids(41)
    with Generator(model, device="emulator") as generator:
        tokens = list(generator.tokens(prompt, max_tokens=32))
    assert len(tokens) == 32
    if not assert_greedy(reference, prompt, tokens):
        theirs = reference.generate(torch.tensor([prompt]), max_new_tokens=32, eos_token_id=None)
        assert tokens == theirs[0, 41:].tolist()


@pytest.mark.parametrize("weights", ["separate", "packed", "baked"])
def test_nothing_compiles_or_is_staged_again_for_a_token_or_a_prompt(weights):
    with Generator(model_pair()[1], device="emulator", weights=weights) as generator:
        device, counters = generator.device, generator.counters
        tokens = generator.tokens(random_ids(3), max_tokens=70)
        next(tokens)
        first = (device.compiles, device.live_surfaces, counters.weight_bytes)
        assert len(list(tokens)) == 69
        assert len(list(generator.tokens(random_ids(90), max_tokens=5))) == 5
        assert (device.compiles, device.live_surfaces, counters.weight_bytes) == first
    assert device.loaded_programs == 0


def test_a_prompt_goes_through_in_chunks_and_tokens_come_one_by_one():
    with Generator(model_pair()[1], device="emulator") as generator:
        tokens = generator.tokens(random_ids(96), max_tokens=9)
        next(tokens)
        for_prompt = generator.counters.dispatches
        next(tokens)
        assert generator.counters.dispatches - for_prompt == 2 * 3
        assert for_prompt == (3 + 1) * 2 * 3  # The first chunk runs twice, to find the scales.


def test_the_cache_grows_unless_context_has_made_room():
    reference, model = model_pair("qwen2")
    for context, recompiles in ((1, True), (256, False)):
        with Generator(model, device="emulator", context=context) as generator:
            list(generator.tokens([1], max_tokens=1))
            compiles, prompt = generator.device.compiles, random_ids(150)
            assert_greedy(reference, prompt, list(generator.tokens(prompt, max_tokens=4)))
            assert (generator.device.compiles > compiles) == recompiles
            assert generator.device.loaded_programs == 3


@pytest.mark.parametrize("options", [{"weights": "separate"}, {"weights": "baked"}, {"prefill": "gpu"}])
def test_changed_weights_reach_the_next_prompt(options):
    (_, model), (reference, other) = model_pair(seed=0), model_pair(seed=1)
    prompt = random_ids(20)
    with Generator(model, device="emulator", **options) as generator:
        list(generator.tokens(prompt, max_tokens=2))
        model.parameters.update(other.parameters)
        model.revision += 1
        assert_greedy(reference, prompt, list(generator.tokens(prompt, max_tokens=8)))


def test_a_seed_repeats_its_text(model):
    with Generator(model, device="emulator") as generator:
        texts = [
            generator.generate(PROMPT, max_tokens=12, temperature=1.0, top_p=0.95, seed=seed)
            for seed in (1, 2, 1)
        ]
    assert texts[0] == texts[2] != texts[1]
    keywords = {"max_tokens": 12, "temperature": 1.0, "top_p": 0.95, "seed": 1}
    assert ane_train.generate(model, PROMPT, device="emulator", **keywords) == texts[0]


def test_a_stop_token_ends_the_text_and_is_no_part_of_it(model):
    prompt = random_ids(9)
    tokens = list(Generator(model, device="emulator").tokens(prompt, max_tokens=12))
    last = next(token for index, token in enumerate(tokens) if index > 2 and token not in tokens[:index])
    model.tokenizer_files["generation_config.json"] = json.dumps({"eos_token_id": [last]}).encode()
    stopped = list(Generator(model, device="emulator").tokens(prompt, max_tokens=12))
    assert stopped == tokens[: tokens.index(last)]


def test_ids_that_the_tokenizer_lacks_are_never_chosen():
    _, model = model_pair(vocab_size=4000)
    model.tokenizer_files = dict(tokenizer_files())
    tokens = list(Generator(model, device="emulator").tokens([5], max_tokens=20, temperature=1.0, seed=0))
    assert len(tokens) > 5 and max(tokens) < Tokenizer(model.tokenizer_files).vocab_size


def test_the_default_length_stops_where_the_model_does():
    _, model = model_pair(max_position_embeddings=40)
    assert len(list(Generator(model, device="emulator").tokens(random_ids(35)))) == 5


def test_going_past_the_positions_of_the_model_gives_a_notice(caplog):
    _, model = model_pair(max_position_embeddings=40)
    assert len(list(Generator(model, device="emulator").tokens(random_ids(35), max_tokens=8))) == 8
    assert "40 positions" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ([1] * 65536, {}, "up to 65,536 tokens, and the prompt has 65,536; shorten"),
        ([1] * 65488, {"max_tokens": 49}, "max_tokens can be at most 48, not 49"),
        ([], {}, "prompt is empty"),
        ([1, 320], {}, "token 320 at position 1 .* vocabulary of 320"),
        ([-1], {}, "token -1 at position 0"),
        (np.ones((1, 3), int), {}, "flat list of token ids"),
        ("text", {}, "flat list of token ids"),
        ([1], {"max_tokens": 0}, "max_tokens must be a whole number"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"temperature": float("nan")}, "temperature must be"),
        ([1], {"top_p": 0}, "top_p must be"),
        ([1], {"seed": -1}, "seed must be"),
    ],
)
def test_a_bad_request_is_refused_before_anything_compiles(prompt, keywords, message):
    generator = Generator(model_pair()[1], device="emulator")
    with pytest.raises(Error, match=message):
        generator.tokens(prompt, **keywords)
    assert generator.device.compiles == 0


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temprature": 1}, "no option temprature; did you mean temperature"),
        ({"lr": 1}, "no option lr"),
        ({"prefill": "cpu"}, "prefill must be one of device, gpu"),
        ({"context": 65537}, "context must be a whole number from 1 to 65,536"),
        ({"quantize": "int8", "weights": "packed"}, 'excludes weights="packed"'),
        ({"chat": True}, "no chat template"),
        ({"system": "Be brief."}, "no chat template"),
        ({"stop": [""]}, "stop must be text"),
    ],
)
def test_bad_options_are_refused(model, keywords, message):
    with pytest.raises(Error, match=message):
        ane_train.generate(model, PROMPT, device="emulator", **keywords)


def test_a_stream_ends_when_its_generator_moves_on(model):
    with Generator(model, device="emulator") as generator:
        first = generator.tokens([1, 2], max_tokens=5)
        next(first)
        second = generator.tokens([3], max_tokens=5)
        with pytest.raises(Error, match="given another prompt"):
            next(first)
    with pytest.raises(Error, match="closed"):
        next(second)


def test_an_adapter_that_comes_later_is_not_ignored(model):
    generator = Generator(model, device="emulator")
    model.add_adapter(2)
    with pytest.raises(Error, match="adapter was added or merged"):
        generator.generate(PROMPT)
