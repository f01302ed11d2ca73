"""What the tokenizer of a model with a pooled head must spell out: its special tokens, and its padding."""

from __future__ import annotations

from collections.abc import Mapping

from ane_train.formats.hf.tokenizer import TOKENIZER, completed, load_tokenizer
from ane_train.formats.io.files import json_bytes, parse_object
from ane_train.model import ModelConfig
from ane_train.model.architectures.encoder import Encoder
from ane_train.tokenizer.tokenizer import Tokenizer

_SETTINGS = "tokenizer_config.json"


def with_implied_settings(files: Mapping[str, bytes], config: ModelConfig) -> dict[str, bytes]:
    """Writes down what an encoder's class of tokenizer assumes, so that no other file needs that class."""
    if not isinstance(config.architecture, Encoder):
        return dict(files)
    settings = parse_object(files.get("special_tokens_map.json", b"{}")) | parse_object(
        files.get(_SETTINGS, b"{}")
    )
    backend, types = load_tokenizer(files), config.network.stem.types
    implied: dict[str, object] = {
        role: token
        for role, token in config.architecture.special_tokens.items()
        if role not in settings and backend.token_to_id(token) is not None
    }
    type_ids = ["token_type_ids"] if types and types.count > 1 else []
    implied["model_input_names"] = ["input_ids", *type_ids, "attention_mask"]
    return {**files, _SETTINGS: json_bytes(implied | parse_object(files.get(_SETTINGS, b"{}")))}


def with_padding_token(files: Mapping[str, bytes], config: ModelConfig) -> dict[str, bytes]:
    """Lets transformers run several texts at once, and find the last token of each.

    A decoder's classifier skips that token at a text's end, so it must not be one that ends every text.
    """
    if TOKENIZER not in files or not config.network.is_causal:
        return dict(files)
    assert config.pooling
    tokenizer = Tokenizer(files := completed(files))
    last = tokenizer.backend.encode("a").ids[-1] if config.pooling.labels else None
    named = (tokenizer.special_tokens.get(role) for role in ("pad_token", "eos_token"))
    choices = (each for each in (*named, *tokenizer.control_tokens) if each in tokenizer.control_tokens)
    padding = next((each for each in choices if each and tokenizer.control_tokens[each] != last), None)
    settings = parse_object(files[_SETTINGS]) | {"padding_side": "right"}
    return {**files, _SETTINGS: json_bytes(settings | ({"pad_token": padding} if padding else {}))}


def padding_id(files: Mapping[str, bytes]) -> int | None:
    if TOKENIZER not in files:
        return None
    tokenizer = Tokenizer(dict(files))
    return tokenizer.control_tokens.get(tokenizer.special_tokens.get("pad_token", ""))
