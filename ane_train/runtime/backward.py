"""The backward pass over the layers. The residual's gradient stays on the host, unscaled, in fp32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

import numpy as np

from ane_train import native
from ane_train.kernels import ATTENTION, BLOCKS, FFN, Block, Plan, parameter_name
from ane_train.model.config import EMBEDDING, FINAL_NORM
from ane_train.runtime import (
    Dispatcher,
    ForwardPass,
    Levels,
    Pipeline,
    Region,
    Schedule,
    Turns,
    block_site,
)
from ane_train.runtime.parameter_gradients import Operands, ParameterGradients

UNREAD_GRADIENTS = {"d_probs", "d_q", "d_k", "d_v", "d_gate", "d_up"}
"""They can pass from kernel to kernel unseen, so an audit looks at them now and then."""


def loss_scales(layers: int) -> Levels:
    """The scale at which gradients reach the device: one for each block, and last the classifier's."""
    return Levels(2 * layers + 1, start=2.0**8, target=2.0**10, least=2.0**-10, most=2.0**40)


class BackwardPass:
    """Adds to `gradients`, starting from `d_features`."""

    def __init__(
        self,
        pipeline: Pipeline,
        plan: Plan,
        forward: ForwardPass,
        queue: native.GemmQueue,
        gradients: Mapping[str, np.ndarray],
        scales: Levels,
        device_scales: Levels,
    ) -> None:
        self._pipeline = pipeline
        self._plan = plan
        self._forward = forward
        self._gradients = gradients
        self._scales = scales
        self._device_scales = device_scales
        self.d_features = np.zeros_like(forward.features)
        self._d_residual = np.zeros_like(forward.features)
        self._d_normalised = np.zeros_like(forward.features)
        self._layer_done: Callable[[int], None] | None = None

        self.schedule = Schedule(pipeline.counters)
        self.schedule.add("norms", self._final_norm)
        depth = plan.recipe.queued_layers
        operands = {(block, slot): Operands(plan, block, queue) for block in BLOCKS for slot in range(depth)}
        uncollected = None
        for layer in reversed(range(plan.recipe.config.num_hidden_layers)):
            for block in reversed(BLOCKS):
                uncollected = self._add_block(layer, block, operands[block, layer % depth], uncollected)
        if uncollected:
            uncollected.collect()
        self.schedule.add("dw_wait", queue.wait_all)
        if EMBEDDING in gradients:
            scatter = partial(native.embed_backward, self._d_residual, forward.tokens, gradients[EMBEDDING])
            self.schedule.add("embedding", scatter)

    def turns(self, audit: bool, layer_done: Callable[[int], None] | None) -> Turns:
        """`layer_done` hears of layers whose gradients are complete, while earlier layers still run."""
        self._layer_done = layer_done
        return self.schedule.turns(audit)

    def _final_norm(self) -> None:
        forward = self._forward
        self._d_residual.fill(0)
        self._norm_backward(FINAL_NORM, self.d_features, forward.residuals[-1])

    def _norm_backward(self, gain: str, dy: np.ndarray, x: np.ndarray) -> None:
        values, inverse_rms = self._pipeline.weights.on_host(gain), self._forward.inverse_rms
        native.rmsnorm_backward(dy, x, values, inverse_rms, self._d_residual, self._gradients.get(gain))

    def _add_block(
        self, layer: int, block: Block, operands: Operands, uncollected: ParameterGradients | None
    ) -> ParameterGradients:
        pipeline, schedule, scales = self._pipeline, self.schedule, self._scales
        config, site = self._plan.recipe.config, block_site(layer, block)
        x, gain = self._forward.residuals[site], parameter_name(layer, block.norm)
        incoming = self._home(f"d_{block.name}_out", layer)
        work = ParameterGradients(
            pipeline,
            self._plan,
            schedule,
            layer,
            block,
            operands,
            self._gradients,
            self._forward.gains,
            scales,
            self._device_scales,
        )

        def feed() -> None:
            scales.see(site, incoming.write(self._d_residual, scales.values[site] * config.residual_scale))

        def renormalise() -> None:
            normalised, inverse_rms = operands.arrays[f"{block.name}_in"], self._forward.inverse_rms
            native.rmsnorm_forward(
                x, pipeline.weights.on_host(gain), config.rms_norm_eps, inverse_rms, normalised
            )

        def read(result: Region, base: np.ndarray | None) -> None:
            scales.see(site, result.read(self._d_normalised, 1 / scales.values[site], base))

        schedule.add("staging", feed, incoming.nbytes)
        dispatcher = Dispatcher(pipeline, schedule, layer)
        for kernel in self._plan.backward[block]:
            if block is FFN and self._plan.silu_on_host and "d_gate" in kernel.inputs.slots:
                dispatcher.finish()
                self._add_host_silu(layer)
            dispatcher.start(kernel)

        if uncollected:
            uncollected.collect()
        schedule.add("dw_wait", operands.wait)
        # That layer had these operands last, so all of its products are now done.
        above = layer + self._plan.recipe.queued_layers
        if block is ATTENTION and above < config.num_hidden_layers:
            schedule.add("reduce", partial(self._announce, above))
        work.keep_output_gradient(self._d_residual)
        schedule.add("norms", renormalise)
        dispatcher.finish()

        results = {name for kernel in self._plan.backward[block] for name in kernel.outputs.slots}
        for name in sorted(results & UNREAD_GRADIENTS):
            unread = pipeline.workspace.home(name, layer)
            schedule.add_audit(partial(self._audit, site, unread), unread.nbytes)
        for index, name in enumerate(self._plan.input_gradients(block)):
            result = self._home(name, layer)
            schedule.add(
                "staging", partial(read, result, self._d_normalised if index else None), result.nbytes
            )
        work.start_on_device()
        schedule.add("norms", partial(self._norm_backward, gain, self._d_normalised, x))
        return work

    def _add_host_silu(self, layer: int) -> None:
        regions = [self._home(name, layer) for name in ("d_hidden", "gate", "up", "d_gate", "d_up")]
        writes = {region.surface: index >= 3 for index, region in enumerate(regions)}

        def differentiate() -> None:
            with ExitStack() as locks:
                for surface, write in writes.items():
                    locks.enter_context(surface.locked(write))
                peak = native.silu_backward(*(region.values for region in regions))
            self._scales.see(block_site(layer, FFN), peak)

        self.schedule.add("silu", differentiate, sum(region.nbytes for region in regions))

    def _audit(self, site: int, region: Region) -> None:
        self._scales.see(site, region.peak())

    def _announce(self, layer: int) -> None:
        if self._layer_done:
            self._layer_done(layer)

    def _home(self, value: str, layer: int) -> Region:
        return self._pipeline.workspace.home(value, layer).crop(self._plan.recipe.size(value))
