"""All that decides how data is read, apart from the tokenizer and the length of a row."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ane_train.support.errors import Error

COLUMN_ROLES = ("prompt", "completion", "text", "messages", "system", "chosen", "rejected", "input", "tools")
POOLED_ROLES = ("text_pair", "label", "labels", "anchor", "positive", "negative")

Columns = tuple[tuple[str, str], ...]  # Each is a role, and the key that holds it.


@dataclass(frozen=True)
class Rules:
    """The settings with which a data set is read. They are part of its key in the cache."""

    columns: Columns = ()
    mask_prompt: bool = True
    pairs: bool = True
    prompts_only: bool = False  # A record needs no reply, and gets a stand-in for its last one.
    is_for_training: bool = True  # Otherwise the prompts are only to be answered.
    columns_are_read: bool = False  # The user's own code gets every column, so none is unused.
    pooled: str = ""  # For a model with a pooled head: its loss, "auto", or "predict" for the texts alone.


def parse_columns(columns: Mapping[str, str] | Iterable[str] | None) -> Columns:
    """Gives the columns of a mapping of roles to names, or of entries such as "prompt=question"."""
    if isinstance(columns, Mapping):
        columns = [f"{role}={name}" for role, name in columns.items()]
    names: dict[str, str] = {}
    for entry in [columns] if isinstance(columns, str) else columns or ():
        role, _, name = str(entry).partition("=")
        if role not in COLUMN_ROLES + POOLED_ROLES or not name:
            raise Error(
                f"--columns takes ROLE=NAME, such as prompt=question, not {entry!r}; "
                f"the roles are {', '.join(COLUMN_ROLES + POOLED_ROLES)}"
            )
        if role in names or name in names.values():
            raise Error(f"--columns names {role if role in names else name} twice")
        names[role] = name
    return tuple(sorted(names.items()))
