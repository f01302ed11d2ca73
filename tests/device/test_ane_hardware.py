"""For a Mac with a Neural Engine: `pytest -m ane`. Most of these also run against the double."""

from dataclasses import replace

import numpy as np
import pytest
from support.bridge_programs import Bound, affine, check_affine, check_crossed, crossed, gain, values

from ane_train import Model, Trainer, mil
from ane_train.device import open_device
from ane_train.device.ane import NeuralEngine, framework_report, unavailable_reason
from ane_train.device.power import PowerMeter
from ane_train.model import PRESETS
from ane_train.selftest import relative_error

routes = pytest.mark.parametrize("route", ["memory", "file"])


@pytest.fixture(params=[pytest.param("hardware", marks=pytest.mark.ane), "double"])
def mac(request):
    if request.param == "double":
        request.getfixturevalue("ane_double")
    elif reason := unavailable_reason():
        pytest.fail(f"no Neural Engine: {reason}", pytrace=False)


def test_the_framework_has_every_method_as_expected(mac):
    report = framework_report()
    assert [method["problem"] for method in report["methods"] if method["problem"]] == []
    assert "_ANEInMemoryModel" in report["classes"]


@routes
def test_weights_and_the_stated_layout(mac, route, caplog):
    with NeuralEngine(route=route) as device:
        check_affine(device.compile(affine()))
    assert "does not confirm" not in caplog.text


def test_padded_rows(mac):
    shape = (1, 3, 2, 5)
    with NeuralEngine() as device:
        check_affine(device.compile(affine(shape=shape), strict=False), shape=shape)


@routes
def test_several_ports_and_functions(mac, route):
    factors = {"main": 2.0, "second": 3.0, "a_third": 5.0}
    with NeuralEngine(route=route) as device:
        check_crossed(device.compile(mil.build(crossed())))
        program = device.compile(mil.build(*map(crossed, factors, factors.values())))
        for name, factor in factors.items():
            check_crossed(program, name, factor)


def test_a_matmul_agrees_with_float64_and_with_the_emulator(mac):
    graph = mil.Graph()
    graph.output("c", graph.matmul(graph.input("a", (1, 2, 64, 128)), graph.input("b", (1, 2, 128, 96))))
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float16) for shape in [(1, 2, 64, 128), (1, 2, 128, 96)])
    with NeuralEngine() as device, open_device("emulator", device.chip.name, exact=True) as emulator:
        result, emulated = (each.compile(mil.build(graph))(a=a, b=b)["c"] for each in (device, emulator))
    for reference in (a.astype(float) @ b.astype(float), emulated.astype(float)):
        assert np.linalg.norm(result - reference) < 0.005 * np.linalg.norm(reference)


@routes
def test_start_wait_reload_and_the_cache(mac, route):
    with NeuralEngine(route=route) as device:
        device.compile(affine()).close(purge=True)
        program = device.compile(affine())
        assert not program.from_cache
        requests = [Bound(program, values(seed)) for seed in range(4)]
        program.reload()
        assert program.from_cache
        for bound in requests:
            bound.request.start()
        for seed, bound in enumerate(requests):
            bound.request.wait()
            np.testing.assert_array_equal(bound.result(), values(seed) * gain() + 1)


@pytest.mark.ane
@pytest.mark.parametrize(
    "options",
    [
        {"plan": "classic", "weights": "packed"},
        {"plan": "fused", "weights": "separate"},
        {"plan": "fused", "weights": "baked"},
        {"plan": "fused", "dw_share": 1.0, "classifier_share": 1.0},
        {"plan": "fused", "lora_rank": 8, "quantize": "int8", "batch_size": 2},
        {"plan": "fused", "lora_rank": 8, "quantize": "int8", "weights": "baked"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.parametrize("preset", ["stories110m", "qwen3-0.6b"])
def test_two_layers_of_full_size_give_the_emulators_gradients(preset, options):
    """The self-test runs each kernel alone; here one's output is the next one's input, with no wait."""
    config = replace(PRESETS[preset], num_hidden_layers=2, vocab_size=2048)
    tokens = np.random.default_rng(0).integers(0, 2048, (options.get("batch_size", 1), 257))
    settings = {"seq_len": 256, "activation": "exp"} | options
    with Trainer(Model.random(config), device="ane", **settings) as trainer:
        loss, gradients = trainer.loss_and_grads(tokens)
        chip = trainer.device.chip.name
    with Trainer(Model.random(config), device="emulator", chip=chip, **settings) as trainer:
        expected_loss, expected = trainer.loss_and_grads(tokens)
    assert loss == pytest.approx(expected_loss, abs=0.01)
    errors = {name: relative_error(gradients[name], expected[name]) for name in expected}
    assert {name: error for name, error in errors.items() if error > 0.03} == {}


@pytest.mark.ane
def test_training_with_the_automatic_choices_learns_a_batch():
    tokens = np.random.default_rng(0).integers(0, 2048, (1, 65))
    with Trainer(
        Model.random(PRESETS["tiny"]), device="ane", seq_len=64, accum=1, lr=3e-3, warmup=0
    ) as trainer:
        losses = [trainer.step(tokens) for _ in range(30)]
    assert losses[-1] < losses[0] - 4


@pytest.mark.ane
def test_work_on_the_neural_engine_shows_in_the_energy_counters():
    shape = (1, 2048, 1, 2048)
    with NeuralEngine() as device, PowerMeter() as meter:
        request = Bound(device.compile(affine(shape=shape)), values(0, shape)).request
        for _ in range(5000):
            request.run()
        energy = meter.read()
    if energy is None:
        pytest.skip("this macOS withholds its energy counters")
    assert energy.ane > 0


@pytest.mark.ane
def test_unloading_frees_the_slot_so_a_process_can_go_on_compiling():
    """Tells whether the reported limit of about 119 is on compiles or on programs loaded at once.

    It comes last, because no compile may work after it.
    """
    with NeuralEngine(route="memory") as device:
        for seed in range(150):
            program = device.compile(affine(seed))
            check_affine(program, seed)
            program.close(purge=True)
