"""A conversation of several turns, which forgets its oldest ones when it outgrows the model."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from typing import Any

from ane_train.inference.generator import Generator, require_tokenizer
from ane_train.inference.request import Request, take_prompt_fields
from ane_train.inference.sampling import with_model_sampling
from ane_train.inference.text import check_stops, encode_prompt
from ane_train.options import longest_row
from ane_train.support import shell
from ane_train.support.errors import Error

logger = logging.getLogger("ane_train")

REPLY_TOKENS = 1024


class Conversation:
    """Keywords are those of `Generator.stream`. Sampling that is not given is the model's own."""

    def __init__(self, generator: Generator, **given: Any) -> None:
        model = generator.model
        self._generator, self._tokenizer = generator, require_tokenizer(model, generator.tokenizer)
        if not self._tokenizer.has_chat_template:
            raise Error(
                f"{model.name} has no chat template, so it cannot tell turns apart; use an instruction-tuned "
                f"model, or give this one a prompt with `{shell.command('generate')}`"
            )
        self.request = with_model_sampling(given, self._tokenizer.files | model.tokenizer_files)
        check_stops(Request(**self.request).stop)
        self._layout = take_prompt_fields(dict(self.request))
        self._layout["default_system"] = model.lineage.system_prompt
        encode_prompt(self._tokenizer, "?", **self._layout)  # A bad setting is told before the first turn.
        self.messages: list[dict[str, str]] = []
        self._limit = longest_row(model.config)

    def reply(self, text: str) -> Iterator[str]:
        """Yields the answer to the user's turn, piece by piece.

        One that is broken off is kept as far as it came.
        """
        asked, wanted = {"role": "user", "content": text}, self.request.get("max_tokens", REPLY_TOKENS)
        count = min(wanted, self._make_room(asked, min(wanted, self._limit // 4)))
        request: dict[str, Any] = {**self.request, "max_tokens": count}
        pieces = self._generator.stream([*self.messages, asked], **request)
        self.messages += [asked, answer := {"role": "assistant", "content": ""}]
        for piece in pieces:
            answer["content"] += piece
            yield piece

    def undo(self) -> None:
        """Forgets the last turn and its answer."""
        del self.messages[-2:]

    def _make_room(self, asked: dict[str, str], needed: int) -> int:
        """Gives the tokens that are left for the reply."""

        def room(first: int) -> int:
            messages = [*self.messages[first:], asked]
            return self._limit - len(encode_prompt(self._tokenizer, messages, **self._layout))

        if (left := room(0)) >= needed:
            return left
        if (alone := room(len(self.messages))) < 1:
            raise Error(
                f"the message is too long: it takes {self._limit - alone:,} of {self._limit:,} tokens"
            )
        # Forgetting changes the beginning, so all of the rest is run again. Half at once makes that rare.
        turns = range(0, len(self.messages), 2)
        first = next((at for at in turns if room(at) >= self._limit // 2), len(self.messages))
        if first:
            logger.warning(
                f"a conversation holds {self._limit:,} tokens, so its first {first} messages are forgotten"
            )
        del self.messages[:first]
        return room(0)
