"""Experts load from each layout that others write, stay in their files, and export to what others read."""

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.experts import MIXTURES, clear_tokens, mixture
from support.export_models import byte_level_files, with_trained_adapter
from support.models import load_reference, reference_logits, saved_logits

import ane_train
from ane_train import formats
from ane_train.formats.io import tensor_file
from ane_train.model import mapped
from ane_train.model.quantized import arrays_of

QWEN, QWEN35, GEMMA = MIXTURES
KINDS = [QWEN, GEMMA, pytest.param(QWEN35, marks=pytest.mark.slow)]
STACK = "model.layers.1.mlp.experts.gate_up_proj"
NO_ROUNDED_ROOT = {GEMMA: {"hidden_size": 256}}  # mlx-lm rounds the root of Gemma's width.


def exported_base(kind, folder):
    model = load_reference(mixture(kind, **NO_ROUNDED_ROOT.get(kind, {})), folder / "in")
    model.tokenizer_files = byte_level_files()
    formats.export(model, folder / "base", allow="other-tokens")
    return folder / "base"


def saved_and_loaded(folder):
    """A model that knows its folder, so that peft names that as the base."""
    (reference := mixture(QWEN)).save_pretrained(folder)
    return type(reference).from_pretrained(folder)


@pytest.mark.parametrize("is_per_expert", [True, False])
def test_both_layouts_of_transformers_stay_in_their_file(is_per_expert, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "_LEAST_MAPPED_BYTES", 1)
    (reference := mixture(QWEN)).save_pretrained(tmp_path, save_original_format=is_per_expert)
    assert (STACK in load_file(tmp_path / "model.safetensors")) != is_per_expert
    model = ane_train.load(tmp_path)
    for name in model.config.network.stacks:
        stack = model.parameters[name]
        assert all(map(mapped.is_mapped, arrays_of(stack)))
        expected = reference.get_parameter(name).detach().numpy()
        np.testing.assert_array_equal(stack, expected)
        np.testing.assert_array_equal(stack[3:5], expected[3:5])
        np.testing.assert_array_equal(stack[-1], expected[-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda all, name: all.pop(name), f"tensors of {STACK} do not make 11 experts"),
        (lambda all, name: all.update({name: all[name][:5]}), f"tensors of {STACK} do not make 11 experts"),
        (lambda all, name: all.update({name.replace(".4.", ".11."): all[name]}), "do not make 11 experts"),
        (lambda all, name: all.update({name: all[name][0]}), r"experts\.4\.up_proj\.weight is \[128\]"),
        (lambda all, name: all[name].fill(np.nan), r"experts\.4\.up_proj\.weight"),
    ],
    ids=["missing", "short", "spare", "flat", "not finite"],
)
def test_a_damaged_expert_is_named(change, message, tmp_path):
    mixture(QWEN).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    change(tensors, "model.layers.1.mlp.experts.4.up_proj.weight")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ane_train.Error, match=message):
        ane_train.load(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_mlx_lm_and_we_agree_on_its_4_bit_checkpoint_with_our_adapter(kind, tmp_path, monkeypatch):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    monkeypatch.setattr(tensor_file, "_LEAST_MAPPED_BYTES", 1)
    mlx_lm.convert(str(exported_base(kind, tmp_path)), str(tmp_path / "4"), quantize=True, dtype="float32")
    model = with_trained_adapter(ane_train.load(tmp_path / "4"), targets=("all-linear", "experts"))
    assert all(mapped.is_mapped(arrays_of(model.parameters[name])[0]) for name in model.config.network.stacks)
    for format in ("hf", "mlx"):
        formats.export(model, tmp_path / format, format, "fp32", allow="other-tokens")
    merged = type(mixture(kind)).from_pretrained(tmp_path / "hf")
    tokens = clear_tokens(merged, 1, 20)
    in_mlx, _ = mlx_lm.load(str(tmp_path / "4"), adapter_path=str(tmp_path / "mlx"))
    theirs = np.array(in_mlx(mx.array(tokens[:, :-1])))
    np.testing.assert_allclose(theirs, reference_logits(merged, tokens[:, :-1]), atol=1e-3)
    with ane_train.Trainer(
        again := ane_train.load(tmp_path / "mlx"), device="emulator", seq_len=20
    ) as trainer:
        expected = torch.log_softmax(torch.from_numpy(theirs), -1)[0, range(20), tokens[0, 1:]]
        np.testing.assert_allclose(trainer.logprobs(tokens)[0], expected, atol=0.02)
    np.testing.assert_equal(again.adapter.parameters, model.adapter.parameters)


def test_an_adapter_that_peft_put_on_the_experts_loads_and_merges(tmp_path):
    reference = saved_and_loaded(tmp_path / "base")
    stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = peft.LoraConfig(
        r=2, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False
    )
    torch.manual_seed(0)
    (adapted := peft.get_peft_model(reference, settings)).save_pretrained(tmp_path / "adapter")
    model = ane_train.load(tmp_path / "adapter")
    model.save(tmp_path / "merged")
    tokens = clear_tokens(adapted, 1, 20)[:, :-1]
    np.testing.assert_allclose(
        saved_logits(tmp_path / "merged", tokens), reference_logits(adapted, tokens), atol=1e-4
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [(["mlp.experts.down_proj"], "both stacks of experts"), (["mlp.gate.weight"], "LoRA on gate is not")],
)
def test_peft_on_one_stack_or_on_the_router_is_refused(parameters, message, tmp_path):
    reference = saved_and_loaded(tmp_path / "base")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=parameters)
    peft.get_peft_model(reference, settings).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ane_train.Error, match=message):
        ane_train.load(tmp_path / "adapter")


def test_an_adapter_of_mlx_lm_whose_gate_has_its_own_a_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = with_trained_adapter(load_reference(mixture(QWEN), tmp_path / "base"), targets="experts")
    formats.export(model, tmp_path / "mlx", "mlx")
    tensors = load_file(tmp_path / "mlx/adapters.safetensors")
    tensors["model.layers.0.mlp.switch_mlp.up_proj.lora_a"] += 1
    save_file(tensors, tmp_path / "mlx/adapters.safetensors")
    with pytest.raises(ane_train.Error, match=r"one A for gate_proj and up_proj; merge it with mlx_lm\.fuse"):
        ane_train.load(tmp_path / "mlx")


@pytest.mark.parametrize(
    "kind", [GEMMA, *(pytest.param(each, marks=pytest.mark.slow) for each in (QWEN, QWEN35))]
)
def test_mlx_lm_runs_an_export_in_4_bits_with_the_weights_that_we_read_from_it(kind, tmp_path):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    model = ane_train.load(exported_base(kind, tmp_path))
    formats.export(model, tmp_path / "4", "hf", "fp32", quantize="int4", allow="other-tokens")
    rounded = ane_train.load(tmp_path / "4")
    for name in model.config.network.stacks:
        error = np.asarray(rounded.parameters[name]) - np.asarray(model.parameters[name])
        assert 0.05 < error.std() / np.asarray(model.parameters[name]).std() < 0.12
    rounded.save(tmp_path / "floats", allow="other-tokens")
    tokens = clear_tokens(type(mixture(kind)).from_pretrained(tmp_path / "floats"), 1, 20)[:, :-1]
    theirs = np.array(mlx_lm.load(str(tmp_path / "4"))[0](mx.array(tokens)))
    np.testing.assert_allclose(theirs, saved_logits(tmp_path / "floats", tokens), atol=1e-3)
