"""A tokenizer as GGUF's keys.

llama.cpp does not read a tokenizer's rules: it has a few built in, and the file names one. So the rules
in tokenizer.json are compared with those, and a tokenizer that matches none is refused.
"""

import json
from typing import Any

import tokenizers

from ane_train.formats.gguf.served_chat import ServedChat
from ane_train.support.allowances import stop_unless_allowed
from ane_train.support.errors import Error
from ane_train.tokenizer.scored_pieces import BYTE_PIECES, NEVER_MERGED, WORD_START, WORDS, scores_from_merges
from ane_train.tokenizer.tokenizer import Tokenizer

Step = dict[str, Any]  # one normalizer or pre-tokenizer of tokenizer.json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_KEEP_SPACES_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")

# The patterns that cut text into words, as the models that brought them spell them in tokenizer.json.
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_SIGNS, _SIGNS_AND_SLASH = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_LLAMA3 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", _DIGITS, _SIGNS, _SPACES])
_QWEN2 = "|".join([_SUFFIX, _LEAD + r"\p{L}+", _DIGIT, _SIGNS, _SPACES])
_QWEN35 = "|".join([_SUFFIX, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_GPT4O = "|".join([*(f"{word}{_SUFFIX}?" for word in _CASED_WORDS), _DIGITS, _SIGNS_AND_SLASH, _SPACES])
_TEKKEN = "|".join([*_CASED_WORDS, _DIGIT, _SIGNS_AND_SLASH, _SPACES])

# llama.cpp's name for each sequence of patterns, with `ignore_merges` off or on.
_BYTE_LEVEL_RULES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_GPT4O,), False): "gpt-4o",
    ((_TEKKEN,), True): "tekken",
}


