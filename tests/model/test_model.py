import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.models import load_reference, random_reference, reference_logits, saved_logits

import ane_train
from ane_train import Error, Model
from ane_train.model import PRESETS

TOKENS = np.random.default_rng(0).integers(0, 320, (2, 40))
QUERY = "model.layers.1.self_attn.q_proj.weight"


def test_the_seed_decides_the_weights():
    first, again, other = (ane_train.load("tiny", seed=seed).parameters for seed in (1, 1, 2))
    assert all(np.array_equal(first[name], again[name]) for name in first)
    assert not np.array_equal(first[QUERY], other[QUERY])


@pytest.mark.parametrize(
    "preset", ["tiny", "stories15m", pytest.param("stories110m", marks=pytest.mark.slow)]
)
def test_the_first_loss_is_near_a_uniform_guess(preset, tmp_path):
    model = ane_train.load(preset)
    model.save(tmp_path)
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (1, 129))
    logits = torch.from_numpy(saved_logits(tmp_path, tokens[:, :-1])[0])
    loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(tokens[0, 1:]))
    assert abs(loss - math.log(model.config.vocab_size)) < 0.25


def test_the_qwen3_preset_saves_as_qwen3(tmp_path):
    config = replace(PRESETS["qwen3-0.6b"], num_hidden_layers=1, hidden_size=64, vocab_size=320)
    Model.random(config).save(tmp_path)
    assert ane_train.load(tmp_path).config == replace(config, residual_scale=1.0)
    assert saved_logits(tmp_path, TOKENS).shape == (2, 40, 320)


def test_saving_folds_the_residual_scale_into_a_copy(tmp_path):
    reference = random_reference()
    loaded = load_reference(reference, tmp_path / "in")
    model = Model(replace(loaded.config, residual_scale=0.3), loaded.parameters)
    model.save(tmp_path / "out")
    for layer in reference.model.layers:
        for last in (layer.self_attn.o_proj, layer.mlp.down_proj):
            last.register_forward_hook(lambda module, inputs, output: 0.3 * output)
    expected = reference_logits(reference, TOKENS)
    np.testing.assert_allclose(saved_logits(tmp_path / "out", TOKENS), expected, atol=1e-5)
    assert all(np.array_equal(model.parameters[name], p.detach()) for name, p in reference.named_parameters())


def test_trainable_moves_every_weight_into_one_buffer(tmp_path):
    model = load_reference(random_reference("qwen2").to(torch.bfloat16), tmp_path)
    before = dict(model.parameters)
    flat = model.trainable()
    assert flat is model.trainable()
    assert flat.buffer.dtype == np.float32 and flat.buffer.size == model.config.parameter_count()
    flat.buffer += 1
    for name, span in flat.spans.items():
        np.testing.assert_array_equal(model.parameters[name], before[name].astype(np.float32) + 1)
        np.testing.assert_array_equal(flat.buffer[span], model.parameters[name].ravel())
    layers = [name.split(".")[2] for name in flat.spans if ".layers." in name]
    assert layers == sorted(layers)
    assert flat.zeros_like().spans == flat.spans and not flat.zeros_like().buffer.any()


def test_trainable_takes_up_a_replaced_array():
    model = ane_train.load("tiny")
    flat = model.trainable()
    model.parameters[QUERY] = np.full((128, 128), 3.0)
    assert model.trainable() is flat and (flat.arrays[QUERY] == 3).all()
    model.parameters[QUERY] = np.zeros(128)
    with pytest.raises(Error, match=r"q_proj.weight is \[128\], not \[128, 128\]"):
        model.trainable()


def test_an_adapter_starts_as_no_change_and_leaves_the_base_alone(tmp_path):
    model = load_reference(random_reference().to(torch.float16), tmp_path)
    adapter = model.add_adapter(4, 8, ["v_proj", "q_proj"], 0)
    assert adapter.targets == ("q_proj", "v_proj") and adapter.scale == 2
    assert model.trainable().buffer.size == 2 * 4 * ((96 + 192) + (96 + 64))
    assert all(matrix.any() == ("lora_A" in name) for name, matrix in adapter.parameters.items())
    assert {weight.dtype for weight in model.parameters.values()} == {np.dtype(np.float16)}
    with pytest.raises(Error, match="already has an adapter"):
        model.add_adapter(4)


def test_merging_adds_the_scaled_product():
    model = ane_train.load("tiny")
    before = model.parameters[QUERY].copy()
    adapter = model.add_adapter(2, 6, "q_proj")
    model.trainable().buffer[:] += 0.1
    down, up = (adapter.parameters[QUERY.replace("weight", f"lora_{side}.weight")] for side in "AB")
    revision = model.revision
    model.merge_adapter()
    np.testing.assert_allclose(model.parameters[QUERY], before + 3 * up.astype(float) @ down, atol=1e-7)
    assert model.adapter is None and model.revision > revision
    assert model.trainable().buffer.size == model.config.parameter_count()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((0,), "rank"), ((4, -1), "alpha"), ((4, 8, ["lm_head"]), "lm_head"), ((4, 8, []), "at least one")],
)
def test_impossible_adapters_are_refused(arguments, message):
    with pytest.raises(Error, match=message):
        ane_train.load("tiny").add_adapter(*arguments)
