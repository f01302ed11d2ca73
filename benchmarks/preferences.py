"""Fine-tunes on pairs whose right answer the base cannot know, and scores pairs that it has not seen.

The rule is made up: an animal goes to the north gate, and a thing to the south gate. The chosen reply names
the right gate. Each noun of the test is new. transformers does the scoring, from the exported model.
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import numpy as np
import torch
import transformers

import ane_train

ANIMALS = (
    "cat dog horse cow sheep goat pig duck frog mouse rabbit fox wolf bear lion tiger deer owl snake whale "
    "monkey camel zebra eagle shark donkey turtle chicken squirrel elephant"
)
THINGS = (
    "chair table spoon lamp hammer bottle pencil ladder bucket clock shoe door knife pillow mirror basket "
    "candle rope box cup wagon kettle shovel blanket bench wheel plate broom drum umbrella"
)
TRAINED_NOUNS = 18


def pairs(nouns: slice) -> list[dict[str, str]]:
    sides = [(ANIMALS, "north", "south"), (THINGS, "south", "north")]
    return [
        {"prompt": f"The {noun} goes to the", "chosen": f" {right} gate", "rejected": f" {wrong} gate"}
        for names, right, wrong in sides
        for noun in names.split()[nouns]
    ]


def leads(folder: str, records: list[dict[str, str]]) -> np.ndarray:
    """For each pair, the chosen reply's log-probability minus the rejected one's."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def logprob(text: str) -> float:
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            return float(model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum())

    return np.array(
        [logprob(r["prompt"] + r["chosen"]) - logprob(r["prompt"] + r["rejected"]) for r in records]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--loss", default="dpo")
    arguments = parser.parse_args()
    data = {"train": pairs(slice(TRAINED_NOUNS)), "validation": pairs(slice(TRAINED_NOUNS, None))}
    brief: dict[str, Any] = {"epochs": 1, "eval_batches": 0, "sample_tokens": 1}
    tuned = ane_train.finetune(arguments.model, data, loss=arguments.loss, **brief)
    with tempfile.TemporaryDirectory() as folder:
        tuned.save(folder)
        before, after = (leads(source, data["validation"]) for source in (arguments.model, folder))
    print(
        f"of {len(before)} new pairs, the chosen reply is the likelier in {sum(before > 0)} before training"
    )
    print(f"and in {sum(after > 0)} after it; the reward ranks {sum(after > before)} rightly")


if __name__ == "__main__":
    main()
