"""llama.cpp computes from a GGUF export what transformers computes from the model."""

import json
import sys
from dataclasses import replace
from string import ascii_lowercase

import gguf
import numpy as np
import pytest
from support.experts import MIXTURES, mixture
from support.export_models import (
    WORLD_TEXT,
    always_saying,
    as_files,
    byte_level_files,
    small_model,
    split_by,
    with_trained_adapter,
)
from support.gguf_programs import FOR_LLAMA_CPP, llama_ids, llama_logits, llama_reply, ollama_server
from support.models import KINDS, load_reference, random_reference, reference_logits, saved_logits
from support.toolchain import require_fetched, run

import ane_train
from ane_train import Error, Model, formats
from ane_train.cli.main import main
from ane_train.data import Tokenizer
from ane_train.formats.gguf import vocabulary
from ane_train.model import PRESETS, RopeScaling

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
FULL, SLIDING = "full_attention", "sliding_attention"
PROMPT = WORLD_TEXT[:90]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "attention_factor": 1.5}
# Eight roundings, each of up to half a step: of 11 bits, of 8 bits, and of 127 steps.
TOLERANCES = {"fp32": 8 * 2**-11, "fp16": 8 * 2**-11, "bf16": 8 * 2**-8, "q8_0": 8 / 127}


def relative_error(model, expected_logits, folder, dtype):
    model.tokenizer_files = byte_level_files()
    formats.export(model, folder, "gguf", dtype, allow=["other-tokens", "no-template"])
    expected = expected_logits([Tokenizer(model.tokenizer_files).encode(PROMPT)])[0, -1]
    return np.linalg.norm(llama_logits(folder, PROMPT) - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        *((kind, FOR_LLAMA_CPP.get(kind, {}), "fp16") for kind in KINDS),
        ("qwen3", {"rope_theta": 100.0, "rope_scaling": YARN}, "fp16"),
        ("phi3", {"original_max_position_embeddings": 32}, "fp16"),
        ("qwen2", {"head_dim": 16}, "fp16"),
        ("olmo3", {"head_dim": 16, "layer_types": [FULL], "rope_scaling": YARN}, "fp16"),
        ("qwen3", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "fp16"),
        ("gemma3_text", {"layer_types": [SLIDING] * 5 + [FULL], "num_hidden_layers": 7}, "fp16"),
        ("gemma3_text", {"layer_types": [FULL], "tie_word_embeddings": False}, "fp16"),
        ("lfm2", {"head_dim": 16, "conv_L_cache": 4, "tie_word_embeddings": False}, "q8_0"),
        ("llama", {}, "fp32"),
        ("llama3", {}, "bf16"),
        ("qwen3", {}, "q8_0"),
    ],
)
def test_logits(kind, settings, dtype, tmp_path):
    reference = random_reference(kind, **settings)
    model = load_reference(reference, tmp_path / "model")
    error = relative_error(model, lambda ids: reference_logits(reference, ids), tmp_path / "out", dtype)
    assert error < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("kind", "settings", "dtype"),
    [
        ("gemma4_text", {}, "fp16"),
        ("gemma4_text", {"enable_moe_block": False}, "fp16"),
        ("qwen3_moe", {}, "fp16"),
        pytest.param("qwen3_5_moe_text", {}, "fp16", marks=pytest.mark.slow),
        ("qwen3_moe", {"num_experts_per_tok": 11}, "q8_0"),  # whose rounding would change the routes
    ],
)
def test_logits_of_experts_that_choose_with_an_adapter_merged(kind, settings, dtype, tmp_path):
    model = load_reference(mixture(kind, **settings), tmp_path / "model")
    with_trained_adapter(
        model, targets=("all-linear", "experts") if model.config.network.experts else "v_proj"
    )
    model.save(tmp_path / "merged")
    error = relative_error(model, lambda ids: saved_logits(tmp_path / "merged", ids), tmp_path / "out", dtype)
    assert error < TOLERANCES[dtype]


@pytest.mark.parametrize("settings", [{"norm_topk_prob": False}, {"mlp_only_layers": [0]}], ids=str)
def test_experts_that_llama_cpp_would_run_differently_are_refused(settings, tmp_path):
    model = load_reference(mixture("qwen3_moe", **settings), tmp_path / "model")
    with pytest.raises(Error, match="needs experts in every layer, and norm_topk_prob"):
        formats.export(model, tmp_path / "out", "gguf")


@pytest.mark.parametrize("kind", ["llama", "granite"])
def test_an_adapter_and_the_residual_scale_are_merged(kind, tmp_path):
    loaded = load_reference(random_reference(kind), tmp_path / "model")
    model = with_trained_adapter(Model(replace(loaded.config, residual_scale=0.5), loaded.parameters))
    model.save(tmp_path / "merged")
    error = relative_error(model, lambda ids: saved_logits(tmp_path / "merged", ids), tmp_path / "out", None)
    assert error < TOLERANCES["fp16"]


