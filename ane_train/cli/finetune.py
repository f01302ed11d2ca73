"""`ane-train finetune`"""

from __future__ import annotations

import argparse

from ane_train.cli import train
from ane_train.cli.flags import add_option_flags
from ane_train.runs import finetuning

DEFAULTS = {
    "data": "none; it is needed",
    "pack": "on",
    "epochs": f"{finetuning.EPOCHS:g}",
    "steps": "from --epochs",
    "seq_len": "from the data",
    "batch_size": "from the data",
    "lora_rank": str(finetuning.RANK),
    "sample_tokens": str(finetuning.SAMPLE_TOKENS),
    **dict.fromkeys(("lr", "warmup", "accum", "eval_every", "save_every"), "scaled to the run"),
}
"""What the help says in place of the defaults of `train`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of options; flags win over it")
    add_option_flags(parser, defaults=DEFAULTS)


def run(arguments: argparse.Namespace) -> int:
    return train.run(arguments, finetuning.COMMAND)
