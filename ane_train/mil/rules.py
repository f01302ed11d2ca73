"""The hardware's rules. Each is a function that yields the places where a program breaks it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ane_train.errors import Error
from ane_train.mil import ops
from ane_train.mil.assemble import live_ops
from ane_train.mil.blob import BLOB_PATH, read_chunk
from ane_train.mil.chips import Chip
from ane_train.mil.ir import ALIGNMENT, BlobRef, Function, Module, Op, Quantized, TensorType

Findings = Iterator[tuple[Op | str, str]]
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


@dataclass(frozen=True)
class Rule:
    name: str
    way_out: str
    fatal: bool
    """False if breaking it only leaves the envelope that is known to be safe on every Mac."""
    find: Callable[[Subject], Findings]
    whole_program: bool


RULES: dict[str, Rule] = {}


def _rule(
    name: str, way_out: str, *, fatal: bool = True, whole_program: bool = False
) -> Callable[[Callable[[Subject], Findings]], None]:
    def register(find: Callable[[Subject], Findings]) -> None:
        RULES[name] = Rule(name, way_out, fatal, find, whole_program)

    return register


_REFUSED_OPS = re.compile(
    r"gather.*|scatter.*|random_.*|one_hot|topk|reduce_arg(max|min)|reduce_prod|cumsum|band_part|mod"
    r"|logical_x?or|shape|pad|rnn|gru|lstm"
)
_SUBSTITUTES = {
    "identity": "the variable itself",
    "slice_by_index": "slice_by_size",
    "linear": "conv or matmul",
    "relu": "maximum with 0",
    "sin": "a table in the blob",
    "cos": "a table in the blob",
}


@_rule("refused-op", "do this step on the host, and pass its result as an input")
def _refused_op(subject: Subject) -> Findings:
    for op in subject.function.ops:
        if _REFUSED_OPS.fullmatch(op.kind):
            yield op, f"the Neural Engine does not run {op.kind}"


@_rule("unsupported-op", "build it from the ops in docs/custom-programs.md")
def _unsupported_op(subject: Subject) -> Findings:
    for op in subject.function.ops:
        if op.kind not in ops.SIGNATURES and not _REFUSED_OPS.fullmatch(op.kind):
            hint = f" ({_SUBSTITUTES[op.kind]} does its job)" if op.kind in _SUBSTITUTES else ""
            yield op, f"{op.kind} is not among the supported ops{hint}"


@_rule("omitted-argument", "write every argument out")
def _omitted_argument(subject: Subject) -> Findings:
    for op in subject.function.ops:
        if op.omitted:
            yield op, f"it leaves out {', '.join(op.omitted)}, and the compiler has no defaults"


@_rule("dead-op", "remove it, or make its result an output")
def _dead_op(subject: Subject) -> Findings:
    live = {op.output for op in live_ops(subject.function.ops, set(subject.function.outputs))}
    for op in subject.function.ops:
        if op.output not in live:
            yield op, "no output depends on it, and the compiler can refuse unused ops"


@_rule("passthrough-output", "read that value on the host instead")
def _passthrough_output(subject: Subject) -> Findings:
    for name in subject.function.outputs:
        if name not in subject.producers:
            yield name, "this output is an input or a constant unchanged"


@_rule("graph-size", "split the function into several programs")
def _graph_size(subject: Subject) -> Findings:
    all_ops, limit = subject.function.ops, subject.chip.max_ops
    if len(all_ops) > limit:
        yield (
            all_ops[limit],
            f"the function has {len(all_ops)} ops; over {limit} can crash the compiler service",
        )


@_rule("port-type", "use fp16 inputs and outputs")
def _port_type(subject: Subject) -> Findings:
    allowed = ("fp16", "int8", "fp32") if subject.chip.fp32_io else ("fp16", "int8")
    for name, port in subject.ports.items():
        if port.dtype not in allowed:
            yield name, f"{subject.chip.name} takes no {port.dtype} input or output"
        elif not port.shape:
            yield name, "a port must be a tensor, not a scalar"


@_rule("element-type", "compute in fp16; cast only from an fp32 input or to an fp32 output")
def _element_type(subject: Subject) -> Findings:
    function = subject.function
    for op in subject.ops_of(*ops.SIGNATURES):
        dtypes = [function.types[name].dtype for name in op.inputs]
        if op.kind == "cast":
            pair = (dtypes[0], op.params["dtype"])
            entering = pair == ("fp32", "fp16") and op.inputs[0] in function.inputs
            leaving = pair == ("fp16", "fp32") and op.output in function.outputs
            if not (entering or leaving or pair == ("fp16", "fp16")):
                yield op, f"it casts {pair[0]} to {pair[1]} inside the graph"
        elif op.kind != "dequantize" and dtypes[-1] != "fp16":
            yield op, f"it works on {dtypes[-1]}"


@_rule("rank", "merge axes with reshape")
def _rank(subject: Subject) -> Findings:
    for name, declared in subject.function.types.items():
        if len(declared.shape) > 5:
            yield name, f"{declared} has more than 5 axes"
    for op in subject.ops_of("matmul"):
        if len(subject.shape(op.output)) > 4:
            yield op, "a matmul has at most 4 axes"


@_rule("contraction-limit", "split the contracted axis and add the parts")
def _contraction_limit(subject: Subject) -> Findings:
    chip = subject.chip
    for op in subject.ops_of("matmul"):
        depth = subject.shape(op.inputs[0])[-2 if op.params["transpose_x"] else -1]
        if depth > chip.max_contraction:
            yield op, f"it contracts over {depth}, and {chip.name} allows {chip.max_contraction}"


@_rule("axis-limit", "split the tensor along that axis, or pass packed operands as separate inputs")
def _axis_limit(subject: Subject) -> Findings:
    chip = subject.chip
    for name, declared in subject.function.types.items():
        for from_end, extent in enumerate(reversed(declared.shape)):
            limit = chip.max_extent if from_end < 2 else chip.max_channels
            if extent > limit:
                axis = ("width", "height", "channel count")[from_end] if from_end < 3 else "leading axis"
                yield name, f"the {axis} of {declared} is {extent}, and {chip.name} allows {limit}"


@_rule("conv-form", "use a 1x1 conv with one group, no stride and no padding, or a matmul")
def _conv_form(subject: Subject) -> Findings:
    for op in subject.ops_of("conv"):
        params, kernel = op.params, subject.shape(op.inputs[1])[2:]
        padded = params["pad_type"] == "custom" and any(params["pad"])
        if kernel != (1, 1) or params["groups"] != 1 or params["strides"] != (1, 1) or padded:
            yield op, "only the plain 1x1 convolution is supported"


@_rule("conv-inputs", "split the input channels and add the parts")
def _conv_inputs(subject: Subject) -> Findings:
    chip = subject.chip
    for op in subject.ops_of("conv"):
        if (channels := subject.shape(op.inputs[0])[1]) > chip.max_conv_inputs:
            yield op, f"it has {channels} input channels, and {chip.name} allows {chip.max_conv_inputs}"


@_rule("conv-runtime-weight", "use matmul for a weight that changes")
def _conv_runtime_weight(subject: Subject) -> Findings:
    for op in subject.ops_of("conv"):
        if op.inputs[1] not in subject.function.constants and subject.shape(op.inputs[0])[0] > 1:
            yield op, "a weight that is no constant crashes the compiler service at a batch above 1"


def _has_width_offset(op: Op | None) -> bool:
    return op is not None and op.kind == "slice_by_size" and any(op.params["begin"][-1:])


@_rule("concat-of-offset-slices", "slice on the channel or height axis, or pass the parts as separate inputs")
def _concat_of_offset_slices(subject: Subject) -> Findings:
    if not subject.chip.concatenates_offset_slices:
        for op in subject.ops_of("concat"):
            if sum(_has_width_offset(subject.producers.get(name)) for name in op.inputs) > 1:
                yield (
                    op,
                    f"{subject.chip.name} silently joins the wrong elements of slices at last-axis offsets",
                )


@_rule("concat-interleave", "set interleave to false")
def _concat_interleave(subject: Subject) -> Findings:
    for op in subject.ops_of("concat"):
        if op.params["interleave"]:
            yield op, "an interleaving concat is not supported"


@_rule("constant-attention-mask", "pass the mask as an input, or write out matmul, add, softmax and matmul")
def _constant_attention_mask(subject: Subject) -> Findings:
    varying = set(subject.function.inputs)
    for op in subject.function.ops:
        if op.kind == ops.ATTENTION and len(op.inputs) == 4 and op.inputs[3] not in varying:
            yield op, "the hardware silently ignores a constant attn_mask"
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)


@_rule("reduction-times-zero", "leave the term out")
def _reduction_times_zero(subject: Subject) -> Findings:
    reduced = {op.output for op in subject.ops_of(*ops.REDUCTIONS)}
    constants = subject.function.constants.items()
    zeros = {
        name for name, c in constants if isinstance(c.value, np.ndarray) and not c.type.shape and c.value == 0
    }
    for op in subject.ops_of("mul"):
        if reduced.intersection(op.inputs) and zeros.intersection(op.inputs):
            yield op, "a reduction times the scalar 0 crashes the compiler"


@_rule("quantized-axis", "put the output channels first and scale along axis 0")
def _quantized_axis(subject: Subject) -> Findings:
    for name, constant in subject.function.constants.items():
        if isinstance(constant.value, Quantized) and constant.value.axis != 0:
            yield name, f"constexpr_affine_dequantize along axis {constant.value.axis} is refused"


@_rule("blob-chunk", "pass the file in Apple's blob format, as ane_train.build and coremltools write it")
def _blob_chunk(subject: Subject) -> Findings:
    for name, constant in subject.function.constants.items():
        for part in constant.stored_parts():
            if isinstance(part.value, BlobRef):
                try:
                    read_chunk(subject.blobs, part.value, part.type)
                except Error as problem:
                    yield name, str(problem)


@_rule("blob-path", f"name the file {BLOB_PATH}", whole_program=True)
def _blob_path(subject: Subject) -> Findings:
    for path in subject.blobs:
        parts = path.split("/")
        if (
            parts[0] != "@model_path"
            or len(parts) < 2
            or {"", ".", ".."} & set(parts)
            or not path.isprintable()
        ):
            yield "", f"the blob path {path!r} is not a file below @model_path/"
        elif parts[1].lower() in ("model.mil", "net.plist", "data"):
            yield "", f"the blob path {path!r} collides with a file that the framework writes"


@_rule("one-weight-file", "merge them into one, as ane_train.compile does", whole_program=True)
def _one_weight_file(subject: Subject) -> Findings:
    if len(subject.blobs) > 1:
        yield "", f"it has {len(subject.blobs)} weight files, and macOS 27 refuses most programs with several"


@_rule("dialect", "start with program(1.3) and buildInfo, and use ios18", fatal=False, whole_program=True)
def _dialect(subject: Subject) -> Findings:
    module = subject.module
    opsets = sorted({function.opset for function in module.functions.values()})
    if module.version != "1.3" or opsets != ["ios18"]:
        yield (
            "",
            f"program({module.version}) with {', '.join(opsets)} is not the dialect proven on every chip",
        )
    if not module.has_build_info:
        yield "", "no program without buildInfo is known to compile"


@_rule("port-form", "use fp16 ports of the shape [1, C, H, W]", fatal=False)
def _port_form(subject: Subject) -> Findings:
    for name, port in subject.ports.items():
        if port.dtype != "fp16" or len(port.shape) != 4 or port.shape[0] != 1:
            yield name, f"{port} is not the form of port that is proven on every chip"


@_rule("port-width", f"pad the last axis to a multiple of {ALIGNMENT}", fatal=False)
def _port_width(subject: Subject) -> Findings:
    for name, port in subject.ports.items():
        if port.shape and port.shape[-1] % ALIGNMENT:
            yield name, f"the width {port.shape[-1]} makes the hardware pad each row"


@_rule("unused-input", "remove the input", fatal=False)
def _unused_input(subject: Subject) -> Findings:
    used = {name for op in subject.function.ops for name in op.inputs}
    for name in subject.function.inputs:
        if name not in used:
            yield name, "nothing reads this input, so the compiler may drop it and renumber the ports"


@_rule("slice-offset", f"start each packed part at a multiple of {ALIGNMENT}", fatal=False)
def _slice_offset(subject: Subject) -> Findings:
    for op in subject.ops_of("slice_by_size"):
        if _has_width_offset(op) and (offset := op.params["begin"][-1]) % ALIGNMENT:
            yield op, f"the last-axis offset is {offset}, and unaligned offsets have given errors of 2%"


@_rule("matmul-both-transposed", "swap the operands and transpose the result", fatal=False)
def _matmul_both_transposed(subject: Subject) -> Findings:
    for op in subject.ops_of("matmul"):
        if op.params["transpose_x"] and op.params["transpose_y"]:
            yield op, "no run with both transpose flags is published"


@_rule("int8-activations", "keep activations in fp16; int8 weights need no quantize op", fatal=False)
def _int8_activations(subject: Subject) -> Findings:
    if not subject.chip.int8_activations:
        for op in subject.ops_of("quantize", "dequantize"):
            yield op, f"no run of {op.kind} on {subject.chip.name} is published"


@_rule("inline-tensor", "put it in the blob, or pass it as an input", fatal=False)
def _inline_tensor(subject: Subject) -> Findings:
    for name, constant in subject.function.constants.items():
        if (
            isinstance(constant.value, np.ndarray)
            and constant.type.dtype == "fp16"
            and constant.type.size > 1
        ):
            yield name, "a float tensor written in the text has failed to compile"


@_rule("duplicate-name", "give each op the name of its variable", fatal=False)
def _duplicate_name(subject: Subject) -> Findings:
    seen = set()
    for op in subject.function.ops:
        if op.name and op.name in seen:
            yield op, f"an earlier op also has the name {op.name!r}"
        seen.add(op.name)
