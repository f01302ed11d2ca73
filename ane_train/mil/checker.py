"""Applies the hardware's rules to a program before any device sees it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from ane_train.mil import chips
from ane_train.mil.chips import Chip
from ane_train.mil.ir import Module, Op, Source
from ane_train.mil.merge import merge_blobs
from ane_train.mil.parser import parse
from ane_train.mil.rules import MOST_WEIGHT_BYTES, RULES, Subject
from ane_train.support.errors import Error

_SHOWN = 8
_FAST_WEIGHT_BYTES = 32 << 20
"""Programs with more can slow down (github.com/colonelpanichacks/neural-engine)."""

_log = logging.getLogger("ane_train")


@dataclass(frozen=True)
class Violation:
    """One place where a program breaks a rule."""

    rule: str
    place: str
    problem: str
    way_out: str
    fatal: bool
    """False if the program may well run, but is not known to on every Mac."""

    def __str__(self) -> str:
        return f"{self.place}: {self.problem} [{self.rule}]; {self.way_out}"


def violations(module: Module, blobs: Mapping[str, bytes], chip: Chip) -> list[Violation]:
    subjects = [Subject(module, function, blobs, chip) for function in module.functions.values()]
    return [
        Violation(rule.name, _describe(subject, place), problem, rule.way_out, rule.fatal)
        for rule in RULES.values()
        for subject in (subjects[:1] if rule.whole_program else subjects)
        for place, problem in rule.find(subject)
    ]


def check(
    module: Module,
    blobs: Mapping[str, bytes],
    chip: Chip,
    *,
    label: str = "program",
    strict: bool = True,
    quiet: bool = False,
) -> None:
    """Raises Error if a rule is broken. Without `strict`, one that is not fatal warns, unless `quiet`."""
    found = violations(module, blobs, chip)
    if refusals := [violation for violation in found if strict or violation.fatal]:
        lines = [str(violation) for violation in refusals[:_SHOWN]]
        if len(refusals) > _SHOWN:
            lines.append(f"and {len(refusals) - _SHOWN} more")
        if all(RULES[violation.rule].package_limit for violation in refusals):
            heading = f"{label} is beyond what ane_train supports, though the Neural Engine may run it:"
        else:
            heading = f"{label} breaks the Neural Engine's rules for {chip.name}:"
        raise Error("\n  ".join([heading, *lines]))
    if quiet:
        return
    first_of_each_rule = {violation.rule: violation for violation in reversed(found)}
    for violation in reversed(first_of_each_rule.values()):
        _log.warning("%s: %s", label, violation)
    weight_bytes = sum(map(len, blobs.values()))
    if not strict and _FAST_WEIGHT_BYTES < weight_bytes <= MOST_WEIGHT_BYTES:
        _log.warning(
            "%s has %d MB of weights; above 32 MB a program can run slower", label, weight_bytes >> 20
        )


def check_source(source: Source, chip: str | Chip = "m4") -> list[Violation]:
    """Gives every rule that a program breaks on a chip, found without compiling.

    It passes if there is none.
    """
    if not isinstance(source, Source):
        raise Error(f"expected what build() returns, or Source(text, blobs), not {type(source).__name__}")
    merged = merge_blobs(source)
    return violations(parse(merged.text), merged.blobs, chips.chip(chip))


def _describe(subject: Subject, place: Op | str) -> str:
    if not place:
        return "the program"
    function = subject.function
    op = place if isinstance(place, Op) else subject.producers.get(place)
    if op is None:
        text = f"{'input' if str(place) in function.inputs else 'constant'} {place}"
    else:
        text = f"{op.kind} {op.output} (line {op.line})"
    return f"{text} in {function.name}" if len(subject.module.functions) > 1 else text
