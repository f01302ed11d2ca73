from dataclasses import replace

import pytest
import transformers
from sentencepiece import SentencePieceProcessor
from support.checkpoints import CORPUS, RunCTokenizer, sample_texts, tokenizer_bin, train_sentencepiece
from support.export_models import byte_level_files
from support.real_data import real_file
from support.runs import small_model
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from ane_train import Error, Model, formats
from ane_train.model import PRESETS
from ane_train.support.allowances import allowing


@pytest.fixture(scope="module", params=["small", "llama2"])
def pair(request, tmp_path_factory):
    """One tokenizer as a SentencePiece model and in llama2.c's format."""
    if request.param == "llama2":
        path = real_file("llama2-tokenizer.model")
    else:
        path = tmp_path_factory.mktemp("pair") / "small.model"
        path.write_bytes(train_sentencepiece())
        path.with_suffix(".bin").write_bytes(tokenizer_bin(path.read_bytes()))
    return path, path.with_suffix(".bin")


def converted(path):
    return Tokenizer.from_buffer(formats.read_tokenizer(path)["tokenizer.json"])


def exported(tokenizer, vocab_size, folder, format):
    model = Model.random(replace(PRESETS["tiny"], num_hidden_layers=1, vocab_size=vocab_size))
    model.tokenizer_files = formats.read_tokenizer(tokenizer)
    formats.export(model, folder, format)
    return folder


def test_conversions_give_the_ids_of_the_originals(pair):
    processor, run_c = SentencePieceProcessor(str(pair[0])), RunCTokenizer(pair[1].read_bytes())
    from_model, from_bin = map(converted, pair)
    for text in sample_texts():
        assert from_model.encode(text).ids == [1, *processor.encode(text)], text
        assert from_bin.encode(text).ids == run_c.encode(text), text
        assert from_bin.decode(run_c.encode(text)) == text


@pytest.mark.parametrize(
    "settings",
    [
        {"remove_extra_whitespaces": True},
        {"add_dummy_prefix": False},
        {"split_by_whitespace": False},
        {"byte_fallback": False},
    ],
)
def test_sentencepiece_settings_are_followed(settings, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**settings))
    processor, tokenizer = SentencePieceProcessor(str(tmp_path / "tokenizer.model")), converted(tmp_path)
    for text in sample_texts():
        assert tokenizer.encode(text).ids == [1, *processor.encode(text)], text


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"model_type": "unigram"}, "model_type"),
        ({"normalization_rule_name": "nmt_nfkc"}, "nmt_nfkc"),
        ({"user_defined_symbols": ["<fill>"]}, "<fill>"),
    ],
)
def test_other_sentencepiece_settings_are_refused(settings, named, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**settings))
    with pytest.raises(Error, match=f"tokenizer.model: .*{named}"):
        formats.read_tokenizer(tmp_path)


def test_an_exported_tokenizer_bin_encodes_alike(pair, tmp_path, caplog):
    original = RunCTokenizer(pair[1].read_bytes())
    size = len(original.pieces)
    ours = RunCTokenizer((exported(pair[0], size + 5, tmp_path, "llama2c") / "tokenizer.bin").read_bytes())
    assert ours.pieces[:size] == original.pieces and len(ours.pieces) == size + 5
    assert [ours.encode(text) for text in sample_texts()] == [
        original.encode(text) for text in sample_texts()
    ]
    assert not caplog.text


def test_transformers_reads_a_converted_tokenizer(pair, tmp_path):
    run_c = RunCTokenizer(pair[1].read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        exported(pair[1], len(run_c.pieces), tmp_path, "hf")
    )
    assert [tokenizer.encode(text) for text in sample_texts(10)] == [
        run_c.encode(t) for t in sample_texts(10)
    ]


@pytest.mark.parametrize(
    ("pair", "kind", "name"),
    [
        ("llama2", 0, "llama2.model"),
        ("small", 0, "tokenizer.model.v3"),
        ("small", 1, "own.bin"),
        ("llama2", 1, "own.bin"),
    ],
    indirect=["pair"],
)
def test_an_export_holds_a_sentencepiece_model_whatever_the_file_was_called(kind, name, pair, tmp_path):
    (tmp_path / name).write_bytes(pair[kind].read_bytes())
    original = SentencePieceProcessor(str(pair[0]))
    folder = exported(tmp_path / name, original.vocab_size(), tmp_path / "out", "hf")
    kept = SentencePieceProcessor(str(folder / "tokenizer.model"))
    texts = ["Juliet", *sample_texts()]
    assert kept.encode(texts) == original.encode(texts)
    for ask in ("id_to_piece", "get_score", "is_control", "is_unknown", "is_byte"):
        ids = list(range(original.vocab_size()))
        assert getattr(kept, ask)(ids) == getattr(original, ask)(ids)


def test_a_byte_level_tokenizer_is_exported_for_printing_if_allowed(tmp_path, caplog):
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([CORPUS], 400, show_progress=False)
    tokenizer.save(str(tmp_path / "own.json"))
    with pytest.raises(Error, match='allow="other-tokens"'):
        exported(tmp_path / "own.json", 512, tmp_path / "out", "llama2c")
    with allowing("other-tokens"):
        folder = exported(tmp_path / "own.json", 512, tmp_path / "out", "llama2c")
    pieces = RunCTokenizer((folder / "tokenizer.bin").read_bytes()).pieces
    for text in sample_texts(5):
        assert b"".join(pieces[index] for index in tokenizer.encode(text).ids).decode() == text
    assert "not a Llama 2-style tokenizer" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.bin", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.bin", b"\5\0\0\0\0\0\0\0\5\0\0\0<un", "token 0, at byte 4, is cut short"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        ("tokenizer.json", b'{"model": {},\n}', "line 2"),
        ("tokenizer.json", b'{"model": {}}', "not a usable tokenizer"),
        ("tokenizer.json", b'{"model": {"continuing_subword_prefix": "x", "merges": ["a b"]}}', "merge 0"),
        ("vocab.json", b'{"a": 0}', "not a usable tokenizer"),
    ],
)
def test_a_bad_file_is_explained(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=f"{name}: .*{message}"):
        formats.read_tokenizer(tmp_path / name)


def test_an_export_names_the_tokens_that_gpt2s_class_would_have(tmp_path):
    files = byte_level_files() | {
        "tokenizer_config.json": b'{"model_max_length": 1024}',
        "generation_config.json": b'{"bos_token_id": 0, "eos_token_id": 0}',
    }
    model = small_model()
    model.tokenizer_files = files
    model.save(tmp_path)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert exported.bos_token == exported.eos_token == "<|endoftext|>"
    assert exported("a b").input_ids == Tokenizer.from_buffer(files["tokenizer.json"]).encode("a b").ids
