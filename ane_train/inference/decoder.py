"""Runs sequences through the model, 32 tokens at a time, and gives the logits of their next tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ane_train.autotune.autotuner import Job, choose
from ane_train.device import Device
from ane_train.inference.slots import History, Slots, as_index
from ane_train.kernels import Operand, Plan, Role
from ane_train.kernels.spec import CHUNK
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.forward import ForwardPass
from ane_train.runtime.host_side import no_states
from ane_train.runtime.scales import FIRST_SLACK, Scales, overflow
from ane_train.runtime.schedule import Counters, interleave
from ane_train.runtime.streaming import HostTable
from ane_train.support import native
from ane_train.support.errors import Error

SMALLEST_CACHE = 128


def cache_size(length: int) -> int:
    """Gives a power of two, so that few requests need programs that the system has not compiled before."""
    return max(SMALLEST_CACHE, 1 << (length - 1).bit_length())


class Decoder:
    """Holds sequences of up to `length` tokens in all. With a `lender` it reads that one's staged weights.

    Its KV cache is a surface for each layer's keys and values, which attention reads in place or in blocks.
    """

    width = CHUNK
    """The most tokens in a pass."""

    def __init__(
        self,
        model: Model,
        options: Options,
        device: Device,
        length: int,
        counters: Counters,
        lender: DeviceModel | None = None,
    ) -> None:
        self.config = model.config
        self._model, self._device, self._counters, self._lender = model, device, counters, lender
        self._options = options.replace(
            batch_size=1, seq_len=CHUNK, dw_share=0.0, classifier_share=0.0, lanes=1
        )
        self.states = no_states()
        """The states of recurrent layers, which the host keeps in fp32."""
        self._build(length)
        self.is_recurrent = model.config.network.is_recurrent
        """Whether some layer sums a sequence up in one state, which can be neither rewound nor shared."""
        self.most_sequences = 1 if self.is_recurrent else CHUNK
        self._first_scales = self.scales.output.to_json()
        self._revision: int | None = None
        """The revision of the weights that made the cache."""
        self.slots = Slots(self.capacity)
        self._largest_outputs = [0.0] * len(self.plan.sublayers)
        """Each branch's largest output since the last reset."""

    @property
    def is_current(self) -> bool:
        """Whether the cache holds what the model would compute now."""
        return self._revision == self._model.revision

    def reset(self) -> None:
        """Empties the cache, and takes up the model's current weights. Earlier sequences leave no trace."""
        self.device_model.prepare()
        for region in self.cache.values():
            region.fill(0)  # A mask does not hide an inf.
        self.scales.output.restore(self._first_scales)
        self.slots, self._largest_outputs = Slots(self.capacity), [0.0] * len(self.plan.sublayers)
        self._revision = self._model.revision

    def spoil(self) -> None:
        """Marks the cache as unusable, since a pass did not end and its slots may hold anything."""
        self._revision = None

    def reserve(self, length: int) -> None:
        """Makes the cache hold at least so many tokens, which may compile. Its sequences stay."""
        if length <= self.capacity:
            return
        held, scales, revision = {}, self.scales.output.to_json(), self._revision
        for (state, layer), region in self.cache.items():
            with region.surface.locked(write=False):
                held[state.name, layer] = region.values.copy()
        self.spoil()
        self.close()
        self._build(length)
        self.slots.grow(self.capacity)
        self.device_model.prepare()
        self.scales.output.restore(scales)
        for (state, layer), region in self.cache.items():
            with region.surface.locked(write=True):
                values = held.pop((state.name, layer))
                region.values[:, : values.shape[1]] = values
        self._revision = revision

    def run(self, parts: Sequence[tuple[History, int]]) -> None:
        """Runs one pass over the last so many tokens of each sequence, which have their slots already."""
        self._forward.tokens[:], positions = self.slots.lay_out(parts)
        self._forward.place(positions)
        scales, may_restart = self.scales.output, any(self._largest_outputs)

        def attempt() -> None:
            nonlocal may_restart
            interleave([self._forward.task(audit=True)])
            if scales.overflowed and may_restart:
                # What overflowed may hide far larger values, so the search starts from the low first scales.
                scales.values[:] = map(min, scales.values, self._first_scales["values"])
                interleave([self._forward.task(audit=True)])
            may_restart = False
            # Scales fit all tokens so far, as in training; fitted to one token they would never rest.
            for number, largest in enumerate(self._largest_outputs):
                scales.see(number, largest * scales.values[number])

        try:
            self.scales.fit_outputs(attempt, FIRST_SLACK)
        except BaseException:
            self.device_model.programs.drain()
            raise
        self.note_outputs([peak / scale for peak, scale in zip(scales.peaks, scales.values, strict=True)])

    def logits(self, columns: Sequence[int]) -> np.ndarray:
        """Gives the logits that follow these columns of the last pass, [columns, vocabulary]."""
        with self._counters.timed("classifier"):
            weights, head = self.device_model.weights, self.config.network.lm_head
            table = weights.stored(head.table) if self.plan.spec.streams else weights.on_host(head.table)
            logits = np.empty((head.outputs, len(columns)), np.float32)
            features = self._forward.features.take(columns, axis=1) * np.float32(head.scale)
            self._host_table.multiply(table, features, logits)
            if trained := weights.token_rows(head.table):
                logits[trained.ids] = trained.values @ features
            if not np.isfinite(logits).all():
                raise Error("the logits are not finite, so the model's weights have diverged")
            if cap := head.cap:
                logits = cap * np.tanh(logits / cap)
            return np.ascontiguousarray(logits.T)

    def store(self, history: History, state: Operand, layer: int, values: np.ndarray) -> None:
        """Takes the fp32 keys or values, [channels, positions], of a sequence that was run elsewhere."""
        halves, region = np.empty(values.shape, np.float16), self.cache[state, layer]
        if native.stage(values, halves, 1.0, False) >= state.limit:
            raise overflow(layer)
        with region.surface.locked(write=True):
            region.values[:, as_index(history.slots)] = halves

    def note_outputs(self, largest: Sequence[float]) -> None:
        """Takes each branch's largest output for some tokens, which later scales must leave room for."""
        self._largest_outputs = list(map(max, self._largest_outputs, largest))

    def close(self) -> None:
        self.device_model.programs.close()

    def _build(self, length: int) -> None:
        capacity = cache_size(length)
        job = Job(self._model, self._device, backward=False, cache=capacity)
        chosen = choose(job, self._options)
        self.plan = Plan((job if self._lender else job.with_spare_memory(chosen)).spec(chosen))
        self.device_model = DeviceModel(
            self._model,
            self._device,
            self.plan,
            self._counters,
            budget=self._options.compile_budget,
            lender=self._lender,
        )
        self.device_model.host.states = self.states
        self.capacity = capacity
        self.cache = {
            place: self.device_model.workspace.home(*place) for place in self.plan.operands(Role.STATE)
        }
        self.scales = Scales(self.plan)
        self._host_table = HostTable(self.device_model, self.plan.spec.streams)
        self._forward = ForwardPass(self.device_model, self.scales.output)
