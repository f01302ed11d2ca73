"""Direct preference optimization (Rafailov et al., 2023)."""

from __future__ import annotations

import itertools
import logging
import math

import numpy as np

from ane_train.data import Batch
from ane_train.data.segments import reply_keys, reply_numbers
from ane_train.options import Options
from ane_train.runtime.batch import as_array
from ane_train.support.errors import Error
from ane_train.support.long_phases import Phase
from ane_train.training.logits import sigmoid, surprise
from ane_train.training.losses import Loss
from ane_train.training.objectives.base import Arrays, Batches, Scorer
from ane_train.training.objectives.pairs import (
    SIDES,
    PairObjective,
    PreferenceLoss,
    sum_by_reply,
)

_TABLE = ("keys", "logprobs")


class Dpo(PairObjective):
    """Holds a model near its reference, which is the model as DPO found it.

    A table keeps what the first weights made of each reply. With LoRA there is also a copy of the adapter of
    that time, for other replies, and for a run that sees each only once.
    """

    batch_arrays = ("reference",)
    neutral_loss = math.log(2)

    def __init__(self, scorer: Scorer, options: Options) -> None:
        super().__init__(scorer, options)
        adapter = scorer.model.adapter
        self._adapter: Arrays = {}
        """It is empty where the reference is the frozen base."""
        if adapter and adapter.changes_outputs:
            self._adapter = {name: np.array(each, np.float32) for name, each in adapter.parameters.items()}
        self._keys: np.ndarray = np.zeros(0, np.int64)
        self._logprobs: np.ndarray = np.zeros(0)
        self._is_restored = False

    @classmethod
    def rate_share(cls, has_adapter: bool) -> float:
        """Gives a low share, because the loss does not mind if both replies become unlikely."""
        return 0.2 if has_adapter else 0.1

    def loss(self, batch: Batch) -> Loss:
        return DpoLoss(batch, self.options.beta, self._reference(batch))

    def prepare(self, batches: Batches) -> None:
        if self._has_rows_of(batches):
            return
        if self.scorer.model.adapter and (self._is_restored or not self._repeats(batches)):
            return
        if self._is_restored:
            raise Error(
                "DPO's reference for this data is missing, and the weights that it was computed with are "
                "gone; start a new run by giving the run folder as --model"
            )
        self._keys, self._logprobs = self._table(batches)

    def state(self) -> Arrays:
        return {**self._adapter, **(_as_state(self._keys, self._logprobs) if len(self._keys) else {})}

    def restore(self, state: Arrays) -> None:
        self._is_restored = True
        self._adapter = {name: np.array(each) for name, each in state.items() if name not in _TABLE}
        keys, logprobs = (np.array(state.get(name, ()), np.uint32) for name in _TABLE)
        self._keys, self._logprobs = keys.view(np.int64), logprobs.view(np.float64)

    def baseline(self, batches: Batches, alone: bool) -> Arrays:
        if self._has_rows_of(batches):
            return self.state()
        if alone and not self.scorer.model.adapter:
            raise Error(
                f"DPO's loss needs a reference, and {self.scorer.model.name} has no adapter to turn off. "
                "Name the reference first, as in --model REFERENCE MODEL. Or else --loss orpo ranks the "
                "replies by their own probabilities, and --loss sft measures the chosen ones"
            )
        return _as_state(*self._table(batches))

    def _reference(self, batch: Batch) -> np.ndarray:
        if "reference" in batch.arrays:
            given = as_array("reference", batch.arrays["reference"])
            if given.shape != (reply_numbers(batch)[1],) or given.dtype.kind != "f":
                raise Error("reference must hold a float for each row: its targets' summed log-probability")
            return given
        if len(self._keys) and (places := self._places(batch)) is not None:
            return self._logprobs[places] * (sum_by_reply(batch, batch.full_mask) > 0)
        if len(self._keys) and not self.scorer.model.adapter:
            raise Error("DPO's reference was computed for other pairs, or with another tokenizer")
        if not self.scorer.model.adapter:
            raise Error(
                "DPO needs a reference, and this model has no adapter to turn off. Train with fit, which "
                "computes one, or give a Batch whose reference holds each row's summed log-probability"
            )
        return self._computed(batch)

    def _computed(self, batch: Batch) -> np.ndarray:
        if self.scorer.model.adapter:
            logprobs = self.scorer.logprobs_with(batch, self._adapter or None)
        else:
            logprobs = self.scorer.logprobs(batch)
        return sum_by_reply(batch, logprobs)

    def _table(self, batches: Batches) -> tuple[np.ndarray, np.ndarray]:
        """Gives the replies' sorted keys, and the reference's log-probabilities. The ranks share them."""
        ranks = self.scorer.ranks
        by_batch = [reply_keys(batch) for batch in batches()]
        keys = np.concatenate(by_batch)
        logprobs = np.zeros(len(keys))
        own = np.split(logprobs, np.cumsum([len(each) for each in by_batch])[:-1])[ranks.rank :: ranks.size]
        share = itertools.islice(batches(), ranks.rank, None, ranks.size)
        if ranks.rank == 0:
            logging.getLogger("ane_train").info("Computing DPO's reference, once for each pair")
        for sums, batch in zip(own, Phase("DPO's reference", len(own)).over(share), strict=True):
            sums[:] = self._computed(batch)
        unique, firsts = np.unique(keys, return_index=True)
        return unique, ranks.total(logprobs)[firsts]

    def _has_rows_of(self, batches: Batches) -> bool:
        return len(self._keys) > 0 and all(self._places(batch) is not None for batch in batches())

    def _repeats(self, batches: Batches) -> bool:
        """Says whether the run passes over the data often enough for a table to save time."""
        steps = self.scorer.options.steps * self.scorer.ranks.size
        return next(itertools.islice(batches(), 2 * steps // 3, None), None) is None

    def _places(self, batch: Batch) -> np.ndarray | None:
        """Finds each reply in the table by its content, or gives None if one is missing."""
        keys, has_reply = reply_keys(batch), sum_by_reply(batch, batch.full_mask) > 0
        places = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return places if (self._keys[places] == keys)[has_reply].all() else None


class DpoLoss(PreferenceLoss):
    """`reference` is the log-probability of each row's reply under the model that training is held near."""

    def __init__(self, batch: Batch, beta: float, reference: np.ndarray) -> None:
        super().__init__(batch, beta)
        self._reference = self._of_pairs(reference)
        self.usual_weight = beta / 2

    def rewards(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * (replies - self._reference)

    def losses(self, replies: np.ndarray) -> np.ndarray:
        return surprise(self.rewards(replies) @ SIDES)

    def reply_weights(self, replies: np.ndarray) -> np.ndarray:
        return self.beta * sigmoid(-self.rewards(replies) @ SIDES)[:, None] * SIDES


def _as_state(keys: np.ndarray, logprobs: np.ndarray) -> Arrays:
    return {"keys": keys.view(np.uint32), "logprobs": logprobs.view(np.uint32)}
