import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.export_models import byte_level_files, small_model, with_trained_adapter
from support.models import load_reference, random_reference

import ane_train
from ane_train import Error, formats
from ane_train.cli.main import main
from ane_train.model import mapped
from ane_train.model.vocabulary import train_rows

TORCH_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize(
    ("format", "file"), [("hf", "model"), ("peft", "adapter_model"), ("mlx", "adapters")]
)
def test_an_export_is_the_fp32_one_as_pytorch_rounds_it(format, file, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_VALUES", 200)
    model = with_trained_adapter(small_model({}))
    formats.export(model, tmp_path / "exact", format)
    formats.export(model, tmp_path / "rounded", format, dtype)
    exact, rounded = (load_file(tmp_path / name / f"{file}.safetensors") for name in ("exact", "rounded"))
    assert {tensor.dtype for tensor in exact.values()} == {torch.float32}
    expected = {name: tensor.to(TORCH_TYPES[dtype]) for name, tensor in exact.items()}
    torch.testing.assert_close(rounded, expected, rtol=0, atol=0)


def test_transformers_loads_the_type_that_was_asked_for(tmp_path):
    assert main(["export", "tiny", "--to", str(tmp_path), "--dtype", "bf16"]) == 0
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="auto").dtype == torch.bfloat16


@pytest.mark.parametrize(("dtype", "deviation"), [("bf16", 0.002), ("fp16", 0.0005)])
def test_a_change_that_the_nearest_value_would_undo_is_kept(dtype, deviation, tmp_path):
    model = load_reference(random_reference().to(torch.bfloat16), tmp_path / "base")
    with_trained_adapter(model, deviation=deviation).save(tmp_path / "exact")
    kept = formats.export(model, tmp_path / "rounded", "hf", dtype)
    base, exact, rounded = (
        torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()
        for tensors in (
            load_file(tmp_path / each / "model.safetensors") for each in ("base", "exact", "rounded")
        )
    )

    def share(weights):
        return float((weights - base).dot(exact - base) / (exact - base).square().sum())

    assert share(exact.to(TORCH_TYPES[dtype])) < 0.6
    assert share(rounded) == pytest.approx(1, abs=0.03) and kept.change == pytest.approx(share(rounded), 0.01)
    assert torch.allclose(rounded[exact == base], base[exact == base], rtol=0, atol=2**-24)


@pytest.mark.parametrize(
    ("format", "dtype", "largest", "too_large"),
    [("hf", "fp16", 65519, 65520), ("gguf", "fp16", 65504, 7e4), ("gguf", "q8_0", 8e6, 9e6)],
)
def test_overflow_is_an_error_that_names_the_tensor(format, dtype, largest, too_large, tmp_path):
    model = small_model(byte_level_files())
    weight = model.parameters["model.layers.0.mlp.up_proj.weight"]
    weight[3, 4] = -too_large
    with pytest.raises(Error, match=rf"up_proj\.weight .* overflows {dtype}; export with the dtype bf16"):
        formats.export(model, tmp_path / "out", format, dtype)
    assert not list(tmp_path.iterdir())
    formats.export(model, tmp_path / "out", format, "bf16")
    weight[3, 4] = largest
    formats.export(model, tmp_path / "out", format, dtype)


@pytest.mark.parametrize(
    ("format", "dtype"), [("hf", "q8_0"), ("hf", np.float16), ("llama2c", "fp16"), ("llama2c-q8", "fp32")]
)
def test_a_type_that_the_format_lacks_is_refused(format, dtype, tmp_path):
    with pytest.raises(Error, match=f"the format {format} has no dtype"):
        formats.export(ane_train.load("tiny"), tmp_path, format, dtype)


@pytest.mark.parametrize(
    ("format", "dtype"), [("hf", "fp32"), ("hf", "bf16"), ("gguf", "fp16"), ("llama2c-q8", None)]
)
def test_memory_does_not_grow_with_the_number_of_layers(format, dtype, tmp_path):
    def peak(layers):
        model = small_model(byte_level_files(), num_hidden_layers=layers, intermediate_size=8192)
        with_trained_adapter(model)
        tracemalloc.start()
        try:
            formats.export(model, tmp_path / str(layers), format, dtype)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    one_matrix = 32 * 8192 * 4
    assert peak(8) < peak(2) + one_matrix


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_no_table_is_in_memory_whole(format, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "_BLOCK_VALUES", 1 << 14)
    model = small_model(byte_level_files(), 2048, hidden_size=2048)
    model.parameters = {name: each.astype(np.float16) for name, each in model.parameters.items()}
    train_rows(with_trained_adapter(model), {5, 2050})
    model.trainable().buffer[:] = 0.25
    formats.export(model, tmp_path, format)  # for its imports
    tracemalloc.start()
    try:
        formats.export(model, tmp_path, format, "fp16")
        assert tracemalloc.get_traced_memory()[1] < 2048 * 2048 * 2
    finally:
        tracemalloc.stop()
    if format == "hf":
        table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
        assert (table == 0.25).all(dim=1).nonzero().flatten().tolist() == [5, 2048, 2049, 2050]


def test_llama2c_keeps_a_small_change_to_a_model_that_was_in_8_bits(tmp_path):
    formats.export(ane_train.load("tiny"), tmp_path / "base", "llama2c-q8")
    model = with_trained_adapter(ane_train.load(tmp_path / "base"), deviation=0.001)
    formats.export(model, tmp_path / "out", "llama2c-q8")
    written, kept, whole = ane_train.load(tmp_path / "out"), 0, 0
    for name, base in model.parameters.items():
        if (change := model.adapter_change(name)) is not None:
            assert np.abs(change).max() < np.abs(base).max() / 127 / 2  # half a step
            kept, whole = (
                kept + np.vdot(written.parameters[name] - base, change),
                whole + np.vdot(change, change),
            )
    assert kept / whole == pytest.approx(1, abs=0.05)
