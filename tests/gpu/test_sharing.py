"""Both units at once: they overlap, stop together, share their weights, and `auto` finds the split."""

import dataclasses
import math
import threading

import numpy as np
import pytest
from support.export_models import with_trained_adapter
from support.gradients import random_tokens
from support.models import load_reference, random_reference
from support.runs import small_model

import ane_train
from ane_train import Error
from ane_train.autotune import gpu_share
from ane_train.autotune.folds import best_fold
from ane_train.autotune.gpu_share import Times, best_gpu_rows
from ane_train.autotune.memory import Budget
from ane_train.data import Batch
from ane_train.formats.hf.quantized_config import Quantization, Storage
from ane_train.gpu import network
from ane_train.gpu.executor import GpuExecutor
from ane_train.model import PRESETS
from ane_train.model.quantized import QuantizedWeight
from ane_train.options import Options
from ane_train.runtime.executor import Executor

TOKENS = random_tokens(320, 4, 32)
PAIRS = Batch(TOKENS, None, paired=True, reference=np.zeros(4))


def shared_trainer(model=None, **options):
    usual = {"device": "emulator", "gpu_share": 0.5, "seq_len": 32, "batch_size": 4, "accum": 1}
    return ane_train.Trainer(model or small_model(), **usual | options)


def before(monkeypatch, owner, name, action):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: (action(), original(*a, **k))[1])


@pytest.mark.parametrize("waiting", ["gpu", "device"])
def test_either_unit_can_finish_its_rows_while_the_other_has_not_begun(waiting, monkeypatch):
    """So a step takes as long as the slower of the two."""
    sides = {"gpu": (GpuExecutor, "forward_and_backward"), "device": (Executor, "backward")}
    done, waits = threading.Event(), []
    with shared_trainer() as trainer, shared_trainer() as undisturbed:
        expected = [undisturbed.step(TOKENS) for _ in range(3)]
        losses = [trainer.step(TOKENS)]
        before(monkeypatch, *sides.pop(waiting), lambda: waits.append(done.wait(60)))
        ((owner, name),) = sides.values()
        run = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (run(*a, **k), done.set())[0])
        losses += [trainer.step(TOKENS) for _ in range(2)]
    assert waits == [True, True] and losses == expected


@pytest.mark.parametrize("batch", [Batch(TOKENS, None), PAIRS], ids=["sft", "dpo"])
@pytest.mark.parametrize(
    ("owner", "name", "error", "seen"),
    [
        (network, "run_head", RuntimeError("[METAL] Command buffer execution failed"), Error),
        (Executor, "_run_forward", Error("the device failed"), Error),
        (Executor, "_run_head", KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failure_on_either_side_stops_both_and_loses_nothing(owner, name, error, seen, batch, monkeypatch):
    def fail():
        raise error

    with shared_trainer() as trainer, shared_trainer() as undisturbed:
        expected = [undisturbed.step(batch) for _ in range(3)]
        losses, threads = [trainer.step(batch)], threading.active_count()
        with monkeypatch.context() as patch, pytest.raises(seen, match=str(error)[-12:] or None):
            before(patch, owner, name, fail)
            trainer.step(batch)
        assert threading.active_count() == threads
        assert [*losses, trainer.step(batch), trainer.step(batch)] == expected


def test_a_unit_whose_rows_have_no_target_adds_nothing():
    for rows in (slice(0, 2), slice(2, 4)):
        mask = np.ones((4, 32), bool)
        mask[rows] = False
        with shared_trainer() as shared, shared_trainer(device="gpu") as alone:
            (loss, ours), (expected, theirs) = (each.loss_and_grads(TOKENS, mask) for each in (shared, alone))
        assert loss == pytest.approx(expected, abs=2e-3)
        assert all(np.linalg.norm(ours[n] - each) < 0.01 * np.linalg.norm(each) for n, each in theirs.items())


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"weights": "streamed"}], ids=str)
def test_the_device_streams_from_the_memory_of_the_gpu(options, tmp_path, monkeypatch):
    monkeypatch.setattr("ane_train.formats.io.tensor_file._LEAST_MAPPED_BYTES", 0)
    model = with_trained_adapter(load_reference(random_reference(hidden_size=192).half(), tmp_path))
    with shared_trainer(model, **options) as trainer:
        trainer.step(TOKENS)
        name = "model.layers.1.mlp.up_proj.weight"
        held = trainer._executor.gpu_weights.matrix(name)
        trainer.step(TOKENS)
        streamed = trainer.device_model.weights.stored(name)
        assert trainer._executor.gpu_weights.matrix(name) is held
        if isinstance(streamed, QuantizedWeight):
            assert np.shares_memory(streamed.codes, np.asarray(held.codes))
        else:
            assert np.shares_memory(streamed, np.asarray(held.values))


