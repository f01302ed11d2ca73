"""Rewrites a record's fields into the plain form, and notes what the model would not see."""

from dataclasses import replace
from typing import Any

from ane_train.data.records import token_records
from ane_train.data.records.answers import answer_key
from ane_train.data.records.cells import from_cell, without_nan
from ane_train.data.records.forms import (
    CLASSIFICATION,
    REPLY_ROLES,
    THOUGHT_KEYS,
    TOKENISED,
    Form,
    find_form,
    folded,
    is_content,
    no_form,
)
from ane_train.data.records.kinds import (
    ANY_REPLY,
    Chat,
    Completion,
    Pair,
    Record,
    Text,
    Tokens,
    check_lengths,
    json_kind,
    to_record,
)
from ane_train.data.records.media import note_media
from ane_train.data.records.messages import (
    as_text,
    from_transcript,
    is_messages,
    is_messages_cell,
    plain_messages,
)
from ane_train.data.records.notes import Notes, tally
from ane_train.data.records.rules import Rules
from ane_train.data.records.unused_keys import adds_content
from ane_train.support.errors import Error

_VERDICT_KEYS = ("label", "kto_tag")  # As TRL and LLaMA-Factory call them.
_SPLIT_KEYS = ("split", "set", "subset", "partition")
# Whether a record with this value under such a key is meant for training.
_SPLITS = {"train": True, "training": True} | dict.fromkeys(
    ["test", "val", "valid", "validation", "dev", "eval"], False
)


def read_record(value: object, rules: Rules, notes: Notes) -> Record | None:
    """Gives the record in a JSON value or a table's row, or None if it is left out, which `notes` counts."""
    if rules.prompts_only and isinstance(value, str):
        value, rules = {"prompt": value}, replace(rules, columns=())
    if not isinstance(value, dict):
        expected = "a string or an object" if rules.prompts_only else "an object"
        advice = "; a table needs the names of its columns" if isinstance(value, list) else ""
        raise Error(f"expected {expected}, but found {json_kind(value)}{advice}")
    value = without_nan(value)
    if "expected" in value and isinstance(value.get("completion"), str) and not rules.prompts_only:
        others = [
            name for role, name in rules.columns if role in (*REPLY_ROLES, "label") and name != "completion"
        ]
        if not others:
            return _read_answered(value, rules, notes)
        notes.remark(
            f'as --columns says, "{others[0]}" is learnt, and not the "completion" that a model wrote'
        )
    present = tuple(key for key, item in value.items() if item is not None)
    content = tuple(key for key in present if not _is_annotation(key, value))
    form = find_form(content, rules) or find_form(present, rules)
    if form and _is_tokenised(value, form, rules):
        return _read_tokenised({folded(key): value[key] for key in present}, notes)
    if form is None or (form.name == "text" and _lacks_its_class(value, rules)):
        form = _form_despite_nulls(value, rules)
        value |= {key: "" for key in form.keys.values() if value[key] is None}
    if form.name == CLASSIFICATION:
        notes.remark(
            f'the model learns to answer each text with its "{form.keys["completion"]}"; '
            "to learn the texts themselves, add --columns text=text"
        )
    fields = _Fields(value, form, notes)
    record = fields.question() if rules.prompts_only else fields.record(rules.pairs)
    label = next((key for key in present if folded(key) in _VERDICT_KEYS and key not in fields.used), "")
    is_good = _verdict(value[label], form, notes) if label and not rules.prompts_only else None
    if is_good is not None:
        fields.used.append(label)

    if rules.prompts_only and rules.is_for_training:
        answer = answer_key(value, rules)
        fields.used += [answer] if answer and answer not in fields.used else []
    tally(notes.forms, [form.name])
    tally(notes.used_keys, fields.used)
    unused = [key for key in present if key not in fields.used]
    tally(notes.used_keys if rules.columns_are_read else notes.ignored_keys, unused)
    if rules.is_for_training:
        note_splits(value, notes)
    if is_good is False:
        notes.leave_out(f'"{folded(label)}" is false')
        return None
    note_media({key: value[key] for key in present if key not in fields.used}, notes)
    for key in content:
        if key in fields.used or not is_content(key, form, rules):
            continue
        if adds_content(folded(key), value[key], record, [value[used] for used in fields.used]):
            advice = "--columns chooses the keys"
            if folded(key) == "context" and isinstance(record, Completion):
                advice = f"--columns input={key} puts it after the prompt"
            if folded(key) in THOUGHT_KEYS:
                advice = 'a thought goes in "reasoning_content" of the assistant\'s message'
            notes.remark(f'read as {form.name}, so "{key}" is not used; {advice}', word="unused-keys")
    if isinstance(record, Pair) and record.chosen == record.rejected:
        notes.leave_out("the chosen and the rejected reply are the same", unscorable=True)
    elif _says_nothing(record.chosen if isinstance(record, Pair) else record):
        notes.leave_out("there is no reply to learn", unscorable=True)
    else:
        if isinstance(record, Completion) and not record.prompt.strip():
            notes.remark("the prompt is empty")
        return record
    return None


