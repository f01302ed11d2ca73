"""The hardware's rules and this package's limits. Each yields the places where a program breaks it.

docs/internals/hardware-rules.md gives each rule's source. Two reported troubles have no rule:
- A tensor that feeds several matmuls whose results meet again has failed with "Graph has a cycle path"
  (github.com/colonelpanichacks/neural-engine), yet attention has that shape and compiles.
- Twelve or more values that meet in one op can take seconds to compile (github.com/sbryngelson/ane-guide,
  chapter 19).
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train.mil import ops
from ane_train.mil.assemble import live_ops
from ane_train.mil.blob import BLOB_PATH, MislabelledChunkError, path_problem, read_chunk
from ane_train.mil.chips import Chip
from ane_train.mil.ir import ALIGNMENT, BlobRef, Function, Module, Op, Quantized, TensorType
from ane_train.support.errors import Error

MOST_PORTS = 255
"""A program's most inputs, and most outputs: the framework numbers them across functions, from 0 to 254."""
MOST_FUNCTIONS = 129
MOST_WEIGHT_BYTES = 1 << 30

Breaches = Iterator[tuple[Op | str, str]]
"""Pairs of a place, which is an op or the name of a variable, and what is wrong there."""


@dataclass
class Subject:
    """One function of the program under check."""

    module: Module
    function: Function
    blobs: Mapping[str, bytes]
    chip: Chip

    @cached_property
    def producers(self) -> dict[str, Op]:
        return {name: op for op in self.function.ops for name in op.outputs}

    @property
    def ports(self) -> dict[str, TensorType]:
        return self.function.inputs | self.function.outputs

    def ops_of(self, *kinds: str) -> list[Op]:
        return [op for op in self.function.ops if op.kind in kinds]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.function.types[name].shape

    def width_offset(self, name: str) -> int:
        """Says where on the last axis the slice that gives this variable starts. 0 if it is no slice."""
        op = self.producers.get(name)
        if op is None or op.kind not in ops.SLICES or not (whole := self.shape(op.inputs[0])):
            return 0
        return ops.slice_indices(op.kind, whole, op.params)[-1].start


@dataclass(frozen=True)
class Rule:
    """A condition on programs, with what to do about one that breaks it."""

    name: str
    way_out: str
    fatal: bool
    """False if a program that breaks it may well run, but is not known to on every Mac."""
    find: Callable[[Subject], Breaches]
    whole_program: bool
    package_limit: bool
    """True if it is this package that cannot take such a program, which the hardware may well run."""


RULES: dict[str, Rule] = {}


def _rule(
    name: str, way_out: str, *, fatal: bool = True, whole_program: bool = False, package_limit: bool = False
) -> Callable[[Callable[[Subject], Breaches]], None]:
    def register(find: Callable[[Subject], Breaches]) -> None:
        RULES[name] = Rule(name, way_out, fatal, find, whole_program, package_limit)

    return register


_REFUSED_OPS = re.compile(
    r"gather.*|scatter.*|random_.*|one_hot|topk|reduce_arg(max|min)|reduce_prod|cumsum|band_part|mod"
    r"|logical_x?or|shape|rnn|gru|lstm|tan|asin|acos|sinh|cosh|atanh|non_zero|sliding_windows"
    r"|reverse_sequence|crop_resize|non_maximum_suppression|make_list|list_(read|write|length)"
)
_SUBSTITUTES = {
    "linear": "conv or matmul",
    "pad": "concat with a constant",
    "sin": "a table in the blob",
    "cos": "a table in the blob",
}


@_rule("refused-op", "do this step on the host, and pass its result as an input")
def _refused_op(subject: Subject) -> Breaches:
    for op in subject.function.ops:
        if _REFUSED_OPS.fullmatch(op.kind):
            yield op, f"the Neural Engine does not run {op.kind}"


