"""An export that rounds is scored against its run, and its card says what it is."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import mlx_lm
import peft
import pytest
import torch
from support import rewards, tuning_jobs
from support.export_models import published_template
from support.text_data import conversation, write_jsonl
from transformers import AutoTokenizer

import ane_train
from ane_train import Error, formats
from ane_train.cli.main import main
from ane_train.data import Tokenizer
from ane_train.formats.exports.kept_gain import GainCheck, Loss, share_of_gain
from ane_train.runs.loading.system_prompt import SystemTurns

SYSTEM = "Speak of the river."
WIDE = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
QUICK = {"device": "emulator", "sample_tokens": 0, "quiet": True}


def chats(numbers, system=SYSTEM):
    turns = [{"role": "system", "content": system}] if system else []
    return [{"messages": turns + conversation(f"cat {n}", "the blue stone sings")} for n in numbers]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has a base with a licence, and a gentle run on that base in 4 bits."""
    folder = tmp_path_factory.mktemp("scores")
    base = tuning_jobs.save_base(folder / "base", **WIDE)
    (base / ".ane_train_export.json").unlink()
    (base / "README.md").write_text("---\nlicense: other\nlicense_name: <a|b>\nbase_model: some/one\n---\n")
    data = {"train": chats(range(24)), "validation": chats(range(24, 32))}
    ane_train.finetune(base, data, out=folder / "run", quantize="int4", lr=1e-4, steps=12, **QUICK)
    return folder


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source, *flags):
    return main(["export", str(source), "--to", "out", "--device", "emulator", *flags])


def loss_of(model):
    """By transformers, on the run's held-out chats."""
    shutil.rmtree("floats", ignore_errors=True)
    model.save("floats")
    return tuning_jobs.loss_in_transformers("floats", chats(range(24, 32)))[0]


@pytest.mark.parametrize("size", ["int4", pytest.param("int8", marks=pytest.mark.slow)])
def test_the_printed_share_is_that_of_the_file_and_plain_rounding_keeps_less(size, home, capsys):
    assert export(home / "run", "--quantize", size) == 0
    printed = re.search(
        r"keeps (\d+)% of the fine-tune's gain on 8 held-out examples", capsys.readouterr().out
    )
    run = ane_train.load(home / "run")
    before, after = loss_of(run.with_untrained_adapter()), loss_of(run)
    formats.export(run.with_untrained_adapter(), "rounded-base", quantize=size)
    share = (loss_of(ane_train.load("rounded-base")) - loss_of(ane_train.load("out"))) / (before - after)
    assert share >= 0.95 and int(printed[1]) == pytest.approx(100 * share, abs=2)
    if size == "int4":
        run.merge_adapter()
        formats.export(run, "plain", quantize=size)
        assert (before - loss_of(ane_train.load("plain"))) / (before - after) < 0.9


@pytest.mark.parametrize(
    ("format", "dtype"), [("hf", "bf16"), ("gguf", None), ("gguf", "q8_0"), ("mlx", "fp16")]
)
def test_every_export_that_rounds_is_scored(format, dtype, home):
    model = ane_train.load(home / "run")
    kept = formats.export(model, "out", format, dtype, device="emulator", allow="other-base")
    assert 0.95 <= kept.gain < 1.1 and kept.losses["run"] < kept.losses["base"]
    assert not list(Path("out").glob("scored*"))
    if format == "gguf":
        assert f'SYSTEM """{SYSTEM}"""' in Path("out/Modelfile").read_text()


def test_a_base_that_rounding_harms_neither_hides_a_loss_nor_counts_as_one():
    assert share_of_gain(base=0.75, run=0.05, rounded_base=1.2, export=0.4) < 0.75
    assert share_of_gain(base=3.5, run=3.4, rounded_base=3.85, export=3.74) == pytest.approx(1)
    assert share_of_gain(base=-0.2, run=-0.6, rounded_base=-0.1, export=-0.4) == pytest.approx(0.75)


@pytest.fixture
def keeping(monkeypatch):
    """Makes the score of each rounding fall short by the share that the test gives for it."""

    def script(shares):
        score = GainCheck._rounded_loss

        def scripted(judge, rounded):
            if rounded.model is judge.base:
                return judge._base_loss
            gain, loss = judge._base_loss.mean - judge._run_loss.mean, score(judge, rounded)
            return loss._replace(mean=judge._base_loss.mean - gain * shares.get(str(rounded.rounding), 0.5))

        monkeypatch.setattr(GainCheck, "_rounded_loss", scripted)

    return script


