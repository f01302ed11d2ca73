"""Chat templates: render a conversation as transformers does, and find the assistant's turns in it."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ane_train.support.errors import Error
from ane_train.support.wording import suggestion
from ane_train.tokenizer.template_args import THINKING, Arguments, split_source

if TYPE_CHECKING:
    from ane_train.tokenizer.sandbox import Template

Message = dict[str, Any]
Tools = list[Any] | None

_PLACEHOLDER = "\U000f0a11reply\U000f0a11"  # Private-use characters, which real text does not hold.
_EMPTY_THOUGHT = re.compile(r"(<think>\s*)?</think>\s*\Z")
ANY_QUESTION: Message = {"role": "user", "content": "?"}
_REPLY: Message = {"role": "assistant", "content": _PLACEHOLDER}
_CALL_ID = "123456789"  # Mistral's templates want nine characters.
_RESULT: Message = {"role": "tool", "tool_call_id": _CALL_ID, "content": _PLACEHOLDER}
_NOT_ARGUMENTS = {"messages", "tools", "add_generation_prompt", "strftime_now"}


class ChatTemplate:
    """A model's chat template, with the one for tools if it has that too.

    `args` are variables for it, which win over those in its first line.
    """

    def __init__(
        self,
        sources: Mapping[str, str],
        special_tokens: Mapping[str, str],
        added_tokens: Sequence[str],
        now: Callable[[], datetime] = datetime.now,
        args: Arguments | None = None,
    ) -> None:
        if "default" not in sources:
            raise Error(f"none of the tokenizer's chat templates is named default: {', '.join(sources)}")
        _, given, self._learnt = split_source(sources["default"])
        self.args: Arguments = {**given, **(args or {})}
        self._sources = sources
        self._bodies = {name: split_source(source)[0] for name, source in sources.items()}
        self._default = _compiled(self._bodies["default"])
        self._with_tools = _compiled(self._bodies["tool_use"]) if "tool_use" in sources else self._default
        self._special_tokens = special_tokens
        self._added_tokens = added_tokens
        self._now = now
        self._variant = lru_cache(maxsize=16)(self._new_variant)

    def with_args(self, args: Arguments) -> "ChatTemplate":
        """Gives the template with these arguments too, which win over its own."""
        self.check_args(args)
        return self._variant(json.dumps(args)) if args else self

    def reads(self, name: str) -> bool:
        """Says whether an argument of this name can change the text."""
        return name in self._argument_names

    def check_args(self, args: Arguments) -> None:
        """Refuses an argument that would have no effect."""
        for name, value in args.items():
            if not self.reads(name):
                raise Error(self.why_unread(name))
            if name == THINKING and not isinstance(value, bool):
                raise Error(f"{THINKING} must be true or false, not {value!r:.40}")

    def why_unread(self, name: str) -> str:
        """Says that the template has no such argument, and which it has."""
        if name in _NOT_ARGUMENTS:
            return f"{name!r} comes from the conversation, and is no argument of the chat template"
        known = sorted(self._argument_names - self._special_tokens.keys())
        hint = suggestion(name, known) or f"; it reads {', '.join(known) or 'no arguments'}"
        return f"the chat template never reads {name[:40]!r}{hint}"

    def _new_variant(self, args: str) -> "ChatTemplate":
        merged = {**self.args, **json.loads(args)}
        return ChatTemplate(self._sources, self._special_tokens, self._added_tokens, self._now, merged)

    @cached_property
    def _argument_names(self) -> frozenset[str]:
        return (self._default.variables | self._with_tools.variables) - _NOT_ARGUMENTS

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(self._bodies.values())))

    def render(self, messages: list[Message], tools: Tools = None, *, open_reply: bool = False) -> str:
        """Gives the text of transformers' `apply_chat_template`. `open_reply` adds the generation prompt."""
        from ane_train.tokenizer.sandbox import plain_data

        given = [{key: item for key, item in message.items() if item is not None} for message in messages]
        return self._render(list(map(with_reasoning, plain_data(given))), plain_data(tools), open_reply)

    def mentions(self, key: str) -> bool:
        """Says whether the template may read this key of a message."""
        return key in self._words

    def spelled(self, message: Message) -> Message:
        """Gives the message with the arguments of its calls as the template takes them."""
        calls = message.get("tool_calls")
        if isinstance(calls, list) and self.takes_arguments_as_text:
            return message | {"tool_calls": list(map(_with_arguments_as_text, calls))}
        return message

    def hides(self, messages: list[Message], tools: Tools) -> bool:
        """Says whether there are tools that the conversation's text does not show."""
        return bool(tools) and self.render(messages) == self.render(messages, tools)

    @cached_property
    def unlearnt(self) -> "ChatTemplate":
        """The template without the arguments that followed from the data of an earlier run."""
        if not self._learnt:
            return self
        return ChatTemplate(self._bodies, self._special_tokens, self._added_tokens, self._now, self.args)

    @cached_property
    def with_thinking(self) -> "ChatTemplate":
        """The template with `enable_thinking` on, or this very one if that is given or changes nothing."""
        if THINKING in self.args or not self.reads(THINKING):
            return self
        other = self.with_args({THINKING: True})
        prompts = {each.render([ANY_QUESTION], open_reply=True) for each in (self, other)}
        return self if len(prompts) == 1 else other

    @cached_property
    def reads_think_tags(self) -> bool:
        """Whether the template spells a thought between <think> and </think>."""
        return any("think>" in source for source in self._sources.values())

    @cached_property
    def continues_after_results(self) -> bool:
        """Whether a tool's result is inside the model's turn, which goes on after it with no new header."""
        try:
            prompt = self._render([ANY_QUESTION, _any_call({}), _RESULT], open_reply=True)
        except Error:
            return False
        _, shown, rest = prompt.partition(_PLACEHOLDER)
        return bool(shown) and self._reply_header not in rest

    @cached_property
    def counts_calls_apart(self) -> bool:
        """Whether a plain reply may not stand in a call's place, as Mistral's templates count the turns."""

        def renders(call: Message) -> bool:
            try:
                return bool(self._render([ANY_QUESTION, call, _RESULT, _REPLY]))
            except Error:
                return False

        return renders(_any_call({})) and not renders(_REPLY)

    def reply_span(
        self, messages: list[Message], tools: Tools, index: int, text: str, earliest: int
    ) -> tuple[int, int]:
        """Gives the characters of the conversation's `text` that the model would write for this message.

        Rendering ever longer prefixes would not do: some templates rewrite a turn once another follows
        it. So the turn is swapped for a placeholder in the whole conversation, and is what changed.
        """
        swapped = self._render([*messages[:index], _REPLY, *messages[index + 1 :]], tools)
        span = self._changed_span(text, swapped, earliest)
        if span is None:
            raise Error(f"cannot tell where the chat template puts message {index + 1}")
        return span

    def last_reply(self, messages: list[Message], tools: Tools, prompt: str) -> str | None:
        """Gives what the template writes for the last message: all that follows `prompt`, if it begins so."""
        text = self._render(messages, tools)
        span = self._changed_span(text, self._render([*messages[:-1], _REPLY], tools), 0)
        if span is None:
            return None
        return text[len(prompt) if text.startswith(prompt) else span[0] : span[1]]

    def continuation(
        self, before: list[Message], after: list[Message], tools: Tools, prompt: str
    ) -> str | None:
        """Gives what the model writes to take a conversation from `before`, fed as `prompt`, to `after`.

        Unlike `last_reply`, it looks for no header, so the reply may start in the middle of a turn.
        """
        text = self._render(after, tools)
        if not text.startswith(prompt):
            prompt, shown, _ = self._render([*before, _REPLY], tools).partition(_PLACEHOLDER)
            prompt = prompt.rstrip(" ")
            if not shown or not text.startswith(prompt):
                return None
        reply = text[len(prompt) :]
        if self.end_marker.strip() and reply.rstrip().endswith(self.end_marker):
            return reply.rstrip()
        return reply

    def writes_within(self, messages: list[Message], tools: Tools, index: int, start: str) -> bool:
        """Says whether this message's content is in `start`, the beginning of the conversation's text."""
        other = messages[index] | {"content": _PLACEHOLDER}
        swapped = self._render([*messages[:index], other, *messages[index + 1 :]], tools)
        return 0 <= swapped.find(_PLACEHOLDER) < len(start)

    @cached_property
    def end_marker(self) -> str:
        """What closes a reply: the text after it, as far as the first special token."""
        tail = self._render([ANY_QUESTION, _REPLY]).partition(_PLACEHOLDER)[2]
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
    def prompt_ending(self) -> str:
        """What follows the user's words in the text that generation feeds."""
        asked = self._render([ANY_QUESTION | {"content": _PLACEHOLDER}], open_reply=True)
        return asked.partition(_PLACEHOLDER)[2]

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether the template writes a call's arguments as they come, with no spelling for an object."""

        def written(arguments: object) -> str:
            try:
                return self._render([ANY_QUESTION, _any_call(arguments)])
            except Error:
                return ""

        as_text, as_object = written('{"a": "b-c"}'), written({"a": "b-c"})
        return '{"a": "b-c"}' in as_text and ("b-c" not in as_object or "{'a': 'b-c'}" in as_object)

    def _render(self, messages: list[Message], tools: Tools = None, open_reply: bool = False) -> str:
        def strftime_now(pattern: str) -> str:
            return self._now().strftime(pattern)

        return (self._default if tools is None else self._with_tools).render(
            **{"documents": None, **self._special_tokens, **self._learnt, **self.args},
            messages=messages,
            tools=tools,
            add_generation_prompt=open_reply,
            strftime_now=strftime_now,
        )

    @cached_property
    def _reply_header(self) -> str:
        closed, opened = self._render([ANY_QUESTION]), self._render([ANY_QUESTION], open_reply=True)
        return opened[shared_length(closed, opened) :]

    def check_written(self, messages: list[Message], tools: Tools, index: int, text: str) -> None:
        """Refuses a tool call, a result or a role that the template passes over."""
        message = messages[index]
        changes = {
            what: {key: value for key, value in message.items() if key != left_out}
            for left_out, what in (("tool_calls", "the tool calls"), ("tool_responses", '"tool_responses"'))
            if message.get(left_out)
        }
        if not changes and message["role"] not in ("system", "user", "assistant"):
            changes[f"the role {message['role']!r}"] = message | {"content": _PLACEHOLDER}
        for what, other in changes.items():
            try:
                changed = self._render([*messages[:index], other, *messages[index + 1 :]], tools)
            except Error:
                continue  # The template minds the change, so it does read that part.
            if changed == text:
                raise Error(
                    f"message {index + 1}: the model's chat template leaves out {what}; remove such turns, "
                    "or train with a --chat-template that writes them, such as Qwen/Qwen3-0.6B for tools"
                )

    def _changed_span(self, text: str, swapped: str, earliest: int) -> tuple[int, int] | None:
        if swapped.count(_PLACEHOLDER) != 1:
            return None
        before, _, after = swapped.partition(_PLACEHOLDER)
        same_before = shared_length(before, text)
        same_after = shared_length(after[::-1], text[same_before:][::-1])

        # What the template writes between the header and the content, such as an empty think block,
        # the model has to write too.
        header = before.rfind(self._reply_header, earliest) if self._reply_header else -1
        if self.end_marker.strip() and self.end_marker in before[header + len(self._reply_header) :]:
            header = -1  # That is an earlier turn's. A header that opens a thought need not be in every turn.
        start = header + len(self._reply_header) if header >= 0 else len(before.rstrip(" "))
        if start > same_before and (empty_thought := _EMPTY_THOUGHT.search(before, max(0, len(before) - 32))):
            start = empty_thought.start()  # The placeholder has no thoughts, and this reply has.
        # A tool call may close with another marker than plain content does; nothing else may differ.
        rest = len(after) - shared_length(self.end_marker, after)
        if not earliest <= start <= same_before or same_after < rest:
            return None
        return start, len(text) - rest


@lru_cache(maxsize=8)
def _compiled(source: str) -> "Template":
    from ane_train.tokenizer.sandbox import Template  # Jinja is slow to import, so only templates wait.

    return Template(source)


def _with_arguments_as_text(call: Any) -> Any:
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _with_arguments_as_text(call["function"])}
    if isinstance(call, dict) and isinstance(call.get("arguments"), dict):
        return call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)}
    return call


def _any_call(arguments: object) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def shared_length(first: str, second: str) -> int:
    """Gives the length of the beginning that two texts share."""
    most = min(len(first), len(second))
    return bisect_left(range(most), True, key=lambda last: first[: last + 1] != second[: last + 1])


REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Gives the message with its thoughts under the names that templates read, as transformers gives them."""
    thought = next((message[key] for key in REASONING_KEYS if message.get(key) is not None), None)
    return message if thought is None else {"thinking": thought, **message, "reasoning_content": thought}
