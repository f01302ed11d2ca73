"""The Generator, which keeps a model on a device and continues prompts with it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import numpy as np

from ane_train import formats
from ane_train.autotune.lora_options import with_adapter
from ane_train.autotune.units import fits_on_gpu, generates_on_gpu, open_unit
from ane_train.data import Tokenizer
from ane_train.formats.sources import Source
from ane_train.gpu import Gpu, open_gpu
from ane_train.inference.decoder import Decoder
from ane_train.inference.offloaded import warn_if_offloaded
from ane_train.inference.request import (
    DEFAULT_TOKENS,
    GENERATOR_OPTIONS,
    PROMPT_FIELDS,
    REQUEST_FIELDS,
    Request,
    take_prompt_fields,
)
from ane_train.inference.sampling import Sampler, warn_of_idle_filters
from ane_train.inference.scheduler import Continuation, Scheduler
from ane_train.inference.slots import History
from ane_train.inference.text import Prompt, check_stops, decode_stream, encode_prompt, until_stop, watch_for
from ane_train.kernels.choices import check_combination, with_defaults
from ane_train.kernels.spec import CHUNK
from ane_train.model import Model
from ane_train.options import LONGEST_SEQUENCE, Options, checked_as
from ane_train.runtime.schedule import Counters
from ane_train.support import shell
from ane_train.support.checks import choice, integer
from ane_train.support.errors import Error
from ane_train.support.keywords import (
    DeviceKeywords,
    FilterKeywords,
    GenerateKeywords,
    RequestKeywords,
    SamplingKeywords,
)
from ane_train.support.wording import counted, suggestion

if TYPE_CHECKING:
    from ane_train.gpu.weights import GpuWeights
    from ane_train.inference.gpu_decoder import GpuDecoder
    from ane_train.inference.prefill import GpuPrefill

logger = logging.getLogger("ane_train")

SETUP = ("tokenizer", "adapter", "prefill", "context", *GENERATOR_OPTIONS)
PREFILL = choice("device", "gpu")

SHARED_CACHE = 8192
"""The cache grows no further to let prompts run side by side; only one long sequence makes it larger."""

T = TypeVar("T")
Ids = Sequence[int] | np.ndarray


class PromptError(Error):
    """One of many prompts is at fault."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"prompt {self.index + 1}: {self.cause}"


