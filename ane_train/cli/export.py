"""`ane-train export`"""

from __future__ import annotations

import argparse
import os

from ane_train import formats
from ane_train.cli.terminal import one_line, say
from ane_train.errors import Error
from ane_train.formats import run_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="RUN", help="a run folder, one of its checkpoints, or any other model"
    )
    parser.add_argument("--to", required=True, metavar="FOLDER", help="where to write it")
    parser.add_argument(
        "--format",
        choices=formats.EXPORT_FORMATS,
        default="hf",
        help="hf, the default, is a transformers folder with any adapter merged",
    )


def run(arguments: argparse.Namespace) -> int:
    if run_folder.is_run_folder(os.path.expanduser(arguments.to)):
        raise Error(f"{arguments.to} holds a run; export to a folder of its own")
    formats.export(formats.load(arguments.source), arguments.to, arguments.format)
    say(one_line(f"wrote {arguments.to} in the format {arguments.format}"))
    return 0
