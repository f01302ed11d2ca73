"""Trains a classifier with transformers' Trainer. It imports nothing of ours, so that its time is its own.

It prints the CPU time and the wall time until the model was saved, and then its accuracy on other examples.
"""

from __future__ import annotations

import argparse
import json
import time
from pathlib import Path

import psutil
import transformers

BATCH_SIZE = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test", "out"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=float, required=True)
    parser.add_argument("--lr", type=float, required=True)
    arguments = parser.parse_args()

    train, test = (
        [json.loads(line) for line in Path(path).read_bytes().splitlines()]
        for path in (arguments.train, arguments.test)
    )
    names = sorted({record["label"] for record in train})
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)

    def encoded(records: list[dict[str, str]]) -> list[dict[str, object]]:
        return [{**tokenizer(each["text"]), "label": names.index(each["label"])} for each in records]

    transformers.set_seed(42)
    settings = transformers.TrainingArguments(
        arguments.out,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        learning_rate=arguments.lr,
        warmup_steps=0.1,
        train_sampling_strategy="group_by_length",  # Its default would double its time, in padding.
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        arguments.model, num_labels=len(names)
    )
    trainer = transformers.Trainer(model, settings, train_dataset=encoded(train), processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    seconds = {"cpu_s": time.process_time(), "wall_s": time.time() - psutil.Process().create_time()}
    trainer.args.train_sampling_strategy = "random"
    scored = trainer.predict(encoded(sorted(test, key=lambda each: len(each["text"]))))
    print(
        json.dumps(seconds | {"accuracy": float((scored.predictions.argmax(1) == scored.label_ids).mean())})
    )


if __name__ == "__main__":
    main()
