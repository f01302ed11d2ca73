"""What config.json says of how the weights are stored: their type, or MLX's quantisation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ane_train.model.config import Shapes
from ane_train.model.mapped import is_mapped
from ane_train.model.quantized import (
    BITS,
    FLOAT_TYPES,
    GROUP_SIZE,
    QuantizedWeight,
    Weight,
    first_part,
    is_quantizable,
    stored_tensors,
)
from ane_train.support.errors import Error

QUANTIZATION_KEYS = ("quantization", "quantization_config")

_MLX_DEFAULTS = {"bits": 4, "group_size": GROUP_SIZE}
_ADVICE = "use the model's fp32, fp16 or bf16 release, or one in MLX's affine format (mlx_lm.convert -q)"


@dataclass(frozen=True)
class Quantization:
    bits: int
    group_size: int = GROUP_SIZE


@dataclass(frozen=True)
class Storage:
    """How a model's weights are stored. `dtype` is that of the floats, scales and biases included.

    `modules` holds the layers that differ from `quantization`, with None for one that is left in floats.
    """

    dtype: str = "float32"
    quantization: Quantization | None = None
    modules: dict[str, Quantization | None] = field(default_factory=dict)
    is_mapped: bool = False
    """Whether they stay in a file, so that they take memory only while they are read."""
    rounded_to: int | None = None
    """The `base_bits` of the model's adapter."""

    @classmethod
    def of(cls, parameters: Mapping[str, Weight]) -> "Storage":
        """Describes how a loaded model's weights are stored."""
        matrices = {name: first_part(weight) for name, weight in parameters.items()}
        modules = {
            name.removesuffix(".weight"): Quantization(weight.bits, weight.group_size)
            if isinstance(weight, QuantizedWeight)
            else None
            for name, weight in matrices.items()
            if weight.ndim == 2
        }
        usual, table = (
            next(filter(None, modules.values()), None),
            max(matrices.values(), key=lambda each: each.size),
        )
        dtype = (table.scales if isinstance(table, QuantizedWeight) else table).dtype.name
        return cls(
            dtype if dtype in FLOAT_TYPES else "float32",
            usual,
            {module: own for module, own in modules.items() if own != usual},
            any(map(is_mapped, stored_tensors(parameters).values())),
        )

    def __str__(self) -> str:
        if self.quantization is None:
            return self.dtype
        mixed = any(own != self.quantization for own in self.modules.values())
        usual = f"{self.quantization.bits} bits in groups of {self.quantization.group_size}"
        return f"{usual}, but for some layers" if mixed else usual

    def nbytes(self, shapes: Shapes) -> int:
        """Gives the size of the parameters that have these names and shapes."""
        float_bytes, total = 4 if self.dtype == "float32" else 2, 0
        for name, shape in shapes.items():
            values, own = math.prod(shape), self.modules.get(name.removesuffix(".weight"), self.quantization)
            if own and is_quantizable(shape, own.group_size):
                total += values * own.bits // 8 + 2 * float_bytes * values // own.group_size
            else:
                total += values * float_bytes
        return total


def parse_storage(settings: dict[str, Any]) -> Storage:
    """Refuses every scheme but MLX's affine one. A config that names no type counts as fp32, the largest."""
    places = [each for each in (settings, settings.get("text_config")) if isinstance(each, dict)]
    named = (each.get(key) for each in places for key in ("dtype", "torch_dtype"))
    dtype = next((each for each in named if each in FLOAT_TYPES), "float32")
    # mlx-lm writes both keys, and reads the first.
    if mlx := settings.get("quantization"):
        usual = _parse_affine("quantization", mlx, {})
        modules = {
            module: _parse_affine(f"quantization.{module}", own, _MLX_DEFAULTS) if own is not False else None
            for module, own in mlx.items()
            if own is False or isinstance(own, dict)
        }
        return Storage(dtype, usual, modules, is_mapped=True)
    if other := settings.get("quantization_config"):
        raise Error(f"quantization_config: {_scheme_of(other)} are not read; {_ADVICE}")
    return Storage(dtype, is_mapped=True)


def _parse_affine(key: str, settings: object, defaults: dict[str, int]) -> Quantization:
    if not isinstance(settings, dict):
        raise Error(f"{key} must be an object with bits and group_size, not {settings!r:.60}")
    settings = defaults | {name: value for name, value in settings.items() if value is not None}
    if (mode := settings.get("mode", "affine")) != "affine":
        raise Error(f"{key}: {mode!s:.60} weights are not read; {_ADVICE}")
    if "quant_method" in settings:
        raise Error(f"{key}: {_scheme_of(settings)} are not read; {_ADVICE}")
    bits, group_size = settings.get("bits"), settings.get("group_size")
    if not isinstance(bits, int) or bits not in BITS:
        raise Error(f"{key}.bits must be one of {', '.join(map(str, BITS))}, not {bits!r:.60}")
    if not isinstance(group_size, int) or group_size < 8 or group_size % 8:
        raise Error(f"{key}.group_size must be a multiple of 8, not {group_size!r:.60}")
    return Quantization(bits, group_size)


def _scheme_of(settings: object) -> str:
    if isinstance(settings, dict):
        if method := settings.get("quant_method") or settings.get("mode"):
            return f"{method!s:.60} weights"
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return "bitsandbytes weights"
    return "quantised weights with no quant_method"
