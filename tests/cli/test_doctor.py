import json
import re
import sys
from os.path import expandvars
from pathlib import Path

import pytest
from support.double import has_form

from ane_train import mil
from ane_train.cli.main import main
from ane_train.device import arithmetic, open_device
from ane_train.kernels.forms import FORMS
from ane_train.options import Options
from ane_train.probes import diagnosis
from ane_train.probes.gpu_check import check_gpu
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from ane_train.selftest.form_search import spellings_of
from ane_train.support import native

QUICK = ["doctor", "--seq-len", "32"]


def report(capsys, *flags):
    code = main([*QUICK, "--json", *flags])
    return code, json.loads(capsys.readouterr().out)


def only_llama(monkeypatch):
    monkeypatch.setattr(diagnosis, "ARCHITECTURES", {})
    monkeypatch.setattr(diagnosis, "ENCODERS", {})
    monkeypatch.setattr(diagnosis, "_rare_groups", tuple)


def test_without_a_neural_engine_it_says_so_and_checks_the_emulator(capsys, monkeypatch):
    monkeypatch.setattr("ane_train.device.ane.system.this_mac", lambda: None)
    only_llama(monkeypatch)
    assert main(QUICK) == 0
    text = capsys.readouterr().out
    assert re.search(r"GPU: usable: .*MLX \d", text)
    assert "no Neural Engine to use" in text and "No Neural Engine was tested" in text
    assert re.search(r"qkv_backward +passed", text) and re.search(r"finite differences +passed", text)