def test_steps_of_one_row_are_folded_so_that_there_is_something_to_share():
    with shared_trainer(batch_size=1, accum=8, gpu_share=0.25, reads_ahead=True) as trainer:
        assert (trainer.resolved_options.fold, trainer.resolved_options.gpu_share) == (4, 0.25)
        assert trainer.device_model.plan.spec.step_rows == 3 and "1 of 4 rows on MLX" in trainer.units
    with pytest.raises(Error, match=r"takes at least 2, and there are 1; .*batch_size=2"):
        shared_trainer(batch_size=1)


@pytest.mark.parametrize("share", [0.25, 0.5, "auto"])
@pytest.mark.parametrize("is_ane", [False, True])
def test_sharing_adds_little_to_the_memory_of_a_billion_parameters_in_4_bits(share, is_ane):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = dataclasses.replace(PRESETS["qwen3-0.6b"], **shape)
    budget = Budget(config, Storage("bfloat16", Quantization(4)))
    alone = budget.choose(Options(batch_size=4, seq_len=128, lora_rank=8))
    fold = gpu_share.shared_fold(budget, alone.replace(gpu_share=share), is_ane=is_ane)
    shared = alone.replace(fold=fold, gpu_share=0.5 if share == "auto" else share)
    alone = alone.replace(fold=best_fold(alone, budget) if is_ane else 1)
    assert budget.estimate(shared).total < 1.15 * budget.estimate(alone).total


def known_times(rows, device, gpu):
    """Each unit takes a fixed time, and a time for each row."""

    def times(count):
        each = (
            (device[0] + device[1] * (rows - count)) * (count < rows),
            (gpu[0] + gpu[1] * count) * (count > 0),
        )
        return Times(max(each), *each)

    return times


@pytest.mark.parametrize("seed", range(40))
def test_the_search_comes_within_a_row_of_the_best_split(seed):
    random = np.random.default_rng(seed)
    rows = int(random.integers(2, 33))
    times, asked = known_times(rows, *random.uniform([0, 0.3], [4, 3], (2, 2))), []
    found = best_gpu_rows(rows, 1, lambda count: asked.append(count) or times(count))
    best = min(range(rows + 1), key=lambda count: times(count).whole)
    alone = min((0, rows), key=lambda count: times(count).whole)
    assert len(asked) <= 4
    assert abs(found - best) <= 1 or (found == alone and times(alone).whole < 1.05 * times(best).whole)


@pytest.mark.parametrize(
    ("gpu", "expected"), [((0, 30), 0), ((0, 1 / 30), 32), ((0, 3), 8), ((math.inf, 1), 0)]
)
def test_a_split_that_gains_under_5_percent_is_not_taken(gpu, expected):
    assert best_gpu_rows(32, 1, known_times(32, (0, 1), gpu)) == expected


@pytest.mark.parametrize(
    ("gpu_seconds", "share", "unit"), [(3, 0.25, "emulator"), (0.001, 1, "gpu"), (99, 0, "emulator")]
)
def test_auto_times_both_units_once_for_each_shape(gpu_seconds, share, unit, monkeypatch):
    timed, time_split = [], gpu_share._time_split

    def delayed(job, options):
        timed.append(time_split(job, options))
        return known_times(4, (0, 1), (0, gpu_seconds))(round(4 * options.gpu_share))

    monkeypatch.setattr(gpu_share, "_time_split", delayed)
    for _ in range(2):
        with shared_trainer(gpu_share="auto") as trainer:
            assert (trainer.resolved_options.gpu_share, trainer.device.name) == (share, unit)
            assert np.isfinite(trainer.step(TOKENS))
    assert [(each.device > 0, each.gpu > 0) for each in timed] == [(True, False), (False, True), (True, True)]
