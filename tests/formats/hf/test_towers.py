"""A checkpoint with towers for images is trained as its text model, and comes out whole."""

import contextlib
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from support.experts import LARGE_GEMMA
from support.export_models import byte_level_files, with_trained_adapter
from support.gradients import random_tokens
from support.models import random_reference, reference_logits, saved_logits

import ane_train
from ane_train import formats
from ane_train.cli.main import main
from ane_train.model.architectures import ARCHITECTURES

TOKENS = random_tokens(300, 1, 30)
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
TOWERS = {
    "gemma3_text": VISION,
    "ministral3": VISION | {"model_type": "pixtral"},
    "gemma4_text": VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
    "qwen3_5_text": {
        "hidden_size": 8,
        "intermediate_size": 8,
        "depth": 1,
        "num_heads": 1,
        "out_hidden_size": 144,
    },
}
TOWERS["qwen3_5_moe_text"] = TOWERS["qwen3_5_text"]
TOWERS["gemma4_unified_text"] = {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4}
UNIFIED = LARGE_GEMMA | {"head_dim": 16, "global_head_dim": 32, "tie_word_embeddings": True}
PROCESSOR = {"image_mean": [0.5, 0.5, 0.5]}
Whole = transformers.AutoModelForImageTextToText


def save_whole(kind, folder):
    text = random_reference(kind, hidden_size=144, pad_token_id=319, **UNIFIED if "unified" in kind else {})
    config = transformers.AutoConfig.for_model(
        ARCHITECTURES[kind].wrapped_in if kind in ARCHITECTURES else "gemma4_unified",
        text_config=text.config.to_dict(),
        vision_config=dict(TOWERS[kind]),
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = Whole.from_config(config, attn_implementation="eager").eval()
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    for name, content in byte_level_files().items():
        (folder / name).write_bytes(content)
    return whole


def load_whole(folder):
    loaded, report = Whole.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    return loaded


def others(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: each for name, each in tensors.items() if "language_model" not in name and "lm_head" not in name
    }


@pytest.mark.parametrize("kind", TOWERS)
def test_exports_and_adapters_fit_the_whole_checkpoint(kind, tmp_path, caplog):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    whole = save_whole(kind, tmp_path / "in")
    model = ane_train.load(tmp_path / "in")
    assert "Only the text model is run and trained" in caplog.text
    model.save(tmp_path / "base")
    targets = ("all-linear", "experts") if model.config.network.experts else "all-linear"
    with_trained_adapter(model, targets=targets, last_layers=model.config.num_hidden_layers - 1)
    for format in ("hf", "peft"):
        formats.export(model, tmp_path / format, format)
    assert others(tmp_path / "in")
    np.testing.assert_equal(others(tmp_path / "hf"), others(tmp_path / "in"))
    assert json.loads((tmp_path / "hf/preprocessor_config.json").read_text()) == PROCESSOR
    expected = reference_logits(load_whole(tmp_path / "hf"), TOKENS)
    assert np.abs(expected - reference_logits(whole, TOKENS)).max() > 0.1

    adapted = peft.PeftModel.from_pretrained(whole, tmp_path / "peft")
    assert all("language_model" in name for name, _ in adapted.named_parameters() if "lora_" in name)
    np.testing.assert_allclose(reference_logits(adapted, TOKENS), expected, atol=1e-3)
    with contextlib.chdir(tmp_path):
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained("peft", attn_implementation="eager")
    np.testing.assert_allclose(reference_logits(adapted, TOKENS), expected, atol=1e-3)
    if kind.startswith("qwen3_5"):  # Its text model alone would take none of the adapter's matrices.
        text_only = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in")
        with pytest.raises(ValueError, match="not found in the base model"):
            peft.PeftModel.from_pretrained(text_only, tmp_path / "peft")
    formats.export(model, tmp_path / "mlx", "mlx")
    in_mlx, _ = mlx_lm.load(str(tmp_path / "base"), adapter_path=str(tmp_path / "mlx"))
    np.testing.assert_allclose(np.array(in_mlx(mx.array(TOKENS))), expected, atol=1e-3)
    for format in ("peft", "mlx"):
        np.testing.assert_equal(
            ane_train.load(tmp_path / format).adapter.parameters, model.adapter.parameters
        )


def test_an_adapter_that_peft_also_put_on_a_tower_loads_only_if_allowed(tmp_path):
    save_whole("gemma3_text", tmp_path / "in")
    settings = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(load_whole(tmp_path / "in"), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ane_train.Error, match=r'4 tensors adapt other towers.* allow="partial-adapter"'):
        ane_train.load(tmp_path / "adapter")
    ane_train.load(tmp_path / "adapter", allow="partial-adapter").save(tmp_path / "out")
    merged = reference_logits(load_whole(tmp_path / "out"), TOKENS)
    np.testing.assert_allclose(merged, reference_logits(adapted, TOKENS), atol=1e-3)


@pytest.mark.parametrize("flags", [[], ["--lora-rank", "2"]], ids=["full", "lora"])
def test_a_run_keeps_the_towers(flags, tmp_path):
    save_whole("qwen3_5_text", tmp_path / "in")
    tensors = load_file(tmp_path / "in/model.safetensors") | {"mtp.fc.weight": np.ones((2, 2), np.float16)}
    save_file(tensors, tmp_path / "in/model.safetensors")
    expected, run = others(tmp_path / "in"), str(tmp_path / "run")
    (tmp_path / "text.txt").write_text("The miller carried the flour home. " * 200)
    flags = [*flags, "--model", str(tmp_path / "in"), "--data", str(tmp_path / "text.txt"), "--out", run]
    assert main(["train", *flags, "--steps", "1", "--seq-len", "16", "--device", "emulator"]) == 0
    if "--lora-rank" not in flags:
        (tmp_path / "in").rename(tmp_path / "gone")
    assert main(["export", run, "--to", str(tmp_path / "out"), "--dtype", "fp16"]) == 0
    kept = others(tmp_path / "out")
    np.testing.assert_equal(kept, expected)
    assert all(kept[name].dtype == each.dtype for name, each in expected.items())


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text"])
def test_what_mlx_lm_converted_loads_as_its_text_model(kind, tmp_path):
    mlx_lm, mx = pytest.importorskip("mlx_lm"), pytest.importorskip("mlx.core")
    whole = save_whole(kind, tmp_path / "in")
    ane_train.load(tmp_path / "in").save(tmp_path / "base")
    mlx_lm.convert(str(tmp_path / "base"), str(tmp_path / "converted"), dtype="float32")
    model = ane_train.load(tmp_path / "converted")
    model.save(tmp_path / "out")
    np.testing.assert_allclose(
        saved_logits(tmp_path / "out", TOKENS), reference_logits(whole, TOKENS), atol=1e-4
    )
    formats.export(with_trained_adapter(model), tmp_path / "mlx", "mlx")
    model.save(tmp_path / "merged")
    in_mlx, _ = mlx_lm.load(str(tmp_path / "converted"), adapter_path=str(tmp_path / "mlx"))
    np.testing.assert_allclose(in_mlx(mx.array(TOKENS)), saved_logits(tmp_path / "merged", TOKENS), atol=1e-3)


def test_a_run_and_an_adapter_link_to_an_exported_base_that_has_towers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_whole("gemma3_text", tmp_path / "in")
    ane_train.load("in").save("export")
    np.arange(33, dtype=np.uint16).tofile("ids.bin")
    flags = "--model export --data ids.bin --lora-rank 2 --steps 1 --seq-len 32 --device emulator --out run"
    assert main(["train", *flags.split(), "--eval-batches", "0"]) == 0
    assert main(["export", "run", "--to", "adapter", "--format", "peft"]) == 0
    for held in ("run/base.safetensors", "adapter/base/model.safetensors"):
        assert (tmp_path / held).read_bytes() == (tmp_path / "export/model.safetensors").read_bytes()
    ane_train.load("run").save("merged")
    adapted = peft.PeftModel.from_pretrained(load_whole("adapter/base"), "adapter")
    merged = reference_logits(load_whole("merged"), TOKENS)
    np.testing.assert_allclose(merged, reference_logits(adapted, TOKENS), atol=1e-3)


def test_ministral_3_is_untied_though_its_outer_settings_say_tied(tmp_path):
    whole = save_whole("ministral3", tmp_path / "in")
    assert not torch.equal(whole.lm_head.weight, whole.get_input_embeddings().weight)
    path = tmp_path / "in/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": True}))
    model = ane_train.load(tmp_path / "in")
    assert formats.peek_config(tmp_path / "in") == model.config
    model.save(tmp_path / "out")
    logits = reference_logits(load_whole(tmp_path / "out"), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(whole, TOKENS), atol=1e-4)


