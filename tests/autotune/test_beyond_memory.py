"""What `auto` chooses, and what is estimated, for frozen weights that do not fit in memory."""

import pytest
from support.shapes import LLAMA_8B, QWEN_27B

from ane_train import Error, mil
from ane_train.autotune import memory
from ane_train.autotune.cost import CostModel
from ane_train.autotune.folds import with_reading_hidden, with_wide_batches
from ane_train.autotune.memory import Budget
from ane_train.formats.hf.quantized_config import Quantization, Storage
from ane_train.kernels import Spec
from ane_train.options import Options

BF16 = Storage("bfloat16", is_mapped=True)
MLX = Storage("bfloat16", Quantization(4), is_mapped=True)
LORA = Options(lora_rank=8, seq_len=256)


@pytest.fixture(autouse=True)
def a_mac_of_16_gb(monkeypatch):
    monkeypatch.delenv(memory.LIMIT_VARIABLE, raising=False)
    monkeypatch.setattr(memory, "available_memory", lambda: 16 << 30)


def test_weights_stay_on_disk_only_if_nothing_else_makes_them_fit():
    assert not Budget(LLAMA_8B, MLX).offloads(LORA)
    chosen = Budget(LLAMA_8B, BF16).check(LORA).options
    assert (chosen.weights, chosen.recompute, chosen.offload) == ("streamed", "auto", "on")


def test_a_dense_27b_of_15_gb_fits_in_9_gb_with_2048_tokens():
    budget = Budget(QWEN_27B, MLX)
    estimate = budget.check(LORA.replace(seq_len=2048, recompute="on"))
    assert estimate.total < 9e9 and 15e9 < MLX.nbytes(QWEN_27B.parameter_shapes()) < 15.5e9
    assert 26e9 < budget.disk_bytes(estimate.options) < 2 * 13.7e9


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"device": "gpu"}, 'device="ane"'),
        ({"gpu_share": 0.5, "batch_size": 2}, "gpu_share=0"),
        ({"quantize": "int4"}, 'quantize="none"'),
    ],
)
def test_options_that_hold_all_weights_are_named(options, advice):
    with pytest.raises(Error, match=f"It would fit with {advice};"):
        Budget(QWEN_27B, BF16).check(LORA.replace(**options))


@pytest.mark.parametrize(
    "options", [{"lora_rank": 0}, {"weights": "baked"}, {"device": "gpu"}, {"gpu_share": 0.5}]
)
def test_offloading_is_refused_where_it_cannot_work(options):
    with pytest.raises(Error, match='offload="on"'):
        Budget(LLAMA_8B, BF16).check(LORA.replace(offload="on", **options))


def test_passes_are_as_wide_as_the_update_and_memory_allow_and_then_hide_the_reading():
    budget, costs = Budget(LLAMA_8B, BF16), CostModel(mil.chip("m4"))

    def share_of_waiting(options):
        step = costs.step(Spec.of(LLAMA_8B, budget.check(options).options), options.accum)
        return step.phases.get("read", 0) / step.seconds

    asked = LORA.replace(accum=16)
    wide = with_reading_hidden(asked, budget)
    assert wide.fold >= 8 and budget.check(wide).total <= memory.own_memory()
    assert share_of_waiting(asked) > 0.5 and share_of_waiting(wide) < 0.05
    assert with_reading_hidden(asked.replace(steps=3), budget).fold == 3
    assert with_reading_hidden(asked.replace(fold=2), budget).fold == 2
    assert with_reading_hidden(asked, Budget(LLAMA_8B, MLX)) == asked


def test_only_narrow_passes_keep_layers_and_only_in_memory_that_is_spare():
    budget = Budget(LLAMA_8B, BF16)
    narrow, wide = (budget.check(LORA.replace(seq_len=length)) for length in (256, 1024))
    assert narrow.kept_layers > 8 and not wide.kept_layers
    layer = BF16.nbytes({name: shape for name, shape in LLAMA_8B.parameter_shapes().items() if ".0." in name})
    assert 0 <= memory.KEEPING_SHARE * memory.own_memory() - narrow.total < layer
    spared = budget.disk_bytes(wide.options) - budget.disk_bytes(narrow.options)
    assert spared == pytest.approx(2 * narrow.kept_layers * layer, rel=1e-3)
    assert not Budget(LLAMA_8B, MLX).check(LORA.replace(offload="on")).kept_layers


def test_scoring_takes_wide_batches_only_from_disk():
    options = Options(seq_len=256)
    assert with_wide_batches(options, Budget(LLAMA_8B, BF16, backward=False)).batch_size == 8
    assert with_wide_batches(options, Budget(LLAMA_8B, MLX, backward=False)) == options
