"""Attention in blocks, against transformers. Blocks of 32 make short rows take the way of long ones."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from support.gradients import (
    assert_matches,
    gradients_of,
    random_tokens,
    reference_loss,
    relative_errors,
    usual_tolerance,
)
from support.models import KINDS, load_reference, random_reference

import ane_train
from ane_train import Error, mil
from ane_train.autotune.cost import CostModel
from ane_train.autotune.memory import Budget
from ane_train.device.emulator.device import EmulatorRequest
from ane_train.formats.hf.quantized_config import Storage
from ane_train.kernels import Plan, Spec
from ane_train.model import PRESETS
from ane_train.options import Options
from ane_train.runtime import blocked_attention
from ane_train.runtime.programs import Call
from ane_train.support import native

LENGTHS = [(70, 1, 64, 26), (161,)]
SEGMENTS = np.array([np.repeat(np.arange(len(row)), row) for row in LENGTHS])
QWEN3_4B = replace(
    PRESETS["qwen3-0.6b"],
    hidden_size=2560,
    intermediate_size=9728,
    num_hidden_layers=36,
    num_attention_heads=32,
)


def emulated(reference, folder, **options):
    return ane_train.Trainer(load_reference(reference, folder), device="emulator", **options)


def check(reference, folder, *, rows=1, seq_len=150, tolerance=None, **options):
    with emulated(reference, folder, seq_len=seq_len, batch_size=rows, **options) as trainer:
        tokens = random_tokens(reference.config.vocab_size, rows, seq_len)
        assert_matches(trainer, reference, tokens, tolerance=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_matches(kind, tmp_path, small_blocks):
    check(random_reference(kind), tmp_path, rows=2)


@pytest.mark.parametrize("weights", ["packed", "separate", "baked"])
@pytest.mark.parametrize("plan", ["classic", "fused"])
def test_every_plan_matches(plan, weights, tmp_path, small_blocks):
    shape = {"hidden_size": 72, "intermediate_size": 172, "head_dim": 12}
    check(random_reference("qwen2", **shape), tmp_path, rows=2, plan=plan, weights=weights)


@pytest.mark.parametrize(("heads", "kv_heads"), [(12, 1), (20, 2), (12, 12), (12, 4)])
def test_heads_that_take_several_dispatches(heads, kv_heads, tmp_path, small_blocks):
    check(
        random_reference(
            num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=8, hidden_size=120
        ),
        tmp_path,
    )


def test_streaming_and_recomputation_change_no_gradient(tmp_path, small_blocks):
    reference, tokens, results = random_reference("gemma3_text"), random_tokens(320, 1, 150), []
    for options in ({}, {"weights": "streamed", "recompute": "on"}):
        with emulated(
            reference, tmp_path / str(len(results)), seq_len=150, lora_rank=4, **options
        ) as trainer:
            results.append(trainer.loss_and_grads(tokens))
    np.testing.assert_equal(*results)


def test_two_lanes_and_dw_on_the_device(tmp_path, small_blocks):
    check(random_reference("qwen3"), tmp_path, rows=2, lanes=2, dw_share=0.5)


@pytest.mark.parametrize("chip", ["m1", "m3", "m4"])
def test_each_chips_own_arithmetic(chip, tmp_path, small_blocks, exact_arithmetic):
    check(random_reference("qwen3"), tmp_path, chip=chip, tolerance=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_packed_examples_are_as_if_alone(kind, tmp_path, small_blocks):
    reference, tokens = random_reference(kind), random_tokens(320, 2, 160)
    examples = [
        each
        for row, lengths in zip(tokens, LENGTHS, strict=True)
        for each in np.split(row, np.cumsum(lengths))
    ]
    losses = [reference_loss(reference, each[None]) * (len(each) - 1) for each in examples if len(each) > 1]
    expected = sum(losses) / (SEGMENTS[:, 1:] == SEGMENTS[:, :-1]).sum()
    expected.backward()
    with emulated(reference, tmp_path, seq_len=160, batch_size=2) as trainer:
        loss, grads = trainer.loss_and_grads(tokens, segments=SEGMENTS)
    assert loss == pytest.approx(expected.item(), abs=2e-3)
    assert max(relative_errors(grads, gradients_of(reference)).values()) < usual_tolerance(reference)


@pytest.mark.parametrize(
    ("window", "example", "pairs"), [(256, 257, 20), (256, 64, 8), (40, 257, 14), (20, 257, 15), (20, 32, 8)]
)
def test_hidden_blocks_are_never_dispatched(window, example, pairs, tmp_path, small_blocks, monkeypatch):
    """Eight blocks of queries, against four of keys; against eight if the window is under one block."""
    settings = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": window}
    tokens, segments = random_tokens(320, 1, 256), np.arange(257)[None] // example
    started, start = [], Call.start
    monkeypatch.setattr(Call, "start", lambda call: (started.append(call.kernel.name), start(call)))
    with emulated(random_reference("gemma3_text", **settings), tmp_path, seq_len=256) as trainer:
        trainer.step(tokens, segments=segments)
        before = trainer.counters.dispatches
        started.clear()
        trainer.step(tokens, segments=segments)
        assert trainer.counters.dispatches - before == len(started)
    assert [started.count(f"attention_block{end}") for end in ("", "_backward_1", "_backward_2")] == [
        pairs
    ] * 3


def test_masks_stay_on_the_device_and_none_is_refilled_while_it_may_be_read(
    tmp_path, small_blocks, monkeypatch
):
    reference, tokens = random_reference(num_hidden_layers=2), random_tokens(320, 2, 160)
    # As late as a device may run a request, where the emulator runs it at once.
    monkeypatch.setattr(EmulatorRequest, "start", lambda request: None)
    monkeypatch.setattr(EmulatorRequest, "wait", EmulatorRequest.run)
    results, fills = [], []
    for kept in (2, 32):
        monkeypatch.setattr(blocked_attention, "KEPT_MASKS", kept)
        with emulated(reference, tmp_path / str(kept), seq_len=160, batch_size=2) as trainer:
            with mock.patch.object(native, "fill_mask", wraps=native.fill_mask) as fill:
                assert_matches(trainer, reference, tokens)
            fills.append(fill.call_count)
            reference.zero_grad()
            results.append(trainer.loss_and_grads(tokens, segments=SEGMENTS))
    np.testing.assert_equal(*results)
    assert fills[1] <= 6 < fills[0]


@pytest.mark.parametrize("chip", ["m1", "m4"])
@pytest.mark.parametrize("size", [2.0**-5, 2.0**9])
def test_values_of_any_size_neither_vanish_nor_overflow(size, chip, tmp_path, small_blocks, exact_arithmetic):
    reference = random_reference("qwen2")
    with torch.no_grad():
        for layer in reference.model.layers:
            layer.self_attn.v_proj.weight *= size
            layer.self_attn.v_proj.bias *= size
    check(reference, tmp_path, chip=chip, tolerance=0.05)


def test_an_overflow_is_reported_and_leaves_nothing_behind(tmp_path, small_blocks):
    reference, tokens = random_reference(), random_tokens(320, 1, 150)
    with emulated(reference, tmp_path, seq_len=150) as trainer:
        weights = [
            trainer.model.parameters[f"model.layers.0.{name}.weight"]
            for name in ("input_layernorm", "self_attn.v_proj")
        ]
        for factor in (2.0**10, 2.0**-10):
            for weight in weights:
                weight *= factor
            trainer.model.revision += 1
            if factor > 1:
                with pytest.raises(Error, match="layer 0 overflow"):
                    trainer.loss_and_grads(tokens)
        assert_matches(trainer, reference, tokens)


def test_the_dry_run_counts_what_a_step_does(tmp_path, small_blocks):
    tokens = random_tokens(320, 2, 150)
    with emulated(random_reference(), tmp_path, seq_len=150, batch_size=2) as trainer:
        trainer.step(tokens)
        before = replace(trainer.counters)
        trainer.step(tokens)
        estimate = CostModel(mil.chip("m4")).step(Spec.of(trainer.model.config, trainer.options))
        assert estimate.dispatches == trainer.counters.dispatches - before.dispatches
        assert estimate.staged_bytes == trainer.counters.staged_bytes - before.staged_bytes


def test_memory_grows_in_step_with_the_length():
    short, middle, long = (
        Budget(PRESETS["stories15m"], Storage()).estimate(Options(seq_len=length, lora_rank=8)).total
        for length in (4096, 8192, 12288)
    )
    assert long - middle == pytest.approx(middle - short, rel=0.05)


@pytest.mark.parametrize("segmented", [False, True])
@pytest.mark.parametrize("plan", ["classic", "fused"])
def test_qwen3_4b_at_8192_passes_the_rules_of_every_chip(plan, segmented):
    for kernel in Plan(Spec(QWEN3_4B, 1, 8192, plan, dw_share=1.0, segmented=segmented)).all_kernels():
        source = kernel.source()
        module = mil.parse(source.text)
        for chip in mil.CHIPS.values():
            assert mil.violations(module, source.blobs, chip) == [], (kernel.name, chip.name)


@pytest.mark.parametrize("weights", ["separate", "packed"])
@pytest.mark.parametrize(("rows", "seq_len", "cache"), [(1, 16384, 0), (2, 1025, 0), (1, 32, 65536)])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(64, 1, 64), (8, 2, 512), (32, 32, 128), (14, 2, 64)]
)
def test_blocks_of_any_heads_fit_m1(heads, kv_heads, size, rows, seq_len, cache, weights):
    config = replace(PRESETS["tiny"], num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=size)
    plan = Plan(Spec(config, rows, seq_len, weights=weights, cache=cache, backward=not cache))
    sources = [kernel.source() for kernel in plan.all_kernels() if "block" in kernel.name]
    assert len(sources) == (1 if cache else 3)
    for source in sources:
        assert mil.violations(mil.parse(source.text), source.blobs, mil.chip("m1")) == []


@pytest.mark.parametrize(
    ("spec", "way_out", "changes"),
    [
        (Spec(QWEN3_4B, 1, 8192, weights="packed"), 'weights="separate"', {"weights": "separate"}),
        (Spec(QWEN3_4B, 4, 8192), "a smaller batch_size", {"rows": 2}),
        (Spec(QWEN3_4B, 1, 16385), "seq_len=16384", {"seq_len": 16384}),
    ],
)
def test_what_m1_cannot_take_is_refused_with_a_way_out_that_works(spec, way_out, changes):
    with pytest.raises(Error, match=way_out):
        Plan(spec).check(mil.chip("m1"))
    Plan(replace(spec, **changes)).check(mil.chip("m1"))
