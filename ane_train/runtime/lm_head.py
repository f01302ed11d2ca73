"""The output layer, for the targets that count, a chunk of them at a time. The softmax is on the host."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from ane_train.data.batch import SoftTargets
from ane_train.kernels import Operand
from ane_train.model import network
from ane_train.model.quantized import Weight, expand
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.head import Head, HeadPass
from ane_train.runtime.programs import Call, Programs
from ane_train.runtime.schedule import Cost, Schedule, Task, conversion
from ane_train.runtime.soft_targets import Divergence
from ane_train.runtime.streaming import HostTable, expansion
from ane_train.runtime.surfaces import Locks, Region, Workspace, to_float32
from ane_train.runtime.token_rows import Block, TrainedLogits
from ane_train.runtime.weight_gradients import GradientWork, Product, QueueSlot
from ane_train.support import native
from ane_train.support.errors import Error


class LmHead(Head):
    """The language model's head. `vocabulary`, if given, lists the only ids that enter the softmax."""

    description: network.Head
    table: Weight
    programs: Programs

    def __init__(self, device_model: DeviceModel, vocabulary: np.ndarray | None) -> None:
        super().__init__(device_model, vocabulary)
        config, self.plan = device_model.plan.spec.config, device_model.plan.lm_head
        kernels = self.plan.kernels.values()
        if (temperature := device_model.plan.spec.temperature) != 1:
            scale, cap = self.description.scale / temperature, self.description.cap
            self.description = replace(self.description, scale=scale, cap=cap and cap / temperature)
        self.name = self.description.table
        self.programs = Programs(
            device_model.device, kernels, device_model.model, device_model.counters, None
        )
        self.streams = device_model.plan.spec.streams and vocabulary is None
        """Whether the table stays as it is stored. Each lane then has two surfaces for its chunks."""
        self.workspace = Workspace(device_model.device, kernels, owner=self._owner)
        self.staged = [] if self.streams else self.table_regions(self.workspace)
        self._revision: int | None = None
        if vocabulary is not None:
            self._row_of = np.full(config.vocab_size, -1, np.int32)
            self._row_of[vocabulary] = np.arange(len(vocabulary))
            self._compact, self._d_compact = (
                device_model.memory.full((len(vocabulary), config.hidden_size)) for _ in range(2)
            )

    def lane(
        self, features: np.ndarray, work: GradientWork | None, d_features: np.ndarray | None
    ) -> HeadPass:
        return LmHeadPass(self, features, work, d_features)

    def table_regions(self, workspace: Workspace) -> list[Region]:
        width = self.device_model.plan.spec.config.hidden_size
        return [
            workspace.home(self.plan.table, index).crop(chunk.stop - chunk.start, width)
            for index, chunk in enumerate(self.plan.chunks)
        ]

    def stage(self, index: int, region: Region) -> None:
        """Writes one of the device's chunks of the table to a region, in fp16."""
        if not len(rows := self.table[self.plan.chunks[index]]):
            return  # It has only new tokens, whose rows are the adapter's.
        with region.surface.locked(write=True):
            expand(rows, region.values[: len(rows)])
        self.device_model.counters.weight_bytes += region.nbytes

    def prepare(self) -> None:
        device_model = self.device_model
        self.programs.load()
        if self._revision == device_model.model.revision:
            return
        with device_model.counters.timed("staging"):
            weights = device_model.weights
            if self._vocabulary is not None:
                stored = weights.stored(self.name)
                self.table = to_float32(stored[np.minimum(self._vocabulary, len(stored) - 1)], self._compact)
            else:
                self.table = weights.stored(self.name) if self.streams else weights.on_host(self.name)
            for index, region in enumerate(self.staged):
                self.stage(index, region)
        self._revision = device_model.model.revision

    def mark_frozen(self, before: int) -> None:
        if self._revision == before:
            self._revision = self.device_model.model.revision

    def rows_of(self, targets: np.ndarray) -> np.ndarray:
        """Gives each target's row in the table, which differs from its id if the vocabulary is compact."""
        if self._vocabulary is None:
            return targets
        rows = self._row_of[targets]
        if rows.size and rows.min() < 0:
            raise Error(f"token {targets[rows.argmin()]} is a target, but is not in the compact vocabulary")
        return rows

    def trained_logits(self) -> TrainedLogits | None:
        """Gives the part of one product with the table that the adapter's rows take, if it has any."""
        if not (trained := self.device_model.weights.token_rows(self.name)):
            return None
        places = trained.ids if self._vocabulary is None else self._row_of[trained.ids]
        return TrainedLogits(trained, places)

    def accumulator(self, work: GradientWork) -> np.ndarray | None:
        """Gives the array to which a pass adds the gradient of `table`, if that is trained."""
        if self.name not in work.gradients:
            return None
        return work.gradients[self.name] if self._vocabulary is None else self._d_compact

    def complete(self, work: GradientWork) -> None:
        """Moves a compact vocabulary's gradient to its own rows, once its products are done."""
        if self._vocabulary is not None and self.name in work.gradients:
            work.gradients[self.name][self._vocabulary] += self._d_compact
            self._d_compact.fill(0)

    def discard(self) -> None:
        self.programs.drain()
        if self._vocabulary is not None:
            self._d_compact.fill(0)

    def close(self) -> None:
        self.programs.close()

    def _owner(self, operand: Operand, chunk: int) -> int:
        return chunk % 2 if self.streams and operand == self.plan.table else chunk


