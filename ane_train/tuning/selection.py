"""On a Neural Engine, settles each `auto` on a choice that passes the self-test."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ane_train.device import Device
from ane_train.device.selftest import SelfTestError
from ane_train.errors import DeviceError, Error
from ane_train.kernels import Kernel, Plan, Recipe, classifier_kernels
from ane_train.model import Model
from ane_train.options import Options, as_flags, is_auto, with_defaults
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.programs import program_structures
from ane_train.runtime.verification import Structure, Verifier
from ane_train.tuning.choices import make_recipe

logger = logging.getLogger("ane_train")

SAFER: dict[str, tuple[Any, ...]] = {
    "activation": ("exp", "sigmoid"),
    "weights": ("separate", "packed"),
    "plan": ("fused", "classic"),
}
"""Best first. The activation changes last, because it alone costs accuracy."""

SIGMOID_COST = (
    "The hardware's sigmoid is a coarse table: in a simulation of SmolLM2-135M it put an error of 3% into "
    "the median gradient and 33% into the worst, against 0.4% and 5% with exp"
)


@dataclass(frozen=True)
class Work:
    """What the choices are for."""

    model: Model
    device: Device
    backward: bool
    ranks: Ranks
    vocabulary: int | None = None
    """The size of a compact vocabulary."""
    kernels: Callable[[Recipe], Sequence[Kernel]] | None = None
    """The layers' kernels, if they are not those of training."""
    _structures: dict[Options, list[Structure]] = field(default_factory=dict, init=False)

    def recipe(self, options: Options) -> Recipe:
        return make_recipe(self.model.config, options, self.backward)

    def structures(self, options: Options) -> list[Structure]:
        if options not in self._structures:
            self._structures[options] = self._trace(options)
        return self._structures[options]

    def _trace(self, options: Options) -> list[Structure]:
        recipe, config = self.recipe(options), self.model.config
        layer = self.kernels(recipe) if self.kernels else list(Plan(recipe).kernels.values())
        classifier = classifier_kernels(recipe, self.vocabulary or config.vocab_size).values()
        in_layers = program_structures(layer, config.num_hidden_layers, options.compile_budget)
        return [*in_layers, *((kernel, 1) for kernel in classifier)]

    def largest(self, *values: float) -> list[float]:
        """Over the ranks. Every decision goes through here, so that all of them decide alike."""
        array = np.array(values, np.float64)
        return list((self.ranks.maximum(array) if self.ranks.size > 1 else array).tolist())


def failure(work: Work, verifier: Verifier, options: Options) -> Error | None:
    """Why these choices cannot be used on one of the ranks."""
    found: Error | None = None
    try:
        verifier.require(work.structures(options))
    except Error as error:
        found = error
    if work.largest(found is not None)[0]:
        return found or DeviceError("the self-test failed in another process of this run")
    return None


def first_that_passes(work: Work, verifier: Verifier, asked: Options) -> tuple[Options, list[str]]:
    """The best choices that are right on this machine, and a notice if they are not the usual ones."""
    usual = with_defaults(asked)
    if (problem := failure(work, verifier, usual)) is None:
        return usual, []
    free = [
        name for name in SAFER if is_auto(asked, name) and (name != "weights" or asked.quantize == "none")
    ]
    allowed = list(_variations(usual, free))
    for options in allowed:
        if options != usual and failure(work, verifier, options) is None:
            cost = f". {SIGMOID_COST}" if options.activation != usual.activation else ""
            return options, [f"{problem}\nUsing {as_flags(options, usual)} instead, which passed{cost}"]
    raise SelfTestError(f"{problem}\n{_advice(work, verifier, usual, allowed)}")


def _advice(work: Work, verifier: Verifier, usual: Options, failed: list[Options]) -> str:
    on_host = usual.replace(dw_share=0.0, classifier_share=0.0, lanes=1)
    bases = [on_host, on_host.replace(quantize="none")]
    for options in dict.fromkeys(options for base in bases for options in _variations(base, list(SAFER))):
        valid = options.quantize == "none" or options.weights == "baked"
        if valid and options not in failed and failure(work, verifier, options) is None:
            return f"It passes with {as_flags(options, usual)}"
    return (
        "No other choice passes either. --device emulator runs on the CPU, and `ane-train doctor` writes a "
        "report for a bug"
    )


def _variations(options: Options, names: list[str]) -> Iterator[Options]:
    """The options themselves, then ever safer ones."""
    values = [dict.fromkeys((getattr(options, name), *SAFER[name])) for name in names]
    for combination in itertools.product(*values):
        yield options.replace(**dict(zip(names, combination, strict=True)))
