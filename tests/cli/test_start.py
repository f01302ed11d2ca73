"""A command imports only what it needs, because imports are most of the time that a refusal takes."""

import json

import pytest
from support import runs
from support.shapes import LLAMA_8B

import ane_train
from ane_train.autotune import memory
from ane_train.formats.hf.config import config_settings


def run_and_list_imports(*flags):
    program = "import sys; from ane_train.cli.main import main; main(); print(*sys.modules)"
    *messages, modules = runs.python(program, *flags)[1].splitlines()
    return messages, set(modules.split())


@pytest.fixture
def too_large(shop, monkeypatch):
    """The flags of a run that cannot fit. Its model has no weights."""
    (shop.root / "config.json").write_text(json.dumps(config_settings(LLAMA_8B) | {"dtype": "bfloat16"}))
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "16")
    return [
        "finetune",
        "--model",
        str(shop.root),
        "--data",
        str(shop.data),
        "--out",
        "run",
        "--offload",
        "off",
    ]


def test_the_overview_needs_no_numpy():
    assert "numpy" not in run_and_list_imports("--help")[1]


def test_a_refusal_imports_nothing_that_only_training_needs(too_large):
    messages, imported = run_and_list_imports(*too_large)
    assert "It would fit with --offload on or --quantize int4" in messages[-1]
    assert not imported & {"ml_dtypes", "jinja2", "filelock", "psutil", "rich"}


def test_a_refusal_makes_a_dry_run_only_to_check_its_advice(too_large, refusal, monkeypatch):
    tried, allocations = [], memory._allocations
    monkeypatch.setattr(memory, "_allocations", lambda spec: tried.append(spec) or allocations(spec))
    assert "needs over 17.0 GB" in refusal(too_large) and len(tried) == 2


def test_a_bad_setting_that_an_import_reads_gives_one_line(monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_THREADS", "many")
    (message,), _ = run_and_list_imports("inspect", "--model", "tiny")
    assert message.startswith("error: ANE_TRAIN_THREADS must be")


def test_bfloat16_is_read_by_a_program_that_has_not_imported_it(shop):
    model = ane_train.load(shop.model)
    model.add_adapter(2)
    ane_train.formats.export(model, "adapter", "peft", "bf16")
    ane_train.formats.export(model, "merged", "hf", "bf16")
    for folder in ("adapter", "merged"):
        program = (
            f"import ane_train; ane_train.formats.load({folder!r}); assert not hasattr(ane_train, 'lod')"
        )
        assert runs.python(program) == (0, "")
