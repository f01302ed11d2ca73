"""Fine-tunes on pairs whose right answer the base cannot know, and scores pairs that it has not seen.

The rule is made up: an animal goes to the north gate, and a thing to the south gate. The chosen reply names
the right gate. Each noun of the test is new. transformers does the scoring, from the exported model.
"""

from __future__ import annotations

import argparse
import tempfile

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


def accuracy(folder: str, records: list[dict[str, str]]) -> float:
    """The share of the pairs whose chosen reply is the likelier."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def logprob(text: str) -> float:
        ids = tokenizer(text, return_tensors="pt").input_ids
        with torch.no_grad():
            return float(model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).sum())

    wins = (logprob(r["prompt"] + r["chosen"]) > logprob(r["prompt"] + r["rejected"]) for r in records)
    return sum(wins) / len(records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--loss", default="dpo")
    arguments = parser.parse_args()
    data = {"train": pairs(slice(TRAINED_NOUNS)), "validation": pairs(slice(TRAINED_NOUNS, None))}
    tuned = ane_train.finetune(arguments.model, data, loss=arguments.loss, eval_every=0, eval_batches=99)
    with tempfile.TemporaryDirectory() as folder:
        tuned.save(folder)
        before, after = (accuracy(source, data["validation"]) for source in (arguments.model, folder))
    print(f"the chosen reply is likelier in {before:.0%} of the new pairs before, and in {after:.0%} after")


if __name__ == "__main__":
    main()
