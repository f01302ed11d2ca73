"""What a release stored opens in every later one. Never make these folders anew: users have such folders."""

import json
import shutil
from pathlib import Path

import pytest
from support import runs

import ane_train
from ane_train.cli.main import main
from ane_train.model import ModelConfig

VERSION_1 = Path(__file__).parent / "run_version_1"
# Each run trains LoRA on chats, and was stopped after step 7 of 12, inside an accumulation.
STORED = Path(__file__).parent / "stored_version_1"
# What the second release added, each stopped after step 5: `finetune` with packed rows, DPO with its stored
# reference, Muon, LoRA on a base in 4 bits, and a run inside a fold. The adapters use the base above.
ADDED = Path(__file__).parent / "stored_version_2"
# Written by cd303cc, each stopped part-way: full training in its third epoch of a text, and on a token file;
# `finetune` on a CSV with --columns, past its best checkpoint; LoRA, its two exports, and DPO that goes on
# with its adapter, and so has the bare base as its reference.
THIRD = Path(__file__).parent / "stored_version_3"
# Run format 2, each stopped after step 7 of 12: `finetune` on records from Python, DPO that goes on with its
# adapter, and plain text inside an accumulation. They hold their tokens.
FORMAT_2 = Path(__file__).parent / "stored_format_2"
# Run format 3, each stopped after step 4 of 8: rewards, with the next step's replies drawn ahead; a teacher;
# and a classifier.
FORMAT_3 = Path(__file__).parent / "stored_format_3"
WRITTEN_IN = "/tmp/example"
EXPECTED = {
    name: losses
    for folder in (STORED, ADDED, THIRD, FORMAT_2)
    for name, losses in json.loads((folder / "expected.json").read_text()).items()
}
FULL_RUNS = ("dpo", "muon", "epochs", "token-file")
UNBROKEN_OF_VERSION_1 = json.loads((VERSION_1 / "unbroken_losses.json").read_text())
ROUNDING = 2e-3  # another processor rounds differently


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1 / "run", tmp_path / "run")


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The folders, as if they had been written where they now are."""
    root = shutil.copytree(STORED, tmp_path / "stored")
    for folder in (VERSION_1, ADDED, THIRD, FORMAT_2, FORMAT_3):
        shutil.copytree(folder, root, dirs_exist_ok=True)
    for path in [*root.glob("*/run.json"), *root.glob("*/adapter_config.json")]:
        path.write_text(path.read_text().replace(WRITTEN_IN, str(root)))
    monkeypatch.chdir(root)
    return root


def near(expected):
    return pytest.approx(expected, abs=ROUNDING)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_run_resumes_to_the_losses_of_the_release(stored, name):
    assert main(["train", "--resume", "--out", name]) == 0
    assert [record["loss"] for record in runs.metrics(stored / name)] == near(
        EXPECTED[name]["unbroken_losses"]
    )


@pytest.mark.parametrize("name", [name for name in EXPECTED if "best" not in EXPECTED[name]])
def test_a_run_evaluates_and_exports(stored, name):
    assert runs.evaluated(name) == near(EXPECTED[name]["held_out_loss"])
    for format in ["hf"] if name in FULL_RUNS else ["hf", "peft"]:
        allow = ["--allow", "other-base"] if name == "quantized" else []
        assert main(["export", name, "--to", f"as-{format}", "--format", format, *allow]) == 0
        assert runs.evaluated(f"as-{format}", "chats.jsonl") == near(EXPECTED[name]["loss_on_chats"])


@pytest.mark.parametrize(
    ("step", "expected"), [(12, EXPECTED["overfit"]["best"]), (17, EXPECTED["overfit"])], ids=["best", "last"]
)
def test_a_runs_best_and_last_checkpoints_evaluate_and_export(stored, step, expected):
    checkpoint = str(runs.checkpoint(stored / "overfit", step))
    assert runs.evaluated(checkpoint) == near(expected["held_out_loss"])
    assert main(["export", checkpoint, "--to", "exported"]) == 0
    assert runs.evaluated("exported", "chats.jsonl") == near(expected["loss_on_chats"])


def test_a_full_run_evaluates_and_exports(stored):
    assert runs.evaluated("run") == near(json.loads((VERSION_1 / "held_out_loss.json").read_text()))
    assert main(["export", "run", "--to", "exported"]) == 0
    assert runs.evaluated("exported", "story.txt") == near(runs.evaluated("run", "story.txt"))


@pytest.mark.parametrize(
    ("adapter", "name"), [("peft", "lora"), ("mlx", "lora"), ("sft-peft", "sft"), ("sft-mlx", "sft")]
)
def test_an_exported_adapter_loads(stored, adapter, name):
    assert runs.evaluated(adapter, "chats.jsonl") == near(EXPECTED[name]["loss_on_chats"])


def test_fit_resumes_a_run_that_is_older_than_a_field_of_the_configuration(run):
    description = json.loads((run / "run.json").read_text())
    del description["model"]["config"]["qk_norm"]
    (run / "run.json").write_text(json.dumps(description))
    options = description["options"] | {"data": VERSION_1 / "story.txt", "out": run}
    del options["model"]
    with ane_train.Trainer(ane_train.load(run), **options) as trainer:
        history = trainer.fit(resume=True)
    unbroken = json.loads((VERSION_1 / "unbroken_losses.json").read_text())
    assert [record["loss"] for record in history] == near(unbroken[7:])


def test_a_configuration_of_version_1_is_written_as_it_was(run):
    stored = json.loads((run / "run.json").read_text())["model"]["config"]
    assert json.loads(ModelConfig.from_json(json.dumps(stored)).to_json()) == stored


@pytest.mark.parametrize("name", ["lora", "packed", "dpo", "epochs", "token-file", "run"])
def test_once_resumed_an_older_run_holds_its_tokens(stored, name, cache_root):
    assert main(["train", "--resume", "--out", name, "--max-time", "1e-9"]) == 0
    for path in [*stored.glob("*.jsonl"), *stored.glob("*.txt"), *stored.glob("*.bin")]:
        path.unlink()
    shutil.rmtree(cache_root)
    assert json.loads((stored / name / "run.json").read_text())["version"] == 3
    assert main(["train", "--resume", "--out", name, "--max-time", "1h"]) == 0
    unbroken = EXPECTED[name]["unbroken_losses"] if name in EXPECTED else UNBROKEN_OF_VERSION_1
    assert [record["loss"] for record in runs.metrics(stored / name)] == near(unbroken)


def test_an_older_run_whose_data_has_changed_says_so(stored, capsys):
    Path("chats.jsonl").write_text("".join(Path("chats.jsonl").read_text().splitlines(keepends=True)[1:]))
    assert main(["train", "--resume", "--out", "lora"]) == 1
    assert "chats.jsonl has changed since it was trained on" in capsys.readouterr().err


def test_a_checkpoint_that_an_adapter_of_the_first_release_may_stand_on_is_never_pruned(stored):
    assert main(["train", "--resume", "--out", "run", "--save-every", "1", "--keep-checkpoints", "1"]) == 0
    assert runs.saved_steps(stored / "run")[0] == 7 and len(runs.saved_steps(stored / "run")) == 2


def test_an_older_finetune_run_stands_for_its_last_checkpoint_until_it_is_resumed(stored):
    expected = EXPECTED["overfit"]
    assert runs.evaluated("overfit") == near(expected["held_out_loss"])
    assert runs.evaluated("overfit/best") == near(expected["best"]["held_out_loss"])
    assert main(["train", "--resume", "--out", "overfit"]) == 0
    assert runs.evaluated("overfit") == near(expected["best"]["held_out_loss"])


def test_a_damaged_reference_of_an_older_dpo_run_is_never_made_again(stored, capsys):
    runs.flip_a_bit(path := stored / "dpo" / "reference.safetensors")
    assert main(["train", "--resume", "--out", "dpo"]) == 1
    assert "does not match its checksum" in capsys.readouterr().err
    path.unlink()
    assert main(["train", "--resume", "--out", "dpo"]) == 1
    assert "reference for this data is missing" in capsys.readouterr().err


def test_an_older_export_stays_irreplaceable_after_the_same_files_are_exported_to_it(stored, capsys):
    assert main(["export", "lora", "--to", "old"]) == 0
    manifest = stored / "old" / ".ane_train_export.json"
    manifest.write_text(
        json.dumps({"format_version": 1, "files": list(json.loads(manifest.read_text())["files"])})
    )
    assert main(["export", "lora", "--to", "old"]) == main(["train", "--resume", "--out", "lora"]) == 0
    assert main(["export", "lora", "--to", "old"]) == 1
    assert "from an older ane_train" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "expected"), json.loads((FORMAT_3 / "expected.json").read_text()).items())
def test_a_run_of_another_objective_resumes_and_is_scored(stored, name, expected):
    assert runs.evaluated(name) == near(expected["held_out_loss"])
    assert main(["finetune", "--resume", "--out", name]) == 0
    record, then = runs.metrics(stored / name)[4], expected["step_5"]
    assert {key: record[key] for key in then} == pytest.approx(then, rel=0.02, abs=ROUNDING)
