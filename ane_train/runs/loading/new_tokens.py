"""Applies `--chat-template` and `--add-tokens`, and chooses the tokens whose rows train beside LoRA."""

from __future__ import annotations

import logging
import re
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import AddedToken

from ane_train import formats
from ane_train.autotune.lora_options import add_adapter
from ane_train.data import Dataset, Tokenizer
from ane_train.data.tokens.corpus import Corpus, Examples
from ane_train.data.tokens.token_cache import TARGET_BIT
from ane_train.formats.io.files import as_utf8, parse_object, read_small_file, reading
from ane_train.formats.io.folders import Folder
from ane_train.formats.sources import locate
from ane_train.model import Model
from ane_train.model.vocabulary import start_rows, train_rows, unlearnt
from ane_train.options import Options
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted, summarise
from ane_train.tokenizer import extending

log = logging.getLogger("ane_train")

BUILT_IN = "chatml"
_NAMED_AT_MOST = 6


def are_asked_for(options: Options) -> bool:
    return bool(options.chat_template or options.add_tokens)


def extended(tokenizer: Tokenizer, options: Options) -> Tokenizer:
    """Gives the tokenizer with the options' template and tokens. It stops where the template ends a turn."""
    if source := options.chat_template:
        with reading(f"--chat-template {source}"):
            tokenizer = _with_template(tokenizer, source)
    with reading("--add-tokens"):
        tokens = [extending.new_token(tokenizer, text) for text in options.add_tokens]
        tokenizer = extending.with_tokens(tokenizer, tokens)
    return tokenizer.stopping_at(tokenizer.stop_ids) if source else tokenizer


def check_used(corpus: Corpus, options: Options) -> None:
    """Stops at tokens of `--add-tokens` that the training data never has, because they cannot be learnt."""
    added = corpus.tokenizer.added_tokens if corpus.tokenizer else {}
    unseen = {token for token, text in added.items() if text in options.add_tokens}
    parts = [source.train for source in corpus.sources if source.train]
    files = [
        each
        for part in parts
        for each in ([part.tokens.tokens] if isinstance(part, Examples) else part.files)
    ]
    for _, ids in (block for file in files for block in file.scan()):
        if not unseen:
            return
        unseen.difference_update(np.unique(ids % np.uint32(TARGET_BIT)).tolist())
    if not (texts := [added[token] for token in sorted(unseen)]):
        return
    listed = summarise([repr(text) for text in texts], _NAMED_AT_MOST)
    problem = f"--add-tokens: the training data never has {listed}, and such a token cannot be learnt"
    if any("," in text and text.strip(",") for text in texts):
        pieces = [piece.strip() for text in options.add_tokens for piece in text.split(",") if piece.strip()]
        problem += f"; put spaces between tokens, not commas: --add-tokens {shlex.join(pieces)}"
    stop_unless_allowed("unused-tokens", problem)


def vocabulary_size(model: Model, tokenizer: Tokenizer | None, options: Options) -> int:
    """Gives the number of rows that the model will have once it has adopted this tokenizer."""
    asked = _asked_ids(model, tokenizer, options)[0] if tokenizer else ()
    return max([model.config.vocab_size, *(token + 1 for token in asked)])


def adopt(model: Model, tokenizer: Tokenizer, options: Options, markers: Iterable[int] = ()) -> None:
    """Gives the model this tokenizer, and rows that train for the options' tokens and for `markers`."""
    asked, new = _asked_ids(model, tokenizer, options)
    _adopt(model, tokenizer, asked.union(markers), new)


def untrained_with(model: Model, tokenizer: Tokenizer, options: Options) -> Model:
    """Gives a copy of the model as a run with this tokenizer would begin. It shares the weights."""
    copy, new = replace(model), new_to(model, tokenizer)
    if adapter := model.adapter:
        own = {name: array.copy() for name, array in adapter.parameters.items()}
        copy.adapter = replace(adapter, parameters=own)
    elif new:
        # This adapter only holds the new rows, so that no table is copied.
        add_adapter(copy, options.replace(lora_rank=1, lora_layers=1))
    if new:
        _adopt(copy, tokenizer, new, new)
    copy.tokenizer_files = dict(tokenizer.files)
    return copy


def new_to(model: Model, tokenizer: Tokenizer) -> set[int]:
    """Gives the tokenizer's added tokens that the model does not have."""
    added = tokenizer.added_tokens
    if not model.tokenizer_files:
        return {token for token in added if token >= model.config.vocab_size}
    own = Tokenizer(model.tokenizer_files).backend
    return {token for token, text in added.items() if own.token_to_id(text) is None}


