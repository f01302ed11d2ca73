"""Every family with every way of running it, against transformers, peft and mlx-lm.

Each family takes a few rows of each table, so that each row meets several families. The whole cross is slow.
"""

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from support.export_models import byte_level_files, with_trained_adapter
from support.generation import assert_greedy, model_pair, random_ids
from support.gradients import assert_matches, random_tokens, reference_loss, relative_errors, usual_tolerance
from support.models import KINDS, load_reference, random_reference, reference_logits, saved_logits
from transformers.pytorch_utils import Conv1D

import ane_train
from ane_train import formats
from ane_train.data import Batch
from ane_train.model import ModelConfig
from ane_train.model.quantized import first_part, quantize_parameters

TRAINING = [
    {"plan": "fused", "weights": "separate", "chip": "m1", "lanes": 2},
    {"plan": "classic", "weights": "packed", "chip": "m4"},
    {"plan": "fused", "weights": "baked", "chip": "m3", "dw_share": 0.5, "classifier_share": 0.5},
    {"plan": "classic", "weights": "separate", "chip": "m5", "dw_share": 1.0, "recompute": "on"},
    {"plan": "fused", "weights": "packed", "chip": "m2"},
    {"plan": "classic", "weights": "baked", "chip": "m6"},
]
LORA = [
    {"plan": "fused", "weights": "separate", "chip": "m4"},
    {"plan": "classic", "weights": "baked", "chip": "m1"},
    {"plan": "fused", "weights": "packed", "chip": "m3"},
]
GENERATION = [
    {"prefill": "gpu"},
    {"weights": "packed", "chip": "m1"},
    {"weights": "baked", "plan": "classic", "chip": "m3"},
]
WIDE = {"phi3": {"num_attention_heads": 12}}  # Its heads must fill the width.
TOKENS = random_tokens(320, 2, 70)


def cross(rows, each=1, always=0):
    """In the default tests, a family takes the first `always` rows and `each` of the others."""
    cases = []
    for number, kind in enumerate(KINDS):
        for index, row in enumerate(rows):
            is_quick = index < always or (index - always - number * each) % (len(rows) - always) < each
            name = "-".join(map(str, [kind, *row.values()]))
            cases.append(pytest.param(kind, row, id=name, marks=() if is_quick else pytest.mark.slow))
    return pytest.mark.parametrize(("kind", "options"), cases)


def trainer_of(model, options):
    return ane_train.Trainer(model, device="emulator", seq_len=70, batch_size=2, **options)


def tolerance(reference, options):
    return 0.02 if options.get("chip") in ("m1", "m3") else usual_tolerance(reference)


def adapted_pair(kind, folder, **placement):
    """Our model with an adapter on its default targets, and what peft makes of its export."""
    reference = random_reference(kind)
    model = with_trained_adapter(load_reference(reference, folder / "base"), rank=4, alpha=12, **placement)
    formats.export(model, folder / "adapter", "peft")
    return model, PeftModel.from_pretrained(reference, folder / "adapter", is_trainable=True)


@cross(TRAINING, each=2)
def test_full_training_matches_transformers(kind, options, tmp_path):
    reference = random_reference(kind)
    with trainer_of(load_reference(reference, tmp_path), options) as trainer:
        assert_matches(trainer, reference, TOKENS, tolerance=tolerance(reference, options))


@pytest.mark.parametrize(
    ("factor", "options", "bound"),
    [
        (0.07, {"chip": "m4"}, 0.02),
        (0.07, {"chip": "m1", "dw_share": 1.0}, 0.05),
        (1000, {"chip": "m4", "dw_share": 1.0}, 0.02),
    ],
    ids=str,
)
def test_branches_with_no_norm_take_a_small_or_a_large_residual(factor, options, bound, tmp_path):
    reference = random_reference("olmo3")
    reference.get_input_embeddings().weight.data *= factor
    with trainer_of(load_reference(reference, tmp_path), options) as trainer:
        assert_matches(trainer, reference, TOKENS, tolerance=bound)


@cross(LORA)
def test_lora_adapts_every_projection_and_matches_peft(kind, options, tmp_path):
    model, adapted = adapted_pair(kind, tmp_path)
    left = [name for name, each in adapted.named_modules() if type(each) in (torch.nn.Linear, Conv1D)]
    in_layers = [name for name in left if model.config.network.layer_prefix in name]
    in_layers = [name for name in in_layers if not name.endswith("shared_expert_gate")]
    assert in_layers and [name for name in in_layers if not name.endswith(("base_layer", "default"))] == []
    with trainer_of(model, options) as trainer:
        assert_matches(trainer, adapted, TOKENS, tolerance=tolerance(adapted, options))


