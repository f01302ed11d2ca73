"""What a step costs: compiles, dispatches, staged bytes and allocations."""

import copy
import tracemalloc

import numpy as np
import pytest
from support.gradients import random_tokens, reference_loss
from support.models import load_reference, random_reference
from support.trainers import BATCHES, trainer_for, weights_of

import ane_train
from ane_train.support.errors import CompileBudgetError


def test_lora_leaves_the_base_alone_and_stages_it_once(folder):
    trainer = trainer_for(folder, lora_rank=4)
    base = copy.deepcopy(trainer.model.parameters)
    first = trainer.step(BATCHES[0])
    staged = trainer.counters.weight_bytes
    assert [trainer.step(BATCHES[0]) for _ in range(10)][-1] < first - 0.1
    assert trainer.counters.weight_bytes - staged == 10 * 2 * weights_of(trainer).size
    assert all(np.array_equal(trainer.model.parameters[name], array) for name, array in base.items())


@pytest.mark.parametrize(("plan", "programs"), [("classic", 10), ("fused", 6)])
@pytest.mark.parametrize("weights", ["packed", "separate"])
@pytest.mark.parametrize("rows", [1, 4])
def test_programs_compile_once_and_a_batch_adds_no_dispatch(plan, programs, weights, rows, folder):
    trainer = trainer_for(folder, plan=plan, weights=weights, batch_size=rows)
    tokens = random_tokens(320, rows, 32)
    trainer.step(tokens)
    before = trainer.counters.dispatches
    trainer.step(tokens)
    assert trainer.counters.dispatches - before == programs * 2
    trainer.evaluate(tokens)
    assert trainer.counters.compiles == programs


def test_staged_bytes_are_what_the_host_needs_and_no_more(folder):
    trainer = trainer_for(folder)
    trainer.step(BATCHES[0])
    before = trainer.counters.staged_bytes
    trainer.step(BATCHES[1])
    width, ffn, queries, keys = 96, 160, 192, 64
    channels = 8 * width + 3 * ffn + 2 * queries + 2 * keys
    channels += ffn // 32 + queries // 64  # the peaks that the device finds, one for each group of channels
    assert trainer.counters.staged_bytes - before == 2 * channels * 32 * 2


def test_a_step_allocates_no_array(folder):
    trainer = trainer_for(folder, seq_len=256)
    tokens = random_tokens(320, 1, 256)
    trainer.step(tokens)
    tracemalloc.start()
    trainer.step(tokens)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 96 * 256 * 2 / 2  # half of the smallest activation


def test_baked_programs_are_replaced_and_the_budget_is_kept(folder):
    trainer = trainer_for(folder, weights="baked", compile_budget=40)
    trainer.step(BATCHES[0])
    loaded = trainer.device.loaded_programs
    with pytest.raises(CompileBudgetError, match="of its 40 compiles"):
        for tokens in BATCHES:
            done = trainer.steps_done
            trainer.step(tokens)
            assert trainer.device.loaded_programs == loaded
    assert trainer.steps_done == done > 1
    assert trainer.counters.compiles <= 40
    with pytest.raises(ane_train.Error, match="compile_budget=3 is too small"):
        trainer_for(folder, weights="baked", compile_budget=3).step(BATCHES[0])


def test_a_deep_baked_model_groups_its_layers(tmp_path):
    reference = random_reference(num_hidden_layers=29, hidden_size=48, intermediate_size=32, head_dim=8)
    trainer = ane_train.Trainer(
        load_reference(reference, tmp_path), seq_len=32, device="emulator", weights="baked"
    )
    loss = trainer.step(BATCHES[0])
    assert loss == pytest.approx(reference_loss(reference, BATCHES[0]).item(), abs=2e-3)
    assert trainer.device.loaded_programs <= 64


def test_a_frozen_lm_head_is_staged_once():
    tokens = np.random.default_rng(0).integers(0, 2048, (1, 33))
    options = {"seq_len": 32, "accum": 1, "lora_rank": 2, "device": "emulator", "classifier_share": 1.0}
    with ane_train.Trainer(model := ane_train.load("tiny"), **options) as trainer:
        trainer.step(tokens)
        before = trainer.counters.weight_bytes
        loss = trainer.step(tokens)
        assert trainer.counters.weight_bytes - before == 2 * model.trainable().buffer.size
        model.parameters[model.config.network.lm_head.table][...] = 0
        model.revision += 1
        assert loss != trainer.step(tokens) == pytest.approx(np.log(2048), abs=1e-4)
