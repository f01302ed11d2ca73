"""The files beside a model that describe its tokenizer, chat template and stop tokens."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ane_train.errors import Error
from ane_train.formats import sentencepiece
from ane_train.formats.files import as_utf8, json_bytes, parse_object, read_object, read_small_file, reading
from ane_train.formats.folders import Folder

TOKENIZER = "tokenizer.json"
SENTENCEPIECE = "tokenizer.model"
_SETTINGS = "tokenizer_config.json"
_GENERATION = "generation_config.json"
_COMPANIONS = (_SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", _GENERATION)
FILE_NAMES = (TOKENIZER, SENTENCEPIECE, *_COMPANIONS)

_ROLES = ("bos_token", "eos_token", "pad_token")
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>"),
}


def read_files(folder: Folder, tokenizer: str | None = None) -> dict[str, bytes]:
    """The folder's tokenizer files, or none. `tokenizer` names the one file to take the vocabulary from."""
    chosen = (
        [tokenizer] if tokenizer else [file for file in (TOKENIZER, SENTENCEPIECE) if file in folder.files]
    )
    if not chosen:
        if "vocab.json" in folder.files:
            logging.getLogger("ane_train").warning(
                "%s is not read; make a tokenizer.json with transformers' "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
                folder.place("vocab.json"),
            )
        return {}
    files: dict[str, bytes] = {}
    for file in chosen:
        with reading(folder.place(file)):
            content = read_small_file(folder.fetch(file))
            if not file.endswith(".model"):
                files[TOKENIZER] = checked_tokenizer(content)
            else:
                files = files or sentencepiece.convert(content)
                files[SENTENCEPIECE] = content  # llama.cpp's converter reads it
    for file in _COMPANIONS:
        if file in folder.files:
            with reading(folder.place(file)):
                files[file] = as_utf8(read_small_file(folder.fetch(file)))
                if file.endswith(".json"):
                    parse_object(files[file])
    if _GENERATION not in files and "config.json" in folder.files:
        with reading(folder.place("config.json")):
            settings = read_object(folder.fetch("config.json"))
        if ids := {
            f"{role}_id": settings[f"{role}_id"] for role in _ROLES if settings.get(f"{role}_id") is not None
        }:
            files[_GENERATION] = json_bytes(ids)
    return files


def checked_tokenizer(content: bytes) -> bytes:
    _check_merge_prefixes(parse_object(content).get("model"))
    content = as_utf8(content)
    load_tokenizer({TOKENIZER: content})
    return content


def _check_merge_prefixes(model: object) -> None:
    """The library cuts this prefix off unchecked, and a cut inside a character can end the process."""
    if not isinstance(model, dict) or not isinstance(model.get("merges"), list):
        return
    prefix = model.get("continuing_subword_prefix")
    for index, merge in enumerate(model["merges"] if prefix else []):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if not (isinstance(pair, list) and pair and str(pair[-1]).startswith(str(prefix))):
            raise Error(f"not a usable tokenizer: merge {index} lacks the continuing_subword_prefix")


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_buffer(files[TOKENIZER])
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library has no error class, and its panics are no Exception
        raise Error(f"not a usable tokenizer: {error}") from error


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name in FILE_NAMES:
        if name in files:
            (folder / name).write_bytes(files[name])
    if TOKENIZER in files:
        settings = _settings(files)
        if _SETTINGS not in files or settings != parse_object(files[_SETTINGS]):
            (folder / _SETTINGS).write_bytes(json_bytes(settings))


def warn_unless_qwen2(files: Mapping[str, bytes]) -> None:
    if TOKENIZER in files and not str(_settings(files)["tokenizer_class"]).startswith("Qwen2"):
        logging.getLogger("ane_train").warning(
            "AutoTokenizer applies Qwen2's own rules to any Qwen2 folder. To get this tokenizer's ids, "
            "load it with transformers.PreTrainedTokenizerFast.from_pretrained(folder)."
        )


def _settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    if _SETTINGS in files:
        settings = parse_object(files[_SETTINGS])
    else:
        added = {token.content for token in load_tokenizer(files).get_added_tokens_decoder().values()}
        settings = {
            role: token for role, usual in _USUAL_TOKENS.items() for token in usual[::-1] if token in added
        }
    # With no class, transformers takes the architecture's own, which overrides tokenizer.json's rules.
    settings.setdefault("tokenizer_class", "PreTrainedTokenizerFast")
    return settings


def special_token_ids(files: Mapping[str, bytes]) -> dict[str, Any]:
    """For config.json. An unknown id is null, or transformers would assume Llama 2's."""
    ids: dict[str, Any] = {f"{role}_id": None for role in _ROLES}
    if TOKENIZER in files:
        tokenizer, settings = load_tokenizer(files), _settings(files)
        for role in ("bos_token", "eos_token"):
            token = settings.get(role)
            token = token.get("content") if isinstance(token, dict) else token
            ids[f"{role}_id"] = tokenizer.token_to_id(token) if isinstance(token, str) else None
    if _GENERATION in files:
        generation = parse_object(files[_GENERATION])
        # The padding id stays null: transformers freezes that row of the embedding, and we train it.
        ids |= {key: generation[key] for key in ("bos_token_id", "eos_token_id") if key in generation}
    return ids
