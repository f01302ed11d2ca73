"""Samples of text during training."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ane_train.data import Tokenizer
from ane_train.inference.decoder import LONGEST_SEQUENCE, Decoder, choose_plan
from ane_train.inference.generator import check_prompt, continuation, require_tokenizer
from ane_train.inference.sampling import Sampler
from ane_train.inference.text import decode_stream, encode_prompt
from ane_train.planning.options import checked_as, integer
from ane_train.runtime import Counters

if TYPE_CHECKING:
    from ane_train.training import Trainer

logger = logging.getLogger("ane_train")

_decoders: WeakKeyDictionary[Trainer, Decoder] = WeakKeyDictionary()
_tokenizers: WeakKeyDictionary[Trainer, Tokenizer] = WeakKeyDictionary()


def sample(trainer: Trainer, prompt: str, max_tokens: int) -> str:
    """Greedy text from the trainer's current weights, on its device. It changes no training state."""
    tokenizer = _tokenizer_of(trainer)
    ids = check_prompt(trainer.model, encode_prompt(tokenizer, prompt, None, None))
    count = checked_as("sample_tokens", max_tokens, integer(1))
    if len(ids) + count > LONGEST_SEQUENCE:
        # A sample is not worth ending a run for.
        count = min(count, max(LONGEST_SEQUENCE - len(ids), LONGEST_SEQUENCE // 2))
        ids = ids[count - LONGEST_SEQUENCE :]
        logger.warning(
            f"a sequence holds up to {LONGEST_SEQUENCE:,} tokens, so the sample has at most {count:,}, "
            f"after the last {len(ids):,} of its prompt"
        )
    compiles = trainer.device.compiles
    try:
        decoder = _decoder_of(trainer, len(ids) + count)
        decoder.reset()
    finally:
        trainer.counters.compiles += trainer.device.compiles - compiles
    return "".join(decode_stream(tokenizer, ids, continuation(decoder, ids, count, Sampler(), tokenizer)))


def _tokenizer_of(trainer: Trainer) -> Tokenizer:
    files, known = trainer.model.tokenizer_files, _tokenizers.get(trainer)
    if known is None or known.files != files:
        known = _tokenizers[trainer] = require_tokenizer(trainer.model, Tokenizer(files) if files else None)
    return known


def _decoder_of(trainer: Trainer, length: int) -> Decoder:
    pipeline, options = trainer.pipeline, trainer.resolved_options
    if trainer in _decoders and _decoders[trainer].plan.capacity < length:
        _decoders.pop(trainer).close()
    if trainer not in _decoders:
        shares = options.weights == "separate"
        if options.weights == "baked":
            # Baked programs would spend the compile budget again after every update.
            options = options.replace(weights="auto", quantize="none")
        _decoders[trainer] = Decoder(
            trainer.model,
            choose_plan(trainer.model, options, trainer.device, length),
            trainer.device,
            Counters(),
            budget=options.compile_budget,
            lender=pipeline if shares else None,
        )
    return _decoders[trainer]
