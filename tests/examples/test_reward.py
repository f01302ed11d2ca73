import runpy
from pathlib import Path

import numpy as np
from support.generation import model_pair, tokenizer_files

EXAMPLE = Path(__file__).parents[2] / "examples" / "reward.py"


def test_the_example_raises_its_reward_in_under_60_lines():
    assert len(EXAMPLE.read_text().splitlines()) < 60
    _, model = model_pair(num_hidden_layers=1)
    model.tokenizer_files = dict(tokenizer_files(chat=True))
    rewards = runpy.run_path(str(EXAMPLE))["train"](model, steps=40, lr=0.01)
    assert np.mean(rewards[-5:]) > 1.3 * np.mean(rewards[:5])