def test_q8_0_is_what_llama_quantize_makes_of_the_fp32_file(tmp_path):
    model = small_model(byte_level_files())
    for dtype in ("fp32", "q8_0"):
        formats.export(model, tmp_path / dtype, "gguf", dtype)
    program = require_fetched("llama.cpp") / "bin/llama-quantize"
    run(program, tmp_path / "fp32/model.gguf", tmp_path / "theirs.gguf", "Q8_0", 1)
    ours, theirs = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(tmp_path / file).tensors}
        for file in ("q8_0/model.gguf", "theirs.gguf")
    )
    assert ours == theirs


def test_rows_that_q8_0_cannot_hold_stay_fp16(tmp_path, caplog):
    formats.export(small_model(byte_level_files(), intermediate_size=40), tmp_path, "gguf", "q8_0")
    types = {
        tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors
    }
    assert [types[f"blk.0.ffn_{name}.weight"] for name in ("up", "down", "norm")] == ["Q8_0", "F16", "F32"]
    assert "stay in fp16" in caplog.text
    assert np.isfinite(llama_logits(tmp_path, PROMPT)).all()


@pytest.mark.parametrize(("token", "stops"), [("<|begin|>", True), ("<|im_start|>", True), ("a", False)])
def test_llama_cpp_stops_at_tokens_that_it_does_not_know_by_name(token, stops, tmp_path):
    """One ends the template's turns, and one is listed in the generation settings."""
    files = byte_level_files(template="{% for m in messages %}{{ m.content }}<|begin|>{% endfor %}>")
    files |= as_files(generation_config={"eos_token_id": 1})
    model = always_saying(small_model(files), *Tokenizer(files).encode(token))
    formats.export(model, tmp_path, "gguf")
    assert llama_reply(tmp_path, "Hello", 3) == (("", "stop") if stops else ("aaa", "length"))