def vocabulary_settings(chat: ServedChat, vocab_size: int) -> dict[str, Any]:
    """Gives the keys that follow `tokenizer.ggml`, for a model with `vocab_size` rows."""
    tokenizer, backend = chat.tokenizer, chat.tokenizer.backend
    description = json.loads(backend.to_str())
    model = description["model"]
    if model["type"] != "BPE":
        raise refusal(f"it is a {model['type']} model, not BPE")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise refusal(f"it sets {key}")
    if not tokenizer.has_only_added_tokens_from(vocab_size):
        raise Error(f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {vocab_size:,}")
    normalizers = steps_of(description["normalizer"], "normalizers")
    splitters = steps_of(description["pre_tokenizer"], "pretokenizers")

    tokens = [backend.id_to_token(index) or "" for index in range(vocab_size)]
    kinds = [NORMAL if token else UNUSED for token in tokens]
    for added in description["added_tokens"]:
        # Gemma adds its runs of spaces, which llama.cpp would print unconverted if they were marked.
        if added["id"] < vocab_size and added["content"].strip(WORD_START):
            kinds[added["id"]] = CONTROL if added["special"] else USER_DEFINED
    _check_added_tokens(tokenizer, description)

    if any(step["type"] == "ByteLevel" for step in splitters):
        settings = _byte_level_settings(model, normalizers, splitters)
    else:
        settings = _sentencepiece_settings(chat, model, normalizers, splitters)
        _check_scores_suffice(backend, [t for t, kind in zip(tokens, kinds, strict=True) if kind == NORMAL])
        scores = scores_from_merges(model["merges"])
        settings["scores"] = [scores.get(token, NEVER_MERGED) for token in tokens]
        for piece in BYTE_PIECES:
            kinds[model["vocab"][piece]] = BYTE
        if (unknown := model["vocab"].get(model["unk_token"])) is not None:
            kinds[unknown], settings["unknown_token_id"] = UNKNOWN, unknown
    texts = [token or f"[PAD{index}]" for index, token in enumerate(tokens)]
    settings |= {"tokens": texts, "token_type": kinds, "add_bos_token": chat.adds_start}
    return settings | _special_ids(tokenizer, vocab_size)


def has_qwen2s_rules(backend: tokenizers.Tokenizer) -> bool:
    """Says whether a tokenizer cuts text into words as Qwen2's does."""
    splitters = steps_of(json.loads(backend.to_str())["pre_tokenizer"], "pretokenizers")
    return [step.get("pattern") for step in splitters] == [{"Regex": _QWEN2}, None]


def strips_as_phi3(tokenizer: Tokenizer) -> bool:
    """Says whether its added tokens drop white space just as llama.cpp's do in a file that is named phi-3."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    if not {*_KEEP_SPACES_IN_PHI3, "</s>"} <= {token.content for token in added}:
        return False
    return all(
        not token.lstrip and token.rstrip != (token.content in _KEEP_SPACES_IN_PHI3) for token in added
    )


def cut_words_alike(first: str, second: str) -> bool:
    """Says whether two of llama.cpp's rules cut text into the same words."""
    patterns = {name: each for (each, _), name in _BYTE_LEVEL_RULES.items()}
    return patterns.get(first, first) == patterns.get(second, second)


def refusal(cause: str) -> Error:
    return Error(
        f"llama.cpp cannot reproduce this tokenizer, and would give the model other tokens: {cause}; "
        "export with the format hf"
    )


def unknown_step(kind: str, step: Step) -> Error:
    return refusal(f"it has the {kind} {json.dumps(step, ensure_ascii=False):.160}")


def _differs(difference: str) -> None:
    stop_unless_allowed("other-tokens", f"llama.cpp tokenises some text differently: {difference}")


def steps_of(step: Step | None, children: str) -> list[Step]:
    if step and step["type"] == "Sequence":
        return [leaf for child in step[children] for leaf in steps_of(child, children)]
    return [step] if step else []


def _byte_level_settings(model: Step, normalizers: list[Step], splitters: list[Step]) -> dict[str, Any]:
    for step in normalizers:
        if step["type"] != "NFC":  # which changes nothing in text as keyboards type it
            raise unknown_step("normalizer", step)
    *cuts, last = splitters
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise unknown_step("pre-tokenizer", last)
    patterns = (*map(_pattern_of, cuts), *([_GPT2] if last["use_regex"] else []))
    name = _BYTE_LEVEL_RULES.get((patterns, model["ignore_merges"]))
    if name is None:
        raise refusal(
            f"it has no rule that cuts words by {' and '.join(patterns) or 'nothing':.300} "
            f"with ignore_merges {'on' if model['ignore_merges'] else 'off'}"
        )
    if name in ("gpt-4o", "tekken"):
        _differs(
            "it cuts words at combining marks, as in Hindi and Thai, and knows capitals only from A to Z"
        )
    # llama.cpp demands a merge, so a vocabulary with none gets one of characters that spell no byte.
    merges = [" ".join(pair) for pair in model["merges"] or [(WORD_START, WORD_START)]]
    return {"model": "gpt2", "pre": name, "merges": merges}


def _pattern_of(step: Step) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return _DIGIT
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return pattern
        # Keeping only the matches is the same for a pattern that matches everything.
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
            pattern != _DIGIT
        ):
            return pattern
    raise unknown_step("pre-tokenizer", step)


def _sentencepiece_settings(
    chat: ServedChat, model: Step, normalizers: list[Step], splitters: list[Step]
) -> dict[str, Any]:
    if not model["byte_fallback"] or not all(piece in model["vocab"] for piece in BYTE_PIECES):
        raise refusal("it is not byte-level, and has no tokens for bytes to fall back on")
    if model["ignore_merges"]:
        raise refusal("it sets ignore_merges")
    marks_spaces = adds_prefix = cuts_words = False
    for step in normalizers:
        if step == {"type": "Prepend", "prepend": WORD_START} and not adds_prefix:
            adds_prefix = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START}:
            marks_spaces = True
        else:
            raise unknown_step("normalizer", step)
    for step in splitters:
        if step["type"] == "Metaspace" and step["replacement"] == WORD_START:
            if step["prepend_scheme"] != "never" and not adds_prefix and not chat.spaces_only_the_start:
                after = " and after each special token" if step["prepend_scheme"] == "first" else ""
                _differs(
                    f"it adds a space before a text that starts with one{after}, and this tokenizer does not"
                )
                adds_prefix = True
            marks_spaces, cuts_words = True, cuts_words or step["split"]
        elif step.get("pattern") == {"Regex": WORDS} and step["behavior"] == "Isolated":
            cuts_words = True
        elif not (marks_spaces and step.get("pattern") == {"String": " "} and not step["invert"]):
            raise unknown_step("pre-tokenizer", step)  # Gemma's cut at spaces finds none left
    if not marks_spaces:
        raise refusal(f"it is not byte-level, and does not spell a space as {WORD_START}")
    if cuts_words:
        split = chat.tokenizer.backend.pre_tokenizer.pre_tokenize_str
        for token in model["vocab"]:
            if WORD_START in token[1:] and len(split(token)) > 1:
                raise refusal(f"it cuts text into words, and its token {token!r:.40} spans two")
    return {"model": "llama", "pre": "default", "add_space_prefix": adds_prefix}


