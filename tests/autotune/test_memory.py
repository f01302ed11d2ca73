"""The estimate of memory, what `auto` makes of it, and the refusal."""

import dataclasses
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from support.published import PUBLISHED
from support.shapes import LLAMA_8B

import ane_train
from ane_train import Error, formats
from ane_train.autotune import memory
from ane_train.autotune.dry_run import DryRun
from ane_train.autotune.memory import Budget
from ane_train.formats.hf.config import parse_config
from ane_train.formats.hf.quantized_config import Quantization, Storage
from ane_train.kernels import Spec
from ane_train.kernels.choices import with_defaults
from ane_train.model import PRESETS, Model
from ane_train.options import Options

QWEN = Budget(PRESETS["qwen3-0.6b"], Storage())
BF16 = Storage("bfloat16", is_mapped=True)
MLX = Storage("bfloat16", Quantization(4), is_mapped=True)
LORA = Options(lora_rank=8, seq_len=1024)


@pytest.fixture
def limit(monkeypatch):
    return lambda gigabytes: monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", str(gigabytes))


def chosen(budget, options=LORA):
    options = with_defaults(budget.check(options).options)
    return options.weights, options.recompute


def test_embeddings_for_each_layer_count_only_when_they_leave_their_file():
    config, options = parse_config(PUBLISHED["Gemma 4 E2B"]), Options(lora_rank=8, weights="streamed")
    mapped, held = (Budget(config, each).estimate(options).total for each in (BF16, Storage("bfloat16")))
    assert held - mapped == 262144 * 35 * 256 * 2


def test_auto_streams_and_then_recomputes_only_to_fit(limit):
    budget = Budget(LLAMA_8B, BF16)
    for gigabytes, expected in {
        64: ("separate", "off"),
        24: ("streamed", "off"),
        20: ("streamed", "on"),
    }.items():
        limit(gigabytes)
        assert chosen(budget) == expected


def test_a_quantised_model_always_streams_and_8b_fits_in_7_5_gb(limit):
    stored = Budget(LLAMA_8B, MLX), LORA
    rounded = Budget(LLAMA_8B, BF16), LORA.replace(quantize="int4")
    for budget, options in (stored, rounded):
        limit(64)
        assert chosen(budget, options) == ("streamed", "off")
        limit(7.5)
        assert chosen(budget, options) == ("streamed", "on")


@pytest.mark.parametrize(
    "config", [LLAMA_8B, parse_config(PUBLISHED["Qwen3.5 0.8B"])], ids=["llama", "hybrid"]
)
def test_narrow_passes_take_a_second_set_of_streamed_weights_from_memory_that_is_spare(config, limit):
    budget, narrow = Budget(dataclasses.replace(config, num_hidden_layers=8), MLX), LORA.replace(seq_len=256)
    limit(64)
    roomy = budget.check(narrow)
    assert (roomy.weight_sets, budget.check(LORA).weight_sets) == (2, 1)
    limit(roomy.total / 1e9 - 1e-3)
    tight = budget.check(narrow)
    assert (tight.weight_sets, tight.options) == (1, roomy.options)
    spec = Spec.of(budget.config, tight.options)
    one, two = (DryRun(dataclasses.replace(spec, weight_sets=count)).device.nbytes for count in (1, 2))
    assert roomy.total - tight.total == two - one > 0


def test_auto_leaves_the_system_a_share_of_the_machine(monkeypatch):
    budget = Budget(LLAMA_8B, MLX)
    need = budget.estimate(LORA.replace(weights="streamed")).total
    monkeypatch.delenv("ANE_TRAIN_MEMORY_GB", raising=False)
    monkeypatch.setattr(memory, "available_memory", lambda: need + 10**8)
    assert chosen(budget) == ("streamed", "on")
    assert chosen(budget, LORA.replace(recompute="off")) == ("streamed", "off")


