"""Two rewards, written as they would be for TRL. Each gets lists, and gives a number for each reply.

With records such as {"prompt": "Describe a fox in one sentence.", "word": "fox"}:

    ane-train finetune --model HuggingFaceTB/SmolLM2-135M-Instruct --data prompts.jsonl \\
        --reward examples/reward.py:brief examples/reward.py:has_word
"""

from typing import Any

WORDS = 12


def brief(completions: list[str], **_: Any) -> list[float]:
    """Gives more the nearer a reply is to twelve words, so that even poor replies differ."""
    return [WORDS / (WORDS + abs(len(reply.split()) - WORDS)) for reply in completions]


def has_word(completions: list[str], word: list[str], **_: Any) -> list[float]:
    """Reads the data's column `word`, which has an entry for each reply."""
    return [float(own.lower() in reply.lower()) for reply, own in zip(completions, word, strict=True)]
