"""A run or an adapter holds its base, or can prove that it has the right one."""

import dataclasses
import errno
import json
import os
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import runs

import ane_train
from ane_train import Error, Trainer, formats
from ane_train.cli.main import main
from ane_train.data.tokens.bpe import train_tokenizer
from ane_train.formats import fingerprints, manifest
from ane_train.formats.io.tensor_file import read_metadata
from ane_train.formats.lora.base_record import METADATA_KEY
from ane_train.formats.run import checkpoint as run_checkpoint
from ane_train.model import Model
from ane_train.model.quantized import QuantizedWeight, quantize_parameters

LORA = {"scratch": None, "lora_rank": 2, "steps": 3}
TOKENIZER = train_tokenizer([runs.story()], runs.CONFIG.vocab_size, chat=False)
EDITED = "model.layers.0.mlp.up_proj.weight"


def save_as_another_program(folder, seed=0):
    shutil.rmtree(folder, ignore_errors=True)
    model = runs.small_model(seed)
    model.tokenizer_files = dict(TOKENIZER.files)
    model.save(folder)
    os.unlink(os.path.join(folder, manifest.FILE_NAME))


@pytest.fixture
def shop(shop):
    save_as_another_program(shop.model)
    return shop


def state_of(model):
    """All that decides its outputs."""
    weights = {name: model.plain_weight(name).round(5) for name in model.parameters}
    return dataclasses.replace(model.config, residual_scale=1.0), weights


def assert_loads_as(source, model):
    (config, weights), (expected_config, expected) = state_of(ane_train.load(source)), state_of(model)
    assert config == expected_config
    for name, weight in expected.items():
        np.testing.assert_allclose(weights[name], weight, atol=2e-5)


def base_entry(run):
    return json.loads((run / "run.json").read_text())["model"]["base"]


def fit_lora(shop, model, **options):
    with Trainer(model, lora_rank=2, steps=3, **runs.SETTINGS) as trainer:
        trainer.fit(shop.data, **options)


def set_in_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_rope_theta(folder):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace('"rope_theta": 10000.0', '"rope_theta": 500.0'))


def adapted(source):
    model = ane_train.load(source)
    for matrix in model.add_adapter(2).parameters.values():
        matrix += 0.05
    return model


def edit_in_place(model, shop):
    model.parameters[EDITED] *= 3


def replace_array(model, shop):
    model.parameters[EDITED] = model.parameters[EDITED] * 3


def edit_config(model, shop):
    model.config = dataclasses.replace(model.config, rope_theta=500.0)


def overwrite_origin(model, shop):
    save_as_another_program(shop.model, seed=1)


@pytest.mark.parametrize("change", [edit_in_place, replace_array, edit_config, overwrite_origin])
def test_a_base_that_its_folder_does_not_have_is_stored(shop, change, caplog):
    model = ane_train.load(shop.model)
    change(model, shop)
    fit_lora(shop, model, out="run")
    formats.export(model, "adapter", "peft")
    assert "base is stored with the adapter" in caplog.text
    shutil.rmtree(shop.model)
    assert_loads_as("run", model)
    assert_loads_as("adapter", model)


def test_finetune_stores_a_base_that_was_edited_after_loading(shop):
    edit_in_place(model := ane_train.load(shop.model), shop)
    ane_train.finetune(model, shop.data, out="run", steps=1, sample_tokens=1, quiet=True)
    assert_loads_as("run", model)


def test_a_run_that_holds_its_base_goes_on_holding_it_when_a_folder_has_it_too(shop):
    model = ane_train.load(shop.model)
    shop.model.rename("moved")
    fit_lora(shop, model, out="run", max_time=1e-6)
    fit_lora(shop, model := ane_train.load("moved"), out="run", resume=True)
    shutil.rmtree("moved")
    assert_loads_as("run", model)


def test_an_unedited_base_is_only_named(shop, caplog):
    model = ane_train.load(shop.model)
    fit_lora(shop, model, out="run")
    formats.export(model, "adapter", "peft")
    assert base_entry(shop.root / "run")["source"] == str(shop.model)
    assert not (shop.root / "run/base.safetensors").exists() and not (shop.root / "adapter/base").exists()
    assert "stored with the adapter" not in caplog.text


