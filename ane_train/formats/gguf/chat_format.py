"""Finds out what a chat template writes, by running it on sample chats whose texts are marks.

A prompt is a row of slots, such as a question or a call's name, with the template's own text before each.
That text, or that the slot is left out, must follow from the slot before it and a few facts about the chat.
"""

from __future__ import annotations

import itertools
import json
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ane_train.support.errors import Error
from ane_train.tokenizer.template_args import THINKING
from ane_train.tokenizer.templates import ChatTemplate, Message, shared_length

START, END = "start", "end"
THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
HERMES_TAG = "<tool_call>"

_MARK = re.compile(r"⟦\d{7}⟧")  # Mistral's templates want nine characters in a call's id.
# A word is a message: q asks, r is a result, and the others reply with a thought (t), an answer (a) and
# calls that end with no argument (0), with text (1) or with a list (2).
_REPLIES = (
    "a",
    "ta",
    "0 r a",
    "1 r a",
    "2 r a",
    "t1 r ta",
    "a1 r a",
    "ta1 r a",
    "1 r 1 r a",
    "1 r t1 r ta",
    "01 r r a",
    "11 r r a",
    "21 r r a",
    "1 r a1 r a",
)


class Case(NamedTuple):
    """All that the text before a slot may depend on."""

    after: str
    """The last slot that was written."""
    facts: frozenset[str]
    """Of the chat: `system`, `tools`, `think`. Of the message: `first`, `last`, `question`, `calls`,
    `asked` after the first question, and `current` from the last question on. Of a call: `arguments`."""


class Spelling(NamedTuple):
    """How a template writes lists and objects."""

    indent: int | None = None
    is_compact: bool = False
    is_python: bool = False
    depth: int = 0
    """How far the whole value is indented."""

    def of(self, value: Any) -> str:
        if self.is_python:
            return repr(value)
        separators = (",", ":") if self.is_compact else None
        text = json.dumps(value, ensure_ascii=False, indent=self.indent, separators=separators)
        return textwrap.indent(text, " " * (self.indent or 0) * self.depth).lstrip()


_SPELLINGS = [Spelling(), Spelling(is_compact=True), Spelling(is_python=True)]
_SPELLINGS += [Spelling(indent, depth=depth) for indent in (2, 4) for depth in (0, 1)]


@dataclass
class ChatFormat:
    """What a template writes, as tables that another language can hold."""

    before: dict[str, dict[Case, str | None]] = field(default_factory=dict)
    """The text before each slot, or None where the slot is left out."""
    edits: dict[str, str] = field(default_factory=dict)
    """What is done to a slot's text: `trim`, `trim_start`, `trim_end`, `escape` or `escape_single`."""
    tools: Spelling | None = None
    has_bare_functions: bool = False
    """Whether a tool is written without the object around its function."""
    has_raw_descriptions: bool = False
    """Whether a tool's description is put in quotes with no escapes."""
    lists: Spelling = field(default_factory=Spelling)
    objects: Spelling = field(default_factory=Spelling)
    """The spellings of a call's arguments."""
    has_python_words: bool = False
    """Whether a whole argument is written as True or None."""
    call: tuple[str, str] | None = None
    """What the model writes before a call's name, and between that and its first argument."""
    think_tags: tuple[str, str] | None = None
    """The tags around a thought, if the prompt leaves the model free to think."""
    opens_thought: bool = False
    folds_system: bool = False
    """Whether the template takes no system message, which therefore starts the first question."""


def read_format(template: ChatTemplate, source: str, with_tools: bool = True) -> ChatFormat:
    """Raises an Error if the template does more than the tables can say. `source` is searched for tags."""
    return _Reader(template, source, with_tools).read()