def adopt_for_data(model: Model, dataset: Dataset, options: Options) -> None:
    """Does what `adopt` does, with the data's markers that an adapter could not learn by itself."""
    if not (tokenizer := dataset.tokenizer):
        model.tokenizer_files = {}
        return
    markers = _unlearnt_markers(model, dataset, options) if model.adapter else set()
    if markers:
        names = [tokenizer.added_tokens[token] for token in sorted(markers)]
        rest = len(names) - _NAMED_AT_MOST
        listed = ", ".join(names[:_NAMED_AT_MOST]) + (f" and {counted(rest, 'other')}" if rest > 0 else "")
        log.info(f"{model.name} has never learnt {listed}, so the adapter trains these tokens' rows too")
    adopt(model, tokenizer, options, markers)


def _adopt(model: Model, tokenizer: Tokenizer, trained: set[int], new: set[int]) -> None:
    train_rows(model, trained)
    if new:
        start_rows(model, {token: _kin(tokenizer, token, new) for token in sorted(new)})
    model.tokenizer_files = dict(tokenizer.files)


def _with_template(tokenizer: Tokenizer, source: str) -> Tokenizer:
    if source == BUILT_IN:
        sources = {"default": extending.CHATML}
        markers = [AddedToken(text, special=True, normalized=False) for text in extending.CHATML_MARKERS]
    elif isinstance(place := _locate(source), Path):
        tokenizer = tokenizer.with_templates({"default": _read_template(place)})
        if start := extending.missing_start(tokenizer):
            log.warning(f"the model starts every text with {start}, which {place.name} does not write")
        return tokenizer
    else:
        lender = Tokenizer(formats.read_tokenizer(source))
        if not lender.has_chat_template:
            raise Error("this model has no chat template")
        sources, markers = lender.template_sources, extending.markers_of(lender)
        # A template that writes these by their role will write this model's own.
        by_role = {text for role, text in lender.special_tokens.items() if role in tokenizer.special_tokens}
        spelled = "".join(sources.values())
        markers = [each for each in markers if each.content not in by_role or each.content in spelled]
    tokenizer = extending.with_tokens(tokenizer.with_templates(sources), markers)
    return extending.with_start(tokenizer)


def _locate(source: str) -> Folder | Path:
    try:
        return locate(source)
    except Error as error:
        cause = str(error).removeprefix(f"{source}: ")
        raise Error(f"{cause}; give a file, a model's id or folder, or {BUILT_IN}") from None


def _read_template(path: Path) -> str:
    content = as_utf8(read_small_file(path))
    template = parse_object(content).get("chat_template") if path.suffix == ".json" else content.decode()
    if not isinstance(template, str) or "messages" not in template:
        raise Error("expected a Jinja template that reads `messages`, or JSON with one as chat_template")
    return template


def _asked_ids(model: Model, tokenizer: Tokenizer, options: Options) -> tuple[set[int], set[int]]:
    """Gives the tokens whose rows the options ask for, and those of them that are new to the model."""
    if not are_asked_for(options):
        return set(), set()
    added, new = tokenizer.added_tokens, new_to(model, tokenizer)
    return new | {token for token, text in added.items() if text in options.add_tokens}, new


def _kin(tokenizer: Tokenizer, token: int, new: set[int]) -> list[int]:
    """Gives known tokens that mean something like a new one: the end of a text, or the words in its name."""
    if token in tokenizer.stop_ids and (ends := sorted(tokenizer.stop_ids - new)):
        return ends
    words = re.findall(r"[^\W_]+", tokenizer.added_tokens[token])
    return [each for word in words for each in tokenizer.encode(word, start=False) if each not in new]


def _unlearnt_markers(model: Model, dataset: Dataset, options: Options) -> set[int]:
    """Finds the data's special tokens whose rows the base cannot tell from those of other unused ones."""
    tokenizer = dataset.tokenizer
    assert tokenizer
    asked, size = _asked_ids(model, tokenizer, options)[0], model.config.vocab_size
    known = {token for token in tokenizer.added_tokens if token < size} - asked
    reserved = sorted(known.union(asked, range(tokenizer.vocab_size, size)).intersection(range(size)))
    network = model.config.network
    markers = unlearnt(model, network.lm_head.table, known & dataset.special_target_ids, reserved)
    # An adapter can learn what a marker means that is only read, so that alone is no reason for rows.
    if markers or asked:
        markers |= unlearnt(model, network.stem.table, known & set(dataset.used_token_ids()), reserved)
    return markers
