"""Where a run's steps and validations get their batches: from the data's rows, or from the model itself."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable

from ane_train.data import Batch, Dataset
from ane_train.data.rows.prompts import Prompts
from ane_train.options import Options
from ane_train.runs.recording.metrics import Content
from ane_train.runs.settings.length import source_batches
from ane_train.runs.stepping.validation import validate, validate_sources
from ane_train.training import Trainer
from ane_train.training.losses import Score
from ane_train.training.objectives.sampled import SampledObjective


class Feed:
    """Gives a trainer the rows of a data set, in the order that the step's number decides."""

    def __init__(self, trainer: Trainer, dataset: Dataset, options: Options) -> None:
        self.trainer, self.dataset, self.options = trainer, dataset, options

    def take_step(self) -> Content:
        trainer = self.trainer
        with trainer.counters.timed("data"):
            batches = map(self._batch, itertools.count(trainer.steps_done))
            content = self.content(trainer.steps_done, batch := next(batches))
        if trainer.resolved_options.fold not in (None, 1):
            trainer.step(batch, ahead=batches)
        else:
            trainer.step(batch)
        return content

    def content(self, steps_before: int, batch: Batch | None = None) -> Content:
        """Counts a step's rows on all ranks. They follow from their numbers, so no rank asks another."""
        rows = self.options.batch_size * self.trainer.ranks.size
        if batch is None or self.trainer.ranks.size > 1:
            batch = self.dataset.train_batch(steps_before * rows, rows)
        return Content(batch.examples, batch.targets)

    def batch_to_check(self, step: int) -> Batch | None:
        """Gives rows like those of a step that has been taken."""
        return self._batch(step - 1)

    def held_out_scores(self, should_stop: Callable[[], bool]) -> list[Score]:
        """Scores the held-out data of each source by itself."""
        return validate_sources(self.trainer, self.dataset, self.options, should_stop)

    def first_steps_means(self, steps: int, should_stop: Callable[[], bool]) -> dict[str, float] | None:
        """Scores the batches of the run's first steps, if those can be had again."""
        rows, count = self.options.batch_size, steps * self.trainer.ranks.size
        batches = (self.dataset.train_batch(number * rows, rows) for number in range(count))
        return validate(self.trainer, batches, count, should_stop).means

    def is_spent(self) -> bool:
        """Tells whether more steps would teach nothing."""
        return False

    def _batch(self, steps_before: int) -> Batch:
        rows, ranks = self.options.batch_size, self.trainer.ranks
        return self.dataset.train_batch((steps_before * ranks.size + ranks.rank) * rows, rows)


class ReplyFeed(Feed):
    """Gives the data's prompts to an objective that has the model write the replies."""

    def __init__(
        self, trainer: Trainer, dataset: Dataset, options: Options, objective: SampledObjective
    ) -> None:
        super().__init__(trainer, dataset, options)
        self._objective, self._prompts = objective, Prompts(dataset.training, dataset.seed)
        objective.begin(dataset, options)

    def take_step(self) -> Content:
        groups = self._objective.take_step(self.trainer, self._prompts, self.options)
        return Content(len(groups), sum(len(reply.ids) for group in groups for reply in group.replies))

    def batch_to_check(self, step: int) -> Batch | None:
        return self.trainer.last_batch

    def held_out_scores(self, should_stop: Callable[[], bool]) -> list[Score]:
        scores = []
        for source in self.dataset.validation:
            most = None
            if self.options.eval_batches is not None:
                most = source_batches(self.options, source) * self.options.batch_size
            prompts = list(itertools.islice(Prompts([source]), most))
            scores.append(self._objective.held_out_score(self.trainer, prompts, self.options))
        return scores

    def first_steps_means(self, steps: int, should_stop: Callable[[], bool]) -> None:
        return None

    def is_spent(self) -> bool:
        reason = self._objective.dead_end(self.options, self.trainer.steps_done >= self.options.steps)
        if reason and self.trainer.ranks.rank == 0:
            logging.getLogger("ane_train").warning(reason)
        return reason is not None


def feed_for(trainer: Trainer, dataset: Dataset, options: Options) -> Feed:
    objective = trainer.objective(dataset.paired)
    if isinstance(objective, SampledObjective) and objective.writes_replies(options):
        return ReplyFeed(trainer, dataset, options, objective)
    return Feed(trainer, dataset, options)
