"""Builds kernels from fragments. A fragment adds ops to a graph; a kernel runs as one dispatch."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ane_train import mil
from ane_train.device.base import fingerprint
from ane_train.kernels.host import Host
from ane_train.kernels.operands import ALARM, MATMUL_LIMIT, Operand, Positions, Role, repeated
from ane_train.kernels.ports import Ports, packed_around_state, packed_port, separate_ports
from ane_train.kernels.spec import Spec
from ane_train.kernels.tiles import block, parts_of, tiled
from ane_train.mil import Graph, Value
from ane_train.mil.ir import ALIGNMENT

SWAP = (0, 1, 3, 2)

INT8_REACH = 1024.0
"""An int8 projection that no scale steers may give this much. More room would cost its input precision."""

LayerWeights = Callable[[str], np.ndarray]
"""Gives a parameter of one layer by its name below the layer, such as `mlp.up_proj.weight`."""


class Scope:
    """What a fragment sees: operands, and weights wherever they live.

    Without `ports` it only traces: `needed` then lists the operands that the fragments asked for.
    """

    def __init__(
        self, spec: Spec, graph: Graph, ports: Ports | None = None, baked: LayerWeights | None = None
    ) -> None:
        self.spec = spec
        self.graph = graph
        self.needed: dict[str, Operand] = {}
        self.produced: dict[str, tuple[Operand, Value]] = {}
        self.wanted_transposed: dict[str, bool] = {}
        """Whether a packed input best holds it transposed, for each weight on the right of its matmul."""
        self._ports = ports
        self._inputs = ports.declare(graph) if ports else {}
        self._baked = baked
        self._fetched: dict[str, tuple[Value, bool]] = {}
        self._shaped: dict[str, Value] = {}

    def __getitem__(self, operand: Operand) -> Value:
        """Gives an operand's value, from an earlier fragment of this kernel or else from an input."""
        if operand.name in self.produced:
            return self.produced[operand.name][1]
        if operand.name not in self._shaped:
            self._shaped[operand.name] = self.graph.reshape(self._fetch(operand)[0], operand.shape)
        return self._shaped[operand.name]

    def __setitem__(self, operand: Operand, value: Value) -> None:
        assert value.shape == operand.shape, (operand, value.shape)
        self.produced[operand.name] = operand, value

    def constant(self, shape: tuple[int, ...], make: Callable[[], np.ndarray]) -> Value:
        """Adds a constant. Tracing never calls `make`, so a plan takes no memory, however long its rows."""
        return self._stand_in(shape) if self._ports is None else self.graph.constant(make().reshape(shape))

    def vector(self, operand: Operand, offset: float = 0.0, per_head: bool = False) -> Value:
        """Gives a bias or a norm's weight, plus `offset`: along channels, or `per_head` along height."""
        graph, tokens = self.graph, self.spec.tokens
        rows = (1, 1, operand.rows) if per_head else (1, operand.rows, 1)
        if operand.can_bake and self.spec.weights == "baked":
            if not self._baked:
                return graph.reshape(self[operand], (*rows, 1))
            stored = np.asarray(self._baked(operand.name), np.float32).reshape(-1, 1)
            return graph.constant(_padded(stored + offset, operand.rows, 1).reshape(*rows, 1))
        block = graph.reshape(self[repeated(operand)], (*rows, ALIGNMENT))
        block = graph.add(block, offset) if offset else block
        if not self.spec.avoids("tiled-vector") or tokens == ALIGNMENT:
            return graph.tile(block, (1, 1, 1, tokens // ALIGNMENT))
        column, whole = graph.reduce_max(block, axes=(3,)), (*rows, tokens)
        # No published program broadcasts a runtime value along two axes at once.
        return graph.mul(self.constant(whole, lambda: np.ones(whole)), column) if per_head else column

    def linear(self, weight: Operand, x: Value, transpose: bool = False, steered: bool = False) -> Value:
        """Multiplies channel-first activations by a weight, [out, in], or by its transpose.

        A forward product is `steered` if it carries the output scale, which puts it in the thousands.
        """
        if self._baked and weight.can_bake:
            values = _padded(self._baked(weight.name), weight.rows, weight.columns)
            values = values.T if weight.is_transposed else values
            return self._convolve(values, x, transpose, ALARM if steered else INT8_REACH)
        transpose = transpose != weight.is_transposed
        matrix, stored_transposed = self._fetch(weight)
        if self.spec.avoids("weight-left"):
            self.wanted_transposed[weight.name] = not transpose
        return self.product(matrix, x, transpose != stored_transposed)

    def product(self, matrix: Value, x: Value, transpose: bool = False) -> Value:
        """Does what `linear` does for any [1, rows, 1, columns] matrix with values as small as a weight's."""
        graph, tokens = self.graph, x.shape[3]
        matrix = graph.reshape(matrix, (1, 1, matrix.shape[1], matrix.shape[3]))
        on_right = self.spec.avoids("weight-transposed" if transpose else "weight-left")

        def columns(part: Value) -> Value:
            part = graph.reshape(part, (1, 1, part.shape[1], tokens))
            return graph.transpose(part, SWAP) if on_right else part

        def multiply(outputs: slice, inputs: slice, part: Value) -> Value:
            tile = block(graph, matrix, *((inputs, outputs) if transpose else (outputs, inputs)))
            if not on_right:
                return graph.matmul(tile, part, transpose_x=transpose)
            if not transpose and self.spec.weights == "packed":  # as published trainers do with a slice
                return graph.matmul(part, graph.transpose(tile, SWAP))
            return graph.matmul(part, tile, transpose_y=not transpose)

        parts = [(inputs, columns(part)) for inputs, part in parts_of(graph, x, self.tile)]
        sums = tiled(graph, parts, matrix.shape[3 if transpose else 2], self.tile, multiply)
        sums = [graph.transpose(each, SWAP) for each in sums] if on_right else sums
        return graph.concat([graph.reshape(each, (1, each.shape[2], 1, tokens)) for each in sums], axis=1)

    @property
    def tile(self) -> int:
        """0 if products stay uncut."""
        return 0 if self.spec.avoids("tiles") else self.spec.tile

    def _convolve(self, weight: np.ndarray, x: Value, transpose: bool, reach: float) -> Value:
        """Multiplies by a baked weight, as a 1x1 convolution.

        The hardware sums int8 products before it applies a row's scale, and that sum can overflow.
        """
        graph = self.graph
        if self.spec.quantize != "int8":
            return self._convolve_tiles(weight.T if transpose else weight, None, x)
        codes, scales = quantize_rows(weight)
        if transpose:  # A scale can only follow axis 0, so the same codes serve, and the input is scaled.
            codes, before, after = codes.T, scales, np.ones(codes.shape[1])
        else:
            shrink = _int8_shrink(scales[codes.any(axis=1)], reach)
            before, after = np.full(codes.shape[1], 1 / shrink), scales.astype(np.float64) * shrink
        x = graph.mul(x, graph.constant(before.reshape(1, -1, 1, 1)))
        return self._convolve_tiles(codes, after, x)

    def _convolve_tiles(self, weight: np.ndarray, scales: np.ndarray | None, x: Value) -> Value:
        """Convolves with a weight, tile by tile.

        With `scales`, one for each row, the weight holds int8 codes.
        """
        graph = self.graph

        def multiply(outputs: slice, inputs: slice, part: Value) -> Value:
            tile = weight[outputs, inputs, None, None]
            constant = (
                graph.constant(tile) if scales is None else graph.quantized_constant(tile, scales[outputs])
            )
            return graph.conv(part, constant)

        return graph.concat(
            tiled(graph, parts_of(graph, x, self.tile), len(weight), self.tile, multiply), axis=1
        )

    def _fetch(self, operand: Operand) -> tuple[Value, bool]:
        """Gives the operand as it is stored, and whether that is its transpose."""
        if operand.name not in self._fetched:
            self.needed[operand.name] = operand
            self._fetched[operand.name] = self._cut(operand)
        return self._fetched[operand.name]

    def _cut(self, operand: Operand) -> tuple[Value, bool]:
        if self._ports is None:
            return self._stand_in(operand.shape), False
        slot = self._ports.slots[operand.name]
        port = self._inputs[slot.port]
        size = (1, (slot.rows + slot.spare_rows) // port.shape[2], port.shape[2], slot.columns)
        value = self.graph.slice_by_size(port, (0, slot.row, 0, slot.column), size)
        return self.graph.reduce_sum(value, axes=(1,)) if slot.spare_rows else value, slot.transposed

    def _stand_in(self, shape: tuple[int, ...]) -> Value:
        return self.graph.input(f"i{len(self.graph.function.inputs)}", shape)


Fragment = Callable[[Scope], None]


class Runner(Protocol):
    """Runs the work of one branch. The runtime's adds it to a schedule."""

    def dispatch(self, kernel: Kernel) -> None: ...

    def run_on_host(self, work: HostFragment) -> None: ...

    def attend_in_blocks(self, sweep: Any) -> None:
        """Takes an `AttentionSweep`."""

    def mix_experts(self, sweep: Any) -> None:
        """Takes an `ExpertSweep`."""


class Place(IntEnum):
    """Says where work goes in its branch's pass. At either end, it cuts no program in two."""

    FIRST = -1
    HERE = 0
    LAST = 1


class HostWork(ABC):
    """Work that the host does between two kernels, on their surfaces."""

    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]
    kernels: Sequence[Kernel] = ()
    """Those that it may run many times on parts of its operands, in surfaces of its own."""
    place: Place = Place.HERE

    @abstractmethod
    def schedule(self, runner: Runner) -> None:
        """Tells the runner what to do for it."""


@dataclass(frozen=True)
class HostFragment(HostWork):
    """Host work that is one function."""

    phase: str
    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]
    run: Callable[[Positions, Sequence[np.ndarray], Host], object]
    """Does the work, on the fp16 arrays of `reads` and then of `writes`."""
    exponentials: int = 0
    flops: int = 0
    """The cost model reads these two counts."""
    place: Place = Place.HERE

    def schedule(self, runner: Runner) -> None:
        runner.run_on_host(self)


@dataclass(frozen=True, eq=False)
class Kernel:
    """Fragments that run as one dispatch, and where their operands lie."""

    name: str
    spec: Spec
    fragments: Sequence[Fragment]
    inputs: Ports
    outputs: Ports
    packed: bool
    may_pack: bool
    baked: Mapping[str, Operand]
    """The parameters that are constants of its program. With none, all its layers share one program."""
    layers: Sequence[int]
    """The layers that run this kernel."""
    saved: Collection[str]
    """The operands that each layer keeps until its backward pass."""
    largest_result: int
    """The bytes of the largest result of any op inside it."""

    @property
    def reads(self) -> tuple[Operand, ...]:
        return tuple(slot.operand for slot in self.inputs.slots.values())

    @property
    def writes(self) -> tuple[Operand, ...]:
        return tuple(slot.operand for slot in self.outputs.slots.values())

    @property
    def kernels(self) -> Sequence[Kernel]:
        return (self,)

    def schedule(self, runner: Runner) -> None:
        runner.dispatch(self)

    def graph(self, function: str = "main", weights: LayerWeights | None = None) -> Graph:
        """Builds the kernel as one MIL function.

        Without `weights`, baked parameters are zeros: enough to read the text or check the rules.
        """
        graph = Graph(function)
        scope = Scope(self.spec, graph, self.inputs, (weights or self._zeros) if self.baked else None)
        for fragment in self.fragments:
            fragment(scope)
        for port, kind in self.outputs.types.items():
            values = [
                graph.reshape(scope[slot.operand], (1, slot.rows // kind.shape[2], *kind.shape[2:]))
                for slot in self.outputs.slots.values()
                if slot.port == port
            ]
            graph.output(port, graph.concat(values, axis=1))
        return graph

    def source(self, weights: LayerWeights | None = None) -> mil.Source:
        return mil.build(self.graph(weights=weights))

    @cached_property
    def digest(self) -> str:
        """Tells its program from any other, but for the values of baked weights."""
        return fingerprint(self.source())

    @property
    def baked_bytes(self) -> int:
        """The bytes of the weights that are baked into one layer's program."""
        values = sum(operand.rows * operand.columns for operand in self.baked.values())
        return values * (1 if self.spec.quantize == "int8" else 2)

    def _zeros(self, name: str) -> np.ndarray:
        return np.zeros((self.baked[name].rows, self.baked[name].columns), np.float32)


def make_kernels(
    spec: Spec,
    groups: Mapping[str, Sequence[Fragment]],
    host_reads: Collection[str],
    layers: Sequence[int],
    saved: Collection[str] = (),
    never_packed: Collection[str] = (),
) -> dict[str, Kernel]:
    """Makes a kernel of each group. Its outputs are the values that another kernel, or the host, reads."""
    traces = {name: Scope(spec, Graph()) for name in groups}
    for name, fragments in groups.items():
        for fragment in fragments:
            fragment(traces[name])
    wanted = set(host_reads).union(*(trace.needed for trace in traces.values()))
    kernels = {}
    for name, trace in traces.items():
        baked = {key: each for key, each in trace.needed.items() if each.can_bake and spec.weights == "baked"}
        inputs = [operand for key, operand in trace.needed.items() if key not in baked]
        outputs = [operand for key, (operand, _) in trace.produced.items() if key in wanted]
        may_pack = name not in never_packed
        packed = may_pack and spec.weights == "packed"
        if not packed:
            ports = separate_ports(inputs, "i"), separate_ports(outputs, "o")
        elif any(operand.role is Role.STATE for operand in inputs):
            ports = packed_around_state(inputs, "i"), packed_port(outputs, "o", spec.tokens, {})
        else:
            dense = not spec.avoids("dense-packing")
            packed_inputs = packed_port(inputs, "i", spec.tokens, trace.wanted_transposed, dense)
            ports = packed_inputs, packed_port(outputs, "o", spec.tokens, {})
        function = trace.graph.function
        largest = max(function.types[op.output].nbytes for op in function.ops if op.kind != "reshape")
        kernels[name] = Kernel(
            name, spec, groups[name], *ports, packed, may_pack, baked, layers, saved, largest
        )
    return kernels


def quantize_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gives symmetric int8 codes, and an fp16 scale for each row."""
    smallest = np.finfo(np.float16).smallest_subnormal
    scales = np.maximum((np.abs(weight).max(axis=1) / 127).astype(np.float16), smallest)
    codes = np.rint(weight / scales[:, None].astype(np.float32))
    return codes.clip(-127, 127).astype(np.int8), scales


def _int8_shrink(scales: np.ndarray, reach: float) -> float:
    """Gives the power of two to move from the input to the scales, so that results up to `reach` fit as sums.

    A row far weaker than the rest gives results as much weaker, so it does not count.
    """
    least = max(float(scales.min()), float(np.median(scales)) / 4) if scales.size else 1.0
    return 2.0 ** min(max(math.ceil(math.log2(reach / MATMUL_LIMIT / least)), 0), 14)


def _padded(matrix: np.ndarray, rows: int, columns: int) -> np.ndarray:
    matrix = np.asarray(matrix, np.float32)
    if matrix.shape == (rows, columns):
        return matrix
    return np.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))
