"""Runs a sequence through the model a chunk at a time, and gives the logits of the next token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ane_train import native
from ane_train.device import Device
from ane_train.errors import Error
from ane_train.kernels import Operand, Plan, Positions, Role
from ane_train.kernels.spec import CHUNK
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.levels import FIRST_SLACK, Scales, overflow
from ane_train.runtime.pipeline import Pipeline
from ane_train.runtime.schedule import Counters, take_turns
from ane_train.tuning.autotuner import Job, choose

LONGEST_SEQUENCE = 2048
SMALLEST_CACHE = 128


class Decoder:
    """Holds one sequence of up to `length` tokens. With a `lender` it reads that pipeline's staged weights.

    Its KV cache is a surface for each layer's keys and values, which attention reads in place.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        device: Device,
        length: int,
        counters: Counters,
        lender: Pipeline | None = None,
    ) -> None:
        # A power of two, so that few requests need programs that the system has not compiled before.
        self.capacity = max(SMALLEST_CACHE, 1 << (length - 1).bit_length())
        self.length = 0
        """The positions that the cache holds."""
        job = Job(model, device, backward=False, cache=self.capacity)
        options = options.replace(batch_size=1, seq_len=CHUNK, dw_share=0.0, classifier_share=0.0, lanes=1)
        self.plan = Plan(job.spec(choose(job, options)))
        self.pipeline = Pipeline(
            model, device, self.plan, counters, budget=options.compile_budget, lender=lender
        )
        self.cache = {place: self.pipeline.workspace.home(*place) for place in self.plan.operands(Role.STATE)}
        self.scales = Scales(self.plan)
        self._first_scales = self.scales.output.to_json()
        self._largest_outputs = [0.0] * len(self.plan.sites)
        """Of each branch, over the sequence so far."""
        self._forward = ForwardPass(self.pipeline, self.scales.output)

    def reset(self) -> None:
        """Starts an empty sequence on the model's current weights. Earlier sequences leave no trace."""
        self.pipeline.prepare()
        for region in self.cache.values():
            region.fill(0)  # A mask does not hide an inf.
        self.scales.output.restore(self._first_scales)
        self.skip(0, [0.0] * len(self.plan.sites))

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Adds one or more tokens to the sequence, and gives the logits that follow the last."""
        if not 0 < len(tokens) <= self.capacity - self.length:
            raise Error(f"cannot add {len(tokens)} tokens to {self.length} of {self.capacity}")
        try:
            for start in range(0, len(tokens), CHUNK):
                self._run_chunk(tokens[start : start + CHUNK])
        except BaseException:
            self.pipeline.programs.drain()
            raise
        with self.pipeline.counters.timed("classifier"):
            return self._logits()

    def store(self, state: Operand, layer: int, values: np.ndarray) -> None:
        """Takes the fp32 keys or values, [channels, positions], of a beginning that was run elsewhere."""
        if self.cache[state, layer].crop(*values.shape).write(values) >= state.limit:
            raise overflow(layer)

    def skip(self, length: int, largest_outputs: list[float]) -> None:
        """Goes on from `length` positions that `store` has put in the cache."""
        self.length, self._largest_outputs = length, largest_outputs

    def close(self) -> None:
        self.pipeline.programs.close()

    def _run_chunk(self, tokens: Sequence[int]) -> None:
        # Spare columns repeat the last token at its own position, so they hold no values of their own.
        columns, scales = np.minimum(np.arange(CHUNK), len(tokens) - 1), self.scales.output
        self._forward.tokens[:] = np.asarray(tokens)[columns]
        self._forward.place(Positions(self.length + columns, len(tokens)))
        is_first_try = True

        def run() -> None:
            nonlocal is_first_try
            take_turns([self._forward.turns(audit=True)])
            if scales.overflowed and self.length and is_first_try:
                # What overflowed may hide far larger values, so the search starts from the low first scales.
                scales.values[:] = map(min, scales.values, self._first_scales["values"])
                take_turns([self._forward.turns(audit=True)])
            is_first_try = False
            # Scales fit the whole sequence so far, as in training; fitted to one token they would never rest.
            for site, largest in enumerate(self._largest_outputs):
                scales.see(site, largest * scales.values[site])

        self.scales.fit_outputs(run, FIRST_SLACK)
        largest = [peak / scale for peak, scale in zip(scales.peaks, scales.values, strict=True)]
        self.skip(self.length + len(tokens), largest)

    def _logits(self) -> np.ndarray:
        table = self.pipeline.weights.on_host(self.plan.spec.config.classifier_name)
        logits = np.empty((len(table), 1), np.float32)
        native.gemm(table, self._forward.features[:, -1:].copy(), logits)
        if not np.isfinite(logits).all():
            raise Error("the logits are not finite, so the model's weights have diverged")
        return logits[:, 0]
