"""Settles each `auto`. On a Mac, a choice must pass the self-test; the cost model then names a few other
candidates, the Mac times them on a scale model, and the winner is remembered. A short job on a large model
takes the cost model's word instead.
"""

from __future__ import annotations

import itertools
import logging
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from ane_train import mil
from ane_train.autotune.cost import CostModel, StepEstimate
from ane_train.autotune.fallbacks import failure, first_that_passes, on_any_rank
from ane_train.autotune.folds import best_fold, with_reading_hidden
from ane_train.autotune.job import Job
from ane_train.autotune.lora_options import add_adapter
from ane_train.data import Batch
from ane_train.device import Emulator, TransientError
from ane_train.device.machine_cache import MachineCache
from ane_train.kernels import Plan, Positions, Spec
from ane_train.kernels.choices import CHOICES, as_flags, folded_steps, is_auto, lane_counts, with_defaults
from ane_train.kernels.compile_time import compile_seconds
from ane_train.kernels.forms import Form, forms_of
from ane_train.kernels.tiles import pieces
from ane_train.model import Model, ModelConfig
from ane_train.options import TILES, Options
from ane_train.runtime.batch import trial_weights
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.executor import Executor
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.programs import ANE_COMPILE_BUDGET, baked_bytes, out_of_compiles, require_disk_to_bake
from ane_train.runtime.scales import Scales
from ane_train.runtime.schedule import Counters
from ane_train.selftest import SelfTestError, Verifier
from ane_train.selftest.form_search import spellings_of
from ane_train.selftest.verifier import passes_of
from ane_train.support.errors import DeviceError, Error
from ane_train.support.long_phases import Phase

logger = logging.getLogger("ane_train")

VERSION = 6
"""The version of the candidates and of the way they are timed. Winners of another version do not count."""

SECONDS_ALLOWED = 20.0
QUICK_COMPILES = 5.0
COMPILE_SHARE = 0.02
"""Timing compiles programs that the job will never run. So it is done only if one choice's programs compile
in `QUICK_COMPILES` seconds, or in this share of the job's time."""

MARGIN = 1.03
"""A candidate must be this much quicker than the best before it, or noise would decide."""

SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
HOPELESS = 1.25
"""What is modelled this much slower than the usual choice is not worth its compiles."""

MOST_BAKED_BYTES = 3 << 30
"""Loaded programs share an address window of 3.5 to 4 GiB."""


TRAINED_DEPTH = 4
"""Enough for the sgemm queue to fill, and for a quarter of the layers to send their dW to the device."""

REPEATS = 3


def choose(job: Job, options: Options, may_fold: bool = False) -> Options:
    """Gives the options with every choice fixed, for programs that pass the chip's rules and the self-test.

    All of the job's ranks must call it, and get the same choices.
    """
    if not job.cache:
        check_positions(job.model.config, options)
    if may_fold:
        options = with_reading_hidden(options, job.budget, job.ranks)
    options = job.budget.fit(options, job.ranks)
    device, spec = job.device, job.spec(options)
    if not job.cache:
        Plan(spec).check(device.chip)
    if not job.largest(device.name == "ane")[0]:
        chosen = with_defaults(options)
    else:
        chosen = _settle_folded(job, options) if may_fold and options.plan == "auto" else settle(job, options)
    # With the chip filled in, an `auto` arithmetic would mean something else the next time.
    arithmetic = "fast" if isinstance(device, Emulator) and not device.exact else "exact"
    return chosen.replace(device=device.name, chip=device.chip.name, arithmetic=arithmetic)


def check_positions(config: ModelConfig, options: Options) -> None:
    """Refuses rows that a model cannot take, and warns of those that it is not made for."""
    texts = 2 if options.loss == "reward" else 1  # Its rows hold both of a pair, each with its own positions.
    if (learned := config.most_positions) and options.seq_len > texts * learned:
        raise Error(
            f"--seq-len {options.seq_len} is longer than the {learned:,} positions that this model has "
            f"learned; give --seq-len {learned} or less"
        )
    if options.seq_len > texts * (positions := config.max_position_embeddings):
        logger.warning(
            "--seq-len %d is beyond the %d positions that this model is made for", options.seq_len, positions
        )


