"""Trains an encoder on a data set of texts and their classes, such as Banking77, with the defaults."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

import ane_train
from ane_train.data.pooled.corpus import read_pooled
from ane_train.data.records.rules import Rules
from ane_train.data.records.sources import Selection, select, select_for_scoring
from ane_train.options import flag

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER_RATES = (2e-4, 4e-4, 8e-4)
TUNING_EXAMPLES, TUNING_SCORED = 2000, 1000
LARGE_BATCH, USUAL_BATCH = 1024, 32

Records = list[dict[str, str]]
Result = dict[str, Any]


@dataclass(frozen=True)
class Jobs:
    """`peer_rates` are those among which transformers' is tuned, on a part of the training data."""

    source: str
    options: dict[str, Any]
    train: Records
    test: Records
    peer_rates: Sequence[float] = PEER_RATES

    @classmethod
    def on(cls, data: str, source: str, options: dict[str, Any], peer_rates: Sequence[float]) -> Jobs:
        """Takes the training and the test split of a folder, or of a data set on Hugging Face."""
        rules = Rules(pooled="classify")

        def records(selection: Selection) -> Records:
            corpus = read_pooled(selection, rules, None)
            labelled = ((corpus.records[each], corpus.labels[each]) for each in corpus.parts[0][0])
            return [
                {"text": str(one.texts[0]), "label": label[0]}
                for one, label in labelled
                if isinstance(label, tuple)
            ]

        splits = records(select([data], rules)), records(select_for_scoring([data], rules))
        return cls(source, {name: value for name, value in options.items() if value}, *splits, peer_rates)

    def whole(self) -> Result:
        """Both are whole processes. Only ours holds examples out, validates and writes checkpoints."""
        ours = self.our_side()
        tried = self.tuned_peer(ours["epochs"]) if len(self.peer_rates) > 1 else {}
        rate = max(self.peer_rates, key=lambda each: tried.get(each, 0))
        other = self.peer(self.train, self.test, ours["epochs"], rate) | {"lr": rate, "tuning": tried}
        words = (
            f"accuracy {ours['accuracy']:.1%}, and {other['accuracy']:.1%} in transformers' Trainer at "
            f"{rate:g}; {ours['cpu_s'] / other['cpu_s']:.2f} of its CPU time "
            f"({ours['cpu_s']:.0f} s over {other['cpu_s']:.0f})"
        )
        return {"ours": ours, "other": other, "words": words}

    def our_side(self) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            ours = self._finetune(self.train, Path(folder))
            run = Path(folder, "run")
            about = json.loads((run / "run.json").read_text())["options"]
            ours |= {name: about[name] for name in ("epochs", "lr", "steps", "batch_size", "seq_len")}
            ours["report"] = json.loads((run / "report.json").read_text())
            return ours | {"accuracy": ane_train.evaluate(run, self.test, **self.options)["accuracy"]}

    def tuned_peer(self, epochs: float) -> dict[float, float]:
        """Gives the accuracy of each rate."""
        some = Random(0).sample(self.train, len(self.train))
        train, scored = some[:TUNING_EXAMPLES], some[-TUNING_SCORED:]
        scored = [each for each in scored if each["label"] in {own["label"] for own in train}]
        return {rate: self.peer(train, scored, epochs, rate)["accuracy"] for rate in self.peer_rates}

    def peer(self, train: Records, test: Records, epochs: float, rate: float) -> Result:
        with tempfile.TemporaryDirectory() as folder:
            files = [
                str(_written(each, Path(folder, name))) for name, each in (("train", train), ("test", test))
            ]
            program = [
                str(Path(__file__).with_name("classifier_job.py")),
                self.source,
                *files,
                f"{folder}/out",
            ]
            printed = _process(*program, "--epochs", str(epochs), "--lr", str(rate))["printed"]
        return dict(json.loads(printed.splitlines()[-1]))

    def few(self) -> Result:
        names = Random(0).sample(sorted({each["label"] for each in self.train}), 20)
        model = ane_train.finetune(self.source, self._of_each_class(25, names), quiet=True, **self.options)
        test = [each for each in self.test if each["label"] in names]
        accuracy = ane_train.evaluate(model, test, **self.options)["accuracy"]
        return {"accuracy": accuracy, "words": f"accuracy {accuracy:.1%} on {len(test):,} examples"}

    def search(self) -> Result:
        """sentence-transformers does the scoring, from the export."""
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

        names: dict[str, Any] = {each["label"]: each["label"].replace("_", " ") for each in self.train}
        pairs = [
            {"anchor": each["text"], "positive": names[each["label"]]}
            for each in self._of_each_class(12, names)
        ]
        queries: dict[str, Any] = {str(number): each["text"] for number, each in enumerate(self.test)}
        relevant = {str(number): {each["label"]} for number, each in enumerate(self.test)}
        evaluator = InformationRetrievalEvaluator(queries, names, relevant, write_csv=False)
        with tempfile.TemporaryDirectory() as folder:
            ane_train.finetune(self.source, pairs, quiet=True, **self.options).save(folder)
            before, after = (
                evaluator(SentenceTransformer(each, device="cpu"))["cosine_recall@1"]
                for each in (self.source, folder)
            )
        return {"before": before, "after": after, "words": f"recall at 1 from {before:.1%} to {after:.1%}"}

    def large_batch(self) -> Result:
        """Each pair is two different texts of one class."""
        ordered = list(
            {each["text"].casefold(): each for each in sorted(self.train, key=lambda r: r["label"])}.values()
        )
        neighbours = Random(0).sample(list(zip(ordered[::2], ordered[1::2], strict=False)), LARGE_BATCH)
        pairs = [{"anchor": one["text"], "positive": other["text"]} for one, other in neighbours]
        peaks = {}
        for size in (USUAL_BATCH, LARGE_BATCH):
            with tempfile.TemporaryDirectory() as folder:
                peaks[size] = self._finetune(pairs, Path(folder), batch_size=size, steps=2, eval_batches=0)[
                    "peak_bytes"
                ]
        errors = _gradient_errors(self.source, pairs, self.options)
        median, worst, ratio = float(np.median(errors)), max(errors), peaks[LARGE_BATCH] / peaks[USUAL_BATCH]
        words = (
            f"{ratio:.2f} of the memory of {USUAL_BATCH} ({peaks[LARGE_BATCH] / 1e9:.2f} GB); "
            f"its gradients are {median:.2%} from PyTorch's undivided ones, and at worst {worst:.2%}"
        )
        return {"peak_bytes": peaks, "median_error": median, "worst_error": worst, "words": words}

    def _finetune(self, records: Records, folder: Path, **options: Any) -> Result:
        given = {"model": self.source, "data": _written(records, folder / "data"), "out": folder / "run"}
        flags = [
            str(word)
            for key, value in (given | self.options | options).items()
            for word in (flag(key), value)
        ]
        return _process("-m", "ane_train", "finetune", *flags)

    def _of_each_class(self, count: int, names: Any) -> Records:
        by_class, random = defaultdict[str, Records](list), Random(0)
        for record in self.train:
            by_class[record["label"]].append(record)
        return [record for name in names for record in random.sample(by_class[name], count)]


