"""Scores replies with all of a run's rewards."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from ane_train.data import Tokenizer
from ane_train.data.records.cells import column_reader
from ane_train.data.rows.prompts import Prompt
from ane_train.data.rows.summary import shortened
from ane_train.options import Options
from ane_train.support.errors import Error
from ane_train.support.functions import IN_PYTHON, NamedFunction
from ane_train.support.wording import suggestion, summarise
from ane_train.training.losses import Score
from ane_train.training.rewards import built_in, files
from ane_train.training.rewards.built_in import BuiltIn
from ane_train.training.rewards.calling import ALWAYS_GIVEN, RewardFunction

REPLIES_SHOWN = 3
_CHOICES = "exact-match, final-number, json, regex:PATTERN, or a function of yours as FILE.py:NAME"

Verdict = dict[str, Any]
"""What is known of a scored reply, in JSON's types: `reward`, `metrics` and `shown`."""


@dataclass(frozen=True)
class _Part:
    name: str
    weight: float
    reward: BuiltIn | RewardFunction


class Judge:
    """Adds up the rewards that the options name. Making one runs any file that they name."""

    def __init__(self, options: Options) -> None:
        if not options.reward:
            raise Error(f"--loss grpo needs --reward: {_CHOICES}")
        weights = options.reward_weights or (1.0,) * len(options.reward)
        if len(weights) != len(options.reward):
            raise Error(f"--reward names {len(options.reward)}, but --reward-weights has {len(weights)}")
        loaded = files.RewardFiles()
        self._parts = [
            _Part(name, weight, _reward(given, name, loaded))
            for given, name, weight in zip(options.reward, part_names(options.reward), weights, strict=True)
        ]
        self._steps = options.steps
        self._columns: list[str] = []

    def check(self, prompts: Iterable[Prompt]) -> None:
        """Refuses data that a reward cannot score. It must see all of the data before any is scored."""
        tests = [(part.name, part.reward) for part in self._parts if isinstance(part.reward, BuiltIn)]
        columns: dict[str, None] = {}
        refusals: dict[str, str] = {}
        cells: dict[str, set[str]] = {}
        has_answers = False
        for prompt in prompts:
            columns |= dict.fromkeys(prompt.fields["columns"])
            for name, cell in prompt.fields["columns"].items() if prompt.fields["is_csv"] else ():
                cells.setdefault(name, set()).add(cell or "")
            place, answers = prompt.fields["place"], prompt.fields["answers"]
            has_answers |= bool(answers)
            for name, test in tests:
                if problem := test.lacks(answers):
                    refusals.setdefault(place, f"--reward {name} cannot score {place}, which {problem}")
        if refusals:
            first, *others = refusals
            if not has_answers:
                advice = "; if its key has another name, give that as in --columns completion=NAME"
            else:
                advice = ". Mend or remove that record" + (f", and {summarise(others)}" if others else "")
            raise Error(refusals[first] + advice)
        self._readers = {name: column_reader(each) for name, each in cells.items()}
        self._columns = [name for name in columns if name not in ("prompt", *ALWAYS_GIVEN)]
        for part in self._parts:
            if isinstance(part.reward, RewardFunction):
                part.reward.match(self._columns)

    def verdicts(
        self,
        prompts: Sequence[Prompt],
        replies: Sequence[list[int]],
        tokenizer: Tokenizer,
        step: int = 0,
        epoch: float = 0.0,
    ) -> list[Verdict]:
        """Scores each reply, which has its stop token if it ended. If no reward applies, it gets None."""
        if not replies:
            return []
        is_cut = [ids[-1] not in tokenizer.stop_ids for ids in replies]
        texts = [tokenizer.decode(ids if cut else ids[:-1]) for ids, cut in zip(replies, is_cut, strict=True)]
        logged: dict[str, float] = {}
        extra: dict[str, list[Any]] = {}
        others = {
            "trainer_state": SimpleNamespace(global_step=step, max_steps=self._steps, epoch=epoch),
            "log_metric": lambda name, value: logged.update({f"logged/{name}": float(value)}),
            "log_extra": lambda name, values: extra.update({str(name): list(values)}),
        }
        by_part = [self._scores(part, prompts, replies, texts, others) for part in self._parts]
        verdicts = []
        for index, scores in enumerate(zip(*by_part, strict=True)):
            own = [(part, float(x)) for part, x in zip(self._parts, scores, strict=True) if not np.isnan(x)]
            reward = sum(part.weight * score for part, score in own) if own else None
            metrics: dict[str, float | None] = {}
            if len(self._parts) > 1:  # Each has its place, so that they are always shown in one order.
                metrics = {f"reward/{part.name}": None for part in self._parts}
                metrics |= {f"reward/{part.name}": score for part, score in own}
            metrics |= {"reply_length": len(replies[index]), "cut_off": float(is_cut[index]), **logged}
            shown: Verdict = {
                name: shortened(str(items[index])) for name, items in extra.items() if items[index:]
            }
            shown |= {"prompt": _question(prompts[index]), "reply": shortened(texts[index]), "reward": reward}
            verdicts.append({"reward": reward, "metrics": metrics, "shown": shown})
        return verdicts

    def _scores(
        self,
        part: _Part,
        prompts: Sequence[Prompt],
        replies: Sequence[list[int]],
        texts: list[str],
        others: dict[str, Any],
    ) -> Sequence[float] | np.ndarray:
        records = [prompt.fields for prompt in prompts]
        if isinstance(test := part.reward, BuiltIn):
            said = zip(map(built_in.after_thought, texts), records, strict=True)
            return [float(test.passes(text, record["answers"])) for text, record in said]
        columns = {name: [self._value(record, name) for record in records] for name in self._columns}
        columns["prompts"] = [record["prompt"] for record in records]
        columns["completions"] = [
            text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
            for record, text in zip(records, texts, strict=True)
        ]
        columns["completion_ids"] = list(replies)
        return test(columns, others, [record["place"] for record in records])

    def _value(self, record: dict[str, Any], column: str) -> Any:
        value = record["columns"].get(column)
        return self._readers[column](value) if record["is_csv"] and value is not None else value