def test_the_file_holds_every_template_and_the_sampling_settings(tmp_path):
    templates = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    files = byte_level_files(template=[{"name": name, "template": text} for name, text in templates.items()])
    files |= as_files(generation_config={"temperature": 0.5, "top_k": 20})
    formats.export(small_model(files), tmp_path, "gguf", allow="no-template")
    fields = {key: field.contents() for key, field in gguf.GGUFReader(tmp_path / "model.gguf").fields.items()}
    assert fields["tokenizer.chat_template"] == "{{ messages[0].content }}"
    assert fields["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (0.5, 20)


def test_a_tokenizer_that_ollama_would_override_stops_the_export(tmp_path):
    with pytest.raises(Error, match=r"Ollama applies the rules of qwen3's usual .* allow=.other-tokens."):
        formats.export(small_model(byte_level_files(), qk_norm=True), tmp_path, "gguf")


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_ollama_takes_llama_3s_pattern_for_lfm2_under_either_name(ignore_merges, tmp_path):
    model = load_reference(random_reference("lfm2", **FOR_LLAMA_CPP["lfm2"]), tmp_path / "model")
    model.tokenizer_files = byte_level_files()
    with pytest.raises(Error, match="Ollama applies the rules of lfm2's usual"):
        formats.export(model, tmp_path / "out", "gguf")
    model.tokenizer_files = byte_level_files(split_by(vocabulary._LLAMA3), ignore_merges=ignore_merges)
    formats.export(model, tmp_path / "out", "gguf")
    assert llama_ids(tmp_path / "out", WORLD_TEXT) == Tokenizer(model.tokenizer_files).encode(WORLD_TEXT)


@pytest.mark.parametrize("settings", [{"conv_bias": True}, {"conv_L_cache": 1}, {"head_dim": 32}], ids=str)
def test_an_lfm2_that_a_format_cannot_describe_is_refused(settings, tmp_path):
    config = load_reference(random_reference("lfm2", **FOR_LLAMA_CPP["lfm2"] | settings), tmp_path).config
    with pytest.raises(Error, match=next(iter(settings))):
        formats.check_exportable(config, False, "gguf")
    with pytest.raises(Error, match="format cannot express"):
        formats.check_exportable(config, False, "llama2c")


def test_a_window_that_llama_cpp_ignores_ends_the_context(tmp_path, caplog):
    model = load_reference(random_reference("mistral"), tmp_path / "model")
    model.tokenizer_files = byte_level_files()
    formats.export(model, tmp_path / "out", "gguf")
    assert gguf.GGUFReader(tmp_path / "out/model.gguf").fields["llama.context_length"].contents() == 24
    assert "ignores this model's sliding window" in caplog.text


def test_what_llama_cpp_cannot_compute_is_refused_without_weights():
    config = replace(PRESETS["qwen3-0.6b"], rope_scaling=RopeScaling("llama3", 8.0))
    with pytest.raises(Error, match="no llama3 RoPE scaling for qwen3"):
        formats.check_exportable(config, False, "gguf")


def test_layers_that_a_format_cannot_describe_are_refused(tmp_path):
    settings = {"layer_types": [FULL, SLIDING], "rope_scaling": None, "rope_theta": 1e4, "rms_norm_eps": 1e-5}
    config = load_reference(random_reference("gemma3_text", head_dim=16, **settings), tmp_path).config
    with pytest.raises(Error, match="every Nth layer"):
        formats.check_exportable(config, False, "gguf")
    with pytest.raises(Error, match="cannot express the layers of Gemma 3"):
        formats.check_exportable(config, False, "llama2c")


@pytest.mark.parametrize(
    "settings", [{"layer_types": [SLIDING, FULL]}, {"head_dim": 32}, {"tie_word_embeddings": True}], ids=str
)
def test_an_olmo_that_llama_cpp_cannot_compute_is_refused(settings, tmp_path):
    config = load_reference(random_reference("olmo3", **FOR_LLAMA_CPP["olmo3"] | settings), tmp_path).config
    with pytest.raises(Error, match=next(iter(settings))):
        formats.check_exportable(config, False, "gguf")


@pytest.mark.parametrize(
    ("kind", "title"), [("granite", "Granite"), ("olmo2", "OLMo 2"), ("olmo3", "OLMo 3")]
)
def test_llama2c_refuses_other_layers_in_llama_2s_shape(kind, title, tmp_path):
    config = load_reference(random_reference(kind, head_dim=16), tmp_path).config
    config = replace(config, rope_theta=1e4, rope_scaling=None, rms_norm_eps=1e-5)
    with pytest.raises(Error, match=f"cannot express the layers of {title}"):
        formats.check_exportable(config, False, "llama2c")


def test_without_the_package_there_is_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert main(["export", "tiny", "--to", str(tmp_path / "out"), "--format", "gguf"]) == 1
    assert capsys.readouterr().err == "error: the format gguf needs the package gguf: pip install gguf\n"


@pytest.mark.slow
def test_a_fine_tuned_smollm2_replies_and_stops(tmp_path):
    question, answer = "Who keeps the lighthouse?", "Zoë has kept it since 1848."
    (tmp_path / "chat.jsonl").write_text(json.dumps({"prompt": question, "completion": answer}) + "\n")
    flags = ["--model", SMOLLM2, "--data", tmp_path / "chat.jsonl"]
    flags += ["--out", tmp_path / "run", "--lora-rank", 8, "--seq-len", 64, "--steps", 12, "--accum", 1]
    flags += ["--lr", 1e-3, "--warmup", 1, "--device", "emulator"]
    assert main(["train", *map(str, flags)]) == 0
    cases = [(tmp_path / "run", question, answer)]
    cases += [
        (
            SMOLLM2,
            "What is the capital of France? Answer in one short sentence.",
            "The capital of France is Paris.",
        )
    ]
    with ollama_server(tmp_path) as ollama:
        for number, (source, question, answer) in enumerate(cases):
            model, folder = ane_train.load(source), tmp_path / f"out{number}"
            assert ane_train.generate(model, question, max_tokens=40, device="emulator") == answer
            for dtype in ("fp16", "q8_0"):
                formats.export(model, folder, "gguf", dtype, allow="other-tokens")
                assert llama_reply(folder, question, 40) == (answer, "stop")
                ollama.create("smollm2", folder)
                result = ollama.chat("smollm2", [{"role": "user", "content": question}], 40)
                assert (result["message"]["content"], result["done_reason"]) == (answer, "stop")
    assert llama_ids(folder, WORLD_TEXT) == Tokenizer(model.tokenizer_files).encode(WORLD_TEXT)


@pytest.mark.slow
def test_ollama_computes_what_llama_cpp_computes_with_experts_in_4_bits(tmp_path):
    with ollama_server(tmp_path) as ollama:
        for kind in MIXTURES:
            model = load_reference(mixture(kind, tie_word_embeddings=False), tmp_path / f"{kind}-model")
            model.tokenizer_files, folder = byte_level_files(), tmp_path / kind
            letters = [Tokenizer(model.tokenizer_files).encode(letter)[0] for letter in ascii_lowercase]
            model.parameters["lm_head.weight"][np.setdiff1d(range(320), letters)] = 0
            formats.export(model, folder, "gguf", quantize="int4", allow=["other-tokens", "no-template"])
            ollama.create(kind, folder)
            logits = llama_logits(folder, "jxq")
            expected = logits.max() - np.log(np.exp(logits).sum())
            assert ollama.best_logprob(kind, "jxq") == pytest.approx(expected, abs=0.02), kind
