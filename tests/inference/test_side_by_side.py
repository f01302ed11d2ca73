"""Several sequences in one KV cache: many prompts at once, and the turns of a conversation."""

import json

import numpy as np
import pytest
from support.generation import assert_greedy, model_pair, random_ids, tokenizer_files
from support.models import KINDS

from ane_train import Error, Generator
from ane_train.inference import generator as generator_module
from ane_train.inference.decoder import Decoder


@pytest.fixture
def passes(monkeypatch):
    """For each pass, how many columns each of its sequences has."""
    seen, run = [], Decoder.run

    def counting(decoder, parts):
        seen.append([count for _, count in parts])
        run(decoder, parts)

    monkeypatch.setattr(Decoder, "run", counting)
    return seen


def chat_model(**config):
    _, model = model_pair(**config)
    model.tokenizer_files = dict(tokenizer_files(chat=True))
    return model


def varied_prompts(count):
    """Of many lengths. Some begin alike, one is the beginning of another, and two are equal."""
    opening = random_ids(21, seed=99)
    prompts = [opening[: i % 3 * 10] + random_ids(1 + 7 * i % 40, seed=i) for i in range(count - 3)]
    return [*prompts, prompts[-1], prompts[-1][:5], [9]]


def assert_all_greedy(reference, prompts, counts, **options):
    reference, model = reference
    with Generator(model, device="emulator", **options) as generator:
        replies = list(generator.tokens_many(prompts, max_tokens=counts))
    assert list(map(len, replies)) == counts
    for prompt, reply in zip(prompts, replies, strict=True):
        assert_greedy(reference, prompt, reply)


@pytest.mark.parametrize("kind", KINDS)
def test_each_prompt_gets_the_greedy_tokens_of_transformers(kind):
    count = 36 if kind == "llama" else 6
    assert_all_greedy(model_pair(kind), varied_prompts(count), [2 + i % 9 for i in range(count)])


@pytest.mark.parametrize("options", [{"weights": "packed"}, {"weights": "baked"}, {"prefill": "gpu"}])
def test_with_other_programs(options):
    assert_all_greedy(model_pair("qwen3"), varied_prompts(9), [3, 9, 1] * 3, **options)


def test_the_cache_grows_into_one_that_is_read_in_blocks():
    reference, model = model_pair(num_hidden_layers=1)
    prompts = [random_ids(70, seed) for seed in range(32)]
    with Generator(model, device="emulator") as generator:
        for prompt, reply in zip(prompts, generator.tokens_many(prompts, max_tokens=4), strict=True):
            assert_greedy(reference, prompt, reply)
        assert generator._decoder.plan.spec.attends_in_blocks


def test_the_cache_is_shared_and_grows_on_the_framework_double(ane_double):
    reference, model = model_pair(num_hidden_layers=1)
    prompts = varied_prompts(9)
    with Generator(model, device="ane") as generator:
        for prompt, reply in zip(prompts, generator.tokens_many(prompts, max_tokens=6), strict=True):
            assert_greedy(reference, prompt, reply)
        assert generator._decoder.capacity > 128
    assert not ane_double.loaded


def test_32_prompts_share_their_passes_and_their_common_beginning(passes):
    prompts = [[*random_ids(32), index + 1, *random_ids(3, index)] for index in range(32)]
    assert_all_greedy(model_pair(), prompts, [10] * 32)
    assert sum(map(sum, passes)) == 32 + 32 * (4 + 9)
    assert len(passes) == 1 + 4 + 9


def test_in_a_full_cache_the_newest_sequence_gives_way_and_goes_on_later(passes, monkeypatch):
    monkeypatch.setattr(generator_module, "SHARED_CACHE", 128)
    prompts = [random_ids(5, seed) for seed in range(6)]
    assert_all_greedy(model_pair(), prompts, [50] * 6)
    assert sum(map(sum, passes)) > 6 * 54 and len(passes) < 3 * 54


def test_a_recurrent_model_runs_one_sequence_at_a_time_and_shares_nothing(passes):
    prompts = varied_prompts(6)
    assert_all_greedy(model_pair("qwen3_5_text"), prompts, [3] * 6)
    assert max(map(len, passes)) == 1
    assert sum(map(sum, passes)) == sum(len(prompt) + 2 for prompt in prompts)


