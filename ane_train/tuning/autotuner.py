"""`auto` on a Mac: the cost model names a few candidates, the Mac times them, and the winner is kept."""

from __future__ import annotations

import itertools
import logging
import math
import zlib
from collections.abc import Callable, Sequence

from ane_train import mil
from ane_train.device import Device
from ane_train.device.findings import Findings
from ane_train.errors import Error
from ane_train.kernels import Kernel, Plan, Recipe
from ane_train.model import Model
from ane_train.options import (
    CHOICES,
    Options,
    as_flags,
    check_combination,
    is_auto,
    lane_counts,
    with_defaults,
)
from ane_train.parallel.ranks import Ranks
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from ane_train.runtime.verification import Verifier
from ane_train.tuning import stopwatch
from ane_train.tuning.choices import make_recipe
from ane_train.tuning.cost import CostModel, Projection, baked_bytes
from ane_train.tuning.memory import estimate_memory
from ane_train.tuning.selection import Work, failure, first_that_passes

logger = logging.getLogger("ane_train")

VERSION = 1
"""Of the candidates and of the way they are timed. Winners of another version do not count."""

SECONDS_ALLOWED = 5.0
MARGIN = 1.03
"""A candidate must be this much quicker than the best before it, or noise would decide."""

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
HOPELESS = 1.25
"""What is modelled this much slower than the usual choice is not worth its compiles."""

MOST_BAKED_BYTES = 3 << 30
"""Loaded programs share an address window of 3.5 to 4 GiB."""


def choose(
    model: Model,
    options: Options,
    device: Device,
    backward: bool = True,
    *,
    ranks: Ranks | None = None,
    vocabulary: int | None = None,
    kernels: Callable[[Recipe], Sequence[Kernel]] | None = None,
) -> Options:
    """The options with every choice fixed, for programs that pass the chip's rules and the self-test.

    All `ranks` must call it, and get the same choices. `vocabulary` is the size of a compact one.
    `kernels` gives the layers' kernels for a recipe, if they are not those of training.
    """
    if kernels is None:
        Plan(make_recipe(model.config, options, backward)).check(device.chip)
    if options.seq_len > (positions := model.config.max_position_embeddings):
        logger.warning(
            "--seq-len %d is beyond the %d positions that this model is made for", options.seq_len, positions
        )
    work = Work(model, device, backward, ranks or Ranks(), vocabulary, kernels)
    check_combination(options, backward)
    chosen = settle(work, options) if work.largest(device.name == "ane")[0] else with_defaults(options)
    return chosen.replace(device=device.name, chip=device.chip.name)


def settle(work: Work, asked: Options) -> Options:
    """Fixes every `auto`, and leaves the programs that this takes loaded for the caller."""
    with Verifier(work.device) as verifier:
        # Naming a plan asks for no experiments. A resumed run names all of its choices.
        if work.largest(asked.plan != "auto" or work.device.name != "ane")[0]:
            chosen, notices = first_that_passes(work, verifier, asked)
        else:
            chosen, notices = _remembered_or_timed(work, verifier, asked)
        for notice in notices:
            logger.warning("%s", notice)
        verifier.hand_over(work.structures(chosen))
    return chosen


def _remembered_or_timed(work: Work, verifier: Verifier, asked: Options) -> tuple[Options, list[str]]:
    findings, subject = Findings(work.device, "tuning", VERSION), _subject(work, asked)
    known = findings.recall(subject)
    winner = asked.replace(**known["choices"]) if known else None
    if _all_ranks_have(work, winner) and winner and failure(work, verifier, winner) is None:
        return winner, known["notices"]
    usual, notices = first_that_passes(work, verifier, asked)
    race = Race(work, asked, usual)
    winner = race.winner(verifier)
    choices = {name: getattr(winner, name) for name in CHOICES}
    findings.record(subject, {"choices": choices, "notices": notices})
    return winner, notices + race.notices