@_rule("unsupported-op", "build it from the ops in docs/reference/custom-programs.md", package_limit=True)
def _unsupported_op(subject: Subject) -> Breaches:
    for op in subject.function.ops:
        if op.kind not in ops.SIGNATURES and not _REFUSED_OPS.fullmatch(op.kind):
            hint = f" ({_SUBSTITUTES[op.kind]} does its job)" if op.kind in _SUBSTITUTES else ""
            yield op, f"{op.kind} is not among the ops that ane_train supports{hint}"


@_rule("omitted-argument", "write every argument out")
def _omitted_argument(subject: Subject) -> Breaches:
    for op in subject.function.ops:
        if op.omitted:
            yield op, f"it leaves out {', '.join(op.omitted)}, and the compiler has no defaults"


@_rule("dead-op", "remove it, or make its result an output")
def _dead_op(subject: Subject) -> Breaches:
    live = {op.output for op in live_ops(subject.function.ops, set(subject.function.outputs))}
    for op in subject.function.ops:
        if op.output not in live:
            yield op, "no output depends on it, and the compiler can refuse unused ops"


@_rule("passthrough-output", "read that value on the host instead")
def _passthrough_output(subject: Subject) -> Breaches:
    for name in subject.function.outputs:
        if name not in subject.producers:
            yield name, "this output is an input or a constant unchanged"


@_rule("graph-size", "split the function into several programs")
def _graph_size(subject: Subject) -> Breaches:
    all_ops, limit = subject.function.ops, subject.chip.max_ops
    if len(all_ops) > limit:
        yield (
            all_ops[limit],
            f"the function has {len(all_ops)} ops; over {limit} can crash the compiler service",
        )


@_rule("port-count", "split the functions over several programs, or pack ports together", whole_program=True)
def _port_count(subject: Subject) -> Breaches:
    functions = subject.module.functions.values()
    for count, what, limit in (
        (sum(len(function.inputs) for function in functions), "inputs", MOST_PORTS),
        (sum(len(function.outputs) for function in functions), "outputs", MOST_PORTS),
        (len(functions), "functions", MOST_FUNCTIONS),
    ):
        if count > limit:
            yield "", f"it has {count} {what} in all, and the framework can number only {limit}"


@_rule("port-type", "use fp16 inputs and outputs")
def _port_type(subject: Subject) -> Breaches:
    allowed = ("fp16", "int8", "fp32") if subject.chip.fp32_io else ("fp16", "int8")
    for name, port in subject.ports.items():
        if port.dtype not in allowed:
            yield name, f"{subject.chip.name} takes no {port.dtype} input or output"
        elif not port.shape:
            yield name, "a port must be a tensor, not a scalar"


def _other_than_fp16(subject: Subject) -> Iterator[tuple[Op, str, bool]]:
    """Yields each op that leaves fp16, what it does, and whether it keeps to types that the hardware has."""
    function, narrow = subject.function, {"fp16", "bool", "int8", "uint8", "int16", "uint16"}
    for op in subject.ops_of(*ops.SIGNATURES):
        dtype = function.types[op.inputs[-1]].dtype
        if op.kind == "cast":
            pair = (dtype, op.params["dtype"])
            entering = pair == ("fp32", "fp16") and op.inputs[0] in function.inputs
            leaving = pair == ("fp16", "fp32") and op.output in function.outputs
            if not (entering or leaving or pair == ("fp16", "fp16")):
                yield op, f"casts {pair[0]} to {pair[1]} inside the graph", narrow.issuperset(pair)
        elif op.kind != "dequantize" and dtype != "fp16":
            yield op, f"works on {dtype}", dtype in narrow


@_rule("element-type", "compute in fp16; cast only from an fp32 input or to an fp32 output")
def _element_type(subject: Subject) -> Breaches:
    for op, action, narrow in _other_than_fp16(subject):
        if not narrow:
            yield op, f"it {action}"


@_rule("unsupported-type", "use select after a comparison, and quantize for int8", package_limit=True)
def _unsupported_type(subject: Subject) -> Breaches:
    for op, action, narrow in _other_than_fp16(subject):
        if narrow:
            yield op, f"it {action}, which ane_train does not support"


