"""Reads records from Parquet, Arrow, Feather and ORC files, with pyarrow from the `datasets` extra."""

import importlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from ane_train.support.errors import Error, short_cause

BATCH_ROWS = 256


def from_extra(module: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise Error(f"{needed_for} needs the datasets extra: pip install datasets") from None


def read_table(path: Path, parquet: bool) -> Iterator[dict[str, Any]]:
    pyarrow = from_extra("pyarrow", f"reading {path}")
    try:
        with pyarrow.OSFile(str(path)) as file:
            if parquet:
                reader = from_extra("pyarrow.parquet", f"reading {path}")
                # Without a buffer, a whole group of rows is read at once, and that may be the whole file.
                table = reader.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield from rows_of(table.iter_batches(BATCH_ROWS, use_threads=False), table.schema_arrow)
            else:
                stream = pyarrow.ipc.open_stream(file)
                yield from rows_of(stream, stream.schema)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {short_cause(error)}") from None


def read_feather_or_orc(path: Path, orc: bool) -> Iterator[dict[str, Any]]:
    """Gives the file's rows, reading a batch or a stripe at a time."""
    pyarrow = from_extra("pyarrow", f"reading {path}")
    try:
        with pyarrow.OSFile(str(path)) as file:
            if orc:
                table = from_extra("pyarrow.orc", f"reading {path}").ORCFile(file)
                batches = map(table.read_stripe, range(table.nstripes))
            else:
                table = pyarrow.ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            yield from rows_of(batches, table.schema)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise Error(f"cannot read {path}: {short_cause(error)}") from None


def rows_of(batches: Iterable[Any], schema: Any) -> Iterator[dict[str, Any]]:
    """Gives the rows as the JSON that they were made from."""
    types = {field.name: field.type for field in schema}
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features = described.get("features", {})
    classes = {name: names for name in features if name in types and (names := _class_names(features[name]))}
    for batch in batches:
        for row in batch.to_pylist():
            labels = {name: _named(row[name], names) for name, names in classes.items()}
            yield {name: _plain(value, types[name]) for name, value in row.items()} | labels


def _class_names(feature: Any) -> dict[int, str]:
    """Gives the names of a column that holds a class, or a list of classes."""
    if not isinstance(feature, dict):
        return {}
    is_class = feature.get("_type") == "ClassLabel"
    return dict(enumerate(feature["names"])) if is_class else _class_names(feature.get("feature"))


def _named(value: Any, names: dict[int, str]) -> Any:
    return [_named(item, names) for item in value] if isinstance(value, list) else names.get(value)


def _plain(value: Any, kind: Any) -> Any:
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", "") == "arrow.json" else value
    kind = getattr(kind, "storage_type", kind)
    if isinstance(value, dict):
        # Arrow gives each object the keys of all the others, so one tool call would gain another's arguments.
        return {key: _plain(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {str(key): _plain(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, int | float | None) else str(value)