@pytest.mark.parametrize("can_link", [True, False])
def test_a_base_from_another_run_outlives_it(shop, monkeypatch, can_link):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    pre = shop.train("pre", steps=3, keep_checkpoints=1)
    lora = shop.train("lora", model="pre", **LORA)
    assert (lora / "base.safetensors").samefile(runs.checkpoint(pre) / "weights.safetensors") == can_link
    trained = ane_train.load(lora)
    shop.resume("pre", steps=9)
    assert runs.saved_steps(pre) == [9]
    assert_loads_as(lora, trained)
    shutil.rmtree(pre)
    shop.train("lora", model="pre", resume=True, **LORA | {"steps": 6})
    assert runs.saved_steps(lora)[-1] == 6


@pytest.mark.parametrize("base", ["small model", "pre", "tiny"])
def test_an_adapter_that_went_on_from_another_names_the_real_base(shop, base):
    if base == "pre":
        shop.train("pre", steps=1)
    first = shop.train("first", model=base, **LORA)
    second = shop.train("second", model="first", **LORA)
    trained = ane_train.load(second)
    assert base_entry(second) == base_entry(first)
    shutil.rmtree(first)
    assert main(["export", "second", "--to", "adapter", "--format", "peft"]) == 0
    assert_loads_as("adapter", trained)


def test_a_run_that_names_another_as_its_base_finds_it_among_the_checkpoints_and_then_holds_it(shop):
    pre = shop.train("pre", steps=3)
    lora = shop.train("lora", model="pre", **LORA)
    description = json.loads((lora / "run.json").read_text())
    description["model"]["base"]["source"] = str(pre)
    (lora / "run.json").write_text(json.dumps(description))
    (lora / "base.safetensors").unlink()
    shop.resume("pre", steps=6)
    trained = ane_train.load(shop.resume("lora", steps=4))
    shutil.rmtree(pre)
    assert_loads_as(lora, trained)


def test_a_lora_run_without_a_checkpoint_starts_again_on_its_base_as_that_is_now(shop, capsys):
    shop.train("pre", steps=3)
    lora = shop.train("lora", model="pre", **LORA)
    shutil.rmtree(lora / "checkpoints")
    shop.resume("pre", steps=6)
    shop.resume("lora")
    assert "has changed since the run began" in capsys.readouterr().err
    np.testing.assert_equal(ane_train.load(lora).parameters, ane_train.load("pre").parameters)


def test_runs_that_name_each_other_as_base_are_refused(shop):
    save_as_another_program("other")
    shop.train("a", **LORA)
    shop.train("b", model="other", **LORA)
    for run, base in (("a", shop.root / "other"), ("b", shop.model)):
        shutil.rmtree(base)
        (shop.root / run).rename(base)
    with pytest.raises(Error, match="its own base"):
        ane_train.load("other")


def test_a_quantised_base_is_stored_as_it_is(shop):
    model = Model.random(dataclasses.replace(runs.CONFIG, hidden_size=64))
    quantize_parameters(model.parameters, 4)
    fit_lora(shop, model, out="run")
    loaded = ane_train.load(shop.resume("run", steps=4))
    assert isinstance(loaded.parameters[EDITED], QuantizedWeight)
    assert run_checkpoint.fingerprint(loaded.parameters) == run_checkpoint.fingerprint(model.parameters)


@pytest.mark.parametrize("format", ["peft", "mlx"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (partial(save_as_another_program, seed=1), "its weights differ"),
        (set_rope_theta, "rope_theta was 10000.0"),
    ],
)
def test_an_adapter_refuses_a_base_that_has_changed(shop, caplog, format, change, cause):
    formats.export(adapted(shop.model), "adapter", format)
    formats.read_adapter("adapter", ane_train.load(shop.model))
    assert not caplog.text
    change(shop.model)
    with pytest.raises(Error, match=f"not the base that the adapter .* was trained on.*{cause}"):
        ane_train.load("adapter")
    with pytest.raises(Error, match=f'{cause}.* allow="other-base"'):
        formats.read_adapter("adapter", chosen := ane_train.load(shop.model))
    formats.read_adapter("adapter", chosen, allow="other-base")
    assert cause in caplog.text


