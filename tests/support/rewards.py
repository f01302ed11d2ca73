"""A small chat model, prompts for it, and a reward that it can learn in a few steps."""

import random

from support import tuning_jobs

import ane_train

SETTINGS = {
    "device": "emulator",
    "max_tokens": 12,
    "sample_tokens": 0,
    "prompts_per_step": 2,
    "group_size": 4,
}
VOWELS_FILE = """
def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / 12 for text in completions]
"""


def vowels(completions, **_):
    return [sum(map(text.count, "aeiou")) / 12 for text in completions]


def questions(count=20):
    pick = random.Random(0)
    return [{"prompt": f"{n} {tuning_jobs.words(pick, 4)}", "answer": str(n)} for n in range(count)]


def tuned(base, reward=vowels, data=None, **options):
    keywords = SETTINGS | {"steps": 4, "quiet": True} | options
    return ane_train.finetune(base, questions() if data is None else data, reward=reward, **keywords)
