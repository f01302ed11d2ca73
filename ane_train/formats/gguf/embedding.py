"""What a GGUF file says of an embedding model: its pooling, an encoder's settings, and its tokenizer."""

from __future__ import annotations

import base64
import json
from typing import Any

from ane_train.formats.gguf.served_chat import ServedChat
from ane_train.formats.gguf.vocabulary import (
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    Step,
    refusal,
    steps_of,
    unknown_step,
    vocabulary_settings,
)
from ane_train.model import ModelConfig
from ane_train.model.architectures.encoder import Encoder
from ane_train.model.architectures.settings import FULL, by_layer
from ane_train.support.errors import Error
from ane_train.tokenizer.scored_pieces import WORD_START
from ane_train.tokenizer.tokenizer import Tokenizer
from ane_train.tokenizer.whole_texts import encode_whole

_POOLING_TYPES = {"mean": 1, "first": 2, "last": 3}
_POOLING_ARCHITECTURES = ("bert", "modern-bert", "llama", "qwen2", "qwen3")
"""llama.cpp loads these with no output layer."""
_BERTS_NORMALIZER = {
    "type": "BertNormalizer",
    "clean_text": True,
    "handle_chinese_chars": True,
    "lowercase": True,
}
_ONE_SPACE = ({"Regex": " {2,}"}, " ")


def pooling_settings(config: ModelConfig, architecture: str) -> dict[str, Any]:
    """Gives the keys that a pooled head adds to those of llama.cpp's architecture, or raises an Error."""
    assert config.pooling
    if config.pooling.labels:
        raise Error(
            f"the format gguf is not implemented for a model that {config.pooling.job}; export with hf"
        )
    if architecture not in _POOLING_ARCHITECTURES:
        raise Error(
            f"the format gguf is not implemented for {config.architecture.title}'s vectors; export with hf"
        )
    settings: dict[str, Any] = {"pooling_type": _POOLING_TYPES[config.pooling.token]}
    if isinstance(family := config.architecture, Encoder):
        if not family.activation(config).startswith("gelu"):
            raise Error(
                f"llama.cpp's {family.title} has no other activation than GELU; export with the format hf"
            )
        settings |= {"attention.causal": False, "context_length": config.longest_text}
    return settings


def modernbert_settings(config: ModelConfig) -> dict[str, Any]:
    types = by_layer(config, "layer_types")
    period = [*types[1:], FULL].index(FULL) + 1
    if any((kind == FULL) != (index % period == 0) for index, kind in enumerate(types)):
        raise Error(
            "llama.cpp's ModernBERT has full attention only in every nth layer; export with the format hf"
        )
    if biased := [name for name in ("attention_bias", "mlp_bias", "norm_bias") if config.own[name]]:
        raise Error(f"llama.cpp's ModernBERT has no {biased[0]}; export with the format hf")
    return {
        "attention.sliding_window": config.own["local_attention"],
        "attention.sliding_window_pattern": period,
        "rope.freq_base_swa": float(config.own["local_rope_theta"]),
    }


def embedding_vocabulary(tokenizer: Tokenizer, config: ModelConfig) -> dict[str, Any]:
    """Gives the keys that follow `tokenizer.ggml`, with the special tokens at both ends of a text."""
    description, size = json.loads(tokenizer.backend.to_str()), config.vocab_size
    (whole,), bare = encode_whole(tokenizer, ["a"]), tokenizer.encode("a")
    starts, ends = tokenizer.start_ids, whole.ids[len(bare) :]
    if len(starts) > 1 or len(ends) > 1:
        raise refusal("it puts several tokens before or after each text")
    if (kind := description["model"]["type"]) == "WordPiece":
        if not (starts and ends):
            raise refusal("it does not put a token at each end of a text")
        settings = _wordpiece_settings(tokenizer, description, size)
    elif kind == "Unigram":
        settings = _unigram_settings(tokenizer, description, size)
    else:
        plain = _as_in_llama_cpp(tokenizer, description, ends).with_templates({})
        settings = vocabulary_settings(ServedChat(plain), size)
    settings |= {"add_bos_token": bool(starts), "add_eos_token": bool(ends)}
    settings |= {"bos_token_id": starts[0]} if starts else {}
    settings |= dict.fromkeys(("eos_token_id", "seperator_token_id"), ends[0]) if ends else {}  # Sic.
    types = config.network.stem.types
    return settings | ({"token_type_count": types.count} if types else {})


