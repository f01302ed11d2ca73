"""A mixture of experts. The host routes the tokens, and runs one small program for all the experts' slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ane_train.kernels.builder import HostWork, Kernel, Runner
from ane_train.kernels.operands import ALARM, Operand, Scale, activation
from ane_train.kernels.ops.base import Op, Steps
from ane_train.kernels.ops.expert_slots import SlotPrograms
from ane_train.model import experts


@dataclass(frozen=True, kw_only=True)
class ExpertSweep(HostWork):
    """One pass over a layer's experts, which `runtime/experts.py` runs.

    Forward reads the shared expert's result, if there is one, and writes the branch's. Backward writes
    the gradient of the former. The host has that of the latter, and adds to the residual's gradient itself.
    """

    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]
    kernels: Sequence[Kernel]
    op: Experts
    is_backward: bool

    def schedule(self, runner: Runner) -> None:
        runner.mix_experts(self)


class Experts(Op[experts.Experts]):
    @cached_property
    def programs(self) -> SlotPrograms:
        return SlotPrograms(self.spec, self.node, self.wiring.name_pattern, self.wiring.layers)

    @property
    def shared(self) -> Operand | None:
        return self.wiring.operands[self.node.shared] if self.node.shared else None

    def result(self) -> Operand:
        return activation(self.spec, self.node.result, ALARM, scale=Scale.OUTPUT)

    def saves(self) -> list[Operand]:
        return [self.shared] if self.shared else []

    def forward(self) -> Steps:
        reads, kernels = tuple(self.saves()), [self.programs.forward]
        return [ExpertSweep(reads=reads, writes=(self.output,), kernels=kernels, op=self, is_backward=False)]

    def backward(self) -> Steps:
        assert self.programs.backward
        reads, kernels = tuple(self.saves()), [self.programs.backward]
        writes = (self.shared.gradient(),) if self.shared else ()
        sweep = ExpertSweep(reads=reads, writes=writes, kernels=kernels, op=self, is_backward=True)
        return [sweep, *self.node.inputs[1:]]
