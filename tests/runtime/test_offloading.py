"""Weights that stay on disk give the same numbers, and are read ahead, on other threads, at most twice."""

import errno
import os
import sys
import threading

import numpy as np
import psutil
import pytest
from support.gradients import random_tokens
from support.models import KINDS
from support.offloading import LAYERS, Reads, mapped_model, read_at_once

import ane_train
from ane_train.autotune.memory import Budget
from ane_train.device.emulator.device import EmulatorRequest
from ane_train.runtime import offloading
from ane_train.runtime.surfaces import StagedWeights
from ane_train.support.errors import WeightFileError

TOKENS = random_tokens(320, 2, 32)


def trainer_of(model, **options):
    settings = {"seq_len": 32, "batch_size": 2, "accum": 1, "offload": "on"} | options
    return ane_train.Trainer(model, device="emulator", **settings)


def gradients(model, **options):
    with trainer_of(model, weights="streamed", **options) as trainer:
        return trainer.loss_and_grads(TOKENS)[1]


def resident_bytes(folder):
    maps = psutil.Process().memory_maps() if sys.platform == "linux" else []  # It lists none on macOS.
    return sum(each.rss for each in maps if each.path.startswith(str(folder)))


def assert_same(ours, theirs):
    for name, gradient in theirs.items():
        np.testing.assert_array_equal(ours[name], gradient, name)


@pytest.mark.parametrize(
    ("kind", "bits", "sets", "options"),
    [
        ("llama", 16, 1, {}),
        ("llama", 4, 2, {"recompute": "on", "lanes": 2, "dw_share": 1.0, "classifier_share": 0.5}),
        ("qwen3_5_text", 4, 1, {"recompute": "on"}),
        ("qwen3_moe", 4, 1, {"recompute": "on", "lanes": 2}),
        *(pytest.param(kind, 16, 2, {"recompute": "on"}, marks=pytest.mark.slow) for kind in KINDS),
    ],
)
def test_a_step_has_the_same_bits_and_reads_each_weight_at_most_twice(
    kind, bits, sets, options, tmp_path, monkeypatch
):
    monkeypatch.setattr(Budget, "weight_sets", lambda *_: sets)
    model = mapped_model(tmp_path, monkeypatch, kind, bits)
    after_loading = resident_bytes(tmp_path)
    with trainer_of(model, **options) as trainer:
        ours = trainer.loss_and_grads(TOKENS)[1]
        assert resident_bytes(tmp_path) <= after_loading
        assert_same(ours, gradients(model, offload="off", **options))
        read_at_once(monkeypatch)
        trainer.step(TOKENS)
        reads, before = Reads(monkeypatch), trainer.counters.read_bytes
        trainer.step(TOKENS)
        assert reads.most_often() == 2
        expected = Budget.of(model).disk_bytes(trainer.resolved_options)
        assert trainer.counters.read_bytes - before == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("recompute", ["off", "on"])
def test_each_read_is_under_way_on_another_thread_a_layer_before_it_is_needed(
    recompute, tmp_path, monkeypatch
):
    monkeypatch.setattr(Budget, "weight_sets", lambda *_: 1)
    with trainer_of(mapped_model(tmp_path, monkeypatch), recompute=recompute) as trainer:
        trainer.step(TOKENS)
        events, reads = [], Reads(monkeypatch)
        start, stage, run = offloading._Buffer.start, StagedWeights.stage, EmulatorRequest.run

        def note_start(buffer, layer, names):
            events.append(("read", names[0]))
            start(buffer, layer, names)

        def note_stage(weights, name, copies):
            events.append(("expand", name))
            stage(weights, name, copies)

        monkeypatch.setattr(offloading._Buffer, "start", note_start)
        monkeypatch.setattr(StagedWeights, "stage", note_stage)
        monkeypatch.setattr(EmulatorRequest, "run", lambda each: events.append(("run", "")) or run(each))
        trainer.step(TOKENS)
    twice = events * 2  # A step's last reads are for the next.
    waits = [
        twice[at : twice.index(("expand", name), at)]
        for at, (what, name) in enumerate(events)
        if what == "read"
    ]
    assert len(waits) == 2 * 2 * (LAYERS - 1)
    assert min(each.count(("run", "")) for each in waits) >= 2  # a whole layer's forward programs
    on_this_thread = [size for _, size, thread in reads.made if thread is threading.current_thread()]
    assert len(on_this_thread) == len(np.unique(TOKENS[:, :-1]))  # the embedding's rows


