"""From the names in the options to a model, an adapter and data."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ane_train import formats
from ane_train.data import Tokenizer, as_sources
from ane_train.data.records.inputs import FileKind
from ane_train.data.records.rules import Rules, parse_columns
from ane_train.data.records.sources import Selection, select
from ane_train.data.tokens import bpe
from ane_train.data.tokens.corpus import Corpus, Examples, read_corpus
from ane_train.formats.hf.tokenizer import with_generation_settings
from ane_train.formats.lora import adapters
from ane_train.formats.run import folder as run_folder
from ane_train.formats.run import tokens as run_tokens
from ane_train.formats.sources import is_preset, locate
from ane_train.model import PRESETS, Adapter, Model, ModelConfig
from ane_train.options import Options, checked
from ane_train.runs.loading import new_tokens
from ane_train.runs.settings.settling import Command, merges_adapter
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.support.wording import counted
from ane_train.training.objectives import may_take_pairs, named_objective
from ane_train.training.rewards import files as reward_files
from ane_train.training.rewards.built_in import built_in
from ane_train.training.rewards.judge import check_name

log = logging.getLogger("ane_train")


def checked_keywords(keywords: Mapping[str, Any], own: tuple[str, ...] = ()) -> dict[str, Any]:
    """Checks options that were given in Python, where the data may also be the records themselves.

    `own` has the caller's other keywords, which a misspelt name may have meant.
    """
    sources = {name: as_sources(keywords[name]) for name in ("data", "eval_data") if name in keywords}
    return {name: checked(name, value, own) for name, value in {**keywords, **sources}.items()}


def anchored(options: Options) -> Options:
    """Makes the options' paths absolute, so that they mean the same from any directory."""
    paths: dict[str, Any] = {}
    for name in ("model", "tokenizer", "adapter", "teacher"):
        if (source := getattr(options, name)) and not (name == "model" and _means_preset(source, options)):
            paths[name] = _absolute_if_present(source)
    if options.chat_template not in (None, new_tokens.BUILT_IN):
        paths["chat_template"] = _absolute_if_present(str(options.chat_template))
    for name in ("data", "eval_data"):
        paths[name] = tuple(map(_absolute_if_present, getattr(options, name)))
    paths["reward"] = tuple(map(reward_files.anchored, options.reward))
    if options.out:
        paths["out"] = os.path.abspath(os.path.expanduser(options.out))
    return options.replace(**paths)


def default_folder(model: str) -> str:
    return os.path.abspath(
        Path("runs", re.sub(r"\.bin$", "", os.path.basename(model.rstrip("/"))) or "model")
    )


def prepare_model(model: Model, asked: Options, command: Command, fresh: Collection[str]) -> None:
    """Applies the options that speak of a loaded model. Those not in `fresh` may have been applied."""
    if "scratch" in fresh and asked.scratch and model.pretrained:
        raise Error("scratch is set when the model is loaded, as in ane_train.load(source, scratch=True)")
    if asked.adapter and not model.adapter:
        formats.read_adapter(asked.adapter, model)
    elif asked.adapter and "adapter" in fresh:
        raise Error(f"{model.name} has an adapter already; to start from {asked.adapter}, give its base")
    elif model.adapter and merges_adapter(asked, command):
        log.warning(
            f"the adapter of {asked.model or model.name} is merged, and every weight is trained; "
            f"--lora-rank {model.adapter.rank} goes on training the adapter instead"
        )
        model.merge_adapter()


def peek_adapter(source: str, config: ModelConfig) -> Adapter:
    """Reads an adapter before its base, because the memory that a run needs depends on it."""
    place = locate(source)
    if isinstance(place, Path):
        raise Error(f"{place} is a file; --adapter takes the folder that holds {adapters.CONFIG}")
    return adapters.read_adapter(place, config)


def check_rewards(options: Options) -> None:
    """Refuses a reward that is mistyped or not the user's own, before anything is loaded."""
    for name in options.reward:
        reward_files.check_named_by_user(name)
        check_name(name)


def rules_of(options: Options) -> Rules:
    columns = parse_columns(options.columns)
    if named_objective(options) == "grpo":
        is_own = any(not built_in(name) for name in options.reward)
        return Rules(columns=columns, pairs=False, prompts_only=True, columns_are_read=is_own)
    if options.teacher and options.on_policy == 1:
        return Rules(columns=columns, pairs=False, prompts_only=True)
    pairs = may_take_pairs(named_objective(options))
    return Rules(columns=columns, mask_prompt=options.mask_prompt, pairs=pairs)


def check_sources(options: Options) -> None:
    _check_apart(options.out, [*options.data, *options.eval_data])
    if options.eval_data and options.eval_batches == 0:
        raise Error("--eval-batches 0 turns validation off, so --eval-data would not be scored")


