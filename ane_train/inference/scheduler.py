"""Continues any number of prompts, side by side in the same passes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ane_train.data import Tokenizer
from ane_train.inference.decoder import Decoder
from ane_train.inference.sampling import Sampler, log_probability
from ane_train.inference.slots import History
from ane_train.support.long_phases import stop_if_asked

if TYPE_CHECKING:
    from ane_train.inference.gpu_decoder import GpuDecoder

HEADROOM = 16
"""A prompt starts only if the cache has room for so many more tokens of every sequence that is running."""

Prefill = Callable[[History], None]
"""Runs a sequence's tokens elsewhere, and stores their keys and values."""


@dataclass(eq=False)
class Continuation:
    """A prompt, and the up to `count` tokens that are written after it."""

    prompt: list[int]
    count: int
    sampler: Sampler
    stops_after: Callable[[int], bool] = lambda _: False
    """Sees each token that is written."""
    written: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    """If it is a list, it gets the model's log-probability of each token that is written."""
    logprob_temperature: float = 1.0
    keeps_stop: bool = False
    """Whether a stop token that is drawn counts as written."""
    is_done: bool = False

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.written

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.written)

    @property
    def longest(self) -> int:
        return len(self.prompt) + self.count


class Scheduler:
    """Fills each pass with the tokens of prompts that have just started, and then with those last chosen.

    The cache grows up to `most_slots` as it is needed. When it is full, the newest sequence gives way,
    and is run again later. Sequences that the decoder holds already save the work for what they share.
    """

    def __init__(
        self,
        decoder: Decoder | GpuDecoder,
        continuations: Iterable[Continuation],
        tokenizer: Tokenizer | None,
        prefill: Prefill | None = None,
        most_slots: int = 0,
    ) -> None:
        self._decoder, self._prefill = decoder, prefill
        self._most_slots = max(most_slots, decoder.capacity)
        self._waiting = deque(continuations)
        if positions := decoder.config.most_positions:  # A text ends where the learned positions do.
            for each in self._waiting:
                each.count = min(each.count, positions - len(each.prompt))
        self._running: dict[Continuation, History] = {}
        self._stop_ids = tokenizer.stop_ids if tokenizer else frozenset()
        # A model's vocabulary may be larger than its tokenizer's; ids that have no text are never chosen.
        self._known = tokenizer.vocab_size if tokenizer else None

    def advance(self) -> None:
        """Runs one pass, after which some continuations may have another token, or be done."""
        stop_if_asked()
        decoder = self._decoder
        try:
            parts = self._plan_pass()
            decoder.run([(self._running[each], count) for each, count in parts.items()])
        except BaseException:
            decoder.spoil()
            raise
        ready, column = {}, -1
        for each, count in parts.items():
            column += count
            if not self._unseen(each):
                ready[each] = column
        for each, logits in zip(ready, decoder.logits([*ready.values()]) if ready else (), strict=True):
            token = each.sampler.choose(logits[: self._known], each.tokens)
            if each.keeps_stop or token not in self._stop_ids:
                each.written.append(token)
                if each.logprobs is not None:
                    each.logprobs.append(log_probability(logits / each.logprob_temperature, token))
            if token in self._stop_ids or each.stops_after(token) or len(each.written) == each.count:
                each.is_done = True
                del self._running[each]

    def tokens(self, continuation: Continuation) -> Iterator[int]:
        """Yields each of a continuation's tokens as soon as it is chosen."""
        given = 0
        while given < len(continuation.written) or not continuation.is_done:
            if given == len(continuation.written):
                self.advance()
            else:
                yield continuation.written[given]
                given += 1

    def finish(self, continuation: Continuation) -> Continuation:
        """Runs passes until this one is done, and gives it."""
        while not continuation.is_done:
            self.advance()
        return continuation

    def _plan_pass(self) -> dict[Continuation, int]:
        """Decides how many columns each sequence gets. Their tokens have slots afterwards."""
        # When a text passes LongRoPE's original length, all of its keys and values change.
        for each in [each for each, held in self._running.items() if held.is_long != self._is_long(each)]:
            self._start_again(each)
        while not self._make_room(sum(map(self._unseen, self._running))):
            self._start_again(next(reversed(self._running)))
        parts: dict[Continuation, int] = {}

        def add(each: Continuation) -> None:
            history = self._running[each]
            if tokens := each.tokens[len(history.tokens) :][: self._decoder.width - sum(parts.values())]:
                self._decoder.slots.extend(history, tokens)
                parts[each] = len(tokens)

        # Prompts go first. Given only the columns that are left over, the last of them would start late.
        for each in [each for each in self._running if self._unseen(each) > 1]:
            add(each)
        while sum(parts.values()) < self._decoder.width and (started := self._start_next()):
            add(started)
        for each in [each for each in self._running if each not in parts]:
            add(each)
        return parts

    def _start_again(self, each: Continuation) -> None:
        self._decoder.slots.release(self._running.pop(each))
        self._waiting.appendleft(each)

    def _is_long(self, each: Continuation) -> bool:
        return self._decoder.config.is_long(each.length)

    def _start_next(self) -> Continuation | None:
        decoder = self._decoder
        if not self._waiting or len(self._running) >= decoder.most_sequences:
            return None
        first = self._waiting[0]
        # The last token's pass gives the logits.
        history = self._longest_beginning(first.tokens[:-1], self._is_long(first))
        self._running[first] = history
        needed = (
            self._unseen(each) + min(HEADROOM, each.count - len(each.written)) for each in self._running
        )
        if not self._make_room(sum(needed)):
            del self._running[first]
            assert self._running
            return None
        if self._prefill and not history.tokens and first.length > 1:
            decoder.slots.extend(history, first.tokens[:-1])
            self._prefill(history)
        return self._waiting.popleft()

    def _longest_beginning(self, tokens: list[int], is_long: bool) -> History:
        """Begins a new sequence with as many of these tokens as some sequence in the cache begins with."""
        decoder = self._decoder
        alike = (history for history in decoder.slots.histories if history.is_long == is_long)
        shared = {history: history.shared_length(tokens) for history in alike}
        if decoder.is_recurrent:
            # A state stands for a whole sequence, and that of a running one is behind its tokens.
            whole = (each for each in shared if each not in self._running.values())
            shared = {each: shared[each] for each in whole if shared[each] == len(each.tokens)}
        source = max(shared, key=shared.__getitem__, default=None)
        length = shared[source] if source else 0
        if self._prefill and len(tokens) - length > decoder.width:
            length = 0  # It takes only whole sequences.
        if not length and not self._running and decoder.slots.histories:
            decoder.reset()
        history = decoder.slots.begin(source, length, is_long)
        self._release_ended(but_for=history)
        return history

    def _make_room(self, needed: int) -> bool:
        """Whether so many slots are free, once the cache has grown as far as that takes."""
        decoder = self._decoder
        if decoder.slots.free < needed:
            self._release_ended()
        if decoder.slots.free < needed:
            decoder.reserve(min(decoder.capacity - decoder.slots.free + needed, self._most_slots))
        return decoder.slots.free >= needed

    def _release_ended(self, but_for: History | None = None) -> None:
        slots, in_use = self._decoder.slots, {but_for, *self._running.values()}
        for history in [each for each in slots.histories if each not in in_use]:
            slots.release(history)

    def _unseen(self, each: Continuation) -> int:
        return each.length - len(self._running[each].tokens)
