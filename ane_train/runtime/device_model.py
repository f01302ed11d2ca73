"""A model on a device: its programs, surfaces and staged weights, and the means to schedule dispatches."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from ane_train.device import Device
from ane_train.device.base import aligned_zeros
from ane_train.kernels import HostFragment, HostWork, Kernel, Operand, Plan, Positions, Role, Sublayer
from ane_train.kernels.ops.blocked_attention import AttentionSweep, BlockedAttention
from ane_train.kernels.ops.experts import Experts, ExpertSweep
from ane_train.model import Model
from ane_train.runtime.blocked_attention import BlockRunner
from ane_train.runtime.expert_slots import SlotRunner
from ane_train.runtime.experts import ExpertRunner
from ane_train.runtime.host_side import BranchHost, HostSide
from ane_train.runtime.norms import HostNorm
from ane_train.runtime.programs import Call, Programs
from ane_train.runtime.routed_experts import RoutedExperts
from ane_train.runtime.scales import DynamicScales
from ane_train.runtime.schedule import Cost, Counters, Schedule
from ane_train.runtime.surfaces import Locks, Region, StagedWeights, Workspace, owner_in


class HostMemory:
    """Allocates the passes' arrays, so that a dry run can count them instead."""

    def full(self, shape: tuple[int, ...], value: float = 0, dtype: type = np.float32) -> np.ndarray:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        array: np.ndarray = aligned_zeros(nbytes).view(dtype).reshape(shape)
        if value:
            array.fill(value)
        return array


class DeviceModel:
    """The layers' programs, surfaces and staged weights.

    With a `lender`, it reads that one's staged weights. Both must be `separate`, or both `streamed`.
    """

    def __init__(
        self,
        model: Model,
        device: Device,
        plan: Plan,
        counters: Counters,
        *,
        budget: int | None = None,
        lender: DeviceModel | None = None,
        memory: HostMemory | None = None,
    ) -> None:
        self.model = model
        self.device = device
        self.plan = plan
        self.counters = counters
        self.memory = memory or HostMemory()
        self.positions = Positions(np.zeros(0, np.int64), 0)
        """The positions of the running pass, for the work that the host does between kernels."""
        kernels = list(plan.kernels.values())
        self.programs = Programs(device, kernels, model, counters, budget)
        # Borrowed weights are wherever their lender puts them.
        self.weight_sets: int = lender.weight_sets if lender else plan.spec.weight_sets
        owner = owner_in(plan.spec, self.weight_sets)
        self.workspace: Workspace = Workspace(
            device, plan.branch_kernels, lender.workspace if lender else None, owner
        )
        self.weights: StagedWeights = (
            lender.weights if lender else StagedWeights(model, plan.spec, self.workspace, counters)
        )
        self.host = self._new_host_side()
        self.lane = 0
        self._block_runners: dict[BlockedAttention, BlockRunner] = {}
        self._expert_runners: dict[Experts, ExpertRunner] = {}
        self._lender = lender
        self._staged_revision: int | None = None
        self._baked_revision: int | None = None

    def norm_before(self, number: int) -> HostNorm:
        """Gives the norm that a branch follows, or with the number after the last that of the features."""
        network, sublayers = self.plan.spec.config.network, self.plan.sublayers
        if number and (norm := sublayers[number - 1].plan.branch.sum_norm):
            return self.host.norm(norm, sublayers[number - 1])
        norm = network.head.norm if number else network.stem.norm
        assert norm
        return self.host.norm(norm)

    def stream(self) -> np.ndarray:
        """Gives a new fp32 array with the shape of the residual stream, [width, tokens]."""
        return self.memory.full((self.plan.spec.config.hidden_size, self.plan.spec.tokens))

    def another_lane(self) -> DeviceModel:
        """Gives the same programs and weights, with activations of its own.

        Preparing this one serves both.
        """
        lane = copy.copy(self)
        lane.workspace, lane.lane = self.workspace.another_lane(), self.lane + 1
        lane._block_runners, lane._expert_runners = {}, {}
        lane.host = self._new_host_side()
        return lane

    def block_runner(self, op: BlockedAttention) -> BlockRunner:
        if op not in self._block_runners:
            self._block_runners[op] = BlockRunner(
                op, self.device, self.programs, self.memory.full, self.counters
            )
        return self._block_runners[op]

    def expert_runner(self, op: Experts) -> ExpertRunner:
        if op not in self._expert_runners:
            slots = SlotRunner(op.programs, self.device, self.programs, self.counters)
            routed = RoutedExperts(op, slots, self.host, self.counters)
            self._expert_runners[op] = ExpertRunner(op, routed, self.host, self.memory.full)
        return self._expert_runners[op]

    def prepare(self) -> None:
        """Brings staged and baked weights up to the model's revision."""
        revision, stager = self.model.revision, self._lender or self
        if stager._staged_revision != revision:
            with self.counters.timed("staging"):
                self.weights.refresh()
            stager._staged_revision = revision
        if self._baked_revision != revision:
            self.programs.drop_baked()
            self._baked_revision = revision
        self.programs.load()

    def mark_updated(self, baked_too: bool) -> None:
        """Notes that an optimizer has changed the model, and has restaged what it changed."""
        self.model.mark_updated()
        self._staged_revision = self.model.revision
        if not baked_too:
            self._baked_revision = self.model.revision

    def _new_host_side(self) -> HostSide:
        return HostSide(self.plan.spec.config.network, self.weights, self.plan.spec.tokens, self.memory.full)


