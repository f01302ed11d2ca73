"""The files beside a model that describe its tokenizer, chat template and stop tokens."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import tokenizers

from ane_train.formats.hf import tokenizer_class
from ane_train.formats.io.files import (
    as_utf8,
    json_bytes,
    parse_object,
    read_object,
    read_small_file,
    reading,
    without_paths,
)
from ane_train.formats.io.folders import Folder
from ane_train.support.errors import Error
from ane_train.tokenizer import sentencepiece
from ane_train.tokenizer.tokenizer import Tokenizer

TOKENIZER = "tokenizer.json"
SENTENCEPIECE = sentencepiece.FILE_NAME
_SETTINGS = "tokenizer_config.json"
_GENERATION = "generation_config.json"
_TEMPLATE = "chat_template.jinja"
_TEMPLATES = "additional_chat_templates"
_PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")  # of models that also take images
# The settings are downloaded last, so a cached snapshot that has them has the others too.
_COMPANIONS = ("special_tokens_map.json", "added_tokens.json", _TEMPLATE, _GENERATION, _SETTINGS)
FILE_PATTERNS = (TOKENIZER, SENTENCEPIECE, f"{_TEMPLATES}/*.jinja", *_COMPANIONS)

_ROLES = ("bos_token", "eos_token", "pad_token")
_HOLDS_IDS = re.compile("_id$|_ids$|suppress_tokens|sequence_bias")  # among the generation settings' keys
_USUAL_TOKENS = {
    "bos_token": ("<s>", "<|begin_of_text|>"),
    "eos_token": ("</s>", "<|end_of_text|>", "<|endoftext|>", "<eos>"),
}


def read_files(folder: Folder, tokenizer: str | None = None) -> dict[str, bytes]:
    """Gives the folder's tokenizer files, or none.

    `tokenizer` names the one file to take the vocabulary from.
    """
    chosen = (
        [tokenizer] if tokenizer else [file for file in (TOKENIZER, SENTENCEPIECE) if file in folder.files]
    )
    if not chosen:
        for file in folder.files & {"vocab.json", "vocab.txt"}:
            logging.getLogger("ane_train").warning(
                "%s is not read; make a tokenizer.json with transformers' "
                "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)",
                folder.place(file),
            )
        return {}
    files: dict[str, bytes] = {}
    for file in chosen:
        with reading(folder.place(file)):
            content = read_small_file(folder.fetch(file))
            if not file.endswith(".model"):
                files[TOKENIZER] = checked_tokenizer(content)
            else:
                files = (files or sentencepiece.convert(content)) | {SENTENCEPIECE: content}
    with reading(folder.place(_SETTINGS)):
        folder.confirm_if_absent(_SETTINGS)
    templates = sorted(filter(_is_exported, folder.open_subfolder(_TEMPLATES)))
    for file in (*templates, *_PROCESSOR_TEMPLATES, *_COMPANIONS):
        if file in folder.files:
            with reading(folder.place(file)):
                files[file] = as_utf8(read_small_file(folder.fetch(file)))
                if file.endswith(".json"):
                    parse_object(files[file])
    _adopt_processor_template(files, folder)
    if _GENERATION not in files and "config.json" in folder.files:
        with reading(folder.place("config.json")):
            settings = read_object(folder.fetch("config.json"))
        if ids := {
            f"{role}_id": settings[f"{role}_id"] for role in _ROLES if settings.get(f"{role}_id") is not None
        }:
            files[_GENERATION] = json_bytes(ids)
    return files


def _adopt_processor_template(files: dict[str, bytes], folder: Folder) -> None:
    """Takes the processor's files out of `files`, and keeps their template if the tokenizer has none."""
    processors = {file: parse_object(files.pop(file)) for file in _PROCESSOR_TEMPLATES if file in files}
    if _TEMPLATE in files or parse_object(files.get(_SETTINGS, b"{}")).get("chat_template"):
        return
    for file, settings in processors.items():
        if template := settings.get("chat_template"):
            if not isinstance(template, str):
                raise Error(f"{folder.place(file)}: chat_template must be text")
            files[_TEMPLATE] = template.encode(errors="replace")
            return


def with_generation_settings(
    files: Mapping[str, bytes], model_files: Mapping[str, bytes]
) -> dict[str, bytes]:
    """Adds to replacement tokenizer files the model's generation settings that they leave open."""
    if _GENERATION not in model_files:
        return dict(files)
    own = parse_object(files[_GENERATION]) if _GENERATION in files else {}
    inherited = parse_object(model_files[_GENERATION])
    if not keeps_ids(files, model_files):
        inherited = {key: value for key, value in inherited.items() if not _HOLDS_IDS.search(key)}
    return dict(files) if inherited | own == own else {**files, _GENERATION: json_bytes(inherited | own)}


def keeps_ids(files: Mapping[str, bytes], model_files: Mapping[str, bytes]) -> bool:
    try:
        return Tokenizer(dict(files)).keeps_ids_of(Tokenizer(dict(model_files)))
    except Error:  # A model's own may be replaced because it is unreadable.
        return False


def checked_tokenizer(content: bytes) -> bytes:
    """Gives a tokenizer.json in UTF-8, once the library has shown that it can load it."""
    _check_merge_prefixes(parse_object(content).get("model"))
    content = as_utf8(content)
    load_tokenizer({TOKENIZER: content})
    return content


