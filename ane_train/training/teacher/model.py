"""A teacher on its device. It gives its features, the input of its output layer, and never its logits."""

from __future__ import annotations

import gc
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import numpy as np

from ane_train import formats
from ane_train.autotune.teacher_options import teacher_options
from ane_train.data import Batch
from ane_train.data.segments import without_shared_prefixes
from ane_train.formats import fingerprints
from ane_train.formats.run.checkpoint import fingerprint
from ane_train.model import Model
from ane_train.model.adapter import rows_name
from ane_train.model.quantized import BITS_OF, QuantizedWeight, quantize_parameter, release
from ane_train.options import Options
from ane_train.runtime.soft_targets import TeacherHead
from ane_train.runtime.token_rows import TokenRows
from ane_train.support.errors import Error, RangeError


class FeatureSource(Protocol):
    """What a teacher asks of an `Evaluator`."""

    def features(self, batch: Batch) -> np.ndarray: ...

    def check_scores(self) -> None: ...

    def close(self) -> None: ...


class Teacher:
    """Loads `options.teacher`. It takes the device only from its first batch until `rest`."""

    anchor: Batch | None = None
    """The batch on which the fp16 scales are found. No other batch's features depend on what came before."""

    def __init__(self, options: Options, open_model: Callable[[Model, Options], FeatureSource]) -> None:
        assert options.teacher
        self._options, self._open_model = options, open_model
        self._source: FeatureSource | None = None
        self.rows = options.batch_size
        """The rows of a pass. It may be changed while the teacher rests."""
        try:
            self.model = model = formats.load(options.teacher)
        except Error as error:
            raise Error(f"--teacher: {error}") from None
        if not model.pretrained:
            logging.getLogger("ane_train").warning(f"the teacher {model.name} has random weights")
        is_rounded = any(isinstance(each, QuantizedWeight) for each in model.parameters.values())
        own_bits = model.adapter.base_bits if model.adapter else None
        self._bits = None if is_rounded else own_bits or BITS_OF.get(options.teacher_quantize)
        self.weights_digest = self._hash_weights()
        self.fingerprint = hashlib.sha256(self.weights_digest + model.config.to_json().encode()).digest()
        """A hash of all that its features depend on."""
        self.dtype = np.dtype("<f4" if model.config.network.lm_head.magnifies_rounding else "<f2")

    def head(self, outputs: int, is_reverse: bool) -> TeacherHead:
        model, network = self.model, self.model.config.network
        head, adapter = network.lm_head, model.adapter
        table, rows = model.parameters[head.table], None
        if self._bits and head.table not in network.never_quantized:
            table = quantize_parameter(head.table, table, self._bits)
        if adapter and (ids := adapter.token_ids.get(head.table)):
            values = np.asarray(adapter.parameters[rows_name(head.table)], np.float32)
            rows = TokenRows(head.table, np.array(ids), values)
        return TeacherHead(table, outputs, head.scale, head.cap, rows, is_reverse)

    def features(self, batch: Batch) -> np.ndarray:
        """Gives those of each target that counts, [targets, width]. Each row must have one."""
        self.anchor = self.anchor or batch
        if not self._source:
            # With a copy, whatever the device rounds or moves is let go with it.
            model = replace(self.model, parameters=dict(self.model.parameters))
            self._source = self._open_model(model, teacher_options(self._options, self.rows))
            if batch is not self.anchor:
                self._run(self._passes(self.anchor)[0])
        return np.concatenate([self._run(each) for each in self._passes(batch)])

    def check(self) -> None:
        """Has the GPU check the Neural Engine on the last batch, as it did on the first."""
        if self._source:
            self._source.check_scores()

    def rest(self) -> None:
        """Gives the device and the memory back."""
        if self._source:
            self._source.close()
            self._source = None
            gc.collect()  # The schedules refer to each other, and hold the surfaces.
        for weight in self.model.parameters.values():
            release(weight)

    def _passes(self, batch: Batch) -> list[Batch]:
        if batch.parents is not None and not self.model.config.can_share_prefixes(self._options.seq_len):
            batch = without_shared_prefixes(batch)
        return [batch.only(slice(at, at + self.rows)) for at in range(0, len(batch.tokens), self.rows)]

    def _run(self, batch: Batch) -> np.ndarray:
        assert self._source
        try:
            with np.errstate(over="ignore"):
                found = self._source.features(batch).astype(self.dtype)
            if not np.isfinite(found).all():
                raise RangeError("its features are not finite")
        except RangeError as error:  # That kind would blame the student's learning rate.
            cause = str(error).partition(". ")[0]
            raise Error(f"the teacher {self.model.name} cannot be run: {cause}") from None
        return found

    def _hash_weights(self) -> bytes:
        """Checkpoints hold this, so the rule is part of their format."""
        model = self.model
        facts: list[object] = [fingerprints.as_loaded(model), self._bits]
        if adapter := model.adapter:
            facts += [fingerprint(adapter.parameters), adapter.scale, adapter.token_ids]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()
