"""Walks a model's layers, and groups the fragments of their ops into kernels."""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ane_train import mil
from ane_train.kernels.builder import Fragment, HostWork, Kernel, Place, make_kernels
from ane_train.kernels.lm_head import LmHeadPlan
from ane_train.kernels.operands import Operand, Role
from ane_train.kernels.ops import make_op
from ane_train.kernels.ops.base import CUT, Cut, Op, Program, Steps, Wiring, add_up
from ane_train.kernels.ops.experts import ExpertSweep
from ane_train.kernels.ops.linear import Linear
from ane_train.kernels.ops.norm import ResidualNorm
from ane_train.kernels.peaks import Peaks
from ane_train.kernels.spec import Spec
from ane_train.model.layers import Branch, Value
from ane_train.support.errors import Error


class BranchPlan:
    """The kernels of one branch, which all `layers` that have this branch share.

    `forward` and `backward` list them in their order, with the host's work between them.
    """

    def __init__(self, spec: Spec, branch: Branch, layers: Sequence[int], suffix: str = "") -> None:
        self.spec, self.branch = spec, branch
        pattern = f"{'decode_' if spec.cache else ''}{{}}{suffix}"
        self._wiring = wiring = Wiring(spec, branch, layers, pattern)
        self._ops = _wire(wiring)
        self.input, self.output = wiring.operands[branch.input], wiring.operands[branch.output]
        last_input = wiring.operands[branch.linears[-1].inputs[0]] if branch.linears else self.input
        peaks = Peaks(last_input) if branch.linears and _finds_peaks(spec, last_input) else None
        self.watched = peaks.result if peaks else last_input
        """The input of its last projection, or that one's peaks. The host reads it in every pass."""
        self.output_scale = wiring.output_scale
        self.input_scale = wiring.input_scale
        # The delta rule magnifies the error of its input, and a norm in fp16 would triple that.
        is_on_device = (
            spec.norm_on_device and branch.norm and branch.norm.is_plain and not branch.is_recurrent
        )
        self.device_norm = ResidualNorm(wiring) if is_on_device and branch.linears else None
        self.linears = [op for op in self._ops.values() if isinstance(op, Linear)]
        self.device_gradients = [
            each for op in self.linears if spec.dw_share for each in op.device_gradients()
        ]
        self.cached = {state: made for op in self._ops.values() for state, made in op.cached().items()}
        self.input_gradients: list[Operand] = []
        """The operands whose sum is the gradient of the branch's normalised input."""
        learning = self._ops.values() if spec.backward else ()
        terms = [term for op in learning for term in op.gradient_terms()]
        self.gradient_terms = sorted(terms, key=lambda term: term.right is None)
        self.saved = {operand.name for op in learning for operand in op.saves()}
        if branch.post_norm and spec.backward:
            self.saved.add(self.output.name)

        forward: Steps = [self.device_norm] if self.device_norm else []
        forward += [step for op in self._ops.values() for step in op.forward()]
        if peaks:  # It belongs to the last program, which the sweep over any experts follows.
            forward.insert(len(forward) - isinstance(forward[-1], ExpertSweep), peaks)
        backward = self._backward_steps() if spec.backward else []
        dw: Steps = [*self.device_gradients]
        groups: dict[str, list[Fragment]] = {}
        passes = [
            _group(steps, f"{branch.name}{ending}", pattern, groups)
            for steps, ending in ((forward, ""), (backward, "_backward"), (dw, "_dw"))
        ]
        on_host = [each for each in (*forward, *backward) if isinstance(each, HostWork)]
        never_packed = [name for name in passes[2] if isinstance(name, str)]
        self.kernels = make_kernels(spec, groups, self._host_reads(on_host), layers, self.saved, never_packed)
        self.forward, self.backward, self.dw = (
            [self.kernels[each] if isinstance(each, str) else each for each in order] for order in passes
        )
        self._check_saved()

    def _backward_steps(self) -> Steps:
        """Goes back from the output. A value's maker runs when all of its readers have."""
        wiring, branch = self._wiring, self.branch
        waiting = {value: len(branch.readers(value)) for value in wiring.operands}
        steps: Steps = []
        parts: list[Operand] = []

        def sum_parts() -> None:
            """Adds up this program's parts of the input's gradient; the host adds the rest."""
            if len(parts) > 1:
                total = self.input.gradient(f"_{len(self.input_gradients) + 1}" * bool(self.input_gradients))
                steps.append(partial(add_up, total, list(parts)))
                parts[:] = [total]
            self.input_gradients += parts
            parts.clear()

        def visit(op: Op[Any]) -> None:
            for step in op.backward():
                if isinstance(step, Cut | HostWork) and step.place is Place.HERE:
                    sum_parts()
                if not isinstance(step, Value):
                    steps.append(step)
                elif step == branch.input:
                    parts.append(wiring.gradient(step, through=op.node))
                else:
                    waiting[step] -= 1
                    if not waiting[step]:
                        steps.extend(self._ops[branch.readers(step)[0].result].gather_gradient(step))
                        visit(self._ops[step])

        visit(self._ops[branch.output])
        sum_parts()
        return steps

    def _host_reads(self, on_host: list[HostWork]) -> set[str]:
        reads = [self.output, *self.input_gradients, *(each for work in on_host for each in work.reads)]
        reads += [self.watched, *(gradient.result for gradient in self.device_gradients)]
        for term in self.gradient_terms:
            # The host works a branch's normalised input out again in fp32.
            reads += [each for each in (term.left, term.right) if each and each != self.input]
        return {operand.name for operand in reads}

    def _check_saved(self) -> None:
        """Refuses a backward pass that reads a value which no op saves.

        All layers share that value's surface, so it would read another layer's.
        """
        made = {operand.name for work in self.forward for operand in work.writes}
        read = {operand.name for work in (*self.backward, *self.dw) for operand in work.reads}
        read |= {term.right.name for term in self.gradient_terms if term.right and term.right != self.input}
        if lost := sorted(read & made - self.saved):
            raise ValueError(f"the backward pass of {self.branch.name} reads {lost}, which no op saves")