def _read_answered(value: dict[str, Any], rules: Rules, notes: Notes) -> Completion | Chat | None:
    """Reads what `generate` wrote: its reply after the prompt that it was given, and no other to learn."""
    asked = {key: item for key, item in value.items() if key not in ("expected", "completion")}
    asking = tuple((role, name) for role, name in rules.columns if role not in REPLY_ROLES)
    rules = replace(rules, columns=asking, pairs=False, prompts_only=True, is_for_training=False)
    record, reply = read_record(asked, rules, notes), value["completion"]
    assert isinstance(record, Completion | Chat)
    form = find_form(tuple(key for key, item in asked.items() if item is not None), rules)
    replaced = [key for role, key in form.keys.items() if role in REPLY_ROLES] if form else []
    for key in replaced:
        notes.used_keys.pop(key, None)
    tally(notes.used_keys, ["completion"])
    tally(notes.ignored_keys, [*replaced, "expected"])
    note_splits(value, notes)
    if not reply.strip():
        notes.leave_out("there is no reply to learn", unscorable=True)
        return None
    if isinstance(record, Completion):
        record = replace(record, completion=reply)
    else:
        earlier = [turn | {"weight": 0} for turn in record.messages[:-1]]
        record = replace(record, messages=[*earlier, *_turns("assistant", reply)])
    check_lengths(record)
    return record


def _is_tokenised(value: dict[str, Any], form: Form, rules: Rules) -> bool:
    """Says whether to read the token ids. A text suits any tokenizer, but cannot say what is masked."""
    if form.name == "text" and not rules.columns:
        return token_records.masks_a_part(value)
    return form.name == TOKENISED


def _read_tokenised(value: dict[str, Any], notes: Notes) -> Tokens | None:
    record = token_records.read_tokens(value)
    tally(notes.forms, [TOKENISED])
    tally(notes.used_keys, [key for key in value if key in token_records.KEYS])
    unused = {key: item for key, item in value.items() if key not in token_records.KEYS}
    tally(notes.ignored_keys, unused)
    note_media(unused, notes)
    note_splits(value, notes)
    if any(any(learnt[1:]) for _, learnt in record.sequences):
        return record
    notes.leave_out("it has no token to learn", unscorable=True)
    return None


def note_splits(value: dict[str, Any], notes: Notes) -> None:
    for key in value:
        if folded(key) in _SPLIT_KEYS and (split := _SPLITS.get(folded(str(value[key])[:20]))) is not None:
            notes.note_split(key, split)


def _lacks_its_class(value: dict[str, Any], rules: Rules) -> bool:
    """Says whether a text is an unlabelled row of a table of classes."""
    intended = find_form(tuple(key for key in value if not _is_annotation(key, value)), rules)
    return intended is not None and intended.name == CLASSIFICATION


def _form_despite_nulls(value: dict[str, Any], rules: Rules) -> Form:
    """Gives the form of a record that has empty cells, or else says why it has none."""
    # A table that mixes forms gives every row the keys of all, so an empty chat is the last reading.
    keys = tuple(key for key, item in value.items() if item is not None or folded(key) != "messages")
    intended = find_form(keys, rules) or find_form(tuple(value), rules)
    if intended is None and is_messages(value):
        raise Error('this is one message; write a conversation as {"messages": [...]}')
    if intended is None:
        raise Error(no_form(value, rules))
    for role, key in intended.keys.items():
        if value[key] is None and (role in ("messages", "ids") or (role == "prompt" and rules.prompts_only)):
            raise Error(f'"{key}" is null')
    return intended


def _verdict(label: object, form: Form, notes: Notes) -> bool | None:
    """Says whether the label calls the reply good, as in unpaired preferences. None is no verdict."""
    spelled = str(label).strip().lower()
    if form.name == "text":
        return None
    if spelled in ("true", "false"):
        return spelled == "true"
    if spelled in ("0", "0.0") and "chosen" not in form.keys:  # In a pair, it is the better reply's place.
        notes.remark('a "label" of 0 is taken for a class; to leave a reply out, write false')
    return None