class _Sample:
    """A chat of marks. `slots` has every place where the Go template can write one, in order."""

    def __init__(self, shape: str, facts: set[str], dress: Callable[[str, str], str] | None = None) -> None:
        self._numbers, self._dress = itertools.count(), dress or (lambda slot, mark: mark)
        self.facts, self.messages = facts, list[Message]()
        self.slots: list[tuple[str, str, frozenset[str]]] = []
        self.lists: list[str] = []
        self.tools = [_tool(self._mark()) for _ in range(2)] if "tools" in facts else None
        system = self._mark() if "system" in facts else None
        if system:
            self.messages.append({"role": "system", "content": self._dress("system", system)})
        words = shape.split()
        last_question = max(index for index, word in enumerate(words) if word == "q")
        for index, word in enumerate(words):
            own = {"first": index == 0, "last": index == len(words) - 1, "question": word == "q"}
            own |= {"current": index >= last_question, "calls": word[-1].isdigit()}
            own["asked"] = "q" in words[:index]
            self._own = frozenset(facts.union(filter(own.get, own)))
            names = [tool["function"]["name"] for tool in self.tools or ()]
            places = [("early_tool", names), ("system", [system] if system else []), ("tool", names)]
            self.slots += [(slot, mark, self._own) for slot, marks in places for mark in marks]
            self.messages.append(self._message(word))

    def _mark(self) -> str:
        return f"⟦{next(self._numbers):07}⟧"

    def _slot(self, slot: str, mark: str = "") -> str:
        self.slots.append((slot, mark := mark or self._mark(), self._own))
        return self._dress(slot, mark)

    def _message(self, word: str) -> Message:
        if word == "q":
            return {"role": "user", "content": self._slot("question")}
        if word == "r":
            call_id, name = self._slot("early_result_id"), self._slot("result_name")
            result = {"role": "tool", "name": name, "content": self._slot("result")}
            return result | {"tool_call_id": self._slot("result_id", call_id)}
        thought = {"reasoning_content": self._slot("thought")} if "t" in word else {}
        message = {"role": "assistant", **thought, "content": self._slot("answer") if "a" in word else ""}
        calls = [self._call(int(kind)) for kind in word if kind.isdigit()]
        return message | ({"tool_calls": calls} if calls else {})

    def _call(self, ending: int) -> dict[str, Any]:
        call_id, name, arguments = self._slot("early_id"), self._slot("name"), dict[str, Any]()
        self.slots.append(("middle_id", call_id, self._own.union(["arguments"] if ending else [])))
        for is_text in ((), (False, True, True), (True, False, False))[ending]:
            key = self._slot("key")
            if is_text:
                arguments[key] = self._slot("text")
            else:
                arguments[key] = [mark := self._slot("value")]
                self.lists.append(mark)
        function = {"name": name, "arguments": arguments}
        return {"id": self._slot("id", call_id), "type": "function", "function": function}