def test_an_adapter_may_be_pointed_to_another_base_if_that_is_allowed(shop, caplog):
    formats.export(adapted(shop.model), "adapter", "peft")
    settings = shop.root / "adapter/adapter_config.json"
    set_in_json(settings, base_model_name_or_path=str(shop.model.rename("moved")))
    ane_train.load("adapter")
    assert not caplog.text
    runs.small_model(seed=1).save("other")
    set_in_json(settings, base_model_name_or_path="other")
    with pytest.raises(Error, match='allow="other-base"'):
        ane_train.load("adapter")
    ane_train.load("adapter", allow="other-base")
    assert "outputs will differ" in caplog.text


def test_an_adapter_with_a_bundled_base_also_knows_the_model_that_it_was_trained_on(shop, caplog):
    formats.export(adapted("tiny"), "adapter", "peft")
    formats.read_adapter("adapter", ane_train.load("tiny"))
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize("wrong", [None, 3, "x", [], [3], {}, [{"config": 1, "fingerprint": 2}]], ids=repr)
def test_a_damaged_proof_is_named(shop, wrong):
    formats.export(adapted(shop.model), "adapter", "peft")
    path = shop.root / "adapter/adapter_model.safetensors"
    tensors, proof = load_file(path), json.loads(read_metadata(path)[METADATA_KEY])
    for damaged in (wrong, proof | {"forms": wrong}, proof | {"format_version": wrong}):
        save_file(tensors, path, {METADATA_KEY: json.dumps(damaged)})
        with pytest.raises(Error, match=r"adapter_model\.safetensors: "):
            ane_train.load("adapter")


def test_a_run_keeps_its_configuration_when_that_of_its_base_changes(shop, caplog):
    trained = ane_train.load(shop.train("run", **LORA))
    set_rope_theta(shop.model)
    assert_loads_as("run", trained)
    assert "rope_theta was 10000.0 and is now 500.0" in caplog.text
    assert main(["export", "run", "--to", "adapter", "--format", "peft"]) == 0
    assert_loads_as("adapter", trained)


def test_unchanged_files_are_hashed_once_and_any_change_is_seen(shop, monkeypatch):
    run, hashed = shop.train("run", **LORA), []
    monkeypatch.setattr(
        fingerprints, "fingerprint", lambda w: hashed.append(1) or run_checkpoint.fingerprint(w)
    )
    monkeypatch.setattr(fingerprints, "_TICK_SECONDS", 1000)
    for _ in range(2):
        ane_train.load(run)
    assert len(hashed) == 2, "files that are too young to be trusted"
    monkeypatch.setattr(fingerprints, "_TICK_SECONDS", 0)
    for _ in range(2):
        ane_train.load(run)
    assert len(hashed) == 3
    weights = shop.model / "model.safetensors"
    before = weights.stat()
    runs.flip_a_bit(weights, -4)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(Error, match="has changed"):
        ane_train.load(run)


@pytest.fixture
def hub(shop, monkeypatch):
    """Stands in for the hub's client. "owner/model" has two commits, of which `main` is the newest."""
    state = SimpleNamespace(main="a" * 40, online=True)
    snapshots = shop.root / "hub/snapshots"
    for seed, commit in enumerate("ab"):
        save_as_another_program(snapshots / (commit * 40), seed)

    def model_info(repository, timeout, revision=None):
        if not state.online:
            raise ConnectionError("no route")
        names = os.listdir(snapshots / (revision or state.main))
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in names])

    def download(repository, file, revision=None):
        return str(snapshots / (revision or state.main) / file)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", download)
    return state


