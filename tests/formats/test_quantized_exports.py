"""mlx-lm and llama.cpp compute from an export in 4 or 8 bits what its scoring took it to be."""

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import torch
from support.export_models import WORLD_TEXT, byte_level_files, small_model, with_trained_adapter
from support.gguf_programs import FOR_LLAMA_CPP, llama_logits
from support.models import KINDS, load_reference, random_reference, saved_logits

import ane_train
from ane_train import Error, formats
from ane_train.data import Tokenizer
from ane_train.formats import codes
from ane_train.formats.codes import Codes
from ane_train.formats.gguf import blocks, writer
from ane_train.model import mapped
from ane_train.model.quantized import QuantizedWeight, quantize

PROMPT = WORLD_TEXT[:20]
WIDE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 8, "head_dim": 16}
HALF = np.dtype(np.float16)


def tuned(kind, folder, bits=4, **settings):
    model = load_reference(random_reference(kind, **WIDE | settings).to(torch.float16), folder)
    model.tokenizer_files = byte_level_files()
    with_trained_adapter(model, deviation=0.01).adapter.base_bits = bits
    return model


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("is_stochastic", [False, True])
def test_mlx_reads_the_codes(bits, is_stochastic):
    random = np.random.default_rng(bits)
    values = random.normal(size=(5, 128)).astype(np.float32)
    values[0, :64] = 0
    chance = random.random(values.shape, np.float32) if is_stochastic else None
    weight = codes.rounded(values, Codes(bits, 64), np.dtype(np.float32), chance)
    theirs = mx.dequantize(*map(mx.array, (weight.codes, weight.scales, weight.biases)), 64, bits)
    steps = np.repeat(np.abs(weight.scales), 64, axis=1)
    assert (np.abs(np.array(theirs) - values) <= steps * 1.001).all()
    regrown = codes.unpack(weight) * np.repeat(weight.scales, 64, axis=1) + np.repeat(
        weight.biases, 64, axis=1
    )
    np.testing.assert_allclose(regrown, theirs, atol=1e-6)


@pytest.mark.parametrize("kind", blocks.TYPES, ids=blocks.TYPES.values())
def test_gguf_reads_the_blocks(kind):
    values = np.random.default_rng(0).normal(size=(5, 96)).astype(np.float32)
    weight = codes.rounded(values, kind, HALF, None)
    stored = blocks.encoded(weight).reshape(5, -1)
    theirs = gguf.dequantize(stored, gguf.GGMLQuantizationType[blocks.TYPES[kind]])
    np.testing.assert_allclose(theirs, np.asarray(weight), atol=1e-6)
    assert relative_error(theirs, values) < 1.6 / 2**kind.bits


@pytest.mark.parametrize(
    "kind", [Codes(4, 64), Codes(4, 32), Codes(5, 32), Codes(6, 64), Codes(8, 64)], ids=str
)
def test_a_change_far_below_a_step_is_kept_on_the_bases_grid(kind):
    random = np.random.default_rng(0)
    base = quantize(random.normal(size=(1024, 1024)).astype(np.float16), 4)
    before, chance = np.asarray(base), random.random(base.shape, np.float32)
    assert np.array_equal(np.asarray(codes.rounded_on_grid(before, base, kind, HALF, chance)), before)
    change = random.normal(0, 0.01, base.shape).astype(np.float32)
    change[0] *= 300  # It outgrows the grid.
    after = np.asarray(codes.rounded_on_grid(before + change, base, kind, HALF, chance))
    assert np.vdot((after - before)[1:], change[1:]) / np.vdot(change[1:], change[1:]) == pytest.approx(
        1, 0.04
    )
    assert relative_error(after[0], before[0] + change[0]) < 2.5 / 2**kind.bits


def in_mlx_lm(folder, ids):
    loaded, _ = mlx_lm.load(str(folder))
    loaded.set_dtype(mx.float32)
    return np.array(loaded(mx.array([ids])))[0, -1]


def by_default(kinds):
    return [kind if kind in kinds else pytest.param(kind, marks=pytest.mark.slow) for kind in KINDS]