@pytest.mark.parametrize("request_", [{}, {"temperature": 0.8, "seed": 4, "top_k": 9}, {"stop": ["e", "an"]}])
def test_texts_are_those_that_each_prompt_gives_alone(request_):
    prompts = ["The miller", "A heron lost", [{"role": "user", "content": "Who?"}], ""]
    with Generator(chat_model(), device="emulator") as generator:
        alone = [generator.generate(prompt, max_tokens=8, **request_) for prompt in prompts]
        assert generator.generate_many(iter(prompts), max_tokens=8, **request_) == alone
        assert generator.generate_many([]) == []
    assert len(set(alone)) > 1


def test_a_stop_token_or_text_frees_the_column(passes):
    model, prompt = chat_model(), random_ids(9)
    generator = Generator(model, device="emulator")
    tokens = list(generator.tokens(prompt, max_tokens=12))
    stop = generator.tokenizer.decode(tokens[:4]).replace("\ufffd", " ").split()[0]
    (cut,) = generator.tokens_many([prompt], max_tokens=12, stop=stop)
    assert cut == tokens[: len(cut)] and len(cut) <= 4
    model.tokenizer_files["generation_config.json"] = json.dumps({"eos_token_id": tokens[0]}).encode()
    passes.clear()
    assert list(Generator(model, device="emulator").tokens_many([prompt], max_tokens=12)) == [[]]
    assert passes == [[9]]


@pytest.mark.parametrize(
    ("prompts", "keywords", "message"),
    [
        ("Who?", {}, "the prompts must be a list"),
        (["a", 3], {}, "prompt 2: the prompt must be text"),
        (["a", "\0" * 70_000], {}, "prompt 2: a sequence holds up to"),
        (["a"], {"max_tokens": [1, 2]}, "2 numbers, for 1 prompts"),
        (["a"], {"top_q": 1}, "no option top_q; did you mean"),
        ([[]], {}, "list of messages is empty"),
        ([[{"role": "boss", "content": "a"}]], {}, "message 1: the role 'boss'"),
        ([[{"role": "user"}]], {}, 'message 1: "content" is missing'),
        ([[{"role": "assistant", "content": "a"}]], {}, "nothing to answer"),
        ([[{"role": "user", "content": "a"}]], {"chat": False}, "chat=False"),
        ([[{"role": "system", "content": "a"}]], {"system": "b"}, "system turn already"),
    ],
)
def test_bad_prompts_are_refused_before_anything_compiles(prompts, keywords, message):
    generator = Generator(chat_model(), device="emulator")
    with pytest.raises(Error, match=message):
        generator.generate_many(prompts, **keywords)
    assert generator.device.compiles == 0


def conversation(turns):
    texts = ["The miller carried seven pears at dawn.", "A heron lost a wet rope before the rain."]
    return [{"role": ("user", "assistant")[i % 2], "content": texts[i % 2]} for i in range(2 * turns - 1)]


def tokens_run(generator, passes, messages):
    """How many of the prompt's tokens were run, and how many it has. The reply must be a new generator's."""
    expected = Generator(generator.model, device="emulator").generate(messages, max_tokens=4)
    passes.clear()
    assert generator.generate(messages, max_tokens=4) == expected
    text = generator.tokenizer.chat_template.render(messages, open_reply=True)
    return np.array([sum(map(sum, passes)) - 3, len(generator.tokenizer.encode(text, start=False))])


def test_a_turn_runs_only_its_new_tokens_even_when_the_cache_grows(passes):
    with Generator(chat_model(), device="emulator") as generator:
        known = 0
        for turns in (1, 2, 4):
            run, length = tokens_run(generator, passes, conversation(turns))
            assert run == length - known
            known = length
        assert generator._decoder.capacity > 128
        assert tokens_run(generator, passes, conversation(2))[0] == 1


def test_the_cache_is_not_reused_after_a_change_of_weights_or_an_interruption(passes, monkeypatch):
    with Generator(chat_model(), device="emulator", context=256) as generator:
        tokens_run(generator, passes, conversation(1))
        generator.model.parameters.update(chat_model(seed=1).parameters)
        generator.model.revision += 1
        assert np.ptp(tokens_run(generator, passes, conversation(2))) == 0
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Decoder, "run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
            generator.generate(conversation(3), max_tokens=4)
        assert np.ptp(tokens_run(generator, passes, conversation(3))) == 0


@pytest.mark.parametrize("kind", ["qwen3_5_text", "lfm2"])
def test_a_recurrent_state_goes_on_but_is_never_rewound(kind, passes):
    with Generator(chat_model(kind=kind, tie_word_embeddings=False), device="emulator") as generator:
        generator.generate(conversation(1), max_tokens=1)
        run, length = tokens_run(generator, passes, conversation(2))
        assert run < length
        assert np.ptp(tokens_run(generator, passes, conversation(2))) == 0