@pytest.mark.parametrize("online", [True, False])
def test_a_hub_model_is_taken_at_the_revision_that_was_trained_on(shop, hub, online):
    run = shop.train("run", model="owner/model", **LORA)
    fitted = ane_train.load("owner/model")
    fit_lora(shop, fitted, out="fitted")
    hub.main, hub.online = "b" * 40, online
    assert_loads_as("fitted", fitted)
    trained = ane_train.load(shop.resume("run", steps=4))
    assert base_entry(run) == base_entry(shop.root / "fitted")
    assert (base_entry(run)["source"], base_entry(run)["revision"]) == ("owner/model", "a" * 40)
    for format, key in (("peft", "base_model_name_or_path"), ("mlx", "model")):
        formats.export(trained, format, format)
        settings = json.loads((shop.root / format / "adapter_config.json").read_text())
        assert (settings[key], settings["revision"]) == ("owner/model", "a" * 40)
        assert_loads_as(format, trained)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_called_tiny_is_the_run_and_its_base_is_still_the_preset(shop, lora_rank):
    shop.train("tiny", model="tiny", **LORA | {"lora_rank": lora_rank})
    trained = ane_train.load(shop.resume("tiny", steps=4))
    assert main(["export", "tiny", "--to", "out"]) == 0
    assert trained.pretrained
    assert_loads_as("out", trained)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_what_stands_on_an_export_outlives_its_replacement(shop, dtype):
    export = ["export", str(shop.train("pre", steps=3)), "--to", "my-model", "--dtype", dtype]
    assert main(export) == 0
    lora = shop.train("lora", model="my-model", **LORA)
    trained, direct = ane_train.load(lora), adapted("my-model")
    assert main(["export", "lora", "--to", "adapter", "--format", "peft"]) == 0
    formats.export(direct, "direct", "mlx")
    for held in ("lora/base.safetensors", "adapter/base/model.safetensors", "direct/base/model.safetensors"):
        assert Path(held).read_bytes() == Path("my-model/model.safetensors").read_bytes()
        assert not os.path.samefile(held, "my-model/model.safetensors")  # `cp` over the one would change both
    shop.resume("pre", steps=6)
    assert main(export) == 0
    for source, expected in (("lora", trained), ("adapter", trained), ("direct", direct)):
        assert_loads_as(source, expected)
    shop.resume("lora", steps=4)


@pytest.mark.parametrize("format", ["llama2c", "peft"])
def test_a_run_holds_the_base_that_came_with_any_export(shop, format):
    formats.export(adapted("tiny"), "export", format)
    np.arange(400, dtype=np.uint16).tofile("ids.bin")
    trained = ane_train.load(shop.train("run", model="export", data="ids.bin", **LORA))
    shutil.rmtree("export")
    assert_loads_as("run", trained)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_reader_tries_again_when_its_checkpoint_is_pruned(shop, monkeypatch, lora_rank):
    run, read = (
        shop.train("run", keep_checkpoints=1, **LORA | {"lora_rank": lora_rank}),
        run_checkpoint.read_tensors,
    )

    def pruning_first(path):
        monkeypatch.setattr(run_checkpoint, "read_tensors", read)
        shop.resume("run", steps=9)
        assert not path.exists()
        return read(path)

    monkeypatch.setattr(run_checkpoint, "read_tensors", pruning_first)
    loaded = ane_train.load(run)
    assert_loads_as(runs.checkpoint(run, 9), loaded)


def test_a_reader_never_takes_an_older_checkpoint_for_one_that_was_pruned(shop, monkeypatch):
    run, verify = shop.train("run", steps=6, save_every=3), run_checkpoint.Checkpoint.verify

    def pruning_first(checkpoint, *names):
        monkeypatch.setattr(run_checkpoint.Checkpoint, "verify", verify)
        shop.resume("run", steps=9)
        shutil.rmtree(checkpoint.path)
        verify(checkpoint, *names)

    monkeypatch.setattr(run_checkpoint.Checkpoint, "verify", pruning_first)
    loaded = ane_train.load(run)
    assert_loads_as(runs.checkpoint(run, 9), loaded)
