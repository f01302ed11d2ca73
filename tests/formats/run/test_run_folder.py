import json
import shutil
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support import runs

import ane_train
from ane_train import Error, formats
from ane_train.cli.main import main
from ane_train.formats.io import durable
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.formats.run.checkpoint import WEIGHTS, Checkpoint
from ane_train.runs.recording.metrics import MetricsLog, scan_metrics

STORED = Path(__file__).parents[2] / "released" / "run_version_1"
FUZZ = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@pytest.fixture
def run(tmp_path):
    """Stopped after step 7 of 12, inside an accumulation. Never make it anew: users have such folders."""
    return shutil.copytree(STORED / "run", tmp_path / "run")


def test_a_stored_run_of_version_1_loads(run):
    model = ane_train.load(run)
    np.testing.assert_equal(model.parameters, load_file(runs.checkpoint(run) / WEIGHTS))
    assert model.config == formats.peek_config(run)
    assert (model.config.hidden_size, model.config.residual_scale) == (32, 0.7)
    assert model.tokenizer_files == formats.read_tokenizer(run) != {}


def test_a_stored_run_of_version_1_resumes(run):
    assert main(["train", "--resume", "--out", str(run), "--data", str(STORED / "story.txt")]) == 0
    unbroken = json.loads((STORED / "unbroken_losses.json").read_text())
    # Another processor rounds differently, so the bits may differ.
    assert [record["loss"] for record in runs.metrics(run)] == pytest.approx(unbroken, abs=2e-3)


def test_a_newer_version_is_refused(run, monkeypatch):
    monkeypatch.setattr(run_checkpoint, "VERSION", 4)
    Checkpoint.write(run / "checkpoints/step-00000009", 9, {}, {})
    monkeypatch.undo()
    with pytest.raises(Error, match=r"step-00000009: has format version 4.*upgrade"):
        ane_train.load(run)
    (run / "run.json").write_text((run / "run.json").read_text().replace('"version": 1', '"version": 4'))
    with pytest.raises(Error, match=r"run\.json: has format version 4.*upgrade"):
        ane_train.load(run)


def test_a_run_with_no_checkpoint_holds_no_model(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(Error, match="no checkpoint yet"):
        ane_train.load(run)


def places(value, path=()):
    yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from places(inner, (*path, key))


@FUZZ
@given(st.data(), st.sampled_from([None, True, -1, 10**30, 0.5, "", "x", [], [3], {}, {"a": 1}]))
def test_any_wrong_entry_in_the_description_gives_an_error_or_a_model(run, data, wrong):
    description = parent = json.loads((STORED / "run/run.json").read_text())
    *path, key = data.draw(st.sampled_from(list(places(description))[1:]))
    for part in path:
        parent = parent[part]
    parent[key] = wrong
    (run / "run.json").write_text(json.dumps(description))
    try:
        model = ane_train.load(run)
    except Error as error:
        assert str(run) in str(error)
    else:
        np.testing.assert_equal(model.parameters, load_file(runs.checkpoint(run) / WEIGHTS))


@FUZZ
@given(st.sampled_from([WEIGHTS, "checkpoint.json"]), st.integers(0, 10**6))
def test_no_flipped_bit_goes_unnoticed(run, name, position):
    path = runs.checkpoint(run) / name
    offset = position % path.stat().st_size
    runs.flip_a_bit(path, offset)
    try:
        with pytest.raises(Error, match="damaged"):
            ane_train.load(run)
    finally:
        runs.flip_a_bit(path, offset)


def test_tensors_are_written_as_safetensors_without_a_copy(tmp_path):
    random = np.random.default_rng(0)
    tensors = {
        "large": random.random((1024, 1024), np.float32),
        "half": random.random(6).astype(np.float16),
        "brain": random.random((2, 3)).astype(ml_dtypes.bfloat16),
    }
    tracemalloc.start()
    checkpoint = Checkpoint.write(tmp_path / "step-1", 1, {WEIGHTS: tensors}, {})
    mapped = run_checkpoint.map_tensors(checkpoint.path / WEIGHTS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensors["large"].nbytes / 10
    Checkpoint.open(checkpoint.path).verify(WEIGHTS)
    for read in (load_file(checkpoint.path / WEIGHTS), mapped):
        assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in read.items()} == {
            name: (a.dtype, a.shape, a.tobytes()) for name, a in tensors.items()
        }


def test_a_checkpoint_appears_only_after_its_files_are_synced(tmp_path, monkeypatch):
    visible = []
    monkeypatch.setattr(durable, "sync", lambda _: visible.append((tmp_path / "step-1").exists()))
    Checkpoint.write(tmp_path / "step-1", 1, {WEIGHTS: {"w": np.ones(3, np.float32)}}, {})
    # The tensors, the manifest and their folder; then the folder that has the new name in it.
    assert visible == [False, False, False, True]


def test_replacing_a_file_spares_what_a_leftover_links_to_and_leaves_nothing_on_failure(tmp_path):
    (tmp_path / "in use").write_text("weights")
    (tmp_path / "new.partial").hardlink_to(tmp_path / "in use")
    with pytest.raises(KeyboardInterrupt), durable.replacing(tmp_path / "new") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"in use": "weights"}


def test_metrics_survive_a_torn_line_and_rubbish(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(b'{"step": 1}\n\0\0\xff\n[]\n{"step": 2}\n{"step": 3}\n{"step": 4}')
    assert [record["step"] for record, _ in scan_metrics(path)] == [1, 2, 3]
    log = MetricsLog(path, last_step=2)
    log.append({"step": 3, "again": True})
    log.close()
    assert [record for record, _ in scan_metrics(path)] == [
        {"step": 1},
        {"step": 2},
        {"step": 3, "again": True},
    ]


def test_a_damaged_tokenizer_is_refused_by_name(run):
    (run / "tokenizer").mkdir(exist_ok=True)
    model = {"type": "BPE", "vocab": {"a": 0, "é": 1}, "merges": ["a é"], "continuing_subword_prefix": "#"}
    (run / "tokenizer/tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(Error, match=r"tokenizer/tokenizer\.json: not a usable tokenizer: merge 0"):
        ane_train.load(run)
