"""Recognises a record's form by its keys."""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from ane_train.data.records.pooled_forms import no_pooled_form, pooled_form
from ane_train.data.records.rules import Rules
from ane_train.tokenizer.templates import REASONING_KEYS

CLASSIFICATION = "classification"
TOKENISED = "tokenised"
# A class's name comes before its number, for data that has both.
_CLASS_KEYS = (
    "label_text",
    "label_name",
    "label",
    "labels",
    "category",
    "class",
    "sentiment",
    "intent",
    "target",
)

# A form's name, and the key of each role that it needs. The first that fits is taken.
_FORMS: list[tuple[str, dict[str, str]]] = [
    ("preference pair", {"chosen": "chosen", "rejected": "rejected"}),
    (
        "preference pair",
        {"chosen": "preferred_output", "rejected": "non_preferred_output", "prompt": "input"},
    ),
    ("chat and completion", {"messages": "messages", "completion": "completion"}),
    ("chat", {"messages": "messages"}),
    ("ShareGPT", {"messages": "conversations"}),
    ("chat", {"messages": "conversation"}),
    ("prompt and completion", {"prompt": "prompt", "completion": "completion"}),
    *(
        ("Alpaca", {"prompt": "instruction", "completion": key})
        for key in ("output", "response", "completion")
    ),
    *(("prompt and completion", {"prompt": "prompt", "completion": key}) for key in ("response", "output")),
    ("prompt and completion", {"prompt": "text", "completion": "completion"}),
    *((CLASSIFICATION, {"prompt": "text", "completion": key}) for key in _CLASS_KEYS),
    ("text", {"text": "text"}),
    (TOKENISED, {"ids": "input_ids"}),
]
# Where only the prompts are wanted, these are tried in place of plain text.
_PROMPT_FORMS: list[tuple[str, dict[str, str]]] = [
    ("prompt", {"prompt": key}) for key in ("prompt", "instruction", "question", "problem", "text")
]
REPLY_ROLES = ("completion", "chosen", "rejected")
_REPLY_KEYS = {key for _, keys in _FORMS for role, key in keys.items() if role in REPLY_ROLES}
# The keys of the roles that may come with a reply, with a pair, and with an instruction.
_WITH_REPLY = {
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "template_args": ("chat_template_kwargs",),
}
_WITH_PAIR = {
    "prompt": ("prompt", "instruction", "question", "query", "input"),
    "messages": ("messages", "conversations"),
}
_WITH_INSTRUCTION = {"input": ("input", "context"), "history": ("history",)}
CONTEXT_KEYS = frozenset(["context", "contexts", "documents", "passage", "article", "choices", "options"])
THOUGHT_KEYS = frozenset([*REASONING_KEYS, "thought", "thoughts", "chain_of_thought", "cot", "complex_cot"])
# Beside any other form, a class is bookkeeping, and token ids repeat the record.
_FORM_KEYS = {key for _, keys in _FORMS for key in keys.values()} - {*_CLASS_KEYS, "input_ids"}
_CONTENT_KEYS = _FORM_KEYS.union(
    CONTEXT_KEYS, THOUGHT_KEYS, ["system", "tools", "history", "text_pair", "reflection", "corrected"]
)
_CONTENT_BESIDE_TEXT = ("question", "answer", "summary")


class Form(NamedTuple):
    """A known arrangement of keys, such as Alpaca's."""

    name: str
    keys: dict[str, str]  # For each role, the record's own spelling of its key.