@_rule("rank", "merge axes with reshape")
def _rank(subject: Subject) -> Breaches:
    for name, declared in subject.function.types.items():
        if len(declared.shape) > 5:
            yield name, f"{declared} has more than 5 axes"
    for op in subject.ops_of("matmul"):
        if len(subject.shape(op.output)) > 4:
            yield op, "a matmul has at most 4 axes"


@_rule("contraction-limit", "split the contracted axis and add the parts")
def _contraction_limit(subject: Subject) -> Breaches:
    chip = subject.chip
    for op in subject.ops_of("matmul"):
        depth = subject.shape(op.inputs[0])[-2 if op.params["transpose_x"] else -1]
        if depth > chip.max_contraction:
            yield op, f"it contracts over {depth}, and {chip.name} allows {chip.max_contraction}"


@_rule("axis-limit", "split the tensor along that axis, or pass packed operands as separate inputs")
def _axis_limit(subject: Subject) -> Breaches:
    chip = subject.chip
    for name, declared in subject.function.types.items():
        for from_end, extent in enumerate(reversed(declared.shape)):
            limit = chip.max_extent if from_end < 2 else chip.max_channels
            if extent > limit:
                axis = ("width", "height", "channel count")[from_end] if from_end < 3 else "leading axis"
                yield name, f"the {axis} of {declared} is {extent}, and {chip.name} allows {limit}"


@_rule(
    "conv-form", "use a 1x1 conv with one group, no stride and no padding, or a matmul", package_limit=True
)
def _conv_form(subject: Subject) -> Breaches:
    for op in subject.ops_of("conv"):
        params, kernel = op.params, subject.shape(op.inputs[1])[2:]
        padded = params["pad_type"] == "custom" and any(params["pad"])
        if kernel != (1, 1) or params["groups"] != 1 or params["strides"] != (1, 1) or padded:
            yield op, "ane_train supports only the plain 1x1 convolution"


@_rule("conv-runtime-bias", "add it with an op of its own", fatal=False)
def _conv_runtime_bias(subject: Subject) -> Breaches:
    for op in subject.ops_of("conv"):
        if not subject.function.constants.keys() >= set(op.inputs[2:]):
            yield op, "no run with a bias that is no constant is published"


@_rule("conv-inputs", "split the input channels and add the parts")
def _conv_inputs(subject: Subject) -> Breaches:
    chip = subject.chip
    for op in subject.ops_of("conv"):
        _, channels, height, width = subject.shape(op.inputs[0])
        outputs, limit = subject.shape(op.output)[1], chip.max_conv_inputs
        if channels > limit and height < 8:
            yield op, f"it has {channels} input channels on under 8 rows, where {chip.name} allows {limit}"
        elif height == 1 and (channels, outputs, width) in chip.refused_convs:
            yield op, f"{chip.name} refuses {channels} to {outputs} channels at the width {width}"


@_rule("constant-matmul", "use conv for a constant weight")
def _constant_matmul(subject: Subject) -> Breaches:
    chip = subject.chip
    for op in subject.ops_of("matmul"):
        if op.inputs[1] not in subject.function.constants:
            continue
        rows, depth = subject.shape(op.inputs[0])[-2:][:: -1 if op.params["transpose_x"] else 1]
        if (rows, depth) in chip.refused_constant_matmuls:
            yield op, f"{chip.name} refuses a constant right operand at {rows} rows and a depth of {depth}"


@_rule("square-width", "multiply the value by itself with mul")
def _square_width(subject: Subject) -> Breaches:
    nonlinear = ("exp", "sqrt", "rsqrt", "log", "inverse", "tanh", "sigmoid", "silu", "relu")
    arguments = {op.inputs[0] for op in subject.ops_of(*nonlinear)}
    for op in subject.ops_of("square"):
        width = (1, *subject.shape(op.output))[-1]
        if op.output in arguments and width % 128 > 64:
            yield (
                op,
                f"before a nonlinear function it fails to compile, as its width {width} % 128 is over 64",
            )


