"""What sets each family apart in its files. Their mathematics is tested wherever KINDS is."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support.generation import assert_greedy, model_pair, random_ids
from support.gradients import random_tokens, reference_loss
from support.models import load_reference, random_reference, reference_logits, saved_logits

import ane_train
from ane_train.formats.huggingface_config import parse_config
from ane_train.model import ModelConfig
from ane_train.model.architectures import ARCHITECTURES

# The text part of google/gemma-3-4b-it's config.json, which leaves most settings to their defaults.
GEMMA_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}


def test_nothing_from_the_runtime_up_names_a_family():
    names = "|".join({re.sub(r"[\d_].*", "", kind) for kind in ARCHITECTURES})
    root = Path(ane_train.__file__).parent
    packages = ("kernels", "runtime", "tuning", "inference", "runs", "training", "cli")
    texts = {path.name: path.read_text() for each in packages for path in (root / each).rglob("*.py")}
    assert [name for name, text in texts.items() if re.search(rf"(?i)\b({names})(?!2c|\.cpp)", text)] == []


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_export_is_the_same_family_with_the_same_logits(kind, tmp_path):
    reference, tokens = random_reference(kind, num_hidden_layers=3), random_tokens(320, 1, 40)
    model = load_reference(reference, tmp_path / "in")
    model.save(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == kind
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", tokens), reference_logits(reference, tokens))
    assert (
        ane_train.load(tmp_path / "out").config
        == model.config
        == ModelConfig.from_json(model.config.to_json())
    )


def test_gemmas_defaults_and_older_spelling_are_those_of_transformers():
    config = parse_config({"model_type": "gemma3", "text_config": GEMMA_4B})
    with torch.device("meta"):
        reference = transformers.Gemma3ForCausalLM(
            transformers.Gemma3TextConfig(**json.loads(json.dumps(GEMMA_4B)))
        )
    assert config.parameter_shapes() == {
        name: tuple(each.shape) for name, each in reference.named_parameters()
    }
    tables = type(reference.model.rotary_emb)(reference.config)
    for (attention, _), theirs in zip(config.network.layers, reference.model.layers, strict=True):
        *_, queries, _, _, mixing, _ = attention.nodes
        assert (mixing.window, queries.scale) == (theirs.self_attn.sliding_window, theirs.self_attn.scaling)
        expected = getattr(tables, f"{theirs.self_attn.layer_type}_inv_freq")
        np.testing.assert_allclose(queries.rotation.frequencies(), expected, rtol=2e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"final_logit_softcapping": 30.0},
        {"attn_logit_softcapping": 50.0},
        {"use_bidirectional_attention": True},
        {"hidden_activation": "gelu"},
        {"layer_types": ["full_attention"]},
        {"sliding_window": 0},
        {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 2}}},
    ],
    ids=str,
)
def test_gemmas_other_settings_are_refused_by_name(settings):
    with pytest.raises(ane_train.Error, match=next(iter(settings))):
        parse_config({"model_type": "gemma3_text", **GEMMA_4B, **settings})


def test_the_text_model_inside_gemma_3_is_used_with_a_notice(tmp_path, caplog):
    text, tokens = random_reference("gemma3_text"), random_tokens(300, 1, 40)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    whole = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model.load_state_dict(text.model.state_dict())
    model = load_reference(whole, tmp_path / "in")
    assert "only the text model is used" in caplog.text
    with ane_train.Trainer(model, seq_len=40, device="emulator") as trainer:
        assert trainer.step(tokens) == pytest.approx(reference_loss(whole.eval(), tokens).item(), abs=2e-3)
    model.save(tmp_path / "out")
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", tokens), reference_logits(text, tokens))


@pytest.mark.parametrize(
    "options", [{}, {"weights": "packed"}, {"weights": "baked"}, {"prefill": "gpu"}], ids=str
)
def test_gemmas_greedy_text_goes_on_past_its_window(options):
    reference, model = model_pair("gemma3_text", tie_word_embeddings=False)
    with ane_train.Generator(model, device="emulator", **options) as generator:
        tokens = list(generator.tokens(prompt := random_ids(25), max_tokens=40))
    assert len(set(tokens)) > 10
    assert_greedy(reference, prompt, tokens)
