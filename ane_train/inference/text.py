"""From a prompt to ids, and from ids to a stream of text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from ane_train.data import Tokenizer
from ane_train.errors import Error


def encode_prompt(tokenizer: Tokenizer, prompt: str, chat: bool | None, system: str | None) -> list[int]:
    _check_text("the prompt", prompt)
    if system is None:
        return tokenizer.encode_prompt(prompt, chat)
    _check_text("--system", system)
    if chat is False:
        raise Error("--system is a turn of the chat template, which --no-chat leaves out")
    messages = [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    return tokenizer.encode(tokenizer.chat_template.render(messages, open_reply=True), start=False)


def check_stops(stop: str | Sequence[str]) -> list[str]:
    stops = list(stop) if isinstance(stop, list | tuple) else [stop]
    if not all(isinstance(text, str) and text for text in stops):
        raise Error(f"--stop must be text that is not empty, not {stop!r:.80}")
    return [str(text) for text in stops]


def decode_stream(tokenizer: Tokenizer, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """Text as soon as its characters are whole."""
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


def _check_text(what: str, text: object) -> None:
    if not isinstance(text, str):
        raise Error(f"{what} must be text, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not valid Unicode at character {error.start + 1}") from None
