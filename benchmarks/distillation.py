"""Distils a model on 60 short chats, in each direction, on the data's replies and on the student's own.

Each job is also scored on replies that the student writes to prompts that it has not seen.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, Final

from tasks import Chat, splits

import ane_train

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
CHATS, NEW_PROMPTS, REPLY_TOKENS = 60, 16, 32
DIRECTIONS: Final = ("forward", "reverse")
JOBS: dict[str, dict[str, Any]] = {
    **{each: {"divergence": each} for each in DIRECTIONS},
    **{
        f"on-policy-{each}": {"divergence": each, "on_policy": 1, "max_tokens": REPLY_TOKENS}
        for each in DIRECTIONS
    },
}


def measure(name: str, student: str, options: dict[str, Any], chats: Sequence[Chat]) -> dict[str, Any]:
    """`chats` stand in for made-up ones."""
    chats = list(chats) or splits("extraction", CHATS + NEW_PROMPTS)["train"]
    if len(chats) < CHATS + NEW_PROMPTS:
        raise ane_train.Error(f"this suite needs {CHATS + NEW_PROMPTS} chats in --data")
    common: dict[str, Any] = options | {"teacher": TEACHER}
    start = time.process_time()
    model = ane_train.finetune(student, chats[:CHATS], eval_every=0, sample_tokens=0, **common | JOBS[name])
    result = {
        "name": name,
        "cpu_s": time.process_time() - start,
        "steps": model.report["step"],
        "held_out": [model.report["initial_val_loss"], model.report["val_loss"]],
    }
    common |= {"on_policy": 1, "max_tokens": REPLY_TOKENS}
    new = chats[CHATS : CHATS + NEW_PROMPTS]
    own = {each: ane_train.evaluate(model, new, divergence=each, **common)["loss"] for each in DIRECTIONS}
    return result | {"own_replies": own}


def line(result: dict[str, Any]) -> str:
    (before, after), own = result["held_out"], result["own_replies"]
    return (
        f"{result['name']}: held-out KL from {before:.3f} to {after:.3f} in {result['steps']} steps and "
        f"{result['cpu_s']:.0f} s of CPU; on its own replies, forward {own['forward']:.3f} and reverse "
        f"{own['reverse']:.3f}"
    )
