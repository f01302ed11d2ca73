"""Turns a record into tokens, and says which of them the model learns to write."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from functools import lru_cache, partial
from itertools import pairwise, takewhile
from typing import NamedTuple

import numpy as np

from ane_train.data.records.forms import CONTEXT_KEYS, THOUGHT_KEYS
from ane_train.data.records.kinds import Chat, Completion, Pair, Record, Text, Tokens
from ane_train.data.records.notes import SPELLS_CONTROL_TOKEN, Notes, tally
from ane_train.data.records.rules import Rules
from ane_train.data.tokens.replies import Reply, find_replies
from ane_train.data.tokens.thoughts import (
    END_THINK,
    fit_to_prompt,
    is_thought_lost,
    needs_thinking,
    thought_of,
)
from ane_train.support.errors import Error
from ane_train.tokenizer.templates import ANY_QUESTION, REASONING_KEYS, ChatTemplate, Message
from ane_train.tokenizer.tokenizer import CONTEXT_CHARACTERS, Tokenizer

HIDDEN_TOOLS = "no chat template of this model shows the tools, so it does not see them"
UNREAD_ARGUMENT = 'one of the "chat_template_kwargs" has no effect'

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_TEMPLATE_MARK = re.compile(r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|\[INST\]|<\|user\|>")
_COMPARED_CHARACTERS = 24
_READ_KEYS = {"role", "content", "weight", "tool_calls", *REASONING_KEYS}


class Placement(IntEnum):
    """How an example may be laid in rows. The cache and runs' fingerprints hold these numbers."""

    PROMPT = -1  # Its one target stands in for the reply that the model is to write.
    WHOLE = 0  # A reply may not leave its prompt.
    DIVISIBLE = 1  # Plain text may go on in another row.
    CHOSEN = 2
    REJECTED = 3  # Follows its CHOSEN.


class Example(NamedTuple):
    """A record's tokens, and which of them the model learns."""

    ids: list[int]
    targets: np.ndarray  # One boolean for each id.
    placement: Placement = Placement.WHOLE
    reply: tuple[int, int] = (0, 0)  # Where the last reply starts and stops, if there is one.


