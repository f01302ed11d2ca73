"""The built-in rewards, and how the user's own are called."""

import asyncio
import functools
import math
import random

import datasets
import numpy as np
import pytest
import torch
from support import tuning_jobs
from support.rewards import VOWELS_FILE, questions, tuned, vowels
from support.text_data import conversation
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from ane_train import Error
from ane_train.data.records.answers import prompt_fields
from ane_train.data.records.kinds import Completion
from ane_train.data.records.rules import Rules
from ane_train.training.rewards.built_in import after_thought, built_in, final_number


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tuning_jobs.save_base(tmp_path_factory.mktemp("rewards") / "base")


@pytest.mark.parametrize(
    ("name", "reply", "answers", "expected"),
    [
        ("exact-match", " Paris\n", ["Paris"], True),
        ("exact-match", "<think>Lyon?</think>\nParis", ["Lutetia", "Paris"], True),
        ("exact-match", "It is Paris", ["Paris"], False),
        ("final-number", "3 + 4 makes $1,234.50.", ["2 + 2 = 4\n#### 1234.5"], True),
        ("final-number", "12, or rather 13", ["12"], False),
        ("final-number", "from 3-5", ["5"], True),
        ("final-number", "x = -5", ["5"], False),
        ("final-number", "x = \N{MINUS SIGN}.5", ["-0.5"], True),
        ("final-number", "1,2,3", ["3"], True),
        ("final-number", r"\boxed{\frac{1}{2}}", ["2"], False),
        ("final-number", "It is 3/4.", ["0.75"], True),
        ("final-number", "It is 3/4.", ["1/4"], False),
        ("final-number", "<think>It is 7", ["7"], False),
        ("final-number", "It is 5", ["1e-05"], False),
        ("final-number", "It is 0.00001", ["1e-05"], True),
        ("final-number", "It is 1,200", ["1.2E+03"], True),
        ("final-number", "none", ["0"], False),
        ("json", '{"a": [1]}', [], True),
        ("json", "7", [], False),
        ("json", "[NaN]", [], False),
        ("json", '```json\n{"a": 1}\n```', [], False),
        ("json", "[" * 100_000, [], False),
        (r"regex:^\d+:\d+$", "12:30", [], True),
        ("regex:a.b", "xa\nb", [], True),
        ("regex:^b", "a\nb", [], False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_built_in_reward(name, reply, answers, expected):
    assert built_in(name).passes(after_thought(reply), answers) is expected


@pytest.mark.parametrize("answer", ["2,5", "-0,25", "1.234,5", "1.234.567", "1\xa0200", "1 200.5", "1'200"])
def test_an_answer_that_would_be_taken_for_its_last_digits_is_refused(answer):
    assert "write a number as in 1234.5" in built_in("final-number").lacks([answer])


@pytest.mark.parametrize("answer", ["1,200", "1.234", "-1,234.5", "2 + 3\n#### 5"])
def test_an_answer_with_a_clear_last_number_is_taken(answer):
    assert built_in("final-number").lacks([answer]) is None


def test_any_number_is_read_back_as_people_write_it():
    pick = random.Random(0)
    for _ in range(300):
        cents = pick.randint(-(10**9), 10**9) // 10 ** pick.randint(0, 8)
        text = format(cents / 100, pick.choice([",.2f", ".2f"]))
        sentence = pick.choice(["So 2 of them cost {}.", "x = {}", "#### {}", "({})", "**{}** in all"])
        assert final_number(sentence.format(text)) * 100 == cents


@pytest.mark.parametrize(
    ("columns", "named", "expected"),
    [
        ({"Answer": 4.0, "solution": "2 + 2"}, (), ["4"]),
        ({"answer": math.nan, "target": ["a ", True]}, (), ["a", "true"]),
        ({"answer": "no", "gold": 0}, (("completion", "gold"),), ["0"]),
        ({"messages": conversation("q", "a")}, (), ["a"]),
        ({"messages": conversation("q")}, (), []),
    ],
)
def test_the_answer_is_found_as_data_spells_it(columns, named, expected):
    assert prompt_fields("", columns, Completion("q", "?"), Rules(columns=named))["answers"] == expected


@pytest.mark.parametrize("is_chat", [False, True])
def test_a_function_gets_what_trl_gives(base, is_chat):
    records, calls = questions(), []
    for number, record in enumerate(records):
        record["options"] = {"number": number} if number % 2 else None
        if is_chat:
            record["prompt"] = conversation(record["prompt"], system="Be brief.")

    def spy(**given):
        calls.append(given)
        given["log_metric"]("seven", 7)
        given["log_extra"]("sizes", list(map(len, given["completion_ids"])))
        return torch.rand(len(given["prompts"]))

    history = tuned(base, spy, records, steps=2, max_tokens=60, group_size=8).history
    stops, tokenizer = 0, tuning_jobs.TOKENIZER
    for given in calls:
        for index, prompt in enumerate(given["prompts"]):
            record, ids = records[int(given["answer"][index])], given["completion_ids"][index]
            assert (prompt, given["options"][index]) == (record["prompt"], record["options"])
            text = tokenizer.decode(ids)
            assert given["completions"][index] == (
                [{"role": "assistant", "content": text}] if is_chat else text
            )
            assert len(ids) == 60 or ids[-1] in tokenizer.stop_ids
            stops += ids[-1] in tokenizer.stop_ids
    assert stops and calls[-1]["trainer_state"].global_step == 2
    assert history[0]["logged/seven"] == 7 and "sizes" in history[-1]["val_replies"][0]


def test_a_parameter_finds_its_column_in_any_case_and_the_epoch_is_given(base):
    records = [{"Prompt": each["prompt"], "Answer": each["answer"], " Level": 3} for each in questions()]
    epochs = {}

    def spy(prompts, answer, trainer_state, level=None):
        assert [each.split()[0] for each in prompts] == answer and set(level) == {3}
        epochs[trainer_state.global_step] = trainer_state.epoch
        return list(range(len(prompts)))

    tuned(base, spy, records, steps=2)
    assert epochs == pytest.approx({0: 0, 1: 2 / 18, 2: 4 / 18})


def test_several_rewards_are_weighted_and_logged_each_by_itself(base):
    async def waits(completions):
        await asyncio.sleep(0)
        return np.arange(len(completions)) % 2

    def for_some(completions, value):
        return [value if index % 2 else None for index in range(len(completions))]

    rewards = [
        waits,
        functools.partial(for_some, value=3),
        think_format_reward,
        get_soft_overlong_punishment(12, 4),
        "regex:" + "^",
    ]
    chats = [{"prompt": conversation(each["prompt"])} for each in questions()]
    record = tuned(base, rewards, chats, steps=1, reward_weights=[2, -1, 1, 0, 10]).history[0]
    assert (record["reward/waits"], record["reward/for_some"], record["reward/regex"]) == (0.5, 3, 1)
    parts = [name for name in record if name.startswith("reward/")]
    assert parts[:2] == ["reward/waits", "reward/for_some"]
    assert record["reward/think_format_reward"] == 0 and record["reward"] == 2 * 0.5 - 1.5 + 10


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("exact_match", "there is no reward exact_match; did you mean exact-match\\?$"),
        ("json,exact-match", "spaces between several"),
        ("regex:(", "no regular expression"),
        ("regex", "needs its pattern"),
        ("mine.py", "needs the function's name"),
        ("other.py:vowels", "there is no file .*other.py"),
        ("mine.py:vowel", "has no function vowel.*vowels"),
        ("broken.py:f", r"broken.py failed as it was loaded: ModuleNotFoundError.*line 2"),
        (lambda completions, solution: [], "has a parameter solution.*answer"),
        (lambda completions: 1.0, "gave 1.0 for 2 replies"),
        (lambda completions: ["1"] * len(completions), "gave '1' on the records, line"),
        (lambda completions: [None] * len(completions), "every reward gave None"),
    ],
)
def test_a_reward_that_cannot_work_is_refused(base, tmp_path, monkeypatch, reward, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(VOWELS_FILE)
    (tmp_path / "broken.py").write_text("\nimport nothing_of_the_kind")
    with pytest.raises(Error, match=message):
        tuned(base, reward, out="run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("reward", "change", "options", "message"),
    [
        ("exact-match", {"answer": None}, {}, 'line 8, which has no "answer"'),
        ("exact-match", {"answer": " "}, {}, 'line 8, which has no "answer". Mend or remove that record$'),
        ("exact-match", {}, {"columns": {"completion": "gold"}}, "if its key has another name"),
        (vowels, {}, {"teacher": "tiny"}, "not both"),
        (vowels, {}, {"num_generations": 4}, "did you mean group_size"),
        ("final-number", {"answer": "many"}, {}, "line 8, which has no number in its answer, 'many'"),
        ("json", {"choices": ["x", "y"]}, {}, '"choices" is not used'),
        (vowels, {"prompt": " "}, {}, 'line 8: "prompt" is empty'),
        (vowels, {}, {"group_size": 1}, "at least 2"),
        (vowels, {}, {"accum": 2}, "raise prompts_per_step"),
        (vowels, {}, {"loss": "sft"}, 'no effect with loss="sft"'),
        (vowels, {}, {"max_tokens": 60_000}, "a reply of 60,000 would not fit"),
        (vowels, {}, {"reward_weights": [1, 2]}, "reward names 1, but reward_weights has 2"),
        ((), {}, {"loss": "grpo"}, "needs reward"),
    ],
)
def test_data_or_options_that_do_not_suit_are_refused(base, reward, change, options, message):
    records = questions()
    records[7] |= change
    with pytest.raises(Error, match=message):
        tuned(base, reward, records, **options)


def test_a_csvs_columns_have_the_types_that_datasets_gives_them(base, tmp_path):
    rows = [f"cat {n},{n},{n / 2},{n % 2 == 0},{n or 'none'},{n % 3 * 'x'},0{n}" for n in range(8)]
    (path := tmp_path / "questions.csv").write_text("\n".join(["prompt,n,half,even,word,note,code", *rows]))
    seen = {}

    def spy(prompts, n, half, even, word, note, code):
        seen.update(zip(prompts, zip(n, half, even, word, note, code, strict=True), strict=True))
        return list(range(len(prompts)))

    tuned(base, spy, path, steps=4, eval_batches=0, max_tokens=1)
    for row in datasets.Dataset.from_csv(str(path), cache_dir=str(tmp_path)):
        *ours, code = seen[row.pop("prompt")]
        assert repr(ours) == repr(list(row.values())[:-1]) and code == f"0{row['n']}"
