"""Writes a module as MIL text, in the forms that hardware has accepted."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ane_train.mil.ir import BlobRef, Constant, Function, Module, Op, Quantized, TensorType
from ane_train.mil.ops import REDUCTIONS, SIGNATURES, Mask

_HEADER = (
    "program(1.3)\n"
    '[buildInfo = dict<string, string>({{"coremlc-component-MIL", "3510.2.1"}, '
    '{"coremlc-version", "3505.4.1"}, {"coremltools-component-milinternal", ""}, '
    '{"coremltools-version", "9.0"}})]'
)
_SCALAR_DTYPES = {bool: "bool", int: "int32", float: "fp16", str: "string"}


class Names:
    """Hands out numbered variable names that nothing else in a function uses."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counters: dict[str, itertools.count[int]] = defaultdict(itertools.count)

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}{next(self._counters[stem])}") in self._taken:
            pass
        self._taken.add(name)
        return name


def to_text(module: Module) -> str:
    lines = [line for function in module.functions.values() for line in _FunctionPrinter(function).lines()]
    return "\n".join([_HEADER, "{", *lines, "}", ""])


def _element(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        mantissa, exponent = value.hex().split("p")
        return f"{mantissa.rstrip('0').rstrip('.')}p{exponent}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_element, value))}]"
    return f'"{value}"' if isinstance(value, str) else str(value)


def _literal(constant: Constant) -> str:
    value = constant.value
    assert not isinstance(value, Quantized)
    if isinstance(value, BlobRef):
        return f'{constant.type}(BLOBFILE(path = string("{value.path}"), offset = uint64({value.offset})))'
    return f"{constant.type}({_element(value.tolist())})"


class _FunctionPrinter:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._names = Names(function.types)
        self._statements: list[str] = []
        self._parameters: dict[tuple[str, str], str] = {}

    def lines(self) -> list[str]:
        function = self._function
        for name, constant in function.constants.items():
            self._constant(name, constant)
        for op in function.ops:
            self._op(op)
        ports = ", ".join(f"{port} {name}" for name, port in function.inputs.items())
        return [
            f"    func {function.name}<{function.opset}>({ports}) {{",
            *(f"        {statement};" for statement in self._statements),
            f"    }} -> ({', '.join(function.outputs)});",
        ]

    def _const(self, name: str, declared: TensorType, literal: str) -> None:
        self._statements.append(f'{declared} {name} = const()[name = string("{name}"), val = {literal}]')

    def _constant(self, name: str, constant: Constant) -> None:
        value = constant.value
        if not isinstance(value, Quantized):
            self._const(name, constant.type, _literal(constant))
            return
        self._statements.append(
            f"{constant.type} {name} = constexpr_affine_dequantize()[axis = int32({value.axis}), "
            f'name = string("{name}"), quantized_data = {_literal(value.data)}, '
            f"scale = {_literal(value.scale)}, zero_point = {_literal(value.zero_point)}]"
        )

    def _parameter(self, key: str, value: Any) -> str:
        if isinstance(value, tuple):
            declared = TensorType("bool" if isinstance(value, Mask) else "int32", (len(value),))
        else:
            declared = TensorType(_SCALAR_DTYPES[type(value)], ())
        literal = f"{declared}({_element(value)})"
        if (key, literal) not in self._parameters:
            name = self._parameters[key, literal] = self._names.fresh(f"{key}_")
            self._const(name, declared, literal)
        return self._parameters[key, literal]

    def _op(self, op: Op) -> None:
        types = self._function.types
        if op.kind == "concat":
            arguments = {"values": f"({', '.join(op.inputs)})"}
        else:
            arguments = dict(zip(SIGNATURES[op.kind].operands, op.inputs, strict=False))
        params = dict(op.params)
        # -1 is the spelling of the last axis that has run on every chip.
        last = len(types[op.inputs[0]].shape) - 1
        if op.kind == "softmax" and params["axis"] == last:
            params["axis"] = -1
        if op.kind in REDUCTIONS and params["axes"] == (last,):
            params["axes"] = (-1,)
        arguments |= {key: self._parameter(key, value) for key, value in params.items()}
        results = ", ".join(f"{types[name]} {name}" for name in op.outputs)
        call = ", ".join(f"{key} = {arguments[key]}" for key in sorted(arguments))
        self._statements.append(f'{results} = {op.kind}({call})[name = string("{op.output}")]')
