"""Runs some rows of each batch on the GPU, while the device runs the others."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from ane_train.data import Batch
from ane_train.gpu.executor import GpuExecutor
from ane_train.gpu.passes import Gradient
from ane_train.runtime.balancing import Balancing
from ane_train.runtime.batch import token_weight
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.executor import Executor, Weigh
from ane_train.runtime.schedule import Task

T = TypeVar("T")


class SharedExecutor:
    """Does what `Executor` does. The GPU's spec is that of the whole batch, and the device has fewer rows.

    The GPU takes the last rows, in multiples of `rows_together`. Its gradients are added after the device's,
    so that no result depends on timing.
    """

    overlaps_update = False

    def __init__(
        self, device: Executor, gpu: GpuExecutor, gradients: Mapping[str, np.ndarray], rows_together: int = 1
    ) -> None:
        self.on_device, self._gpu, self._gradients, self._together = device, gpu, gradients, rows_together
        self.spec, self.gpu_weights = gpu.spec, gpu.gpu_weights
        self.counters = gpu.counters = device.counters
        self.busy_seconds = (0.0, 0.0)
        """How long the device and the GPU took over the last pass."""

    @property
    def device_model(self) -> DeviceModel:
        return self.on_device.device_model

    @property
    def update_shares(self) -> list[list[str]]:
        return self.on_device.update_shares

    @property
    def is_calibrated(self) -> bool:
        return self.on_device.is_calibrated

    @property
    def loss_scale(self) -> float:
        return self.on_device.loss_scale

    @property
    def is_scale_at_floor(self) -> bool:
        return self.on_device.is_scale_at_floor

    def prepare(self) -> None:
        self._gpu.prepare()  # first, so that the device takes the weights from where they have moved to
        self.on_device.prepare()

    def admit(self, batch: Batch) -> None:
        self.on_device.admit(batch)

    def logprobs(self, batch: Batch) -> np.ndarray:
        return self._logprobs(batch, self.on_device.logprobs)

    def logprobs_with(self, batch: Batch, adapter: Mapping[str, np.ndarray] | None) -> np.ndarray:
        self._gpu.prepare()
        with self.gpu_weights.with_adapter(adapter):
            return self._logprobs(batch, lambda own: self.on_device.logprobs_with(own, adapter))

    def features(self, batch: Batch) -> np.ndarray:
        own, others = self._split(batch)
        found = self.on_device.features(own)
        return np.concatenate([found, self._gpu.features(others)]) if others.targets else found

    def keeping_scales(self) -> AbstractContextManager[None]:
        return self.on_device.keeping_scales()

    def backward(
        self,
        batch: Batch,
        weigh: Weigh,
        layer_done: Callable[[int], None] | None = None,
        wait: bool = True,
        usual_weight: float | None = None,
        balancing: Balancing | None = None,
    ) -> tuple[np.ndarray, bool]:
        """Calls no `layer_done`, since no layer's gradient is whole before both units have finished."""
        usual = usual_weight and usual_weight * self._weight_ratio
        return self._both(batch, weigh, balancing, partial(self.on_device.backward, usual_weight=usual))

    def calibrate(self, batch: Batch, weigh: Weigh, balancing: Balancing | None = None) -> np.ndarray:
        def run_device(own: Batch, weigh: Weigh, balancing: Balancing | None) -> tuple[np.ndarray, bool]:
            return self.on_device.calibrate(own, weigh, balancing), True

        return self._both(batch, weigh, balancing, run_device)[0]

    def wait_for_gradients(self) -> None:
        self.on_device.wait_for_gradients()

    def update(self, task: Task, following: Batch | None = None) -> None:
        self.on_device.update(task)

    def scales_to_json(self) -> dict[str, Any]:
        return self.on_device.scales_to_json()

    def restore_scales(self, stored: dict[str, Any]) -> None:
        self.on_device.restore_scales(stored)

    def close(self) -> None:
        self._gpu.close()
        self.on_device.close()

    @property
    def _weight_ratio(self) -> float:
        """What turns the weight that the device gives a target into that of the whole batch."""
        return token_weight(self.spec) / token_weight(self.on_device.spec)

    def _split(self, batch: Batch) -> tuple[Batch, Batch]:
        """Gives the device's rows and the GPU's. A short batch is split in the same proportion."""
        most, together = self.on_device.spec.step_rows, self._together
        groups = -(-len(batch.tokens) * most // (self.spec.step_rows * together))
        first = min(most, groups * together)
        return batch.only(slice(first)), batch.only(slice(first, None))

    def _logprobs(self, batch: Batch, run_device: Callable[[Batch], np.ndarray]) -> np.ndarray:
        own, others = self._split(batch)
        self._gpu.prepare()
        beside = _Beside()
        return np.concatenate(
            self._run(beside, lambda: run_device(own), lambda: self._gpu.forward(others, beside.check))
        )

    def _both(
        self,
        batch: Batch,
        weigh: Weigh,
        balancing: Balancing | None,
        run_device: Callable[..., tuple[np.ndarray, bool]],
    ) -> tuple[np.ndarray, bool]:
        own, others = self._split(batch)
        self._gpu.prepare()
        beside, gradients, first = _Beside(), list[Gradient](), len(own.tokens)

        def device_weights(logprobs: Callable[[], np.ndarray]) -> np.ndarray:
            return weigh(lambda: beside.exchange(0, logprobs()))[:first] * self._weight_ratio

        def gpu_weights(logprobs: Callable[[], np.ndarray]) -> np.ndarray:
            return weigh(lambda: beside.exchange(1, logprobs()))[first:]

        on_device = balancing and balancing.part(slice(first), self._weight_ratio)
        on_gpu = balancing and balancing.part(slice(first, None))
        (logprobs, in_range), other_logprobs = self._run(
            beside,
            lambda: run_device(own, device_weights, balancing=on_device),
            lambda: self._gpu.forward_and_backward(
                others, gpu_weights, gradients.append, beside.check, on_gpu
            ),
        )
        with self.counters.timed("gpu"):
            while gradients:
                gradients.pop(0).add_to(self._gradients)
        return np.concatenate([logprobs, other_logprobs]), in_range

    def _run(
        self, beside: _Beside, run_device: Callable[[], T], run_gpu: Callable[[], np.ndarray]
    ) -> tuple[T, np.ndarray]:
        """Runs both at once. If either fails or is interrupted, it raises that once both have stopped."""
        try:
            start = perf_counter()
            beside.start(run_gpu)
            own, seconds = run_device(), perf_counter() - start
            with self.counters.timed("gpu"):
                others = beside.result.result()
            self.busy_seconds = seconds, beside.seconds
            return own, others
        finally:
            beside.stop()


class _Beside:
    """The thread that drives the GPU through one pass."""

    def __init__(self) -> None:
        self.result: Future[np.ndarray] = Future()
        self._logprobs: list[Future[np.ndarray]] = [Future(), Future()]
        self.seconds = 0.0
        self._is_stopped = False
        self._thread: threading.Thread | None = None

    def start(self, work: Callable[[], np.ndarray]) -> None:
        thread = threading.Thread(target=self._work, args=(work,), name="ane_train GPU")
        thread.start()
        self._thread = thread

    def check(self) -> None:
        if self._is_stopped:
            raise CancelledError

    def exchange(self, side: int, own: np.ndarray) -> np.ndarray:
        """Gives the log-probabilities of all rows, to a loss that needs them. The device is side 0."""
        if not self._logprobs[side].done():
            self._logprobs[side].set_result(own)
        return np.concatenate([each.result() for each in self._logprobs])

    def stop(self) -> None:
        self._is_stopped = True
        self._logprobs[0].cancel()
        if self._thread:
            self._thread.join()

    def _work(self, work: Callable[[], np.ndarray]) -> None:
        try:
            start = perf_counter()
            result, self.seconds = work(), perf_counter() - start
            self.result.set_result(result)
        except BaseException as error:
            self.result.set_exception(error)
            if not self._logprobs[1].done():
                self._logprobs[1].set_exception(error)
        finally:
            mx.clear_streams()  # Left to the thread's end, this can abort a process that is exiting.
