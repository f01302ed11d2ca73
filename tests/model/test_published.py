"""The configurations of published models: what they mean, that they fit, and what changes are refused."""

import copy
import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from support.generation import tokenizer_files
from support.gradients import random_tokens
from support.published import FULL, LARGE, PUBLISHED, SLIDING

import ane_train
from ane_train import mil
from ane_train.cli.main import main
from ane_train.formats.hf.config import parse_config
from ane_train.kernels import Kernel, Plan, Spec
from ane_train.model import layers
from ane_train.model.architectures import ARCHITECTURES
from ane_train.options import Options

ALL = PUBLISHED | LARGE


def text_settings(name):
    return copy.deepcopy(ALL[name].get("text_config", ALL[name]))


@pytest.mark.parametrize("name", ALL)
def test_a_published_configuration_means_what_it_means_to_transformers(name):
    config, settings = parse_config(ALL[name]), text_settings(name)
    settings.pop("auto_map", None)
    with torch.device("meta"):
        reference = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**settings)
        )
    shapes = {name: tuple(each.shape) for name, each in reference.state_dict().items()}
    if reference.config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    assert config.parameter_shapes() == shapes
    tables = type(reference.model.rotary_emb)(reference.config)
    kinds = getattr(reference.config, "layer_types", None)
    window = getattr(reference.config, "sliding_window", None)
    kinds = kinds or [SLIDING if window else FULL] * config.num_hidden_layers
    for (first, *_), kind in zip(config.network.layers, kinds, strict=True):
        own = "" if hasattr(tables, "inv_freq") else f"{kind}_"
        for node in first.nodes:
            if isinstance(node, layers.Attention):
                assert node.window == (window if kind == SLIDING else None)
            elif isinstance(node, layers.Rope):
                rotation = node.rotation
                np.testing.assert_allclose(
                    rotation.frequencies(), getattr(tables, f"{own}inv_freq"), rtol=2e-6
                )
                cosines, _ = rotation.tables(np.zeros(1))
                assert cosines[0, 0] == pytest.approx(getattr(tables, f"{own}attention_scaling"))