class Generator:
    """Keeps a model compiled and staged for any number of requests, one after the other.

    `model` is a loaded model, or anything that `load` takes. Further keywords are `device`, `chip`,
    `arithmetic`, `plan`, `weights`, `activation`, `avoid`, `quantize` and `offload`. The cache grows with
    the requests, and each growth compiles; `context` makes room for that many tokens from the start.
    """

    def __init__(
        self,
        model: Model | Source,
        *,
        tokenizer: Source | None = None,
        adapter: Source | None = None,
        prefill: str = "device",
        context: int = 1,
        **keywords: Unpack[DeviceKeywords],
    ) -> None:
        _check_names(keywords, SETUP)
        options = Options.from_keywords(**keywords)
        check_combination(options, backward=False)
        self._context = checked_as("context", context, integer(1, LONGEST_SEQUENCE))
        hands_over = checked_as("prefill", prefill, PREFILL) == "gpu"
        if hands_over:
            open_gpu("--prefill gpu")
        is_on_gpu = options.device == "gpu" or (not hands_over and generates_on_gpu(options))
        self.device = open_gpu() if is_on_gpu else open_unit(options)
        files = None if tokenizer is None else formats.read_tokenizer(tokenizer)
        self.model = model if isinstance(model, Model) else formats.load(model)
        self.model.check_arrays()
        if adapter is not None:
            formats.read_adapter(adapter, self.model)
        if pooling := self.model.config.pooling:
            use = "predict" if pooling.labels else "embed"
            name = model.name if isinstance(model, Model) else model
            raise Error(f"{name} {pooling.job} and writes no text; use it with `{shell.command(use)}`")
        if is_on_gpu and options.device == "auto" and not fits_on_gpu(self.model, options.quantize):
            self.device = open_unit(options)
        files = files or self.model.tokenizer_files
        self.tokenizer = Tokenizer(files) if files else None
        self.options = with_adapter(options, self.model.adapter)
        if not isinstance(self.device, Gpu):
            # The model's name may be that of its base, whose export would lack the adapter.
            source = adapter or ("RUN" if isinstance(model, Model) else model)
            warn_if_offloaded(self.model, self.options, self.device.chip, str(source))
        self.counters = Counters()
        self._adapter = self.model.adapter
        self._hands_over = hands_over and not isinstance(self.device, Gpu)
        self._prefill: GpuPrefill | None = None
        self._gpu_weights: GpuWeights | None = None
        self._decoder: Decoder | GpuDecoder | None = None
        self._requests = 0
        self._last: Continuation | None = None

    def __repr__(self) -> str:
        return f"<Generator of {self.model.name} on {self.device.description}>"

    @property
    def reached_max_tokens(self) -> bool:
        """Whether the last single prompt's text was cut off, and did not end by itself."""
        return self._last is not None and len(self._last.written) == self._last.count

    def generate(self, prompt: Prompt, **request: Unpack[RequestKeywords]) -> str:
        """Gives the whole text that follows the prompt. It takes the keywords of `stream`."""
        _check_names(request, REQUEST_FIELDS)
        return "".join(self.stream(prompt, **request))

    def stream(
        self,
        prompt: Prompt,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        chat: bool | None = None,
        system: str | None = None,
        tools: list[Any] | None = None,
        enable_thinking: bool | None = None,
        template_args: str | Mapping[str, Any] | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Unpack[FilterKeywords],
    ) -> Iterator[str]:
        """Yields the text that follows the prompt, piece by piece.

        `chat=None` uses a template if there is one. `tools`, `enable_thinking` and `template_args` go to it.
        The prompt may be a list of messages. What it shares with the last request is then not run again.
        `sampling` takes `top_k`, `min_p` and `repetition_penalty`.
        """
        tokenizer, default = require_tokenizer(self.model, self.tokenizer), self.model.lineage.system_prompt
        ids = encode_prompt(tokenizer, prompt, chat, system, tools, enable_thinking, template_args, default)
        stops = check_stops(stop)
        request = _request(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, **sampling)
        tokens = self._continue(ids, request, reuse_cache=not isinstance(prompt, str))
        return until_stop(decode_stream(tokenizer, ids, tokens), stops)

    def tokens(
        self,
        prompt: Ids,
        *,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        **sampling: Unpack[FilterKeywords],
    ) -> Iterator[int]:
        """Yields the ids that follow the prompt's ids, without the stop token. It needs no tokenizer."""
        request = _request(max_tokens=max_tokens, temperature=temperature, top_p=top_p, seed=seed, **sampling)
        return self._continue(prompt, request, reuse_cache=False)

    def generate_many(self, prompts: Iterable[Prompt], **request: Unpack[RequestKeywords]) -> list[str]:
        """Gives what `generate` gives for each prompt.

        They run side by side: up to 64 on the GPU, and 32 on the Neural Engine.
        """
        tokenizer = require_tokenizer(self.model, self.tokenizer)
        _check_names(request, REQUEST_FIELDS)
        sampling: dict[str, Any] = dict(request)
        layout = take_prompt_fields(sampling)
        layout["default_system"] = self.model.lineage.system_prompt
        encoded = for_each(prompts, lambda _, prompt: encode_prompt(tokenizer, prompt, **layout))
        replies = zip(encoded, self.tokens_many(encoded, **sampling), strict=True)
        return [reply_text(tokenizer, ids, tokens, request.get("stop", ())) for ids, tokens in replies]

    def tokens_many(
        self,
        prompts: Iterable[Ids],
        *,
        max_tokens: int | list[int] | None = None,
        seed: int | list[int] | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Unpack[SamplingKeywords],
    ) -> Iterator[list[int]]:
        """Yields what `tokens` gives for each prompt, in order, as soon as it is whole.

        `max_tokens` and `seed` may list one for each. A reply ends once its text holds a `stop` text.
        """
        replies = self._many(prompts, max_tokens, seed, stop, sampling, with_logprobs=False)
        return (each.written for each in replies)

    def tokens_with_logprobs(
        self,
        prompts: Iterable[Ids],
        *,
        max_tokens: int | list[int] | None = None,
        seed: int | list[int] | None = None,
        stop: str | Sequence[str] = (),
        **sampling: Unpack[SamplingKeywords],
    ) -> Iterator[tuple[list[int], list[float]]]:
        """Yields what `tokens_many` does, with each token's log-probability beside it.

        That is the model's own, before any penalty, temperature or filter.
        """
        replies = self._many(prompts, max_tokens, seed, stop, sampling, with_logprobs=True)
        return ((each.written, each.logprobs or []) for each in replies)

    def finish_all(self, continuations: list[Continuation]) -> Iterator[Continuation]:
        """Yields each of these continuations when it is whole."""
        scheduler = self._schedule(continuations, reuse_cache=False)
        return self._while_current(self._requests, map(scheduler.finish, continuations))

    def close(self) -> None:
        """Unloads the programs, and ends any stream. The model stays usable."""
        self._requests += 1
        self._drop_decoder()
        self._gpu_weights = self._prefill = None
        self.device.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _many(
        self,
        prompts: Iterable[Ids],
        max_tokens: int | list[int] | None,
        seed: int | list[int] | None,
        stop: str | Sequence[str],
        sampling: Mapping[str, Any],
        with_logprobs: bool,
    ) -> Iterator[Continuation]:
        own = {"max_tokens": max_tokens, "seed": seed}
        listed = {name: value for name, value in own.items() if isinstance(value, list)}
        request = _request(**{name: value for name, value in own.items() if name not in listed}, **sampling)
        stops, prompts = check_stops(stop), for_each(prompts, lambda _, prompt: prompt)
        for name, values in listed.items():
            if len(values) != len(prompts):
                raise Error(f"{name} lists {len(values)} numbers, for {len(prompts)} prompts")

        def begin(index: int, prompt: Ids) -> Continuation:
            changes: dict[str, Any] = {name: values[index] for name, values in listed.items()}
            each = self._continuation(prompt, replace(request, **changes))
            each.logprobs = [] if with_logprobs else None
            if stops:
                each.stops_after = watch_for(
                    stops, require_tokenizer(self.model, self.tokenizer), each.prompt
                )
            return each

        if not (continuations := for_each(prompts, begin)):
            return iter(())
        return self.finish_all(continuations)

    def _continue(self, prompt: Ids, request: Request, reuse_cache: bool) -> Iterator[int]:
        self._last = continuation = self._continuation(prompt, request)
        scheduler = self._schedule([continuation], reuse_cache)
        return self._while_current(self._requests, scheduler.tokens(continuation))

    def _continuation(self, prompt: Ids, request: Request) -> Continuation:
        ids = check_prompt(self.model, prompt)
        longest, positions = longest_sequence(self.model), self.model.config.max_position_embeddings
        room = longest - len(ids)
        limit = f"a sequence holds up to {longest:,} tokens, and the prompt has {len(ids):,}"
        if room < 1:
            raise Error(f"{limit}; shorten it")
        if request.max_tokens is None:
            count = min(DEFAULT_TOKENS, room, positions - len(ids) if positions > len(ids) else room)
            if count < DEFAULT_TOKENS:
                logger.warning(f"after this prompt, the model has room for only {counted(count, 'token')}")
        elif (count := request.max_tokens) > room:
            raise Error(f"{limit}, so --max-tokens can be at most {room:,}, not {count:,}")
        return Continuation(ids, count, Sampler(request))

    def _schedule(self, continuations: list[Continuation], reuse_cache: bool) -> Scheduler:
        """Makes the scheduler that runs these continuations, and ends any earlier stream."""
        if self.model.adapter is not self._adapter:
            raise Error(
                "the model's adapter was added or merged after this generator was made; make a new one"
            )
        lengths = sorted(each.longest for each in continuations)
        if lengths[-1] > (positions := self.model.config.max_position_embeddings):
            logger.warning("the text may pass the %d positions that this model is made for", positions)
        self._requests += 1
        most = max(min(sum(lengths), SHARED_CACHE), lengths[-1])
        if not isinstance(self.device, Gpu):
            most = min(most, sum(lengths[-CHUNK:]))
        # Each growth compiles all baked programs again, so those get their whole cache at once.
        first = most if with_defaults(self.options).weights == "baked" else lengths[-1]
        decoder = self._decoder_for(max(first, self._context), reuse_cache)
        self.counters.compiles = self.device.compiles
        return Scheduler(
            decoder, continuations, self.tokenizer, self._fill if self._hands_over else None, most
        )

    def _fill(self, history: History) -> None:
        from ane_train.inference.prefill import GpuPrefill

        assert isinstance(self._decoder, Decoder)
        self._prefill = self._prefill or GpuPrefill(self.model)
        with self.counters.timed("prefill"):
            self._prefill.fill(self._decoder, history)

    def _decoder_for(self, length: int, reuse_cache: bool) -> Decoder | GpuDecoder:
        if self._decoder and reuse_cache and self._decoder.is_current:
            self._decoder.reserve(length)
            return self._decoder
        if self._decoder is None or self._decoder.capacity < length:
            self._drop_decoder()
            self._decoder = self._new_decoder(length)
        self._decoder.reset()
        return self._decoder

    def _new_decoder(self, length: int) -> Decoder | GpuDecoder:
        if not isinstance(self.device, Gpu):
            return Decoder(self.model, self.options, self.device, length, self.counters)
        from ane_train.gpu.weights import GpuWeights
        from ane_train.inference.gpu_decoder import GpuDecoder

        if self._gpu_weights is None:
            self._gpu_weights = GpuWeights(self.model, self.options.quantize, for_generation=True)
        return GpuDecoder(self._gpu_weights, length, self.counters)

    def _drop_decoder(self) -> None:
        if self._decoder:
            self._decoder.close()
        self._decoder = None

    def _while_current(self, request: int, results: Iterator[T]) -> Iterator[T]:
        while request == self._requests:
            if (result := next(results, None)) is None:
                return
            self.counters.compiles = self.device.compiles
            yield result
        raise Error("this stream is over: its generator was closed, or given another prompt")


