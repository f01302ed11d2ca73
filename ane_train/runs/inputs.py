"""From the names in the options to a model, an adapter and data."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ane_train import formats
from ane_train.data import RULES_VERSION, Dataset, Tokenizer, as_sources, open_dataset
from ane_train.data.notes import counted
from ane_train.data.opening import RowLength
from ane_train.errors import Error
from ane_train.formats import adapters, run_folder
from ane_train.formats.huggingface_tokenizer import with_generation_settings
from ane_train.formats.sources import locate
from ane_train.model import PRESETS, Adapter, Model, ModelConfig
from ane_train.options import Options, check_lora_options, checked, flag, shown, with_adapter
from ane_train.runs import resuming
from ane_train.runtime.surfaces import to_float32

log = logging.getLogger("ane_train")

FINE_TUNE_LR = 5e-5

LIKENESS = 0.05
"""Rows of the classifier that differ by less than this share of a usual row's length score alike."""


def checked_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Options given in Python, where `data` may also hold the records themselves."""
    return {
        name: checked(name, as_sources(value) if name == "data" and value is not None else value)
        for name, value in keywords.items()
    }


def anchored(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options with their paths made absolute, so that they mean the same from any directory."""
    options = dict(given)
    for name in ("model", "tokenizer", "adapter"):
        if options.get(name) and not (name == "model" and options[name] in PRESETS):
            options[name] = _absolute_if_present(options[name])
    if "data" in options:
        options["data"] = tuple(map(_absolute_if_present, options["data"]))
    if options.get("out"):
        options["out"] = os.path.abspath(os.path.expanduser(options["out"]))
    return options


def default_folder(model: str) -> str:
    return os.path.abspath(
        Path("runs", re.sub(r"\.bin$", "", os.path.basename(model.rstrip("/"))) or "model")
    )


def open_model(source: str | Model, options: Options, given: Collection[str]) -> tuple[Model, Options]:
    """The model that a new run starts from, and the options with what follows from it."""
    check_lora_options(options)
    if isinstance(source, Model):
        check_scratch(model := source, options)
    else:
        model = formats.load(source, seed=options.seed, scratch=options.scratch)
    if options.adapter:
        formats.read_adapter(options.adapter, model)
    elif model.adapter and not options.lora_rank:
        log.warning(
            f"the adapter of {options.model or model.name} is merged, and every weight is trained; "
            f"--lora-rank {model.adapter.rank} goes on training the adapter instead"
        )
        model.merge_adapter()
    elif model.adapter and "lora_rank" not in given:
        options = options.replace(lora_rank=model.adapter.rank)
    if model.adapter:
        options = with_adapter(options, model.adapter, given)
    elif model.pretrained and not options.lora_rank and "lr" not in given:
        options = options.replace(lr=FINE_TUNE_LR)
    return model, options


def check_scratch(loaded: Model, options: Options) -> None:
    if options.scratch and loaded.pretrained:
        raise Error("scratch is set when the model is loaded, as in ane_train.load(source, scratch=True)")


def peek_adapter(source: str, config: ModelConfig) -> Adapter:
    """An adapter read before its base is, because the memory that a run needs depends on it."""
    place = locate(source)
    if isinstance(place, Path):
        raise Error(f"{place} is a file; --adapter takes the folder that holds {adapters.CONFIG}")
    return adapters.read_adapter(place, config)


def open_data(
    model: Model,
    options: Options,
    sources: Sequence[str],
    tokenizer_files: dict[str, bytes] | None = None,
    rules: int = RULES_VERSION,
    seq_len: RowLength | None = None,
) -> Dataset:
    """Opens training data, and gives the model the tokenizer that it is read with."""
    _check_apart(options.out, sources)
    if tokenizer_files is None:
        tokenizer_files = (
            formats.read_tokenizer(options.tokenizer) if options.tokenizer else model.tokenizer_files
        )
        if options.tokenizer and model.pretrained and _changes_ids(model.tokenizer_files, tokenizer_files):
            log.warning(
                f"--tokenizer {options.tokenizer} gives other ids than the tokenizer of {model.name}, so the "
                "weights will misread the text; leave it out, or add --scratch to start from random weights"
            )
        if options.tokenizer and model.pretrained:
            tokenizer_files = with_generation_settings(tokenizer_files, model.tokenizer_files)
    dataset = read_data(sources, tokenizer_files, model.config, options, rules=rules, seq_len=seq_len)
    if dataset.tokenizer and not tokenizer_files and model.pretrained:
        log.warning(
            f"{model.name} has no tokenizer, and its weights do not know the one trained on this data; "
            "give its own with --tokenizer"
        )
    if options.sample_prompt and not dataset.tokenizer:
        raise Error("--sample-prompt needs a tokenizer, and the data is token ids; give one with --tokenizer")
    model.tokenizer_files = dict(dataset.tokenizer.files) if dataset.tokenizer else {}
    if model.adapter:
        _check_markers(model, dataset)
    return dataset


