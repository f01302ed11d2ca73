"""Replays a program through coremltools' MIL builder, which is Apple's own statement of each op."""

import warnings

import numpy as np
import pytest

from ane_train import mil
from ane_train.mil.ops import SIGNATURES


def replay(source, module=None):
    """Asserts that coremltools accepts each op of a `mil.Source` and infers the type that the text states.

    Gives the kinds of op that it has checked, and skips the test if coremltools is missing.
    `module` is the parsed text, if the caller has it already.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip("coremltools")
        functions = (module or mil.parse(source.text)).functions.values()
        return set().union(*(_replay_function(function, source.blobs) for function in functions))


def _replay_function(function, blobs):
    from coremltools import target
    from coremltools.converters.mil.mil import Builder, Function, types

    values, kinds = {}, set()

    def call(kind, names, arguments):
        place = f"{kind} {names[0]} in {function.name}"
        try:
            results = getattr(Builder, kind)(**arguments)
        except Exception as error:
            raise AssertionError(f"coremltools refuses {place}: {error}") from error
        for name, result in zip(names, results if kind == "split" else [results], strict=True):
            inferred = mil.TensorType(types.builtin_to_string(result.dtype), tuple(result.shape))
            stated = function.types[name]
            assert inferred == stated, f"{place} is stated as {stated}, but coremltools infers {inferred}"
            values[name] = result
        kinds.add(kind)

    def array(constant):
        return mil.read_constant(constant, blobs)[()]

    ports = {
        name: Builder.placeholder(port.shape, types.string_to_builtin(port.dtype))
        for name, port in function.inputs.items()
    }
    with Function(ports, opset_version=getattr(target, function.opset.replace("ios", "iOS"))) as theirs:
        values |= theirs.inputs
        for name, constant in function.constants.items():
            if isinstance(constant.value, mil.Quantized):
                keys = ("quantized_data", "scale", "zero_point")
                parts = dict(zip(keys, map(array, constant.stored_parts()), strict=True))
                call("constexpr_affine_dequantize", [name], parts | {"axis": constant.value.axis})
            else:
                call("const", [name], {"val": array(constant)})
        for op in function.ops:
            operands = [values[name] for name in op.inputs]
            operands = [operands] if op.kind == "concat" else operands
            arguments = dict(zip(SIGNATURES[op.kind].operands, operands, strict=False))
            arguments |= {key: _parameter(value) for key, value in op.params.items()}
            call(op.kind, op.outputs, arguments)
    return kinds


def _parameter(value):
    return (
        np.float16(value) if isinstance(value, float) else list(value) if isinstance(value, tuple) else value
    )
