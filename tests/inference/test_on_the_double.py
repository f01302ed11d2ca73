import pytest
from support.generation import add_random_adapter, assert_greedy, model_pair, random_ids, tokenizer_files

from ane_train import Generator, Trainer
from ane_train.autotune import autotuner
from ane_train.support.errors import DeviceError

PROMPT = random_ids(35)


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("m1", {"weights": "packed"}),
        ("m3", {"weights": "baked"}),
        ("m4", {"weights": "separate", "prefill": "gpu"}),
        ("m5", {"device": "ane"}),
    ],
)
def test_generation_through_the_framework(ane_double, chip, options):
    ane_double.machine.chip = chip
    reference, model = model_pair("qwen3" if chip in ("m1", "m4") else "qwen2")
    add_random_adapter(model, reference)
    with Generator(model, **options) as generator:
        assert (generator.device.name, generator.device.chip.name) == ("ane", chip)
        stream = generator.tokens(PROMPT, max_tokens=6)
        tokens = [next(stream)]
        compiles, evaluations = ane_double.calls["compile"], ane_double.calls["evaluate"]
        tokens += stream
        assert ane_double.calls["compile"] == compiles
        assert ane_double.calls["evaluate"] >= evaluations + 5 * 6
    assert_greedy(reference, PROMPT, tokens)
    assert not ane_double.loaded


def test_one_fault_is_survived_and_lasting_ones_are_an_error(ane_double):
    with Generator(model_pair()[1], device="ane") as generator:
        expected = list(generator.tokens(PROMPT, max_tokens=4))
        ane_double.fail("evaluate", after=20, times=1)
        assert list(generator.tokens(PROMPT, max_tokens=4)) == expected
        ane_double.fail("evaluate", after=7)
        with pytest.raises(DeviceError):
            list(generator.tokens(PROMPT, max_tokens=4))
        ane_double.faults.clear()
        assert list(generator.tokens(PROMPT, max_tokens=4)) == expected


def test_a_kernel_with_wrong_numbers_is_refused_by_the_self_test(ane_double):
    ane_double.fail("evaluate", "wrong numbers", matching=r"softmax\(")
    with (
        Generator(model_pair()[1], device="ane") as generator,
        pytest.raises(DeviceError, match="self-test failed for kernel decode_attention: wrong numbers"),
    ):
        generator.tokens(PROMPT, max_tokens=2)


def test_auto_turns_to_packed_weights_where_only_one_input_works(ane_double, caplog):
    ane_double.fail("evaluate", "wrong numbers", matching=r"> i01\b")
    reference, model = model_pair()
    with Generator(model, device="ane") as generator:
        assert_greedy(reference, PROMPT, list(generator.tokens(PROMPT, max_tokens=4)))
    assert 'Using weights="packed" instead' in caplog.text


def test_samples_during_training_compile_once(ane_double):
    _, model = model_pair("qwen2")
    model.tokenizer_files = dict(tokenizer_files())
    with Trainer(model, seq_len=32, accum=1, device="ane", plan="fused") as trainer:
        counts = set()
        for step in range(3):
            trainer.step([random_ids(33, step)])
            assert trainer.sample("A heron painted", 2)
            counts.add((ane_double.calls["compile"], trainer.counters.compiles))
        assert len(counts) == 1
    assert not ane_double.loaded


@pytest.mark.parametrize("quickest", ["baked", "separate"])
def test_auto_takes_the_weights_that_this_mac_times_quickest(ane_double, monkeypatch, quickest):
    monkeypatch.setattr(autotuner, "perf_counter", lambda: 0.0)
    monkeypatch.setattr(autotuner, "time_pass", lambda _, options: 1.0 + (options.weights != quickest))
    with Generator(model_pair()[1], device="ane") as generator:
        next(generator.tokens(PROMPT, max_tokens=1))
        assert generator._decoder.plan.spec.weights == quickest
