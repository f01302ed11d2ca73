"""Named tensors in one buffer, and their first values."""

import math
from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import numpy as np

from ane_train.model.config import ModelConfig, Shapes, deepnet_scale
from ane_train.model.network import Network
from ane_train.model.quantized import Weight
from ane_train.support.errors import Error

INITIAL_DEVIATION = 0.02


class FlatParameters:
    """Zeroed fp32 tensors laid end to end, so that one pass or one message covers many of them."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], network: Network | None = None) -> None:
        self._network = network
        self.spans: dict[str, slice] = {}
        end = 0
        for name, shape in shapes.items():
            start, end = end, end + math.prod(shape)
            self.spans[name] = slice(start, end)
        self.buffer = np.zeros(end, np.float32)
        self.arrays = {name: self.buffer[span].reshape(shapes[name]) for name, span in self.spans.items()}

    def zeros_like(self) -> "FlatParameters":
        return FlatParameters({name: array.shape for name, array in self.arrays.items()}, self._network)

    def names_in(self, layer: int) -> list[str]:
        """Gives the names of the tensors that belong to one of the network's layers."""
        assert self._network
        prefix = self._network.parameter_name(layer, "")
        return [name for name in self.arrays if name.startswith(prefix)]

    def adopt(self, tensors: MutableMapping[str, Any]) -> None:
        """Copy tensors in and rebind the dict to the views, one by one, so that each original is freed."""
        check_shapes(shapes_of(tensors), shapes_of(self.arrays))
        for name, view in self.arrays.items():
            if tensors[name] is not view:
                view[...] = tensors[name]
                tensors[name] = view


def shapes_of(tensors: Mapping[str, Weight]) -> Shapes:
    return {name: tensor.shape for name, tensor in tensors.items()}


def check_shapes(found: Shapes, expected: Shapes) -> None:
    """Raise an Error that names the missing, unexpected and misshapen tensors."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    if any(faults.values()):
        listed = "; ".join(f"{kind}: {_first_few(names)}" for kind, names in faults.items() if names)
        raise Error(f"the tensors do not match the configuration ({listed})")


def _first_few(names: Collection[str], limit: int = 4) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(list(names)[:limit]) + rest


def generator(seed: int) -> np.random.Generator:
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise Error(f"the seed must be a whole number, 0 or more, not {seed!r}")
    return np.random.default_rng(seed)


def uniform(random: np.random.Generator, shape: tuple[int, ...], bound: float) -> np.ndarray:
    values = random.random(shape, np.float32)
    values -= 0.5
    values *= 2 * bound
    return values


def initial_parameters(config: ModelConfig, seed: int) -> dict[str, Weight]:
    """Draws a new model's weights, with GPT-2's variances.

    They are uniform, because that is several times quicker than a normal draw.
    """
    random = generator(seed)
    # Each branch starts at 1/sqrt(2L), through the residual scale or else through its last matrix.
    branch = deepnet_scale(config.num_hidden_layers) / config.residual_scale
    parameters: dict[str, Weight] = {}
    for name, parameter in config.parameters().items():
        if len(shape := parameter.shape) == 1:
            parameters[name] = np.full(shape, parameter.start, np.float32)
        else:
            deviation = INITIAL_DEVIATION * (branch if config.writes_to_residual(name) else 1)
            parameters[name] = uniform(random, shape, math.sqrt(3) * deviation)
    return parameters
