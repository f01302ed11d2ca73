"""Losses and gradients on the GPU's path, alone and beside the emulator, against transformers and peft."""

import ml_dtypes
import numpy as np
import pytest
import torch
from peft import PeftModel
from support.export_models import with_trained_adapter
from support.gradients import assert_matches, gradients_of, random_tokens, reference_loss, relative_errors
from support.models import KINDS, load_reference, random_reference
from support.token_rows import in_peft, tokens_with_rows, with_rows

import ane_train
from ane_train import formats
from ane_train.data import Batch
from ane_train.gpu import matrices, passes, recurrent, sequences
from ane_train.model.quantized import QuantizedWeight, quantize_parameters

LENGTH = 40
TOKENS = random_tokens(320, 4, LENGTH)
SEGMENTS = np.array([np.searchsorted(cuts, np.arange(LENGTH + 1)) for cuts in ([9, 30], [], [2, 17], [21])])
# The rows have 2 to 38 targets, and the GPU's end before the rows do.
MASK = np.random.default_rng(0).random((4, LENGTH)) < np.array([[1.0], [0.05], [0.6], [0.3]])
MASK[2:, -5:], MASK[1, [7, 30]] = False, True
MASK &= SEGMENTS[:, 1:] == SEGMENTS[:, :-1]

UNITS = {
    "gpu": {"device": "gpu"},
    "quarter": {"device": "emulator", "gpu_share": 0.25},
    "half": {"device": "emulator", "gpu_share": 0.5},
}
WAYS = ("full", "lora16", "lora4")
GROUPED = {"hidden_size": 192, "intermediate_size": 64}
OVER_1_PERCENT = [
    ("qwen3_5_text", "lora16", "quarter"),
    ("qwen3_5_text", "lora16", "half"),
    ("qwen3_5_text", "lora4", "quarter"),
    ("qwen3_5_moe_text", "full", "quarter"),
    ("qwen3_5_moe_text", "full", "half"),
    ("qwen3_5_moe_text", "lora16", "quarter"),
    ("gemma4_text", "lora4", "quarter"),
]
"""The device's fp16 puts these over the aim, as it does with no GPU beside it."""


def every_case():
    """In the default tests, a family takes one way on the GPU alone, and one way to share."""
    for number, kind in enumerate(KINDS):
        for index, (unit, way) in enumerate((unit, way) for unit in UNITS for way in WAYS):
            is_quick = index in (number % 3, 3 + number % 6)
            marks = [] if is_quick else [pytest.mark.slow]
            if (kind, way, unit) in OVER_1_PERCENT:
                marks.append(pytest.mark.xfail(raises=AssertionError, reason="the device rounds to fp16"))
            yield pytest.param(kind, way, unit, marks=marks)


def model_and_reference(kind, way, folder):
    shape = GROUPED | ({"num_attention_heads": 12} if kind == "phi3" else {}) if way == "lora4" else {}
    reference = random_reference(kind, **shape)
    model = load_reference(reference, folder / "base")
    if way == "full":
        return model, reference
    formats.export(with_trained_adapter(model, rank=4, alpha=12), folder / "adapter", "peft")
    model.parameters = {name: each.astype(ml_dtypes.bfloat16) for name, each in model.parameters.items()}
    if way == "lora4":
        quantize_parameters(model.parameters, 4, but_for=model.config.network.never_quantized)
        assert sum(isinstance(each, QuantizedWeight) for each in model.parameters.values()) > 4
    rounded = {name: torch.from_numpy(np.array(each, np.float32)) for name, each in model.parameters.items()}
    assert not reference.load_state_dict(rounded, strict=False).unexpected_keys
    return model, PeftModel.from_pretrained(reference, folder / "adapter", is_trainable=True)


def unpacked_loss_and_grads(reference):
    """Runs each example by itself."""
    total = 0
    for tokens, mask, segments in zip(TOKENS, MASK, SEGMENTS, strict=True):
        for own in (np.flatnonzero(segments == each) for each in np.unique(segments)):
            if count := mask[own[:-1]].sum():
                total += count * reference_loss(reference, tokens[None, own], mask[None, own[:-1]])
    (loss := total / MASK.sum()).backward()
    return loss.item(), gradients_of(reference)


@pytest.mark.parametrize(("kind", "way", "unit"), list(every_case()))
def test_packed_rows_with_unequal_targets(kind, way, unit, tmp_path):
    model, reference = model_and_reference(kind, way, tmp_path)
    with ane_train.Trainer(model, seq_len=LENGTH, batch_size=4, **UNITS[unit]) as trainer:
        loss, gradients = trainer.loss_and_grads(TOKENS, MASK, SEGMENTS)
        total, count = trainer.evaluate(TOKENS, MASK, SEGMENTS)
    expected_loss, expected = unpacked_loss_and_grads(reference)
    assert [loss, total / count] == pytest.approx([expected_loss] * 2, abs=2e-3)
    errors = relative_errors(gradients, expected)
    assert {name: error for name, error in errors.items() if not error < 0.01} == {}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "way", "unit"), OVER_1_PERCENT)
def test_where_fp16_misses_the_aim_sharing_adds_nothing_to_its_error(kind, way, unit, tmp_path):
    model, reference = model_and_reference(kind, way, tmp_path)
    expected, worst = unpacked_loss_and_grads(reference)[1], []
    for options in (UNITS[unit], {"device": "emulator"}):
        with ane_train.Trainer(model, seq_len=LENGTH, batch_size=4, **options) as trainer:
            worst.append(
                max(relative_errors(trainer.loss_and_grads(TOKENS, MASK, SEGMENTS)[1], expected).values())
            )
    assert worst[0] < 1.1 * worst[1]


