"""What a trainer takes, and what it refuses."""

import numpy as np
import pytest
from support.trainers import BATCHES, trainer_for

import ane_train
from ane_train import formats


@pytest.mark.parametrize(
    ("tokens", "mask", "message"),
    [
        (np.zeros((1, 32), int), None, r"shape \[batch_size, seq_len \+ 1\] = \[1, 33\], not \[1, 32\]"),
        (np.zeros((1, 33)), None, "must be integers"),
        ([[1, 2], [3]], None, "not a rectangular array"),
        (np.where(np.arange(33) == 7, 320, 0)[None], None, "token 320 in row 0 at position 7"),
        (np.full((1, 33), -1), None, "token -1"),
        (BATCHES[0], np.ones((1, 33), bool), "mask must have shape"),
        (BATCHES[0], np.full((1, 32), 0.5), "booleans"),
        (BATCHES[0], np.zeros((1, 32), bool), "no target"),
    ],
)
def test_a_bad_batch_is_refused_before_anything_compiles(tokens, mask, message, folder):
    trainer = trainer_for(folder)
    with pytest.raises(ane_train.Error, match=message):
        trainer.step(tokens, mask)
    assert trainer.counters.compiles == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "frozen weights"),
        ({"quantize": "int8", "lora_rank": 2, "weights": "packed"}, 'excludes weights="packed"'),
        ({"batch_size": 1024, "chip": "m1"}, "does not fit m1.*smaller batch_size"),
        ({"lanes": 2}, "batch_size=1 does not allow"),
        ({"lanes": 2, "batch_size": 2, "weights": "packed"}, 'weights="separate", streamed or baked'),
        ({"compact_vocab": True}, "go together"),
        ({"seqlen": 3}, "did you mean seq_len"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, folder):
    with pytest.raises(ane_train.Error, match=message):
        trainer_for(folder, **options)


def test_the_adapter_keyword_starts_from_that_adapter(folder, tmp_path):
    first = trainer_for(folder, lora_rank=2, lora_alpha=7)
    first.step(BATCHES[0])
    formats.export(first.model, tmp_path / "adapter", "peft")
    second = trainer_for(folder, adapter=tmp_path / "adapter")
    assert (second.options.lora_rank, second.options.lora_alpha) == (2, 7)
    np.testing.assert_equal(second.model.adapter.parameters, first.model.adapter.parameters)
    with pytest.raises(ane_train.Error, match="has an adapter already"):
        ane_train.Trainer(first.model, adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"scratch": True}, "when the model is loaded"),
        ({"lora_alpha": 4}, "no effect without lora_rank"),
        ({"lora_targets": ["q_proj"]}, "no effect without lora_rank"),
        ({"options": {"seq_len": 8}}, "as keywords"),
        ({"seq_len": 10**6}, "seq_len must be a whole number from 1 to 65,536"),
        *(
            ({"compact_vocab": True, "vocabulary": ids}, "must list token ids")
            for ids in ([], [-1, 3], [1, 10**6], [1.5])
        ),
    ],
)
def test_no_keyword_is_ignored_or_crashes(keywords, message, folder):
    with pytest.raises(ane_train.Error, match=message):
        trainer_for(folder, **keywords)