class Race:
    """Between the usual choice, which has passed the self-test, and the rivals that `asked` leaves open."""

    def __init__(self, work: Work, asked: Options, usual: Options) -> None:
        self._work = work
        self._asked = asked
        self._usual = usual
        # Ranks on different chips must still list the same rivals.
        chips = list(mil.CHIPS.values())
        self._costs = CostModel(chips[int(work.largest(chips.index(work.device.chip))[0])])
        self._projections: dict[Options, Projection] = {}
        self.notices: list[str] = []

    def rivals(self) -> list[Options]:
        """Most promising first."""
        usual, modelled, trained = self._usual, self._modelled, self._work.recipe(self._usual).trains_base
        if trained and usual.weights == "baked":
            return []  # Compiling takes most of such a step, whatever else is chosen.

        def values(name: str, free: tuple[object, ...], applies: bool) -> tuple[object, ...]:
            return free if applies and is_auto(self._asked, name) else (getattr(usual, name),)

        shares = (
            values("dw_share", SHARES, trained),
            values("classifier_share", SHARES, not self._work.kernels),
        )
        shared = [
            usual.replace(dw_share=d, classifier_share=c, lanes=n)
            for d, c, n in itertools.product(*shares, lane_counts(self._asked, usual.weights))
        ]
        best = min(shared, key=modelled)
        # The model is least sure of Accelerate's speed, so the Mac also tries other shares of dW.
        others = [each for each in shared if each != best == each.replace(dw_share=best.dw_share)]
        layouts = ("separate", "packed") if trained else ("baked", "separate", "packed")
        weights = values("weights", layouts, usual.quantize == "none")
        laid_out = [
            best.replace(plan=p, weights=w, lanes=n)
            for p, w in itertools.product(("fused", "classic"), weights)
            for n in lane_counts(self._asked, str(w))[-1:]
        ]
        rivals = dict.fromkeys([best, *sorted(others, key=modelled)[:2], *laid_out])
        limit = HOPELESS * modelled(usual)
        return sorted((each for each in rivals if each != usual and modelled(each) <= limit), key=modelled)

    def winner(self, verifier: Verifier) -> Options:
        # The scale model's classifier is smaller, so the real programs of a leader still have to pass.
        for options in reversed(self._leaders(verifier)[1:]):
            if (problem := failure(self._work, verifier, options)) is None:
                logger.info("the quickest here is %s", as_flags(options))
                return options
            self._pass_over(options, problem)
        return self._usual

    def _leaders(self, verifier: Verifier) -> list[Options]:
        """The usual choice, then each rival that beat all before it."""
        work, usual = self._work, self._usual
        if not (rivals := self.rivals()):
            return []
        logger.info("timing the plans on this Mac, which is done once for each shape")
        small, began = stopwatch.scale_model(work, usual), stopwatch.now()
        allowance = (usual.compile_budget or ANE_COMPILE_BUDGET) // 2
        leaders: dict[Options, float] = {}
        for index, options in enumerate([usual, *rivals]):
            skip = (
                (index > 1 and stopwatch.now() - began > SECONDS_ALLOWED)
                or work.device.compiles + verifier.compiles_needed(small.structures(options)) > allowance
                or (index > 0 and not _fits(work, usual, options))
            )
            if not work.largest(skip)[0]:
                seconds = self._timed(small, verifier, options)
                if not leaders or seconds * MARGIN < min(leaders.values()):
                    leaders[options] = seconds
            elif not leaders:
                break
        return list(leaders)

    def _timed(self, small: Work, verifier: Verifier, options: Options) -> float:
        """The seconds of a step of the whole model on the slowest rank; infinite if it fails on any."""
        work, seconds, problem = self._work, math.inf, failure(small, verifier, options)
        if problem is None:
            depth = work.model.config.num_hidden_layers / small.model.config.num_hidden_layers
            # Timing an update would change the weights, so that small part is modelled.
            update = self._project(options).phases["update"] if work.backward else 0.0
            try:
                verifier.require(small.structures(options), hold=True)
                seconds = depth * stopwatch.time_pass(small, options) + update
            except Error as error:
                problem = error
        if problem is not None:
            self._pass_over(options, problem)
        return work.largest(seconds)[0]

    def _modelled(self, options: Options) -> float:
        if self._work.kernels:
            kernels = {kernel.name: kernel for kernel, _ in self._work.structures(options)}
            return sum(self._costs.kernel(kernel).seconds for kernel in kernels.values())
        return self._project(options).seconds

    def _project(self, options: Options) -> Projection:
        if options not in self._projections:
            recipe = self._work.recipe(options)
            self._projections[options] = self._costs.step(recipe, options.accum, self._work.vocabulary)
        return self._projections[options]

    def _pass_over(self, options: Options, problem: Error) -> None:
        if not any(str(problem) in notice for notice in self.notices):
            self.notices.append(f"{problem}\nSo auto does not take {as_flags(options)}")


def _fits(work: Work, usual: Options, options: Options) -> bool:
    """The caller has made sure that the usual choice fits in memory."""
    config = work.model.config
    if options.weights == "baked" != usual.weights:
        kernels = Plan(work.recipe(options)).kernels.values()
        if config.num_hidden_layers * baked_bytes(kernels) > MOST_BAKED_BYTES:
            return False
    # For work with no backward pass, the memory of a small adapter's training is a close upper bound.
    frozen = {} if work.backward else {"lora_rank": options.lora_rank or 1, "dw_share": 0.0}
    estimate = estimate_memory(config, options.replace(**frozen))
    return estimate.total <= estimate.available


def _subject(work: Work, asked: Options) -> str:
    """Everything that the speed of the candidates depends on, but the machine."""
    recipe = work.recipe(asked)
    kernels = [kernel.name for kernel in work.kernels(recipe)] if work.kernels else None
    fixed = [name for name in CHOICES if not is_auto(asked, name)]
    accum = asked.accum if work.backward else None
    return repr((recipe, fixed, kernels, accum, work.vocabulary, work.ranks.size, asked.compile_budget))


def _all_ranks_have(work: Work, winner: Options | None) -> bool:
    code = float(zlib.crc32(as_flags(winner).encode())) if winner else -1.0
    most, negated_least = work.largest(code, -code)
    return most == -negated_least >= 0