class _Reader:
    def __init__(self, template: ChatTemplate, source: str, with_tools: bool) -> None:
        self._template, self._format = template, ChatFormat()
        self._tags = next((tags for tags in THINK_TAGS if any(tag in source for tag in tags)), None)
        self._with_tools, self._folds_calls = with_tools, False

    def read(self) -> ChatFormat:
        found = self._format
        prompt = self._text(_Sample("q", set())).rstrip()
        if self._tags and not prompt.endswith(self._tags[1]):
            found.think_tags, found.opens_thought = self._tags, prompt.endswith(self._tags[0])
        found.folds_system = len(_MARK.findall(self._text_or_none(_Sample("q", {"system"})) or "")) < 2
        if self._with_tools:
            self._read_tools()
        optional = ["system", *["tools"] * bool(found.tools), *["think"] * bool(found.think_tags)]
        for chosen in itertools.product((False, True), repeat=len(optional)):
            facts = set(itertools.compress(optional, chosen))
            for shape in _shapes("tools" in facts):
                if not found.call:  # A reply that is only a call would leave no mark.
                    shape = re.sub(r"a?(\d+)", r"a\1", shape)
                self._observe(_Sample(shape, facts), is_required=shape in ("q", "q a q a q"))
        self._read_edits()
        return found

    def _usual_facts(self) -> set[str]:
        return {"system", *["tools"] * bool(self._format.tools), *["think"] * bool(self._format.think_tags)}

    def _text(self, sample: _Sample) -> str:
        found, template, messages = self._format, self._template, list(sample.messages)
        if found.folds_system and "system" in sample.facts:
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        if self._folds_calls:
            messages = list(map(_with_calls_in_content, messages))
        is_off = bool(found.think_tags) and "think" not in sample.facts
        if is_off and template.reads(THINKING):
            template = template.with_args({THINKING: False})
        is_reply = messages[-1]["role"] == "assistant"
        text = template.render(list(map(template.spelled, messages)), sample.tools, open_reply=not is_reply)
        if is_reply:  # Ollama has the model go on with it.
            return text[: text.rfind("⟧") + 1]
        if found.think_tags and is_off and text.rstrip().endswith(found.think_tags[0]):
            return f"{text}\n{found.think_tags[1]}\n\n"  # as training closes a reply that has no thought
        return text

    def _text_or_none(self, sample: _Sample) -> str | None:
        try:
            return self._text(sample)
        except Error:  # The template refuses such a chat, so training never had one.
            return None

    def _read_tools(self) -> None:
        found, asked = self._format, _Sample("q", {"tools", "think"})
        if not (prompt := self._text_or_none(asked)) or not asked.tools:
            return
        if (tool := asked.tools[0])["function"]["name"] not in prompt:
            return
        forms = ((each, is_bare) for is_bare in (False, True) for each in _SPELLINGS)
        fitting = (form for form in forms if form[0].of(tool["function"] if form[1] else tool) in prompt)
        if not (form := next(fitting, None)):
            raise Error("it describes tools in a notation of its own")
        found.tools, found.has_bare_functions = form
        tool["function"]["description"] = 'a "b"'
        found.has_raw_descriptions = '"a "b""' in self._text(asked)

        called = _Sample("q 2 r", {"tools", "think"})
        function = called.messages[1]["tool_calls"][0]["function"]
        if function["name"] not in (self._text_or_none(called) or ""):
            # Training had such a template's calls in the text of the replies.
            self._folds_calls = HERMES_TAG in prompt
        text = self._text_or_none(called) or ""
        if function["name"] not in text:
            return
        question = called.messages[0]["content"]
        reply, _, rest = text.partition(question)[2].partition(function["name"])
        header = prompt.partition(question)[2]
        opening = reply[len(_shared_start(reply, header)) :]
        found.call = opening.rpartition(self._tags[1])[2] if self._tags else opening, _MARK.split(rest)[0]
        if not (fits := [each for each in _SPELLINGS[:3] if each.of(called.lists[:1]) in text]):
            raise Error("it writes a call's arguments in a notation of its own")
        function["arguments"] = {"a": ["b", "c"], "d": True, "e": {"f": 1}}
        text = self._text(called)
        found.lists = next((each for each in fits if each.of(["b", "c"]) in text), fits[0])
        found.objects = next((each for each in _SPELLINGS[:3] if each.of({"f": 1}) in text), found.lists)
        found.has_python_words = "True" in text.partition(function["name"])[2]

    def _observe(self, sample: _Sample, is_required: bool) -> None:
        found = self._format
        if (text := self._text(sample) if is_required else self._text_or_none(sample)) is None:
            return
        for tool in sample.tools or ():
            assert found.tools
            spelled = found.tools.of(tool["function"] if found.has_bare_functions else tool)
            text = text.replace(spelled, tool["function"]["name"])
        for mark in sample.lists:
            text = text.replace(found.lists.of([mark]), mark)
        marks, between, after = _MARK.findall(text), _MARK.split(text), START
        for slot, mark, facts in sample.slots:
            is_written = marks[:1] == [mark]
            if not is_written and (slot == "question" or (slot == "answer" and "calls" not in facts)):
                raise Error("it leaves out, repeats or reorders messages")
            self._note(slot, Case(after, facts), between.pop(0) if is_written else None)
            if is_written:
                marks, after = marks[1:], slot
        if marks:
            raise Error("it repeats or reorders parts of a chat")
        self._note(END, Case(after, frozenset(sample.facts)), between[0])

    def _note(self, slot: str, case: Case, text: str | None) -> None:
        if self._format.before.setdefault(slot, {}).setdefault(case, text) != text:
            raise Error("it writes different text around turns that are alike")

    def _read_edits(self) -> None:
        padded: dict[str, str] = {}

        def dress(slot: str, mark: str) -> str:
            if slot not in ("system", "question", "answer", "result", "text"):
                return mark
            padded.setdefault(slot, mark)
            return f"\t\t{mark}\"'\t\t"

        shape = "q 1 r a q" if self._format.tools else "q a q"
        text = self._text_or_none(_Sample(shape, self._usual_facts(), dress)) or ""
        for slot, mark in padded.items():
            kept = f"\t\t{mark}" in text, f"{mark}\"'\t\t" in text
            if f'{mark}\\"' in text:
                self._format.edits[slot] = "escape"
            elif f"{mark}\"\\'" in text:
                self._format.edits[slot] = "escape_single"
            elif mark in text and not all(kept):
                self._format.edits[slot] = "trim_end" if kept[0] else "trim_start" if kept[1] else "trim"
        self._format.edits["thought"] = "trim"  # Ollama hands one out with the line break before its tag.


def _shapes(has_tools: bool) -> Iterator[str]:
    yield from ("q", "q a", "q a q a", "q a q a q", "a q", "a q a q")
    for replies in _REPLIES:
        if "r" in replies and not has_tools:
            continue
        for earlier in ("", "q a "):
            yield f"{earlier}q {replies} q"
            if "r" in replies:
                yield f"{earlier}q {replies.rpartition(' ')[0]}"


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"at": {"type": "string", "description": "Where."}}}
    function = {"name": name, "description": "Looks.", "parameters": parameters | {"required": ["at"]}}
    return {"type": "function", "function": function}


def _with_calls_in_content(message: Message) -> Message:
    """Spells the calls as a template with this tag tells the model to."""
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    parts = [message["content"], *(f"{HERMES_TAG}\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts)), "tool_calls": None}


def _shared_start(first: str, second: str) -> str:
    """Gives the beginning that two texts share, without the start of a tag that they go on to differ in."""
    shared = first[: shared_length(first, second)]
    return shared if shared == second else re.sub(r"[<\[][^>\]]*\Z", "", shared)
