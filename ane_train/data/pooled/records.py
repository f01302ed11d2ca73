"""Reads the records of a model with a pooled head: their texts, and their labels as the file has them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ane_train.data.records.cells import from_cell, without_nan
from ane_train.data.records.fields import note_splits, read_record
from ane_train.data.records.forms import Form, find_form, folded, no_form
from ane_train.data.records.inputs import FileKind, Input
from ane_train.data.records.kinds import Chat, Completion, Pair, json_kind
from ane_train.data.records.media import note_media
from ane_train.data.records.messages import as_text, from_transcript, is_messages_cell
from ane_train.data.records.notes import Notes, tally
from ane_train.data.records.pooled_forms import LABELLED, RANKED, RELATED, UNLABELLED, is_pooled_content
from ane_train.data.records.rules import Rules
from ane_train.support.errors import Error
from ane_train.tokenizer.tokenizer import check_length

Text = str | tuple[str, str] | Completion | Chat
"""What the model reads as a whole."""

_PROMPT_KEYS = {"prompt", "instruction", "question", "query", "input", "messages", "conversations"}


@dataclass(frozen=True)
class PooledRecord:
    """One text with its label, a chosen and a rejected one, or an anchor, its positive and any negatives."""

    place: str
    form: Form
    texts: tuple[Text, ...]
    label: Any = None
    fields: dict[str, Any] | None = None
    """All that the file has, which only a record with no label keeps."""


def read_records(inputs: Sequence[Input], rules: Rules, notes: Notes) -> list[PooledRecord]:
    """Gives the records of these files, and writes in `notes` what is left out or unused."""
    records: list[PooledRecord] = []
    for number, item in enumerate(inputs):
        if item.kind is not FileKind.RECORDS:
            raise Error(
                f'{item.label} holds {item.kind.value}, and this job needs records, such as a "text" with '
                'its "label", or an "anchor" with its "positive"'
            )

        def read(place: str, value: Any, label: str = item.label) -> list[PooledRecord]:
            return list(_records_in(value, f"{label}, {place}", rules, notes))

        for _, _, found in item.read_each(read, rules, notes, number):
            records += found
    return records


def words_of(text: Text) -> tuple[str, ...]:
    """Gives a text's parts. The last of several is the reply, or the second of a pair."""
    if isinstance(text, Completion):
        return "\n\n".join(filter(None, [text.system, text.prompt])), text.completion
    if isinstance(text, Chat):
        *earlier, last = (str(message["content"]) for message in text.messages)
        return ("\n\n".join(earlier), last) if earlier else (last,)
    return (text,) if isinstance(text, str) else text


def is_blank(text: Text) -> bool:
    return not any(map(str.strip, words_of(text)))


def _records_in(value: object, place: str, rules: Rules, notes: Notes) -> Iterator[PooledRecord]:
    if rules.prompts_only and isinstance(value, str):
        value, rules = {"text": value}, replace(rules, columns=())
    if not isinstance(value, dict):
        raise Error(f"expected an object, but found {json_kind(value)}")
    fields = without_nan(value)
    if rules.prompts_only and not rules.columns:
        _refuse_preference_pair(fields)
    if not (form := find_form(tuple(fields), rules)):
        raise Error(no_form(fields, rules))
    if form.name == RANKED:
        yield from (PooledRecord(place, form, texts) for texts in _ranked(fields, form, rules, notes))
        return
    _note_keys(fields, form, rules, notes)
    if form.name == RELATED:
        yield from (PooledRecord(place, form, texts) for texts in _related(fields, form, notes))
        return
    text = _whole_text(fields, form, notes)
    if form.name == UNLABELLED:
        yield PooledRecord(place, form, (text,), fields=fields)
    elif is_blank(text):
        notes.leave_out("the text is empty", unscorable=True)
    else:
        yield PooledRecord(place, form, (text,), _label(fields, form))


def _refuse_preference_pair(fields: dict[str, Any]) -> None:
    keys = {folded(key): key for key in fields}
    if keys.keys() >= {"chosen", "rejected"} and keys.keys().isdisjoint(["completion", "response"]):
        role = "completion" if "prompt" in keys else "text"
        raise Error(
            "this is a preference pair, which has two texts; choose one, as in "
            f"--columns {role}={keys['chosen']}, or have `eval` compare them"
        )


def _note_keys(fields: dict[str, Any], form: Form, rules: Rules, notes: Notes) -> None:
    used = [*form.keys.values(), *(_label_columns(fields, form) if "labels" in form.keys else ())]
    used += [key for key in fields if "prompt" in form.keys and folded(key) == "system"]
    unused = {key: item for key, item in fields.items() if key not in used and item not in (None, "")}
    tally(notes.forms, [form.name])
    tally(notes.used_keys, [key for key in used if key in fields])
    tally(notes.ignored_keys, unused)
    note_media(unused, notes)
    if form.name != UNLABELLED:
        note_splits(fields, notes)
    for key in unused if not rules.columns else ():
        if is_pooled_content(folded(key), form.name):
            read = " and ".join(f'"{each}"' for each in form.keys.values())
            verb = "is" if len(form.keys) == 1 else "are"
            remark = f'only {read} {verb} read, not "{key}"; --columns chooses the keys'
            notes.remark(remark, word="unused-keys")