def all_linear_gemma_4(folder, **settings):
    save_whole("gemma4_text", folder / "in")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(load_whole(folder / "in"), lora)
    adapted.save_pretrained(folder / "adapter")
    return reference_logits(adapted, TOKENS)


def test_all_linear_on_gemma_4_is_refused_with_advice_that_works(tmp_path):
    expected = all_linear_gemma_4(tmp_path)
    with pytest.raises(ane_train.Error, match=r"LoRA on per_layer_model_projection .*merge_and_unload\(\)"):
        ane_train.load(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(load_whole(tmp_path / "in"), tmp_path / "adapter")
    merged.merge_and_unload().save_pretrained(tmp_path / "merged")
    ane_train.load(tmp_path / "merged").save(tmp_path / "out")
    np.testing.assert_allclose(reference_logits(load_whole(tmp_path / "out"), TOKENS), expected, atol=1e-3)


def test_all_linear_on_gemma_4s_layers_loads_even_with_projections_that_never_run(tmp_path):
    expected = all_linear_gemma_4(tmp_path, exclude_modules=["per_layer_model_projection"])
    path = tmp_path / "adapter/adapter_model.safetensors"
    tensors = load_file(path)
    first = {
        name: each for name, each in tensors.items() if "language_model.layers.0.self_attn.k_proj" in name
    }
    sharing = {name.replace("layers.0", "layers.4"): each for name, each in first.items()}
    assert sharing and not sharing.keys() & tensors.keys()
    save_file(tensors | sharing, path)
    ane_train.load(tmp_path / "adapter", allow="partial-adapter").save(tmp_path / "out")
    np.testing.assert_allclose(reference_logits(load_whole(tmp_path / "out"), TOKENS), expected, atol=1e-3)
