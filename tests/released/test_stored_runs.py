"""What a release stored opens in every later one. Never make these folders anew: users have such folders."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import ane_train
from ane_train.formats.stored_state import PROGRESS
from ane_train.model import ModelConfig
from ane_train.runs.metrics import Progress

VERSION_1 = Path(__file__).parents[1] / "formats" / "run_version_1"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(VERSION_1 / "run", tmp_path / "run")


def test_fit_resumes_a_run_that_is_older_than_a_field_of_the_configuration(run):
    description = json.loads((run / "run.json").read_text())
    del description["model"]["config"]["qk_norm"]
    (run / "run.json").write_text(json.dumps(description))
    options = description["options"] | {"data": VERSION_1 / "story.txt", "out": run}
    del options["model"]
    with ane_train.Trainer(ane_train.load(run), **options) as trainer:
        history = trainer.fit(resume=True)
    unbroken = json.loads((VERSION_1 / "unbroken_losses.json").read_text())
    assert [record["loss"] for record in history] == pytest.approx(unbroken[7:], abs=2e-3)


def test_a_configuration_of_version_1_is_written_as_it_was(run):
    stored = json.loads((run / "run.json").read_text())["model"]["config"]
    assert json.loads(ModelConfig.from_json(json.dumps(stored)).to_json()) == stored


def test_all_of_the_loops_state_has_a_stored_name():
    assert set(PROGRESS.attributes.values()) == {field.name for field in dataclasses.fields(Progress)}
