"""`ane_train.evaluate`: scores models on all of some data, each in the same way."""

from __future__ import annotations

import hashlib
import itertools
import logging
import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

from ane_train import formats
from ane_train.autotune.folds import with_wide_batches
from ane_train.autotune.memory import Budget
from ane_train.data import Batch, Dataset, Tokenizer
from ane_train.data.dataset import total_size
from ane_train.data.opening import lay_out
from ane_train.data.pooled.dataset import PooledDataset
from ane_train.data.records.classes import look_like_classes
from ane_train.data.records.forms import CLASSIFICATION
from ane_train.data.records.sources import select_for_scoring
from ane_train.data.rows.examples import ExampleRows
from ane_train.data.rows.lengths import ROW_MULTIPLE, USUAL_ROW
from ane_train.data.rows.mixture import Source as DataSource
from ane_train.data.rows.packing import Packing
from ane_train.data.tokens.corpus import Corpus, read_corpus
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.run.checkpoint import OPTIMIZER
from ane_train.formats.run.folder import RunFolder
from ane_train.formats.sources import is_preset
from ane_train.inference import Generator
from ane_train.inference.exact_match import find_misses
from ane_train.inference.request import GENERATOR_OPTIONS
from ane_train.model import Model
from ane_train.options import LONGEST_SEQUENCE, PAIRED_LOSSES, POOLED_LOSSES, Options, flag, shown
from ane_train.runs import resuming
from ane_train.runs.loading import inputs
from ane_train.runs.loading.unanswered import read_with_or_without_replies
from ane_train.runs.scoring import pooled_scoring
from ane_train.runs.scoring.confusion_picture import check_picture, write_picture
from ane_train.runs.scoring.reward_evaluation import reward_result, with_runs_reward
from ane_train.runs.scoring.scores import written_class_scores
from ane_train.runs.scoring.taught_base import Lesson
from ane_train.runs.scoring.teacher_evaluation import own_replies, with_room_to_write, with_runs_teacher
from ane_train.runs.stepping.validation import mixed_score
from ane_train.support.allowances import allowing, stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.keywords import ScoringKeywords
from ane_train.support.long_phases import Phase
from ane_train.support.wording import counted, summarise
from ane_train.training import Evaluator
from ane_train.training.losses import Score
from ane_train.training.objectives import OBJECTIVES, Objective, named_objective, objective_name
from ane_train.training.objectives.base import Arrays, Course
from ane_train.training.state import objective_state

INPUT_OPTIONS = (
    "tokenizer adapter quantize columns mix mask_prompt pack seq_len batch_size loss beta seed allow "
    "reward reward_weights max_tokens teacher teacher_quantize divergence on_policy"
)
DEVICE_OPTIONS = "device chip arithmetic plan weights offload activation avoid"
MISSES_SHOWN = 5

Source = str | os.PathLike[str] | Model
Result = dict[str, Any]
T = TypeVar("T")


def evaluate(
    model: Source | Sequence[Source],
    data: Any = None,
    *,
    exact_match: bool = False,
    confusion_matrix: str | os.PathLike[str] | None = None,
    **options: Unpack[ScoringKeywords],
) -> Any:
    """Gives what `ane-train eval --json` prints: a dictionary, or for a list of models a list of them.

    `model` is what `load` takes, or a Model. With no `data`, it is the data that a run held out.
    `confusion_matrix` names a PNG file to draw that in.
    """
    given = inputs.checked_keywords({**options, "data": data})
    if unknown := given.keys() - {"data", "eval_batches", *f"{INPUT_OPTIONS} {DEVICE_OPTIONS}".split()}:
        raise Error(f"{min(unknown)} is an option of training, and evaluate does not take it")
    if data is not None and not given["data"]:
        raise Error("the data holds no records")
    sources: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    results = Evaluation(sources, Options.from_keywords(**given), exact_match, confusion_matrix).results()
    return results if isinstance(model, list | tuple) else results[0]


