"""Runs a sequence through the model a chunk at a time, and gives the logits of the next token."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from ane_train import native
from ane_train.device import Device
from ane_train.errors import Error
from ane_train.inference.cache import KVCache, overflow
from ane_train.kernels import ATTENTION, FFN, Kernel, Recipe
from ane_train.kernels.decode import DecodePlan, position_inputs
from ane_train.mil.ir import ALIGNMENT
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runtime import Counters, Dispatcher, ForwardPass, Pipeline, Region, Schedule, output_gains
from ane_train.runtime.classifier import classifier_name
from ane_train.runtime.executor import FIRST_SLACK, MOST_TRIES
from ane_train.runtime.forward import block_site
from ane_train.runtime.levels import ALARM
from ane_train.tuning.autotuner import choose
from ane_train.tuning.choices import make_recipe

CHUNK = ALIGNMENT
"""Columns in every pass. It is the narrowest that a port may be, so one new token costs no less."""

LONGEST_SEQUENCE = 2048
SMALLEST_CACHE = 128


def capacity_for(length: int) -> int:
    """A power of two, so that few requests need programs that the system has not compiled before."""
    return max(SMALLEST_CACHE, 1 << (length - 1).bit_length())


def _decode_plan(recipe: Recipe, length: int) -> DecodePlan:
    """Norms stay on the host: it has to write the chunk anyway, and there they suit every model."""
    return DecodePlan(dataclasses.replace(recipe, norm_on_device=False), capacity_for(length))


def choose_plan(model: Model, options: Options, device: Device, length: int) -> DecodePlan:
    """Settles each `auto` as training does: on a Neural Engine, by the self-test and by timing."""
    options = options.replace(batch_size=1, seq_len=CHUNK, dw_share=0.0, classifier_share=0.0, lanes=1)

    def kernels(recipe: Recipe) -> list[Kernel]:
        return list(_decode_plan(recipe, length).kernels.values())

    chosen = choose(model, options, device, backward=False, kernels=kernels)
    return _decode_plan(make_recipe(model.config, chosen, backward=False), length)


class Decoder:
    """Holds one sequence. With a `lender` it reads that pipeline's staged weights."""

    def __init__(
        self,
        model: Model,
        plan: DecodePlan,
        device: Device,
        counters: Counters,
        *,
        budget: int | None = None,
        lender: Pipeline | None = None,
    ) -> None:
        layers = model.config.num_hidden_layers
        self.plan = plan
        self.pipeline = Pipeline(model, device, plan.kernels.values(), counters, budget=budget, lender=lender)
        self.cache = KVCache(self.pipeline.workspace, layers)
        self.gains = output_gains(layers)
        self._first_gains = self.gains.to_json()
        self._largest_outputs = [0.0] * len(self.gains.values)
        """Of each block, over the sequence so far."""
        self._count = 0
        self._forward = ForwardPass(self.pipeline, plan.recipe, plan.forward, self.gains, self._after_kernel)
        self._position_regions = {
            name: self._homes(name) for name in position_inputs(model.config, np.arange(CHUNK), plan.capacity)
        }

    def reset(self) -> None:
        """Starts an empty sequence on the model's current weights. Earlier sequences leave no trace."""
        self.pipeline.prepare()
        self.cache.clear()
        self.gains.restore(self._first_gains)
        self._largest_outputs = [0.0] * len(self.gains.values)

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Adds one or more tokens to the sequence, and gives the logits that follow the last."""
        if not 0 < len(tokens) <= self.plan.capacity - self.cache.length:
            raise Error(f"cannot add {len(tokens)} tokens to {self.cache.length} of {self.plan.capacity}")
        try:
            for start in range(0, len(tokens), CHUNK):
                self._lay_out(tokens[start : start + CHUNK])
                self._run_until_gains_fit()
                self.cache.length += self._count
        except BaseException:
            self.pipeline.programs.drain()
            raise
        with self.pipeline.counters.timed("classifier"):
            return self._logits()

    def skip(self, length: int, largest_outputs: list[float]) -> None:
        """Goes on from `length` positions that something else has put in the cache."""
        self.cache.length, self._largest_outputs = length, largest_outputs

    def close(self) -> None:
        self.pipeline.programs.close()

    def _homes(self, name: str) -> list[Region]:
        """One region for all layers, or one for each where it is packed beside their weights."""
        layers = range(self.plan.recipe.config.num_hidden_layers)
        regions = (self.pipeline.workspace.home(name, layer) for layer in layers)
        return list({id(region.surface): region for region in regions}.values())

    def _after_kernel(self, kernel: Kernel, layer: int, dispatcher: Dispatcher, schedule: Schedule) -> None:
        if kernel is self.plan.qkv:
            dispatcher.finish()
            schedule.add("staging", partial(self._cache_chunk, layer))
        elif kernel is self.plan.ffn:
            # An overflow here reaches M3's output as zeros.
            hidden, site = self.pipeline.workspace.home("hidden", layer), block_site(layer, FFN)
            dispatcher.finish()
            schedule.add("staging", lambda: self.gains.see(site, hidden.peak() / 4), hidden.nbytes)

    def _cache_chunk(self, layer: int) -> None:
        if not self.cache.copy_chunk(layer, self._count):
            self.gains.see(block_site(layer, ATTENTION), math.inf)

    def _lay_out(self, tokens: Sequence[int]) -> None:
        """Spare columns repeat the last token at its own position, so they hold no values of their own."""
        self._count = len(tokens)
        columns = np.minimum(np.arange(CHUNK), self._count - 1)
        self._forward.tokens[:] = np.asarray(tokens)[columns]
        inputs = position_inputs(self.plan.recipe.config, self.cache.length + columns, self.plan.capacity)
        for name, values in inputs.items():
            for region in self._position_regions[name]:
                region.write(values)

    def _run_until_gains_fit(self) -> None:
        """Gains fit the whole sequence so far, as in training; fitted to one token they would never rest."""
        gains = self.gains
        for tries_left in reversed(range(MOST_TRIES)):
            self._forward.run()
            if gains.overflowed and self.cache.length and tries_left == MOST_TRIES - 1:
                # What overflowed may hide far larger values, so the search starts from the low first gains.
                gains.values[:] = map(min, gains.values, self._first_gains["values"])
                continue
            for site, largest in enumerate(self._largest_outputs):
                gains.see(site, largest * gains.values[site])
            if not (tries_left and gains.centre(FIRST_SLACK)):
                break
        if gains.overflowed:
            raise overflow(next(site for site, peak in enumerate(gains.peaks) if peak >= ALARM) // 2)
        self._largest_outputs = [peak / gain for peak, gain in zip(gains.peaks, gains.values, strict=True)]

    def _logits(self) -> np.ndarray:
        table = self.pipeline.weights.on_host(classifier_name(self.plan.recipe))
        logits = np.empty((len(table), 1), np.float32)
        native.gemm(table, self._forward.features[:, -1:].copy(), logits)
        if not np.isfinite(logits).all():
            raise Error("the logits are not finite, so the model's weights have diverged")
        return logits[:, 0]
