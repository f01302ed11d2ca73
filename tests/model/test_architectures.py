"""What sets each family apart in its files. test_families.py has what they all must do."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from support.export_models import with_trained_adapter
from support.generation import assert_greedy, model_pair, random_ids
from support.gradients import assert_matches, random_tokens
from support.models import load_reference, random_reference, reference_logits, saved_logits
from support.published import FULL, PUBLISHED, SLIDING

import ane_train
from ane_train import formats, mil
from ane_train.cli.main import main
from ane_train.device import open_device
from ane_train.formats.huggingface_config import parse_config
from ane_train.kernels import Plan, Spec
from ane_train.model import layers
from ane_train.model.architectures import ARCHITECTURES
from ane_train.options import Options
from ane_train.tuning.autotuner import scale_model, time_pass
from ane_train.tuning.job import Job


def text_settings(name):
    return copy.deepcopy(PUBLISHED[name].get("text_config", PUBLISHED[name]))


def test_nothing_from_the_runtime_up_names_a_family():
    names = "|".join({re.sub(r"[\d_].*", "", kind) for kind in ARCHITECTURES})
    root = Path(ane_train.__file__).parent
    packages = ("kernels", "runtime", "tuning", "inference", "runs", "training", "cli")
    texts = {path.name: path.read_text() for each in packages for path in (root / each).rglob("*.py")}
    named = re.compile(rf"(?i)\b({names})(?!2c|\.cpp|2-135M|[a-z])")
    assert [name for name, text in texts.items() if named.search(text)] == []


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_configuration_means_what_it_means_to_transformers(name):
    config, settings = parse_config(PUBLISHED[name]), text_settings(name)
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
    kinds = kinds or [SLIDING if reference.config.sliding_window else FULL] * config.num_hidden_layers
    for (first, *_), kind in zip(config.network.layers, kinds, strict=True):
        own = "" if hasattr(tables, "inv_freq") else f"{kind}_"
        for node in first.nodes:
            if isinstance(node, layers.Attention):
                assert node.window == (reference.config.sliding_window if kind == SLIDING else None)
            elif isinstance(node, layers.Rope):
                rotation = node.rotation
                np.testing.assert_allclose(
                    rotation.frequencies(), getattr(tables, f"{own}inv_freq"), rtol=2e-6
                )
                cosines, _ = rotation.tables(np.zeros(1))
                assert cosines[0, 0] == pytest.approx(getattr(tables, f"{own}attention_scaling"))


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_shape_fits_every_chip_at_2048_tokens(name, tmp_path, capsys):
    plan = Plan(Spec.of(parse_config(PUBLISHED[name]), Options(seq_len=2048, lora_rank=16)))
    for chip in mil.CHIPS.values():
        plan.check(chip)
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    assert (
        main(["inspect", "--model", str(tmp_path), "--seq-len", "2048", "--lora-rank", "16", "--json"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["memory_bytes"] > plan.spec.config.parameter_count() / 2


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
        ("Gemma 4 E2B", {"enable_moe_block": True}),
        ("Gemma 4 E2B", {"attention_k_eq_v": True}),
        ("Gemma 4 E2B", {"use_bidirectional_attention": "all"}),
        ("Gemma 4 E2B", {"num_kv_shared_layers": 33}),
        ("Gemma 4 E2B", {"per_layer_config": {"4": {"head_dim": 512}}}),
        ("Qwen3.5 0.8B", {"model_type": "qwen3_5_moe_text"}),
        ("Qwen3.5 0.8B", {"attn_output_gate": False}),
        ("Qwen3.5 0.8B", {"linear_num_value_heads": 24}),
        ("Ministral 3 3B", {"is_causal": False}),
        ("Ministral 3 3B", {"rope_parameters": {"rope_theta": 1e6}}),
        ("SmolLM3 3B", {"use_sliding_window": True}),
        ("SmolLM3 3B", {"no_rope_layers": [2] * 36}),
        ("Phi-4 mini", {"resid_pdrop": 0.1}),
        ("Phi-4 mini", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("Phi-4 mini", {"rope_scaling": {"type": "linear", "factor": 2}}),
        ("Phi-3 mini 4k", {"partial_rotary_factor": 0.01}),
    ],
    ids=str,
)
def test_other_settings_are_refused_by_name(name, settings):
    with pytest.raises(ane_train.Error, match=next(iter(settings))):
        parse_config(text_settings(name) | settings)


@pytest.mark.parametrize("name", PUBLISHED)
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


WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2", WINDOW),
        ("qwen3", WINDOW | {"rope_theta": 100.0, "rope_scaling": YARN}),
        ("phi3", {"original_max_position_embeddings": 39, "sliding_window": 9, "intermediate_size": 172}),
        ("phi3", {"original_max_position_embeddings": 40}),
        (
            "gemma4_text",
            {"num_kv_shared_layers": 0, "num_hidden_layers": 2, "hidden_size_per_layer_input": 0},
        ),
        ("qwen3_5_text", {"linear_num_value_heads": 2, "linear_value_head_dim": 20, "hidden_size": 84}),
        ("ministral", {"layer_types": [FULL, SLIDING], "sliding_window": 9}),
    ],
    ids=str,
)
def test_settings_that_the_examples_lack(kind, settings, tmp_path):
    reference, tokens = random_reference(kind, **settings), random_tokens(320, 1, 40)
    model = load_reference(reference, tmp_path / "in")
    with ane_train.Trainer(model, seq_len=40, device="emulator") as trainer:
        assert_matches(trainer, reference, tokens)
    model.save(tmp_path / "out")
    np.testing.assert_array_equal(saved_logits(tmp_path / "out", tokens), reference_logits(reference, tokens))


def test_generation_takes_longropes_long_factors_for_a_long_request():
    reference, model = model_pair("phi3", original_max_position_embeddings=32)
    with ane_train.Generator(model, device="emulator") as generator:
        for prompt in (random_ids(9), random_ids(40), random_ids(12)):
            assert_greedy(reference, prompt, list(generator.tokens(prompt, max_tokens=16)))


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text"])
def test_the_model_that_is_timed_has_each_kind_of_projection(kind):
    _, model = model_pair(kind)
    options = Options(lora_rank=2, lora_targets="k_proj", seq_len=32)
    job = scale_model(Job(model, open_device("emulator"), True), options)
    assert job.model.config.projection_paths == model.config.projection_paths
    assert time_pass(job, options) > 0


def test_lora_targets_are_a_familys_own(tmp_path):
    model = load_reference(random_reference("phi3"), tmp_path)
    with pytest.raises(ane_train.Error, match="cannot target q_proj in Phi-3; its projections are qkv_proj"):
        ane_train.Trainer(model, lora_rank=2, lora_targets="q_proj,o_proj", device="emulator")
    with ane_train.Trainer(
        model, lora_rank=2, lora_targets="qkv_proj", seq_len=8, device="emulator"
    ) as trainer:
        _, gradients = trainer.loss_and_grads(random_tokens(320, 1, 8))
    assert {name.split(".")[4] for name in gradients} == {"qkv_proj"}


def test_phi_keeps_its_window_whatever_layer_types_says():
    settings = {"model_type": "phi3", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    settings |= {"num_attention_heads": 2, "vocab_size": 64, "sliding_window": 1024}
    settings["layer_types"] = ["full_attention"]
    assert parse_config(settings).network.layers[0][0].nodes[-2].window == 1024


def test_gemma_4_refuses_a_rope_scaling_that_it_would_not_read():
    with pytest.raises(ane_train.Error, match="rope_scaling"):
        parse_config({"model_type": "gemma4_text", "rope_scaling": {"rope_type": "linear", "factor": 8}})


@pytest.mark.parametrize(
    "options",
    [
        {"chip": "m4"},
        {"chip": "m1", "weights": "packed", "dw_share": 1.0},
        {"chip": "m6", "dw_share": 1.0, "lora_rank": 4},
    ],
    ids=str,
)
def test_a_branch_with_no_norm_reads_a_residual_beyond_fp16(options, tmp_path):
    """Gemma 4's gate for each layer. One token has a massive channel, as those of trained models do."""
    reference = random_reference(
        "gemma4_text", num_hidden_layers=2, num_kv_shared_layers=0, tie_word_embeddings=False
    )
    tokens, seen = random_tokens(320, 1, 40), []
    with torch.no_grad():
        reference.model.embed_tokens.weight[tokens[0, 3], 5] = 3e4
        for layer in reference.model.layers:
            layer.per_layer_input_gate.weight[:, 5] *= 1e-3
            layer.per_layer_input_gate.register_forward_pre_hook(lambda _, x: seen.append(x[0].abs().max()))
    model = load_reference(reference, tmp_path / "base")
    if rank := options.get("lora_rank"):
        adapter = with_trained_adapter(model, rank).adapter
        for name in (name for name in adapter.parameters if "input_gate.lora_A" in name):
            adapter.parameters[name][:, 5] *= 1e-3
        formats.export(model, tmp_path / "adapter", "peft")
        reference = PeftModel.from_pretrained(reference, tmp_path / "adapter", is_trainable=True)
    with ane_train.Trainer(model, seq_len=40, device="emulator", **options) as trainer:
        assert_matches(trainer, reference, tokens)
    assert min(seen) > 65504