def read_training_data(model: Model, options: Options) -> Corpus:
    """Reads the data of a new run, with the tokenizer that the model needs."""
    check_sources(options)
    rules = rules_of(options)
    selection = select(options.data, rules, options.eval_data, options.mix)
    tokenizer = _chosen_tokenizer(model, options, selection)
    if new_tokens.are_asked_for(options):
        if not tokenizer and FileKind.TOKENS in selection.kinds:
            raise Error("--chat-template and --add-tokens need a tokenizer, and the data is token ids")
        tokenizer = tokenizer or bpe.tokenizer_for(selection.train, model.config.vocab_size, rules)
        tokenizer = new_tokens.extended(tokenizer, options)
    size = new_tokens.vocabulary_size(model, tokenizer, options)
    corpus = read_corpus(selection, with_template_args(tokenizer, options), size, rules)
    for examples in corpus.validation_examples:
        check_scorable(examples)
    new_tokens.check_used(corpus, options)
    return corpus


def check_scorable(examples: Examples) -> None:
    """Stops where a score would leave out records that were given to be scored."""
    if count := examples.tokens.notes.unscorable:
        stop_unless_allowed(
            "unscored",
            f"{counted(count, 'record')} of {examples.label} would not be scored, having no reply, "
            "or the same reply twice",
        )


def trained_keys(model: Model) -> np.ndarray:
    """Gives the keys of the examples that a model has learnt, here or in the run that it was loaded from."""
    keys = [model.lineage.trained_on]
    for source in filter(run_folder.is_run_folder, model.lineage.sources if model.pretrained else ()):
        with suppress(Error):  # The run has gone since, or is an older one whose data has.
            description = (run := run_folder.run_of(source)).description()
            options = Options.from_keywords(**description.options).to_json()
            keys.append(run_tokens.open_data(run, description, options).trained_keys())
    return np.concatenate(keys)


def read_again(tokenizer_files: dict[str, bytes], config: ModelConfig, options: Options) -> Corpus:
    """Reads the files that a run's options name now, with the run's own tokenizer."""
    rules, tokenizer = rules_of(options), Tokenizer(tokenizer_files) if tokenizer_files else None
    selection = select(options.data, rules, options.eval_data, options.mix)
    return read_corpus(selection, tokenizer, config.vocab_size, rules)


def tokenizer_for(model: Model, options: Options, selection: Selection) -> Tokenizer | None:
    """Gives the tokenizer with which a model reads data as it is, with no new template or tokens."""
    return with_template_args(_chosen_tokenizer(model, options, selection), options)


def _chosen_tokenizer(model: Model, options: Options, selection: Selection) -> Tokenizer | None:
    """Gives `--tokenizer`, or else the model's own. Only random weights can do with any, or with none."""
    files = formats.read_tokenizer(options.tokenizer) if options.tokenizer else model.tokenizer_files
    if model.pretrained and options.tokenizer:
        if changes_ids(model.tokenizer_files, files):
            stop_unless_allowed(
                "tokenizer",
                f"--tokenizer {options.tokenizer} gives other ids than the tokenizer of {model.name}, so the "
                "weights would misread the text; leave it out, or add --scratch to start from random weights",
            )
        files = with_generation_settings(files, model.tokenizer_files)
    if model.pretrained and not files and FileKind.TOKENS not in selection.kinds:
        stop_unless_allowed(
            "tokenizer",
            f"{model.name} has no tokenizer, and its weights would not know one that is trained on this "
            "data; give its own with --tokenizer",
        )
    return Tokenizer(files) if files else None


def with_template_args(tokenizer: Tokenizer | None, options: Options) -> Tokenizer | None:
    """Puts `--template-args` into the chat template, so that they follow the model."""
    if not (args := json.loads(options.template_args or "{}")):
        return tokenizer
    if not tokenizer or not tokenizer.has_chat_template:
        raise Error("--template-args are for a chat template, and this model has none")
    return tokenizer.with_template_args(args)


def changes_ids(own: dict[str, bytes], given: dict[str, bytes]) -> bool:
    """Tells whether any token gets another id. Another chat template, or more tokens, changes none."""
    if not own or own == given:
        return False
    replacement = Tokenizer(given)
    try:
        return not replacement.keeps_ids_of(Tokenizer(own))
    except Error:  # An unreadable tokenizer is a good reason to give another.
        return False


def _means_preset(name: str, options: Options) -> bool:
    """Tells whether a name is a preset's. In `--model tiny --out tiny` the folder is the run itself."""
    is_own_folder = os.path.abspath(name) == os.path.abspath(os.path.expanduser(options.out or ""))
    return is_preset(name) or (name in PRESETS and is_own_folder)


def _absolute_if_present(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) or run_folder.is_alias(path) else name


def _check_apart(out: str | None, sources: Sequence[str]) -> None:
    # By identity, not by name: a Mac's disk ignores case.
    around = [Path(out).resolve(), *Path(out).resolve().parents] if out else []
    for source in sources:
        if os.path.isdir(source) and any(os.path.exists(each) and each.samefile(source) for each in around):
            raise Error(
                f"the run folder {out} is inside the data folder {source}, so its files would be read as "
                "data; choose an --out elsewhere, or name the data files"
            )


NO_MODEL = "--model is needed: a Hugging Face id, a run folder, a model's folder or file, or a preset"
