import errno
import json
import os

import numpy as np
import pytest
from support.models import random_reference

import ane_train
from ane_train import Error, formats


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_an_export_replaces_an_earlier_one_and_keeps_other_files(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    adapted = ane_train.load("tiny", seed=1)
    adapted.add_adapter(2)
    formats.export(adapted, tmp_path / "out", "peft")
    formats.export(adapted, tmp_path / "out", "peft")
    for folder in ("out", "new/and/deep"):
        ane_train.load("tiny", seed=2).save(tmp_path / folder)
    assert contents(tmp_path / "out") == contents(tmp_path / "new/and/deep") | {"notes.txt": b"mine"}


def test_another_programs_model_is_never_overwritten(tmp_path):
    random_reference().save_pretrained(tmp_path, max_shard_size="200KB")
    before = contents(tmp_path)
    with pytest.raises(Error, match=r"already holds config\.json, model\.safetensors\.index\.json"):
        ane_train.load("tiny").save(tmp_path)
    assert contents(tmp_path) == before


def test_another_programs_file_is_never_overwritten(tmp_path):
    (tmp_path / "chat_template.jinja").write_text("mine")
    model = ane_train.load("tiny")
    model.tokenizer_files = {"chat_template.jinja": b"ours"}
    with pytest.raises(Error, match=r"already holds chat_template\.jinja"):
        model.save(tmp_path)
    assert contents(tmp_path) == {"chat_template.jinja": b"mine"}


def test_an_adapters_base_is_never_overwritten(tmp_path):
    ane_train.load("tiny").save(tmp_path)
    model = ane_train.load(tmp_path)
    model.add_adapter(2)
    with pytest.raises(Error, match="holds the base model"):
        formats.export(model, tmp_path, "peft")


def test_the_list_of_earlier_files_cannot_reach_outside(tmp_path):
    (tmp_path / "outside").write_text("mine")
    ane_train.load("tiny").save(tmp_path / "out")
    (tmp_path / "out/link").symlink_to(tmp_path)
    path = tmp_path / "out/.ane_train_export.json"
    manifest = json.loads(path.read_text())
    manifest["files"] += ["../outside", "link/outside", str(tmp_path / "outside")]
    path.write_text(json.dumps(manifest))
    ane_train.load("tiny").save(tmp_path / "out")
    assert (tmp_path / "outside").read_text() == "mine"


@pytest.mark.parametrize("target", ["earlier", "new"])
def test_a_failed_export_changes_nothing(target, tmp_path, monkeypatch):
    ane_train.load("tiny").save(tmp_path / "earlier")
    before = contents(tmp_path)
    model = ane_train.load("tiny", seed=1)
    model.parameters["model.norm.weight"][0] = np.nan
    with pytest.raises(Error, match=r"model\.norm\.weight is not finite"):
        model.save(tmp_path / target)

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(formats.durable, "sync", full_disk)
    with pytest.raises(Error, match="No space left"):
        ane_train.load("tiny", seed=1).save(tmp_path / target)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("target", "format", "message"),
    [
        ("out", "gguf", "no export format 'gguf'"),
        ("out", "peft", "has none"),
        ("out", "mlx", "has none"),
        ("file", "hf", "is a file"),
        ("file/out", "hf", "cannot write"),
    ],
)
def test_impossible_exports_are_refused(target, format, message, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(Error, match=message):
        formats.export(ane_train.load("tiny"), tmp_path / target, format)
    assert contents(tmp_path) == {"file": b"mine"}


def test_an_adapter_exported_over_its_own_folder_keeps_its_base(tmp_path):
    model = ane_train.load("tiny")
    model.add_adapter(2)
    formats.export(model, tmp_path, "peft")
    before = contents(tmp_path)
    with pytest.raises(Error, match="holds the base model"):
        ane_train.load(tmp_path).save(tmp_path)
    formats.export(ane_train.load(tmp_path), tmp_path, "peft")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["", None, "a\0"])
def test_what_names_no_folder_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match="the name of a folder"):
        ane_train.load("tiny").save(name)
    assert not contents(tmp_path)