def test_under_95_percent_the_trained_matrices_get_more_bits(home, keeping, capsys):
    keeping({"4 bits": 0.949, "4 bits, and 6 in the trained matrices": 0.96})
    assert export(home / "run", "--quantize", "int4") == 0
    output = capsys.readouterr()
    assert "keeps 94%" in output.err and "keeps 96%" in output.out
    loaded, _ = mlx_lm.load("out")
    assert (loaded.model.embed_tokens.bits, loaded.model.layers[0].mlp.up_proj.bits) == (4, 6)
    assert (
        Path("out/model.safetensors").stat().st_size
        < 0.42 * 2 * ane_train.load("out").config.parameter_count()
    )


@pytest.mark.parametrize(
    ("enough", "advice"), [("8 bits", "--quantize int8"), ("", "--dtype fp32 with no --quantize")]
)
def test_an_export_that_cannot_keep_enough_names_one_that_does(enough, advice, home, keeping, capsys):
    keeping({"4 bits, and 5 in the trained matrices": 0.8, enough: 1})
    assert export(home / "run", "--quantize", "int4", "--format", "gguf") == 1
    assert re.search(f"keeps 80%.* which {advice} does.* --allow rounding", capsys.readouterr().err)
    assert not list(Path().iterdir())
    assert export(home / "run", "--quantize", "int4", "--format", "gguf", "--allow", "rounding") == 0
    assert "keeps 80%" in Path("out/README.md").read_text()


def test_with_no_gain_to_measure_the_change_to_the_weights_is(home, monkeypatch):
    model = ane_train.load(home / "run")
    formats.export(model, "adapter", "peft", allow="other-base")
    adapter = ane_train.load("adapter")
    kept = formats.export(adapter, "a", dtype="bf16")
    assert kept.gain is None and kept.change == pytest.approx(1, abs=0.03) and "--eval-data" in str(kept)
    given = formats.export(adapter, "b", dtype="bf16", eval_data=chats(range(40, 45)), device="emulator")
    assert given.gain == pytest.approx(1, abs=0.05) and given.examples == "5 given examples"
    assert "no base is known" in str(formats.export(ane_train.load(home / "base"), "c", dtype="bf16"))

    losses = iter([[3, 1, 3, 1], [3, 1, 3, 1], [1, 4, 2, 2]])  # of the run, the export and the base
    noisy = lambda *_: Loss(sum(each := next(losses)) / 4, torch.tensor([each, [1] * 4]).T.numpy(), "4")  # noqa: E731
    monkeypatch.setattr(GainCheck, "_loss", noisy)
    kept = formats.export(model, "d", quantize="int8")
    assert (
        kept.gain is None and kept.change == pytest.approx(1, abs=0.03) and "within their noise" in str(kept)
    )


def tuned_with(job, base):
    options = {"out": "run", "lr": 3e-3, "steps": 12} | QUICK
    numbered = [(n, "river" if n % 2 else "stone") for n in range(60)]
    if job == "rewards":
        Path("mine.py").write_text(rewards.VOWELS_FILE)
        return rewards.tuned(base, "mine.py:vowels", rewards.questions(80), out="run", lr=1e-2, steps=30)
    records = {
        "all weights": chats(range(40)),
        "pairs": [{"prompt": f"cat {n}", "chosen": "the blue stone", "rejected": "dog"} for n, _ in numbered],
        "classify": [{"text": f"{n} {word}", "label": word} for n, word in numbered],
        "regress": [{"text": f"{n} {word}", "label": 500.5 + 40 * (n % 2)} for n, word in numbered],
    }[job]
    options |= {"all weights": {"lora_rank": 0, "lr": 1e-4}, "pairs": {}}.get(job, {"loss": job, "steps": 30})
    return ane_train.finetune(base, records, **options)


@pytest.mark.parametrize(
    "job",
    [
        "all weights",
        "regress",
        *(pytest.param(each, marks=pytest.mark.slow) for each in ("pairs", "classify", "rewards")),
    ],
)
def test_a_run_is_scored_by_its_own_objective(job, home):
    model = tuned_with(job, home / "base")
    kept = formats.export(model, "out", dtype="fp16", device="emulator")
    unit = model.config.pooling.scale**2 if job == "regress" else 1
    assert kept.losses["run"] == pytest.approx(model.report["model_val_loss"] * unit, rel=0.02, abs=1e-3)
    assert kept.gain == pytest.approx(1, abs=0.05)