class Encoder:
    """Encodes the records of one data set, and writes in `notes` whatever of them the model will not see."""

    def __init__(self, tokenizer: Tokenizer, rules: Rules, notes: Notes) -> None:
        self._tokenizer = tokenizer
        self._rules = rules
        self._notes = notes
        usual = [
            tokenizer.control_tokens[text] for text in _USUAL_END_TOKENS if text in tokenizer.control_tokens
        ]
        others = [*sorted(tokenizer.stop_ids), *usual]
        self._end_id = next((token for token in [tokenizer.end_id, *others] if token is not None), None)
        stop_ids = {*tokenizer.stop_ids, *([] if self._end_id is None else [self._end_id])}
        self._stops = {
            text: key for key in sorted(stop_ids) if (text := tokenizer.decode([key], keep_special=True))
        }
        self._start = tokenizer.decode(tokenizer.start_ids, keep_special=True)
        # A template's headers come again and again.
        self._ids = lru_cache(maxsize=16)(partial(tokenizer.encode, start=False))
        self._known_start: tuple[str, list[int]] = ("", [])  # See _prompt.

    def encode(self, record: Record) -> list[Example]:
        """Gives a record's example: two for a pair, and more for a chat whose replies cannot share a row."""
        if isinstance(record, Text):
            return [self._text(record.text)]
        if isinstance(record, Pair):
            # Both sides must follow one prompt, even if only one has a thought.
            thinking = any(map(self._ends_in_thought, (record.chosen, record.rejected)))
            sides = self._exchange(record.chosen, thinking), self._exchange(record.rejected, thinking)
            if len(sides[0]) != 1 or len(sides[1]) != 1:
                raise Error(
                    "with this chat template, the chosen and the rejected must each be a single reply"
                )
            return [
                sides[0][0]._replace(placement=Placement.CHOSEN),
                sides[1][0]._replace(placement=Placement.REJECTED),
            ]
        examples = self._tokenised(record) if isinstance(record, Tokens) else self._exchange(record)
        for example in examples if not self._rules.mask_prompt else ():
            example.targets[:] = True
        return examples

    def prompt_ids(self, record: Completion | Chat, templated: bool) -> list[int]:
        """Gives the ids before the record's last reply, as its example has them."""
        if isinstance(record, Completion) and not templated:
            self._check_text(_joined_prompt(record).removeprefix(self._start))
            return self._tokenizer.encode_prompt(_joined_prompt(record), chat=False)
        chat = as_chat(record)
        earlier = [message | {"weight": 0} for message in chat.messages[:-1]]
        (example,) = self._chat(replace(chat, messages=[*earlier, chat.messages[-1]]))
        return example.ids[: example.reply[0]]

    def prompt(self, record: Completion | Chat) -> Example:
        """Gives the example of a record whose last reply the model is to write."""
        ids = self.prompt_ids(record, self._tokenizer.has_chat_template)
        stop = self._notes.stop_ids[0] if self._notes.stop_ids else self._taught(self._end_id)
        example = _example([*ids, stop], np.arange(len(ids) + 1) == len(ids))
        return example._replace(placement=Placement.PROMPT)

    def _text(self, text: str) -> Example:
        self._check_text(self._without_stop(text.removeprefix(self._start)))
        if text.rstrip().endswith(tuple(self._stops)):
            text = text.rstrip()
        ids = self._ended(self._tokenizer.encode_started(text)) if text.strip() else []
        return Example(ids, np.ones(len(ids), bool), Placement.DIVISIBLE)

    def _tokenised(self, record: Tokens) -> list[Example]:
        every = [token for ids, _ in record.sequences for token in ids]
        if wrong := [token for token in every if not 0 <= token < self._tokenizer.vocab_size]:
            raise Error(
                f'"input_ids" has {wrong[0]}, and the tokenizer has {self._tokenizer.vocab_size:,} tokens; '
                "were they made for another model?"
            )
        beginning = _plain(record.text)[:_COMPARED_CHARACTERS]
        if beginning and beginning not in _plain(self._tokenizer.decode(every, keep_special=True)):
            self._notes.remark(
                '"input_ids" do not spell the "text" beside them; were they made for another model?',
                word="tokenizer",
            )
        examples = []
        for ids, learnt in record.sequences:
            start = self._tokenizer.start_ids
            if ids[: len(start)] == start:
                start = []
            else:
                self._notes.remark('"input_ids" lack the start token that the model expects, so it is added')
            targets = np.array([False] * (len(start) + 1) + learnt[1:])
            if all(learnt[1:]):
                examples.append(Example(start + ids, targets, Placement.DIVISIBLE))
            else:
                examples.append(_example(start + ids, targets))
        return examples

    def _ends_in_thought(self, record: Completion | Chat) -> bool:
        if not self._tokenizer.has_chat_template:
            return False
        return needs_thinking(self._template(record), as_chat(record).messages[-1])

    def _template(self, record: Completion | Chat) -> ChatTemplate:
        """Gives the chat template with the record's own arguments."""
        template = self._tokenizer.data_template
        if not self._rules.prompts_only:
            template = template.unlearnt
        args = {}
        for name, value in record.template_args.items():
            if template.reads(name):
                args[name] = value
            elif value not in ("", [], {}):
                self._notes.remark(UNREAD_ARGUMENT, template.why_unread(name), word="unused-keys")
        return template.with_args(args)

    def _exchange(self, record: Completion | Chat, thinking: bool = False) -> list[Example]:
        if isinstance(record, Completion) and not self._tokenizer.has_chat_template:
            return [self._completion(record)]
        return self._chat(as_chat(record), thinking)

    def _completion(self, record: Completion) -> Example:
        """Encodes a record with no template. The prompt keeps the tokens that it has in generation."""
        prompt = _joined_prompt(record)
        if record.template_args:
            self._notes.remark(UNREAD_ARGUMENT, "the model has no chat template", word="unused-keys")
        head = self._tokenizer.encode_prompt(prompt, chat=False)
        reply = self._without_stop(record.completion.removeprefix(self._start))
        self._check_text(prompt.removeprefix(self._start) + reply)
        ids = [*head, *self._after(prompt, reply), self._taught(self._end_id)]
        return _example(ids, np.arange(len(ids)) >= len(head))

    def _chat(self, chat: Chat, thinking: bool = False) -> list[Example]:
        """Gives the chat's examples. Thinking is enabled for a reply with a thought, or for all if asked."""
        template, tools = self._template(chat), chat.tools
        messages = [self._cleaned(template, message) for message in chat.messages]
        if given := self._already_templated(template, chat):
            messages[0] = ANY_QUESTION
        chat = Chat(messages, tools)
        text, replies = find_replies(template, messages, tools)
        self._check_shown(template, chat, text)
        if given:
            (only,) = replies
            text = given + text[only.start :]
            replies = [Reply(1, only.message, len(given), len(given) + only.end - only.start, len(given))]

        learnt = [place for place, reply in enumerate(replies) if messages[reply.number].get("weight", 1)]
        switched = {
            place
            for place in learnt
            if not given and (thinking or needs_thinking(template, replies[place].message))
        }
        usual = [replies[place] for place in learnt if place not in switched]
        examples = self._examples(template, chat, text, usual)
        if switched:
            self._notes.remark(
                "a reply has a thought, so it is learnt with the chat template's enable_thinking set; "
                "the model thinks only when it is prompted so"
            )
            text, replies = find_replies(template.with_thinking, messages, tools)
            thoughtful = [replies[place] for place in sorted(switched)]
            examples += self._examples(template.with_thinking, chat, text, thoughtful)
        if len(examples) > 1:
            self._notes.remark(
                "the chat template writes an earlier reply otherwise than the model has to, "
                "so such a reply is an example of its own"
            )
        return examples

    def _examples(self, template: ChatTemplate, chat: Chat, text: str, replies: list[Reply]) -> list[Example]:
        """Gives the examples that teach these replies of the chat, whose whole text is `text`.

        Each reply follows the very text that generation would feed for it, and ends with a stop token.
        Replies share a row as far as the whole text gives them that, and keeps their thoughts.
        """
        cuts = [0]  # Where the shared row's replies start and end.
        examples: list[Example] = []
        for reply in replies:
            message, thought = reply.message, thought_of(reply.message)
            prompt, prompt_end = _prompt_of(template, chat, text, reply)
            written = text[prompt_end : reply.end] if cuts[-1] <= prompt_end else ""
            stop = self._closing(written, message)
            if stop is not None and reply is not replies[-1]:
                before = text[max(0, prompt_end - CONTEXT_CHARACTERS) : prompt_end]
                if self._joins(before, written[:CONTEXT_CHARACTERS]):
                    stop = None  # Later prompts have the joined token, which this reply cannot start with.
            if stop is None or thought:
                prompt = text[:prompt_end] if prompt is None else prompt
                generated = fit_to_prompt(prompt, _as_generated(template, chat, text, reply, prompt), message)
                if stop is None or generated != written:
                    examples.append(self._alone(prompt, generated, message))
                    written, stop = generated, None
            if stop is not None:
                self._taught(stop)
                cuts += [prompt_end, reply.end]
            if is_thought_lost(message, written) and not self._rules.prompts_only:
                self._notes.remark(
                    "the chat template leaves out a reply's thoughts, so they are not learnt", word="thoughts"
                )
        if len(cuts) > 1:
            cuts.append(cuts[-1] if examples else len(text))
            examples.append(self._pieces([text[a:b] for a, b in pairwise(cuts)]))
        return examples

    def _alone(self, prompt: str, reply: str, message: Message) -> Example:
        if (stop := self._closing(reply, message)) is not None:
            self._taught(stop)
            return self._pieces([prompt, reply])
        # What the template puts between turns is plain text, at which generation would not stop.
        ids, targets, *_ = self._pieces(
            [prompt, reply.removesuffix(self._tokenizer.data_template.end_marker)]
        )
        return _example([*ids, self._taught(self._end_id)], np.append(targets, True))

    def _pieces(self, pieces: list[str]) -> Example:
        """Encodes pieces of which every second is a reply. No token spans two pieces."""
        ids = self._prompt(pieces[0])
        lengths, context = [len(ids)], pieces[0]
        for piece in pieces[1:]:
            more = self._after(context, piece)
            ids += more
            lengths.append(len(more))
            context = context[-CONTEXT_CHARACTERS:] + piece
        return _example(ids, np.repeat(np.arange(len(pieces)) % 2 == 1, lengths))

    def _prompt(self, text: str) -> list[int]:
        """Encodes a prompt. In a chat each starts as the one before it did, and that part is encoded once."""
        known, known_ids = self._known_start
        if known and text.startswith(known):
            marker = self._tokenizer.find_control_tokens(known[-CONTEXT_CHARACTERS:])[-1]
            ids = known_ids + self._tokenizer.encode(text[len(known) - len(marker) :], start=False)
        else:
            ids = self._tokenizer.encode(text, start=False)
        # No token reaches back past a control token, so the ids before the last one hold whatever follows.
        if controls := self._tokenizer.find_control_tokens(text[-CONTEXT_CHARACTERS:]):
            cut = text.rindex(controls[-1])
            rest = self._ids(text[cut:])
            if rest[0] == self._tokenizer.control_tokens[controls[-1]] and ids[-len(rest) :] == rest:
                self._known_start = text[: cut + len(controls[-1])], ids[: -len(rest)]
        return ids

    def _joins(self, context: str, text: str) -> bool:
        """Says whether the two texts give other ids together than one after the other."""
        context = self._deciding_end(context)
        return self._ids(context) + self._after(context, text) != self._ids(context + text)

    def _deciding_end(self, context: str) -> str:
        context = context[-CONTEXT_CHARACTERS:]
        if controls := self._tokenizer.find_control_tokens(context):
            return context[context.rindex(controls[-1]) :]  # No token reaches back past one of these.
        return context

    def _after(self, context: str, text: str) -> list[int]:
        if not text:
            return []
        context = self._deciding_end(context)
        if text[0].isspace() and text.strip():
            # Some control tokens swallow the white space after them, and a reply's indentation with it.
            start = text[: len(text) - len(text.lstrip()) + 1]
            if self._ids(context + start) == self._ids(context + start.lstrip()):
                return self._continuation(["\n"], text)
        return self._continuation([context, "\n"], text)

    def _continuation(self, contexts: Sequence[str], text: str) -> list[int]:
        # Encoded alone, the text would gain a leading space from SentencePiece tokenizers. Where a
        # token would span the context's end, a line break stands in for the context.
        for context in contexts:
            head, whole = self._ids(context), self._ids(context + text)
            if whole[: len(head)] == head:
                return whole[len(head) :]
        return self._tokenizer.encode(text, start=False)

    def _closing(self, reply: str, message: Message) -> int | None:
        """Gives the stop token with which the template ends this reply. A tool call may have its own."""
        stops = self._stops | self._tokenizer.control_tokens if message.get("tool_calls") else self._stops
        return next((key for text, key in stops.items() if reply.rstrip().endswith(text)), None)

    def _taught(self, stop: int | None) -> int:
        if stop is None:
            raise Error(
                "the tokenizer has no end token, so the model could not learn to end a reply; "
                "name one as eos_token in its tokenizer_config.json"
            )
        if stop not in self._notes.stop_ids:
            self._notes.stop_ids.append(stop)
        return stop

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if self._end_id is None or ids[-1:] == [self._end_id] else [*ids, self._end_id]

    def _without_stop(self, text: str) -> str:
        while stop := next((stop for stop in self._stops if text.rstrip().endswith(stop)), ""):
            text = text.rstrip().removesuffix(stop)
        return text

    def _cleaned(self, template: ChatTemplate, message: Message) -> Message:
        """Drops the start and stop tokens that the template adds, and spells arguments as it takes them."""
        if isinstance(message["content"], str):
            message = message | {"content": self._without_stop(message["content"].removeprefix(self._start))}
        return template.spelled(message)

    def _already_templated(self, template: ChatTemplate, chat: Chat) -> str:
        """Gives the text that generation would feed, if the only prompt is in this template already."""
        if [message["role"] for message in chat.messages] != ["user", "assistant"] or chat.tools:
            return ""
        prompt = chat.messages[0]["content"].rstrip()
        ending = template.prompt_ending.strip()
        if len(ending) < 4 or not prompt.endswith(ending) or ending in self._stops:
            return ""
        self._notes.remark("the prompt is in the chat template already, and is used as it is")
        prompt += template.prompt_ending.rpartition(ending)[2]
        usual = template.render([ANY_QUESTION], open_reply=True)
        return self._start + prompt.removeprefix(self._start) if usual.startswith(self._start) else prompt

    def _check_shown(self, template: ChatTemplate, chat: Chat, text: str) -> None:
        messages = chat.messages
        if template.hides(messages, chat.tools):
            self._notes.remark(HIDDEN_TOOLS, word="tools")
        unread = {key for message in messages for key in message.keys() - _READ_KEYS}
        tally(
            self._notes.ignored_keys,
            [f"a message's {key}" for key in sorted(unread) if not template.mentions(key)],
        )
        for key in sorted(unread & (CONTEXT_KEYS | THOUGHT_KEYS)):
            without = [{name: item for name, item in each.items() if name != key} for each in messages]
            if any(each.get(key) for each in messages) and template.render(without, chat.tools) == text:
                self._notes.remark(f'the chat template leaves out a message\'s "{key}"', word="unused-keys")
        position = 0  # Searching the whole text for each turn would take the square of its length.
        for message in messages:
            role, content = message["role"], message["content"]
            self._check_text(content := str(content))
            if role == "user" and (mark := _TEMPLATE_MARK.search(content)):
                self._notes.remark(
                    "the prompt seems to be in a chat template, and is put in a second",
                    mark[0],
                    word="double-template",
                )
            said = content.rpartition(END_THINK)[2].strip()
            if role not in ("system", "user", "assistant"):
                continue
            if (found := text.find(said, position)) >= 0:
                position = found
            elif said not in text and not (role == "system" and said in _first_prompt(template, chat)):
                self._notes.remark(
                    f"the chat template leaves out or changes the text of the {role}'s turn", word="turns"
                )

    def _check_text(self, text: str) -> None:
        if spelled := self._tokenizer.find_control_tokens(text):
            self._notes.remark(SPELLS_CONTROL_TOKEN, spelled[0])
        if text.isascii():
            return
        if not unicodedata.is_normalized("NFC", text):
            self._notes.remark("accents are separate characters (not Unicode's NFC), and are passed on so")
        if "\xa0" in text:
            self._notes.remark("the text has no-break spaces, which give other tokens than spaces do")


