"""Which unit a job takes, on the double of a Mac and without MLX."""

import sys

import pytest
from support.generation import model_pair, tokenizer_files
from support.gradients import random_tokens
from support.runs import small_model

from ane_train import Error, Generator, Trainer

TOKENS = random_tokens(320, 1, 32)


@pytest.fixture
def without_mlx(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx", None)
    monkeypatch.setitem(sys.modules, "mlx.core", None)


def test_a_mac_trains_on_the_neural_engine_and_writes_on_the_gpu(ane_double):
    model = model_pair()[1]
    model.tokenizer_files = tokenizer_files()
    with Trainer(model, seq_len=32, accum=1, lr=0.01, warmup=0) as trainer:
        trainer.step(TOKENS)
        evaluations = ane_double.calls["evaluate"]
        sample = trainer.sample("The miller", 6)
        with Generator(model) as generator:
            assert generator.generate("The miller", max_tokens=6) == sample
        assert (trainer.device.name, generator.device.name) == ("ane", "gpu")
        assert ane_double.calls["evaluate"] == evaluations > 0


@pytest.mark.parametrize("options", [{"prefill": "gpu"}, {"weights": "packed"}, {"device": "ane"}])
def test_options_of_the_neural_engine_keep_generation_there(ane_double, options):
    with Generator(small_model(), **options) as generator:
        assert generator.device.name == "ane"


@pytest.mark.parametrize(
    ("fault", "reason"), [("missing", "virtual machine"), ("wrong", "fails its self-test")]
)
def test_auto_takes_the_gpu_when_the_neural_engine_fails(ane_double, fault, reason, caplog):
    if fault == "missing":
        ane_double.machine.hypervisor = True
    else:
        ane_double.fail("evaluate", "wrong numbers")
    with (
        Trainer(small_model(), seq_len=32) as trainer,
        Trainer(small_model(), seq_len=32, device="gpu") as named,
    ):
        assert trainer.resolved_options.device == "gpu" and trainer.step(TOKENS) == named.step(TOKENS)
    assert "using the GPU, because" in caplog.text and reason in caplog.text
    with pytest.raises(Error):
        Trainer(small_model(), seq_len=32, device="ane")


def test_a_mac_with_neither_unit_is_told_so(ane_double, without_mlx):
    ane_double.machine.hypervisor = True
    with pytest.raises(Error, match=r'(?s)virtual machine.*needs MLX.*device="emulator"'):
        Trainer(small_model(), seq_len=32)


@pytest.mark.parametrize(("name", "value"), [("device", "gpu"), ("gpu_share", 0.5)])
def test_without_mlx_one_line_says_what_to_install(name, value, without_mlx):
    with pytest.raises(Error, match=rf"^(a )?{name}.* needs MLX.*pip install .?mlx[^\n]*$"):
        Trainer(small_model(), batch_size=2, **{name: value})


def test_a_model_too_large_for_memory_is_streamed_to_the_neural_engine(ane_double, monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "0.01")
    with Generator(small_model()) as generator:
        assert generator.device.name == "ane"
