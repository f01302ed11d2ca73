"""`finetune`, and what `train` shares with it: epochs, packing, columns, and the figures of a run."""

import dataclasses
import io
import json
import shlex

import numpy as np
import pytest
from support import runs
from support.text_data import conversation, make_tokenizer, write_jsonl

import ane_train
from ane_train.cli.main import main
from ane_train.inference.scheduler import Continuation
from ane_train.model import Model
from ane_train.runs.showing.lines import report_lines, seconds_left

TOKENIZER = make_tokenizer("llama3")
CONFIG = dataclasses.replace(runs.CONFIG, vocab_size=TOKENIZER.vocab_size, residual_scale=1.0)
PAIRS = [(f"cat {'dog ' * (n % 7)}{n}", "river stone") for n in range(40)]
CHATS = [{"messages": conversation(*pair), "id": n} for n, pair in enumerate(PAIRS)]


def base():
    model = Model.random(CONFIG, 0, "base")
    model.tokenizer_files, model.pretrained = dict(TOKENIZER.files), True
    return model


@pytest.fixture
def tune(shop):
    base().save("base")
    write_jsonl(shop.root / "chats.jsonl", CHATS)

    def run(out, command="finetune", code=0, **options):
        start = {"model": "base", "data": "chats.jsonl", "out": out, "device": "emulator", "sample_tokens": 8}
        assert main([command, *runs.as_flags(start | options)]) == code
        return shop.root / out

    return run


def stored(run):
    return json.loads((run / "run.json").read_text())


def test_it_shows_what_will_be_learnt_and_counts_it(tune, capsys):
    run = tune("run")
    header, _, rest = capsys.readouterr().out.partition("\nrun: ")
    options, records, report = stored(run)["options"], runs.metrics(run), runs.report(run)
    assert (options["lora_rank"], options["epochs"], options["pack"]) == (16, 3, True)
    for shown in ("messages; ignored: id", "learns      river stone<|eot_id|>", "packed; ", "% is padding"):
        assert shown in header
    assert f"3 epochs in {len(records)} updates" in header
    assert "36 examples to train on, 4 held out" in header

    targets = len(TOKENIZER.encode("river stone", start=False)) + 1
    totals = {"examples": 3 * 36, "target_tokens": 3 * 36 * targets, "updates": len(records)}
    assert {name: report[name] for name in totals} == {name: records[-1][name] for name in totals} == totals
    assert report["target_tokens_per_s"] == pytest.approx(targets * report["examples_per_s"])
    assert max(record["lr"] for record in records) == options["lr"]
    assert sum("val_loss" in record for record in records) >= 3
    assert "examples/s" in rest
    assert "target tokens/s" in rest


def test_it_ends_with_an_answer_and_with_commands_that_work(tune, capsys):
    run = tune("run", lora_rank=0, lr=0.01)
    lines, comparison = capsys.readouterr().out.splitlines(), runs.report(run)["comparison"]
    assert comparison["held_out"]
    assert comparison["after"] == comparison["expected"] == "river stone" != comparison["before"]
    assert "  after     river stone" in lines
    for line, command in zip(lines[-2:], ("generate", "export"), strict=True):
        words = shlex.split(line.partition(": ")[2])
        assert main(words[words.index(command) :]) == 0

    # The base ends its texts with another token than its template's turns.
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run-export")
    prompt = tokenizer.apply_chat_template(
        conversation("cat 3"), add_generation_prompt=True, return_tensors="pt"
    )
    exported = transformers.AutoModelForCausalLM.from_pretrained("run-export")
    written = exported.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(written) == "river stone<|eot_id|>"


@pytest.mark.parametrize("command", ["train", "finetune"])
def test_a_packed_run_resumes_exactly(tune, command):
    run = tune("run", accum=2, max_time=1e-6)
    assert main([command, "--resume", "--out", "run", "--max-time", "1h"]) == 0
    unbroken = tune("unbroken", accum=2)
    runs.assert_same_training(run, unbroken)
    for name in ("examples", "target_tokens", "updates", "comparison"):
        assert runs.report(run)[name] == runs.report(unbroken)[name]


def test_a_run_killed_before_its_data_was_open_resumes_with_the_same_defaults(tune, shop):
    run = tune("run")
    early = stored(run) | {"model": {}, "data": {}, "resolved": {}, "status": "starting"}
    early["options"] = {name: early["options"][name] for name in ("model", "data", "device", "sample_tokens")}
    (shop.root / "early").mkdir()
    (shop.root / "early" / "run.json").write_text(json.dumps(early))
    runs.assert_same_training(shop.resume("early"), run)


def test_a_resumed_run_may_have_more_epochs_or_steps_but_no_fewer(tune, shop, refusal):
    run = tune("run", "train", epochs=0.5, seq_len=48, batch_size=4, warmup=0)
    assert runs.report(run)["steps"] == 5
    assert runs.report(shop.resume("run", epochs=1))["examples"] == 36
    assert "shorter schedule" in refusal(shop.resume_flags("run", epochs=0.5))
    assert runs.report(shop.resume("run", steps=11))["step"] == 11
    assert runs.report(shop.resume("run"))["steps"] == 11


