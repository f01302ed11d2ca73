"""Runs batches on the GPU alone, for their log-probabilities and their gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from ane_train.data import Batch
from ane_train.gpu import gpu_errors
from ane_train.gpu.limits import MOST_SPARE_BYTES
from ane_train.gpu.network import check_network
from ane_train.gpu.passes import Gradient
from ane_train.gpu.pooled import pass_class
from ane_train.gpu.weights import GpuWeights
from ane_train.kernels import Spec
from ane_train.model import Model
from ane_train.runtime.balancing import Balancing
from ane_train.runtime.batch import token_weight
from ane_train.runtime.executor import Weigh
from ane_train.runtime.schedule import Counters, Task, interleave


class GpuExecutor:
    """Does what `Executor` does. Its values are fp32, so it has no scales to keep."""

    device_model = on_device = None
    is_calibrated = True
    loss_scale = 1.0
    is_scale_at_floor = False
    overlaps_update = False

    def __init__(
        self,
        model: Model,
        spec: Spec,
        gradients: Mapping[str, np.ndarray] | None = None,
        vocabulary: np.ndarray | None = None,
        is_shared: bool = False,
    ) -> None:
        check_network(model.config.network)
        self.spec, self.counters = spec, Counters()
        self.gpu_weights = GpuWeights(model, spec.quantize, is_shared=is_shared)
        self._model, self._gradients, self._vocabulary = model, gradients or {}, vocabulary
        self._pass_class = pass_class(model.config.network)
        self.update_shares = [list(self._gradients)]

    def prepare(self) -> None:
        with self.counters.timed("staging"), gpu_errors():
            self.gpu_weights.prepare()

    def admit(self, batch: Batch) -> None:
        """Takes any batch as it is."""

    def logprobs(self, batch: Batch) -> np.ndarray:
        self.prepare()
        with self.counters.timed("gpu"):
            return self.forward(batch)

    def logprobs_with(self, batch: Batch, adapter: Mapping[str, np.ndarray] | None) -> np.ndarray:
        self.prepare()
        with self.gpu_weights.with_adapter(adapter):
            return self.logprobs(batch)

    def features(self, batch: Batch) -> np.ndarray:
        self.prepare()
        with self.counters.timed("gpu"), _pass():
            return self._pass_class(self.gpu_weights, self.spec, batch).features()

    def keeping_scales(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(
        self,
        batch: Batch,
        weigh: Weigh,
        layer_done: Callable[[int], None] | None = None,
        wait: bool = True,
        usual_weight: float | None = None,
        balancing: Balancing | None = None,
    ) -> tuple[np.ndarray, bool]:
        return self.calibrate(batch, weigh, balancing), True

    def calibrate(self, batch: Batch, weigh: Weigh, balancing: Balancing | None = None) -> np.ndarray:
        self.prepare()
        with self.counters.timed("gpu"):
            return self.forward_and_backward(
                batch, weigh, lambda each: each.add_to(self._gradients), balancing=balancing
            )

    def forward(self, batch: Batch, check: Callable[[], None] = lambda: None) -> np.ndarray:
        """Gives the log-probabilities. Any thread may call it, once it is prepared."""
        with _pass():
            return self._pass_class(
                self.gpu_weights, self.spec, batch, (), self._vocabulary, check
            ).logprobs()

    def forward_and_backward(
        self,
        batch: Batch,
        weigh: Weigh,
        take: Callable[[Gradient], None],
        check: Callable[[], None] = lambda: None,
        balancing: Balancing | None = None,
    ) -> np.ndarray:
        """Does the same, and hands each part of the gradient to `take`."""
        with _pass():
            run = self._pass_class(
                self.gpu_weights, self.spec, batch, self._gradients, self._vocabulary, check
            )
            if balancing:
                run.balance(balancing.part(slice(None), token_weight(self.spec)))
            for gradient in run.backward(weigh(run.logprobs) * token_weight(self.spec)):
                take(gradient)
            return run.logprobs()

    def wait_for_gradients(self) -> None:
        """Returns at once, since a pass leaves nothing running."""

    def update(self, task: Task, following: Batch | None = None) -> None:
        with self.counters.timed("update"):
            interleave([task])
        self._model.mark_updated()

    def scales_to_json(self) -> dict[str, Any]:
        return {}

    def restore_scales(self, stored: dict[str, Any]) -> None:
        """Needs none of those that the Neural Engine stored."""

    def close(self) -> None:
        self.gpu_weights.clear()


@contextmanager
def _pass() -> Iterator[None]:
    with gpu_errors():
        yield
    if mx.get_cache_memory() > MOST_SPARE_BYTES:
        mx.clear_cache()