@lru_cache(maxsize=256)
def find_form(keys: tuple[str, ...], rules: Rules) -> Form | None:
    """Gives the first form whose roles these keys fill."""
    spelled = {folded(key): key for key in reversed(keys)} | {key: key for key in keys}
    named = {role: spelled.get(name) or spelled.get(folded(name), "") for role, name in rules.columns}
    if listed := dict(rules.columns).get("labels"):  # It names a column for each class.
        named["labels"] = listed if all(folded(name) in spelled for name in listed.split(",")) else ""
    free = {name: key for name, key in spelled.items() if key not in named.values()}
    if rules.pooled:
        found = pooled_form(named, free, rules.pooled)
        return found and Form(*found)
    if "label" in named:  # A model that writes text learns to write it.
        named = {
            {"text": "prompt", "label": "completion"}.get(role, role): key for role, key in named.items()
        }
        named.setdefault("prompt", free.get("text", ""))
    if not rules.prompts_only:
        return _first_to_fit(_FORMS, named, free)
    if "text" in named:
        named = {"prompt": named["text"]}
    asking = {role: key for role, key in named.items() if role not in REPLY_ROLES}
    with_replies = [form for form in _FORMS if form[0] not in ("text", CLASSIFICATION, TOKENISED)]
    return _first_to_fit(with_replies, named, free) or _first_to_fit(
        with_replies + _PROMPT_FORMS, asking, free
    )


def _first_to_fit(
    forms: list[tuple[str, dict[str, str]]], named: dict[str, str], free: dict[str, str]
) -> Form | None:
    """Gives the first form that fits. `named` has the keys of --columns by role, and `free` the others."""
    if not all(named.values()):
        return None
    for name, needed in forms:
        if name == CLASSIFICATION and "prompt" in named:
            continue
        found = {role: named.get(role) or free.get(key, "") for role, key in needed.items()}
        optional = _WITH_REPLY | (_WITH_PAIR if "chosen" in needed else {})
        if name in ("text", TOKENISED):
            optional = {}
        for role, usual in optional.items():
            if key := named.get(role) or next((free[key] for key in usual if key in free), ""):
                found.setdefault(role, key)
        if "input" in named or folded(found.get("prompt", "")) == "instruction":
            for role, usual in _WITH_INSTRUCTION.items() if "prompt" in found else ():
                others = (free[key] for key in usual if key in free and free[key] != found["prompt"])
                if key := named.get(role) or next(others, ""):
                    found[role] = key
        elif folded(found.get("prompt", "")) == "prompt" and "context" in free:
            found["input"] = free["context"]
        if all(found.values()) and named.keys() <= found.keys():
            return Form(name, found)
    return None


def no_form(keys: Collection[str], rules: Rules, noun: str = "keys") -> str:
    """Says why `find_form` found none."""
    listed = ", ".join(repr(key[:40]) for key in list(keys)[:12]) or "none"
    given = " ".join(f"{role}={name}" for role, name in rules.columns)
    if rules.pooled:
        return no_pooled_form(listed, given, rules.pooled, noun)
    if rules.prompts_only and given:
        return f"--columns {given} does not give a prompt or messages; its {noun} are: {listed}"
    if rules.prompts_only:
        return (
            f'expected "prompt", "messages", "instruction", "question" or "text", but its {noun} are: '
            f"{listed}; name another with --columns prompt=NAME"
        )
    if given:
        return (
            f"--columns {given} does not give a text, messages, a prompt with its completion, or chosen "
            f"with rejected; its {noun} are: {listed}"
        )
    advice = "say which is which, as in --columns prompt=question completion=answer"
    if find_form(tuple(keys), replace(rules, prompts_only=True)):
        advice += ". Prompts with no replies need --reward or --teacher"
    return (
        'expected "messages", "prompt" and "completion", "instruction" and "output", or "text", but its '
        f"{noun} are: {listed}; {advice}"
    )


def is_content(key: str, form: Form, rules: Rules) -> bool:
    """Says whether the user would expect the model to see what this key holds."""
    name = folded(key)
    if rules.columns_are_read:
        return False
    if name == "context" and "prompt" in form.keys and "input" not in form.keys:
        return True  # Naming the question and the answer does not say that the passage may go.
    if rules.columns or (rules.prompts_only and name in _REPLY_KEYS | THOUGHT_KEYS):
        return False
    if name in ("rejected", "non_preferred_output"):
        return rules.pairs
    return name in _CONTENT_KEYS or (form.name in ("text", CLASSIFICATION) and name in _CONTENT_BESIDE_TEXT)


def folded(key: str) -> str:
    """Gives a key as it is compared. Spreadsheets' headers vary in case and in surrounding spaces."""
    return key.strip().casefold()
