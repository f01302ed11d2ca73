"""`ane_train.embed`: turns texts into vectors, pooled and normalised as the model says."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Unpack

import numpy as np

from ane_train.data.pooled.table import Tokens
from ane_train.formats.sources import Source
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs.loading import inputs, pooled_data
from ane_train.runs.pooled_outputs import READING_OPTIONS, outputs_of_texts
from ane_train.support import shell
from ane_train.support.allowances import allowing, stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.keywords import ReadingKeywords
from ane_train.support.wording import counted
from ane_train.tokenizer.tokenizer import Tokenizer, check_text
from ane_train.tokenizer.whole_texts import TextRules, encode_whole

TEXTS_AT_ONCE = 4096
"""The tokenizer takes so many, since it holds about 200 bytes for each token."""

Place = Callable[[int], str]
"""Names the text with that index, for a message."""


def embed(
    model: Model | Source,
    texts: Iterable[str],
    *,
    prompt: str | None = None,
    **options: Unpack[ReadingKeywords],
) -> np.ndarray:
    """Gives a vector for each text, as floats [texts, width]. `model` is a Model, or what `load` takes.

    `prompt` names one of the model's prompts, such as "query". A text may have `seq_len` tokens, by default
    as many as the model's makers give it, and is cut only with `allow=["truncation"]`.
    """
    if unknown := options.keys() - set(READING_OPTIONS):
        raise Error(f"embed has no option {min(unknown)}; it has prompt, {', '.join(READING_OPTIONS)}")
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise Error(
            f"texts must be a list of texts, not {type(texts).__name__}; for a single one, give [text]"
        )
    asked = Options.from_keywords(**inputs.checked_keywords(options))
    return embed_with(model, list(texts), prompt, asked, lambda index: f"text {index + 1:,}")


def embed_with(
    source: Model | Source, texts: Sequence[str], prompt: str | None, asked: Options, place: Place
) -> np.ndarray:
    """Does what `embed` does, with its options checked."""
    with allowing(asked.allow):
        model = _embedding_model(source)
        ids = _tokenise(model, texts, prompt, asked, place)
    if not ids:
        return np.empty((0, model.config.hidden_size), np.float32)
    vectors, units = outputs_of_texts(model, [Tokens(each) for each in ids], asked, "Embedding")
    logging.getLogger("ane_train").info("device: %s", units)
    return vectors


def _embedding_model(source: Model | Source) -> Model:
    model = pooled_data.named_model(source)
    if not (pooling := model.config.pooling):
        raise Error(
            f"{model.name} writes text, and does not say how its tokens become one vector. Use an embedding "
            "model, or make it one by training on records with anchor and positive"
        )
    if pooling.labels:
        raise Error(f"{model.name} {pooling.job}, not a vector; use it with `{shell.command('predict')}`")
    if not model.tokenizer_files:
        raise Error(f"{model.name} has no tokenizer.json, so it cannot read texts")
    return model


def _tokenise(
    model: Model, texts: Sequence[str], prompt: str | None, asked: Options, place: Place
) -> list[np.ndarray]:
    """Gives each text's ids, after its prompt. It cuts none unless that is allowed."""
    tokenizer, config = Tokenizer(model.tokenizer_files), model.config
    rules, positions = TextRules.of(tokenizer), config.longest_text
    longest, before = asked.defaulting(seq_len=rules.longest_in(positions)).seq_len, rules.prompt(prompt)
    if longest > positions:
        raise Error(f"--seq-len {longest} is longer than the {positions:,} positions that {model.name} has")
    for index, text in enumerate(texts):
        _check_text(text, place(index))
    ids, too_long = list[np.ndarray](), dict[int, int]()
    for first in range(0, len(texts), TEXTS_AT_ONCE):
        some = [before + text for text in texts[first : first + TEXTS_AT_ONCE]]
        for index, whole in enumerate(encode_whole(tokenizer, some, longest), first):
            if not whole.ids:
                raise Error(f"{place(index)} is empty, and this model has no vector for that")
            if whole.length > longest:
                too_long[index] = whole.length
            ids.append(np.array(whole.ids, np.int32))
    if too_long:
        index, length = next(iter(too_long.items()))
        limit = (
            f"--seq-len {longest}"
            if "seq_len" in asked.given
            else f"the {longest:,} that {model.name} is made for"
        )
        way = (
            f" --seq-len takes up to {positions:,}." if longest < max(too_long.values()) <= positions else ""
        )
        stop_unless_allowed(
            "truncation",
            f"{counted(len(too_long), 'text')} would lose the end: {place(index)} has {length:,} tokens, "
            f"which is more than {limit}.{way}",
        )
    return ids


def _check_text(text: object, place: str) -> None:
    if not isinstance(text, str):
        raise Error(f"{place} is {text!r:.40}, which is no text")
    check_text(text, place)