class Dispatcher:
    """Adds one branch's work to a schedule. Host actions added before `finish` run beside them.

    So do those that `meanwhile` adds, which is called before the first wait. Recomputation `is_repeat`.
    """

    def __init__(
        self,
        device_model: DeviceModel,
        schedule: Schedule,
        sublayer: Sublayer,
        meanwhile: Callable[[], None] | None = None,
        is_repeat: bool = False,
    ) -> None:
        self._meanwhile, self._is_repeat = meanwhile, is_repeat
        self._owes_turn = False
        self._device_model = device_model
        self._schedule = schedule
        self._sublayer, self._layer = sublayer, sublayer.layer
        self._running: list[Call] = []
        self._written: list[Operand] = []

    def start(self, order: Iterable[Kernel | HostWork]) -> None:
        for work in order:
            work.schedule(self)

    def finish(self) -> None:
        if running := self._running:
            if meanwhile := self._meanwhile:
                self._meanwhile = None
                meanwhile()
            finish = partial(self._device_model.programs.finish, running)
            self._schedule.add("device", finish, awaits=running, on_device=True)
            self._running = []
        elif self._owes_turn:
            self._schedule.add_pause()
        self._owes_turn = False

    def audit(self, scales: DynamicScales, number: int, but_for: Iterable[Operand]) -> None:
        """Has an audit look at all that the kernels wrote: an overflow inside can leave a result finite."""

        def look(operand: Operand, region: Region) -> None:
            scales.watch(number, operand, region.peak())

        always_read = set(but_for)
        for operand in (each for each in self._written if each not in always_read):
            region = self._device_model.workspace.home(operand, self._layer)
            self._schedule.add_audit(partial(look, operand, region), region.nbytes)

    def dispatch(self, kernel: Kernel) -> None:
        workspace = self._device_model.workspace
        for source, target in workspace.copies(kernel, self._layer):
            self.finish()
            cost = Cost(target.nbytes, moved=2 * target.nbytes)
            self._schedule.add("staging", partial(target.copy_from, source), cost)
        call = self._device_model.programs.call(kernel, self._layer, *workspace.ports(kernel, self._layer))
        self._schedule.add("device", call.start, starts=call, on_device=True)
        self._running.append(call)
        self._written += kernel.writes

    def attend_in_blocks(self, sweep: AttentionSweep) -> None:
        self.finish()
        device_model, layer = self._device_model, self._layer
        regions = [device_model.workspace.home(each, layer) for each in (*sweep.reads, *sweep.writes)]
        device_model.block_runner(sweep.op).add(
            self._schedule, sweep, layer, regions, lambda: device_model.positions
        )
        self._written += sweep.writes

    def mix_experts(self, sweep: ExpertSweep) -> None:
        self.finish()
        device_model = self._device_model
        regions = [device_model.workspace.home(each, self._layer) for each in (*sweep.reads, *sweep.writes)]
        device_model.expert_runner(sweep.op).add(
            self._schedule, sweep, self._sublayer, regions, lambda: device_model.positions, self._is_repeat
        )
        # A sweep never pauses, and no lane may get a whole branch ahead of another.
        self._owes_turn = True

    def run_on_host(self, work: HostFragment) -> None:
        self.finish()
        device_model = self._device_model
        regions = {
            each: device_model.workspace.home(each, self._layer) for each in (*work.reads, *work.writes)
        }
        locks = Locks(regions.values(), (regions[each] for each in work.writes))
        arrays = [region.values for region in regions.values()]
        host = BranchHost(device_model.host, self._sublayer)

        def run() -> None:
            with locks:
                work.run(device_model.positions, arrays, host)

        # A state is as long as the sequence, and a pass touches only its own columns of it.
        moving = [each for each in regions if each.role is not Role.STATE]
        staged = sum(regions[each].nbytes for each in moving)
        self._schedule.add(work.phase, run, Cost(staged, exponentials=work.exponentials, flops=work.flops))
        self._written += [each for each in moving if each in work.writes]
