"""An export's README.md, as the Hugging Face hub shows it. It holds no example and no path."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ane_train.formats.exports.fine_tune import FineTune
from ane_train.formats.exports.kept_gain import Kept
from ane_train.formats.io.files import read_small_file
from ane_train.formats.io.folders import Folder
from ane_train.formats.manifest import Manifest
from ane_train.formats.sources import is_preset
from ane_train.model import Model
from ane_train.support.errors import Error
from ane_train.support.version import __version__

FILE_NAME = "README.md"
_BESIDE_A_README = "MODEL_CARD.md"

_LICENCE_KEYS = ("license", "license_name", "license_link")
# These options hold only numbers and fixed words.
_SETTINGS = (
    "loss quantize lora_rank lora_alpha lora_layers optimizer lr schedule warmup weight_decay epochs steps "
    "batch_size accum seq_len seed"
)
_FRONT_MATTER = re.compile(r"\A\s*---\r?\n(.*?)\r?\n---", re.DOTALL)
_HUB = "https://huggingface.co"


def file_name_in(folder: Path) -> str:
    """Gives another name where the folder has a README.md that no export wrote."""
    is_taken = os.path.lexists(folder / FILE_NAME) and FILE_NAME not in Manifest.read(folder).files
    return _BESIDE_A_README if is_taken else FILE_NAME


def heritage(fine_tune: FineTune) -> dict[str, str]:
    """Gives the base's hub id and licence under the card's keys, as far as they can be found."""
    if not (source := fine_tune.source) or is_preset(source) or fine_tune.settings.get("scratch"):
        return {}
    stated = _stated_by(source, fine_tune.revision)
    found = {key: value for key in _LICENCE_KEYS if isinstance(value := stated.get(key), str) and value}
    is_on_hub = not os.path.isabs(source)
    if not (link := found.pop("license_link", "")).startswith("https://") and link:
        link = f"{_HUB}/{source}/blob/main/{link}" if is_on_hub else ""
    # A folder has no name that others could look up, but an export names its own base.
    base = source if is_on_hub else stated.get("base_model")
    named = {"base_model": base if isinstance(base, str) and not os.path.isabs(base) else ""}
    return {key: value for key, value in (named | found | {"license_link": link}).items() if value}


def text(model: Model, fine_tune: FineTune, inherited: Mapping[str, str], format: str, kept: Kept) -> str:
    import yaml  # huggingface_hub needs it too

    library = {"hf": "mlx" if "bits" in kept.weights else "transformers", "llama2c": None}.get(format, format)
    metadata = {**inherited, "library_name": None if format == "llama2c-q8" else library}
    metadata["pipeline_tag"] = _task(model)
    header = yaml.safe_dump(
        {key: value for key, value in metadata.items() if value} | {"tags": ["ane_train"]}
    )
    base, licence = _base_name(fine_tune, inherited), inherited.get("license_name", inherited.get("license"))
    reader = ", for mlx-lm" if (format, library) == ("hf", "mlx") else ""
    about = {
        "Base": base,
        "Base's licence": licence or "not found; look it up before you share this model",
        "Architecture": f"{model.config.architecture.title}, {model.config.parameter_count():,} parameters",
        "Format": f"{format}, in {kept.weights}{reader}",
        **fine_tune.facts,
    }
    if base == "none":
        del about["Base's licence"]
    parts = [f"---\n{header}---", f"# {_title(base)}", f"Written by ane_train {__version__}.", _table(about)]
    if fine_tune.system_prompt:
        where = "The GGUF file has it as its default." if format == "gguf" else "Give it in each chat."
        parts.append(f"It was trained with a system prompt. {where}")
    if format == "peft" and model.towers and model.towers.tensors:
        parts.append(
            "Load it with `AutoPeftModelForCausalLM`, or onto a base from `AutoModelForImageTextToText`."
        )
    if kept.is_rounded:
        parts += ["## Rounding", f"In {kept.weights} this export {kept}."]
    if settings := _settings(model, fine_tune):
        parts += ["## Training", _table(settings)]
    return "\n\n".join(parts) + "\n"


def _stated_by(source: str, revision: str | None) -> dict[str, Any]:
    """Reads the metadata of the base's own card. A base that has none, or is out of reach, states nothing."""
    import yaml

    with suppress(Error, OSError, ValueError, RecursionError, yaml.YAMLError):
        found = _FRONT_MATTER.match(read_small_file(_card_of(source, revision)).decode("utf-8-sig"))
        if found and isinstance(stated := yaml.safe_load(found[1]), dict):
            return stated
    return {}


def _card_of(source: str, revision: str | None) -> Path:
    if os.path.isabs(source):
        return Path(source, FILE_NAME)
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(source, FILE_NAME, revision=revision)
    return Path(cached) if isinstance(cached, str) else Folder.on_hub(source, revision).fetch(FILE_NAME)


def _base_name(fine_tune: FineTune, inherited: Mapping[str, str]) -> str:
    if not (source := fine_tune.source):
        return "not known"
    if is_preset(source) or fine_tune.settings.get("scratch"):
        return "none"
    if not os.path.isabs(source):
        return source + (f", revision {fine_tune.revision[:12]}" if fine_tune.revision else "")
    return f"a model made from {name}" if (name := inherited.get("base_model")) else "a model on disk"


def _title(base: str) -> str:
    name = re.search(r"/([\w.-]+)", base)
    return f"A model made from {name[1]}" if name else "A model made with ane_train"


def _task(model: Model) -> str:
    if not (pooling := model.config.pooling):
        return "text-generation"
    return "sentence-similarity" if pooling.answer == "embedding" else "text-classification"


def _settings(model: Model, fine_tune: FineTune) -> dict[str, str]:
    settings = {name: fine_tune.settings.get(name) for name in _SETTINGS.split()}
    if adapter := model.adapter:
        targets = " ".join(model.config.adapted_projections(adapter.targets))
        settings |= {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha, "lora_targets": targets}
    return {
        f"`--{name.replace('_', '-')}`": f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in settings.items()
        if value not in (None, "auto", "none")
    }


def _table(rows: Mapping[str, str]) -> str:
    """Another's card may have any text as its licence, so a cell's markup is escaped."""
    cells = (re.sub(r"([\\|<\[])", r"\\\1", " ".join(value.split())) for value in rows.values())
    return "\n".join(["| | |", "|---|---|", *(f"| {a} | {b} |" for a, b in zip(rows, cells, strict=True))])
