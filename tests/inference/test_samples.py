import gc
import weakref

import numpy as np
import pytest
from support.generation import model_pair, tokenizer_files

import ane_train
from ane_train import Error, Trainer

PROMPT = "A heron painted"
SETUPS = [
    {"weights": "separate"},
    {"weights": "separate", "lora_rank": 4, "plan": "classic"},
    {"weights": "packed"},
    {"weights": "baked", "lora_rank": 4},
]


def new_trainer(**options):
    _, model = model_pair("qwen2")
    model.tokenizer_files = dict(tokenizer_files())
    settings = {"seq_len": 32, "accum": 2, "warmup": 0, "lr": 0.01, "device": "emulator"}
    return Trainer(model, **settings | options)


def batch(step):
    return np.random.default_rng(step).integers(0, 320, (1, 33))


@pytest.mark.parametrize("options", SETUPS, ids=str)
def test_samples_follow_the_weights_compile_once_and_leave_training_alone(options):
    with new_trainer(**options) as plain, new_trainer(**options) as sampled:
        texts, compiles = [], set()
        for step in range(4):
            assert sampled.step(batch(step)) == plain.step(batch(step))
            texts.append(sampled.sample(PROMPT, 8))
            compiles.add((sampled.device.compiles, sampled.counters.compiles))
        assert len(compiles) == 1 and sampled.counters.compiles == sampled.device.compiles
        assert sampled.state().values == plain.state().values
        assert np.array_equal(sampled.model.trainable().buffer, plain.model.trainable().buffer)
        assert texts[0] != texts[1] == texts[2] != texts[3]
        assert texts[3] == ane_train.generate(plain.model, PROMPT, max_tokens=8, device="emulator")


def test_baked_training_does_not_compile_for_later_samples():
    with new_trainer(weights="baked", accum=1) as trainer:
        compiled = []
        for step in range(2):
            trainer.step(batch(step))
            before = trainer.device.compiles
            trainer.sample(PROMPT, 2)
            compiled.append(trainer.device.compiles - before)
        assert compiled == [3, 0]


def test_separate_weights_are_read_where_the_trainer_staged_them():
    with new_trainer() as trainer:
        before = trainer.sample(PROMPT, 8)
        for copy in trainer.device_model.weights.copies["model.layers.0.mlp.down_proj.weight"]:
            copy.region.write(np.zeros(copy.region.values.shape, np.float32))
        assert trainer.sample(PROMPT, 8) != before
        trainer.model.revision += 1
        assert trainer.sample(PROMPT, 8) == before


def test_a_prompt_that_is_too_long_is_cut_with_a_notice(caplog, monkeypatch):
    monkeypatch.setattr("ane_train.options.LONGEST_SEQUENCE", 64)
    with new_trainer() as trainer:
        texts = [trainer.sample("seven pears " * count + PROMPT, 4) for count in (100, 200)]
    assert texts[0] == texts[1] != ""
    assert "at most 4, after the last 60 of its prompt" in caplog.text


def test_a_trainer_without_a_tokenizer_or_closed_is_refused():
    with new_trainer() as trainer:
        trainer.sample(PROMPT, 1)
        trainer.model.tokenizer_files = {}
        with pytest.raises(Error, match="no tokenizer"):
            trainer.sample(PROMPT, 1)
    with pytest.raises(Error, match="closed"):
        trainer.sample(PROMPT, 1)


def test_sampling_does_not_keep_a_model_alive():
    with new_trainer() as trainer:
        trainer.sample(PROMPT, 1)
    model = weakref.ref(trainer.model)
    del trainer
    gc.collect()
    gc.collect()  # The first frees the trainer, and with it the last reference to the decoder's cycles.
    assert model() is None