def _example(ids: list[int], targets: np.ndarray) -> Example:
    marks = targets.tobytes()
    stop = marks.rfind(1) + 1
    return Example(ids, targets, reply=(marks.rfind(0, 0, stop) + 1, stop))


def _plain(text: str) -> str:
    """Gives a text's letters and digits, as any tokenizer leaves them."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def _joined_prompt(record: Completion) -> str:
    return f"{record.system}\n\n{record.prompt}" if record.system else record.prompt


def as_chat(record: Completion | Chat) -> Chat:
    if isinstance(record, Chat):
        return record
    turns = [("system", record.system)] if record.system else []
    turns += [("user", record.prompt), ("assistant", record.completion)]
    return Chat([{"role": role, "content": content} for role, content in turns], None, record.template_args)


def _first_prompt(template: ChatTemplate, chat: Chat) -> str:
    """Gives what generation feeds for the first reply. Some templates write the system turn only there."""
    opening = list(takewhile(lambda message: message["role"] != "assistant", chat.messages))
    return template.render(opening, chat.tools, open_reply=True)


def _prompt_of(template: ChatTemplate, chat: Chat, text: str, reply: Reply) -> tuple[str | None, int]:
    """Gives the reply's prompt, if that was rendered, and where it ends in `text`: -1 if it is not there."""
    if reply.generated:
        return reply.generated[0], reply.start
    if reply.number == 0:
        return None, reply.start
    if reply.prompt_end is not None:
        return None, reply.prompt_end
    prompt = template.render(chat.messages[: reply.number], chat.tools, open_reply=True)
    return prompt, len(prompt) if text.startswith(prompt) else -1


def _as_generated(template: ChatTemplate, chat: Chat, text: str, reply: Reply, prompt: str) -> str:
    """Gives a reply as the template writes it while no message follows it."""
    if reply.generated:
        return reply.generated[1]
    if reply.excerpt is None:
        earlier = chat.messages[: reply.number]
    else:
        earlier, prompt = reply.excerpt, template.render(reply.excerpt, chat.tools, open_reply=True)
    return template.last_reply([*earlier, reply.message], chat.tools, prompt) or text[reply.start : reply.end]
