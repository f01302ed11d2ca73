"""A model on a device, and what it is to do there."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from ane_train.autotune.memory import Budget
from ane_train.device import Device
from ane_train.kernels import Plan, Spec
from ane_train.model import Model
from ane_train.options import Options
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.programs import ANE_COMPILE_BUDGET, program_structures
from ane_train.selftest import Structure


@dataclass(frozen=True)
class Job:
    """What the choices are for."""

    model: Model
    device: Device
    backward: bool = True
    ranks: Ranks = field(default_factory=Ranks)
    vocabulary: int | None = None
    """The size of a compact vocabulary."""
    cache: int = 0
    """The positions in generation's KV cache."""
    kept_layers: int = 0
    weight_sets: int = 1
    """`with_spare_memory` sets these two. Until then, all ranks see the same specs whatever their memory."""
    _structures: dict[Options, list[Structure]] = field(default_factory=dict, init=False)

    @cached_property
    def budget(self) -> Budget:
        return Budget.of(self.model, self.backward, self.cache)

    def spec(self, options: Options) -> Spec:
        spec = Spec.of(self.model.config, options, self.backward, self.cache, self.model.has_trained_rows)
        return replace(spec, weight_sets=self.weight_sets, kept_layers=self.kept_layers)

    def with_spare_memory(self, options: Options) -> Job:
        """Gives the job with a second set of streamed weights and kept layers, if there is room."""
        return replace(
            self, weight_sets=self.budget.weight_sets(options), kept_layers=self.budget.kept_layers(options)
        )

    def structures(self, options: Options) -> list[Structure]:
        if options not in self._structures:
            plan = Plan(self.spec(options), self.vocabulary)
            in_layers = program_structures(list(plan.kernels.values()), options.compile_budget)
            self._structures[options] = [
                *in_layers,
                *((each, 1) for each in plan.lm_head.kernels.values()),
            ]
        return self._structures[options]

    @property
    def earlier_compiles(self) -> int:
        """The compiles that other trainers and generators of this process have made."""
        return max(0, self.device.process_compiles - self.device.compiles)

    def compile_allowance(self, options: Options) -> int:
        """Gives what they have left of the budget for this job."""
        return (options.compile_budget or ANE_COMPILE_BUDGET) - self.earlier_compiles

    def largest(self, *values: float) -> list[float]:
        return self.ranks.largest(*values)
