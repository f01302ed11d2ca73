"""Chat templates: render a conversation as transformers does, and find the assistant's turns in it."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ane_train.errors import Error

Message = dict[str, Any]
Tools = list[Any] | None

_PLACEHOLDER = "\U000f0a11reply\U000f0a11"  # Private-use characters, which real text does not hold.
_QUESTION: Message = {"role": "user", "content": "?"}
_REPLY: Message = {"role": "assistant", "content": _PLACEHOLDER}


class ChatTemplate:
    """A model's template. It is a stranger's code, so it runs in jinja2's sandbox."""

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        added_tokens: Sequence[str],
        now: Callable[[], datetime] = datetime.now,
    ) -> None:
        if "default" not in sources:
            raise Error(f"none of the tokenizer's chat templates is named default: {', '.join(sources)}")
        self._default = _compile(sources["default"])
        self._with_tools = _compile(sources["tool_use"]) if "tool_use" in sources else self._default
        self._special_tokens = special_tokens
        self._added_tokens = added_tokens
        self._now = now

    def render(self, messages: list[Message], tools: Tools = None, *, open_reply: bool = False) -> str:
        template = self._default if tools is None else self._with_tools
        try:
            return template.render(
                messages=messages,
                tools=tools,
                documents=None,
                add_generation_prompt=open_reply,
                strftime_now=lambda pattern: self._now().strftime(pattern),
                **self._special_tokens,
            )
        except Exception as error:  # A template can raise anything.
            raise Error(f"the chat template failed: {error}") from None

    def render_with_replies(
        self, messages: list[Message], tools: Tools = None
    ) -> tuple[str, dict[int, tuple[int, int]]]:
        """The text, and for each assistant message's index the characters that the model would write.

        Rendering ever longer prefixes would not do: some templates rewrite a turn once another follows
        it. So each turn is swapped for a placeholder in the whole conversation, and is what changed.
        """
        text = self.render(messages, tools)
        spans = {}
        end = 0
        for index, message in enumerate(messages):
            self._check_written(messages, tools, index, text)
            if message["role"] == "assistant":
                swapped = self.render([*messages[:index], _REPLY, *messages[index + 1 :]], tools)
                span = self._changed_span(text, swapped, end)
                if span is None:
                    raise Error(f"cannot tell where the chat template puts message {index + 1}")
                spans[index] = span
                end = span[1]
        return text, spans

    @cached_property
    def end_marker(self) -> str:
        """What closes a reply: the text after it, as far as the first special token."""
        tail = self.render([_QUESTION, _REPLY]).partition(_PLACEHOLDER)[2]
        found = [
            (tail.index(token), -len(token))
            for token in self._added_tokens
            if token.strip() and token in tail
        ]
        if not found:
            return tail
        start, negated_length = min(found)
        return tail[: start - negated_length]

    @cached_property
    def _reply_header(self) -> str:
        closed, opened = self.render([_QUESTION]), self.render([_QUESTION], open_reply=True)
        return opened[_shared_length(closed, opened) :]

    def _check_written(self, messages: list[Message], tools: Tools, index: int, text: str) -> None:
        """Templates pass over what they do not know, and the model would learn from what is left."""
        message = messages[index]
        if message.get("tool_calls"):
            what = "the tool calls"
            other = {key: value for key, value in message.items() if key != "tool_calls"}
        elif message["role"] not in ("system", "user", "assistant"):
            what, other = f"the role {message['role']!r}", message | {"content": _PLACEHOLDER}
        else:
            return
        try:
            changed = self.render([*messages[:index], other, *messages[index + 1 :]], tools)
        except Error:
            return  # The template minds the change, so it does read that part.
        if changed == text:
            raise Error(f"message {index + 1}: the model's chat template leaves out {what}")

    def _changed_span(self, text: str, swapped: str, earliest: int) -> tuple[int, int] | None:
        if swapped.count(_PLACEHOLDER) != 1:
            return None
        before, _, after = swapped.partition(_PLACEHOLDER)
        same_before = _shared_length(before, text)
        same_after = _shared_length(after[::-1], text[same_before:][::-1])

        # What the template writes between the header and the content, such as an empty think block,
        # the model has to write too.
        header = before.rfind(self._reply_header, earliest) if self._reply_header else -1
        start = header + len(self._reply_header) if header >= 0 else len(before.rstrip(" "))
        # A tool call may close with another marker than plain content does; nothing else may differ.
        rest = len(after) - _shared_length(self.end_marker, after)
        if not earliest <= start <= same_before or same_after < rest:
            return None
        return start, len(text) - rest


def _shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next(
        (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second)
    )


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the `{% generation %}` blocks with which some templates mark replies."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise Error(f"the chat template, line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError, ValueError) as error:
        raise Error(f"the chat template does not compile: {error}") from None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike jinja2's filter, this keeps the order of keys and escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
