"""GPT-2's own: learned positions, transposed weights, two projections of one name, and its files."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file, save_file
from support.export_models import with_trained_adapter
from support.generation import assert_greedy, model_pair, random_ids, tokenizer_files
from support.gradients import assert_matches, random_tokens, reference_loss
from support.models import load_reference, random_reference, reference_logits, saved_logits
from support.runs import story

import ane_train
from ane_train import Error, formats
from ane_train.autotune.autotuner import sharings
from ane_train.formats.hf.config import parse_config
from ane_train.kernels import Spec
from ane_train.kernels.choices import with_defaults
from ane_train.model.quantized import QuantizedWeight
from ane_train.options import Options

TOKENS = random_tokens(320, 1, 40)
ODD = {"hidden_size": 84, "n_inner": 172, "max_position_embeddings": 40}
"""The kernels pad these widths, and pad a row past the last position."""


@pytest.mark.parametrize(
    "options", [{}, {"dw_share": 1.0, "weights": "packed"}, {"weights": "baked", "dw_share": 1.0}], ids=str
)
def test_a_row_may_use_every_position(options):
    reference, model = model_pair("gpt2", **ODD)
    with ane_train.Trainer(model, seq_len=40, device="emulator", **options) as trainer:
        assert_matches(trainer, reference, TOKENS)


def test_nothing_goes_past_the_last_position():
    reference, model = model_pair("gpt2", tie_word_embeddings=False, **ODD)
    with pytest.raises(Error, match="seq_len=41 is longer than the 40 positions"):
        ane_train.Trainer(model, seq_len=41, device="emulator")
    with ane_train.Generator(model, device="emulator") as generator:
        tokens = list(generator.tokens(prompt := random_ids(30, seed=2)))
        assert len(tokens) == 10
        assert_greedy(reference, prompt, tokens)
        with pytest.raises(Error, match="max_tokens can be at most 10"):
            generator.tokens(prompt, max_tokens=11)
        with pytest.raises(Error, match="has learned 40 positions"):
            generator.tokens(random_ids(40))
    model.tokenizer_files = tokenizer_files()
    with ane_train.Trainer(model, seq_len=40, device="emulator") as trainer:
        assert trainer.sample(prompt, 48) == trainer.sample(prompt, 10) != trainer.sample(prompt, 9)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_updates_reach_the_device_and_the_export(optimizer, tmp_path):
    reference, model = model_pair("gpt2")
    options = {"optimizer": optimizer, "accum": 1, "warmup": 0, "lr": 3e-3}
    with ane_train.Trainer(model, seq_len=40, device="emulator", **options) as trainer:
        first, *_ = [trainer.step(TOKENS) for _ in range(3)]
        total, count = trainer.evaluate(TOKENS)
        momentum = trainer.state().arrays.get("momentum", ())
    in_layers = [each for each in reference.transformer.h.parameters() if each.ndim == 2]
    assert len(momentum) == (sum(each.numel() for each in in_layers) if optimizer == "muon" else 0)
    model.save(tmp_path)
    logits = torch.from_numpy(saved_logits(tmp_path, TOKENS[:, :-1])[0])
    theirs = torch.nn.functional.cross_entropy(logits, torch.from_numpy(TOKENS[0, 1:])).item()
    assert total / count == pytest.approx(theirs, abs=2e-3)
    assert theirs < first - 0.1


@pytest.mark.parametrize("options", [{"dw_share": 0.0}, {"dw_share": 1.0}], ids=str)
def test_a_target_names_both_projections_that_end_so(options, tmp_path):
    reference = random_reference("gpt2")
    model = with_trained_adapter(
        load_reference(reference, tmp_path / "base"), targets="c_proj", last_layers=1
    )
    formats.export(model, tmp_path / "adapter", "peft")
    adapted = peft.PeftModel.from_pretrained(reference, tmp_path / "adapter", is_trainable=True)
    assert len(model.adapter.parameters) == 4
    with ane_train.Trainer(model, seq_len=40, device="emulator", **options) as trainer:
        assert_matches(trainer, adapted, TOKENS)


def test_an_adapter_from_peft_may_adapt_only_one_of_them(tmp_path):
    reference = random_reference("gpt2")
    model = load_reference(reference, tmp_path / "base")
    settings = peft.LoraConfig(target_modules=["attn.c_proj"], init_lora_weights=False, fan_in_fan_out=True)
    adapted = peft.get_peft_model(reference, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    formats.read_adapter(tmp_path / "adapter", model)
    model.save(tmp_path / "merged")
    np.testing.assert_allclose(
        saved_logits(tmp_path / "merged", TOKENS), reference_logits(adapted, TOKENS), atol=1e-4
    )


def test_baked_int8_weights_are_rounded_by_output():
    reference, model = model_pair("gpt2")
    for weight in (each.data for each in reference.transformer.h.parameters() if each.ndim == 2):
        steps = (weight.abs().amax(0) / 127).half().float()
        weight.copy_((weight / steps).round() * steps)
    options = {"quantize": "int8", "weights": "baked", "lora_rank": 2}
    with ane_train.Trainer(model, seq_len=40, device="emulator", **options) as trainer:
        expected = -torch.stack(
            [reference_loss(reference, TOKENS, np.arange(40)[None] == n) for n in range(40)]
        )
        np.testing.assert_allclose(trainer.logprobs(TOKENS)[0], expected.detach(), atol=4e-3)


def test_neither_quantising_nor_auto_rounds_the_output_layer():
    """In 4 bits it takes the real model's loss on Shakespeare from 4.3 to 7.2."""
    _, model = model_pair("gpt2", hidden_size=192)
    with_trained_adapter(model).adapter.base_bits = 4
    matrices = {name for name, weight in model.parameters.items() if weight.ndim == 2}
    for weight_of in (model.frozen_weight, model.frozen_weights().get):
        assert {name for name in matrices if not isinstance(weight_of(name), QuantizedWeight)} == {
            "transformer.wte.weight"
        }
    usual = with_defaults(Options())
    assert {each.classifier_share for each in sharings(Options(), usual, Spec.of(model.config, usual))} == {0}