def _whole_text(fields: dict[str, Any], form: Form, notes: Notes) -> Text:
    keys = form.keys
    if "text" in keys:
        first = _string(fields, keys["text"], notes)
        return (first, _string(fields, keys["text_pair"], notes)) if "text_pair" in keys else first
    own: dict[str, Any] = {
        role: fields[keys[role]] for role in ("messages", "prompt", "completion") if role in keys
    }
    own |= {key: item for key, item in fields.items() if folded(key) == "system"}
    record = read_record(own, Rules(), Notes())
    if not isinstance(record, Completion | Chat):
        raise Error("there is no reply in it")
    return record


def _label(fields: dict[str, Any], form: Form) -> Any:
    assert form.name == LABELLED
    if "label" in form.keys:
        return fields[form.keys["label"]]
    marks = {key: str(fields[key]).strip().lower() for key in _label_columns(fields, form)}
    for key, mark in marks.items():
        if mark not in ("0", "0.0", "false", "1", "1.0", "true"):
            raise Error(f'"{key}" must be 0 or 1, not {fields[key]!r:.40}')
    return [key for key, mark in marks.items() if mark in ("1", "1.0", "true")]


def _label_columns(fields: dict[str, Any], form: Form) -> list[str]:
    """Gives the columns that --columns labels=a,b,c names. Each says whether the text has that class."""
    spelled = {folded(key): key for key in fields}
    return [spelled[folded(name)] for name in form.keys["labels"].split(",")]


def _ranked(fields: dict[str, Any], form: Form, rules: Rules, notes: Notes) -> Iterator[tuple[Text, Text]]:
    sides = [fields[form.keys[role]] for role in ("chosen", "rejected")]
    has_prompt = "prompt" in form.keys or any(folded(key) in _PROMPT_KEYS and fields[key] for key in fields)
    are_plain = all(
        isinstance(each, str) and not from_transcript(each) and not is_messages_cell(each, is_reply=False)
        for each in sides
    )
    if has_prompt or not are_plain:
        if isinstance(pair := read_record(fields, replace(rules, pooled="", pairs=True), notes), Pair):
            yield pair.chosen, pair.rejected
        return
    _note_keys(fields, form, rules, notes)
    chosen, rejected = (_string(fields, form.keys[role], notes) for role in ("chosen", "rejected"))
    if chosen == rejected or not chosen.strip() or not rejected.strip():
        notes.leave_out("the chosen and the rejected text are the same, or one is empty", unscorable=True)
    else:
        yield chosen, rejected


def _related(fields: dict[str, Any], form: Form, notes: Notes) -> Iterator[tuple[str, ...]]:
    """Yields the texts of each of the record's positives."""
    anchor, positives = (
        _string(fields, form.keys["anchor"], notes),
        _strings(fields, form.keys["positive"], notes),
    )
    keys = [key for role, key in form.keys.items() if role.startswith("negative")]
    negatives = [text for key in keys for text in _strings(fields, key, notes)]
    if not anchor.strip() or not positives:
        notes.leave_out("the anchor or the positive is empty", unscorable=True)
        return
    yield from ((anchor, positive, *negatives) for positive in positives)


def _strings(fields: dict[str, Any], key: str, notes: Notes) -> list[str]:
    """Gives the texts under a key that may hold a list of them."""
    items = fields[key]
    if isinstance(items, str) and items.startswith(('["', "['", "[]")) and items.endswith("]"):
        items = list_in_cell(items, key)
    texts = (_string({key: item}, key, notes) for item in (items if isinstance(items, list) else [items]))
    return [text for text in texts if text.strip()]


def list_in_cell(cell: str, key: str) -> Any:
    """Gives the list that a cell spells. pandas writes an array of numpy's with no commas."""
    spaced = cell.replace("\n ", " ")
    if "', '" not in spaced and '", "' not in spaced:
        spaced = spaced.replace("' '", "', '")
    if not spaced.strip("[]0123456789. "):
        spaced = f"[{', '.join(spaced.strip('[]').split())}]"
    return from_cell(spaced, key)


def _string(fields: dict[str, Any], key: str, notes: Notes) -> str:
    if isinstance(item := fields[key], dict | list):
        raise Error(f'"{key}" must be a text, not {json_kind(item)}')
    text = str(as_text(item, notes) or "")
    check_length(text, f'"{key}"')
    return text