def _settle_folded(job: Job, asked: Options) -> Options:
    fold = -int(job.largest(-best_fold(asked, job.budget))[0])
    if fold > 1 and is_auto(asked, "fold"):
        try:
            return settle(job, asked.replace(fold=fold))
        except SelfTestError as problem:
            logger.warning("%s\nSo auto does not take --fold %d", str(problem).rpartition("\n")[0], fold)
    return settle(job, asked)


def open_values(asked: Options, usual: Options, name: str, free: tuple[Any, ...]) -> tuple[Any, ...]:
    """Gives `free` if `asked` leaves that choice open, or else the one value that it has."""
    return free if free and is_auto(asked, name) else (getattr(usual, name),)


def sharings(asked: Options, usual: Options, spec: Spec) -> list[Options]:
    """Gives `usual`, with each way of sharing work between host and device that `asked` leaves open."""
    dw = open_values(asked, usual, "dw_share", SHARES if spec.trains_base else (0.0, 1.0) * spec.backward)
    stays_on_host = spec.cache or spec.config.network.head.magnifies_rounding
    lm_head = open_values(asked, usual, "classifier_share", () if stays_on_host else SHARES)
    ways = itertools.product(dw, lm_head, lane_counts(asked, usual.weights, spec.config))
    return [usual.replace(dw_share=d, classifier_share=c, lanes=n) for d, c, n in ways]


def layouts(asked: Options, usual: Options, weights: tuple[str, ...]) -> Iterator[Options]:
    """Yields `usual`, with each plan and each of these forms of the weights that `asked` leaves open."""
    forms = open_values(asked, usual, "weights", weights if usual.quantize == "none" else ())
    for plan, form in itertools.product(open_values(asked, usual, "plan", ("fused", "classic")), forms):
        if lane_counts(asked, form):
            yield usual.replace(plan=plan, weights=form)


def settle(job: Job, asked: Options) -> Options:
    """Fixes every `auto`, and leaves the programs that this takes loaded for the caller."""
    with Verifier(job.device) as verifier:
        _check_budget(job, verifier, with_defaults(asked))
        # Naming a plan asks for no experiments. A resumed run names all of its choices.
        if job.largest(asked.plan != "auto" or job.device.name != "ane")[0]:
            chosen, notices = first_that_passes(job, verifier, asked)
        else:
            chosen, notices = _remembered_or_timed(job, verifier, asked)
        for notice in notices:
            logger.warning("%s", notice)
        verifier.hand_over(job.structures(chosen))
    return chosen


def _check_budget(job: Job, verifier: Verifier, options: Options) -> None:
    """Raises CompileBudgetError if earlier jobs of this process have left too few to test with."""
    needed = len(verifier.untested(job.structures(options))) if job.earlier_compiles else 0
    if job.largest(needed > max(0, job.compile_allowance(options)))[0]:
        raise out_of_compiles(job.device, options.compile_budget or ANE_COMPILE_BUDGET, needed)


def _remembered_or_timed(job: Job, verifier: Verifier, asked: Options) -> tuple[Options, list[str]]:
    subject = _subject(job, asked)
    if known := _recall(job, verifier, asked, subject):
        return known
    if (modeller := Autotuner(job, asked, with_defaults(asked))).is_job_too_short():
        if known := _recall(job, verifier, asked, f"untimed {subject}"):
            return known
        if failure(job, verifier, best := modeller.modelled_best()) is None:
            _remember(job, f"untimed {subject}", best, [])
            return best, []
    usual, notices = first_that_passes(job, verifier, asked)
    tuner = Autotuner(job, asked, usual)
    winner = tuner.winner(verifier)
    if not job.largest(tuner.was_hindered or passes_of(job.device).has_doubts)[0]:
        _remember(job, subject, winner, notices)
    return winner, notices + tuner.notices