def test_a_run_outlives_the_export_that_it_stands_on(tmp_path):
    _, model = model_pair("gpt2")
    model.tokenizer_files = tokenizer_files()
    model.save(tmp_path / "base")
    (tmp_path / "story.txt").write_text(story())
    with ane_train.Trainer(
        ane_train.load(tmp_path / "base"), lora_rank=2, seq_len=40, steps=2, device="emulator"
    ) as trainer:
        trainer.fit(str(tmp_path / "story.txt"), out=str(tmp_path / "run"))
    shutil.rmtree(tmp_path / "base")
    np.testing.assert_equal(ane_train.load(tmp_path / "run").parameters, model.parameters)


def test_openais_files_have_no_root_and_hold_masks(tmp_path):
    expected = model_pair("gpt2")[1].parameters
    random_reference("gpt2").save_pretrained(tmp_path)
    tensors = {
        name.removeprefix("transformer."): each
        for name, each in load_file(tmp_path / "model.safetensors").items()
    }
    tensors |= {
        "h.0.attn.bias": np.tri(8, dtype="f4")[None, None],
        "h.0.attn.masked_bias": np.array(-1e4, "f4"),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    np.testing.assert_equal(ane_train.load(tmp_path).parameters, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"activation_function": "relu"},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"add_cross_attention": True},
        {"n_head": 7},
        {"n_inner": "x"},
        {"architectures": ["GPT2ForTokenClassification"]},
    ],
    ids=json.dumps,
)
def test_other_mathematics_is_refused_by_name(settings):
    with pytest.raises(Error, match=next(iter(settings))):
        parse_config({"model_type": "gpt2", **settings})


@pytest.mark.parametrize(
    ("kind", "key"), [("gpt2", "resid_pdrop"), ("llama", "attention_dropout"), ("phi3", "resid_pdrop")]
)
def test_dropout_is_off_in_every_family(kind, key):
    reference, model = model_pair(kind, **{key: 0.5})
    with ane_train.Trainer(model, seq_len=40, device="emulator") as trainer:
        assert_matches(trainer, reference, TOKENS)