class LmHeadPass(HeadPass):
    """Takes one lane's features to its targets' log-probabilities, and with `work` back to `d_features`.

    The columns that count are gathered side by side first, so masked ones cost nothing.
    """

    def __init__(
        self,
        lm_head: LmHead,
        features: np.ndarray,
        work: GradientWork | None = None,
        d_features: np.ndarray | None = None,
    ) -> None:
        plan, device_model, tokens = lm_head.plan, lm_head.device_model, features.shape[1]
        self._lm_head, self._plan, self._work = lm_head, plan, work
        self._all_features, self._all_d_features = features, d_features
        self._gathered, self._d_gathered = device_model.stream(), device_model.stream() if work else None
        self._features, self._d_features = features, d_features
        self._targets = device_model.memory.full((tokens,), dtype=np.int32)
        self._weights, self._logprobs = (device_model.memory.full((tokens,)) for _ in range(2))
        self._count = tokens
        self._trained: TrainedLogits | None = None
        self._workspace = lm_head.workspace.another_lane()
        self._streamed = lm_head.table_regions(self._workspace) if lm_head.streams else []
        self._host_table = HostTable(device_model, lm_head.streams, plan.device_rows)
        self._calls = {
            name: [lm_head.programs.call(kernel, i, *self._workspace.ports(kernel, i)) for i in kernel.layers]
            for name, kernel in plan.kernels.items()
        }
        spans = [slice(start, min(start + plan.tokens, tokens)) for start in range(0, tokens, plan.tokens)]
        self._d_table = lm_head.accumulator(work) if work else None
        # With two, the queue reads one chunk's gradient while the next chunk's logits are made.
        buffers = 2 if self._d_table is not None and len(spans) > 1 else 1
        rows = plan.vocabulary - plan.device_rows * (self._d_table is None)
        self._logits = [device_model.memory.full((rows, plan.tokens)) for _ in range(buffers)]
        self._slots = [QueueSlot(work.queue) for _ in range(buffers)] if work else []
        if work:
            work.table_slots.extend(self._slots)
        self._spans = spans
        self._schedules: dict[tuple[int, bool, bool], Schedule] = {}
        self._teacher_features = self._teacher_logits = np.zeros((0, 0), np.float32)

    def task(self, targets: np.ndarray, weights: np.ndarray, outputs: np.ndarray, gradient: bool) -> Task:
        columns = np.flatnonzero(weights)
        self._count = count = len(columns)
        self._trained = self._lm_head.trained_logits()
        scale = np.float32(self._lm_head.description.scale)  # It scales the features, which are fewer.
        gathers = count < len(weights) or scale != 1
        self._targets[:count], self._weights[:count] = (
            self._lm_head.rows_of(targets[columns]),
            weights[columns],
        )
        self._features, self._d_features = self._all_features, self._all_d_features
        if gathers:
            self._features, self._d_features = self._gathered, self._d_gathered
            np.multiply(self._all_features[:, columns], scale, out=self._gathered[:, :count])
        if self.soft_targets:
            self._gather_soft_targets(self.soft_targets, columns)
        for index in range(-(-count // self._plan.tokens)):
            yield from self.schedule(index, gradient).task()
        outputs.fill(0)
        outputs[columns] = self._logprobs[:count]
        if gradient and gathers:
            assert self._all_d_features is not None and self._d_gathered is not None
            self._all_d_features.fill(0)
            self._all_d_features[:, columns] = scale * self._d_gathered[:, :count]

    def schedules(self, gradient: bool) -> list[Schedule]:
        return [self.schedule(index, gradient) for index in range(len(self._spans))]

    def schedule(self, index: int, gradient: bool) -> Schedule:
        if (key := (index, gradient, bool(self.soft_targets))) not in self._schedules:
            self._schedules[key] = self._build(index, gradient)
        return self._schedules[key]

    def _gather_soft_targets(self, soft_targets: SoftTargets, columns: np.ndarray) -> None:
        device_model = self._lm_head.device_model
        self._teacher_features = soft_targets.features[np.divmod(columns, device_model.plan.spec.row_length)]
        if len(self._teacher_logits) != soft_targets.head.outputs:
            self._teacher_logits = device_model.memory.full((soft_targets.head.outputs, self._plan.tokens))

    def _build(self, index: int, gradient: bool) -> Schedule:
        plan, span, schedule = self._plan, self._spans[index], Schedule(self._lm_head.device_model.counters)
        add, buffer = partial(schedule.add, "classifier"), index % len(self._logits)
        width, tokens, logits = len(self._all_features), span.stop - span.start, self._logits[buffer]
        on_host = self._host_table.cost._replace(
            flops=2 * (plan.vocabulary - plan.device_rows) * width * tokens
        )

        def dispatch(calls: list[Call]) -> None:
            for chunk, call in enumerate(calls):
                if self._streamed:
                    finish(calls[chunk - 2 : chunk - 1] if chunk > 1 else [])  # It reads the same surface.
                    region = self._streamed[chunk]
                    schedule.add(
                        "expand", partial(self._lm_head.stage, chunk, region), expansion(region.nbytes)
                    )
                add(call.start, starts=call, on_device=True)

        def finish(calls: list[Call]) -> None:
            if calls:
                add(partial(self._lm_head.programs.finish, calls), awaits=calls, on_device=True)

        if self._slots:
            add(self._slots[buffer].wait, awaits=[self._slots[buffer]])
        if plan.chunks:
            add(partial(self._write_features, span), conversion(2 * width * tokens))
        dispatch(forward := self._calls.get("classifier", []))
        add(partial(self._multiply, span, logits), on_host)
        if self.soft_targets:
            schedule.add("teacher", partial(self._multiply_teacher, span))
        finish(forward[-2:] if self._streamed else forward)
        staged = 2 * plan.device_rows * tokens * (2 if gradient else 1)
        cost = Cost(staged, moved=staged, exponentials=plan.vocabulary * tokens)
        add(partial(self._softmax, span, logits, gradient), cost)
        if not gradient:
            return schedule
        dispatch(backward := self._calls.get("classifier_backward", []))
        add(partial(self._multiply_back, span, logits), on_host)
        finish(backward[-2:] if self._streamed else backward)
        add(
            partial(self._add_device_gradients, span),
            conversion(2 * width * tokens * len(backward), adding=True),
        )
        if self._d_table is not None:
            queued = Cost(flops=2 * plan.vocabulary * width * tokens)
            add(partial(self._queue_table_gradient, span, buffer), queued, starts=self._slots[buffer])
        return schedule

    def _used(self, span: slice) -> tuple[slice, int]:
        """Gives the part of a chunk that holds targets, and its width."""
        stop = min(span.stop, self._count)
        return slice(span.start, stop), stop - span.start

    def _regions(self, operand: Operand, columns: int) -> list[Region]:
        """Gives an operand's region in each of the device's chunks of the vocabulary."""
        homes = (self._workspace.home(operand, index) for index in range(len(self._plan.chunks)))
        return [home.crop(len(home.values), columns) for home in homes]

    def _host_part(self, logits: np.ndarray, columns: int) -> np.ndarray:
        """Gives the logits of the rows that the host multiplies."""
        return logits[len(logits) - (self._plan.vocabulary - self._plan.device_rows) :, :columns]

    def _write_features(self, span: slice) -> None:
        used, columns = self._used(span)
        self._regions(self._plan.features, columns)[0].write(self._features[:, used])

    def _multiply(self, span: slice, logits: np.ndarray) -> None:
        used, columns = self._used(span)
        self._host_table.multiply(
            self._lm_head.table, self._features[:, used], self._host_part(logits, columns)
        )

    def _multiply_teacher(self, span: slice) -> None:
        assert self.soft_targets
        used, columns = self._used(span)
        self.soft_targets.head.multiply(self._teacher_features[used], self._teacher_logits[:, :columns])

    def _softmax(self, span: slice, logits: np.ndarray, gradient: bool) -> None:
        """Takes the softmax, and its gradient, in one pass over the device's logits and the host's."""
        (used, columns), plan = self._used(span), self._plan
        blocks: list[Block] = []
        results = self._regions(plan.logits, columns)
        gradients = self._regions(plan.logits.gradient(), columns) if gradient else []
        with Locks(results, gradients + results if self._trained else gradients):
            for index, chunk in enumerate(plan.chunks):
                rows = chunk.stop - chunk.start
                halves = gradients[index].values[:rows] if gradient else None
                floats = logits[chunk, :columns] if gradient and self._d_table is not None else None
                blocks.append((results[index].values[:rows], halves, floats))
            if len(own := self._host_part(logits, columns)):
                blocks.append((own, None, own if gradient else None))
            scale = self._work.scales.loss.values[-1] if self._work else 1.0
            targets, weights, logprobs = self._targets[used], self._weights[used], self._logprobs[used]
            cap = self._lm_head.description.cap
            if self._trained:
                self._trained.replace(blocks, self._features[:, used])
            if self.soft_targets:
                divergence = Divergence(
                    blocks, cap, self.soft_targets.head, self._teacher_logits[:, :columns]
                )
                logprobs[:] = -divergence.values
                peak = divergence.write_gradient(weights, scale) if gradient else 0.0
            else:
                _, peak = native.cross_entropy_blocks(blocks, targets, weights, scale, logprobs, cap)
            if self._trained and gradient:
                self._trained.take_gradient(blocks, scale)
        if gradient and self._work:
            self._work.scales.loss.see(-1, peak)

    def _multiply_back(self, span: slice, logits: np.ndarray) -> None:
        assert self._d_features is not None
        used, columns = self._used(span)
        d_logits = self._host_part(logits, columns)
        self._host_table.multiply_back(self._lm_head.table, d_logits, self._d_features[:, used])
        if self._trained and self._work:
            self._trained.backward(self._features[:, used], self._d_features[:, used], self._work.gradients)

    def _add_device_gradients(self, span: slice) -> None:
        assert self._work and self._d_features is not None
        (used, columns), scales = self._used(span), self._work.scales.loss
        total = self._d_features[:, used]
        for region in self._regions(self._plan.features.gradient(), columns):
            scales.see(-1, region.read(total, 1 / scales.values[-1], total))

    def _queue_table_gradient(self, span: slice, buffer: int) -> None:
        assert self._d_table is not None
        used, columns = self._used(span)
        d_logits, features = self._logits[buffer][:, :columns], self._features[:, used]
        self._slots[buffer].submit([Product(d_logits, features, self._d_table, False, True, 1.0, 1.0)])
