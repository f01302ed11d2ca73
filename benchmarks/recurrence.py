"""The share of a step that Qwen3.5's delta rule takes, at the width of its 0.8B model.

    python benchmarks/recurrence.py [LENGTH ...]

The model is a sixth of that one: four of its 24 layers, and a sixth of its vocabulary.
"""

import sys

import numpy as np

import ane_train
from ane_train.formats.huggingface_config import parse_config

SETTINGS = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 248320 // 6,
}


def measure(model: ane_train.Model, length: int) -> tuple[float, float]:
    """The seconds of a step with no update, and of the recurrence in it."""
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length + 1))
    with ane_train.Trainer(model, seq_len=length) as trainer:
        trainer.step(tokens)  # which compiles, and fits the scales
        before = trainer.phase_seconds
        trainer.step(tokens)
        spent = {phase: seconds - before.get(phase, 0) for phase, seconds in trainer.phase_seconds.items()}
    return sum(spent.values()), spent["recurrence"]


def main() -> None:
    model = ane_train.Model.random(parse_config(SETTINGS))
    for length in map(int, sys.argv[1:] or (256, 1024)):
        step, recurrence = measure(model, length)
        share, each = recurrence / step, recurrence / length * 1e3
        print(f"{length} tokens: {share:.0%} of {step:.1f} s, {each:.2f} ms a token")


if __name__ == "__main__":
    main()
