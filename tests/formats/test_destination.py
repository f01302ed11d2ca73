"""An export replaces only its own earlier self, unedited, and holds none of the user's paths."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import runs
from support.export_models import byte_level_files, small_model, with_trained_adapter

import ane_train
from ane_train import Error, formats
from ane_train.cli.main import main
from ane_train.formats import manifest
from ane_train.formats.hf import checkpoint as huggingface
from ane_train.formats.io.tensor_file import read_metadata
from ane_train.formats.lora.base_record import METADATA_KEY

NORM = "model.norm.weight"


@pytest.fixture(autouse=True)
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return runs.Workshop(tmp_path)


def contents(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def export(source, folder, format="hf", *flags):
    return main(["export", str(source), "--to", folder, "--format", format, *flags])


def changed(model, value):
    model.parameters[NORM][:] = value
    model.revision += 1
    return model


@pytest.fixture
def refusal(capsys):
    """Runs an export that must fail and change nothing, and gives its message."""

    def run(*arguments):
        before = contents(".")
        capsys.readouterr()
        assert export(*arguments) == 1
        assert contents(".") == before
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("format", formats.EXPORT_FORMATS)
def test_only_the_same_run_in_the_same_format_replaces_an_export(shop, refusal, format):
    for run in ("run", "other"):
        shop.train(run, model="tiny", steps=1, accum=1, lora_rank=2, eval_batches=0)
    assert export("run", "out", format) == 0
    Path("out/notes.txt").write_text("mine")
    assert "another run or model" in refusal("other", "out", format)
    assert "in another format" in refusal("run", "out", "gguf" if format == "hf" else "hf")
    earlier = contents("out")
    shop.resume("run", steps=2).rename("moved")
    assert export("moved", "out", format) == export("moved", "fresh/out", format) == 0
    assert earlier != contents("out") == contents("fresh/out") | {"notes.txt": b"mine"}


def test_an_edited_file_is_never_replaced(shop, refusal):
    assert export(shop.train("run", steps=1), "out", "gguf") == 0
    with Path("out/Modelfile").open("a") as file:
        file.write("SYSTEM Be brief.\n")
    assert "Modelfile, edited since it was exported" in refusal("run", "out", "gguf")
    Path("out/Modelfile").rename("Modelfile")
    assert export("run", "out", "gguf") == 0


@pytest.mark.parametrize("how", [["gguf"], ["hf", "--dtype", "bf16"]])
def test_an_export_never_replaces_its_own_source(shop, refusal, how):
    small_model(byte_level_files()).save("first")
    assert export("first", "my-model") == 0
    Path("link").symlink_to("my-model")
    for name in ("my-model", "link"):
        assert "what this model was loaded from" in refusal("my-model", name, *how)


def test_the_same_weights_or_the_same_object_may_be_saved_again(refusal):
    changed(ane_train.load("tiny"), 2).save("out")
    formats.export(model := changed(ane_train.load("tiny"), 2), "out", "hf", "fp16")
    changed(model, 3).save("out")
    assert set(ane_train.load("out").parameters[NORM]) == {3}
    assert "another run or model" in refusal("tiny", "out")


def test_a_model_that_is_stored_nowhere_is_written_beside_the_export_that_it_may_not_replace(shop):
    assert export(shop.train("run", steps=1), "out") == 0
    before = contents("out")
    for number in (2, 3):
        with pytest.raises(Error, match=f"another run or model.* was written to .*out-{number}$"):
            changed(ane_train.load("run"), number).save("out")
        assert set(ane_train.load(f"out-{number}").parameters[NORM]) == {number}
    assert contents("out") == before


def test_an_export_with_no_checksums_is_replaced_only_by_the_same_files(refusal):
    assert export("tiny", "out") == 0
    names = ["config.json", "model.safetensors"]
    Path("out", manifest.FILE_NAME).write_text(json.dumps({"format_version": 1, "files": names}))
    assert "from an older ane_train" in refusal("tiny", "out", "hf", "--dtype", "fp16")
    assert export("tiny", "out") == 0
    # A run of that time may still stand on it.
    assert "from an older ane_train" in refusal("tiny", "out", "hf", "--dtype", "fp16")


def test_an_export_that_failed_while_moving_in_can_be_repeated(monkeypatch):
    assert export("tiny", "out") == 0
    move = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda a, b: move(a, "no/folder" if a.suffix == ".safetensors" else b))
        assert export("tiny", "out", "hf", "--dtype", "fp16") == 1
    assert export("tiny", "out", "hf", "--dtype", "bf16") == 0


KILLED = """
import os, signal, ane_train
from ane_train.formats.io import durable
durable.sync_file = lambda path: os.kill(os.getpid(), signal.SIGKILL)
ane_train.load("tiny").save("out")
"""


@pytest.mark.parametrize("exists", [False, True])
def test_the_next_export_removes_what_a_killed_one_left(exists):
    if exists:
        os.mkdir("out")
    assert runs.python(KILLED)[0] == -signal.SIGKILL
    assert list(Path().rglob(".ane_train_partial_*"))
    assert export("tiny", "out") == 0
    assert not list(Path().rglob(".ane_train_partial_*"))


def test_a_live_exports_files_are_left_alone(monkeypatch):
    write = huggingface.write_model

    def with_another_export(*arguments):
        write(*arguments)
        assert export("tiny", "other", "llama2c") == 0

    monkeypatch.setattr(huggingface, "write_model", with_another_export)
    assert export("tiny", "out") == 0
    assert contents("out").keys() == {"config.json", "model.safetensors", "README.md", manifest.FILE_NAME}


def adapted_local_model(folder):
    """An adapter on a folder that another program wrote, with the paths that transformers notes."""
    small_model(byte_level_files()).save(folder)
    Path(folder, manifest.FILE_NAME).unlink()
    settings = Path(folder, "tokenizer_config.json")
    noted = dict.fromkeys(["name_or_path", "tokenizer_file"], os.path.abspath(folder))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | noted))
    return with_trained_adapter(ane_train.load(folder))


@pytest.mark.parametrize("format", ["hf", "gguf", "peft", "mlx"])
@pytest.mark.parametrize("is_bundled", [False, True])
def test_an_export_holds_no_path_of_the_users(format, is_bundled, tmp_path):
    model = adapted_local_model("model")
    formats.export(changed(model, 2) if is_bundled else model, "out", format)
    assert [name for name, held in contents("out").items() if tmp_path.name.encode() in held] == []


@pytest.mark.parametrize("format", ["peft", "mlx"])
def test_an_adapter_finds_its_base_from_anywhere_and_moves_with_it(format, tmp_path, monkeypatch):
    formats.export(adapted_local_model("project/model"), "project/adapters/one", format)
    Path("project").rename("moved")
    Path("link").symlink_to("moved/adapters/one")
    monkeypatch.chdir(tmp_path.parent)
    for name in ("link", "moved/adapters/one"):
        assert ane_train.load(tmp_path / name).origin == str(tmp_path / "moved/model")


def test_an_adapter_outside_the_home_folder_does_not_name_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    formats.export(adapted_local_model("alice/model"), "out", "peft")
    assert not any(b"alice" in held for name, held in contents("out").items() if name.startswith("adapter"))
    assert ane_train.load("out").origin == str(tmp_path / "alice/model")


def test_an_adapter_that_names_its_base_by_an_absolute_path_loads(tmp_path):
    formats.export(model := adapted_local_model("model"), "out", "peft")
    base, weights, settings = (
        str(tmp_path / "model"),
        Path("out/adapter_model.safetensors"),
        Path("out/adapter_config.json"),
    )
    proof = json.loads(read_metadata(weights)[METADATA_KEY]) | {"format_version": 1, "name": base}
    save_file(load_file(weights), weights, {METADATA_KEY: json.dumps(proof)})
    settings.write_text(settings.read_text().replace("./model", base))
    shutil.copytree("out", "far/away")
    np.testing.assert_equal(ane_train.load("far/away").adapter.parameters, model.adapter.parameters)
