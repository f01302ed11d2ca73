"""Measures a model's loss, with no gradients, optimizer state or backward programs."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from ane_train.device import open_device
from ane_train.model import Model
from ane_train.options import Options, with_adapter
from ane_train.runtime.batch import check_batch
from ane_train.runtime.executor import Engine
from ane_train.tuning.autotuner import choose
from ane_train.tuning.choices import make_recipe


class Evaluator:
    def __init__(self, model: Model, options: Options | None = None, **keywords: Any) -> None:
        options = (options or Options()).replace(**keywords).replace(lora_rank=0, lora_alpha=None)
        self.options = with_adapter(options, model.adapter)
        self.device = open_device(options.device, options.chip)
        self.resolved_options = choose(model, self.options, self.device, backward=False)
        recipe = make_recipe(model.config, self.resolved_options, backward=False)
        self._engine = Engine(model, recipe, self.device, budget=options.compile_budget)
        self.counters = self._engine.counters

    def evaluate(self, tokens: ArrayLike, mask: ArrayLike | None = None) -> tuple[float, int]:
        """The sum of the losses, and the number of targets."""
        batch = check_batch(self._engine.recipe, tokens, mask, may_be_smaller=True)
        return self._engine.loss(batch), batch.count

    def close(self) -> None:
        self._engine.close()
        self.device.close()
