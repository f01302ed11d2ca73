"""Distillation: the model learns a teacher's probabilities for every next token.

It does so on the data's replies (Hinton et al., 2015), or on those that it writes (Agarwal et al., 2024).
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ane_train import formats
from ane_train.autotune.teacher_options import most_teacher_rows
from ane_train.data import Batch, Dataset, Tokenizer
from ane_train.data.batch import SoftTargets
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.prompts import Prompt, Prompts
from ane_train.data.rows.replies import Written, reply_batches
from ane_train.formats.lora.base_record import config_changes
from ane_train.kernels.choices import folded_steps
from ane_train.model import ModelConfig
from ane_train.options import Options, flag
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase, stop_if_asked
from ane_train.training.learner import Learner
from ane_train.training.losses import CrossEntropy, Loss, Score
from ane_train.training.objectives.base import Arrays, Batches, Course, Scorer
from ane_train.training.objectives.sampled import SAMPLING_OPTIONS, Lesson, SampledObjective, own_batches
from ane_train.training.rollouts import Group, held_out_continuations
from ane_train.training.teacher.features import TeacherFeatures
from ane_train.training.teacher.model import Teacher
from ane_train.training.teacher.vocabulary import refusal, shared_ids


class Distil(SampledObjective):
    """Minimises the mean KL divergence over the targets. Their own tokens serve only as the context."""

    chosen_by = "teacher"
    own_options = ("teacher", "teacher_quantize", "divergence", "on_policy", *SAMPLING_OPTIONS)
    has_perplexity = False

    def __init__(self, scorer: Scorer, options: Options) -> None:
        super().__init__(scorer, options)
        _check_options(options)
        self._teacher = Teacher(scorer.resolved_options, scorer.evaluator_of)
        self._features = TeacherFeatures(self._teacher, recent=folded_steps(scorer.resolved_options))
        self._course = Course(lambda: iter(()), _tokenizer_of(scorer.model.tokenizer_files))
        self._head = self._teacher.head(self._shared_ids(), options.divergence == "reverse")
        self._fixed: list[Written] = []
        """The replies that the coming step takes from the data."""

    @classmethod
    def writes_replies(cls, options: Options) -> bool:
        return options.on_policy > 0

    @classmethod
    def check(cls, options: Options, config: ModelConfig, tokenizer: Tokenizer | None) -> None:
        name = _check_options(options)
        for idle in () if options.on_policy else SAMPLING_OPTIONS:
            if getattr(options, idle) != getattr(Options, idle):
                raise Error(f"{flag(idle)} is for replies that the student writes, so it needs --on-policy")
        try:
            teacher, files = formats.peek_config(name), formats.peek_tokenizer(name)
        except Error as error:
            raise Error(f"--teacher: {error}") from None
        theirs = _tokenizer_of(files)
        shared_ids(name, theirs, teacher, tokenizer, config)
        if tokenizer and theirs and theirs.template_sources not in ({}, tokenizer.template_sources):
            logging.getLogger("ane_train").warning(
                "the teacher has another chat template, and reads the examples in the student's; "
                f"--chat-template {name} gives both the teacher's"
            )

    @classmethod
    def describe(cls, options: Options) -> str:
        rounded = "" if options.teacher_quantize == "none" else f" in {options.teacher_quantize}"
        words = f"the loss is the {options.divergence} KL divergence from {options.teacher}{rounded}"
        if options.on_policy and (fixed := options.prompts_per_step - _written_prompts(options)):
            words += f"; {fixed} of a step's prompts keep the data's reply"
        return words

    def loss(self, batch: Batch) -> Loss:
        with self.scorer.counters.timed("teacher"):
            features = self._features.of(self._as_read(batch))
        return CrossEntropy(replace(batch, soft_targets=SoftTargets(features, self._head)))

    def expect(self, course: Course) -> None:
        self._course = course
        self._head = replace(self._head, outputs=self._shared_ids())
        if not course.is_sampled:
            self._prepare(lambda: map(self._as_read, course.batches()))

    def begin(self, dataset: Dataset, options: Options) -> None:
        self._check_token(int(dataset.used_token_ids()[-1]))
        prompts = Prompts(dataset.training, dataset.seed)
        first = _fixed_replies(prompts.training(0, options.prompts_per_step), options)
        self._teacher.anchor = next(self._laid_out(first))

        def fixed_batches() -> Iterator[Batch]:
            for step in range(options.steps if options.on_policy < 1 else 0):
                yield from self._laid_out(self._from_data(prompts, step, options))

        self._prepare(fixed_batches)

    def take_step(self, trainer: Learner, prompts: Prompts, options: Options) -> list[Group]:
        count = _written_prompts(options)
        self._fixed = self._from_data(prompts, trainer.steps_done, options)
        written = prompts.in_steps_of(options.prompts_per_step * trainer.ranks.size)
        return super().take_step(trainer, written, options.replace(prompts_per_step=count))

    def lesson(self, trainer: Learner, groups: list[Group], options: Options) -> Lesson:
        own = [Written(group.prompt.ids, reply.ids) for group in groups for reply in group.replies]
        lengths = [len(each.reply) for each in own]
        # Apart, the data's replies need no pass of the teacher.
        batches = own_batches(trainer, own) + own_batches(trainer, self._fixed)
        count = sum(lengths) + sum(len(each.reply) for each in self._fixed)
        return Lesson(batches, count, {"reply_length": float(np.mean(lengths))})

    def held_out_score(self, trainer: Learner, prompts: Sequence[Prompt], options: Options) -> Score:
        ranks = trainer.ranks
        asked = held_out_continuations(prompts, options)[ranks.rank :: ranks.size]
        replies = [
            Written(each.prompt, each.written, {"number": [number] * len(each.written)})
            for number, each in enumerate(self.rollouts.finish(trainer, asked))
        ]
        own = np.zeros((len(prompts), 2))
        sums, lengths = own[ranks.rank :: ranks.size].T
        for batch in Phase("Validating", unit="batches").over(self._laid_out(replies)):
            if ranks.size == 1:
                stop_if_asked()
            numbers = batch.arrays["number"][batch.full_mask].astype(int)
            np.add.at(sums, numbers, -self.scorer.logprobs(self.loss(batch).batch)[batch.full_mask])
            np.add.at(lengths, numbers, 1)
        sums, lengths = np.sum(ranks.gather(own.tolist()), axis=0).T
        # Validations are compared prompt by prompt, since their replies differ.
        by_prompt = [[mean, 1.0] for mean in (sums / lengths).tolist()]
        size = sum(len(each.ids) for each in prompts)
        return Score({"loss": float(sums.sum())}, int(lengths.sum()), len(prompts), size, by_prompt)

    def state(self) -> Arrays:
        config = self._teacher.model.config.to_json().encode()
        stored = {"weights": self._teacher.weights_digest, "config": config + b" " * (-len(config) % 4)}
        return {**super().state(), **{name: np.frombuffer(each, "<u4") for name, each in stored.items()}}

    def restore(self, state: Arrays) -> None:
        if not state:
            return
        super().restore(state)
        then = ModelConfig.from_json(state["config"].tobytes().decode())
        changes = config_changes(then, self._teacher.model.config)
        if changes or state["weights"].tobytes() != self._teacher.weights_digest:
            raise Error(
                f"{self.options.teacher} is not the teacher that the run learnt from: "
                f"{changes or 'its weights differ'}. Name that one with --teacher"
            )

    def close(self) -> None:
        self._features.close()

    def _prepare(self, batches: Batches) -> None:
        self._features.prepare(
            batches, most_teacher_rows(self.options), self._course.folder, self._course.lender
        )

    def _from_data(self, prompts: Prompts, steps_before: int, options: Options) -> list[Written]:
        """Gives the replies that a step takes from the data, on all ranks."""
        ranks = self.scorer.ranks.size
        count = options.prompts_per_step * ranks
        own = prompts.training(steps_before * count, count)
        return _fixed_replies(own[_written_prompts(options) * ranks :], options)

    def _laid_out(self, replies: Sequence[Written]) -> Iterator[Batch]:
        options = self.scorer.options
        packing = Packing.of(options.pack, options.share_prefixes)
        return reply_batches(replies, options.batch_size, options.seq_len, packing)

    def _shared_ids(self) -> int:
        teacher, name = self._teacher.model, str(self.options.teacher)
        theirs = _tokenizer_of(teacher.tokenizer_files)
        return shared_ids(name, theirs, teacher.config, self._course.tokenizer, self.scorer.model.config)

    def _as_read(self, batch: Batch) -> Batch:
        """Gives the batch for the teacher. The student may have drawn an id that only its own table has."""
        if self.options.on_policy:
            return replace(batch, tokens=np.where(batch.tokens < self._head.outputs, batch.tokens, 0))
        self._check_token(int(batch.tokens.max()))
        return batch

    def _check_token(self, token: int) -> None:
        if token >= self._head.outputs:
            tokenizer = self._course.tokenizer
            name = (
                repr(text) if tokenizer and (text := tokenizer.added_tokens.get(token)) else f"id {token:,}"
            )
            raise refusal(str(self.options.teacher), f"it does not know {name}, which the data has")


def _written_prompts(options: Options) -> int:
    """Counts the prompts of a step that the student answers. A share between 0 and 1 leaves some of each."""
    count = options.prompts_per_step
    return count if options.on_policy == 1 else max(1, min(count - 1, round(options.on_policy * count)))


def _fixed_replies(prompts: Sequence[Prompt], options: Options) -> list[Written]:
    return [Written(each.ids, each.reply[: options.seq_len + 1 - len(each.ids)]) for each in prompts]


def _check_options(options: Options) -> str:
    """Gives the teacher's name."""
    if not options.teacher:
        raise Error("--loss distill needs --teacher, the model to learn from")
    if options.compact_vocab:
        raise Error("a teacher's probabilities are over the whole vocabulary, which excludes --compact-vocab")
    if 0 < options.on_policy < 1 and options.prompts_per_step == 1:
        raise Error("--on-policy below 1 divides a step's prompts, so --prompts-per-step must be at least 2")
    return options.teacher


def _tokenizer_of(files: dict[str, bytes]) -> Tokenizer | None:
    return Tokenizer(files) if files else None