def mean_metrics(verdicts: Sequence[Verdict]) -> dict[str, float]:
    """Gives the mean of the reward and of each other number, over the replies that have it."""
    values: dict[str, list[float]] = {}
    for verdict in verdicts:
        for name, value in {"reward": verdict["reward"], **verdict["metrics"]}.items():
            found = values.setdefault(name, [])
            if value is not None:
                found.append(value)
    return {name: float(np.mean(each)) for name, each in values.items() if each}


def score_of(verdicts: Sequence[Verdict], prompts: Sequence[Prompt]) -> Score:
    """Gives the score of one reply to each prompt. Its loss is minus the reward, so that lower is better."""
    means = mean_metrics(verdicts)
    if "reward" not in means:
        raise Error("every reward gave None for every one of the replies, so there is nothing to measure")
    by_example = [[-(each["reward"] or 0.0), float(each["reward"] is not None)] for each in verdicts]
    count = int(sum(scored for _, scored in by_example))
    totals = {name: mean * count for name, mean in {"loss": 0.0 - means["reward"], **means}.items()}
    shown = [each["shown"] for each in verdicts[:REPLIES_SHOWN]]
    return Score(totals, count, len(prompts), sum(len(each.ids) for each in prompts), by_example, shown)


def part_names(rewards: Sequence[str]) -> list[str]:
    """Gives a short name for each reward, numbered where several would have the same."""
    names = [
        built_in.REGEX if each.startswith(f"{built_in.REGEX}:") else each.rpartition(":")[2]
        for each in rewards
    ]
    return [
        f"{name}-{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def check_name(given: str) -> None:
    """Refuses what names no reward. It runs none of the user's code."""
    if isinstance(given, NamedFunction) or built_in.built_in(given):
        return
    several = "; put spaces between several rewards, not commas" if "," in given else ""
    if parts := files.split_name(given):
        if not os.path.isfile(parts[0]):
            raise Error(f"--reward: there is no file {parts[0]}{several}")
    elif given.startswith(IN_PYTHON):
        name = given.removeprefix(IN_PYTHON)
        raise Error(
            f"the run's reward {name} was a Python function; give it again. --reward takes FILE.py:{name}, "
            "and in Python the function itself"
        )
    elif given.endswith(files.SUFFIX):
        raise Error(f"--reward needs the function's name after the file's, as in {given}:my_reward")
    else:
        advice = several or suggestion(given, built_in.NAMES) or f"; --reward takes {_CHOICES}"
        raise Error(f"there is no reward {given}{advice}")


def are_same_rewards(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tells whether two lists differ only in where the user's functions are kept."""

    def kinds(rewards: Sequence[str]) -> list[str]:
        return [each if built_in.built_in(each) else each.rpartition(":")[2] for each in rewards]

    return kinds(first) == kinds(second)


def _reward(given: str, name: str, loaded: files.RewardFiles) -> BuiltIn | RewardFunction:
    check_name(given)
    if isinstance(given, NamedFunction):
        return RewardFunction(name, given.function)
    if parts := files.split_name(given):
        return RewardFunction(name, loaded.function(*parts))
    test = built_in.built_in(given)
    assert test
    return test


def _question(prompt: Prompt) -> str:
    asked = prompt.fields["prompt"]
    return shortened(asked if isinstance(asked, str) else str(asked[-1]["content"]))