def _recall(job: Job, verifier: Verifier, asked: Options, subject: str) -> tuple[Options, list[str]] | None:
    """Gives an earlier run's choices and notices, if all ranks have the same and they still pass."""
    known = MachineCache(job.device, "tuning", VERSION).recall(subject)
    winner = asked.replace(**known["choices"]) if known else None
    if winner and is_auto(asked, "weights") and not _has_disk(job, winner):
        winner = None
    if _all_ranks_have(job, winner) and winner and failure(job, verifier, winner) is None:
        return winner, known["notices"]
    return None


def _remember(job: Job, subject: str, winner: Options, notices: list[str]) -> None:
    choices = {name: getattr(winner, name) for name in (*CHOICES, "avoid")}
    MachineCache(job.device, "tuning", VERSION).record(subject, {"choices": choices, "notices": notices})


class Autotuner:
    """Times the usual choice, which has passed the self-test, against those that `asked` leaves open."""

    def __init__(self, job: Job, asked: Options, usual: Options) -> None:
        self._job = job
        self._asked = asked
        self._usual = usual
        # Ranks on different chips must still list the same candidates.
        chips = list(mil.CHIPS.values())
        chip = chips[int(job.largest(chips.index(job.device.chip))[0])]
        self._costs = CostModel(chip, job.budget.bytes_per_weight(usual))
        self._estimates: dict[Options, StepEstimate] = {}
        self.notices: list[str] = []
        self.was_hindered = False
        """Whether a candidate was left out for a reason that may not hold next time."""

    def is_job_too_short(self) -> bool:
        """Says whether compiling other choices' programs would cost more than timing them could save."""
        job, usual = self._job, self._usual
        compiling = sum(functions * compile_seconds(kernel) for kernel, functions in job.structures(usual))
        if compiling <= QUICK_COMPILES:
            return False
        if not job.backward:
            return True
        return compiling > COMPILE_SHARE * self._modelled(usual) * usual.steps / folded_steps(usual)

    def modelled_best(self) -> Options:
        """Gives the quickest sharing of work between host and device that fits in every rank's memory."""
        job, usual = self._job, self._usual
        for options in sorted(sharings(self._asked, usual, job.spec(usual)), key=self._modelled):
            if options == usual or not job.largest(not _fits(job, usual, options))[0]:
                return options
        return usual

    def candidates(self) -> list[Options]:
        """Lists the choices that are worth timing, the most promising first."""
        usual, modelled, trained = self._usual, self._modelled, self._job.spec(self._usual).trains_base
        if trained and usual.weights == "baked":
            return []  # Compiling takes most of such a step, whatever else is chosen.

        shared = sharings(self._asked, usual, self._job.spec(usual))
        best = min(shared, key=modelled)
        # The model is least sure of Accelerate's speed, so the Mac also tries other shares of dW.
        others = [each for each in shared if each != best == each.replace(dw_share=best.dw_share)]
        weights = ("separate", "packed") if trained else ("baked", "separate", "packed")
        laid_out = [
            each.replace(lanes=lane_counts(self._asked, each.weights, self._job.model.config)[-1])
            for each in layouts(self._asked, best, weights)
        ]
        candidates = dict.fromkeys([best, *sorted(others, key=modelled)[:2], *self._shapes(best), *laid_out])
        limit = HOPELESS * modelled(usual)
        return sorted(
            (each for each in candidates if each != usual and modelled(each) <= limit), key=modelled
        )

    def _shapes(self, best: Options) -> list[Options]:
        """Lists variants of `best` for a wide model: other tiles, and weights on the right of products."""
        if len(pieces(Plan(self._job.spec(best)).widest_projection, min(TILES))) == 1:
            return []
        tiles = open_values(self._asked, best, "tile", () if "tiles" in best.avoid else TILES)
        turned = best.replace(avoid=tuple(dict.fromkeys((*best.avoid, "weight-left", "weight-transposed"))))
        return [*(best.replace(tile=tile) for tile in tiles), *([turned] if best.weights != "baked" else [])]

    def winner(self, verifier: Verifier) -> Options:
        # The scale model's output layer is smaller, so the real programs of a leader still have to pass.
        for options in reversed(self._leaders(verifier)[1:]):
            if (problem := failure(self._job, verifier, options)) is None:
                logger.info("the quickest here is %s", as_flags(options))
                return options
            self._pass_over(options, problem)
        return self._usual

    def _leaders(self, verifier: Verifier) -> list[Options]:
        """Gives the usual choice, then each candidate that beat all before it."""
        job, usual = self._job, self._usual
        if not (candidates := self.candidates()):
            return []
        logger.info("timing the plans on this Mac, which is done once for each shape")
        small, began = scale_model(job, usual), self._working_time()
        allowance = job.compile_allowance(usual) // 2
        leaders: dict[Options, float] = {}
        for index, options in enumerate(Phase("Timing", 1 + len(candidates)).over([usual, *candidates])):
            lacks_compiles = (
                job.device.compiles + verifier.compiles_needed(small.structures(options)) > allowance
            )
            lacks_disk = index > 0 and not _has_disk(job, options)
            self.was_hindered |= lacks_disk or (lacks_compiles and job.earlier_compiles > 0)
            skip = (
                (index > 1 and self._working_time() - began > SECONDS_ALLOWED)
                or lacks_compiles
                or lacks_disk
                or (index > 0 and not _fits(job, usual, options))
            )
            if not job.largest(skip)[0]:
                seconds = self._timed(small, verifier, options)
                if not leaders or seconds * MARGIN < min(leaders.values()):
                    leaders[options] = seconds
            elif not leaders:
                break
        return list(leaders)

    def _working_time(self) -> float:
        """Reads a clock that stands still while a failure is waited out, so that one changes no choice."""
        return perf_counter() - self._job.device.seconds_waited

    def _timed(self, small: Job, verifier: Verifier, options: Options) -> float:
        """Gives the seconds of a step of the whole model on the slowest rank; infinite if it fails on any."""
        job, seconds, problem = self._job, math.inf, failure(small, verifier, options)
        if problem is None:
            depth = job.model.config.num_hidden_layers / small.model.config.num_hidden_layers
            # Timing an update would change the weights, so that small part is modelled.
            update = self._estimate(options).phases["update"] if job.backward else 0.0
            try:
                verifier.require(small.structures(options), hold=True)
                seconds = depth * time_pass(small, options) + update
            except Error as error:
                problem = error
                self.was_hindered |= isinstance(error, DeviceError)
        on_any_rank(job, problem)
        if problem is not None:
            self._pass_over(options, problem)
        return job.largest(seconds)[0]

    def _modelled(self, options: Options) -> float:
        if self._job.cache:
            kernels = {kernel for kernel, _ in self._job.structures(options)}
            return sum(self._costs.kernel(kernel).seconds * len(kernel.layers) for kernel in kernels)
        return self._estimate(options).seconds

    def _estimate(self, options: Options) -> StepEstimate:
        if options not in self._estimates:
            spec = self._job.spec(options)
            self._estimates[options] = self._costs.step(spec, options.accum, self._job.vocabulary)
        return self._estimates[options]

    def _pass_over(self, options: Options, problem: Error) -> None:
        if not any(str(problem) in notice for notice in self.notices):
            usual = self._forms(self._usual)
            new = [form.name for form in self._forms(options) if form not in usual]
            forms = f", which adds the forms {', '.join(new)}" if new else ""
            self.notices.append(f"{problem}\nSo auto does not take {as_flags(options)}{forms}")

    def _forms(self, options: Options) -> list[Form]:
        return forms_of(set().union(*(spellings_of(*each) for each in self._job.structures(options))))


