import gzip
import os
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from support.text_data import make_tokenizer, open_data, prose, targets_of, write_ids

from ane_train import Error


def text_of(dataset, batches):
    return dataset.tokenizer.decode(targets_of(batches), keep_special=True)


def test_a_folders_texts_join_in_order_without_its_other_files(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    (tmp_path / ".git").mkdir()
    contents = {"a.txt": "one", "b/night train.md": "two", "c": "three", "README.md": "no", ".git/HEAD": "no"}
    for name, content in (contents | {".DS_Store": "no", "d.png": "\0", "e.txt": ""}).items():
        (tmp_path / name).write_text(content)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    dataset = open_data(tmp_path, tokenizer=make_tokenizer("llama2"), training=False)
    assert text_of(dataset, dataset.all_batches(1)) == "one</s><s> two</s><s> three</s>"
    assert (
        "reading 3 files (a.txt, b/night train.md, c); not used: d.png (binary), e.txt (empty)" in caplog.text
    )


@pytest.mark.parametrize(
    ("train", "valid"),
    [
        ("train.bin", "val.bin"),
        ("web_train_000001.bin", "web_val_000000.bin"),
        ("train/0.bin", "Valid/0.bin"),
    ],
)
def test_train_and_valid_files_keep_their_roles(train, valid, tmp_path, caplog):
    for name, ids in ((train, range(100)), (valid, range(500, 550)), ("test.bin", range(900, 990))):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_ids(tmp_path / name, ids)
    (tmp_path / "prepare.py").write_text("print()")
    dataset = open_data(tmp_path)
    assert set(dataset.train_batch(0, 300).tokens.ravel()) == set(range(100))
    assert sorted(targets_of(dataset.validation_batches(1, 9))) == list(range(501, 550))
    assert "not used: prepare.py (not named as a split), test.bin (a test split)" in caplog.text


def test_sources_open_the_same_data_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my text.txt").write_text(prose(200), "utf-8")
    first = open_data("my text.txt")
    monkeypatch.chdir(tmp_path.parent)
    assert open_data(*first.sources, tokenizer=first.tokenizer).fingerprint == first.fingerprint


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.txt": b""}, "a.txt is empty"),
        ({"a.txt": b"\xef\xbb\xbf \r\n"}, "a.txt is empty"),
        ({"a.txt": b"a few words"}, "a.txt is too short"),
        ({"a.json": b"[]"}, "no example"),
        ({"a.jsonl.gz": gzip.compress(b"{}")}, "gzip"),
        ({"a.txt": "some words".encode("utf-16-le")}, "UTF-16 with no byte-order mark"),
        ({"a.dat": b"\1\0\2\0"}, r"ends in \.bin"),
        ({"a.txt": b"words", "b.bin": bytes(100)}, "with tokenizer"),
    ],
)
def test_unusable_files_are_refused(files, cause, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=cause):
        open_data(*(tmp_path / name for name in files))


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source, cause in [
        (tmp_path / "missing", "no such file"),
        ("", "no such file"),
        (tmp_path / "pipe", "is a pipe"),
        (tmp_path, "has no text"),
    ]:
        with pytest.raises(Error, match=cause):
            open_data(source)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Stands in for the hub. Set `.answer` to change what its first request does."""
    stand_in = SimpleNamespace(answer=lambda: SimpleNamespace(size=1000), downloads=[])

    def download(repository, filename, repo_type):
        assert (repository, repo_type) == ("roneneldan/TinyStories", "dataset")
        stand_in.downloads.append(filename)
        story = "the cat sings" if "train" in filename else "the dog sleeps"
        (tmp_path / filename).write_text(f"\n{story}\n<|endoftext|>\n" * 3000)
        return str(tmp_path / filename)

    def cached(repository, filename, repo_type):
        return str(tmp_path / filename) if filename in stand_in.downloads else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, timeout: stand_in.answer())
    return stand_in


def offline():
    raise ConnectionError("no route\nto the hub")


def test_each_story_is_a_document_in_the_models_own_tokens(hub):
    dataset = open_data("tinystories", tokenizer=make_tokenizer("llama2"), seq_len=100_000, training=False)
    (batch,) = dataset.all_batches(1)  # To score a data set is to score its validation split.
    assert text_of(dataset, [batch]).split("<s> ") == ["the dog sleeps</s>"] * 3000


def test_the_default_is_the_small_file_and_then_needs_no_network(hub, caplog):
    first = open_data()
    hub.answer = offline
    assert (first.sources, hub.downloads) == (("tinystories-small",), ["TinyStoriesV2-GPT4-valid.txt"])
    assert open_data(*first.sources).fingerprint == open_data().fingerprint == first.fingerprint
    assert not caplog.records


def test_offline_the_default_falls_back_says_so_and_stays_there(hub, caplog):
    online, hub.answer = hub.answer, offline
    dataset = open_data()
    assert caplog.messages == [
        "Cannot fetch TinyStories (no route); training on Python's language reference instead."
    ]
    assert dataset.sources == ("python-docs",)
    assert "assert_stmt" in text_of(dataset, dataset.all_batches(64))
    hub.answer = online
    assert open_data(*dataset.sources, tokenizer=dataset.tokenizer).fingerprint == dataset.fingerprint
    assert not hub.downloads


@pytest.mark.parametrize("name", ["tinystories", "tinystories-small"])
def test_a_named_source_never_falls_back(hub, name):
    hub.answer = offline
    with pytest.raises(Error, match=r"cannot fetch TinyStories.*no route"):
        open_data(name)


def test_a_hub_that_never_answers_is_given_up(hub, monkeypatch):
    monkeypatch.setattr("ane_train.data.records.hub.ANSWER_SECONDS", 0.05)
    release = threading.Event()
    hub.answer = release.wait
    try:
        with pytest.raises(Error, match="no answer"):
            open_data("tinystories")
    finally:
        release.set()
    assert not hub.downloads


def test_a_test_split_is_never_trained_on_unannounced(tmp_path, caplog):
    train, test = (
        write_ids(tmp_path / "web_train.bin", [1] * 99),
        write_ids(tmp_path / "web_test.bin", [2] * 99),
    )
    assert open_data(tmp_path).used_token_ids().tolist() == [1]
    assert "not used: web_test.bin" in caplog.text
    named = open_data(train, test)
    assert (set(named.train_batch(0, 9).tokens.ravel()), named.summary.validation_files) == (
        {1},
        (test.name,),
    )


def test_a_failed_download_keeps_its_cause(hub, monkeypatch):
    def fail(*_, **__):
        raise OSError(f"Cannot reach https://hub.invalid/{'long/' * 40}a.txt: offline mode is enabled")

    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail)
    with pytest.raises(Error, match=r"Cannot reach hub\.invalid: offline mode is enabled"):
        open_data("tinystories")