@pytest.mark.parametrize(
    ("kind", "way"),
    [("gemma4_text", "lora16"), ("qwen3_5_text", "full"), ("gpt2", "lora16"), ("gpt2", "lora4")],
)
def test_work_in_small_pieces_and_recomputed_gives_the_same(kind, way, tmp_path, monkeypatch):
    monkeypatch.setattr(sequences, "QUERY_BLOCK", 12)
    monkeypatch.setattr(recurrent, "CHUNK", 16)
    monkeypatch.setattr(passes, "MOST_LOGITS", 1)
    monkeypatch.setattr(matrices, "MOST_FLOPS", 2e6)
    monkeypatch.setattr(matrices, "MOST_WIDENED", 5000)
    model, reference = model_and_reference(kind, way, tmp_path)
    with ane_train.Trainer(model, seq_len=LENGTH, batch_size=4, device="gpu", recompute="on") as trainer:
        _, gradients = trainer.loss_and_grads(TOKENS, MASK, SEGMENTS)
        assert max(relative_errors(gradients, unpacked_loss_and_grads(reference)[1]).values()) < 1e-3
        assert_matches(trainer, reference, TOKENS, tolerance=1e-3)


@pytest.mark.parametrize("kind", ["llama", "gemma4_text"])
def test_an_adapter_on_the_last_layers_only(kind, tmp_path):
    reference = random_reference(kind)
    model = with_trained_adapter(load_reference(reference, tmp_path / "base"), last_layers=1)
    formats.export(model, tmp_path / "adapter", "peft")
    adapted = PeftModel.from_pretrained(reference, tmp_path / "adapter", is_trainable=True)
    with ane_train.Trainer(model, seq_len=LENGTH, batch_size=4, device="gpu") as trainer:
        assert_matches(trainer, adapted, TOKENS, tolerance=0.01)


@pytest.mark.parametrize(("kind", "unit"), [("llama", "gpu"), ("llama3", "gpu"), ("llama3", "half")])
def test_trained_rows_of_the_embedding(kind, unit, tmp_path):
    reference, model = with_rows(tmp_path, kind)
    with ane_train.Trainer(model, seq_len=32, batch_size=2, **UNITS[unit]) as trainer:
        assert_matches(trainer, in_peft(reference, model), tokens_with_rows(), tolerance=0.01)


@pytest.mark.parametrize("has_rows", [False, True])
def test_a_compact_vocabulary_gives_what_the_emulator_gives(has_rows, tmp_path):
    tokens, results = tokens_with_rows() if has_rows else TOKENS[:2, :33], []
    for device in ("gpu", "emulator"):
        folder = tmp_path / device
        model = with_rows(folder, "llama3")[1] if has_rows else load_reference(random_reference(), folder)
        options = {"seq_len": 32, "batch_size": 2, "compact_vocab": True, "vocabulary": np.unique(tokens)}
        with ane_train.Trainer(model, device=device, **options) as trainer:
            results.append(trainer.loss_and_grads(tokens))
    assert results[0][0] == pytest.approx(results[1][0], abs=2e-3)
    assert max(relative_errors(results[0][1], results[1][1]).values()) < 0.01


@pytest.mark.parametrize("unit", ["gpu", "half"])
def test_dpo_matches_its_formula_in_peft(unit, tmp_path):
    model, reference = model_and_reference("qwen3", "lora16", tmp_path)

    def replies():
        tokens = torch.as_tensor(TOKENS)
        logprobs = reference(tokens[:, :-1]).logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
        return (logprobs * torch.as_tensor(MASK)).sum(1)

    with torch.no_grad(), reference.disable_adapter():
        of_base = replies()
    rewards = 0.1 * (replies() - of_base)
    (expected := -torch.nn.functional.logsigmoid(rewards[::2] - rewards[1::2]).mean()).backward()
    with ane_train.Trainer(model, seq_len=LENGTH, batch_size=4, **UNITS[unit]) as trainer:
        batch = Batch(TOKENS, MASK, paired=True)
        given = (trainer.logprobs(batch, adapter=False)).sum(1, dtype=np.float64)
        loss, gradients = trainer.loss_and_grads(Batch(TOKENS, MASK, paired=True, reference=given))
    assert loss == pytest.approx(expected.item(), abs=2e-3)
    assert max(relative_errors(gradients, gradients_of(reference)).values()) < 0.01


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_updates_follow_the_emulator(optimizer, tmp_path):
    reference, losses = random_reference("qwen2"), {}
    options = {
        "seq_len": LENGTH,
        "batch_size": 4,
        "accum": 2,
        "lr": 2e-3,
        "warmup": 0,
        "optimizer": optimizer,
    }
    for name, unit in (UNITS | {"emulator": {"device": "emulator"}}).items():
        with ane_train.Trainer(load_reference(reference, tmp_path / name), **options, **unit) as trainer:
            losses[name] = [trainer.step(TOKENS) for _ in range(7)]
    assert losses["emulator"][-1] < losses["emulator"][0] - 0.5
    for name in UNITS:
        assert losses[name] == pytest.approx(losses["emulator"], abs=0.01)