def _fits(job: Job, usual: Options, options: Options) -> bool:
    """Says whether these options fit in memory, given that the usual ones do."""
    is_newly_baked = options.weights == "baked" != usual.weights
    if is_newly_baked and baked_bytes(Plan(job.spec(options)).kernels.values()) > MOST_BAKED_BYTES:
        return False
    return job.budget.estimate(options).fits


def _has_disk(job: Job, options: Options) -> bool:
    try:
        require_disk_to_bake(job.device, Plan(job.spec(options)).kernels.values())
    except TransientError:
        return False
    return True


def _subject(job: Job, asked: Options) -> str:
    """Gives the cache's key: everything that the speed of the candidates depends on, but the machine."""
    spec = job.spec(asked)
    fixed = [name for name in CHOICES if not is_auto(asked, name)]
    accum = asked.accum if job.backward else None
    return repr((spec, fixed, accum, job.vocabulary, job.ranks.size, asked.compile_budget))


def _all_ranks_have(job: Job, winner: Options | None) -> bool:
    code = float(zlib.crc32(as_flags(winner).encode())) if winner else -1.0
    most, negated_least = job.largest(code, -code)
    return most == -negated_least >= 0


def scale_model(job: Job, options: Options) -> Job:
    """Gives the job on a few of the model's layers, which is quick to time.

    It only reads the model's arrays. Frozen layers overlap with nothing, so one of them is enough. Streamed
    ones must take turns in their surfaces, so there are two for each set of those.
    """
    model, config, job = job.model, job.model.config, job.with_spare_memory(options)
    frozen_depth = 2 * job.weight_sets if with_defaults(options).weights == "streamed" else 1
    trains_base = job.backward and not options.lora_rank
    depth = min(config.num_hidden_layers, TRAINED_DEPTH if trains_base else frozen_depth)
    while replace(config, num_hidden_layers=depth).network.projections != config.network.projections:
        depth += 1  # so that each kind of projection is there
    words = max(2, (job.vocabulary or config.vocab_size) * depth // config.num_hidden_layers)
    shallow = replace(config, num_hidden_layers=depth, vocab_size=min(words, model.base_config.vocab_size))
    cut = {name: model.parameters[name][: shape[0]] for name, shape in shallow.parameter_shapes().items()}
    if inputs := shallow.network.stem.layer_inputs:
        cut[inputs.table] = np.asarray(cut[inputs.table])[:, : depth * inputs.width]
    copy = Model(shallow, cut)
    add_adapter(copy, options)
    kept = job.kept_layers * depth // config.num_hidden_layers
    return replace(job, model=copy, vocabulary=None, kept_layers=kept)


def time_pass(job: Job, options: Options) -> float:
    """Gives the seconds of the quickest of a few passes, forward and backward where the job has both."""
    model, spec, budget = job.model, job.spec(options), options.compile_budget
    if spec.cache:
        device_model = DeviceModel(model, job.device, Plan(spec), Counters(), budget=budget)
        forward = ForwardPass(device_model, Scales(device_model.plan).output)
        forward.place(Positions(np.arange(spec.tokens), spec.tokens))
        with closing(device_model.programs):
            device_model.prepare()
            return _quickest(forward.schedule.run, device_model)
    gradients = model.trainable().zeros_like().arrays if spec.backward else None
    shape = (spec.step_rows, spec.seq_len + 1)
    batch = Batch(np.random.default_rng(0).integers(model.config.vocab_size, size=shape), None)
    with closing(Executor(model, spec, job.device, gradients, budget=budget)) as executor:
        if spec.backward:
            weights = trial_weights(model.config, batch)
            return _quickest(lambda: executor.backward(batch, lambda _: weights), executor.device_model)
        return _quickest(lambda: executor.logprobs(batch), executor.device_model)


def _quickest(run: Callable[[], object], device_model: DeviceModel) -> float:
    run()  # It stages, finds its scales and wakes the device.
    times = []
    for _ in range(REPEATS):
        device_model.weights.forget_streamed()  # A deep model finds almost none of its layers in place.
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)
