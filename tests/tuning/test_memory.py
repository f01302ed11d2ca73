import pytest

from ane_train import Error
from ane_train.model import PRESETS
from ane_train.options import Options
from ane_train.tuning.memory import check_memory

QWEN = PRESETS["qwen3-0.6b"]


def test_a_run_that_cannot_fit_is_refused_with_options_that_do(monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "8")
    with pytest.raises(Error, match=r"needs about 1\d\.\d GB of 8\.0 GB.*fit with --lora-rank 8;"):
        check_memory(QWEN, Options())
    assert check_memory(QWEN, Options(lora_rank=8)).total < 5e9


def test_it_says_when_several_options_are_needed_or_none_will_do(monkeypatch):
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "3.3")
    with pytest.raises(Error, match=r"all of --batch-size 1.*--lora-rank 8"):
        check_memory(QWEN, Options(batch_size=64))
    monkeypatch.setenv("ANE_TRAIN_MEMORY_GB", "1")
    with pytest.raises(Error, match="smaller model"):
        check_memory(QWEN, Options())