@pytest.mark.parametrize("kind", [pytest.param("llama", marks=pytest.mark.slow), "qwen3_moe"])
def test_layers_that_are_kept_are_not_read_again(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(Budget, "kept_layers", lambda _, options: 2 * (options.offload == "on"))
    model = mapped_model(tmp_path, monkeypatch, kind)
    with trainer_of(model, recompute="on") as trainer:
        assert_same(trainer.loss_and_grads(TOKENS)[1], gradients(model, offload="off"))
        read_at_once(monkeypatch)
        trainer.step(TOKENS)
        reads, before = Reads(monkeypatch), trainer.counters.read_bytes
        trainer.step(TOKENS)
        read = trainer.counters.read_bytes - before
    in_layers = sum(weight.nbytes for name, weight in model.parameters.items() if ".layers." in name)
    assert read == pytest.approx(Budget.of(model).disk_bytes(trainer.resolved_options), rel=0.05)
    assert reads.most_often() <= 2 and read <= 2 * in_layers * 2 / LAYERS


def test_generation_reads_only_the_experts_that_a_token_takes(tmp_path, monkeypatch):
    model = mapped_model(tmp_path, monkeypatch, "qwen3_moe", 4)
    with ane_train.Generator(model, device="emulator", offload="off") as generator:
        expected = list(generator.tokens([5, 6, 7], max_tokens=4))
    with ane_train.Generator(model, device="emulator", offload="on") as generator:
        tokens = generator.tokens([5, 6, 7], max_tokens=4)
        written, before = [next(tokens) for _ in range(3)], generator.counters.read_bytes
        assert [*written, next(tokens)] == expected
    estimate = Budget.of(model, backward=False, cache=128).disk_bytes(generator.options)
    assert generator.counters.read_bytes - before == pytest.approx(estimate, rel=0.05)
    assert estimate < sum(weight.nbytes for weight in model.parameters.values()) / 2


def test_weights_that_a_program_edits_are_followed(tmp_path, monkeypatch):
    model = mapped_model(tmp_path, monkeypatch)
    edited = ["model.layers.2.mlp.up_proj.weight", "model.embed_tokens.weight", "lm_head.weight"]
    with trainer_of(model) as trainer:
        before = trainer.logprobs(TOKENS)
        for name in edited:
            model.parameters[name][::2] *= 2
        model.revision += 1
        ours = trainer.logprobs(TOKENS)
    with trainer_of(model, weights="streamed", offload="off") as trainer:
        np.testing.assert_array_equal(ours, trainer.logprobs(TOKENS))
    assert np.abs(ours - before).max() > 0.1


@pytest.mark.parametrize("failing", [1, 5, 11], ids=["forward", "last layers", "backward"])
def test_a_failed_read_learns_nothing_and_the_step_can_be_taken_again(failing, tmp_path, monkeypatch):
    def train(fail):
        model = mapped_model(tmp_path / str(fail), monkeypatch)
        with trainer_of(model, lr=0.01) as trainer:
            trainer.step(TOKENS)
            if fail:
                with monkeypatch.context() as patched, pytest.raises(WeightFileError, match="no longer"):
                    fail_after(patched, failing)
                    trainer.step(TOKENS)
                assert trainer.steps_done == 1
            trainer.step(TOKENS)
        return model.adapter.parameters

    assert_same(train(fail=True), train(fail=False))


def fail_after(patch, buffers):
    started, start, preadv = [], offloading._Buffer.start, os.preadv

    def failing(*arguments):
        if len(started) >= buffers:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return preadv(*arguments)

    patch.setattr(offloading._Buffer, "start", lambda *given: started.append(1) or start(*given))
    patch.setattr(os, "preadv", failing)
