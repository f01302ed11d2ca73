"""The forward pass. The residual stream stays on the host in fp32; the branches run on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ane_train import mil, native
from ane_train.kernels import BLOCKS, Block, Kernel, Recipe, parameter_name
from ane_train.kernels.attention import VALUE_BOOST
from ane_train.model.config import EMBEDDING, FINAL_NORM
from ane_train.runtime.levels import Levels
from ane_train.runtime.pipeline import Dispatcher, Pipeline
from ane_train.runtime.region import LevelInput, Region
from ane_train.runtime.schedule import Schedule, Turns, take_turns

LARGEST_SQUARE_SUM = 2.0**14
MATMUL_LIMIT = min(chip.matmul_limit for chip in mil.CHIPS.values())
TAP_LIMITS = dict.fromkeys(("q", "k", "gate", "up"), MATMUL_LIMIT) | {
    "v": MATMUL_LIMIT / VALUE_BOOST,
    "hidden": math.inf,
}

AfterKernel = Callable[[Kernel, int, Dispatcher, Schedule], None]
"""Lets a caller schedule host work between the kernels of a layer."""


class ForwardPass:
    """Turns `tokens` into `features`, the classifier's input, [width, tokens]."""

    def __init__(
        self,
        pipeline: Pipeline,
        recipe: Recipe,
        kernels: Mapping[Block, Sequence[Kernel]],
        gains: Levels,
        after_kernel: AfterKernel | None = None,
    ) -> None:
        config = recipe.config
        blocks, shape = 2 * config.num_hidden_layers, (config.hidden_size, recipe.tokens)
        self._pipeline = pipeline
        self._recipe = recipe
        self.gains = gains
        self.tokens = np.zeros(recipe.tokens, np.int32)
        self.features = np.zeros(shape, np.float32)
        self.inverse_rms = np.zeros(recipe.tokens, np.float32)
        self.residuals = [np.zeros(shape, np.float32) for _ in range(blocks + 1 if recipe.backward else 1)]
        """The input of each block and of the final norm; with no backward pass they are all one array."""
        self.residuals *= 1 if recipe.backward else blocks + 1
        self.square_spread = 0.0
        """With norms on the device: the largest ratio between two tokens' sums of squares."""

        self.schedule = Schedule(pipeline.counters)
        self.schedule.add("embedding", self._embed)
        for layer in range(config.num_hidden_layers):
            for block in BLOCKS:
                self._add_block(layer, block, kernels[block], after_kernel)
        self.schedule.add("norms", self._final_norm)

    def run(self) -> None:
        take_turns([self.turns()])

    def turns(self, audit: bool = False) -> Turns:
        """An audit also looks at the taps: an overflow inside a block can leave its result finite."""
        self.gains.clear()
        self.square_spread = 0.0
        return self.schedule.turns(audit)

    def _embed(self) -> None:
        table = self._pipeline.model.parameters[EMBEDDING]
        if table.dtype == np.float32:
            native.embed(table, self.tokens, self.residuals[0])
        else:
            self.residuals[0][...] = table[self.tokens].T

    def _final_norm(self) -> None:
        gain, epsilon = self._pipeline.weights.on_host(FINAL_NORM), self._recipe.config.rms_norm_eps
        native.rmsnorm_forward(self.residuals[-1], gain, epsilon, self.inverse_rms, self.features)

    def _add_block(
        self, layer: int, block: Block, kernels: Sequence[Kernel], after_kernel: AfterKernel | None
    ) -> None:
        config, home, gains = self._recipe.config, self._pipeline.workspace.home, self.gains
        site = block_site(layer, block)
        x, y = self.residuals[site : site + 2]
        gain_input = LevelInput(home(f"{block.name}_gain", layer))
        branch = home(f"{block.name}_out", layer).crop(config.hidden_size)
        feed = self._scaled_feed if self._recipe.norm_on_device else self._normalised_feed
        write_input = feed(layer, block, x)

        def begin() -> None:
            gain_input.set(gains.values[site])
            write_input()

        def add_branch() -> None:
            gains.see(site, branch.read(y, config.residual_scale / gains.values[site], x))

        self.schedule.add("norms", begin, branch.nbytes)
        dispatcher = Dispatcher(self._pipeline, self.schedule, layer)
        for kernel in kernels:
            dispatcher.start(kernel)
            if after_kernel:
                after_kernel(kernel, layer, dispatcher, self.schedule)
        dispatcher.finish()
        self.schedule.add("staging", add_branch, branch.nbytes)
        if self._recipe.backward:
            for name in sorted(
                {name for kernel in kernels for name in kernel.outputs.slots} & TAP_LIMITS.keys()
            ):
                tap = home(name, layer)
                self.schedule.add_audit(partial(self._audit, site, name, tap), tap.nbytes)

    def _audit(self, site: int, name: str, tap: Region) -> None:
        peak = tap.peak()
        if peak >= TAP_LIMITS[name]:
            self.gains.see(site, math.inf)
        elif name == "hidden":
            self.gains.see(site, peak / 4)

    def _normalised_feed(self, layer: int, block: Block, x: np.ndarray) -> Callable[[], object]:
        region = self._pipeline.workspace.home(f"{block.name}_in", layer).crop(len(x))
        on_host, gain = self._pipeline.weights.on_host, parameter_name(layer, block.norm)
        epsilon = self._recipe.config.rms_norm_eps

        def write() -> None:
            # The device would add infinities of both signs up to zero.
            if region.write_normalised(x, on_host(gain), epsilon, self.inverse_rms) == math.inf:
                self.gains.see(block_site(layer, block), math.inf)

        return write

    def _scaled_feed(self, layer: int, block: Block, x: np.ndarray) -> Callable[[], object]:
        """For a norm on the device: scales the residual so that no token's sum of squares can overflow."""
        region = self._pipeline.workspace.home(f"{block.name}_residual", layer).crop(len(x))
        floor_input = LevelInput(self._pipeline.workspace.home(f"{block.name}_floor", layer))
        floor = len(x) * self._recipe.config.rms_norm_eps
        squares = np.zeros(x.shape[1], np.float32)

        def write() -> None:
            np.einsum("ct,ct->t", x, x, out=squares)
            least, most = float(squares.min()) + floor, float(squares.max()) + floor
            scale = 1.0
            if math.isfinite(most) and least > 0:
                self.square_spread = max(self.square_spread, most / least)
                scale = 2.0 ** math.floor(math.log2(LARGEST_SQUARE_SUM / most) / 2)
            floor_input.set(floor * scale * scale)
            region.write(x, scale)

        return write


def block_site(layer: int, block: Block) -> int:
    return 2 * layer + BLOCKS.index(block)
