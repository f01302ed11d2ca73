"""A 4-bit SmolLM2 keeps a gentle fine-tune in mlx-lm and in llama.cpp. Run with -s to see the figures."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from support.gguf_programs import llama_server, ollama_server
from support.real_data import real_file

import ane_train
from ane_train import formats
from ane_train.formats.run import tokens
from ane_train.formats.run.folder import RunFolder

pytestmark = pytest.mark.slow

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    chats = list(map(json.loads, real_file("short-chats.jsonl").read_text().splitlines()[:60]))
    folder = tmp_path_factory.mktemp("smollm2") / "run"
    ane_train.finetune(SMOLLM2, chats, out=folder, quantize="int4", lr=1e-4, sample_tokens=0, quiet=True)
    return RunFolder(folder)


def held_out(run):
    return list(tokens.open_data(run, run.description(), run.description().options).exchanges())


def in_mlx_lm(folder, exchanges):
    model, losses = mlx_lm.load(str(folder))[0], []
    for each in exchanges:
        logits = model(mx.array([each.prompt_ids + each.reply_ids[:-1]]))[0, len(each.prompt_ids) - 1 :]
        logits = logits.astype(mx.float32)
        losses += (
            mx.logsumexp(logits, axis=1) - logits[mx.arange(len(logits)), mx.array(each.reply_ids)]
        ).tolist()
    return np.mean(losses)


def in_llama_cpp(folder, exchanges):
    """A bias makes the server take each target, whose probability it reports without the bias."""
    losses = []
    with llama_server(folder) as post:
        for each in exchanges:
            for place, target in enumerate(each.reply_ids):
                request = {"prompt": each.prompt_ids + each.reply_ids[:place], "logit_bias": [[target, 1000]]}
                reply = post("completion", request | {"n_predict": 1, "n_probs": 1, "temperature": 0})
                (taken,) = reply["completion_probabilities"]
                assert taken["id"] == target
                losses.append(-taken["logprob"])
    return np.mean(losses)


@pytest.mark.parametrize(("format", "loss_of"), [("gguf", in_llama_cpp), ("hf", in_mlx_lm)])
def test_int4_keeps_the_gain_in_a_small_file(format, loss_of, run, tmp_path):
    model, report = ane_train.load(run.path), run.report()
    kept = formats.export(model, tmp_path / "tuned", format, quantize="int4")
    formats.export(model.with_untrained_adapter(), tmp_path / "base", format, quantize="int4")
    before, after = (loss_of(tmp_path / name, held_out(run)) for name in ("base", "tuned"))
    share = (before - after) / (report["initial_val_loss"] - report["model_val_loss"])
    size = (
        sum(each.stat().st_size for each in (tmp_path / "tuned").iterdir())
        / 2
        / model.config.parameter_count()
    )
    print(f"{format}: {before:.4f} to {after:.4f} keeps {share:.1%} at {size:.3f} of the size; it {kept}")
    assert share >= 0.95 and size <= 0.42
    assert kept.gain == pytest.approx(share, abs=0.05)
    if format == "gguf":
        with ollama_server(tmp_path) as ollama:
            ollama.create("tuned", tmp_path / "tuned")
            question = {"role": "user", "content": "Omar, 40, works as a nurse in Lima."}
            reply = ollama.chat("tuned", [question], 60)["message"]["content"]  # with the run's system prompt
        assert json.loads(reply) == {"name": "Omar", "age": 40, "job": "nurse", "city": "Lima"}
