"""The families with work on the host, through the bridge and its self-test, equal the emulator."""

import numpy as np
import pytest
from support.generation import model_pair
from support.gradients import random_tokens

import ane_train

# On a Mac the automatic choices may be timed, so they are fixed here.
SETTINGS = {
    "plan": "fused",
    "weights": "separate",
    "activation": "exp",
    "dw_share": 0.0,
    "classifier_share": 0.0,
}


@pytest.mark.parametrize("kind", ["gemma4_text", "qwen3_5_text"])
def test_gradients_on_the_double_are_the_emulators(kind, ane_double):
    results = []
    for device in ("ane", "emulator"):
        with ane_train.Trainer(
            model_pair(kind)[1], device=device, seq_len=32, lanes=1, **SETTINGS
        ) as trainer:
            results.append(trainer.loss_and_grads(random_tokens(320, 1, 32)))
    np.testing.assert_equal(*results)