def test_a_run_that_held_nothing_out_still_exports(home):
    model = ane_train.finetune(
        home / "base", chats(range(8), None), out="run", eval_batches=0, steps=2, **QUICK
    )
    kept = formats.export(model, "out", "gguf")
    assert kept.change == pytest.approx(1, abs=0.05) and "no held-out examples" in str(kept)
    assert "SYSTEM" not in Path("out/Modelfile").read_text()
    with pytest.raises(Error, match="this one is exact"):
        formats.export(model, "exact", eval_data=chats([1]))


@pytest.mark.parametrize("format", ["hf", "peft"])
def test_the_card_has_the_base_the_settings_and_the_scores_but_no_example_or_path(format, home):
    assert export(home / "run", "--format", format, "--dtype", "bf16", "--allow", "other-base") == 0
    card = huggingface_hub.ModelCard.load("out/README.md")
    assert (card.data.base_model, card.data.license, card.data.license_name) == ("some/one", "other", "<a|b>")
    loss = json.loads((home / "run/report.json").read_text())["model_val_loss"]
    for told in (
        r"| \<a\|b> |",
        "| `--lr` | 0.0001 |",
        f"| Held-out loss | {loss:.4f}",
        "of the fine-tune's gain",
    ):
        assert told in card.text
    assert not re.search(f"{home.name}|/tmp|river|stone", card.content)


def test_a_run_on_rewards_has_its_system_prompt_too(home):
    def by_place(completions, **_):
        return list(range(len(completions)))

    prompts = [{"prompt": each["messages"][:-1]} for each in chats(range(8))]
    model = rewards.tuned(home / "base", by_place, prompts, steps=1, out="run")
    assert "reward cannot be loaded" in str(formats.export(ane_train.load("run"), "out", "gguf"))
    assert model.lineage.system_prompt == SYSTEM and SYSTEM in Path("out/Modelfile").read_text()


def test_a_readme_of_the_users_own_is_kept(home):
    Path("out").mkdir()
    Path("out/README.md").write_text("Mine.")
    assert export(home / "run") == export(home / "run") == 0
    assert Path("out/README.md").read_text() == "Mine." and "--lr" in Path("out/MODEL_CARD.md").read_text()


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen2_5",
        "qwen3_5_think",
        "llama3_2",
        "olmo3_instruct",
        "smollm2",
        "smollm3",
        "lfm2",
        "gemma4",
    ],
)
def test_the_system_prompt_is_found_in_published_templates(name):
    tokenizer = tuning_jobs.TOKENIZER.with_templates({"default": published_template(name)})
    finder = SystemTurns(tokenizer)
    function = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
    for tools in (None, [{"type": "function", "function": function}]):
        for system in (None, "Be brief.\n\nSay {this}."):
            prompt = tokenizer.data_template.render(chats([1], system)[0]["messages"], tools)
            assert finder.find(prompt) == system


@pytest.mark.parametrize("format", ["peft", "mlx"])
def test_an_adapter_of_a_base_model_stops(format):
    files = tuning_jobs.TOKENIZER.files
    marker = Tokenizer(files).encode(Tokenizer(files).chat_template.end_marker, start=False)[-1]
    reference = tuning_jobs.random_reference(num_hidden_layers=1, vocab_size=Tokenizer(files).vocab_size)
    reference.generation_config.eos_token_id = reference.config.eos_token_id = marker - 1
    reference.to(torch.bfloat16).save_pretrained("base")
    for name, content in files.items():
        Path("base", name).write_bytes(content)
    data = write_jsonl(
        Path("chats.jsonl"), [{"messages": conversation(f"cat {n}", "dog")} for n in range(16)]
    )
    formats.export(
        ane_train.finetune("base", data, lr=0.01, steps=20, eval_batches=0, **QUICK), "out", format
    )
    assert (
        Path("out/base/model.safetensors").stat().st_size
        < 1.01 * Path("base/model.safetensors").stat().st_size
    )
    tokenizer = AutoTokenizer.from_pretrained("out")
    ids = tokenizer.apply_chat_template(conversation("cat 3"), add_generation_prompt=True, return_dict=False)
    if format == "peft":
        reply = peft.AutoPeftModelForCausalLM.from_pretrained("out").generate(
            torch.tensor([ids]), max_new_tokens=20
        )
        assert tokenizer.decode(reply[0, len(ids) : -1]) == "dog" and reply[0, -1] == marker
    else:
        loaded = mlx_lm.load(
            json.loads(Path("out/adapter_config.json").read_text())["model"], adapter_path="out"
        )
        assert mlx_lm.generate(*loaded, ids, max_tokens=20) == "dog"
