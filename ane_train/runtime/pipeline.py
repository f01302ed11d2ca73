"""A model on a device: its programs, surfaces and staged weights, and the means to schedule dispatches."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from functools import partial

from ane_train.device import Device
from ane_train.kernels import Kernel
from ane_train.model import Model
from ane_train.runtime.programs import Call, Programs
from ane_train.runtime.schedule import Counters, Schedule
from ane_train.runtime.weights import StagedWeights
from ane_train.runtime.workspace import Workspace


class Pipeline:
    """With a `lender`, whose weights are `separate` like its own, it reads that one's staged weights."""

    def __init__(
        self,
        model: Model,
        device: Device,
        kernels: Iterable[Kernel],
        counters: Counters,
        *,
        kept: Collection[str] = (),
        budget: int | None = None,
        lender: Pipeline | None = None,
    ) -> None:
        kernels = list(kernels)
        self.model = model
        self.device = device
        self.counters = counters
        self.programs = Programs(device, kernels, model, counters, budget)
        self.workspace: Workspace = Workspace(device, kernels, kept, lender.workspace if lender else None)
        self.weights: StagedWeights = (
            lender.weights if lender else StagedWeights(model, self.workspace, counters)
        )
        self._lender = lender
        self._staged_revision: int | None = None
        self._baked_revision: int | None = None

    def another_lane(self) -> Pipeline:
        """The same programs and weights, with activations of its own. Preparing this pipeline serves both."""
        lane = copy.copy(self)
        lane.workspace = self.workspace.another_lane()
        return lane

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
        """For an optimizer that has changed the model and restaged what it changed."""
        self.model.revision += 1
        self._staged_revision = self.model.revision
        if not baked_too:
            self._baked_revision = self.model.revision


class Dispatcher:
    """Adds kernels to a schedule. Host actions added before `finish` run while the device works."""

    def __init__(self, pipeline: Pipeline, schedule: Schedule, layer: int) -> None:
        self._pipeline = pipeline
        self._schedule = schedule
        self._layer = layer
        self._running: list[Call] = []

    def start(self, kernel: Kernel) -> None:
        workspace = self._pipeline.workspace
        for source, target in workspace.copies(kernel, self._layer):
            self.finish()
            self._schedule.add("staging", partial(target.copy_from, source), target.nbytes)
        call = self._pipeline.programs.call(kernel, self._layer, *workspace.ports(kernel, self._layer))
        self._schedule.add("device", call.start, dispatches=1)
        self._running.append(call)

    def finish(self) -> None:
        if self._running:
            self._schedule.add("device", partial(self._pipeline.programs.finish, self._running), waits=True)
            self._running = []