@pytest.mark.parametrize("kind", by_default(["llama", "qwen3_5_text", "gpt2"]))
def test_mlx_lm_and_we_load_every_family(kind, tmp_path):
    model = tuned(kind, tmp_path / "base")
    formats.export(model, tmp_path / "out", quantize="int4", allow="other-tokens")
    ids = Tokenizer(model.tokenizer_files).encode(PROMPT)
    (loaded := ane_train.load(tmp_path / "out")).save(tmp_path / "floats", allow="other-tokens")
    assert kind == "gpt2" or any(isinstance(each, QuantizedWeight) for each in loaded.parameters.values())
    # mlx-lm computes some families in its own way, so it is its own reference.
    assert relative_error(in_mlx_lm(tmp_path / "out", ids), in_mlx_lm(tmp_path / "floats", ids)) < 2e-3


@pytest.mark.parametrize("kind", by_default(["llama", "qwen3_5_text", "gpt2"]))
def test_llama_cpp_computes_what_was_scored(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_VALUES", 5000)
    model = tuned(kind, tmp_path / "base", **FOR_LLAMA_CPP.get(kind, {}))
    write = writer.write_model

    def write_and_save(rounded, *rest):
        write(rounded, *rest)
        rounded.as_model(tmp_path / "scored.safetensors").save(tmp_path / "scored")

    monkeypatch.setattr(writer, "write_model", write_and_save)
    formats.export(model, tmp_path / "out", "gguf", quantize="int4", allow=["other-tokens", "no-template"])
    expected = saved_logits(tmp_path / "scored", [Tokenizer(model.tokenizer_files).encode(PROMPT)])[0, -1]
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    assert "Q4_1" in {tensor.tensor_type.name for tensor in tensors}
    # It also rounds the input of each product to 8 bits.
    assert relative_error(llama_logits(tmp_path / "out", PROMPT), expected) < 8 / 127


@pytest.mark.parametrize(("size", "bits"), [("int4", 4), ("int8", 8)])
def test_a_model_with_no_fine_tune_is_rounded_as_mlx_lm_converts_it(size, bits, tmp_path):
    model = load_reference(random_reference(**WIDE).to(torch.bfloat16), tmp_path / "base")
    model.tokenizer_files = byte_level_files()
    formats.export(model, tmp_path / "out", quantize=size)
    ours = mx.load(str(tmp_path / "out/model.safetensors"))
    for name, weight in mx.load(str(tmp_path / "base/model.safetensors")).items():
        theirs = mx.quantize(weight, 64, bits) if weight.ndim == 2 else [weight]
        parts = (name, name.replace("weight", "scales"), name.replace("weight", "biases"))
        assert all(mx.array_equal(ours[part], each) for part, each in zip(parts, theirs, strict=False))


def test_a_quantised_model_keeps_its_very_weights_in_gguf(tmp_path):
    formats.export(
        small_model(byte_level_files(), hidden_size=64), tmp_path / "mlx", "hf", "fp16", quantize="int4"
    )
    model = ane_train.load(tmp_path / "mlx")
    formats.export(model, tmp_path / "gguf", "gguf", quantize="int4")
    (tensor,) = (
        each for each in gguf.GGUFReader(tmp_path / "gguf/model.gguf").tensors if "ffn_up" in each.name
    )
    expected = np.asarray(model.parameters["model.layers.0.mlp.up_proj.weight"])
    assert np.array_equal(gguf.dequantize(tensor.data, tensor.tensor_type), expected)


@pytest.mark.parametrize(
    ("format", "dtype", "size", "message"),
    [
        ("hf", None, "int3", "int4 or int8, not 'int3'"),
        ("peft", None, "int4", "in the format hf or gguf"),
        ("gguf", "bf16", "int4", "leave --dtype out"),
    ],
)
def test_what_cannot_be_quantised_is_refused(format, dtype, size, message, tmp_path):
    with pytest.raises(Error, match=message):
        formats.export(ane_train.load("tiny"), tmp_path, format, dtype, quantize=size)