class _Fields:
    """One record's values by role. It keeps track of the keys that were read."""

    def __init__(self, value: dict[str, Any], form: Form, notes: Notes) -> None:
        self._value = value
        self._keys = form.keys
        self._notes = notes
        self.used: list[str] = []

    def record(self, pairs: bool) -> Text | Completion | Chat | Pair:
        if "text" in self._keys:
            return to_record({"text": self._take("text")})
        if "chosen" not in self._keys:
            return self._exchange(*self._prompt_and_reply())
        prompt, chosen, rejected = self._preference()
        if pairs:
            return Pair(self._exchange(prompt, chosen), self._exchange(prompt, rejected))
        self.used.remove(self._keys["rejected"])
        return self._exchange(prompt, chosen)

    def question(self) -> Completion | Chat:
        """Gives the record as far as its last reply, with a stand-in for that, whether it has one or not."""
        if self._keys.keys() >= {"chosen", "rejected"}:
            prompt, reply, _ = self._preference()
        elif "messages" in self._keys:
            prompt, reply = [], self._messages("messages")
            # After a reply, a completion is what an earlier `generate` wrote.
            if "completion" in self._keys and reply and not _is_reply(reply[-1:]):
                prompt, reply = reply, self._text_or_messages("completion")
        elif "prompt" not in self._keys:
            raise Error('there is no "prompt"')
        elif "completion" in self._keys:
            prompt, reply = self._prompt(), self._text_or_messages("completion")
        else:
            prompt, reply = self._prompt(), ""
            if isinstance(prompt, str) and (not prompt.strip() or self._take("prompt") == []):
                raise Error(f'"{self._keys["prompt"]}" is empty')
            if isinstance(prompt, list) and _is_reply(prompt[-1:]):
                prompt, reply = [], prompt
        if not isinstance(reply, list):
            return self._exchange(prompt, ANY_REPLY["content"])
        earlier = _before_last_reply(reply)
        if prompt == earlier == []:
            raise Error("no message comes before the reply, so there is nothing to answer")
        return self._exchange(prompt, [*earlier, ANY_REPLY])

    def _prompt_and_reply(self) -> tuple[Any, Any]:
        if "messages" not in self._keys:
            return self._prompt(), self._text_or_messages("completion")
        messages = self._messages("messages")
        if "completion" not in self._keys:
            return [], messages
        reply = self._text_or_messages("completion")
        if not _is_reply(messages[-1:]):
            return messages, reply
        if reply and reply != messages[-1].get("content"):
            raise Error("the messages end with a reply, and the completion is another; remove one of them")
        return [], messages

    def _preference(self) -> tuple[Any, Any, Any]:
        chosen, rejected = self._text_or_messages("chosen"), self._text_or_messages("rejected")
        if (first := from_transcript(chosen)) and (second := from_transcript(rejected)):
            chosen, rejected = first, second
        if is_messages(chosen) and is_messages(rejected) and chosen[0].get("role") != "assistant":
            # Each is a whole conversation, and the prompt is the turns that they have in common.
            same = [a == b for a, b in zip(chosen[:-1], rejected[:-1], strict=False)]
            if not (shared := [*same, False].index(False)):
                raise Error("the chosen and the rejected conversation do not begin with the same turn")
            return chosen[:shared], chosen[shared:], rejected[shared:]
        if "prompt" in self._keys:
            return self._prompt(), chosen, rejected
        if "messages" in self._keys:
            return self._messages("messages"), chosen, rejected
        listed = ", ".join(repr(key[:40]) for key in list(self._value)[:12])
        raise Error(
            f'the pair has no "prompt"; its keys are: {listed}. Name the question with --columns '
            'prompt=NAME, or move it out of the two replies into "prompt"'
        )

    def _prompt(self) -> Any:
        request = self._value[self._keys["prompt"]]
        if isinstance(request, dict) and "messages" in request:  # OpenAI's preference files nest these.
            self._value = self._value | {
                self._keys["prompt"]: request["messages"],
                "tools": request.get("tools"),
            }
            self._keys = self._keys | ({"tools": "tools"} if request.get("tools") else {})
        prompt = self._text_or_messages("prompt")
        if isinstance(prompt, list):
            return prompt
        addition = str(as_text(self._take("input"), self._notes) or "")
        if addition.strip() and not self._quotes_its_context(prompt, addition):
            prompt = f"{prompt}\n\n{addition}" if prompt else addition
        if not (history := from_cell(self._take("history"), "history")):
            return prompt
        if not (
            isinstance(history, list) and all(isinstance(old, list) and len(old) == 2 for old in history)
        ):
            raise Error('"history" must be a list of [prompt, reply] pairs')
        earlier = [
            turn for asked, told in history for turn in _turns("user", asked) + _turns("assistant", told)
        ]
        return earlier + _turns("user", prompt)

    def _quotes_its_context(self, prompt: str, context: str) -> bool:
        """Says whether the prompt was built from the context, as published data's often is."""
        keys = folded(self._keys["prompt"]), folded(self._keys["input"])
        return (
            keys == ("prompt", "context")
            and f" {' '.join(context.split())} " in f" {' '.join(prompt.split())} "
        )

    def _exchange(self, prompt: Any, reply: Any) -> Completion | Chat:
        """Joins a prompt and a reply, each text or messages. Only the reply's turns are learnt."""
        system, tools = self._take("system"), self._tools()
        if isinstance(prompt, str) and isinstance(reply, str) and not tools:
            if not isinstance(system, str | None):
                raise Error(f'"{self._keys["system"]}" must be a string, not {json_kind(system)}')
            check_lengths(completion := Completion(prompt, reply, system or "", self._template_args()))
            return completion
        prompt, reply = _turns("user", prompt), _turns("assistant", reply)
        first = (prompt + reply)[:1]
        if system and not (is_messages(first) and first[0].get("role") == "system"):
            prompt = _turns("system", system) + prompt
        chat = to_record({"prompt": prompt, "completion": reply, "tools": tools})
        assert isinstance(chat, Chat)
        check_lengths(chat)
        if system and adds_content("system", system, Text(chat.messages[0]["content"]), []):
            self._notes.remark(
                "the messages have a system turn, so the record's own is not used", word="unused-keys"
            )
        return replace(chat, template_args=self._template_args())

    def _template_args(self) -> dict[str, Any]:
        args = from_cell(self._take("template_args"), "chat_template_kwargs") or {}
        if not isinstance(args, dict):
            raise Error(f'"{self._keys["template_args"]}" must be an object, not {json_kind(args)}')
        # A table gives every row the keys of all, with null for those that it lacks.
        return {name: value for name, value in args.items() if value is not None}

    def _tools(self) -> object:
        tools = from_cell(self._take("tools"), "tools") or None
        if isinstance(tools, list) and folded(self._keys["tools"]) == "functions":
            return [{"type": "function", "function": function} for function in tools]
        return tools

    def _text_or_messages(self, role: str) -> Any:
        item = self._value[self._keys[role]]
        if is_messages(item) or is_messages_cell(item, is_reply=role == "completion"):
            return self._messages(role)
        return as_text(self._take(role), self._notes)

    def _messages(self, role: str) -> list[Any]:
        return plain_messages(self._take(role), self._keys[role], self._notes)

    def _take(self, role: str) -> Any:
        if role not in self._keys:
            return None
        if self._keys[role] not in self.used:
            self.used.append(self._keys[role])
        return self._value[self._keys[role]]


