"""llama.cpp gives our ids, or the export is refused."""

import json
import random

import pytest
from support.checkpoints import CORPUS, sample_texts, tokenizer_bin, train_sentencepiece
from support.export_models import WORLD_TEXT, as_files, byte_level_files, small_model, split_by
from support.gguf_programs import llama_ids
from support.real_data import real_file
from tokenizers import pre_tokenizers

from ane_train import Error, formats
from ane_train.data import Tokenizer
from ane_train.data.tokens.bpe import train_tokenizer
from ane_train.support.allowances import allowing

# As the models' own tokenizer.json files spell them.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = GPT4O.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
SMOLLM = pre_tokenizers.Sequence(
    [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
)

REAL_TEXT = "Juliet " + WORLD_TEXT + CORPUS[:4000] + "".join(sample_texts(20))
# Every kind of character beside every other, with special tokens among them.
PIECES = [*WORLD_TEXT, "'s", "'LL", "e\u0301", "हिन्दी", "\u00a0", "   ", "<|im_end|>", "</s>"]
SHUFFLED_TEXT = "".join(random.Random(0).choices(PIECES, k=4000))


def exported(files, folder):
    formats.export(small_model(files, Tokenizer(files).vocab_size + 3), folder, "gguf")
    return folder


def assert_same_ids(files, folder, text=REAL_TEXT + SHUFFLED_TEXT):
    assert llama_ids(exported(files, folder), text) == Tokenizer(files).encode(text)


def changed(files, change):
    description = json.loads(files["tokenizer.json"])
    change(description)
    return files | as_files(tokenizer=description)


def sentencepiece_files(folder, **settings):
    (folder / "own.model").write_bytes(train_sentencepiece(**settings))
    return formats.read_tokenizer(folder / "own.model")


@pytest.mark.parametrize(
    ("pre_tokenizer", "settings"),
    [
        pytest.param(None, {}, id="gpt2"),
        pytest.param(SMOLLM, {}, id="smollm2"),
        pytest.param(split_by(LLAMA3), {"ignore_merges": True, "start": True, "template": None}, id="llama3"),
        pytest.param(split_by(LLAMA3, behavior="removed", invert=True), {}, id="phi4"),
        pytest.param(split_by(QWEN2), {}, id="qwen2"),
        pytest.param(split_by(QWEN35), {}, id="qwen3.5"),
    ],
)
def test_byte_level_rules(pre_tokenizer, settings, tmp_path, caplog):
    files = byte_level_files(pre_tokenizer, 900, **settings)

    def add_unreachable_word(description):
        description["model"]["vocab"]["Juliet"] = 900
        description["normalizer"] = None

    assert_same_ids(changed(files, add_unreachable_word), tmp_path)
    assert not caplog.text


@pytest.mark.parametrize(("pattern", "settings"), [(GPT4O, {}), (TEKKEN, {"ignore_merges": True})])
def test_rules_that_llama_cpp_approximates_need_allowing(pattern, settings, tmp_path):
    files = byte_level_files(split_by(pattern), 900, **settings)
    with pytest.raises(Error, match=r'combining marks.* allow="other-tokens"'):
        exported(files, tmp_path)
    with allowing("other-tokens"):
        assert_same_ids(files, tmp_path, REAL_TEXT)


def test_a_fourth_stop_token_needs_allowing(tmp_path):
    files = byte_level_files() | as_files(generation_config={"eos_token_id": [0, 1, 2, 3]})
    with pytest.raises(Error, match=r'may not stop at <\|im_start\|>.* allow="other-tokens"'):
        exported(files, tmp_path)


@pytest.mark.parametrize("size", [259, 600])
def test_a_tokenizer_trained_here(size, tmp_path):
    assert_same_ids(train_tokenizer([REAL_TEXT], size, chat=True).files, tmp_path)


@pytest.mark.parametrize("settings", [{}, {"add_dummy_prefix": False}, {"split_by_whitespace": False}])
def test_sentencepiece_models(settings, tmp_path, caplog):
    assert_same_ids(sentencepiece_files(tmp_path, **settings), tmp_path / "out")
    assert not caplog.text


@pytest.mark.parametrize("name", ["llama2-tokenizer.model", "llama2-tokenizer.bin", "own.bin"])
def test_llama_2s_kind_of_tokenizer(name, tmp_path):
    (tmp_path / "own.bin").write_bytes(tokenizer_bin(train_sentencepiece()))
    path = tmp_path / name if name == "own.bin" else real_file(name)
    assert_same_ids(formats.read_tokenizer(path), tmp_path / "out")


def test_gemmas_rules(tmp_path, caplog):
    def as_gemma(description):
        description["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        cut = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
        description["pre_tokenizer"] = cut
        for text, index in [("▁▁", description["model"]["vocab"]["▁▁"]), ("\n\n", 512)]:
            plain = {"id": index, "content": text, "special": False}
            description["added_tokens"].append(description["added_tokens"][0] | plain)

    assert_same_ids(changed(sentencepiece_files(tmp_path), as_gemma), tmp_path / "out")
    assert not caplog.text


def test_transformers_llama_tokenizer_differs_only_after_special_tokens(tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "eos_token": "</s>"}
    files = sentencepiece_files(tmp_path) | as_files(tokenizer_config=settings)
    with pytest.raises(Error, match=r'after each special token.* allow="other-tokens"'):
        exported(files, tmp_path / "out")
    with allowing("other-tokens"):
        assert_same_ids(files, tmp_path / "out", REAL_TEXT)
    assert llama_ids(tmp_path / "out", "a</s>b") != Tokenizer(files).encode("a</s>b")


def test_the_models_name_does_not_change_the_rules(tmp_path):
    assert_same_ids(byte_level_files(), tmp_path / "my-Phi-3", "<|im_end|>\n a")


def set_first_added(**flags):
    return lambda description: description["added_tokens"][2].update(flags)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda d: d.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda d: d["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda d: d["pre_tokenizer"].update(use_regex=False), "cuts words by nothing"),
        (lambda d: d.update(pre_tokenizer=json.loads(split_by(r"\w+").__getstate__())), r"by \\w\+"),
        (lambda d: d.update(pre_tokenizer={"type": "Whitespace"}), "not byte-level"),
        (lambda d: d["model"].update(ignore_merges=True), "ignore_merges on"),
        (lambda d: d["model"].update(dropout=0.1), "dropout"),
        (lambda d: d["model"].update(type="WordLevel", unk_token="a"), "WordLevel"),
        (set_first_added(single_word=True), "single word"),
        (set_first_added(rstrip=True), "changes every chat"),
    ],
)
def test_other_byte_level_rules_are_refused(change, cause, tmp_path):
    with pytest.raises(Error, match=f"llama.cpp cannot reproduce this tokenizer.*{cause}"):
        exported(changed(byte_level_files(), change), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def drop_merges_of_th(description):
    description["model"]["merges"].remove(["▁t", "h"])


def cut_at_every_space(description):
    description["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "never"}


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"remove_extra_whitespaces": True}, dict, "normalizer"),
        ({"byte_fallback": False}, dict, "no tokens for bytes"),
        ({}, drop_merges_of_th, "no merge joins '▁t' and 'h'"),
        ({}, cut_at_every_space, "spans two"),
        ({}, set_first_added(normalized=True), "after normalising"),
    ],
)
def test_other_sentencepiece_rules_are_refused(settings, change, cause, tmp_path):
    with pytest.raises(Error, match=f"llama.cpp cannot reproduce this tokenizer.*{cause}"):
        exported(changed(sentencepiece_files(tmp_path, **settings), change), tmp_path / "out")


def test_a_tokenizer_needs_an_end_token_and_a_row_for_each_token(tmp_path):
    with pytest.raises(Error, match="needs a token to stop at"):
        exported(byte_level_files() | as_files(tokenizer_config={}), tmp_path)
    with pytest.raises(Error, match="320 tokens, and the model only 300"):
        formats.export(small_model(byte_level_files(), 300), tmp_path, "gguf")
