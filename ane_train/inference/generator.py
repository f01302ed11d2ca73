"""The public entry: a model on a device that continues prompts."""

from __future__ import annotations

import logging
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ane_train import formats, shell
from ane_train.checks import choice, integer, suggestion
from ane_train.data import Tokenizer
from ane_train.device import open_device
from ane_train.errors import Error
from ane_train.formats.sources import Source
from ane_train.inference.decoder import LONGEST_SEQUENCE, Decoder
from ane_train.inference.sampling import Sampler
from ane_train.inference.text import check_stops, decode_stream, encode_prompt, until_stop
from ane_train.model import Model
from ane_train.options import (
    DEFAULT_TOKENS,
    GENERATOR_OPTIONS,
    REQUEST_FIELDS,
    Options,
    Request,
    check_combination,
    checked_as,
    with_adapter,
)
from ane_train.runtime.schedule import Counters

if TYPE_CHECKING:
    from ane_train.inference.prefill import MlxPrefill

logger = logging.getLogger("ane_train")

SETUP = ("tokenizer", "adapter", "prefill", "context", *GENERATOR_OPTIONS)
PREFILL = choice("device", "gpu")


class Generator:
    """Keeps a model compiled and staged for any number of prompts, one at a time.

    `model` is a loaded model, or anything that `load` takes. Further keywords are `device`, `chip`, `plan`,
    `weights`, `activation` and `quantize`. The cache grows with the requests, and each growth compiles;
    `context` makes room for that many tokens from the start.
    """

    def __init__(
        self,
        model: Model | Source,
        *,
        tokenizer: Source | None = None,
        adapter: Source | None = None,
        prefill: str = "device",
        context: int = 1,
        **keywords: Any,
    ) -> None:
        _check_names(keywords, SETUP)
        options = Options.from_keywords(**keywords)
        check_combination(options, backward=False)
        self._context = checked_as("context", context, integer(1, LONGEST_SEQUENCE))
        make_prefill = _mlx_prefill() if checked_as("prefill", prefill, PREFILL) == "gpu" else None
        self.device = open_device(options.device, options.chip)
        files = None if tokenizer is None else formats.read_tokenizer(tokenizer)
        self.model = model if isinstance(model, Model) else formats.load(model)
        if adapter is not None:
            formats.read_adapter(adapter, self.model)
        files = files or self.model.tokenizer_files
        self.tokenizer = Tokenizer(files) if files else None
        self.options = with_adapter(options, self.model.adapter)
        self.counters = Counters()
        self._adapter = self.model.adapter
        self._prefill = make_prefill(self.model) if make_prefill else None
        self._decoder: Decoder | None = None
        self._requests = 0

    def generate(self, prompt: str, **request: Any) -> str:
        """The whole text that follows the prompt. It takes the keywords of `stream`."""
        _check_names(request, REQUEST_FIELDS)
        return "".join(self.stream(prompt, **request))

    def stream(
        self,
        prompt: str,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool | None = None,
        system: str | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[str]:
        """The text that follows the prompt, piece by piece. `chat=None` uses a template if there is one."""
        tokenizer = require_tokenizer(self.model, self.tokenizer)
        ids, stops = encode_prompt(tokenizer, prompt, chat, system), check_stops(stop)
        tokens = self.tokens(ids, max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        return until_stop(decode_stream(tokenizer, ids, tokens), stops)

    def tokens(
        self,
        prompt: Sequence[int] | np.ndarray,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """The ids that follow the prompt's ids, without the stop token. It needs no tokenizer."""
        if self.model.adapter is not self._adapter:
            raise Error(
                "the model's adapter was added or merged after this generator was made; make a new one"
            )
        ids = check_prompt(self.model, prompt)
        request = Request(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed)
        sampler, count = Sampler(request), self._token_limit(len(ids), request.max_tokens)
        self._requests += 1
        decoder = self._decoder_for(len(ids) + count)
        decoder.reset()
        self.counters.compiles = self.device.compiles
        # The last token always takes the device's way, which ends in logits.
        if self._prefill and len(ids) > 1:
            with self.counters.timed("prefill"):
                self._prefill.fill(decoder, ids[:-1])
            ids = ids[-1:]
        return self._while_current(self._requests, continuation(decoder, ids, count, sampler, self.tokenizer))

    def close(self) -> None:
        """Unloads the programs, and ends any stream. The model stays usable."""
        self._requests += 1
        self._drop_decoder()
        self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _token_limit(self, prompt_length: int, max_tokens: int | None) -> int:
        room, positions = LONGEST_SEQUENCE - prompt_length, self.model.config.max_position_embeddings
        limit = f"a sequence holds up to {LONGEST_SEQUENCE:,} tokens, and the prompt has {prompt_length:,}"
        if room < 1:
            raise Error(f"{limit}; shorten it")
        if max_tokens is None:
            count = min(
                DEFAULT_TOKENS, room, positions - prompt_length if positions > prompt_length else room
            )
        elif (count := max_tokens) > room:
            raise Error(f"{limit}, so --max-tokens can be at most {room:,}, not {count:,}")
        if prompt_length + count > positions:
            logger.warning("the text may pass the %d positions that this model is made for", positions)
        return count

    def _decoder_for(self, length: int) -> Decoder:
        if self._decoder is None or self._decoder.capacity < length:
            self._drop_decoder()
            length = max(length, self._context)
            self._decoder = Decoder(self.model, self.options, self.device, length, self.counters)
        return self._decoder

    def _drop_decoder(self) -> None:
        if self._decoder:
            self._decoder.close()
        self._decoder = None

    def _while_current(self, request: int, tokens: Iterator[int]) -> Iterator[int]:
        while request == self._requests:
            if (token := next(tokens, None)) is None:
                return
            yield token
        raise Error("this stream is over: its generator was closed, or given another prompt")


def generate(model: Model | Source, prompt: str, **keywords: Any) -> str:
    """The text that follows the prompt. It takes the keywords of `Generator` and of its `stream`."""
    _check_names(keywords, (*SETUP, *REQUEST_FIELDS))
    request = {name: keywords.pop(name) for name in REQUEST_FIELDS if name in keywords}
    with Generator(model, **keywords) as generator:
        return generator.generate(prompt, **request)


def continuation(
    decoder: Decoder, unseen: Sequence[int], count: int, sampler: Sampler, tokenizer: Tokenizer | None
) -> Iterator[int]:
    """A model's vocabulary may be larger than its tokenizer's; ids that have no text are never chosen."""
    stop_ids, known = (tokenizer.stop_ids, tokenizer.vocab_size) if tokenizer else ((), None)
    for _ in range(count):
        token = sampler.choose(decoder.feed(unseen)[:known])
        if token in stop_ids:
            return
        yield token
        unseen = [token]


def require_tokenizer(model: Model, tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise Error(f"{model.name} has no tokenizer to read the prompt with; name one with --tokenizer")
    return tokenizer


def check_prompt(model: Model, prompt: Sequence[int] | np.ndarray) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(ids, list | tuple | range) or not all(isinstance(id, int | np.integer) for id in ids):
        raise Error(f"the prompt must be a flat list of token ids, not {prompt!r:.80}")
    if not ids:
        raise Error("the prompt is empty, and the model needs at least one token to go on from")
    for position, token in enumerate(ids):
        if not 0 <= token < model.config.vocab_size:
            raise Error(
                f"token {token} at position {position} of the prompt is outside the model's vocabulary of "
                f"{model.config.vocab_size}; is the tokenizer this model's own?"
            )
    return [int(token) for token in ids]


def _check_names(keywords: Collection[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            raise Error(f"generation has no option {name}{suggestion(name, known)}")


def _mlx_prefill() -> type[MlxPrefill]:
    try:
        from ane_train.inference.prefill import MlxPrefill
    except ImportError as error:
        raise Error(
            f"--prefill gpu needs MLX, which did not load ({error}); "
            f"install it with {shell.pip_install('mlx' if sys.platform == 'darwin' else 'mlx[cpu]')}"
        ) from None
    return MlxPrefill
