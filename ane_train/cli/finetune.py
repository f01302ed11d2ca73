"""`ane-train finetune`"""

from __future__ import annotations

import argparse

from ane_train.cli import train
from ane_train.runs.settings import settling
from ane_train.runs.settings.settling import Command

DESCRIPTION = """\
Teach a pretrained model your examples. Only --model and --data are needed,
because the other settings are chosen to suit the data.

  ane-train finetune --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --data chats.jsonl --out run
"""
DEFAULTS = {
    "data": "",
    "pack": "on",
    "epochs": f"{settling.EPOCHS:g}",
    "steps": "from --epochs",
    **dict.fromkeys(("seq_len", "batch_size"), "chosen to suit the data"),
    "lora_rank": str(settling.RANK),
    "sample_tokens": str(settling.SAMPLE_TOKENS),
    **dict.fromkeys(("lr", "warmup", "accum", "eval_every", "save_every"), "chosen to suit the run"),
}
"""What the help says in place of the defaults of `train`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model SOURCE --data PATH [options]"
    parser.description = DESCRIPTION + train.TERMS
    train.add_training_flags(parser, DEFAULTS)


def run(arguments: argparse.Namespace) -> int:
    return train.run(arguments, Command.FINETUNE)
