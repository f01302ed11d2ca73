"""Installs as a user would, and trains far from the checkout."""

import json
import math
import sys
import tarfile
import venv
import zipfile

import pytest
from support.toolchain import copy_sources, require_programs, run

pytestmark = pytest.mark.slow


@pytest.fixture
def sources(tmp_path):
    copy_sources(tmp_path / "sources")
    return tmp_path / "sources"


def install_and_train(requirement, folder):
    venv.create(folder / "venv", with_pip=True, symlinks=True)
    run(folder / "venv/bin/python", "-m", "pip", "install", "--no-cache-dir", requirement)
    (folder / "text.txt").write_text("".join(f"{n} squared is {n * n}.\n" for n in range(3000)))
    flags = ["--model", "tiny", "--data", "text.txt", "--steps", 2, "--out", "run", "--device", "emulator"]
    run(folder / "venv/bin/ane-train", "train", *flags, cwd=folder)
    records = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if math.isfinite(record["loss"])] == [1, 2]


def test_from_a_wheel(sources, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, sources)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    modules = {
        str(path.relative_to(sources)) for path in (sources / "ane_train").rglob("*") if path.is_file()
    }
    assert modules <= names
    assert all(name.startswith("ane_train") for name in names)
    install_and_train(wheel, tmp_path)


def test_from_an_sdist(sources, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, sources)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert any(name.endswith("csrc/ane/guard.mm") for name in archive.getnames())
    install_and_train(sdist, tmp_path)


def test_from_a_git_url(sources, tmp_path):
    require_programs("git")
    git = ["git", "-C", sources, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Everything")
    install_and_train(f"git+{sources.as_uri()}", tmp_path)
