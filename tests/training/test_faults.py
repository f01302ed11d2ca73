"""Overflows, faults of the device, divergence and interrupts."""

import copy
import itertools

import numpy as np
import pytest
from support.trainers import BATCHES, trainer_for, weights_of

import ane_train
from ane_train.support import native
from ane_train.support.errors import DeviceError


@pytest.mark.parametrize("chip", ["m1", "m3", "m4"])
def test_an_overflow_skips_the_update_lowers_the_scale_and_spares_the_moments(chip, folder):
    trainer = trainer_for(folder, chip=chip)
    trainer.step(BATCHES[0])
    state = copy.deepcopy(trainer.state())
    scales = state.values["scales"]["loss_scales"]
    scales["values"] = [value * 256 for value in scales["values"]]
    trainer.restore(state)
    before = weights_of(trainer)

    trainer.step(BATCHES[1])
    assert trainer.last.skipped and trainer.skipped_updates == 1
    assert trainer.last.loss_scale < min(scales["values"][:-1])
    assert np.array_equal(weights_of(trainer), before)
    assert all(np.array_equal(trainer.state().arrays[name], state.arrays[name]) for name in state.arrays)
    for tokens in BATCHES[2:8]:
        trainer.step(tokens)
    assert trainer.last.updated


class Failing:
    """A request that fails a number of times."""

    def __init__(self, request, times):
        self.request, self.times = request, times

    def start(self):
        if self.times <= 0:
            self.request.start()

    def wait(self):
        return self.run() if self.times > 0 else self.request.wait()

    def run(self):
        self.times -= 1
        if self.times >= 0:
            raise DeviceError("the device failed")
        self.request.run()


def break_kernel(trainer, name, times):
    call = next(
        c for c in trainer._executor.device_model.programs._calls if (c.kernel.name, c.layer) == (name, 0)
    )
    call.request = Failing(call.request, times)
    return call.request


def test_one_fault_is_retried_with_the_same_result(folder):
    plain, faulty = trainer_for(folder), trainer_for(folder)
    expected = [plain.step(tokens) for tokens in BATCHES[:3]]
    losses = [faulty.step(BATCHES[0])]
    request = break_kernel(faulty, "attention_backward_1", times=1)
    losses += [faulty.step(tokens) for tokens in BATCHES[1:3]]
    assert request.times < 0  # It failed, and was run again.
    assert losses == expected


def test_a_lasting_fault_goes_back_to_the_last_update(folder):
    plain, faulty = trainer_for(folder, accum=2), trainer_for(folder, accum=2)
    expected = [plain.step(tokens) for tokens in BATCHES[:6]]
    for tokens in BATCHES[:3]:
        faulty.step(tokens)
    before = weights_of(faulty)
    break_kernel(faulty, "qkv_backward", times=2)
    with pytest.raises(DeviceError):
        faulty.step(BATCHES[3])
    assert faulty.steps_done == 2
    assert np.array_equal(weights_of(faulty), before)
    assert [faulty.step(tokens) for tokens in BATCHES[2:6]] == expected[2:]


def test_weights_that_have_diverged_are_an_error(folder):
    trainer = trainer_for(folder)
    for name, array in trainer.model.parameters.items():
        array *= 1000 if "mlp" in name else 1
    with pytest.raises(ane_train.Error, match="activations of layer 0 overflow"):
        trainer.step(BATCHES[0])


def test_an_interrupted_update_leaves_no_gradient_and_no_stale_copy(folder, monkeypatch):
    trainer, adamw, calls = trainer_for(folder, weights="baked", accum=2), native.adamw, itertools.count()
    trainer.step(BATCHES[0])

    def interrupted(*arguments):
        adamw(*arguments)
        if next(calls) == 8:
            raise KeyboardInterrupt

    monkeypatch.setattr(native, "adamw", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.step(BATCHES[1])
    fresh = ane_train.Trainer(trainer.model, trainer.options)
    assert trainer.step(BATCHES[2]) == pytest.approx(fresh.step(BATCHES[2]), abs=1e-4)
    found, expected = (each.state().arrays["gradient"] for each in (trainer, fresh))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def test_an_update_that_leaves_the_devices_range_gives_advice(folder):
    with pytest.raises(ane_train.Error, match=r"diverged at step 1: .* holds a value .* lower lr"):
        trainer_for(folder, weights="packed", lr=1e5).step(BATCHES[0])


@pytest.mark.parametrize("options", [{}, {"chip": "m1", "dw_share": 1, "classifier_share": 1}])
def test_a_rare_hard_batch_among_learnt_ones_is_not_skipped(options, folder):
    trainer = trainer_for(folder, seq_len=8, lr=5e-3, steps=2000, **options)
    easy, hard = (tokens[:, :9] for tokens in BATCHES[:2])
    losses = [trainer.step(easy) for _ in range(200)]
    assert losses[-1] < 0.01 and trainer.step(hard) > 3
    assert trainer.skipped_updates == 0