@pytest.mark.parametrize("rank", [0, 16], ids=["full", "lora"])
@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "Qwen3.5 0.8B" else pytest.mark.slow) for name in PUBLISHED],
)
def test_a_published_shape_fits_every_chip_at_2048_tokens(name, rank, tmp_path, capsys):
    config = parse_config(PUBLISHED[name])
    for kernel in Plan(Spec.of(config, Options(seq_len=2048, lora_rank=rank))).all_kernels():
        module = mil.parse((source := kernel.source()).text)
        for chip in (each for each in mil.CHIPS.values() if name != "Phi-4" or each.max_extent > 16384):
            mil.check(module, source.blobs, chip, label=kernel.name)

    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    assert main(["inspect", f"--model={tmp_path}", "--seq-len=2048", f"--lora-rank={rank}", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["passes_rules"] and report["memory"]["stored_as"] != "float32"
    # Training keeps four floats for a weight, and LoRA at least 4 bits.
    least, most = (0.5, 16) if rank else (16, 32)
    assert least < report["memory_bytes"] / config.parameter_count() < most
    # Forward and backward, a token takes 4 FLOPs for each weight of a layer, and the chip does under 40e12.
    weights = sum(np.prod(shape) for key, shape in config.parameter_shapes().items() if ".layers." in key)
    assert 10 < report["modelled_step"]["tokens_per_s"] < 40e12 / (4 * weights)


def test_phi_4_is_refused_on_the_chips_that_it_is_too_wide_for():
    plan = Plan(Spec.of(parse_config(PUBLISHED["Phi-4"]), Options(seq_len=32, lora_rank=16)))
    with pytest.raises(ane_train.Error, match="not fit m1: one of its projections has 35,840 channels"):
        plan.check(mil.chip("m1"))


@pytest.mark.slow
def test_the_most_varied_layers_stay_within_a_macs_compiles_and_loaded_programs(ane_double, small_blocks):
    """Gemma 4 E2B's, narrow, with the choices that make the most programs, and a sample's beside them."""
    narrow = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "global_head_dim": 32}
    narrow |= {"num_attention_heads": 2, "hidden_size_per_layer_input": 32, "sliding_window": 32}
    narrow |= {"vocab_size": 320, "vocab_size_per_layer_input": 320}
    model = ane_train.Model.random(parse_config(text_settings("Gemma 4 E2B") | narrow))
    model.tokenizer_files = tokenizer_files()
    choices = {"plan": "classic", "weights": "baked", "dw_share": 0.5, "classifier_share": 0.5}
    with ane_train.Trainer(model, device="ane", seq_len=96, lora_rank=2, **choices) as trainer:
        assert np.isfinite(trainer.step(random_tokens(320, 1, 96)))
        trainer.sample([1] * 130, max_tokens=1)
        device = trainer.device_model.device
        assert 40 < device.loaded_programs <= 64 and device.compiles <= 100


def test_an_exported_olmo_3_has_its_base_in_both_types_of_layer():
    config = parse_config(PUBLISHED["OLMo 3 7B"] | {"rope_theta": 1e4, "layer_types": None})
    written = config.architecture.write(config)
    assert parse_config(written) == config and written["layer_types"] == PUBLISHED["OLMo 3 7B"]["layer_types"]
    rope = transformers.AutoConfig.for_model(**written).rope_parameters
    assert rope[SLIDING] == {"rope_type": "default", "rope_theta": 1e4}
    assert (rope[FULL]["rope_type"], rope[FULL]["rope_theta"]) == ("yarn", 1e4)


def test_phi_keeps_its_window_whatever_layer_types_says():
    config = parse_config(PUBLISHED["Phi-3 mini 4k"] | {"layer_types": [FULL] * 32})
    assert config.network.layers[0][0].nodes[-2].window == 2047


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Gemma 3 4B", {"final_logit_softcapping": 30.0}),
        ("Gemma 3 4B", {"attn_logit_softcapping": 50.0}),
        ("Gemma 3 4B", {"use_bidirectional_attention": True}),
        ("Gemma 3 4B", {"hidden_activation": "gelu"}),
        ("Gemma 3 4B", {"layer_types": [FULL]}),
        ("Gemma 3 4B", {"sliding_window": 0}),
        ("Gemma 3 4B", {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2}}}),
        ("Gemma 4 E2B", {"num_experts": None, "enable_moe_block": True}),
        ("Gemma 4 E2B", {"num_global_key_value_heads": 3, "attention_k_eq_v": True}),
        ("Gemma 4 E2B", {"use_bidirectional_attention": "all"}),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 33}),
        ("Gemma 4 E2B", {"per_layer_config": {"4": {"head_dim": 512}}}),
        ("Gemma 4 E2B", {"rope_scaling": {"rope_type": "linear", "factor": 8}}),
        ("Qwen3.5 0.8B", {"output_gate_type": "sigmoid"}),
        ("Qwen3.5 0.8B", {"num_experts": 4}),
        ("Qwen3.5 0.8B", {"attn_output_gate": False}),
        ("Qwen3.5 0.8B", {"linear_num_value_heads": 24}),
        ("LFM2 1.2B", {"model_type": "lfm2_moe"}),
        ("LFM2 1.2B", {"block_use_swiglu": False}),
        ("LFM2 1.2B", {"use_pos_enc": False}),
        ("LFM2 1.2B", {"theta": 1e4}),
        ("LFM2 1.2B", {"full_attn_idxs": "2,5"}),
        ("LFM2 1.2B", {"layer_types": ["conv", SLIDING] * 8}),
        ("Ministral 3 3B", {"is_causal": False}),
        ("Ministral 3 3B", {"rope_parameters": {"rope_theta": 1e6}}),
        ("SmolLM3 3B", {"use_sliding_window": True}),
        ("SmolLM3 3B", {"no_rope_layers": [2] * 36}),
        ("Granite 3.3 2B", {"attention_bias": True}),
        ("Granite 3.3 2B", {"mlp_bias": True}),
        ("Granite 3.3 2B", {"logits_scaling": 0}),
        ("Granite 3.3 2B", {"model_type": "granitemoehybrid"}),
        ("OLMo 2 7B", {"sliding_window": 4096}),
        ("OLMo 3 7B", {"attention_bias": True}),
        ("OLMo 3 7B", {"sliding_window": None}),
        ("OLMo 3 7B", {"rope_parameters": {SLIDING: {"rope_type": "linear", "factor": 2}}}),
        ("OLMo 3 7B", {"rope_parameters": {SLIDING: {"rope_theta": 1e4}}}),
        ("Phi-4 mini", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("Phi-4 mini", {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("Phi-3 mini 4k", {"partial_rotary_factor": 0.01}),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(name, settings):
    with pytest.raises(ane_train.Error, match=next(iter(settings))):
        parse_config(text_settings(name) | settings)


@pytest.mark.parametrize(
    "name", [*{text_settings(name)["model_type"]: name for name in PUBLISHED}.values(), *list(LARGE)[:3]]
)
def test_any_value_under_any_key_gives_a_model_or_an_error(name):
    settings = text_settings(name)
    settings |= {key: value[:4] for key, value in settings.items() if isinstance(value, list)}
    settings = ARCHITECTURES.get(settings["model_type"], ARCHITECTURES["mistral"]).defaults | settings
    settings["num_hidden_layers"] = 4
    if "num_kv_shared_layers" in settings:
        settings |= {"layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
    parse_config(settings)

    def damaged(tree):
        for key, value in tree.items():
            odd = [None, 0, -1, 1, 0.5, 10**30, "x", [], [None] * 4, [[]] * 4, {}, {"a": 1}, True]
            for other in [*odd, *(damaged(value) if isinstance(value, dict) else ())]:
                yield tree | {key: other}

    refused = 0
    for each in damaged(settings):
        try:
            config = parse_config(each)
            config.architecture.write(config), config.rope_frequencies()
        except ane_train.Error:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "billions", "active", "chips"),
    [
        ("Qwen3-30B-A3B", 30.5, 3.4, mil.CHIPS),
        pytest.param("Qwen3.5-35B-A3B", 34.7, 3.5, mil.CHIPS, marks=pytest.mark.slow),
        pytest.param("Gemma 4 26B-A4B", 25.2, 3.8, mil.CHIPS, marks=pytest.mark.slow),
        pytest.param("Gemma 4 12B", 11.9, 11.9, mil.CHIPS, marks=pytest.mark.slow),
        pytest.param("Gemma 4 31B", 30.7, 30.7, ("m4", "m5", "m6"), marks=pytest.mark.slow),
    ],
)
def test_a_large_model_has_its_published_size_and_fits_these_chips(name, billions, active, chips):
    config = parse_config(LARGE[name])
    counts = config.parameter_count(), config.active_parameter_count()
    assert [round(count / 1e9, 1) for count in counts] == [billions, active]
    targets = ("all-linear", "experts") if config.network.experts else "all-linear"
    plan = Plan(Spec.of(config, Options(seq_len=2048, lora_rank=8, lora_targets=targets)))
    modules = [(mil.parse(source.text), source.blobs) for source in map(Kernel.source, plan.all_kernels())]
    for chip in mil.CHIPS.values():
        with nullcontext() if chip.name in chips else pytest.raises(ane_train.Error, match="the width"):
            for module, blobs in modules:
                mil.check(module, blobs, chip)
