"""Has a student write the replies where its data has none."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import TypeVar

from ane_train.data.records.sources import select
from ane_train.data.records.unanswered import count_unanswered
from ane_train.options import Options
from ane_train.runs.loading.inputs import rules_of
from ane_train.support.errors import Error

T = TypeVar("T")


def read_with_or_without_replies(read: Callable[[Options], T], options: Options) -> T:
    """Reads the data as the options say. With a teacher, data that lacks replies is read as prompts."""
    try:
        return read(options)
    except Error:
        if not options.teacher or options.on_policy == 1:
            raise
        as_prompts = options.replace(on_policy=1.0)
        lacking, total = _counts(as_prompts)
        if not lacking:
            raise
    problem = "the records have no replies"
    if lacking < total:
        problem = f"there is no reply in {lacking:,} of the {total:,} records"
    if "on_policy" in options.given:
        raise Error(f"{problem}, so the student must write them all; leave --on-policy out")
    logging.getLogger("ane_train").warning(f"{problem}, so the student writes every reply itself")
    return read(as_prompts)


def _counts(options: Options) -> tuple[int, int]:
    rules = rules_of(options)
    try:
        selection = select(options.data, rules, options.eval_data, options.mix)
        return count_unanswered(selection.train + selection.valid, rules)
    except Error:  # They are no prompts either, so the first error stands.
        return 0, 0
