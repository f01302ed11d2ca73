"""Gives a base the chat template and the tokens that a run has taught it, so that both can be scored."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ane_train.data import Tokenizer
from ane_train.formats.run.folder import RunFolder
from ane_train.model import Model
from ane_train.options import Options
from ane_train.runs.loading import inputs, new_tokens


@dataclass(frozen=True)
class Additions:
    """What a run's tokenizer has and a model's lacks."""

    run: str
    tokenizer: Tokenizer
    has_template: bool
    tokens: list[str]
    is_of_its_base: bool

    @classmethod
    def of(cls, name: str, run: RunFolder, stored: Options, model: Model, source: str) -> Additions | None:
        """Gives None if the model, which was loaded from `source`, lacks nothing or has other ids."""
        files, own = run.tokenizer_files(), model.tokenizer_files
        is_base = _place(source) in _bases_of(run, stored)
        is_asked = new_tokens.are_asked_for(stored)
        if stored.tokenizer and not is_asked:
            return None  # The run changed no rows for it, and `eval` takes --tokenizer too.
        if not files or inputs.changes_ids(own, files):
            return None
        if not own and not (is_base and is_asked):
            return None
        tokenizer, templates = Tokenizer(files), Tokenizer(own).template_sources if own else {}
        if templates and not is_base:
            return None  # It chats in its own way.
        has_template = tokenizer.template_sources != templates and bool(stored.chat_template or not templates)
        tokens = [tokenizer.added_tokens[token] for token in sorted(new_tokens.new_to(model, tokenizer))]
        return cls(name, tokenizer, has_template, tokens, is_base) if has_template or tokens else None

    def given_to(self, model: Model, options: Options) -> Model:
        return new_tokens.untrained_with(model, self.tokenizer, options)

    def to_json(self) -> dict[str, object]:
        return {"run": self.run, "chat_template": self.has_template, "tokens": self.tokens}


def _bases_of(run: RunFolder, stored: Options) -> set[str]:
    """Gives what the run began from, and the model under its adapter, which differ after an earlier run."""
    described = run.description().model
    names = [stored.model or described.get("name"), described.get("base", {}).get("source")]
    return {_place(name) for name in names if name}


def _place(source: str) -> str:
    path = os.path.expanduser(source)
    return os.path.realpath(path) if os.path.exists(path) else source
