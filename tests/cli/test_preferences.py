"""Runs on chosen and rejected replies."""

import json
import math
import random
import re
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from support import mpi_jobs, runs
from support.generation import tokenizer_files

import ane_train
from ane_train import Error
from ane_train.cli.main import main
from ane_train.data import Batch
from ane_train.data.segments import reply_keys
from ane_train.options import Options
from ane_train.runs.recording.metrics import Progress
from ane_train.runs.stepping import health
from ane_train.runtime.executor import Executor
from ane_train.support import long_phases
from ane_train.training.objectives import dpo

LN_2 = math.log(2)
KINDS = {"dpo": {}, "dpo with lora": {"lora_rank": 4, "lr": 0.04}, "orpo": {"loss": "orpo"}}


def preference_records(count=120):
    """The chosen reply is about pears or a kettle."""
    pick = random.Random(0).choice
    return [
        {
            "prompt": f"{pick(['The miller', 'A heron'])} lost {number}",
            "chosen": pick([" seven pears", " the blue kettle"]),
            "rejected": pick([" a wet rope", " the last lantern"]),
        }
        for number in range(count)
    ]


@pytest.fixture
def shop(shop):
    model = ane_train.load(shop.model)
    model.tokenizer_files = dict(tokenizer_files())
    shop.model, shop.data = shop.root / "base", shop.root / "pairs.jsonl"
    model.save(shop.model)
    shop.data.write_text("\n".join(map(json.dumps, preference_records())))
    return shop


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_learns_the_preference_logs_it_and_resumes_exactly(shop, kind, capsys, monkeypatch):
    options = {"scratch": None, "steps": 24, "eval_every": 12, "eval_batches": 99, **KINDS[kind]}
    run = shop.train("whole", **options)
    shown, records, report = capsys.readouterr().out, runs.metrics(run), runs.report(run)
    if "dpo" in kind:
        assert [records[0]["loss"], report["initial_val_loss"]] == pytest.approx([LN_2] * 2, abs=1e-4)
    assert report["val_loss"] < report["initial_val_loss"] - 0.05 and report["examples"] == 24
    assert report["val_reward_accuracy"] == records[-1]["val_reward_accuracy"] == 1
    assert records[-1]["reward_margin"] > 0.05 and records[-1]["reward_accuracy"] == 1
    assert "with beta 0.1" in shown and "accuracy 100%  lr" in shown
    moments = re.findall("held-out pairs (.*): reward margin", shown)
    assert moments == re.findall(r"^validation loss \S+ (.*)", shown, re.MULTILINE)
    assert moments == ["before training", "after step 12", "after step 24"]

    measured = runs.evaluation("--model", run)
    assert measured["data"] == f"the {measured['pairs']} pairs held out from pairs.jsonl"
    for name in ("loss", "reward_margin", "reward_accuracy"):
        assert measured[name] == pytest.approx(report[f"val_{name}"], abs=2e-3)

    cut = shop.train("cut", max_time=1e-9, **options)  # It stops inside the first accumulation.
    monkeypatch.delattr(dpo.Dpo, "_table")
    for _ in range(3):
        shop.resume("cut")
    assert runs.report(cut)["step"] == 4
    shop.resume("cut", max_time="1h", loss="auto" if "dpo" in kind else None)
    runs.assert_same_training(cut, run)
    assert [each["reward_margin"] for each in runs.metrics(cut)] == [
        each["reward_margin"] for each in records
    ]


@pytest.mark.parametrize("start", ["run", "adapter"])
def test_after_sft_the_reference_is_the_tuned_model(shop, start):
    lora = {"scratch": None, "lora_rank": 4, "lr": 0.04}
    sft = shop.train("sft", loss="sft", steps=30, **lora)
    assert main(["export", "sft", "--to", "adapter", "--format", "peft"]) == 0
    options = {"steps": 12, **lora, **({"model": sft} if start == "run" else {"adapter": "adapter"})}
    run = shop.train("dpo", **options)
    report = runs.report(run)
    assert [runs.metrics(run)[0]["loss"], report["initial_val_loss"]] == pytest.approx([LN_2] * 2, abs=1e-4)
    shop.train("cut", max_time=1e-9, **options)
    for _ in range(4):
        shop.resume("cut")
    runs.assert_same_training(shop.resume("cut", max_time="1h"), run)

    # In `eval` too, and for every model beside the run.
    assert runs.evaluated(run) == pytest.approx(report["val_loss"], abs=2e-3)
    base, tuned, aligned = runs.evaluation("--model", shop.model, sft, run, "--data", shop.data)
    assert tuned["loss"] == pytest.approx(LN_2, abs=1e-3)
    assert base["reward_margin"] < -0.05 and aligned["reward_margin"] > 0.01


