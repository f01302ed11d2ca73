"""`auto` on a Mac: the cost model names a few candidates, the Mac times them, and the winner is remembered."""

from __future__ import annotations

import itertools
import logging
import math
import zlib

from ane_train import mil
from ane_train.device.findings import Findings
from ane_train.errors import Error
from ane_train.kernels import Plan
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from ane_train.runtime.verification import Verifier
from ane_train.training import stopwatch
from ane_train.training.memory import estimate_memory
from ane_train.training.options import Options
from ane_train.training.projection import CostModel, baked_bytes
from ane_train.training.selection import CHOICES, Work, as_flags, failure, first_that_passes, is_auto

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
    winner, problems = _race(work, verifier, usual, shortlist(work, asked, usual))
    choices = {name: getattr(winner, name) for name in CHOICES}
    findings.record(subject, {"choices": choices, "notices": notices})
    return winner, notices + problems


def shortlist(work: Work, asked: Options, usual: Options) -> list[Options]:
    """The rivals of the usual choice, most promising first."""
    # Ranks on different chips must still list the same rivals.
    chips = list(mil.CHIPS.values())
    model = CostModel(chips[int(work.largest(chips.index(work.device.chip))[0])])
    recipe = work.recipe(usual)
    if recipe.trains_base and recipe.weights == "baked":
        return []  # Compiling takes most of such a step, whatever else is chosen.

    def modelled(options: Options) -> float:
        if work.kernels:
            return sum(model.kernel(kernel).seconds for kernel in work.kernels(work.recipe(options)))
        return model.step(work.recipe(options), options.accum, work.vocabulary).seconds

    def values(name: str, free: tuple[object, ...], applies: bool = True) -> tuple[object, ...]:
        return free if applies and is_auto(asked, name) else (getattr(usual, name),)

    dw_shares = values("dw_share", SHARES, recipe.trains_base)
    classifier_shares = values("classifier_share", SHARES, not work.kernels)
    shared = [usual.replace(dw_share=d, classifier_share=c) for d in dw_shares for c in classifier_shares]
    best = min(shared, key=modelled)
    # The model is least sure of Accelerate's speed, so the Mac also tries leaving it more, or less, of dW.
    others = [o for o in shared if o.classifier_share == best.classifier_share and o.dw_share != best.dw_share]
    neighbours = sorted(others, key=modelled)[:2]

    layouts = ("separate", "packed") if recipe.trains_base else ("baked", "separate", "packed")
    weights = values("weights", layouts, usual.quantize == "none")
    laid_out = [best.replace(plan=p, weights=w) for p, w in itertools.product(("fused", "classic"), weights)]
    limit = HOPELESS * modelled(usual)
    rivals = [o for o in dict.fromkeys([best, *neighbours, *laid_out]) if o != usual and modelled(o) <= limit]
    return sorted(rivals, key=modelled)


def _race(work: Work, verifier: Verifier, usual: Options, rivals: list[Options]) -> tuple[Options, list[str]]:
    if not rivals:
        return usual, []
    logger.info("timing this Mac's choices of plan, which is done once for each shape")
    small, began = stopwatch.scale_model(work, usual), stopwatch.now()
    allowance = (usual.compile_budget or ANE_COMPILE_BUDGET) // 2
    leaders: list[tuple[float, Options]] = []
    problems: list[str] = []
    for index, options in enumerate([usual, *rivals]):
        needed = verifier.compiles_needed(small.structures(options))
        late = index > 1 and stopwatch.now() - began > SECONDS_ALLOWED
        unfit = work.device.compiles + needed > allowance or (index > 0 and not _fits(work, usual, options))
        if work.largest(late or unfit)[0]:
            if not leaders:
                break
            continue
        seconds = _seconds(work, small, verifier, options, problems)
        if not leaders or seconds * MARGIN < leaders[-1][0]:
            leaders.append((seconds, options))
    # The scale model's classifier is smaller, so the real programs of the winner still have to pass.
    for _, options in reversed(leaders[1:]):
        if (problem := failure(work, verifier, options)) is None:
            logger.info("the quickest here is %s", as_flags(options))
            return options, problems
        problems.append(_passed_over(options, problem))
    return usual, problems


def _seconds(work: Work, small: Work, verifier: Verifier, options: Options, problems: list[str]) -> float:
    """Of a step of the whole model on the slowest rank; infinite if these choices fail on any."""
    seconds, problem = math.inf, failure(small, verifier, options)
    if problem is None:
        try:
            verifier.require(small.structures(options), hold=True)
            depth = work.model.config.num_hidden_layers / small.model.config.num_hidden_layers
            seconds = depth * stopwatch.time_pass(small, options) + _update_seconds(work, options)
        except Error as error:
            problem = error
    if problem is not None and not any(str(problem) in each for each in problems):
        problems.append(_passed_over(options, problem))
    return work.largest(seconds)[0]


def _update_seconds(work: Work, options: Options) -> float:
    """Timing an update would change the weights, so this small part is modelled."""
    if not work.backward:
        return 0.0
    phases = CostModel(work.device.chip).step(work.recipe(options), options.accum, work.vocabulary).phases
    return phases["update"] + phases.get("compile", 0.0)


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


def _passed_over(options: Options, problem: Error) -> str:
    return f"{problem}\nSo auto does not take {as_flags(options)}"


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