def _as_in_llama_cpp(tokenizer: Tokenizer, description: Step, ends: list[int]) -> Tokenizer:
    """Names the end token, and drops the rule for spaces before the mask, which no text to embed holds."""
    mask = tokenizer.special_tokens.get("mask_token")
    added = [
        each | {"lstrip": False} if each["content"] == mask else each for each in description["added_tokens"]
    ]
    files = {"tokenizer.json": json.dumps(description | {"added_tokens": added}).encode()}
    return Tokenizer(tokenizer.files | files).stopping_at(ends)


def _tokens_and_kinds(tokenizer: Tokenizer, size: int) -> tuple[list[str], list[int]]:
    if tokenizer.vocab_size > size:
        raise Error(f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {size:,}")
    tokens = [tokenizer.backend.id_to_token(index) for index in range(size)]
    kinds = [NORMAL if token else UNUSED for token in tokens]
    for index, text in tokenizer.added_tokens.items():
        kinds[index] = CONTROL if text in tokenizer.control_tokens else USER_DEFINED
    return [token or f"[PAD{index}]" for index, token in enumerate(tokens)], kinds


def _wordpiece_settings(tokenizer: Tokenizer, description: Step, size: int) -> dict[str, Any]:
    """llama.cpp marks the piece that begins a word, where BERT marks the others."""
    normalizer, model = description["normalizer"] or {}, description["model"]
    if not _BERTS_NORMALIZER.items() <= normalizer.items() or normalizer["strip_accents"] is False:
        raise refusal("it keeps capitals or accents, and llama.cpp's WordPiece drops both")
    if description["pre_tokenizer"] != {"type": "BertPreTokenizer"}:
        raise unknown_step("pre-tokenizer", description["pre_tokenizer"])
    (tokens, kinds), prefix = _tokens_and_kinds(tokenizer, size), model["continuing_subword_prefix"]
    for index, token in enumerate(tokens):
        if kinds[index] == NORMAL:
            tokens[index] = token.removeprefix(prefix) if token.startswith(prefix) else WORD_START + token
    named = {"unknown": model["unk_token"], "padding": tokenizer.special_tokens.get("pad_token")}
    named["mask"] = tokenizer.special_tokens.get("mask_token")
    ids = {
        f"{role}_token_id": model["vocab"][token] for role, token in named.items() if token in model["vocab"]
    }
    return {"model": "bert", "pre": "default", "tokens": tokens, "token_type": kinds, **ids}


def _unigram_settings(tokenizer: Tokenizer, description: Step, size: int) -> dict[str, Any]:
    model, settings = description["model"], dict[str, Any]()
    merges_spaces = marks_words = False
    for step in steps_of(description["normalizer"], "normalizers"):
        if step["type"] == "Precompiled":
            settings["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
        elif step["type"] == "Replace" and (step["pattern"], step["content"]) == _ONE_SPACE:
            merges_spaces = True
        else:
            raise unknown_step("normalizer", step)
    for step in steps_of(description["pre_tokenizer"], "pretokenizers"):
        if step["type"] == "WhitespaceSplit":
            merges_spaces = True
        elif step["type"] == "Metaspace" and (step["replacement"], step["prepend_scheme"]) == (
            WORD_START,
            "always",
        ):
            marks_words = True
        else:
            raise unknown_step("pre-tokenizer", step)
    if not marks_words or model["byte_fallback"] or model["unk_id"] is None:
        raise refusal("its Unigram model does not have SentencePiece's usual rules")
    tokens, kinds = _tokens_and_kinds(tokenizer, size)
    kinds[model["unk_id"]] = UNKNOWN
    scores = [float(score) for _, score in model["vocab"]]
    return settings | {
        "model": "t5",
        "pre": "default",
        "tokens": tokens,
        "token_type": kinds,
        "scores": scores + [0.0] * (size - len(scores)),
        "unknown_token_id": model["unk_id"],
        "add_space_prefix": True,
        "remove_extra_whitespaces": merges_spaces,
    }
