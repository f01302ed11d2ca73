"""A tokenizer in Hugging Face's files: text to ids and back."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from functools import cached_property
from typing import Any

import tokenizers

from ane_train.support.errors import Error
from ane_train.tokenizer.template_args import Arguments, join_source, split_source
from ane_train.tokenizer.templates import ChatTemplate

CONTEXT_CHARACTERS = 128
"""This much of the text before a place decides the tokens after it. No special token is as long."""

_SPECIAL_NAMES = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_REPLACEMENT = "\ufffd"
_GEMMAS_TURNS = ("<start_of_turn>", "<|turn>")
_DATA_DATE = "data_date.json"
_GENERATION = "generation_config.json"
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/(.+)\.jinja")


class Tokenizer:
    """Turns text into ids and back, as transformers does.

    `files` maps names (tokenizer.json, tokenizer_config.json, ...) to their bytes.
    """

    def __init__(self, files: dict[str, bytes]) -> None:
        if "tokenizer.json" not in files:
            raise Error(f"the tokenizer has no tokenizer.json (its files: {', '.join(files) or 'none'})")
        self.files = dict(files)
        self._config = self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")
        self.special_tokens = {
            name: text for name in _SPECIAL_NAMES if (text := _token_text(self._config.get(name)))
        }
        with failing_as("cannot read tokenizer.json"):
            self.backend = tokenizers.Tokenizer.from_str(self._read_text("tokenizer.json"))
        self.backend.no_truncation()
        self.backend.no_padding()
        with failing_as("cannot apply tokenizer_config.json"):
            self._apply_config()
            self.declared_start_ids: list[int] = self._leading_special_ids()
        # Every text begins with these, whether or not the files say so.
        self.start_ids: list[int] = self.declared_start_ids or self._gemmas_start_ids()
        self.vocab_size: int = max([*self.backend.get_vocab().values(), *self.start_ids], default=-1) + 1
        listed = self.read_json(_GENERATION).get("eos_token_id")
        self._listed_end_ids = [
            token for token in (listed if isinstance(listed, list) else [listed]) if type(token) is int
        ]
        self._end_ids = [
            token
            for token in [
                self.backend.token_to_id(self.special_tokens.get("eos_token", "")),
                *self._listed_end_ids,
            ]
            if type(token) is int and 0 <= token < self.vocab_size
        ]
        self.end_id: int | None = self._end_ids[0] if self._end_ids else None

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        """The ids of `text`; with `start`, after the BOS token if this tokenizer uses one."""
        with failing_as("cannot tokenise the text"):  # Handing one text to other threads would cost more.
            ids = self.backend.encode(text, add_special_tokens=False).ids
        return self.start_ids + ids if start else ids

    def encode_many(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with nothing added, on all cores."""
        with failing_as("cannot tokenise the text"):
            return [each.ids for each in self.backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, with nothing added, and the characters that each one covers."""
        with failing_as("cannot tokenise the text"):
            encoding = self.backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def encode_prompt(self, text: str, chat: bool | None = None) -> list[int]:
        """Gives the ids that a reply follows. `chat=None` uses the chat template if there is one."""
        try:
            check_length(text, "the prompt")
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid Unicode at character {error.start + 1}") from None
        if chat or (chat is None and self.has_chat_template):
            rendered = self.chat_template.render([{"role": "user", "content": text}], open_reply=True)
            return self.encode(rendered, start=False)
        # With no BOS, an empty prompt starts where training documents do: after an end token.
        return self.encode_started(text) or self._end_ids[:1]

    def encode_started(self, text: str) -> list[int]:
        """As `encode`, but a text that spells out the BOS token does not get a second one."""
        ids = self.encode(text, start=False)
        return ids if ids[: len(self.start_ids)] == self.start_ids else self.start_ids + ids

    def __repr__(self) -> str:
        template = "a chat template" if self.has_chat_template else "no chat template"
        return f"<Tokenizer of {self.vocab_size:,} tokens, with {template}>"

    def decode(self, ids: Iterable[int], *, keep_special: bool = False) -> str:
        """The text of `ids`. Ids that only a model's larger vocabulary has give no text."""
        known = [int(token) for token in ids if 0 <= token < self.vocab_size]
        with failing_as("cannot decode the tokens"):
            return self.backend.decode(known, skip_special_tokens=not keep_special)

    def stream_decoder(self, prompt: Sequence[int] = ()) -> StreamDecoder:
        """A decoder for ids that come one by one. After a `prompt`, the first word keeps its space."""
        return StreamDecoder(self, prompt)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a reply: the declared ones, and the chat template's end marker."""
        stops = set(self._end_ids)
        with suppress(Error):  # A template that is missing or cannot render must not stop plain generation.
            marker = self.encode(self.chat_template.end_marker, start=False)
            stops.update(token for token in marker if self.added_tokens.get(token, "").strip())
        return frozenset(stops)

    @property
    def listed_end_ids(self) -> list[int]:
        """The tokens at which transformers and mlx-lm stop. They do not ask the chat template."""
        return self._listed_end_ids or self._end_ids

    def stopping_at(self, ids: Iterable[int]) -> Tokenizer:
        """A tokenizer whose generation settings, which runs and exports keep, also stop at `ids`."""
        listed = self.listed_end_ids
        missing = sorted(set(ids) - set(listed))
        if not missing:
            return self
        settings = self.read_json(_GENERATION) | {"eos_token_id": listed + missing}
        return Tokenizer(self.files | {_GENERATION: json.dumps(settings, indent=2).encode()})

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that is matched whole, such as <|im_end|> or <think>."""
        return {key: token.content for key, token in self.backend.get_added_tokens_decoder().items()}

    @cached_property
    def control_tokens(self) -> dict[str, int]:
        """The added tokens that are marked as special, which decoding leaves out."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: key for key, token in added.items() if token.special}

    def find_control_tokens(self, text: str) -> list[str]:
        """The control tokens that `text` spells out."""
        return self._control_pattern.findall(text)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control_tokens)) or "(?!)")

    @property
    def has_chat_template(self) -> bool:
        return bool(self.template_sources)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return self._template(datetime.now)

    @cached_property
    def data_template(self) -> ChatTemplate:
        """The chat template on the day that `dated` fixed, so that data gives the same tokens on any day."""
        if _DATA_DATE not in self.files:
            return self.chat_template
        with failing_as(f"cannot read the date in {_DATA_DATE}"):
            day = datetime.fromisoformat(self.read_json(_DATA_DATE)["date"])
        return self._template(lambda: day)

    def dated(self) -> Tokenizer:
        """If the template reads the clock, a tokenizer whose files, which a run keeps, also hold a date."""
        reads_clock = any("strftime_now" in source for source in self.template_sources.values())
        if _DATA_DATE in self.files or not reads_clock:
            return self
        stamp = {"format_version": 1, "date": date.today().isoformat()}
        return Tokenizer(self.files | {_DATA_DATE: json.dumps(stamp).encode()})

    def with_template_args(self, args: Arguments, learnt: Arguments | None = None) -> Tokenizer:
        """Gives a tokenizer whose chat template, which runs and exports keep, holds these arguments too.

        `learnt` replaces the arguments that followed from the data of an earlier run.
        """
        self.chat_template.check_args(args)
        sources = {}
        for name, source in self.template_sources.items():
            body, given, earlier = split_source(source)
            sources[name] = join_source(body, {**given, **args}, earlier if learnt is None else learnt)
        return self.with_templates(sources)

    def with_templates(self, sources: Mapping[str, str]) -> Tokenizer:
        """Gives a tokenizer that has these chat templates, by name, in place of all its own."""
        files = {name: content for name, content in self.files.items() if not name.endswith(".jinja")}
        for name, source in sources.items():
            file = "chat_template.jinja" if name == "default" else f"additional_chat_templates/{name}.jinja"
            with failing_as("cannot store the chat template"):
                files[file] = source.encode()
        settings = self.read_json("tokenizer_config.json")
        if settings.pop("chat_template", None):  # Some programs would prefer it to the files.
            files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        return Tokenizer(files)

    def has_only_added_tokens_from(self, first_id: int) -> bool:
        return all(token in self.added_tokens for token in range(first_id, self.vocab_size))

    def _template(self, now: Callable[[], datetime]) -> ChatTemplate:
        if not self.has_chat_template:
            raise Error(
                "the tokenizer has no chat template; use an instruction-tuned model, teach this one a "
                "template by training with --chat-template chatml, or give it plain prompts, "
                "and examples as prompt and completion"
            )
        added = list(self.added_tokens.values())
        return ChatTemplate(self.template_sources, self.special_tokens, added, now)

    def keeps_ids_of(self, other: Tokenizer) -> bool:
        """Whether each token of `other` has the same id here."""
        return other.backend.get_vocab().items() <= self.backend.get_vocab().items()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides how data is tokenised: of the generation settings, the stop tokens."""
        files = self.files | {_GENERATION: repr((self.end_id, sorted(self.stop_ids))).encode()}
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    @cached_property
    def template_sources(self) -> dict[str, str]:
        matches = filter(None, map(_NAMED_TEMPLATE.fullmatch, self.files))
        return self._main_templates() | {match[1]: self._read_text(match[0]) for match in matches}

    def _main_templates(self) -> dict[str, str]:
        if "chat_template.jinja" in self.files:
            return {"default": self._read_text("chat_template.jinja")}
        match self._config.get("chat_template"):
            case None | "":
                return {}
            case str(source):
                return {"default": source}
            case list(entries) if all(isinstance(entry, dict) for entry in entries):
                return {str(entry.get("name")): str(entry.get("template")) for entry in entries}
        raise Error("tokenizer_config.json: chat_template must be text or a list of named templates")

    def _apply_config(self) -> None:
        """Makes the changes that transformers makes to tokenizer.json as it loads."""
        backend = self.backend
        listed = self._config.get("added_tokens_decoder") or {}
        missing = [
            key for key in sorted(listed, key=int) if backend.token_to_id(listed[key]["content"]) is None
        ]
        backend.add_tokens([tokenizers.AddedToken(**listed[key]) for key in missing])
        present = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(
            [
                text
                for text in self.special_tokens.values()
                if text not in present and backend.token_to_id(text) is not None
            ]
        )
        is_llama = str(self._config.get("tokenizer_class")).startswith("LlamaTokenizer")
        if is_llama and getattr(backend.model, "byte_fallback", False):
            scheme = "always" if self._config.get("legacy") else "first"
            if self._config.get("add_prefix_space") is False:
                scheme = "never"
            backend.normalizer = None
            backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)

    def _leading_special_ids(self) -> list[int]:
        encoding = self.backend.encode("a")
        owners = encoding.sequence_ids
        return encoding.ids[: owners.index(0)] if 0 in owners else encoding.ids[:1]

    def _gemmas_start_ids(self) -> list[int]:
        """Gives Gemma's start token. Gemma 4's tokenizer adds none, and the model is lost without it."""
        start = self.backend.token_to_id("<bos>")
        has_turns = any(self.backend.token_to_id(marker) is not None for marker in _GEMMAS_TURNS)
        return [start] if start is not None and has_turns else []

    def _read_text(self, name: str) -> str:
        try:
            return self.files[name].decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise Error(f"{name}: byte {error.start} is not UTF-8") from None

    def read_json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            return {}
        try:
            content = json.loads(self.files[name])
        except (ValueError, RecursionError) as error:
            raise Error(f"{name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise Error(f"{name} must hold a JSON object")
        return content


class StreamDecoder:
    """Turns ids into text as they arrive, holding back a character until all its bytes have come."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        # A token's text depends on the one before it, so each is decoded behind the last ones shown.
        tails = (list(prompt[-length:]) for length in range(1, 9))
        self._shown = next((tail for tail in tails if self._is_whole(tail)), [])
        self._held: list[int] = []

    def step(self, token: int) -> str:
        """The text that `token` completes, which may be empty."""
        self._held.append(token)
        text = self._held_text()
        if not text or text.endswith(_REPLACEMENT):
            return ""
        self._shown, self._held = self._held, []
        return text

    def flush(self) -> str:
        """The text still held back, without its unfinished character."""
        text = self._held_text().rstrip(_REPLACEMENT)
        self._held = []
        return text

    def _is_whole(self, ids: list[int]) -> bool:
        text = self._decode(ids)
        return bool(text) and _REPLACEMENT not in text

    def _held_text(self) -> str:
        before, after = self._decode(self._shown), self._decode(self._shown + self._held)
        return after[len(before) :] if after.startswith(before) else self._decode(self._held)


def _token_text(entry: object) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Turns the library's failures into Errors. Its panics are not even Exceptions."""
    try:
        yield
    except Error:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise Error(f"{what}: {error}") from None


MAX_MESSAGE_BYTES = 1 << 20  # 16 for each token of the longest row. Tokenising takes 200 times as many.


def check_text(text: str, what: str) -> None:
    """Refuses a caller's text that is too long, or that UTF-8 cannot hold."""
    try:
        check_length(text, what)
    except UnicodeEncodeError as error:
        raise Error(f"{what} is not valid Unicode at character {error.start + 1}") from None


def check_length(text: str, what: str) -> None:
    if (size := len(text.encode())) > MAX_MESSAGE_BYTES:
        raise Error(f"{what} has {size:,} bytes, more than the limit of {MAX_MESSAGE_BYTES:,}")


END_OF_TEXT = "<|endoftext|>"