def test_weights_count_as_they_are_stored_and_quantising_saves():
    def weights(storage, **options):
        return (
            Budget(LLAMA_8B, storage).estimate(LORA.replace(weights="streamed", **options)).parts["weights"]
        )

    count = LLAMA_8B.parameter_count()
    assert weights(BF16) == pytest.approx(2 * count, rel=0.02)
    assert weights(BF16, quantize="int8") == pytest.approx(8.5 / 8 * count, rel=0.02)
    assert weights(Storage("float16", Quantization(4, 32))) == pytest.approx(5 / 8 * count, rel=0.02)
    # Weights that are in no file stay in memory beside their codes.
    assert weights(Storage(), quantize="int4") == pytest.approx((4 + 5 / 8) * count, rel=0.02)


def test_a_run_that_cannot_fit_is_refused_with_options_that_do(limit):
    limit(8)
    with pytest.raises(Error, match=r"needs over 1\d\.\d GB of 8\.0 GB.*fit with lora_rank=8;"):
        QWEN.check(Options())
    limit(16)
    with pytest.raises(Error, match=r'fit with offload="on" or quantize="int4";'):
        Budget(LLAMA_8B, BF16).check(LORA.replace(offload="off"))
    with pytest.raises(Error, match=r"fit with lora_rank=8;"):
        Budget(LLAMA_8B, BF16).check(Options())
    with pytest.raises(Error, match=r'fit with all of offload="on", lora_rank=8;'):
        Budget(LLAMA_8B, BF16).check(Options(offload="off"))
    limit(8)
    with pytest.raises(Error, match=r'fit with recompute="on" or seq_len=256;'):
        Budget(LLAMA_8B, BF16).check(LORA.replace(recompute="off", quantize="int4"))
    limit(1)
    with pytest.raises(Error, match="smaller model"):
        QWEN.check(Options())


def test_a_huge_batch_is_refused_without_building_its_passes(limit, monkeypatch):
    limit(16)
    built, allocations = [], memory._allocations
    monkeypatch.setattr(memory, "_allocations", lambda spec: built.append(spec.tokens) or allocations(spec))
    with pytest.raises(Error, match=r"needs over [\d,.]+ GB.*fit with batch_size=1 "):
        QWEN.check(Options(batch_size=4096, seq_len=2048, lora_rank=8))
    assert built == [2048]


@pytest.mark.parametrize(("free", "warns"), [(10**6, True), (10**12, False)])
def test_a_run_that_needs_more_than_is_free_is_warned_once(free, warns, monkeypatch, caplog):
    monkeypatch.setattr(memory, "free_memory", lambda: free)
    monkeypatch.setattr(memory, "_warned", set())
    for _ in range(2):
        ane_train.Trainer(ane_train.load("tiny"), device="emulator", seq_len=32).close()
    assert caplog.text.count("may swap") == warns


def test_the_system_says_what_is_free():
    assert 0 < memory.free_memory() < memory._physical_memory()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"recompute": "on"},
        {"lora_rank": 4},
        {"lora_rank": 4, "weights": "streamed", "recompute": "on"},
    ],
)
def test_the_estimate_is_what_a_step_allocates(options):
    model = Model.random(dataclasses.replace(PRESETS["tiny"], num_hidden_layers=8, vocab_size=8192))
    model.parameters = {name: each.astype(ml_dtypes.bfloat16) for name, each in model.parameters.items()}
    estimate = Budget.of(model).estimate(Options(**options))
    loaded = sum(each.nbytes for each in model.parameters.values()) if "lora_rank" in options else 0
    tracemalloc.start()
    try:
        with ane_train.Trainer(model, device="emulator", accum=1, **options) as trainer:
            trainer.step(np.zeros((1, 257), int))
            arrays = tracemalloc.take_snapshot().filter_traces(
                [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
            )
            found = loaded + sum(trace.size for trace in arrays.traces) + trainer.device.arena_bytes
    finally:
        tracemalloc.stop()
    assert estimate.total - memory.INTERPRETER == pytest.approx(found, rel=0.1)


def test_a_source_says_how_it_is_stored_before_it_is_read(tmp_path):
    formats.export(ane_train.load("tiny"), tmp_path, "hf", "bf16")
    (tmp_path / "model.safetensors").unlink()
    assert formats.peek_storage(tmp_path) == BF16
    assert formats.peek_storage(tmp_path, scratch=True) == formats.peek_storage("tiny") == Storage()
