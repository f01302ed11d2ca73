"""Adapters go to and come from mlx-lm."""

import json
from contextlib import chdir

import numpy as np
import pytest
from peft import AutoPeftModelForCausalLM
from support.export_models import WORLD_TEXT, byte_level_files, with_trained_adapter
from support.gradients import assert_matches
from support.models import load_reference, random_reference, saved_logits

import ane_train
from ane_train import Error, formats
from ane_train.cli.main import main

mlx_lm = pytest.importorskip("mlx_lm")
mx = pytest.importorskip("mlx.core")

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 24))


@pytest.fixture
def base(tmp_path):
    model = load_reference(random_reference("qwen3"), tmp_path / "reference")
    model.tokenizer_files = byte_level_files()
    model.save(tmp_path / "base")
    return tmp_path / "base"


def mlx_logits(base, adapter):
    model, _ = mlx_lm.load(str(base), adapter_path=str(adapter))
    return np.array(model(mx.array(TOKENS)))


def merged_logits(adapter):
    ane_train.load(adapter).save(adapter.with_name("merged"))
    return saved_logits(adapter.with_name("merged"), TOKENS)


def saved_by_mlx_lm(base, num_layers=1, **lora):
    """As mlx_lm.lora leaves it."""
    from mlx.utils import tree_flatten
    from mlx_lm.lora import CONFIG_DEFAULTS
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, _ = mlx_lm.load(str(base))
    lora = CONFIG_DEFAULTS["lora_parameters"] | lora
    model.freeze()
    linear_to_lora_layers(model, num_layers, lora)
    mx.random.seed(0)
    trained = {
        name: 0.02 * mx.random.normal(w.shape) for name, w in tree_flatten(model.trainable_parameters())
    }
    folder = base.with_name("adapter")
    folder.mkdir()
    mx.save_safetensors(str(folder / "adapters.safetensors"), trained)
    settings = CONFIG_DEFAULTS | {"model": str(base), "num_layers": num_layers, "lora_parameters": lora}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("num_layers", "lora"),
    [(1, {}), (-1, {"rank": 3, "scale": 30.0, "keys": ["self_attn.v_proj", "mlp.down_proj"]})],
)
def test_an_adapter_from_mlx_lm_merges_to_its_logits(num_layers, lora, base):
    adapter = saved_by_mlx_lm(base, num_layers, **lora)
    expected = mlx_logits(base, adapter)
    np.testing.assert_allclose(merged_logits(adapter), expected, atol=1e-4)
    assert np.abs(saved_logits(base, TOKENS) - expected).max() > 0.1


@pytest.fixture
def quantised_base(tmp_path):
    model = load_reference(random_reference(hidden_size=192, intermediate_size=128), tmp_path / "reference")
    model.tokenizer_files = byte_level_files()
    model.save(tmp_path / "floats")
    mlx_lm.convert(str(tmp_path / "floats"), str(tmp_path / "base"), quantize=True, dtype="float32")
    return tmp_path / "base"


def test_a_run_on_a_4_bit_base_merges_to_mlx_lms_logits(quantised_base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(WORLD_TEXT * 9)
    flags = "--model base --data text.txt --out run --lora-rank 2 --steps 2 --accum 1 --seq-len 32 --lr 0.01"
    assert main(["train", *flags.split(), "--device", "emulator"]) == 0
    assert main(["export", "run", "--to", "adapter", "--format", "mlx"]) == 0
    expected = mlx_logits(quantised_base, tmp_path / "adapter")
    np.testing.assert_allclose(merged_logits(tmp_path / "run"), expected, atol=1e-4)


def test_lora_on_a_4_bit_base_has_pefts_gradients_on_what_mlx_lm_dequantises(quantised_base, tmp_path):
    twin = tmp_path / "twin"
    mlx_lm.convert(str(quantised_base), str(twin), dequantize=True, dtype="float32")
    formats.export(with_trained_adapter(ane_train.load(twin)), tmp_path / "adapter", "peft")
    with chdir(tmp_path):
        reference = AutoPeftModelForCausalLM.from_pretrained("adapter", is_trainable=True)
    model = with_trained_adapter(ane_train.load(quantised_base))
    with ane_train.Trainer(model, batch_size=2, seq_len=23, device="emulator") as trainer:
        assert trainer.resolved_options.weights == "streamed"
        assert_matches(trainer, reference, TOKENS, tolerance=0.01)


def test_mlx_lm_writes_our_greedy_text_with_our_adapter_on_a_4_bit_base(quantised_base, tmp_path):
    from mlx_lm.generate import generate_step

    model, prompt = with_trained_adapter(ane_train.load(quantised_base)), TOKENS[0].tolist()
    formats.export(model, tmp_path / "adapter", "mlx")
    theirs, _ = mlx_lm.load(str(quantised_base), adapter_path=str(tmp_path / "adapter"))
    expected = [int(token) for token, _ in generate_step(mx.array(prompt), theirs, max_tokens=32)]
    model.tokenizer_files = {}  # or its end of text would stop the reply
    with ane_train.Generator(model, device="emulator") as generator:
        assert list(generator.tokens(prompt, max_tokens=32)) == expected
    assert len(set(expected)) > 2


def test_an_adapter_on_a_4_bit_base_merges_to_its_logits(quantised_base, tmp_path):
    adapter = saved_by_mlx_lm(quantised_base)
    np.testing.assert_allclose(merged_logits(adapter), mlx_logits(quantised_base, adapter), atol=1e-4)
    for format in ("mlx", "gguf"):
        formats.export(ane_train.load(adapter), tmp_path / format, format)
    with pytest.raises(Error, match=r'PEFT cannot load.* allow="other-base"'):
        formats.export(ane_train.load(adapter), tmp_path / "peft", "peft")


@pytest.mark.parametrize("last_layers", [None, 1, 3])
def test_an_exported_adapter_loads_in_mlx_lm_and_here(last_layers, base, tmp_path):
    model = with_trained_adapter(ane_train.load(base), last_layers=last_layers)
    formats.export(model, tmp_path / "adapter", "mlx")
    np.testing.assert_array_equal(
        ane_train.load(tmp_path / "adapter").trainable().buffer, model.trainable().buffer
    )
    expected = merged_logits(tmp_path / "adapter")
    np.testing.assert_allclose(mlx_logits(base, tmp_path / "adapter"), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"fine_tune_type": "dora"}, "'dora' is not implemented; merge it with mlx_lm.fuse"),
        ({"fine_tune_type": "full"}, "'full' is not implemented"),
        ({"num_layers": 2}, "missing: model.layers.0"),
        ({"lora_parameters": {"rank": 8, "alpha": 16}}, "the rank and the scale"),
        ({"lora_parameters": {"rank": 4, "scale": 2}}, r"is \[96, 8\], not \[96, 4\]"),
        ({"lora_parameters": {"rank": 8, "scale": 2, "keys": ["lm_head"]}}, "LoRA on 'lm_head'"),
        ({"model": "/gone"}, "adapter_config.json: model: /gone: no such"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, named, base):
    path = saved_by_mlx_lm(base) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(Error, match=named):
        ane_train.load(path.parent)