@dataclass(frozen=True, eq=False)
class _Entrant:
    """One of the models, with its run and that run's options if it has one."""

    source: Source
    run: RunFolder | None
    stored: Options | None

    @classmethod
    def of(cls, source: Source) -> _Entrant:
        if isinstance(source, Model):
            return cls(source, None, None)
        formats.peek_config(source)  # A mistyped name is refused before any model is scored.
        if is_preset(source) or not run_folder.is_run_folder(path := os.path.expanduser(source)):
            return cls(source, None, None)
        run = run_folder.run_of(path)
        return cls(source, run, resuming.stored_options(run, run.description()))

    @property
    def name(self) -> str:
        return self.source.name if isinstance(self.source, Model) else os.fspath(self.source)


class Evaluation:
    """Scores models one after another, so that only one is in memory."""

    def __init__(
        self,
        sources: Sequence[Source],
        asked: Options,
        exact_match: bool,
        picture: str | os.PathLike[str] | None = None,
    ) -> None:
        if not sources:
            raise Error("there is no model to score")
        if asked.eval_batches == 0:
            raise Error("--eval-batches must be at least 1; leave it out to measure all the data")
        if asked.adapter and (len(sources) > 1 or isinstance(sources[0], Model)):
            raise Error("--adapter goes with one model's name; to compare, name the adapter as a model")
        self._picture = check_picture(picture, len(sources)) if picture else None
        self._entrants = [_Entrant.of(source) for source in sources]
        self._runs = [each for each in self._entrants if each.run]
        self._taught = next((each for each in self._runs if each.stored and each.stored.teacher), None)
        self._asked, self._exact_match = (
            self._with_inherited(inputs.anchored(asked), exact_match),
            exact_match,
        )
        self._held_out = None if asked.data else self._open_held_out()
        self.last_score: Score | None = None
        """What the last result was made from, unless that was of a pooled head."""
        self._baseline: Arrays | None = None
        self._reference = ""
        self._writer: _Entrant | None = None
        self._written: dict[str, list[Batch]] = {}
        """That model's own replies by source, which a teacher is to score."""
        self._scratch: Path | None = None
        """Where an objective keeps the work that serves every model, such as a teacher's."""

    def results(self, stand_in: Model | None = None) -> list[Result]:
        """Gives each model's result, in the order named. `stand_in` is scored in the model's place."""
        # The first to be scored sets the baseline, which a run has if its objective kept one.
        order = sorted(self._entrants, key=lambda each: not self._has_baseline(each))
        with allowing(self._asked.allow), tempfile.TemporaryDirectory() as scratch:
            self._scratch = Path(scratch)
            results = {entrant: self._score(entrant, stand_in) for entrant in order}
        if self._picture:
            write_picture(results[order[0]], self._picture)
        return [results[entrant] for entrant in self._entrants]

    def _with_inherited(self, asked: Options, exact_match: bool) -> Options:
        """Takes from the runs only what says how their records are meant, and gives it to every model."""
        runs = [each.stored for each in reversed(self._runs) if each.stored]
        for stored in sorted(runs, key=lambda each: each.is_paired):  # The first run on pairs wins.
            if stored.columns:
                asked = asked.defaulting(columns=stored.columns)
            if stored.reward:
                is_wanted = named_objective(asked) in ("auto", "grpo") and not (exact_match and asked.data)
                asked = with_runs_reward(asked, stored) if is_wanted else asked
            elif stored.loss != "auto" and not (asked.reward or asked.teacher):
                asked = asked.defaulting(loss=stored.loss, beta=stored.beta)
        if asked.reward:
            asked = asked.defaulting(loss="grpo")
            if exact_match or asked.loss != "grpo":
                other = "--exact-match" if exact_match else f"--loss {asked.loss}"
                raise Error(f"{other} does not go with rewards; --reward exact-match counts right replies")
            inputs.check_rewards(asked)
        return with_runs_teacher(asked, self._taught.stored if self._taught else None)

    def _has_baseline(self, entrant: _Entrant) -> bool:
        """Tells whether the model's own training has left a baseline for this data."""
        if (asked := self._asked).teacher:  # Its baseline only proves that the teacher is still the run's.
            return entrant is self._taught and asked.given.isdisjoint(["teacher", "teacher_quantize"])
        if isinstance(model := entrant.source, Model):
            name = model.lineage.objective[0] if model.lineage.objective else "auto"
            has_adapter = model.adapter is not None
        elif entrant.stored:
            name, has_adapter = entrant.stored.loss, entrant.stored.lora_rank > 0
        else:
            return False
        # With no adapter, it is only for the run's own pairs.
        return name == objective_name(self._asked.loss, paired=True) and bool(self._held_out or has_adapter)

    def _open_held_out(self) -> Dataset:
        if not self._runs:
            raise Error("--data is needed, because only a run's folder keeps the data that it held out")
        if self._asked.tokenizer:
            raise Error(
                "the held-out split is read with the run's own tokenizer; with --tokenizer, give --data"
            )
        first, *others = (self._held_out_of(each) for each in self._runs)
        if any(_digest(other) != _digest(first) for other in others):
            raise Error(
                "these runs held out different data, and may have trained on each other's; give --data"
            )
        return first

    def _held_out_of(self, entrant: _Entrant) -> Dataset:
        assert entrant.run and entrant.stored
        for name in self._asked.given & {"seq_len", "mask_prompt", "columns", "mix"}:
            if (value := getattr(entrant.stored, name)) != getattr(self._asked, name):
                raise Error(
                    f"the held-out split was made with {flag(name)} {shown(value)}; for another, give --data"
                )
        dataset = run_tokens.open_data(entrant.run, entrant.run.description(), entrant.stored.to_json())
        if not dataset.validation_rows:
            raise Error(f"the run {entrant.name} has no held-out data; give --data")
        return dataset

    def _score(self, entrant: _Entrant, stand_in: Model | None) -> Result:
        asked, source = self._asked, stand_in or entrant.source
        model = source if isinstance(source, Model) else formats.load(source, seed=asked.seed)
        if asked.adapter:
            formats.read_adapter(asked.adapter, model)
        try:
            if model.config.pooling or asked.loss in POOLED_LOSSES:
                result: Result = self._pooled_result(model) | {"model": entrant.name}
                losses = result.pop(pooled_scoring.LOSSES).tolist()
                by_example = [[loss, 1.0] for loss in losses]
                self.last_score = Score({"loss": sum(losses)}, len(losses), result["examples"], 0, by_example)
                return result
            return self._result(entrant, *self._with_data(entrant, model))
        except Error as error:
            error.args = (f"cannot score {entrant.name}: {error}",)
            raise

    def _pooled_result(self, model: Model) -> Result:
        if self._exact_match:
            raise Error("--exact-match is for a model that writes text")
        if not (dataset := self._held_out):
            return self._by_columns(partial(pooled_scoring.score_data, model))
        if not isinstance(dataset, PooledDataset):
            raise Error("the run held out examples for a model that writes text; give --data")
        return pooled_scoring.score_held_out(model, dataset, self._asked) | {"data": self._label(dataset)}

    def _with_data(self, entrant: _Entrant, model: Model) -> tuple[Model, Dataset, Lesson | None]:
        """Reads the data for a model. A run's base gets what the run added to it, as the run began."""
        read = self._checked_held_out if self._held_out else self._read
        lesson = self._lesson_for(entrant, model)
        if lesson and not lesson.is_of_its_base:
            with suppress(Error):  # Any other model gets that only if it cannot do without.
                return model, read(model), None
        if lesson:
            model = lesson.given_to(model, self._asked)
        return model, read(model), lesson

    def _lesson_for(self, entrant: _Entrant, model: Model) -> Lesson | None:
        if self._asked.tokenizer:
            return None
        lessons = [
            lesson
            for each in self._runs
            if each is not entrant and each.run and each.stored
            if (lesson := Lesson.of(each.name, each.run, each.stored, model, entrant.name))
        ]
        return max(lessons, key=lambda each: each.is_of_its_base, default=None)

    def _result(self, entrant: _Entrant, model: Model, dataset: Dataset, lesson: Lesson | None) -> Result:
        if self._asked.loss == "grpo":
            found, self.last_score = reward_result(model, dataset, self._sources(dataset), self._asked)
            found |= {"given": lesson.to_json()} if lesson else {}
            return found | {"model": entrant.name, "data": self._label(dataset)}
        if dataset.lengths.are_prompts and self._asked.loss in ("auto", "sft", *PAIRED_LOSSES):
            raise Error("the run held out only prompts; to measure a loss on replies, give --data")
        options, label = self._settled(dataset), self._label(dataset)
        if options.teacher and (options.on_policy or dataset.lengths.are_prompts):
            options = with_room_to_write(model, dataset, self._asked)
            if self._writer is not entrant:  # Models that stand in for one are scored on the same replies.
                self._written = own_replies(model, dataset, self._sources(dataset), options)
                self._writer = entrant
        elif "batch_size" not in self._asked.given and options.eval_batches is None:
            options = with_wide_batches(options, Budget.of(model, backward=False))
        if self._exact_match and not next(dataset.exchanges(bool(self._held_out)), None):
            raise Error(f"--exact-match needs prompts with replies, and there are none in {label}")
        with Evaluator(model, options) as evaluator, evaluator.evaluating():
            objective, batches = evaluator.objective(dataset.paired), partial(self._batches, dataset, options)
            if self._baseline is None:
                if lesson and objective.takes_pairs:  # Its new rows are part of the reference.
                    self._reference = entrant.name
                    objective.restore(model.adapter.parameters if model.adapter else {})
                else:
                    self._reference = self._name_of_reference(entrant, model)
                    objective.restore(self._stored_baseline(entrant, options.loss))
                self._baseline = objective.baseline(batches, alone=len(self._entrants) == 1)
            objective.restore(self._baseline)
            lender = self._taught.run.path if self._taught and self._taught.run else None
            objective.expect(Course(batches, dataset.tokenizer, self._scratch, lender))
            scores = []
            for each in self._sources(dataset):
                watched = Phase("Evaluating", unit="batches").over(self._batches_of(each, dataset, options))
                scores.append(Score.of_all(map(evaluator.score, watched)))
            evaluator.check_scores()
        score = self.last_score = mixed_score(self._sources(dataset), scores)
        if not (result := dict[str, Any](score.means)):
            raise Error(f"there is nothing to measure in {label}")
        if not (loss := result[objective.cross_entropy]) < math.log(sys.float_info.max):
            raise Error(f"its loss is {loss}, so its weights have diverged")
        result = _source_result(score, objective)
        if options.teacher:
            result |= {"teacher": options.teacher, "divergence": options.divergence}
            result["on_policy"] = bool(options.on_policy)
        if dataset.paired:
            result["pairs"] = score.count
        if self._baseline:
            result["reference"] = self._reference
        by_source = {
            each.name: _source_result(own, objective)
            for each, own in zip(self._sources(dataset), scores, strict=True)
        }
        if self._exact_match or self._has_classes(dataset):
            result |= self._matches(model, options, dataset, by_source)
        if dataset.is_mixed:
            result["sources"] = by_source
        if lesson:
            result["given"] = lesson.to_json()
        about = {"model": entrant.name, "data": label, "device": evaluator.units}
        return result | about | {"objective": options.loss, "seq_len": options.seq_len}

    def _checked_held_out(self, model: Model) -> Dataset:
        dataset = self._held_out
        assert dataset
        files = dataset.tokenizer.files if dataset.tokenizer else {}
        if model.config.vocab_size <= dataset.used_token_ids()[-1] or (
            files and inputs.changes_ids(model.tokenizer_files, files)
        ):
            raise Error("it has another tokenizer than the run that held the data out; give --data")
        config = model.config
        if config.network.is_recurrent or config.is_long(dataset.lengths.longest):
            return dataset.without_shared_prefixes()
        return dataset

    def _read(self, model: Model) -> Dataset:
        """Lays out the given data in rows that follow from it alone, and cut nothing."""
        asked, corpus = (
            self._asked,
            self._by_columns(partial(read_with_or_without_replies, partial(self._corpus, model))),
        )
        for examples in corpus.training_examples:
            inputs.check_scorable(examples)
        lengths, positions = corpus.lengths, min(LONGEST_SEQUENCE, model.config.max_position_embeddings)
        whole = (
            USUAL_ROW if lengths.is_stream else math.ceil((lengths.longest - 1) / ROW_MULTIPLE) * ROW_MULTIPLE
        )
        whole = max(whole, USUAL_ROW) if lengths.text_beside else whole
        seq_len = asked.defaulting(seq_len=min(positions, whole)).seq_len
        if cut := lengths.cut_by(seq_len):
            limit = f"--seq-len {seq_len}" if "seq_len" in asked.given else f"what {model.name} is made for"
            stop_unless_allowed(
                "truncation",
                f"{counted(cut, 'example')} of {corpus.selection.label} would be cut: with up to "
                f"{lengths.longest:,} tokens, they are longer than {limit}",
            )
        return lay_out(
            corpus, seq_len, asked.seed, Packing.of(asked.defaulting(pack=True).pack), 0, training=False
        )

    def _by_columns(self, read: Callable[[Options], T]) -> T:
        """Reads data like a run's own with that run's columns, and other data by its usual keys."""
        asked = self._asked
        try:
            return read(asked)
        except Error as misfit:
            if not asked.columns or "columns" in asked.given:
                raise
            try:
                found = read(asked.replace(columns=()))
            except Error as error:
                raise Error(f"with the run's --columns: {misfit}\nand without them: {error}") from None
            notice = f"the data is read without the run's --columns, because of this: {misfit}"
            logging.getLogger("ane_train").warning(notice)
            return found

    def _corpus(self, model: Model, options: Options) -> Corpus:
        rules = inputs.rules_of(options)
        selection = select_for_scoring(options.data, rules, options.mix)
        tokenizer = inputs.tokenizer_for(model, options, selection) or self._runs_tokenizer(model)
        return read_corpus(selection, tokenizer, model.config.vocab_size, rules)

    def _runs_tokenizer(self, model: Model) -> Tokenizer | None:
        """Lends a model that has no tokenizer that of a run beside it, so that both score the same tokens."""
        runs = (each.run for each in self._runs if each.run)
        fitting = (
            run.tokenizer_files() for run in runs if run.config().vocab_size <= model.config.vocab_size
        )
        return next((Tokenizer(files) for files in fitting if files), None)

    def _settled(self, dataset: Dataset) -> Options:
        asked = self._asked
        is_for_other_data = asked.is_paired and not dataset.paired and "loss" not in asked.given
        loss = objective_name("auto" if is_for_other_data else asked.loss, dataset.paired)
        if dataset.paired and not OBJECTIVES[loss].takes_pairs:
            raise Error(f"the held-out split is of pairs; to measure replies with --loss {loss}, give --data")
        if OBJECTIVES[loss].takes_pairs and not dataset.paired:
            raise Error(f"--loss {loss} needs records with chosen and rejected, and the data has none")
        unit = 2 if dataset.paired and not dataset.summary.packed else 1
        rows = unit * max(1, USUAL_ROW // (unit * dataset.seq_len))
        if self._held_out and (stored := self._runs[0].stored):
            rows = -(-stored.batch_size // unit) * unit
        options = asked.defaulting(batch_size=rows)
        return options.replace(
            loss=loss,
            seq_len=dataset.seq_len,
            pack=dataset.summary.packed,
            share_prefixes=dataset.summary.shares_prefixes,
        )

    def _label(self, dataset: Dataset) -> str:
        if not self._held_out:
            return dataset.description
        stored = self._runs[0].stored
        assert stored
        names = summarise([os.path.basename(each) for each in stored.eval_data or dataset.sources])
        label = f"the {total_size(dataset.validation)} held out from {names}"
        parts = [source.part for source in dataset.validation if isinstance(source.part, ExampleRows)]
        if any(part.truncated or (stored.eval_data and part.out_of_reach) for part in parts):
            label += f", cut to the run's --seq-len {dataset.seq_len}"
        return label

    def _sources(self, dataset: Dataset) -> Sequence[DataSource]:
        return dataset.validation if self._held_out else dataset.training

    def _batches(self, dataset: Dataset, options: Options) -> Iterator[Batch]:
        for source in self._sources(dataset):
            yield from self._batches_of(source, dataset, options)

    def _batches_of(self, source: DataSource, dataset: Dataset, options: Options) -> Iterator[Batch]:
        if options.on_policy:
            return iter(self._written[source.name])
        rows = options.batch_size
        batches = (
            dataset.sampled_batches(source, rows) if self._held_out else dataset.all_batches(rows, [source])
        )
        return itertools.islice(batches, options.eval_batches)

    def _name_of_reference(self, entrant: _Entrant, model: Model) -> str:
        if self._has_baseline(entrant):
            return f"{entrant.name} as it was before its training on pairs"
        return f"{entrant.name} without its adapter" if model.adapter else entrant.name

    def _stored_baseline(self, entrant: _Entrant, loss: str) -> Arrays:
        if not self._has_baseline(entrant):
            return {}
        if isinstance(entrant.source, Model) and entrant.source.lineage.objective:
            return entrant.source.lineage.objective[1]
        assert entrant.run
        checkpoint = entrant.run.latest_checkpoint(OPTIMIZER)
        return objective_state(entrant.run.state_arrays(checkpoint), loss) if checkpoint else {}

    def _has_classes(self, dataset: Dataset) -> bool:
        """Says whether the records were read as texts with their classes, which the model is to write."""
        forms, run = [*dataset.summary.forms], self._runs[0].run if self._held_out else None
        is_named = any(column.startswith("label=") for column in self._asked.columns)
        return is_named or CLASSIFICATION in ([run.description().data.get("form")] if run else forms)

    def _matches(self, model: Model, options: Options, dataset: Dataset, by_source: Result) -> Result:
        """Gives the exact matches of all sources, and adds each source's own to its result."""
        assert dataset.tokenizer
        misses, tried, expected = [], 0, list[str]()
        model = replace(model, tokenizer_files=dataset.tokenizer.files)  # It stops where the replies do.
        with Generator(model, **{name: getattr(options, name) for name in GENERATOR_OPTIONS}) as generator:
            for source in self._sources(dataset):
                own = by_source[source.name]
                exchanges = list(itertools.islice(dataset.exchanges(sources=[source]), own["examples"]))
                expected += (each.reply.strip() for each in exchanges)
                missed, replies = find_misses(generator, exchanges)
                if replies:
                    own |= {"exact_match": (replies - len(missed)) / replies, "replies": replies}
                misses += missed
                tried += replies
        shown = [asdict(miss) for miss in misses[:MISSES_SHOWN]]
        result = {"exact_match": (tried - len(misses)) / tried, "replies": tried, "misses": shown}
        if self._has_classes(dataset) or look_like_classes(expected):
            result |= written_class_scores(expected, misses)
        return result


def _source_result(score: Score, objective: Objective) -> Result:
    result = dict[str, Any](score.means)
    if objective.has_perplexity:
        result["perplexity"] = math.exp(min(result[objective.cross_entropy], math.log(sys.float_info.max)))
    return result | {"examples": score.examples, "tokens": score.targets}


def _digest(dataset: Dataset) -> str:
    """Hashes the held-out tokens, however they are batched or packed."""
    digest = hashlib.sha256()
    if isinstance(dataset, PooledDataset):
        return hashlib.sha256(dataset.table.content_keys[dataset.records_of(dataset.validation)]).hexdigest()
    for part in (source.part for source in dataset.validation):
        for index in range(len(part)):
            digest.update(part.row(index).ids[1:].astype("<u4").tobytes())
    return digest.hexdigest()
