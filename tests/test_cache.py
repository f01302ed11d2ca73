import sys

import pytest

from ane_train import Error
from ane_train.cache import cache_folder


def test_the_variable_chooses_the_folder(cache_root):
    assert cache_folder("tokens") == cache_root / "tokens"
    assert (cache_root / "tokens").is_dir()


@pytest.mark.parametrize(("platform", "parent"), [("darwin", "Library/Caches"), ("linux", ".cache")])
def test_the_default_is_the_platforms_cache(monkeypatch, tmp_path, platform, parent):
    monkeypatch.delenv("ANE_TRAIN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", platform)
    assert cache_folder("tokens") == tmp_path / parent / "ane_train" / "tokens"


def test_a_folder_that_cannot_be_made_names_the_variable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANE_TRAIN_CACHE", str(tmp_path / "file"))
    with pytest.raises(Error, match="ANE_TRAIN_CACHE"):
        cache_folder("tokens")
