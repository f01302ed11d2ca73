"""Streamed weights and recomputation give the gradients of the plain passes, from less memory."""

from contextlib import closing

import numpy as np
import pytest
from support.gradients import random_tokens, relative_errors
from support.models import KINDS, load_reference, random_reference

import ane_train
from ane_train import Error
from ane_train.autotune import autotuner
from ane_train.autotune.job import Job
from ane_train.autotune.memory import Budget
from ane_train.device import open_device
from ane_train.device.emulator.device import EmulatorRequest
from ane_train.inference.decoder import Decoder
from ane_train.inference.request import Request
from ane_train.inference.sampling import Sampler
from ane_train.inference.scheduler import Continuation, Scheduler
from ane_train.kernels import lm_head
from ane_train.model.quantized import quantize_parameters
from ane_train.options import Options
from ane_train.runtime import streaming, surfaces
from ane_train.runtime.schedule import Counters

TOKENS = random_tokens(320, 2, 40)
ROUNDING = 2e-3


@pytest.fixture(autouse=True)
def several_blocks_of_the_lm_head(monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_VALUES", 70 * 128)
    monkeypatch.setattr(lm_head, "MOST_CHUNK_ROWS", 64)


@pytest.fixture(params=[1, 2], ids=["one set", "two sets"])
def weight_sets(request, monkeypatch):
    monkeypatch.setattr(Budget, "weight_sets", lambda *_: request.param)
    return request.param


def adapted(folder, kind="llama", last_layers=None, **shape):
    layers = 6 if kind == "gemma4_text" else 3  # Its last two share the keys of earlier ones.
    model = load_reference(random_reference(kind, **{"num_hidden_layers": layers} | shape), folder)
    random = np.random.default_rng(0)
    for matrix in model.add_adapter(4, last_layers=last_layers).parameters.values():
        matrix[...] = random.normal(0, 0.05, matrix.shape)
    return model


def trainer_of(model, **options):
    return ane_train.Trainer(model, device="emulator", seq_len=40, batch_size=2, **options)


def gradients(model, **options):
    with trainer_of(model, **options) as trainer:
        return trainer.loss_and_grads(TOKENS)[1]


def distance(ours, theirs):
    return max(relative_errors(ours, theirs).values())


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_and_recomputing_change_no_gradient_by_more_than_rounding(kind, tmp_path):
    model = adapted(tmp_path, kind)
    streamed = gradients(model, weights="streamed")
    assert distance(streamed, gradients(model, weights="separate")) < ROUNDING
    assert distance(gradients(model, weights="streamed", recompute="on"), streamed) == 0


@pytest.mark.parametrize("recompute", ["on", "off"])
@pytest.mark.parametrize(
    "options",
    [{"lanes": 2}, {"lanes": 2, "plan": "classic", "classifier_share": 0.8}, {"classifier_share": 1.0}],
)
def test_no_surface_is_refilled_while_the_device_may_read_it(
    options, recompute, weight_sets, tmp_path, monkeypatch
):
    # As late as a device may run a request, where the emulator runs it at once.
    monkeypatch.setattr(EmulatorRequest, "start", lambda request: None)
    monkeypatch.setattr(EmulatorRequest, "wait", EmulatorRequest.run)
    model = adapted(tmp_path, last_layers=3, num_hidden_layers=4, hidden_size=72, intermediate_size=172)
    streamed = gradients(model, weights="streamed", recompute=recompute, **options)
    assert distance(streamed, gradients(model, weights="separate", **options)) < ROUNDING


@pytest.mark.parametrize(
    "options",
    [{"weights": "packed", "plan": "classic"}, {"weights": "baked"}, {"dw_share": 0.5, "lanes": 2}, {}],
)
def test_recomputing_gives_the_same_bits_in_full_training(options, tmp_path):
    model = load_reference(random_reference("gemma3_text", num_hidden_layers=3), tmp_path)
    assert distance(gradients(model, recompute="on", **options), gradients(model, **options)) == 0


def test_a_quantised_base_streams_to_the_values_that_are_staged_whole(tmp_path):
    model = adapted(tmp_path, hidden_size=192, intermediate_size=128)
    plain, asked = gradients(model), gradients(model, quantize="int4")
    assert all(weight.dtype == np.float32 for weight in model.parameters.values())
    assert distance(asked, plain) > 0.05
    # The adapter has learnt on the rounded base, so that is its base from now on.
    assert distance(asked, gradients(model, weights="baked")) < 0.01
    model.adapter.base_bits = None
    quantize_parameters(model.parameters, 4)
    assert distance(asked, gradients(model, weights="streamed")) == 0
    assert distance(asked, gradients(model, weights="separate")) < ROUNDING


@pytest.mark.parametrize("recompute", ["on", "off"])
def test_a_step_expands_each_weight_once_each_way_but_those_in_place(recompute, weight_sets, tmp_path):
    model = adapted(tmp_path, num_hidden_layers=4)
    layer = 2 * sum(
        each.size for name, each in model.parameters.items() if "layers.0." in name and each.ndim > 1
    )
    with trainer_of(model, weights="streamed", recompute=recompute, accum=100, lanes=2) as trainer:
        trainer.step(TOKENS)
        trainer.evaluate(TOKENS)
        before = trainer.counters.weight_bytes
        trainer.step(TOKENS)
        assert trainer.counters.weight_bytes - before == (4 + 4 - weight_sets) * layer
        weights = trainer.device_model.weights
        assert len({weights.copies[name][0].region.surface for name in weights.streamed}) == 7 * weight_sets


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_second_set_changes_no_bit_in_training_or_in_a_decoder_that_borrows_it(kind, tmp_path, monkeypatch):
    model, results = adapted(tmp_path, kind, num_hidden_layers=4), []
    for count in (1, 2):
        monkeypatch.setattr(Budget, "weight_sets", lambda *_, count=count: count)
        with trainer_of(model, weights="streamed") as trainer:
            loss_and_grads = trainer.loss_and_grads(TOKENS)
            assert trainer.device_model.weight_sets == count
            lender = trainer.device_model
            with closing(Decoder(model, trainer.options, lender.device, 8, Counters(), lender)) as decoder:
                decoder.reset()
                written = Continuation([5, 6, 7], 5, Sampler(Request()))
                results.append((loss_and_grads, list(Scheduler(decoder, [written], None).tokens(written))))
    np.testing.assert_equal(*results)


def test_the_timed_passes_expand_most_of_what_a_deep_model_does(weight_sets, tmp_path, monkeypatch):
    model = load_reference(random_reference(num_hidden_layers=6), tmp_path)
    options, staged, readings = Options(lora_rank=2, seq_len=32, weights="streamed"), [], []
    stage = surfaces.StagedWeights.stage
    monkeypatch.setattr(surfaces.StagedWeights, "stage", lambda *given: staged.append(stage(*given)))
    monkeypatch.setattr(autotuner, "perf_counter", lambda: readings.append(len(staged)) or 0.0)
    small = autotuner.scale_model(Job(model, open_device("emulator")), options)
    autotuner.time_pass(small, options)
    both_ways = 2 * 7 * small.model.config.num_hidden_layers
    assert list(np.diff(readings)[::2]) == [0.75 * both_ways] * autotuner.REPEATS


def test_an_expansion_that_is_cut_short_leaves_no_trace(tmp_path, monkeypatch):
    with trainer_of(adapted(tmp_path), weights="streamed") as trainer:
        expected = trainer.evaluate(TOKENS)

        def interrupted(weight, out):
            out[:3] = 1
            raise KeyboardInterrupt

        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(surfaces, "expand", interrupted)
            trainer.evaluate(TOKENS)
        assert trainer.evaluate(TOKENS) == expected


def test_only_frozen_weights_stream():
    with pytest.raises(Error, match='weights="streamed" is for frozen weights'):
        trainer_of(ane_train.load("tiny"), weights="streamed")