def test_it_says_why_the_gpu_is_not_usable(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    found = check_gpu()
    assert not found.usable and "needs MLX" in found.description and "pip install" in found.description


def test_a_healthy_mac_passes_and_its_passes_are_cached(ane_double, capsys, cache_root):
    ane_double.machine.exact = True
    code, found = report(capsys)
    assert (code, found["ok"], found["problems"], found["device"]["name"]) == (0, True, [], "ane")
    assert "_ANEInMemoryModel" in found["framework"]["classes"]
    assert {check["status"] for check in found["kernels"] + found["gradients"]} == {"passed"}
    assert len(found["gradients"]) == 2
    assert {name for check in found["kernels"] for name in check["has_forms"]} == set(FORMS)
    assert found["forms"] == [] and not any(each["differs"] for each in found["arithmetic"])
    passes = len(list((cache_root / "self-test").iterdir()))
    assert passes + len(arithmetic._PROGRAMS) == ane_double.calls["compile"] <= 0.6 * ANE_COMPILE_BUDGET
    assert not ane_double.loaded


@pytest.mark.parametrize("family", [None, "gemma4_text"])
def test_half_the_budget_covers_every_spelling_and_the_usual_plan(family):
    config = diagnosis.small_config(diagnosis.ARCHITECTURES[family]) if family else diagnosis.SMALL
    groups = dict(diagnosis.kernel_groups(config, Options(seq_len=32)))
    every = {kernel.digest: kernel for kernels in groups.values() for kernel in kernels}
    chosen = {kernel.digest: kernel for kernel in diagnosis.choose_programs(groups).values()}
    assert len(chosen) <= ANE_COMPILE_BUDGET / 2 < len(every)
    assert set().union(*map(spellings_of, chosen.values())) == set().union(*map(spellings_of, every.values()))
    assert {kernel.digest for kernel in groups["fused, separate"]} <= chosen.keys()


def test_tracing_a_fault_leaves_compiles_for_the_other_checks(ane_double, capsys, monkeypatch):
    monkeypatch.setattr(diagnosis, "EXTRAS", {})
    only_llama(monkeypatch)
    monkeypatch.setattr(diagnosis, "ANE_COMPILE_BUDGET", 32)
    ane_double.fail("evaluate", "wrong numbers", matching=has_form("rope-halves"))
    code, found = report(capsys)
    assert code == 1 and ane_double.calls["compile"] <= 32
    assert found["kernels"][-1]["status"] == "passed"


@pytest.mark.slow
def test_wrong_numbers_fail_it_whatever_is_cached_and_the_mil_is_saved(ane_double, capsys, cache_root):
    main(["doctor", "--seq-len", "32", "--json"])
    passes = set((cache_root / "self-test").iterdir())
    capsys.readouterr()
    ane_double.fail("evaluate", "wrong numbers", matching=r"= exp\(")
    assert main(QUICK) == 1
    text = capsys.readouterr().out
    for part in ("Apple M4", "26A100", "_ANEClient", "evaluateWithQoS:options:request:error:", "FAILED"):
        assert part in text
    assert re.search(r"ffn +failed", text) and re.search(r"attention +passed", text)
    assert re.search(r"sigmoid\n +against finite differences +passed", text)
    saved = re.findall("MIL: (.*)", text)
    assert saved and all("= exp(" in Path(expandvars(path)).read_text() for path in saved)
    assert len(passes - set((cache_root / "self-test").iterdir())) == len(saved) - 1
    assert "Traced to the form exp" in text


def test_it_names_a_refused_form_saves_its_node_and_says_how_the_arithmetic_differs(
    ane_double, capsys, monkeypatch
):
    monkeypatch.setattr(diagnosis, "EXTRAS", {})
    only_llama(monkeypatch)
    ane_double.fail("compile", "refused", matching=has_form("rope-halves"))
    assert main(QUICK) == 1
    text = capsys.readouterr().out
    assert "differs from its profile in: " in text  # this double has fast sums
    named = text.partition("Traced to the form rope-halves (RoPE by slicing each head in two)")[2]
    assert "With --avoid rope-halves" in named
    smallest = Path(expandvars(re.search("MIL: (.*)", named)[1])).read_text()
    assert has_form("rope-halves")(smallest) and "matmul" not in smallest
    assert re.search(r"with the fallbacks\n +against finite differences +passed", text)
    assert len(ane_double.sleeps) <= 4


def test_it_stops_compiling_when_everything_is_refused(ane_double, capsys):
    ane_double.fail("compile")
    code, found = report(capsys)
    assert code == 1 and len(found["problems"]) == diagnosis.MOST_FAULTS
    assert found["kernels"][-1]["status"] == found["gradients"][0]["status"] == "skipped"


def test_a_changed_framework_fails_but_a_virtual_machine_does_not(ane_double, capsys, monkeypatch):
    monkeypatch.setattr(diagnosis, "EXTRAS", {})
    only_llama(monkeypatch)
    ane_double.redeclare("_ANEIOSurfaceObject", "+objectWithIOSurface:", None)
    code, found = report(capsys)
    assert code == 1 and "objectWithIOSurface:] is missing" in found["problems"][0]
    ane_double.machine.hypervisor = True
    code, found = report(capsys)
    assert code == 0 and "virtual machine" in found["framework"]["unavailable_reason"]


@pytest.mark.parametrize("chip", mil.CHIPS)
def test_the_gradient_check_passes_on_every_chip_with_room_to_spare(chip):
    (check,) = diagnosis.check_gradients(open_device("emulator", chip, exact=True), [])
    assert check.difference < diagnosis.GRADIENT_TOLERANCE / 3


def test_the_gradient_check_catches_a_wrong_backward_pass(monkeypatch):
    right = native.add_rmsnorm_backward

    def without_the_weight(dy, scale, x, weight, *rest):
        return right(dy, scale, x, weight**0, *rest)

    monkeypatch.setattr(native, "add_rmsnorm_backward", without_the_weight)
    (check,) = diagnosis.check_gradients(open_device("emulator"), [])
    assert check.status == "failed"


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_failing_report_holds_none_of_the_users_paths(ane_double, capsys, monkeypatch, tmp_path, flags):
    monkeypatch.delenv("ANE_TRAIN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "zoë"))
    ane_double.fail("compile")
    assert main([*QUICK, *flags]) == 1
    text = "".join(capsys.readouterr())
    assert str(tmp_path) not in text
    assert Path(re.search(r"MIL: (~\S*\.mil)", text)[1]).expanduser().stat().st_mode & 0o077 == 0


def test_its_errors_hold_none_of_the_users_paths(refusal, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    assert "error: $PWD/empty: is not a model" in refusal([*QUICK, "--model", "empty"])