def read_data(
    sources: Sequence[str],
    tokenizer_files: dict[str, bytes],
    config: ModelConfig,
    options: Options,
    training: bool = True,
    rules: int = RULES_VERSION,
    seq_len: RowLength | None = None,
) -> Dataset:
    """The data set that these options describe. With no tokenizer files, a tokenizer is trained."""
    return open_dataset(
        sources,
        tokenizer=Tokenizer(tokenizer_files) if tokenizer_files else None,
        vocab_size=config.vocab_size,
        seq_len=seq_len or options.seq_len,
        seed=options.seed,
        mask_prompt=options.mask_prompt,
        training=training,
        rules=rules,
        columns=options.columns,
        pack=options.pack,
        pairs=options.loss != "sft",
    )


def held_out_data(source: str, wanted: Options) -> Dataset:
    """The data of a run, split as it was for training."""
    folder = run_folder.run_of(source)
    config, description, files = folder.config(), folder.description(), folder.tokenizer_files()
    options = Options.from_keywords(**description.options)
    for name in ("seq_len", "mask_prompt", "columns"):
        if (value := getattr(options, name)) != getattr(wanted, name):
            raise Error(
                f"the held-out split was made with {flag(name)} {shown(value)}; to change that, give --data"
            )
    dataset = read_data(
        description.data["sources"], files, config, options, rules=resuming.data_rules(description)
    )
    if dataset.fingerprint != description.data["fingerprint"]:
        raise Error(
            f"{', '.join(dataset.sources)} has changed since {folder.path} was trained on it, "
            "so the held-out split is lost; give --data"
        )
    return dataset


def _check_markers(model: Model, dataset: Dataset) -> None:
    """An adapter leaves the classifier as it is, so it cannot tell apart tokens that share a row there."""
    if not dataset.tokenizer:
        return
    table, names = model.parameters[model.config.classifier_name], dataset.tokenizer.added_tokens
    size = model.config.vocab_size
    reserved = sorted(
        {token for token in names if token < size} | {*range(dataset.tokenizer.vocab_size, size)}
    )
    if not (learnt := sorted(dataset.special_target_ids.intersection(reserved))):
        return
    rows = to_float32(table[np.array(reserved)])
    usual = np.median(np.linalg.norm(to_float32(table[np.arange(0, size, size // 256 + 1)]), axis=1))
    for token in learnt:
        distances = np.linalg.norm(rows - rows[reserved.index(token)], axis=1)
        if others := int(np.count_nonzero(distances <= LIKENESS * usual)) - 1:
            ends = ", and its replies may never end" if token in dataset.stop_ids else ""
            log.warning(
                f"{model.name} was not trained to write {names.get(token, token)}: it scores that token like "
                f"{counted(others, 'other reserved token')}. An adapter cannot change this{ends}. "
                "Start from an instruction-tuned model, or train every weight with --lora-rank 0"
            )


def _changes_ids(own: dict[str, bytes], given: dict[str, bytes]) -> bool:
    """Another chat template, or more tokens, changes none."""
    if not own or own == given:
        return False
    replacement = Tokenizer(given)
    try:
        return not replacement.keeps_ids_of(Tokenizer(own))
    except Error:  # An unreadable tokenizer is a good reason to give another.
        return False


def _absolute_if_present(name: str) -> str:
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def _check_apart(out: str | None, sources: Sequence[str]) -> None:
    # By identity, not by name: a Mac's disk ignores case.
    around = [Path(out).resolve(), *Path(out).resolve().parents] if out else []
    for source in sources:
        if os.path.isdir(source) and any(os.path.exists(each) and each.samefile(source) for each in around):
            raise Error(
                f"the run folder {out} is inside the data folder {source}, so its files would be read as "
                "data; choose an --out elsewhere, or name the data files"
            )
