"""The files in which sentence-transformers says how a model's tokens become one vector for a text."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import normalizers

from ane_train.formats.hf.tokenizer import TOKENIZER, load_tokenizer
from ane_train.formats.io.files import (
    json_bytes,
    parse_json,
    parse_object,
    read_object,
    read_small_file,
    reading,
)
from ane_train.formats.io.folders import Folder
from ane_train.model import ModelConfig
from ane_train.model.pooling import PooledToken, Pooling
from ane_train.support.errors import Error
from ane_train.tokenizer.tokenizer import Tokenizer
from ane_train.tokenizer.whole_texts import PROMPTS_FILE, READING_FILE, TextRules

MODULES = "modules.json"

_POOLING, _NORMALIZE = "1_Pooling", "2_Normalize"
_TOKENS: dict[str, PooledToken] = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
"""Every version reads these switches, so they are the ones that are written."""


def read_pooling(folder: Folder) -> Pooling | None:
    """Gives the pooling that the folder's modules describe, or None if the model keeps its own head."""
    if MODULES not in folder.files:
        return None
    with reading(folder.place(MODULES)):
        kinds, paths = _read_modules(folder)
        if kinds in (
            ["Transformer"],
            ["Transformer", "LogitScore"],
        ):  # The second scores a written yes or no.
            return None
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]) or paths[0]:
            raise Error(
                f"the modules {', '.join(kinds):.200} are not implemented, and without them the vectors "
                "would differ. Those that are: this folder's Transformer, a Pooling, and then any Normalize"
            )
    folder.open_subfolder(paths[1])
    with reading(folder.place(file := f"{paths[1]}/config.json")):
        settings = read_object(folder.fetch(file))
        token = _pooled_token(settings)
        if not settings.get("include_prompt", True):
            raise Error("pooling that leaves the prompt out (include_prompt) is not implemented")
    with reading(folder.place(PROMPTS_FILE)):
        if PROMPTS_FILE in folder.files and read_object(folder.fetch(PROMPTS_FILE)).get("truncate_dim"):
            raise Error("truncate_dim is not implemented; without it the model gives its whole vectors")
    return Pooling(token, normalize=len(kinds) == 3)


def with_text_rules(tokenizer_files: Mapping[str, bytes], folder: Folder) -> dict[str, bytes]:
    """Adds the files with the prompts and the longest text, which then go wherever the tokenizer's go."""
    files = dict(tokenizer_files)
    for file in (PROMPTS_FILE, READING_FILE):
        if file in folder.files:
            with reading(folder.place(file)):
                files[file] = json_bytes(read_object(folder.fetch(file)))
    if parse_object(files.get(READING_FILE, b"{}")).get("do_lower_case"):
        backend = load_tokenizer(files)
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )
        files[TOKENIZER] = backend.to_str().encode()
    return files


def write_files(config: ModelConfig, tokenizer_files: Mapping[str, bytes], folder: Path) -> None:
    """Writes the files with which SentenceTransformer gives an embedding model's vectors."""
    assert config.pooling
    modules = {"Transformer": "", "Pooling": _POOLING} | (
        {"Normalize": _NORMALIZE} if config.pooling.normalize else {}
    )
    switches = {key: _TOKENS.get(mode) == config.pooling.token for key, mode in _OLDER_KEYS.items()}
    contents: dict[str, Any] = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(modules.items())
        ],
        f"{_POOLING}/config.json": {"word_embedding_dimension": config.hidden_size, **switches},
    }
    if tokenizer_files:
        rules = TextRules.of(Tokenizer(dict(tokenizer_files)))
        similarity = parse_object(tokenizer_files.get(PROMPTS_FILE, b"{}")).get("similarity_fn_name")
        contents[READING_FILE] = {"max_seq_length": rules.longest_in(config.longest_text)}
        contents[PROMPTS_FILE] = {
            "prompts": dict(rules.prompts),
            "default_prompt_name": rules.default_prompt_name,
            "similarity_fn_name": similarity or "cosine",
        }
    (folder / _POOLING).mkdir()
    for file, content in contents.items():
        (folder / file).write_bytes(json_bytes(content))


def _read_modules(folder: Folder) -> tuple[list[str], list[str]]:
    """Gives the class and the subfolder of each module. Another package's class keeps its whole name."""
    modules = parse_json(read_small_file(folder.fetch(MODULES)))
    if not isinstance(modules, list) or not modules or not all(isinstance(each, dict) for each in modules):
        raise Error("must hold a list of modules")
    classes, paths = ([str(each.get(key, "")) for each in modules] for key in ("type", "path"))
    if outside := [path for path in paths if "/" in path or path.startswith(".")]:
        raise Error(f"the path {outside[0]!r:.80} is not the name of a subfolder")
    return [
        each.rpartition(".")[2] if each.startswith("sentence_transformers.") else each for each in classes
    ], paths


def _pooled_token(settings: dict[str, Any]) -> PooledToken:
    modes = settings.get("pooling_mode") or [mode for key, mode in _OLDER_KEYS.items() if settings.get(key)]
    mode = " and ".join(map(str, modes)) if isinstance(modes, list) else str(modes)
    if mode and mode not in _TOKENS:
        raise Error(f"pooling by {mode:.80} is not implemented; the kinds that are: {', '.join(_TOKENS)}")
    return _TOKENS[mode or "mean"]
