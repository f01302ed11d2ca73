"""Turns a prompt into ids, and ids into a stream of text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ane_train.data import Tokenizer
from ane_train.data.tokens.examples import HIDDEN_TOOLS
from ane_train.data.tokens.prompts import check_conversation, check_templated
from ane_train.inference.request import Request
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.tokenizer.template_args import Arguments
from ane_train.tokenizer.tokenizer import check_text

Prompt = str | Sequence[Mapping[str, Any]]
"""Text, or a conversation's messages so far."""


def encode_prompt(
    tokenizer: Tokenizer,
    prompt: Prompt,
    chat: bool | None = None,
    system: str | None = None,
    tools: list[Any] | None = None,
    enable_thinking: bool | None = None,
    template_args: str | Arguments | None = None,
    default_system: str | None = None,
) -> list[int]:
    """Gives the ids that the reply follows. `default_system` is for a chat with no system turn of its own."""
    asked = Request(tools=tools, enable_thinking=enable_thinking, template_args=template_args)
    tools, args = list(asked.tools or ()) or None, asked.all_template_args()
    check_templated(chat, system, tools, args)
    default_system = usable_default(tokenizer, chat, default_system)
    if isinstance(prompt, list | tuple) and all(isinstance(turn, Mapping) for turn in prompt):
        messages = check_conversation([dict(turn) for turn in prompt])
        if chat is False:
            raise Error("messages need the chat template, which --no-chat leaves out")
    else:
        _check_text("the prompt", prompt, "text or a list of messages")
        assert isinstance(prompt, str)
        if system is None and not (default_system or tools or args):
            return tokenizer.encode_prompt(prompt, chat)
        messages = [{"role": "user", "content": prompt}]
    if system is None and messages[0]["role"] != "system":
        system = default_system
    if system is not None:
        _check_text("--system", system)
        if messages[0]["role"] == "system":
            raise Error("the messages have a system turn already, so --system would be a second one")
        messages = [{"role": "system", "content": system}, *messages]
    template = tokenizer.chat_template.with_args(args)
    messages = list(map(template.spelled, messages))
    if template.hides(messages, tools):
        stop_unless_allowed("tools", HIDDEN_TOOLS)
    return tokenizer.encode(template.render(messages, tools, open_reply=True), start=False)


def usable_default(tokenizer: Tokenizer, chat: bool | None, system: str | None) -> str | None:
    """Gives a run's system prompt, unless the prompt goes into no chat template."""
    return system if chat is not False and tokenizer.has_chat_template else None


def check_stops(stop: str | Sequence[str]) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise Error(f"--stop must be text that is not empty, not {stop!r:.80}")
    return [str(text) for text in stops]


def decode_stream(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Yields the tokens' text as soon as its characters are whole."""
    decoder = tokenizer.stream_decoder(prompt)
    yield from filter(None, map(decoder.step, tokens))
    if rest := decoder.flush():
        yield rest


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """Ends before the first stop text, holding back only what may turn out to begin one."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        unsure = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops))
        if sure := next(unsure, len(held)):
            yield held[:sure]
            held = held[sure:]
    if held:
        yield held


def watch_for(stops: Sequence[str], tokenizer: Tokenizer, prompt: Sequence[int]) -> Callable[[int], bool]:
    """Gives a function that takes each new token, and says whether the text so far holds a stop text."""
    decoder, text = tokenizer.stream_decoder(prompt), ""

    def has_stopped(token: int) -> bool:
        nonlocal text
        text += decoder.step(token)
        return any(stop in text for stop in stops)

    return has_stopped


def _check_text(what: str, text: object, expected: str = "text") -> None:
    if not isinstance(text, str):
        raise Error(f"{what} must be {expected}, not {type(text).__name__}")
    check_text(text, what)