def _check_merge_prefixes(model: object) -> None:
    """Refuses a merge whose second part lacks the subword prefix.

    The library cuts this prefix off unchecked, and a cut inside a character can end the process.
    """
    if not isinstance(model, dict) or not isinstance(model.get("merges"), list):
        return
    prefix = model.get("continuing_subword_prefix")
    for index, merge in enumerate(model["merges"] if prefix else []):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        if not (isinstance(pair, list) and pair and str(pair[-1]).startswith(str(prefix))):
            raise Error(f"not a usable tokenizer: merge {index} lacks the continuing_subword_prefix")


def load_tokenizer(files: Mapping[str, bytes]) -> Any:
    try:
        return tokenizers.Tokenizer.from_buffer(files[TOKENIZER])
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # the library has no error class, and its panics are no Exception
        raise Error(f"not a usable tokenizer: {error}") from error


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Writes the files so that transformers and mlx-lm give the ids of training."""
    for name, content in _with_start_token(_with_plain_class(completed(files))).items():
        if _is_exported(name):
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)


def _with_plain_class(files: dict[str, bytes]) -> dict[str, bytes]:
    if TOKENIZER not in files:
        return files
    settings = parse_object(files[_SETTINGS])
    if settings["tokenizer_class"] == tokenizer_class.PLAIN and "auto_map" not in settings:
        return files
    tokenizer = Tokenizer(files)
    return files | {
        _SETTINGS: json_bytes(tokenizer_class.plain_settings(settings, tokenizer)),
        TOKENIZER: tokenizer_class.with_rules_of_training(tokenizer, load_tokenizer(files))
        or files[TOKENIZER],
    }


def _with_start_token(files: dict[str, bytes]) -> dict[str, bytes]:
    """Makes tokenizer.json add the start token that the model needs, unless a chat template writes it."""
    if TOKENIZER not in files:
        return files
    tokenizer = Tokenizer(files)
    if tokenizer.has_chat_template or tokenizer.start_ids == tokenizer.declared_start_ids:
        return files
    stored, (start_id,) = load_tokenizer(files), tokenizer.start_ids
    start = stored.id_to_token(start_id)
    stored.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{start} $A", pair=f"{start} $A {start}:1 $B:1", special_tokens=[(start, start_id)]
    )
    return files | {TOKENIZER: stored.to_str().encode()}


def _is_exported(name: str) -> bool:
    path = PurePosixPath(name)
    is_template = path.parts[:-1] == (_TEMPLATES,) and path.suffix == ".jinja" and path.name[0] != "."
    return is_template or name in (TOKENIZER, SENTENCEPIECE, *_COMPANIONS)


def completed(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Spells out in the files what other programs need: the tokenizer's class, and every stop token."""
    files = dict(files)
    if TOKENIZER not in files:
        return files
    settings = _settings(files)
    if _SETTINGS not in files or settings != parse_object(files[_SETTINGS]):
        files[_SETTINGS] = json_bytes(settings)
    tokenizer = Tokenizer(files)
    return tokenizer.stopping_at(tokenizer.stop_ids).files


def generation_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    return parse_object(files[_GENERATION]) if _GENERATION in files else {}


def _settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    if _SETTINGS in files:
        settings = without_paths(parse_object(files[_SETTINGS]))
    else:
        added = {token.content for token in load_tokenizer(files).get_added_tokens_decoder().values()}
        settings = {
            role: token for role, usual in _USUAL_TOKENS.items() for token in usual[::-1] if token in added
        }
    if "tokenizer_class" in settings:
        return settings
    # With no class, transformers takes the architecture's own, which overrides tokenizer.json's rules. That
    # class would also have named the start and end tokens, as GPT-2's does.
    return _tokens_of_generation(files) | settings | {"tokenizer_class": tokenizer_class.PLAIN}


def _tokens_of_generation(files: Mapping[str, bytes]) -> dict[str, str]:
    """Gives the start and end tokens that the generation settings have by their ids."""
    added, generation = load_tokenizer(files).get_added_tokens_decoder(), generation_settings(files)
    tokens = {}
    for role in ("bos_token", "eos_token"):
        ids = generation.get(f"{role}_id")
        first = ids[0] if isinstance(ids, list) and ids else ids
        if type(first) is int and first in added:
            tokens[role] = added[first].content
    return tokens


def sampling_settings(files: Mapping[str, bytes]) -> dict[str, float]:
    """Gives the generation settings that llama.cpp and Ollama have too."""
    generation, settings = generation_settings(files), {}
    for key in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty"):
        if (value := generation.get(key)) is None:
            continue
        if type(value) not in (int, float) or not -1 <= value < 2**31:
            raise Error(f"{_GENERATION}: {key} cannot be {value!r:.40}")
        settings[key] = int(value) if key == "top_k" else float(value)
    return settings | ({"temperature": 0.0} if generation.get("do_sample") is False else {})


def special_token_ids(files: Mapping[str, bytes]) -> dict[str, Any]:
    """Gives the token ids of config.json. An unknown one is null, or transformers would assume Llama 2's."""
    ids: dict[str, Any] = {f"{role}_id": None for role in _ROLES}
    if TOKENIZER in files:
        tokenizer, settings = load_tokenizer(files), _settings(files)
        for role in ("bos_token", "eos_token"):
            token = settings.get(role)
            token = token.get("content") if isinstance(token, dict) else token
            ids[f"{role}_id"] = tokenizer.token_to_id(token) if isinstance(token, str) else None
    generation = generation_settings(files)
    # The padding id stays null: transformers freezes that row of the embedding, and we train it.
    return ids | {key: generation[key] for key in ("bos_token_id", "eos_token_id") if key in generation}