class Sublayer(NamedTuple):
    """One branch of one layer. Its number is that of its output scale and its loss scale."""

    number: int
    layer: int
    plan: BranchPlan

    def parameter_name(self, path: str) -> str:
        return self.plan.spec.config.network.parameter_name(self.layer, path)


class Plan:
    """The kernels that one spec needs. `vocabulary` is the size of a compact one."""

    def __init__(self, spec: Spec, vocabulary: int | None = None) -> None:
        self.spec = spec
        network, specs = spec.config.network, (spec.of_layer(0), spec.of_layer(spec.first_adapted))
        places = [
            (index, (specs[index >= spec.first_adapted], branch))
            for index, layer in enumerate(network.layers)
            for branch in layer
        ]
        layers_of: dict[tuple[Spec, Branch], list[int]] = defaultdict(list)
        for index, kind in places:
            layers_of[kind].append(index)
        seen: Counter[str] = Counter()
        plans = {}
        for kind, layers in layers_of.items():
            seen[name := kind[1].name] += 1
            plans[kind] = _shared_plan(*kind, tuple(layers), f".{seen[name]}" if seen[name] > 1 else "")
        self.sublayers = [Sublayer(number, index, plans[kind]) for number, (index, kind) in enumerate(places)]
        in_order = (
            work for part in ("forward", "backward", "dw")
            for plan in (reversed(plans.values()) if part == "backward" else plans.values())
            for work in getattr(plan, part)
        )  # fmt: skip
        self.kernels = {kernel.name: kernel for work in in_order for kernel in work.kernels}
        """The layers' kernels, by name."""
        self.lm_head = LmHeadPlan(spec, vocabulary or spec.config.vocab_size)

    @property
    def widest_projection(self) -> int:
        """The most channels that any of the layers' weights takes or gives."""
        return max(max(op.weight.shape) for sublayer in self.sublayers for op in sublayer.plan.linears)

    @property
    def branch_kernels(self) -> list[Kernel]:
        """The kernels that work on the layers' own surfaces, which leaves out those that host work runs."""
        own = {kernel for sublayer in self.sublayers for kernel in sublayer.plan.kernels.values()}
        return [kernel for kernel in self.kernels.values() if kernel in own]

    def all_kernels(self) -> list[Kernel]:
        """Gives the layers' kernels, then the output layer's."""
        return [*self.kernels.values(), *self.lm_head.kernels.values()]

    def operands(self, role: Role) -> Iterator[tuple[Operand, int]]:
        """Yields each input of that role, with each layer that reads it."""
        for _, layer, plan in self.sublayers:
            for work in (*plan.forward, *plan.backward, *plan.dw):
                yield from ((operand, layer) for operand in work.reads if operand.role is role)

    def check(self, chip: mil.Chip) -> None:
        """Refuses, before anything compiles, a model or batch too large for one program on this chip."""
        spec = self.spec
        if spec.tokens > (most := chip.max_extent):
            fewer_rows = "a smaller --batch-size, with a higher --accum"
            way = fewer_rows if spec.row_length <= most else f"--seq-len {most} and --batch-size 1"
            raise Error(
                f"this model does not fit {chip.name} at {spec.step_rows} x {spec.seq_len} tokens, "
                f"because a program there takes up to {most:,}; try {way}"
            )
        for kernel in self.all_kernels():
            source = kernel.source()
            try:
                mil.check(mil.parse(source.text), source.blobs, chip, label=f"kernel {kernel.name}")
            except Error as refusal:
                if (widest := self.widest_projection) > most and not kernel.baked:
                    raise Error(
                        f"this model does not fit {chip.name}: one of its projections has {widest:,} "
                        f"channels, and a program there takes up to {most:,}"
                    ) from None
                ways = "--weights separate, " if kernel.packed else ""
                raise Error(
                    f"this model does not fit {chip.name} with --plan {spec.plan} "
                    f"--weights {spec.weights} at {spec.step_rows} x {spec.seq_len} tokens; "
                    f"try {ways}a smaller --batch-size or a shorter --seq-len. {refusal}"
                ) from None


