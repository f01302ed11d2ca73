"""What a head does: it turns a lane's features into an output for each token, and their gradient back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ane_train.data.batch import Batch, SoftTargets
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.programs import Programs
from ane_train.runtime.schedule import Schedule, Task
from ane_train.runtime.surfaces import Region
from ane_train.runtime.weight_gradients import GradientWork


class HeadPass(ABC):
    """Runs a head on one lane's features, [width, tokens]."""

    soft_targets: SoftTargets | None = None
    """Those of the lane's rows, for its next task."""

    @abstractmethod
    def task(self, targets: np.ndarray, weights: np.ndarray, outputs: np.ndarray, gradient: bool) -> Task:
        """Fills `outputs` where a weight is not 0. The `gradient` is that of -(weights * outputs).sum().

        That gradient replaces `d_features`, and is added to those of the head's parameters that train.
        """

    def schedules(self, gradient: bool) -> list[Schedule]:
        """Gives the cost model its work on a batch whose targets all count."""
        return []


class Head(ABC):
    """Holds what all lanes of a head share. One that runs only on the host needs nothing but `lane`."""

    staged: Sequence[Region] = ()
    """The copies of its table on the device."""
    programs: Programs | None = None

    def __init__(self, device_model: DeviceModel, vocabulary: np.ndarray | None) -> None:
        self.device_model = device_model
        self.description = device_model.plan.spec.config.network.head
        self._vocabulary = vocabulary

    @abstractmethod
    def lane(
        self, features: np.ndarray, work: GradientWork | None, d_features: np.ndarray | None
    ) -> HeadPass:
        """Makes the pass for one lane's arrays. In evaluation it gets only the features."""

    def targets(self, batch: Batch) -> np.ndarray:
        """Gives the whole number that its passes get for each token, [rows, seq_len]."""
        return batch.tokens[:, 1:]

    def worst_miss(self, outputs: np.ndarray) -> float:
        """Gives the most probability that a target lacks."""
        return -float(np.expm1(outputs.min()))

    def prepare(self) -> None:  # noqa: B027
        """Stages and compiles whatever is out of date."""

    def mark_frozen(self, before: int) -> None:  # noqa: B027
        """Hears that the model has changed since that revision, but not the head's table."""

    def complete(self, work: GradientWork) -> None:  # noqa: B027
        """Finishes its parameters' gradients, once the products that it queued are done."""

    def discard(self) -> None:  # noqa: B027
        """Cleans up after a pass that failed."""

    def close(self) -> None:  # noqa: B027
        """Unloads its programs."""
