"""Tokenises a text, or a pair of texts, for a model that gives one answer for the whole of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tokenizers

from ane_train.support.errors import Error
from ane_train.support.wording import suggestion
from ane_train.tokenizer.tokenizer import Tokenizer, failing_as

PROMPTS_FILE = "config_sentence_transformers.json"
READING_FILE = "sentence_bert_config.json"
"""sentence-transformers keeps a model's prompts in the first, and its longest text in the second."""

Text = str | tuple[str, str]


class WholeText(NamedTuple):
    """The tokens of a text or a pair, with the special ones around them."""

    ids: list[int]
    types: list[int]
    """Each token's type. All are 0 unless the model tells the texts of a pair apart by them."""
    length: int
    """How many tokens it had before any cut."""


@dataclass(frozen=True)
class TextRules:
    """What a model's files say about the texts that it is given."""

    prompts: Mapping[str, str]
    """What comes before a text, by names such as `query` and `document`."""
    default_prompt_name: str | None
    longest: int | None
    """The most tokens that its makers give it, which may be fewer than it has positions for."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> TextRules:
        settings = tokenizer.read_json(PROMPTS_FILE)
        prompts, default = settings.get("prompts") or {}, settings.get("default_prompt_name")
        if not isinstance(prompts, dict) or not all(
            isinstance(each, str | None) for each in prompts.values()
        ):
            raise Error(f"{PROMPTS_FILE}: prompts must give a text for each name")
        if default is not None and str(default) not in prompts:
            raise Error(f"{PROMPTS_FILE}: default_prompt_name {default!r:.40} is not among the prompts")
        longest = tokenizer.read_json(READING_FILE).get("max_seq_length")
        longest = longest or tokenizer.read_json("tokenizer_config.json").get("model_max_length")
        named = {name: text or "" for name, text in prompts.items()}
        return cls(named, default, longest if type(longest) is int and longest > 0 else None)

    def prompt(self, name: str | None = None) -> str:
        """Gives the prompt of that name, or else the default one. `query` and `document` always have one."""
        if name is None:
            return self.prompts[self.default_prompt_name] if self.default_prompt_name else ""
        known = {"query": "", "document": self.prompts.get("passage", self.prompts.get("corpus", ""))}
        known |= self.prompts
        if name not in known:
            hint = suggestion(name, known) or f"; it has {', '.join(known)}"
            raise Error(f"the model has no prompt named {name!r:.40}{hint}")
        return known[name]

    def longest_in(self, positions: int) -> int:
        """Gives the most tokens of a text, in a model that has so many positions."""
        return min(self.longest or positions, positions)


def encode_whole(tokenizer: Tokenizer, texts: Sequence[Text], longest: int | None = None) -> list[WholeText]:
    """Tokenises as transformers does. A text of over `longest` tokens is cut, and keeps its special ones."""
    has_types = "token_type_ids" in tokenizer.read_json("tokenizer_config.json").get("model_input_names", ())
    undeclared = [] if tokenizer.declared_start_ids else tokenizer.start_ids
    with failing_as("cannot tokenise the text"):
        encodings = tokenizer.backend.encode_batch(list(texts))
        lengths = [len(undeclared) + len(each) for each in encodings]
        if longest and (too_long := [index for index, length in enumerate(lengths) if length > longest]):
            cutting = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
            cutting.enable_truncation(longest - len(undeclared))
            for index, cut in zip(
                too_long, cutting.encode_batch([texts[each] for each in too_long]), strict=True
            ):
                if len(cut) > longest:
                    raise Error(f"{longest} tokens are too few for a text and the special tokens around it")
                encodings[index] = cut
    return [
        WholeText(
            undeclared + each.ids,
            [0] * len(undeclared) + (each.type_ids if has_types else [0] * len(each)),
            length,
        )
        for each, length in zip(encodings, lengths, strict=True)
    ]