# Settling `auto`, the estimates and the trainer all ask for the same plans, and tracing is the slow part.
_shared_plan = lru_cache(maxsize=128)(BranchPlan)


def _finds_peaks(spec: Spec, watched: Operand) -> bool:
    """Says whether the device scans an operand for overflows, in place of the host."""
    if spec.avoids("norm-by-maximum"):
        return False
    if spec.trains_base:
        # While the host makes every dW, the device has time to spare. Once it shares in them, it has none.
        return not spec.dw_share and watched.size > spec.config.hidden_size
    # With an adapter's gradients on the device, the host has no other use for the wide activations.
    return bool(spec.dw_share)


def _wire(wiring: Wiring) -> dict[Value, Op[Any]]:
    """Gives the op that makes each value.

    A value's limit is the lowest that its maker or any reader states.
    """
    ops = {node.result: make_op(node, wiring) for node in wiring.branch.nodes}
    for value, op in ops.items():
        operand = op.result()
        limits = [ops[reader.result].largest_input(value) for reader in wiring.branch.readers(value)]
        wiring.operands[value] = dataclasses.replace(operand, limit=min([operand.limit, *limits]))
    return ops


def _group(
    steps: Steps, usual_name: str, pattern: str, groups: dict[str, list[Fragment]]
) -> list[str | HostWork]:
    """Adds the programs of one pass to `groups`, and gives their names in order, with the host's work."""
    order: list[str | HostWork] = []
    name, fragments = usual_name, list[Fragment]()
    in_place = sorted(steps, key=lambda step: step.place if isinstance(step, HostWork) else Place.HERE)
    for step in (*in_place, CUT):
        if isinstance(step, Program):
            name = step.name
        elif isinstance(step, Cut | HostWork):
            if fragments:
                if pattern.format(name) in groups:
                    raise ValueError(f"two programs are named {name}; tell them apart with Program")
                groups[pattern.format(name)] = fragments
                order.append(pattern.format(name))
            order += [step] if isinstance(step, HostWork) else []
            name, fragments = usual_name, []
        else:
            assert not isinstance(step, Value)
            fragments.append(step)
    return order
