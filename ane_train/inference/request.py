"""What may be asked of generation."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ane_train.data.records.kinds import check_value
from ane_train.options import DEVICE_OPTIONS, checked_as, option
from ane_train.support.checks import (
    JSON_OBJECT,
    NOT_NEGATIVE,
    SHARE,
    SWITCH,
    ValueKind,
    integer,
    real,
)
from ane_train.support.errors import Error
from ane_train.tokenizer.template_args import THINKING, Arguments

PROBABILITY = real("a number above 0, and at most 1", lambda x: 0 < x <= 1)
PENALTY = real("a number from 0.01 to 100", lambda x: 0.01 <= x <= 100)
DEFAULT_TOKENS = 256
ANY_TEXT = ValueKind("text", "TEXT", lambda value: value)
"""The tokenizer has the last word on these."""


def _tools(value: Any) -> list[Any]:
    try:
        tools = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (TypeError, RecursionError):
        raise ValueError(value) from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(value)
    check_value(tools)
    return tools


TOOLS = ValueKind("a JSON list with an object for each tool", "JSON", _tools)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What may be asked of generation for one prompt: the flags of `generate`, and Generator's keywords."""

    system: str | None = option(
        None, ANY_TEXT, "text", "a system message to put before the prompt", "the run's"
    )
    chat: bool | None = option(
        None, SWITCH, "text", "put the prompt in the model's chat template", "on if it has one"
    )
    tools: Sequence[Any] | None = option(
        None, TOOLS, "text", "the JSON schemas of tools that the model may call"
    )
    enable_thinking: bool | None = option(
        None, SWITCH, "text", "let the model think before it replies", "the model's"
    )
    template_args: str | Mapping[str, Any] | None = option(
        None, JSON_OBJECT, "text", "other settings of the chat template", "the model's"
    )
    max_tokens: int | None = option(
        None, integer(1), "text", "the most tokens in a reply", str(DEFAULT_TOKENS)
    )
    stop: str | Sequence[str] = option(
        (),
        dataclasses.replace(ANY_TEXT, repeats=True),
        "text",
        "end the reply before this text; may be repeated",
    )
    temperature: float = option(
        0.0, NOT_NEGATIVE, "sampling", "0 takes the likeliest token, and higher values give more varied text"
    )
    top_p: float = option(
        1.0, PROBABILITY, "sampling", "choose among the likeliest tokens whose probabilities add up to this"
    )
    top_k: int = option(
        0, integer(0), "sampling", "choose among this many of the likeliest tokens; 0 allows all"
    )
    min_p: float = option(
        0.0, SHARE, "sampling", "leave out tokens with less than this share of the highest probability"
    )
    repetition_penalty: float = option(
        1.0, PENALTY, "sampling", "above 1, tokens that are already in the text become less likely"
    )
    seed: int | None = option(
        None, integer(0, 2**32 - 1), "sampling", "makes the random choices repeatable", "a new one each time"
    )

    def __post_init__(self) -> None:
        for name, field in REQUEST_FIELDS.items():
            if (value := getattr(self, name)) is not None or field.default is not None:
                object.__setattr__(self, name, checked_as(name, value, field.metadata["kind"]))

    def all_template_args(self) -> Arguments:
        """Gives `template_args` together with `enable_thinking`."""
        args: dict[str, Any] = json.loads(str(self.template_args or "{}"))
        check_value(args)
        asked = self.enable_thinking
        if asked is not None and args.setdefault(THINKING, asked) != asked:
            raise Error("--enable-thinking and --template-args give enable_thinking different values")
        return args


def take_prompt_fields(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes the keywords that say how a prompt becomes ids, and gives them."""
    return {name: keywords.pop(name) for name in PROMPT_FIELDS if name in keywords}


REQUEST_FIELDS: Mapping[str, dataclasses.Field[Any]] = {
    each.name: each for each in dataclasses.fields(Request)
}
PROMPT_FIELDS = ("chat", "system", "tools", "enable_thinking", "template_args")
"""The fields that say how a prompt becomes ids."""
GENERATOR_OPTIONS = (*DEVICE_OPTIONS, "quantize")
"""The fields of `Options` that generation takes."""