@_rule("conv-runtime-weight", "use matmul for a weight that changes")
def _conv_runtime_weight(subject: Subject) -> Breaches:
    for op in subject.ops_of("conv"):
        if op.inputs[1] not in subject.function.constants and subject.shape(op.inputs[0])[0] > 1:
            yield op, "a weight that is no constant crashes the compiler service at a batch above 1"


@_rule("concat-of-offset-slices", "slice on the channel or height axis, or pass the parts as separate inputs")
def _concat_of_offset_slices(subject: Subject) -> Breaches:
    if not subject.chip.concatenates_offset_slices:
        for op in subject.ops_of("concat"):
            if sum(subject.width_offset(name) > 0 for name in op.inputs) > 1:
                yield (
                    op,
                    f"{subject.chip.name} silently joins the wrong elements of slices at last-axis offsets",
                )


@_rule("concat-interleave", "set interleave to false", package_limit=True)
def _concat_interleave(subject: Subject) -> Breaches:
    for op in subject.ops_of("concat"):
        if op.params["interleave"]:
            yield op, "ane_train supports no interleaving concat"


@_rule("constant-attention-mask", "pass the mask as an input, or write out matmul, add, softmax and matmul")
def _constant_attention_mask(subject: Subject) -> Breaches:
    varying = set(subject.function.inputs)
    for op in subject.function.ops:
        if op.kind == ops.ATTENTION and len(op.inputs) == 4 and op.inputs[3] not in varying:
            yield op, "the hardware silently ignores a constant attn_mask"
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)


@_rule("reduction-times-zero", "leave the term out")
def _reduction_times_zero(subject: Subject) -> Breaches:
    reduced = {op.output for op in subject.ops_of(*ops.REDUCTIONS)}
    constants = subject.function.constants.items()
    zeros = {
        name for name, c in constants if isinstance(c.value, np.ndarray) and not c.type.shape and c.value == 0
    }
    for op in subject.ops_of("mul"):
        if reduced.intersection(op.inputs) and zeros.intersection(op.inputs):
            yield op, "a reduction times the scalar 0 crashes the compiler"


@_rule("quantized-axis", "put the output channels first and scale along axis 0")
def _quantized_axis(subject: Subject) -> Breaches:
    for name, constant in subject.function.constants.items():
        if isinstance(constant.value, Quantized) and constant.value.axis != 0:
            yield name, f"constexpr_affine_dequantize along axis {constant.value.axis} is refused"


def _unreadable_chunks(subject: Subject, mislabelled: bool) -> Breaches:
    for name, constant in subject.function.constants.items():
        for part in constant.stored_parts():
            if isinstance(part.value, BlobRef):
                try:
                    read_chunk(subject.blobs, part.value, part.type)
                except Error as problem:
                    if isinstance(problem, MislabelledChunkError) == mislabelled:
                        yield name, str(problem)


@_rule("blob-chunk", "pass the file in Apple's blob format, as ane_train.build and coremltools write it")
def _blob_chunk(subject: Subject) -> Breaches:
    return _unreadable_chunks(subject, mislabelled=False)


@_rule("blob-label", "make the chunk's header agree with the text", package_limit=True)
def _blob_label(subject: Subject) -> Breaches:
    for name, problem in _unreadable_chunks(subject, mislabelled=True):
        yield name, f"{problem}, and ane_train does not guess which is right"


@_rule("blob-path", f"name the file {BLOB_PATH}", whole_program=True)
def _blob_path(subject: Subject) -> Breaches:
    for path in subject.blobs:
        if problem := path_problem(path):
            yield "", problem


@_rule("one-weight-file", "merge them into one, as ane_train.compile does", whole_program=True)
def _one_weight_file(subject: Subject) -> Breaches:
    if len(subject.blobs) > 1:
        yield "", f"it has {len(subject.blobs)} weight files, and macOS 27 refuses most programs with several"


@_rule("dialect", "start with program(1.3) and buildInfo, and use ios18", fatal=False, whole_program=True)
def _dialect(subject: Subject) -> Breaches:
    module = subject.module
    opsets = sorted({function.opset for function in module.functions.values()})
    if module.version != "1.3" or opsets != ["ios18"]:
        yield (
            "",
            f"program({module.version}) with {', '.join(opsets)} is not the dialect proven on every chip",
        )
    if not module.has_build_info:
        yield "", "no program without buildInfo is known to compile"