JOBS: dict[str, tuple[Callable[[Jobs], Result], str]] = {
    "classify": (Jobs.whole, "a classifier on all of the data"),
    "few-examples": (Jobs.few, "a classifier on 25 examples of each of 20 classes"),
    "search": (Jobs.search, "embeddings on 12 pairs of a text and its class's name for each class"),
    "large-batch": (Jobs.large_batch, f"a contrastive batch of {LARGE_BATCH:,}"),
}


def measure(jobs: Jobs, name: str) -> Result:
    return {"name": name, **JOBS[name][0](jobs)}


def line(result: Result) -> str:
    return f"{JOBS[result['name']][1]}: {result['words']}"


def _gradient_errors(source: str, pairs: Records, options: dict[str, Any]) -> list[float]:
    """Compares each tensor's gradient with that of sentence-transformers' loss over the whole batch."""
    import torch
    import torch.utils.checkpoint
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    from ane_train.options import Options
    from ane_train.runs.settings.settling import Command, Facts
    from ane_train.runs.setup import laid_out_data

    model = ane_train.load(source)
    shape: dict[str, Any] = {"loss": "contrastive", "batch_size": len(pairs), "seq_len": 128}
    asked = Options.from_keywords(data=ane_train.data.as_sources(pairs), eval_batches=0, **shape)
    batch = laid_out_data(model, asked, Facts(Command.FINETUNE, model.config, True)).train_batch(
        0, len(pairs)
    )
    with ane_train.Trainer(model, **shape | options) as trainer:
        _, ours = trainer.loss_and_grads(batch)

    reference = SentenceTransformer(source, device="cpu").eval()

    def embedded(texts: list[str]) -> Any:
        return reference(reference.preprocess(texts))["sentence_embedding"]

    columns = []
    for key in ("anchor", "positive"):
        order = np.argsort([len(each[key]) for each in pairs])
        chunks = ([pairs[index][key] for index in some] for some in np.array_split(order, len(pairs) // 32))
        vectors = [torch.utils.checkpoint.checkpoint(embedded, each, use_reentrant=False) for each in chunks]
        columns.append(torch.cat(vectors)[np.argsort(order)])
    MultipleNegativesRankingLoss(reference).compute_loss_from_embeddings(columns, None).backward()
    root = model.config.architecture.root
    # A softmax ignores the keys' bias, so its true gradient is 0.
    return [
        float(np.linalg.norm(ours[root + name] - each.grad.numpy()) / each.grad.norm())
        for name, each in reference.transformers_model.named_parameters()
        if each.grad is not None and not name.endswith("key.bias")
    ]


def _written(records: Records, stem: Path) -> Path:
    (path := stem.with_suffix(".jsonl")).write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


def _process(*arguments: str) -> Result:
    """Runs Python, and gives what it printed, its times, and the peak of its memory."""
    import psutil

    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        began, child = (
            time.perf_counter(),
            psutil.Popen([sys.executable, *arguments], stdout=out, stderr=errors),
        )
        peak = 0
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            peak = max(peak, child.memory_info().rss)  # On Linux, ru_maxrss starts from the parent's peak.
            time.sleep(0.05)
        out.seek(0)
        errors.seek(0)
        if ended[1]:
            raise ane_train.Error(f"`python {' '.join(arguments)}` failed:\n{errors.read().strip()}")
        seconds = {"wall_s": time.perf_counter() - began, "cpu_s": ended[2].ru_utime + ended[2].ru_stime}
        return seconds | {"peak_bytes": peak, "printed": out.read()}
