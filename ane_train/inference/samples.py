"""Samples of text during training."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ane_train.autotune.executors import AnyExecutor
from ane_train.autotune.split import excludes_gpu
from ane_train.data import Tokenizer
from ane_train.gpu import gpu_errors, open_gpu
from ane_train.inference.decoder import Decoder, cache_size
from ane_train.inference.generator import SHARED_CACHE, check_prompt, require_tokenizer
from ane_train.inference.request import Request
from ane_train.inference.sampling import Sampler
from ane_train.inference.scheduler import Continuation, Scheduler
from ane_train.inference.text import decode_stream, encode_prompt
from ane_train.model import Model
from ane_train.options import Options, checked_as, longest_row
from ane_train.runtime.device_model import DeviceModel
from ane_train.runtime.schedule import Counters
from ane_train.support.checks import integer
from ane_train.support.long_phases import Phase

if TYPE_CHECKING:
    from ane_train.gpu.weights import GpuWeights
    from ane_train.inference.gpu_decoder import GpuDecoder

logger = logging.getLogger("ane_train")

FIRST_CACHE = 512
"""Every request starts from this many slots. A device attends to all of them, and their number affects
rounding, so what an earlier request needed would cost time, and a resumed run would differ."""


class Samples:
    """Writes text from a model that is being trained with `options`, on its device or on the GPU."""

    def __init__(self, model: Model, options: Options, executor: AnyExecutor, is_on_gpu: bool) -> None:
        self._model, self._options, self._executor = model, options, executor
        self.is_on_gpu = is_on_gpu and not excludes_gpu(options)
        self.has_own_unit = self.is_on_gpu and executor.gpu_weights is None
        """Whether it can write while the model is being trained."""
        self._decoder: Decoder | None = None
        self._training: DeviceModel | None = None
        self._tokenizer: Tokenizer | None = None
        self._held_weights: GpuWeights | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        files = self._model.tokenizer_files
        if self._tokenizer is None or self._tokenizer.files != files:
            self._tokenizer = require_tokenizer(self._model, Tokenizer(files) if files else None)
        return self._tokenizer

    def writer(self, continuations: list[Continuation]) -> Callable[[], None]:
        """Gives a function that finishes these continuations.

        With `has_own_unit`, another thread may call that, for as long as the weights do not change.
        """
        tokenizer, longest = self.tokenizer, max(each.longest for each in continuations)
        if self.has_own_unit:
            self._held_weights = self._held_weights or self._gpu_weights(for_generation=True)
            with gpu_errors():
                self._held_weights.prepare()

        def write() -> None:
            with self._decoding(max(FIRST_CACHE, longest), is_exact=True) as decoder:
                scheduler = Scheduler(decoder, continuations, tokenizer, most_slots=SHARED_CACHE)
                for each in Phase("Writing replies", len(continuations)).over(continuations):
                    scheduler.finish(each)

        return write

    def write(self, prompt: str | list[int], max_tokens: int) -> str:
        """Gives the greedy text that follows the prompt. It changes no training state."""
        tokenizer, system = self.tokenizer, self._model.lineage.system_prompt
        ids = prompt if isinstance(prompt, list) else encode_prompt(tokenizer, prompt, default_system=system)
        count = checked_as("sample_tokens", max_tokens, integer(1))
        room = longest_row(self._model.config)
        if len(ids) + count > room:
            # A sample is not worth ending a run for.
            count = room - len(ids) if len(ids) < room else min(count, room // 2)
            ids = ids[count - room :]
            logger.warning(
                f"this model reads up to {room:,} tokens, so the sample has at most {count:,}, "
                f"after the last {len(ids):,} of its prompt"
            )
        sample = Continuation(ids := check_prompt(self._model, ids), count, Sampler(Request()))
        with self._decoding(len(ids) + count) as decoder:
            tokens = Scheduler(decoder, [sample], tokenizer).tokens(sample)
            return "".join(
                decode_stream(tokenizer, ids, Phase("Writing a sample", unit="tokens").over(tokens))
            )

    def close(self) -> None:
        self._held_weights = None

    @contextmanager
    def _decoding(self, length: int, is_exact: bool = False) -> Iterator[Decoder | GpuDecoder]:
        """Gives an empty decoder. Unless `is_exact`, its cache may be larger than `length` needs."""
        training = self._executor.device_model
        if training and not self.is_on_gpu:
            compiles = training.device.compiles
            try:
                (decoder := self._decoder_for(training, length, is_exact)).reset()
                yield decoder
            finally:
                training.counters.compiles += training.device.compiles - compiles
            return
        from ane_train.inference.gpu_decoder import GpuDecoder

        lasting = self._executor.gpu_weights or self._held_weights
        weights = lasting or self._gpu_weights()
        with open_gpu(), closing(GpuDecoder(weights, length, Counters())) as on_gpu:
            on_gpu.reset()
            try:
                yield on_gpu
            finally:
                if not lasting:  # Between samples, the GPU holds no copy of its own.
                    weights.clear()

    def _gpu_weights(self, for_generation: bool = False) -> GpuWeights:
        from ane_train.gpu.weights import GpuWeights

        streams, quantize = self._options.weights == "streamed", self._options.quantize
        return GpuWeights(
            self._model, quantize, is_shared=streams, for_generation=for_generation and not streams
        )

    def _decoder_for(self, training: DeviceModel, length: int, is_exact: bool) -> Decoder:
        if self._decoder:
            capacity = self._decoder.capacity
            fits = capacity == cache_size(length) if is_exact else capacity >= length
            if not fits or training is not self._training:
                self._decoder.close()
                self._decoder = None
        if self._decoder is None:
            options, model, device = self._options, training.model, training.device
            lender = training if options.weights in ("separate", "streamed") else None
            if options.weights == "baked":
                # Baked programs would spend the compile budget again after every update.
                options = options.replace(weights="auto", quantize="none")
            self._decoder = Decoder(model, options, device, length, Counters(), lender)
            self._training = training
        return self._decoder