def _check_scores_suffice(backend: tokenizers.Tokenizer, tokens: list[str]) -> None:
    """Refuses a vocabulary that llama.cpp would split differently.

    Here llama.cpp joins any two neighbours that spell a token, whether or not a merge lists them.
    """
    for token in tokens:
        parts = [part.value for part in backend.model.tokenize(token)]
        if len(parts) == 2 and "".join(parts) == token:
            raise refusal(f"no merge joins {parts[0]!r:.40} and {parts[1]!r:.40}, though they spell a token")


def _check_added_tokens(tokenizer: Tokenizer, description: dict[str, Any]) -> None:
    """Checks that the added tokens suit llama.cpp, which finds one by its text alone."""
    stripping = []
    for added in description["added_tokens"]:
        text, normalizer = added["content"], tokenizer.backend.normalizer
        if added["single_word"]:
            raise refusal(f"its token {text!r:.40} counts only as a single word")
        if added["normalized"] and normalizer and normalizer.normalize_str(text) != text:
            raise refusal(f"its token {text!r:.40} is matched after normalising")
        if added["lstrip"] or added["rstrip"]:
            stripping.append(text)
    if not stripping or strips_as_phi3(tokenizer):
        return
    cause = f"this tokenizer drops the white space beside its token {stripping[0]!r:.40}"
    if tokenizer.has_chat_template:
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
        text = tokenizer.data_template.render(chat, open_reply=True)
        unflagged = [added | {"lstrip": False, "rstrip": False} for added in description["added_tokens"]]
        plain = tokenizers.Tokenizer.from_str(json.dumps(description | {"added_tokens": unflagged}))
        if plain.encode(text, add_special_tokens=False).ids != tokenizer.encode(text, start=False):
            raise refusal(f"{cause}, which changes every chat")
    _differs(cause)


def _special_ids(tokenizer: Tokenizer, vocab_size: int) -> dict[str, Any]:
    """Gives the keys for the special tokens.

    llama.cpp assumes a start and an end token where the file names none, so both are always named.
    """
    if len(tokenizer.start_ids) > 1:
        raise refusal(f"it starts each text with {len(tokenizer.start_ids)} tokens")
    # Templates print the first as eos_token.
    stops = sorted(tokenizer.stop_ids, key=lambda token: (token != tokenizer.end_id, -token))
    if not stops:
        raise Error("llama.cpp needs a token to stop at; name it as eos_token in tokenizer_config.json")
    named_start = tokenizer.backend.token_to_id(tokenizer.special_tokens.get("bos_token", ""))
    start = next(token for token in [*tokenizer.start_ids, named_start, stops[0]] if token is not None)
    if (largest := max(start, *stops)) >= vocab_size:
        raise Error(f"the tokenizer's start or stop token {largest:,} is beyond the model's {vocab_size:,}")
    if len(stops) > len(_STOP_KEYS):
        unnamed = ", ".join(
            tokenizer.decode([token], keep_special=True) for token in stops[len(_STOP_KEYS) :]
        )
        stop_unless_allowed(
            "other-tokens",
            f"a GGUF file names three stop tokens, so llama.cpp may not stop at {unnamed}; Ollama will",
        )
    return dict(zip(_STOP_KEYS, stops, strict=False)) | {
        "eos_token_ids": stops,  # Ollama's key
        "bos_token_id": start,
        "add_eos_token": False,
    }
