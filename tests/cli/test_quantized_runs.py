"""Runs on a quantised base, from the checkpoint to mlx-lm and back."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from support import runs
from support.generation import NEAR_TIE, tokenizer_files
from support.gradients import assert_matches, random_tokens
from support.models import load_reference, random_reference
from support.runs import as_flags, story

import ane_train
from ane_train import formats
from ane_train.cli.main import main
from ane_train.inference import Generator
from ane_train.model.quantized import QuantizedWeight

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

SETTINGS = {"seq_len": 32, "accum": 1, "warmup": 1, "lr": 0.01, "lora_rank": 4, "device": "emulator"}
PROMPT = [5, 80, 211, 7]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It holds a model in `floats`, and mlx-lm's 4-bit conversion of that in `mlx`."""
    root = tmp_path_factory.mktemp("quantised")
    model = load_reference(random_reference(hidden_size=192, intermediate_size=128), root / "reference")
    model.tokenizer_files = tokenizer_files()
    model.save(root / "floats")
    mlx_lm.convert(str(root / "floats"), str(root / "mlx"), quantize=True, dtype="float32")
    (root / "story.txt").write_text(story())
    return root


def train(root, out, **options):
    given = {"data": root / "story.txt", "out": out, "steps": 6, "save_every": 3, "eval_batches": 100}
    assert main(["train", *as_flags(given | SETTINGS | options)]) == 0
    return json.loads((out / "run.json").read_text())


def evaluated(source, *flags):
    return runs.evaluation("--model", source, *flags)["loss"]


def greedy(source, **options):
    with Generator(source, device="emulator", **options) as generator:
        return list(generator.tokens(PROMPT, max_tokens=24))


def is_greedy_in_mlx_lm(tokens, base, adapter=None):
    """Whether each token is mlx-lm's choice after those before it, or all but ties with that."""
    model = mlx_lm.load(str(base), adapter_path=adapter and str(adapter))[0]
    logits = np.array(model(mx.array([PROMPT + tokens[:-1]]))[0, len(PROMPT) - 1 :])
    return (logits.max(axis=1) - logits[np.arange(len(tokens)), tokens]).max() < NEAR_TIE


def test_lora_gradients_match_peft_on_the_twin_that_mlx_lm_dequantises(root, tmp_path):
    mlx_lm.convert(str(root / "mlx"), str(tmp_path / "twin"), dequantize=True, dtype="float32")
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin", dtype=torch.float32)
    adapted = peft.get_peft_model(twin, peft.LoraConfig(r=8, target_modules="all-linear"))
    random = torch.Generator().manual_seed(3)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, 0.05, generator=random)
    adapted.save_pretrained(tmp_path / "adapter")
    formats.read_adapter(tmp_path / "adapter", model := ane_train.load(root / "mlx"))
    with ane_train.Trainer(model, seq_len=64, device="emulator") as trainer:
        assert trainer.resolved_options.weights == "streamed"
        assert_matches(trainer, adapted, random_tokens(320, 1, 64), tolerance=0.01)


@pytest.mark.parametrize(("base", "quantize"), [("mlx", None), ("floats", "int4"), ("floats", "int8")])
def test_a_run_resumes_evaluates_and_exports_on_the_base_that_it_learnt_on(base, quantize, root, tmp_path):
    out = tmp_path / "run"
    assert train(root, out, model=root / base, quantize=quantize)["resolved"]["weights"] == "streamed"
    unbroken = runs.metrics(out)
    shutil.rmtree(out / "checkpoints" / "step-00000006")
    assert main(["train", "--resume", "--out", str(out), "--recompute", "on"]) == 0
    assert [each["loss"] for each in runs.metrics(out)] == [each["loss"] for each in unbroken]
    assert evaluated(out) == pytest.approx(unbroken[-1]["val_loss"], abs=1e-5)

    assert main(["export", str(out), "--to", str(tmp_path / "merged")]) == 0
    data = ("--data", root / "story.txt", "--seq-len", 32, "--eval-batches", 3)
    assert evaluated(tmp_path / "merged", *data) == pytest.approx(evaluated(out, *data), abs=2e-3)