def test_records_columns_and_files_train_alike(tune, capsys):
    datasets = pytest.importorskip("datasets")
    run = tune("run", epochs=1)
    expected = ane_train.load(run).adapter.parameters
    table = datasets.Dataset.from_list([{"q": question, "a": answer} for question, answer in PAIRS])
    capsys.readouterr()
    for source, data, columns in (("base", CHATS, None), (base(), table, {"prompt": "q", "completion": "a"})):
        settings = {"epochs": 1, "columns": columns, "sample_tokens": 1, "device": "emulator", "quiet": True}
        np.testing.assert_equal(ane_train.finetune(source, data, **settings).adapter.parameters, expected)
    assert capsys.readouterr().out == ""


def test_fit_takes_epochs_and_records(shop):
    with ane_train.Trainer(base(), epochs=2, pack=True, seq_len=96, warmup=1, accum=1) as trainer:
        history = trainer.fit(CHATS, out="run")
        assert trainer.fit(CHATS, out="run", resume=True) == []
    assert history.report["examples"] == 72
    assert history[-1]["lr"] == pytest.approx(3e-5)


def test_eval_reads_data_with_the_columns_of_the_run(tune, shop, refusal, caplog):
    (shop.root / "table.csv").write_text("q,answer,text\n" + "".join(f"{q},{a},other\n" for q, a in PAIRS))
    flags = "--model base --data table.csv --columns prompt=q completion=answer --out run --steps 2"
    assert main(["finetune", *flags.split(), "--sample-tokens", "1"]) == 0
    assert runs.evaluated("run") == pytest.approx(runs.report(shop.root / "run")["val_loss"])
    of_table = runs.evaluated("run", "table.csv")
    assert "without the run's --columns" not in caplog.text
    assert runs.evaluated("run", "chats.jsonl") == pytest.approx(of_table, abs=1e-4)
    assert "without the run's --columns" in caplog.text
    assert "made with --columns completion=answer" in refusal(
        ["eval", "--model", "run", "--columns", "text=text"]
    )
    write_jsonl(shop.root / "odd.jsonl", [{"x": "y"}])
    assert "with the run's --columns" in refusal(["eval", "--model", "run", "--data", "odd.jsonl"])


@pytest.mark.parametrize("options", [{}, {"seq_len": 64}], ids=str)
def test_two_lanes_get_a_batch_that_they_can_split(shop, options):
    options |= {"lanes": 2, "steps": 1, "sample_tokens": 1, "quiet": True}
    ane_train.finetune(base(), CHATS, out="run", **options)
    assert stored(shop.root / "run")["options"]["batch_size"] == 2
    with pytest.raises(ane_train.Error, match="which batch_size=1 does not allow"):
        ane_train.finetune(base(), CHATS, batch_size=1, **options)


def test_it_goes_on_with_the_adapter_of_a_run(tune):
    first = tune("first", lora_rank=4, epochs=1)
    second = tune("second", model="first", epochs=1)
    assert stored(second)["model"]["adapter"]["rank"] == 4
    assert runs.report(second)["initial_val_loss"] == pytest.approx(runs.report(first)["val_loss"])


def test_plain_text_is_continued_before_and_after(tune, shop):
    comparison = runs.report(tune("run", data=shop.data, steps=3))["comparison"]
    assert comparison["prompt"] + comparison["expected"] in runs.story()
    assert comparison["expected"]


def test_a_long_run_accumulates_and_lowers_its_rate(tune):
    short, long = (stored(tune(f"run{n}", steps=n, max_time=1e-6))["options"] for n in (100, 100_000))
    assert short["accum"] == 1
    assert 2048 < long["accum"] * long["batch_size"] * long["seq_len"] <= 4096
    assert long["lr"] < short["lr"]
    assert long["warmup"] % long["accum"] == long["eval_every"] % long["accum"] == 0


def test_train_says_what_its_schedule_comes_to(tune, capsys):
    tune("run", "train", steps=30, lr=1e-3, seq_len=48)
    shown = capsys.readouterr()
    assert "0.833 epochs in 3 updates, 1 of them warm-up; validation only at the start" in shown.out
    assert "and the end, on 4 examples" in shown.out and not shown.err.count("notice")
    assert "held-out prompt" not in shown.out


def test_a_validation_loss_says_when_it_was_measured(shop):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ane_train.finetune(
            base(), CHATS, out="run", eval_every=3, callbacks=[runs.At(5, interrupt)], quiet=True
        )
    report = runs.report(shop.root / "run")
    shown = f"{report['val_loss']:.4f} after step 3 (from {report['initial_val_loss']:.4f} before training)"
    assert f"  validation loss  {shown}" in report_lines(report, None)