@_rule("weight-size", "split the weights over several programs", fatal=False, whole_program=True)
def _weight_size(subject: Subject) -> Breaches:
    if (size := sum(map(len, subject.blobs.values()))) > MOST_WEIGHT_BYTES:
        yield "", f"it has {size >> 20:,} MiB of weights, and macOS 27 allows a Core ML model only 1 GiB"


@_rule("plain-constant-matmul", "transpose the constant and set transpose_y, or use conv", fatal=False)
def _plain_constant_matmul(subject: Subject) -> Breaches:
    for op in subject.ops_of("matmul") if subject.chip.refuses_plain_constant_matmul else ():
        if op.inputs[1] in subject.function.constants and not op.params["transpose_y"]:
            yield op, f"{subject.chip.name} has taken this constant in a chain of ops, but refused it alone"


@_rule("port-form", "use fp16 ports of the shape [1, C, H, W]", fatal=False)
def _port_form(subject: Subject) -> Breaches:
    for name, port in subject.ports.items():
        if port.dtype != "fp16" or len(port.shape) != 4 or port.shape[0] != 1:
            yield name, f"{port} is not the form of port that is proven on every chip"


@_rule("port-width", f"pad the last axis to a multiple of {ALIGNMENT}", fatal=False)
def _port_width(subject: Subject) -> Breaches:
    for name, port in subject.ports.items():
        if port.shape and port.shape[-1] % ALIGNMENT:
            yield name, f"the width {port.shape[-1]} makes the hardware pad each row"


@_rule("unused-input", "remove the input", fatal=False)
def _unused_input(subject: Subject) -> Breaches:
    used = {name for op in subject.function.ops for name in op.inputs}
    for name in subject.function.inputs:
        if name not in used:
            yield name, "nothing reads this input, so the compiler may drop it and renumber the ports"


@_rule("trailing-identity", "make the identity's operand the output", fatal=False)
def _trailing_identity(subject: Subject) -> Breaches:
    for op in subject.ops_of("identity"):
        if op.output in subject.function.outputs:
            yield op, "an identity that gives an output has failed to compile"


@_rule("slice-offset", f"start each packed part at a multiple of {ALIGNMENT}", fatal=False)
def _slice_offset(subject: Subject) -> Breaches:
    for op in subject.ops_of(*ops.SLICES):
        if (offset := subject.width_offset(op.output)) % ALIGNMENT:
            yield op, f"the last-axis offset is {offset}, and unaligned offsets have given errors of 2%"


@_rule("matmul-both-transposed", "swap the operands and transpose the result", fatal=False)
def _matmul_both_transposed(subject: Subject) -> Breaches:
    for op in subject.ops_of("matmul"):
        if op.params["transpose_x"] and op.params["transpose_y"]:
            yield op, "no run with both transpose flags is published"


@_rule("int8-activations", "keep activations in fp16; int8 weights need no quantize op", fatal=False)
def _int8_activations(subject: Subject) -> Breaches:
    if not subject.chip.int8_activations:
        for op in subject.ops_of("quantize", "dequantize"):
            yield op, f"no run of {op.kind} on {subject.chip.name} is published"


@_rule("inline-tensor", "put it in the blob, or pass it as an input", fatal=False)
def _inline_tensor(subject: Subject) -> Breaches:
    for name, constant in subject.function.constants.items():
        if (
            isinstance(constant.value, np.ndarray)
            and constant.type.dtype == "fp16"
            and constant.type.size > 1
        ):
            yield name, "a float tensor written in the text has failed to compile"


@_rule("duplicate-name", "give each op the name of its variable", fatal=False)
def _duplicate_name(subject: Subject) -> Breaches:
    seen = set()
    for op in subject.function.ops:
        if op.name and op.name in seen:
            yield op, f"an earlier op also has the name {op.name!r}"
        seen.add(op.name)
