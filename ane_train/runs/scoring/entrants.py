"""The models of an evaluation, and what each inherits from the runs among them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ane_train import formats
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run.checkpoint import OPTIMIZER
from ane_train.formats.run.folder import RunFolder
from ane_train.formats.sources import is_preset
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs import resuming
from ane_train.runs.loading import inputs
from ane_train.runs.scoring.reward_evaluation import with_runs_reward
from ane_train.runs.scoring.taught_base import Additions
from ane_train.runs.scoring.teacher_evaluation import with_runs_teacher
from ane_train.support.errors import Error
from ane_train.training.objectives import named_objective, objective_name
from ane_train.training.objectives.base import Arrays
from ane_train.training.state import objective_state

Source = str | os.PathLike[str] | Model


@dataclass(frozen=True, eq=False)
class Entrant:
    """One of the models, with its run and that run's options if it has one."""

    source: Source
    run: RunFolder | None
    stored: Options | None

    @classmethod
    def of(cls, source: Source) -> Entrant:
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


class Entrants:
    """Holds the models in the order named. `options` are those asked for, and those that the runs add."""

    def __init__(self, sources: Sequence[Source], asked: Options, exact_match: bool) -> None:
        self.all = [Entrant.of(source) for source in sources]
        self.runs = [each for each in self.all if each.run]
        self.distilled = next((each for each in self.runs if each.stored and each.stored.teacher), None)
        """The first run that had a teacher."""
        self.options = self._with_inherited(inputs.anchored(asked), exact_match)

    def _with_inherited(self, asked: Options, exact_match: bool) -> Options:
        """Takes from the runs only what says how their records are meant, and gives it to every model."""
        runs = [each.stored for each in reversed(self.runs) if each.stored]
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
        return with_runs_teacher(asked, self.distilled.stored if self.distilled else None)

    def additions_for(self, entrant: Entrant, model: Model) -> Additions | None:
        """Gives the template and tokens that another entrant's run has and this model lacks."""
        if self.options.tokenizer:
            return None
        found = [
            additions
            for each in self.runs
            if each is not entrant and each.run and each.stored
            if (additions := Additions.of(each.name, each.run, each.stored, model, entrant.name))
        ]
        return max(found, key=lambda each: each.is_of_its_base, default=None)

    def has_baseline(self, entrant: Entrant) -> bool:
        """Tells whether the model's own training has left a baseline for this data."""
        if (asked := self.options).teacher:  # Its baseline only proves that the teacher is still the run's.
            return entrant is self.distilled and asked.given.isdisjoint(["teacher", "teacher_quantize"])
        if isinstance(model := entrant.source, Model):
            name = model.lineage.objective[0] if model.lineage.objective else "auto"
            has_adapter = model.adapter is not None
        elif entrant.stored:
            name, has_adapter = entrant.stored.loss, entrant.stored.lora_rank > 0
        else:
            return False
        # With no adapter, it is only for the run's own pairs.
        return name == objective_name(self.options.loss, paired=True) and (has_adapter or not asked.data)

    def stored_baseline(self, entrant: Entrant, loss: str) -> Arrays:
        if not self.has_baseline(entrant):
            return {}
        if isinstance(entrant.source, Model) and entrant.source.lineage.objective:
            return entrant.source.lineage.objective[1]
        assert entrant.run
        checkpoint = entrant.run.latest_checkpoint(OPTIMIZER)
        return objective_state(entrant.run.state_arrays(checkpoint), loss) if checkpoint else {}

    def name_of_reference(self, entrant: Entrant, model: Model) -> str:
        if self.has_baseline(entrant):
            return f"{entrant.name} as it was before its training on pairs"
        return f"{entrant.name} without its adapter" if model.adapter else entrant.name