@pytest.mark.parametrize("kind", KINDS)
def test_streaming_recomputation_packing_and_blocks_change_nothing_together(kind, tmp_path, request):
    """On 4-bit weights, against the same rounded weights held whole, with a row for each example."""
    reference = random_reference(kind, hidden_size=192, intermediate_size=64, **WIDE.get(kind, {}))
    small, plain = (with_trained_adapter(load_reference(reference, tmp_path / name)) for name in "ab")
    quantize_parameters(small.parameters, 4)
    plain.parameters = {name: np.asarray(weight, np.float32) for name, weight in small.parameters.items()}
    with trainer_of(plain, {}) as trainer:
        expected_loss, expected = trainer.loss_and_grads(TOKENS)
    request.getfixturevalue("small_blocks")
    options = {"weights": "streamed", "recompute": "on", "seq_len": 141, "device": "emulator"}
    with ane_train.Trainer(small, **options) as trainer:
        loss, gradients = trainer.loss_and_grads(TOKENS.reshape(1, -1), segments=np.arange(142)[None] // 71)
    assert loss == pytest.approx(expected_loss, abs=2e-3)
    assert max(relative_errors(gradients, expected).values()) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_folded_steps_are_single_steps(kind, tmp_path):
    reference, batches = random_reference(kind), [Batch(row[None], None) for row in TOKENS]
    model, gradients = load_reference(reference, tmp_path), {}
    for fold in (1, 2):
        with ane_train.Trainer(model, device="emulator", seq_len=70, accum=3, fold=fold) as trainer:
            losses = [trainer.step(each, ahead=batches[n + 1 :]) for n, each in enumerate(batches)]
            flat = trainer.state().arrays["gradient"]
            gradients[fold] = {name: flat[span].copy() for name, span in model.trainable().spans.items()}
            assert trainer.device_model.plan.spec.rows == fold
    assert losses == pytest.approx([reference_loss(reference, row[None]).item() for row in TOKENS], abs=2e-3)
    assert max(relative_errors(gradients[2], gradients[1]).values()) < 0.01


@cross(GENERATION, always=1)
def test_greedy_text_is_that_of_transformers(kind, options):
    reference, model = model_pair(kind, tie_word_embeddings=False)
    with ane_train.Generator(model, device="emulator", **options) as generator:
        list(generator.tokens(random_ids(9, seed=1), max_tokens=2))  # which must leave no trace
        tokens = list(generator.tokens(prompt := random_ids(41), max_tokens=32))
    assert len(set(tokens)) > 2
    assert_greedy(reference, prompt, tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_is_the_same_model(kind, tmp_path):
    reference = random_reference(kind)
    model = load_reference(reference, tmp_path / "in")
    model.save(tmp_path / "out")
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", TOKENS), reference_logits(reference, TOKENS))
    again = ane_train.load(tmp_path / "out").config
    assert again == model.config == ModelConfig.from_json(model.config.to_json())


FOR_MLX_LM = {
    "qwen2": {"head_dim": 16},  # It assumes that the heads fill the width,
    "granite": {"head_dim": 16},
    "gemma3_text": {"hidden_size": 144},  # rounds the root of the width to bf16,
    "mistral": {"sliding_window": None},  # ignores this window,
    "phi3": {"original_max_position_embeddings": 32},  # and always takes LongRoPE's long factors.
    "lfm2": {"head_dim": 16},
}
FOR_QUANTIZING = {
    "gemma4_text": {"hidden_size_per_layer_input": 32},
    "qwen2": FOR_MLX_LM["qwen2"],
    "lfm2": FOR_MLX_LM["lfm2"],
    "granite": {"hidden_size": 192, "intermediate_size": 128},
    "qwen3_moe": {"hidden_size": 128},
    "qwen3_5_moe_text": {"hidden_size": 128},
}
IN_8_BITS = {"granite": ("o_proj.weight", "down_proj.weight", "lm_head.weight")}  # in groups of 64


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_text_from_a_streamed_4_bit_checkpoint_that_mlx_lm_made(kind, tmp_path):
    mlx_lm = pytest.importorskip("mlx_lm")
    settings = FOR_QUANTIZING.get(kind, {})
    is_tied = kind in ("gpt2", "lfm2")  # as mlx-lm ties these
    reference = random_reference(kind, tie_word_embeddings=is_tied, **settings)
    if kind == "lfm2":  # or each token would predict itself
        reference.model.embedding_norm.weight.data[::2] *= -1
    model = load_reference(reference, tmp_path / "in")
    model.tokenizer_files = byte_level_files()
    formats.export(model, tmp_path / "floats", allow="other-tokens")
    mlx_lm.convert(
        str(tmp_path / "floats"), str(tmp_path / "mlx"), quantize=True, q_group_size=32, dtype="float32"
    )
    model = ane_train.load(tmp_path / "mlx")
    for name, weight in reference.named_parameters():
        if weight.ndim == 2 or name in model.config.network.stacks:
            bits = 8 if name.endswith(IN_8_BITS.get(kind, ("gate.weight",) * ("moe" in kind))) else 4
            assert name in model.config.network.transposed or first_part(model.parameters[name]).bits == bits
            weight.data = torch.from_numpy(np.asarray(model.parameters[name]))
    model.tokenizer_files = {}  # or its end of text would stop the reply
    with ane_train.Generator(model, device="emulator", weights="streamed") as generator:
        tokens = list(generator.tokens(prompt := random_ids(41, seed=1), max_tokens=32))
    assert len(tokens) == 32 and len(set(tokens)) > 2
    assert_greedy(reference, prompt, tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_other_programs_load_an_exported_adapter_on_an_exported_base(kind, tmp_path, monkeypatch):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    model = load_reference(random_reference(kind, **FOR_MLX_LM.get(kind, {})), tmp_path / "in")
    model.tokenizer_files = byte_level_files()
    formats.export(model, tmp_path / "base", allow="other-tokens")
    model = with_trained_adapter(ane_train.load(tmp_path / "base"))
    for format in ("hf", "peft", "mlx"):
        formats.export(model, tmp_path / format, format, allow="other-tokens")
    expected = saved_logits(tmp_path / "hf", TOKENS)
    in_mlx, _ = mlx_lm.load(str(tmp_path / "base"), adapter_path=str(tmp_path / "mlx"))
    np.testing.assert_allclose(np.array(in_mlx(mx.array(TOKENS))), expected, atol=1e-3)
    monkeypatch.chdir(tmp_path)
    in_peft = AutoPeftModelForCausalLM.from_pretrained("peft")
    np.testing.assert_allclose(reference_logits(in_peft, TOKENS), expected, atol=1e-3)
    for format in ("peft", "mlx"):
        np.testing.assert_equal(
            ane_train.load(tmp_path / format).adapter.parameters, model.adapter.parameters
        )
