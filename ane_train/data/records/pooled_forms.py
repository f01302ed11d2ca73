"""Recognises the records of a model with a pooled head by their keys."""

import re
from collections.abc import Iterator

from ane_train.data.records.key_names import is_bookkeeping

Keys = dict[str, str]
"""The record's own spelling of a key, by its role or by its folded name."""

LABELLED, RELATED, RANKED, UNLABELLED = "text and label", "anchor and positive", "preference pair", "text"
PREDICT = "predict"
"""Stands in place of a loss, where only the texts are wanted."""

NUMBER_KEYS = ("score", "similarity", "similarity_score", "relevance", "value", "reward")
LIST_KEYS = ("labels", "tags", "categories", "classes", "topics", "genres", "intents", "emotions")
QUERY_KEYS = ("query", "question")
# A class's name comes before its number, for data that has both.
_CLASS_KEYS = (
    *("label_text", "label_name", "label", "category", "class", "sentiment", "intent", "target", "topic"),
    *("emotion", *LIST_KEYS),
)
_TEXT_KEYS = (
    *("text", "sentence", "content", "body", "message", "review", "comment", "comment_text", "tweet"),
    *(
        "utterance",
        "description",
        "abstract",
        "document",
        "passage",
        "article",
        *QUERY_KEYS,
        "prompt",
        "input",
    ),
    *("title", "subject", "headline"),
)
_FOUND_KEYS = ("passage", "document", "answer", "response", "context", "sentence", "text")
_SEARCHES = [(asked, found) for asked in QUERY_KEYS for found in _FOUND_KEYS]
_PAIRS = [
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question", "sentence_", "text_")),
    *((f"{name}_a", f"{name}_b") for name in ("sentence", "text")),
    *_SEARCHES,
    *((title, text) for title in ("title", "subject", "headline") for text in _TEXT_KEYS[:14]),
]
_REPLY_KEYS = ("completion", "response")
_ANCHOR_KEYS = ("anchor", *QUERY_KEYS, "text", "sentence")
_POSITIVE_KEYS = ("positive", "pos", "positives")
_NEGATIVE_KEY = re.compile(r"(hard[_ ]?)?neg(atives?)?[_ ]?\d*")
_CONTENT_KEYS = {
    *_TEXT_KEYS,
    *(key for pair in _PAIRS for key in pair),
    *(*_REPLY_KEYS, *_POSITIVE_KEYS, "anchor", "chosen", "rejected", "messages"),
}


def pooled_form(named: Keys, free: Keys, loss: str) -> tuple[str, Keys] | None:
    """Gives the name and the keys of the first form that fits. `named` has those of --columns."""
    if loss == PREDICT:
        named = {role: key for role, key in named.items() if role not in ("label", "labels")}
    forms = _forms(named, free, loss) if all(named.values()) else ()
    return next((form for form in forms if all(form[1].values()) and named.keys() <= form[1].keys()), None)


def is_pooled_content(name: str, form: str) -> bool:
    """Says whether the user would expect a key with this folded name to be used."""
    # Such a number says which pairs do not belong together.
    return name in _CONTENT_KEYS or (form == RELATED and name in ("label", *NUMBER_KEYS))


def no_pooled_form(listed: str, given: str, loss: str, noun: str) -> str:
    """Says why `pooled_form` found none."""
    labelled = '"text" with "label"', "text=message label=team"
    wanted, example = {
        PREDICT: ('"text", or a pair such as "query" and "passage"', "text=message"),
        "classify": labelled,
        "regress": ('"text" with "score"', "text=review label=stars"),
        "reward": ('"chosen" and "rejected"', "prompt=question chosen=good rejected=bad"),
        "contrastive": ('"anchor" and "positive"', "anchor=question positive=answer"),
    }.get(loss, (f'{labelled[0]}, "anchor" and "positive", or "chosen" and "rejected"', labelled[1]))
    problem = f"--columns {given} does not give" if given else "expected"
    return f"{problem} {wanted}; its {noun} are: {listed}. Say which is which, as in --columns {example}"


def _forms(named: Keys, free: Keys, loss: str) -> Iterator[tuple[str, Keys]]:
    """Yields the forms that suit the loss, the likeliest first. A key that is missing is empty."""

    def key(role: str, *usual: str) -> str:
        return named.get(role) or next((free[name] for name in usual if name in free), "")

    texts = [
        {"messages": key("messages", "messages", "conversations")},
        {"prompt": key("prompt", "prompt", "instruction"), "completion": key("completion", *_REPLY_KEYS)},
        *(
            {"text": key("text", first), "text_pair": key("text_pair", second)}
            for first, second in _pairs(named)
        ),
        {"text": key("text", *_TEXT_KEYS)},
    ]
    texts = [each for each in texts if all(each.values()) and len(set(each.values())) == len(each)]
    if loss == PREDICT:
        yield from ((UNLABELLED, each) for each in texts)
        return
    if loss in ("auto", "reward", "regress"):
        replies = {role: key(role, role) for role in ("chosen", "rejected")}
        yield RANKED, replies | {role: name for role, name in named.items() if role in ("prompt", "system")}
    negatives = [own for name, own in free.items() if _NEGATIVE_KEY.fullmatch(name)]
    negatives = list(dict.fromkeys([named["negative"]] if "negative" in named else negatives))
    of_negatives = {f"negative{number or ''}": own for number, own in enumerate(negatives)}
    may_be_related = loss in ("auto", "contrastive")
    if may_be_related:
        related = {"anchor": key("anchor", *_ANCHOR_KEYS), "positive": key("positive", *_POSITIVE_KEYS)}
        yield RELATED, related | of_negatives
    ratings = (*NUMBER_KEYS, "rating", "stars")
    label = key("label", *((*ratings, *_CLASS_KEYS) if loss == "regress" else (*_CLASS_KEYS, *ratings)))
    for each in texts if loss in ("auto", "classify", "regress") else ():
        if "labels" in named:
            yield LABELLED, each | {"labels": named["labels"]}
        elif label:
            yield LABELLED, each | {"label": label}
        elif not negatives and (each is texts[0] or "text" in named):
            yield LABELLED, each | {"label": _only_other(free, each)}
    if loss == "contrastive":
        pairs = [
            *_PAIRS,
            ("prompt", "completion"),
            *((text, name) for text in _TEXT_KEYS for name in _CLASS_KEYS),
        ]
    else:
        pairs = _SEARCHES if may_be_related else []
    for first, second in pairs:
        yield RELATED, {"anchor": key("anchor", first), "positive": key("positive", second)} | of_negatives


def _pairs(named: Keys) -> list[tuple[str, str]]:
    """Gives the pairs to look for. A text that --columns names has a second only if that is named too."""
    if "text_pair" in named:
        return [(name, "") for name in _TEXT_KEYS]
    return [] if "text" in named else _PAIRS


def _only_other(free: Keys, used: Keys) -> str:
    """Gives the one key that may be a label, if only one is neither a text nor bookkeeping."""
    others = {
        own
        for name, own in free.items()
        if name and own not in used.values() and own.casefold() not in _CONTENT_KEYS
        if not is_bookkeeping(own) and not re.fullmatch(r"column \d+", own)
    }
    return others.pop() if len(others) == 1 else ""