def test_a_model_from_python_keeps_its_reference_for_evaluate(shop):
    job, records = {"steps": 8, "lr": 0.02, "quiet": True, "sample_tokens": 0}, preference_records()
    tuned = ane_train.finetune(shop.model, records, loss="sft", **job)
    aligned = ane_train.finetune(tuned, records[:100], eval_data=records[100:], **job)
    scored = ane_train.evaluate(aligned, records[100:])
    assert scored["loss"] == pytest.approx(aligned.report["model_val_loss"], abs=2e-3)
    assert "before its training on pairs" in scored["reference"]


def test_with_no_run_the_first_model_is_the_reference(shop):
    shop.train("run", scratch=None, steps=12)
    assert main(["export", "run", "--to", "tuned"]) == 0
    base, tuned = runs.evaluation("--model", shop.model, "tuned", "--data", shop.data)
    assert base["loss"] == pytest.approx(LN_2, abs=1e-4) and tuned["loss"] < LN_2 - 0.02


def test_the_reference_stays_when_fit_is_interrupted_and_called_again_with_no_folder(shop):
    def trainer():
        return ane_train.Trainer(ane_train.load(shop.model), batch_size=4, steps=9, **runs.SETTINGS)

    records, again = preference_records(), trainer()
    whole = trainer().fit(records)
    first = again.fit(records, callbacks=[runs.At(4, lambda: signal.raise_signal(signal.SIGINT))])
    rest = again.fit(records)
    assert first.report["status"] == "interrupted" and len(first) == 4
    assert [each["loss"] for each in first + rest] == [each["loss"] for each in whole]
    assert rest.report["initial_val_loss"] == whole.report["initial_val_loss"]


def test_the_reference_pass_shows_progress_and_after_ctrl_c_starts_again(shop, monkeypatch, capsys):
    flags = shop.flags("run", scratch=None, steps=2)
    with monkeypatch.context() as patch:
        patch.setattr(long_phases, "SECONDS_BETWEEN_NEWS", 0)
        calls = runs.signal_at_call(patch, Executor, "logprobs", 3, signal.SIGINT)
        assert main(flags) == 128 + signal.SIGINT
    assert next(calls) == 4 and "DPO's reference: 2% done" in capsys.readouterr().err
    assert main(flags) == 0


def test_the_key_of_a_stored_row_is_fixed_and_ignores_padding():
    tokens, mask = (
        np.array([[1, 2, 3, 3], [1, 2, 3, 9], [1, 2, 3, 3]]),
        np.array([[0, 1, 0], [0, 1, 0], [1, 1, 0]], bool),
    )
    first, padded, other = reply_keys(Batch(tokens, mask)).tolist()
    assert first == padded == 5407555055392018224 != other


def test_finetune_and_fit_take_pairs_of_messages(shop):
    model = ane_train.load(shop.model)
    model.tokenizer_files = dict(tokenizer_files(chat=True))
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    records = [
        {k: [{"role": roles[k], "content": v}] for k, v in each.items()} for each in preference_records(40)
    ]
    ane_train.finetune(model, records, out=shop.root / "run", epochs=2, device="emulator", quiet=True)
    stored = json.loads((shop.root / "run" / "run.json").read_text())["options"]
    assert [stored[name] for name in ("loss", "batch_size", "share_prefixes")] == ["dpo", 1, True]
    assert stored["seq_len"] <= 96
    assert runs.report(shop.root / "run")["val_loss"] < LN_2 - 0.005 and stored["lr"] < 5e-4

    def fit(**keywords):
        trainer = ane_train.Trainer(ane_train.load(shop.model), batch_size=4, steps=6, **runs.SETTINGS)
        return [record["loss"] for record in trainer.fit(preference_records(), **keywords)]

    whole = fit()
    assert whole[0] == pytest.approx(LN_2, abs=1e-4) and whole[-1] < 0.68
    assert fit(out="cut", callbacks=[runs.At(4)]) + fit(out="cut", resume=True) == whole


