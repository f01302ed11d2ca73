"""Distillation (Hinton et al., 2015): the model learns a teacher's probabilities for every next token."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ane_train import formats
from ane_train.autotune.teacher_options import most_teacher_rows
from ane_train.data import Batch, Tokenizer
from ane_train.data.batch import SoftTargets
from ane_train.formats.lora.base_record import config_changes
from ane_train.kernels.choices import folded_steps
from ane_train.model import ModelConfig
from ane_train.options import Options
from ane_train.support.errors import Error
from ane_train.training.losses import CrossEntropy, Loss
from ane_train.training.objectives.base import Arrays, Course, Objective, Scorer
from ane_train.training.teacher.features import TeacherFeatures
from ane_train.training.teacher.model import Teacher
from ane_train.training.teacher.vocabulary import refusal, shared_ids


class Distil(Objective):
    """Minimises the mean KL divergence over the targets. Their own tokens serve only as the context."""

    chosen_by = "teacher"
    own_options = ("teacher", "teacher_quantize", "divergence")
    has_perplexity = False

    def __init__(self, scorer: Scorer, options: Options) -> None:
        super().__init__(scorer, options)
        _check_options(options)
        self._teacher = Teacher(scorer.resolved_options, scorer.evaluator_of)
        self._features = TeacherFeatures(self._teacher, recent=folded_steps(scorer.resolved_options))
        self._tokenizer = _tokenizer_of(scorer.model.tokenizer_files)
        self._head = self._teacher.head(self._shared_ids(), options.divergence == "reverse")

    @classmethod
    def check(cls, options: Options, config: ModelConfig, tokenizer: Tokenizer | None) -> None:
        name = _check_options(options)
        try:
            teacher, files = formats.peek_config(name), formats.peek_tokenizer(name)
        except Error as error:
            raise Error(f"--teacher: {error}") from None
        theirs = _tokenizer_of(files)
        shared_ids(name, theirs, teacher, tokenizer, config)
        if (
            theirs
            and tokenizer
            and theirs.has_chat_template
            and tokenizer.template_sources != theirs.template_sources
        ):
            logging.getLogger("ane_train").warning(
                "the teacher has another chat template, and reads the examples in the student's; "
                f"--chat-template {name} gives both the teacher's"
            )

    @classmethod
    def describe(cls, options: Options) -> str:
        rounded = "" if options.teacher_quantize == "none" else f" in {options.teacher_quantize}"
        return f"the loss is the {options.divergence} KL divergence from {options.teacher}{rounded}"

    def loss(self, batch: Batch) -> Loss:
        self._check_tokens(batch)
        return CrossEntropy(replace(batch, soft_targets=SoftTargets(self._features.of(batch), self._head)))

    def expect(self, course: Course) -> None:
        self._tokenizer = course.tokenizer
        self._head = replace(self._head, outputs=self._shared_ids())
        self._features.prepare(
            lambda: map(self._check_tokens, course.batches()),
            most_teacher_rows(self.options),
            course.folder,
            course.lender,
        )

    def state(self) -> Arrays:
        config = self._teacher.model.config.to_json().encode()
        stored = {"weights": self._teacher.weights_digest, "config": config + b" " * (-len(config) % 4)}
        return {name: np.frombuffer(content, "<u4") for name, content in stored.items()}

    def restore(self, state: Arrays) -> None:
        if not state:
            return
        then = ModelConfig.from_json(state["config"].tobytes().decode())
        changes = config_changes(then, self._teacher.model.config)
        if changes or state["weights"].tobytes() != self._teacher.weights_digest:
            raise Error(
                f"{self.options.teacher} is not the teacher that the run learnt from: "
                f"{changes or 'its weights differ'}. Name that one with --teacher"
            )

    def close(self) -> None:
        self._features.close()

    def _shared_ids(self) -> int:
        teacher, name = self._teacher.model, str(self.options.teacher)
        theirs = _tokenizer_of(teacher.tokenizer_files)
        return shared_ids(name, theirs, teacher.config, self._tokenizer, self.scorer.model.config)

    def _check_tokens(self, batch: Batch) -> Batch:
        if (last := int(batch.tokens.max())) >= self._head.outputs:
            known = self._tokenizer.added_tokens.get(last) if self._tokenizer else None
            token = repr(known) if known else f"token {last:,}"
            raise refusal(str(self.options.teacher), f"it does not know {token}, which the data has")
        return batch


def _check_options(options: Options) -> str:
    """Gives the teacher's name."""
    if not options.teacher:
        raise Error("--loss distill needs --teacher, the model to learn from")
    if options.compact_vocab:
        raise Error("a teacher's probabilities are over the whole vocabulary, which excludes --compact-vocab")
    return options.teacher


def _tokenizer_of(files: dict[str, bytes]) -> Tokenizer | None:
    return Tokenizer(files) if files else None
