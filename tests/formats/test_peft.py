import json
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support.models import load_reference, random_reference, reference_logits, saved_logits

import ane_train
from ane_train import Error, Model, formats

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 40))


def with_trained_adapter(model, rank=8, alpha=16):
    model.add_adapter(rank, alpha)
    buffer = model.trainable().buffer
    buffer[:] = np.random.default_rng(1).normal(0, 0.05, buffer.size)
    return model


def peft_logits(folder):
    return reference_logits(peft.AutoPeftModelForCausalLM.from_pretrained(folder), TOKENS)


def saved_by_peft(folder, **settings):
    random_reference("qwen2").save_pretrained(folder / "model")
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    torch.manual_seed(0)
    usual = {"r": 4, "lora_alpha": 6, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**usual | settings)).eval()
    adapted.save_pretrained(folder / "adapter")
    return adapted


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.(o|up)_proj"},
        {"target_modules": ["self_attn.k_proj", "down_proj"], "use_rslora": True},
    ],
)
def test_an_adapter_from_peft_merges_to_its_logits(settings, tmp_path):
    expected = reference_logits(saved_by_peft(tmp_path, **settings), TOKENS)
    ane_train.load(tmp_path / "adapter").save(tmp_path / "merged")
    np.testing.assert_allclose(saved_logits(tmp_path / "merged", TOKENS), expected, atol=1e-4)
    assert np.abs(saved_logits(tmp_path / "model", TOKENS) - expected).max() > 0.1
    assert formats.peek_config(tmp_path / "adapter") == formats.peek_config(tmp_path / "model")


def test_an_exported_adapter_names_its_base_and_round_trips(tmp_path):
    model = with_trained_adapter(load_reference(random_reference("qwen3"), tmp_path / "model"))
    formats.export(model, tmp_path / "adapter", "peft")
    model.save(tmp_path / "merged")
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path == str(
        tmp_path / "model"
    )
    expected = saved_logits(tmp_path / "merged", TOKENS)
    np.testing.assert_allclose(peft_logits(tmp_path / "adapter"), expected, atol=1e-4)
    again = ane_train.load(tmp_path / "adapter")
    assert (again.adapter.rank, again.adapter.alpha) == (8, 16)
    np.testing.assert_array_equal(again.trainable().buffer, model.trainable().buffer)


def test_an_adapter_on_a_scaled_base_takes_the_base_along(tmp_path):
    loaded = load_reference(random_reference(), tmp_path / "model")
    config = replace(loaded.config, residual_scale=0.5)
    model = with_trained_adapter(Model(config, loaded.parameters))
    formats.export(model, tmp_path / "adapter", "peft")
    model.save(tmp_path / "merged")
    expected = saved_logits(tmp_path / "merged", TOKENS)
    np.testing.assert_allclose(peft_logits(tmp_path / "adapter"), expected, atol=1e-4)

    moved = (tmp_path / "adapter").rename(tmp_path / "moved")
    ane_train.load(moved).save(tmp_path / "again")
    np.testing.assert_allclose(saved_logits(tmp_path / "again", TOKENS), expected, atol=1e-4)
    unfolded = Model(config, loaded.parameters)
    formats.read_adapter(moved, unfolded)
    np.testing.assert_array_equal(unfolded.trainable().buffer, model.trainable().buffer)


def test_a_base_that_was_trained_is_not_mistaken_for_its_source(tmp_path):
    model = load_reference(random_reference(), tmp_path / "model")
    model.trainable().buffer[:] *= 2
    formats.export(with_trained_adapter(model), tmp_path / "adapter", "peft")
    for name, weight in ane_train.load(tmp_path / "adapter").parameters.items():
        np.testing.assert_array_equal(weight, model.parameters[name])


def test_the_mlx_form_is_transposed_with_one_scale(tmp_path):
    model = with_trained_adapter(load_reference(random_reference(), tmp_path / "model"))
    formats.export(model, tmp_path / "mlx", "mlx")
    settings = json.loads((tmp_path / "mlx/adapter_config.json").read_text())
    assert (settings["num_layers"], settings["lora_parameters"]["rank"]) == (2, 8)
    assert settings["lora_parameters"]["scale"] == 2
    stored = load_file(tmp_path / "mlx/adapters.safetensors")
    modules = [
        f"model.layers.{layer}.{key}" for layer in (0, 1) for key in settings["lora_parameters"]["keys"]
    ]
    assert len(stored) == 2 * len(modules) == 28
    for module in modules:
        for side in "AB":
            ours = model.adapter.parameters[f"{module}.lora_{side}.weight"]
            np.testing.assert_array_equal(stored[f"{module}.lora_{side.lower()}"], ours.T)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 2}}, "alpha_pattern"),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj"]}, "unexpected: .*v_proj"),
        ({"r": 5}, r"is \[4, 96\], not \[5, 96\]"),
        ({"base_model_name_or_path": None}, "does not name the base"),
        ({"base_model_name_or_path": "/gone/model"}, "base_model_name_or_path: /gone/model: no such"),
        ({"base_model_name_or_path": "adapter"}, "itself an adapter"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(settings, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved_by_peft(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(Error, match=named):
        ane_train.load("adapter")


def test_dropout_is_announced(tmp_path, caplog):
    saved_by_peft(tmp_path, lora_dropout=0.05)
    ane_train.load(tmp_path / "adapter")
    assert "lora_dropout = 0.05" in caplog.text