@pytest.mark.parametrize(("base", "quantize"), [("mlx", None), ("floats", "int4")])
def test_mlx_lm_writes_our_greedy_text_with_our_adapter(base, quantize, root, tmp_path, capsys):
    train(root, tmp_path / "run", model=root / base, quantize=quantize, eval_batches=0)
    export = ["export", str(tmp_path / "run"), "--to", str(tmp_path / "adapter"), "--format", "mlx"]
    assert main(export) == bool(quantize)
    assert main([*export, "--allow", "other-base"]) == 0
    assert ("mlx_lm.convert" in capsys.readouterr().err) == bool(quantize)
    for prefill in ("device", "gpu"):
        ours = greedy(tmp_path / "run", prefill=prefill)
        assert is_greedy_in_mlx_lm(ours, root / "mlx", tmp_path / "adapter")
        assert not is_greedy_in_mlx_lm(ours, root / "mlx")


def test_generation_quantises_as_mlx_lm_does(root):
    assert is_greedy_in_mlx_lm(greedy(root / "floats", quantize="int4"), root / "mlx")
    assert not is_greedy_in_mlx_lm(greedy(root / "floats"), root / "mlx")


def test_a_quantised_base_that_no_folder_holds_is_kept_with_the_run(root, tmp_path):
    model = ane_train.load(root / "mlx")
    model.origin = None
    with ane_train.Trainer(model, steps=2, **SETTINGS) as trainer:
        trainer.fit(root / "story.txt", out=tmp_path / "run", eval_batches=0, sample_prompt="A heron")
    for name, weight in ane_train.load(tmp_path / "run").parameters.items():
        assert isinstance(weight, QuantizedWeight) == (weight.ndim == 2)
        np.testing.assert_array_equal(np.asarray(weight), np.asarray(model.parameters[name]))


def test_a_baked_int8_run_stays_baked(root, tmp_path, refusal):
    out = tmp_path / "run"
    train(root, out, model=root / "floats", quantize="int8", weights="baked", steps=2, eval_batches=0)
    assert ane_train.load(out).adapter.base_bits is None
    assert "--weights was baked" in refusal(["train", "--resume", "--out", out, "--weights", "streamed"])


def test_a_quantize_that_does_little_says_so(root, caplog):
    Generator(root / "mlx", device="emulator", quantize="int8").tokens(PROMPT)
    assert 'quantize="int8" has no effect: this model is in 4 bits' in caplog.text
    model = load_reference(random_reference(), root / "narrow")
    Generator(model, device="emulator", quantize="int4").tokens(PROMPT)
    assert "whose rows are not whole groups of 64" in caplog.text


def test_train_counts_the_weights_as_stored_before_it_reads_any(root, tmp_path, refusal, monkeypatch):
    settings = json.loads((root / "mlx" / "config.json").read_text()) | {"vocab_size": 2_000_000}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    flags = ["train", "--model", tmp_path, "--lora-rank", 8, "--seq-len", 32, "--out", tmp_path / "run"]
    flags += ["--offload", "off"]
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "0.5")
    assert "of 0.5 GB (weights 0.5," in refusal(flags)
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "1.5")
    assert "has neither model.safetensors" in refusal(flags)


def test_inspect_says_from_the_config_alone_whether_a_run_fits(root, tmp_path, capsys, monkeypatch):
    def memory(*flags):
        assert main(["inspect", "--model", str(tmp_path), "--json", "--lora-rank", "8", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    settings = json.loads((root / "mlx" / "config.json").read_text()) | {"vocab_size": 2_000_000}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "3")
    found = memory()
    assert found["memory"]["fits"] and found["options"]["weights"] == "streamed"
    assert found["memory"]["parts"]["weights"] == pytest.approx(2 * 2e6 * 192 * 5 / 8, rel=0.01)
    staged = memory("--weights", "separate")
    assert staged["memory_bytes"] > 3e9 > found["memory_bytes"]
    assert not staged["memory"]["fits"] and "--weights streamed" in staged["memory"]["advice"]