def generate(model: Model | Source, prompt: Prompt, **keywords: Unpack[GenerateKeywords]) -> str:
    """Gives the text that follows the prompt. It takes the keywords of `Generator` and of its `stream`."""
    _check_names(keywords, (*SETUP, *REQUEST_FIELDS))
    setup: dict[str, Any] = dict(keywords)
    request = {name: setup.pop(name) for name in REQUEST_FIELDS if name in setup}
    with Generator(model, **setup) as generator:
        return generator.generate(prompt, **request)


def reply_text(tokenizer: Tokenizer, prompt: list[int], tokens: list[int], stop: str | Sequence[str]) -> str:
    return "".join(until_stop(decode_stream(tokenizer, prompt, tokens), check_stops(stop)))


def require_tokenizer(model: Model, tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise Error(f"{model.name} has no tokenizer to read the prompt with; name one with --tokenizer")
    return tokenizer


def longest_sequence(model: Model) -> int:
    """Gives the most tokens that a prompt and its reply can have together."""
    return min(LONGEST_SEQUENCE, model.config.most_positions or LONGEST_SEQUENCE)


def check_prompt(model: Model, prompt: Ids) -> list[int]:
    ids = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if not isinstance(ids, list | tuple | range) or not all(isinstance(id, int | np.integer) for id in ids):
        raise Error(f"the prompt must be a flat list of token ids, not {prompt!r:.80}")
    if not ids:
        raise Error("the prompt is empty, and the model needs at least one token to go on from")
    if (positions := model.config.most_positions) and len(ids) >= positions:
        raise Error(
            f"this model has learned {positions:,} positions, and the prompt has {len(ids):,}; shorten it"
        )
    for position, token in enumerate(ids):
        if not 0 <= token < model.config.vocab_size:
            raise Error(
                f"token {token} at position {position} of the prompt is outside the model's vocabulary of "
                f"{model.config.vocab_size}; is the tokenizer this model's own?"
            )
    return [int(token) for token in ids]


def _request(**keywords: Any) -> Request:
    _check_names(keywords, REQUEST_FIELDS.keys() - {*PROMPT_FIELDS, "stop"})
    warn_of_idle_filters(request := Request(**keywords))
    return request


def for_each(prompts: Iterable[Any], prepare: Callable[[int, Any], T]) -> list[T]:
    """Prepares each prompt, given its index. An error names the one at fault."""
    if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
        raise Error(f"the prompts must be a list, not {prompts!r:.80}")
    prepared = []
    for index, prompt in enumerate(prompts):
        try:
            prepared.append(prepare(index, prompt))
        except Error as error:
            raise PromptError(index, str(error)) from None
    return prepared


def _check_names(keywords: Collection[str], known: Collection[str]) -> None:
    for name in keywords:
        if name not in known:
            raise Error(f"generation has no option {name}{suggestion(name, known)}")