def test_sft_learns_the_chosen_replies_alone(shop):
    plain = shop.root / "plain.jsonl"
    records = [{"prompt": each["prompt"], "completion": each["chosen"]} for each in preference_records()]
    plain.write_text("\n".join(map(json.dumps, records)))
    run = shop.train("run", scratch=None, loss="sft", steps=3)
    assert "reward_margin" not in runs.metrics(run)[0]
    ours, theirs = (runs.evaluation("--model", run, "--data", data) for data in (shop.data, plain))
    assert (ours["loss"], ours["tokens"]) == (theirs["loss"], theirs["tokens"])


def test_refusals(shop, refusal):
    (text := shop.root / "story.txt").write_text(runs.story())
    assert "--loss orpo needs records with chosen and rejected" in refusal(
        shop.flags("a", loss="orpo", data=text)
    )
    assert "--beta has no effect" in refusal(shop.flags("a", beta=0.3, data=text))
    assert "must be a multiple of 2, not 3" in refusal(shop.flags("a", batch_size=3))
    assert "must be a multiple of 4, not 2" in refusal(shop.flags("a", batch_size=2, lanes=2))
    assert "--loss orpo ranks the replies" in refusal(["eval", "--model", shop.model, "--data", shop.data])
    assert not (shop.root / "a").exists()
    shop.train("run", steps=1)
    assert "--beta was 0.1 and is now 0.2" in refusal(shop.resume_flags("run", beta=0.2))


def steps_until_divergence(losses, chosen_losses):
    progress, options = Progress(loss=1.0), Options(loss="dpo")
    objective = dpo.Dpo(SimpleNamespace(model=SimpleNamespace(adapter=None)), options)
    watch = health.DivergenceWatch(progress, objective, options, vocab_size=320)
    for step, (loss, chosen_loss) in enumerate(zip(losses, chosen_losses, strict=False), 1):
        taken = SimpleNamespace(
            step=step, loss=loss, metrics={"chosen_loss": chosen_loss}, scale_at_floor=False
        )
        try:
            watch.check_step(taken)
        except Error:
            return step
    return None


def test_the_check_for_divergence_fits_dpo():
    random, sound = np.random.default_rng(0), np.full(20000, 3.0)
    noisy = np.logaddexp(0, -random.normal(1.0, 2.5, 20000))  # A third of the pairs are ranked wrongly.
    noisy[::500] = 80
    assert steps_until_divergence(noisy, sound) is None
    # Each of these is under cross-entropy's ceiling.
    assert steps_until_divergence([0, 0, 7, 7] * 25, sound) < 40
    assert steps_until_divergence(np.zeros(99), [3.0, *[9.0] * 98]) == 11


def test_a_run_that_wrecks_the_model_is_stopped(shop, refusal):
    assert "training diverged" in refusal(shop.flags("run", scratch=None, lr=1.0, accum=1, steps=200))


@mpi_jobs.needs_mpi
def test_two_ranks_share_the_reference_and_match_one_process_with_twice_the_pairs(shop):
    options = {"scratch": None, "steps": 8, "accum": 2, "lr": 0.003, "eval_batches": 99}
    code, output = mpi_jobs.run(shop.flags("two", **options))
    assert code == 0, output
    together, alone = (
        runs.metrics(shop.root / "two"),
        runs.metrics(shop.train("one", batch_size=4, **options)),
    )
    for name in ("loss", "reward_margin"):
        np.testing.assert_allclose(
            [each[name] for each in together], [each[name] for each in alone], atol=1e-3
        )
    assert together[-1]["val_reward_margin"] == pytest.approx(alone[-1]["val_reward_margin"], abs=1e-3)
    assert together[-1]["loss"] < LN_2 - 0.02