def _is_annotation(key: str, value: dict[str, Any]) -> bool:
    """Says whether a form's key holds something else, such as a conversation's number."""
    item = value[key]
    if key == "labels":
        return token_records.has_labels_by_token(value)
    if folded(key) in ("conversation", "conversations"):
        return not isinstance(item, list | dict) and not str(item).lstrip().startswith(("[", "{"))
    return folded(key) in ("chosen", "rejected") and isinstance(item, bool)


def _is_reply(turns: list[Any]) -> bool:
    return is_messages(turns) and turns[0].get("role") == "assistant"


def _before_last_reply(turns: list[Any]) -> list[Any]:
    """Gives the turns before the last reply that is learnt, or all of them if they wait for a reply."""
    if not _is_reply(turns[-1:]):
        return turns
    learnt = [index for index, turn in enumerate(turns) if _is_reply([turn]) and turn.get("weight", 1)]
    return turns[: max(learnt, default=-1)]


def _turns(role: str, content: object) -> list[Any]:
    return content if isinstance(content, list) else [{"role": role, "content": content}]


def _says_nothing(record: Text | Completion | Chat) -> bool:
    if isinstance(record, Text):
        return False
    if isinstance(record, Completion):
        return not record.completion.strip()
    return not any(
        message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content")
        for message in record.messages
        if message["role"] == "assistant" and message.get("weight", 1)
    )
