"""Frozen weights that stay as they are stored, and are expanded just before they are used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ane_train.device import Surface
from ane_train.kernels import Sublayer
from ane_train.model.experts import experts_of
from ane_train.model.quantized import Weight
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.schedule import Cost, Schedule
from ane_train.runtime.surfaces import to_float32
from ane_train.support import native

BLOCK_VALUES = 1 << 21
"""The output layer's values in fp32 at once: enough for sgemm's full speed, and within a Mac's L2 cache."""


class WeightStream:
    """Adds to one pass the expansions of its branches' weights. It visits the sublayers in `order`.

    With one set of surfaces for each kind of branch, attention's are filled while the device runs a
    feed-forward branch, and the other way round. With two, a branch's are filled while the same branch of the
    layer before runs, which takes about as long. Those in `held` were the last to run before the pass.
    """

    def __init__(
        self,
        device_model: DeviceModel,
        schedule: Schedule,
        order: Sequence[Sublayer],
        held: Sequence[Sublayer] = (),
    ) -> None:
        self._weights = device_model.weights
        self._schedule = schedule
        self._coming = [(sublayer, self._block(sublayer)) for sublayer in reversed(order)]
        self._held = {surface: name for sublayer in held for surface, name in self._block(sublayer).items()}
        # The other lane is ahead, so only the last one knows that both are done with the branch before.
        self._looks_ahead = device_model.lane == device_model.plan.spec.lanes - 1
        if (reader := self._weights.reader) and device_model.lane == 0:
            layers = list(dict.fromkeys(each.layer for each in order))
            schedule.add("read", partial(reader.expect, layers, all_experts=not device_model.plan.spec.cache))

    def next_branch(self) -> Callable[[], None]:
        """Schedules the staging of the next branch's weights.

        Call it before that branch's first kernel, and call what it gives once that is running.
        """
        sublayer, block = self._coming.pop()
        if missing := self._missing(block):
            self._schedule.add_pause()  # Another lane may still be reading these surfaces.
            self._expand(missing, is_mine=self._looks_ahead)
        elif block:
            # It does nothing, unless a pass was cut short or the pass before was not the expected one.
            self._schedule.add("expand", partial(self._weights.bring, list(block.values())))
        if (
            self._weights.reader
            and not sublayer.plan.spec.cache
            and (experts := experts_of(sublayer.plan.branch))
        ):
            stack = sublayer.parameter_name(next(iter(experts.stacks)))
            self._schedule.add("read", partial(self._weights.stored, stack))
        return partial(self._look_ahead, sublayer, block)

    def _look_ahead(self, running: Sublayer, running_block: dict[Surface, str]) -> None:
        """Expands the next branch, and the next of the running one's kind, if their surfaces are free."""
        needed = set(running_block)
        for distance, (sublayer, block) in enumerate(reversed(self._coming)):
            is_alike = (
                sublayer.plan.branch.name == running.plan.branch.name and sublayer.layer != running.layer
            )
            missing = self._missing(block) if distance == 0 or is_alike else {}
            if missing and needed.isdisjoint(missing):
                if self._looks_ahead:
                    self._expand(missing, is_mine=True)
                self._held |= missing
            if is_alike:
                return
            needed.update(block)

    def _expand(self, block: dict[Surface, str], is_mine: bool) -> None:
        names = list(block.values())
        cost = expansion(sum(self._weights.copies[name][0].region.nbytes for name in names) * is_mine)
        if self._weights.reader:
            self._schedule.add("read", partial(self._weights.wait_for_disk, names))
        self._schedule.add("expand", partial(self._weights.bring, names), cost)
        self._held |= block

    def _missing(self, block: dict[Surface, str]) -> dict[Surface, str]:
        return {surface: name for surface, name in block.items() if self._held.get(surface) != name}

    def _block(self, sublayer: Sublayer) -> dict[Surface, str]:
        names = (sublayer.parameter_name(linear.weight.name) for linear in sublayer.plan.linears)
        weights = self._weights
        return {weights.copies[name][0].region.surface: name for name in names if name in weights.streamed}


def expansion(written: int) -> Cost:
    """Gives the cost of expanding stored weights to `written` bytes."""
    return Cost(expanded=written // 2)


class HostTable:
    """The output layer's rows from `first` on, as the host multiplies them.

    If `streamed`, they pass through one block of fp32 values, so the table is never expanded whole.
    """

    def __init__(self, device_model: DeviceModel, streamed: bool, first: int = 0) -> None:
        config = device_model.plan.spec.config
        self._first = first
        self._block: np.ndarray | None = None
        self.cost = Cost()
        """What expanding the table costs for one product."""
        if streamed and (rows := config.vocab_size - first):
            width = config.hidden_size
            self._block = device_model.memory.full((min(rows, max(1, BLOCK_VALUES // width)), width))
            self.cost = expansion(2 * rows * width)

    def multiply(self, table: Weight, x: np.ndarray, out: np.ndarray) -> None:
        """Computes out = table[first:] @ x."""
        for rows, values in self._blocks(table):
            native.gemm(values, x, out[rows])

    def multiply_back(self, table: Weight, dy: np.ndarray, out: np.ndarray) -> None:
        """Computes out = table[first:].T @ dy."""
        if len(table) <= self._first:
            out.fill(0)
        for rows, values in self._blocks(table):
            native.gemm(values, dy[rows], out, True, False, 1.0, float(rows.start > 0))

    def _blocks(self, table: Weight) -> Iterator[tuple[slice, np.ndarray]]:
        table = table[self._first :]
        if self._block is not None:
            for start in range(0, len(table), len(self._block)):
                stored = table[rows := slice(start, min(start + len(self._block), len(table)))]
                yield rows, to_float32(stored, self._block[: len(stored)])
        elif len(table):
            yield slice(0, len(table)), np.asarray(table)