def test_a_slow_rate_keeps_two_significant_digits(shop):
    ane_train.finetune(base(), CHATS, out="run", steps=1, eval_batches=0, sample_tokens=1, quiet=True)
    report = runs.report(shop.root / "run")
    for rate, text in {0: "0", 0.0432: "0.043", 0.4: "0.40", 2.46: "2.5", 9.97: "10", 1e3: "1,000"}.items():
        slow = report | {name: rate for name in report if name.endswith("tokens_per_s")}
        lines = "\n".join(report_lines(slow, None))
        assert all(f" {text}{after}" in lines for after in (" in training", " over the whole", ", for"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 2, "steps": 5}, "give one of them"),
        ({"data": None}, "--data is needed"),
        ({"columns": "question"}, "ROLE=NAME"),
        ({"columns": "promt=question"}, "the roles are"),
    ],
)
def test_bad_options_leave_no_folder(tune, capsys, options, message):
    assert not tune("run", code=1, **options).exists()
    assert message in capsys.readouterr().err


def test_short_examples_get_several_short_rows_in_a_step(shop):
    question = "cat" + "-" * (63 - len(TOKENIZER.encode_prompt("cat", True)) - 4)
    chats = [{"messages": conversation(question, f"{n:03}")} for n in range(140)]
    for batch_size, expected in ((None, (4, 64)), (1, (1, 64))):
        options = {"steps": 1, "sample_tokens": 1, "quiet": True} | ({"batch_size": 1} if batch_size else {})
        ane_train.finetune(base(), chats, out=f"run{batch_size}", share_prefixes=False, **options)
        chosen = stored(shop.root / f"run{batch_size}")["options"]
        assert (chosen["batch_size"], chosen["seq_len"]) == expected


def test_the_time_left_does_not_repeat_what_came_before_the_first_step():
    phases = {"setup": 10, "validation": 60, "sample": 30, "device": 4}
    assert seconds_left({"step": 2, "elapsed_s": 104, "phase_seconds": phases}, steps=12) == 20


@pytest.mark.parametrize("system", ["Be brief.", "Say {}.", None])
def test_the_command_to_try_it_has_a_system_turn_that_is_not_the_default(tune, shop, capsys, system):
    chats = [{"messages": conversation(*p, system=system and system.format(n))} for n, p in enumerate(PAIRS)]
    write_jsonl(shop.root / "chats.jsonl", chats)
    tune("run", steps=1)
    words = shlex.split(capsys.readouterr().out.splitlines()[-2])
    given = words[words.index("--system") + 1][:4] if "--system" in words else None
    assert given == ("Say " if system == "Say {}." else None)


def test_every_way_to_ask_a_run_gives_it_the_system_prompt_of_its_examples(shop, monkeypatch):
    asked, begin = [], Continuation.__init__

    def noting(self, prompt, *rest, **keywords):
        asked.append(TOKENIZER.decode(prompt, keep_special=True))
        begin(self, prompt, *rest, **keywords)

    def fed(system):
        turns = conversation("owl", "", system=system)[:-1]
        return TOKENIZER.chat_template.render(turns, open_reply=True)

    monkeypatch.setattr(Continuation, "__init__", noting)
    chats = [{"messages": conversation(*pair, system="Be brief.")} for pair in PAIRS]
    options = {"steps": 1, "sample_prompt": "owl", "sample_tokens": 1, "quiet": True}
    model = ane_train.finetune(base(), chats, out="run", **options)
    assert {text for text in asked if "owl" in text} == {fed("Be brief.")}

    asked.clear()
    (shop.root / "prompts.txt").write_text("owl\n")
    monkeypatch.setattr("sys.stdin", io.StringIO("owl\n"))
    for command in (["generate", "--prompt", "owl"], ["generate", "--prompts", "prompts.txt"], ["chat"]):
        assert main([*command, "--model", "run", "--max-tokens", "1"]) == 0
    with ane_train.Generator(model) as generator:
        generator.generate_many(["owl", [{"role": "user", "content": "owl"}]], max_tokens=1)
        assert asked == [fed("Be brief.")] * 5

        asked.clear()
        generator.generate("owl", system="Be long.", max_tokens=1)
        generator.generate(conversation("owl", "", system="Be long.")[:-1], max_tokens=1)
        generator.generate("owl", chat=False, max_tokens=1)
    assert asked[:2] == [fed("Be long.")] * 2 and "brief" not in asked[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ane_train.finetune(model="base", data=CHATS), "as the first argument of finetune"),
        (lambda: ane_train.finetune("base", CHATS, callback=[]), "did you mean callbacks"),
        (lambda: ane_train.finetune("base", CHATS, no_pack=True), "did you mean pack=False"),
        (lambda: ane_train.evaluate("base", CHATS, exactmatch=True), "did you mean exact_match"),
    ],
)
def test_a_mistaken_keyword_is_told_the_right_one(call, message):
    with pytest.raises(ane_train.Error, match=message):
        call()
