import re
from pathlib import Path

from support import tuning_jobs
from support.rewards import questions, tuned

EXAMPLE = Path(__file__).parents[2] / "examples" / "reward.py"


def test_the_examples_rewards_work_as_its_command_names_them(tmp_path):
    names = [f"{EXAMPLE}:{name}" for name in re.findall(r"reward\.py:(\w+)", EXAMPLE.read_text())]
    records = [each | {"word": "E"} for each in questions()]
    record = tuned(tuning_jobs.save_base(tmp_path / "base"), names, records, steps=1).history[0]
    assert 0.5 < record["reward/brief"] < 1 and record["reward/has_word"] > 0
