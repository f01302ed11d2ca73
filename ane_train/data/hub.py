"""Data sets on the Hugging Face hub, named as OWNER/NAME, OWNER/NAME:CONFIG or OWNER/NAME:CONFIG:SPLIT."""

import logging
import os
import re
from pathlib import Path

from ane_train.data.arrow import from_extra
from ane_train.data.in_memory import save_splits
from ane_train.data.inputs import Input, Kind, Layout
from ane_train.data.named import short_cause
from ane_train.data.split_names import DATA_SUFFIXES
from ane_train.errors import Error

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([\w.-]+))?", re.ASCII)

logger = logging.getLogger("ane_train")


def is_hub_id(source: str) -> bool:
    """A mistyped path is not sent to the hub: it names a folder that is here, or a kind of file."""
    return (
        bool(_HUB_ID.fullmatch(source))
        and not os.path.exists(source.partition("/")[0])
        and Path(source).suffix.lower() not in DATA_SUFFIXES
    )


def fetch_splits(source: str) -> dict[str, list[Input]]:
    """The files of each split, in the `datasets` library's own cache."""
    match = _HUB_ID.fullmatch(source)
    assert match is not None
    name, config, wanted = match.groups()
    datasets = from_extra("datasets", f"{source} is no file or folder here, and a data set on the hub")
    logger.info("Opening the data set %s", source)
    try:
        splits = datasets.load_dataset(name, config or None)
    except Exception as error:  # Which classes these are depends on the library's readers and HTTP client.
        advice = f"; name one as in {name}:CONFIG" if "config name is missing" in str(error).lower() else ""
        raise Error(
            f"{source} is no file or folder here, and cannot be fetched from the Hugging Face hub: "
            f"{short_cause(error, lines=2 if advice else 1)}{advice}"
        ) from None
    if wanted and wanted not in splits:
        raise Error(f"{name} has no split named {wanted}; it has {', '.join(splits)}")
    inputs = {}
    for split in [wanted] if wanted else map(str, splits):
        paths = [Path(file["filename"]) for file in splits[split].cache_files]
        layout = Layout.ARROW if paths else Layout.JSON
        paths = paths or [save_splits({"records": splits[split]}) / "records.jsonl"]
        parts = [f", part {number}" if len(paths) > 1 else "" for number in range(1, len(paths) + 1)]
        inputs[split] = [
            Input(path, Kind.RECORDS, layout=layout, name=f"{name} ({split}{part})")
            for path, part in zip(paths, parts, strict=True)
        ]
    return inputs
