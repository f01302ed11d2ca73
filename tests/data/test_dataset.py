import numpy as np
import pytest
from support.text_data import STYLES, make_tokenizer, open_data, prose, targets_of, write_ids, write_jsonl

from ane_train import Error
from ane_train.data.records.token_files import TokenFile
from ane_train.data.rows.shuffle import shuffled


def counting(tmp_path, size, **options):
    """Each id is its own position."""
    return open_data(write_ids(tmp_path / "a.bin", range(size)), vocab_size=size, **options)


def numbered(tmp_path, count, **options):
    records = [{"prompt": "n=", "completion": f"{number};"} for number in range(count)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    return open_data(path, tokenizer=make_tokenizer(chat_template=None), **options)


def numbers_in(dataset, batches):
    return [int(number) for number in dataset.tokenizer.decode(targets_of(batches)).split(";")[:-1]]


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(count):
    assert sorted(shuffled(index, count, 5) for index in range(count)) == list(range(count))


def test_a_shuffle_leaves_no_order():
    order = np.array([shuffled(index, 2000, 5) for index in range(2000)])
    assert abs(np.corrcoef(order, np.arange(2000))[0, 1]) < 0.1
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.1


def test_a_batch_depends_on_seed_and_row_numbers_alone(tmp_path):
    whole = counting(tmp_path, 1000).train_batch(0, 90)
    assert (whole.tokens.dtype, whole.tokens.shape, whole.mask) == (np.int32, (90, 33), None)
    assert (np.diff(whole.tokens) == 1).all()
    np.testing.assert_array_equal(counting(tmp_path, 1000).train_batch(50, 7).tokens, whole.tokens[50:57])
    assert (counting(tmp_path, 1000, seed=2).train_batch(0, 90).tokens != whole.tokens).any()


@pytest.mark.parametrize("size", [100, 200, 333, 700, 1500, 10_000])
def test_an_epoch_is_one_pass_over_the_stream_to_within_a_row(size, tmp_path):
    dataset = counting(tmp_path, size)
    first, tokens = dataset.train_batch(0, dataset.steps_for(1, 1)), dataset.summary.training_size
    assert len(np.unique(first.tokens)) == tokens
    assert first.targets < len(np.unique(first.tokens[:, 1:])) + 32


def test_later_epochs_move_the_rows(tmp_path):
    dataset = counting(tmp_path, 10_000)
    rows = dataset.rows_per_epoch
    epochs = [dataset.train_batch(epoch * rows, rows).tokens for epoch in range(4)]
    assert len({frozenset(epoch[:, 0]) for epoch in epochs}) == 4
    assert all(len(np.unique(epoch)) >= 9000 - 17 * 16 for epoch in epochs)  # Half a row in each span.


@pytest.mark.parametrize("size", [35, 36, 65, 66, 100, 321, 5000])
def test_training_and_validation_windows_never_overlap(size, tmp_path):
    dataset = counting(tmp_path, size)
    trained = (batch := dataset.train_batch(0, 20 * dataset.rows_per_epoch)).tokens
    held = list(dataset.validation_batches(2, 1000))
    seen, unseen = set(trained.ravel()), {token for batch in held for token in batch.tokens.ravel()}
    assert sorted([*seen, *unseen]) == list(range(size))
    assert len(unseen) == size // 10
    assert (np.diff(trained) == 1)[batch.full_mask].all()


def test_the_held_out_data_depends_on_neither_batch_size_nor_seed(tmp_path):
    for make in (
        lambda seed: counting(tmp_path, 5000, seed=seed),
        lambda seed: numbered(tmp_path, 70, seed=seed),
    ):
        assert targets_of(make(1).validation_batches(1, 100)) == targets_of(
            make(2).validation_batches(5, 100)
        )
        assert [len(batch.tokens) for batch in make(1).validation_batches(2, 3)] == [2, 2, 2]


def test_data_too_small_to_split_trains_with_a_notice(tmp_path, caplog):
    for dataset in (counting(tmp_path, 19, seq_len=16), numbered(tmp_path, 1)):
        assert list(dataset.validation_batches(1, 10)) == []
        assert targets_of([dataset.train_batch(5, 2)])
    assert caplog.text.count("no validation loss") == 2


def test_evaluation_takes_each_target_once_even_from_less_than_a_row(tmp_path):
    for size in (2, 33, 34, 1000):
        assert targets_of(counting(tmp_path, size, training=False).all_batches(3)) == list(range(1, size))
    dataset = numbered(tmp_path, 25)
    assert sorted(numbers_in(dataset, dataset.all_batches(4))) == list(range(25))


def test_a_batch_reads_only_its_own_tokens(tmp_path, monkeypatch):
    dataset, sizes, read = counting(tmp_path, 60_000), [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda file, a, b: sizes.append(b - a) or read(file, a, b))
    dataset.train_batch(10**12, 4)
    assert sizes == [33] * 4


@pytest.mark.parametrize(("count", "held"), [(2, 1), (4, 1), (50, 5)])
def test_examples_split_whole_and_each_epoch_has_each_once(count, held, tmp_path):
    dataset = numbered(tmp_path, count)
    valid = numbers_in(dataset, dataset.validation_batches(4, 100))
    rows = count - held
    epochs = [numbers_in(dataset, [dataset.train_batch(epoch * rows, rows)]) for epoch in range(3)]
    assert len(valid) == held
    assert all(sorted(epoch + valid) == list(range(count)) for epoch in epochs)
    assert count < 50 or sorted(epochs[0]) != epochs[0] != epochs[1]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("prompt", "completion"), [("2+2=", "4"), ("the ", "cat"), ("Hel", "lo world")])
def test_a_masked_completion_trains_on_the_answer_and_its_end_only(style, prompt, completion, tmp_path):
    tokenizer = make_tokenizer(style, chat_template=None)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": completion}])
    batch = open_data(path, tokenizer=tokenizer).train_batch(0, 1)
    targets, head = targets_of([batch]), tokenizer.encode_prompt(prompt)
    assert (tokenizer.decode(targets), targets[-1]) == (completion, tokenizer.end_id)
    assert batch.tokens[0, : len(head) + len(targets)].tolist() == head + targets
    assert tokenizer.decode(batch.tokens[0]) == prompt + completion


CHAT = "<|start_header_id|>user<|end_header_id|>\n\n2+2=<|eot_id|>"
CHAT += "<|start_header_id|>assistant<|end_header_id|>\n\n"
TURNS = [{"role": "user", "content": "2+2="}, {"role": "assistant", "content": "4"}]


@pytest.mark.parametrize("mask_prompt", [True, False])
@pytest.mark.parametrize(
    ("record", "settings", "prompt", "reply"),
    [
        ({"text": "2+2=4"}, {}, "", "2+2=4<|end_of_text|>"),
        ({"prompt": "2+2=", "completion": "4"}, {"chat_template": None}, "2+2=", "4<|end_of_text|>"),
        ({"prompt": "2+2=", "completion": "4"}, {}, CHAT, "4<|eot_id|>"),
        ({"messages": TURNS}, {}, CHAT, "4<|eot_id|>"),
    ],
)
def test_each_format_with_masking_on_and_off(record, settings, prompt, reply, mask_prompt, tmp_path):
    tokenizer = make_tokenizer("llama3", **settings)
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    open_data(path, tokenizer=tokenizer, mask_prompt=not mask_prompt)  # The cache must tell them apart.
    dataset = open_data(path, tokenizer=tokenizer, mask_prompt=mask_prompt)
    learned = tokenizer.decode(targets_of([dataset.train_batch(0, 1)]), keep_special=True)
    assert learned == (reply if mask_prompt else prompt + reply)


def sized(prompt_tokens, reply_tokens):
    """The test tokenizer has no merges for these letters. The end token adds one to the reply."""
    return {"prompt": "Z" * prompt_tokens, "completion": "X" * (reply_tokens - 1)}


def test_long_examples_are_truncated_or_skipped_and_counted(tmp_path, caplog):
    records = [sized(40, 2), sized(33, 2), sized(32, 2), sized(30, 3), sized(30, 4), {"text": " "}]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    dataset = open_data(path, tokenizer=make_tokenizer(chat_template=None), training=False)
    assert (dataset.summary.skipped, dataset.summary.truncated) == (3, 2)
    assert next(dataset.all_batches(4)).mask.sum(axis=1).tolist() == [1, 3, 3, 0]
    for notice in (
        "2 of 6 examples skipped, as the prompt",
        "1 of 6 examples skipped",
        "2 of 6 examples trunc",
    ):
        assert notice in caplog.text


@pytest.mark.parametrize(
    ("lost", "word"),
    [
        ({"prompt": "a", "completion": ""}, "skipped"),
        ({"text": "a", "label": None}, "skipped"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "skipped"),
        (sized(40, 2), "truncation"),
    ],
)
def test_losing_over_a_fifth_of_the_examples_and_over_two_needs_consent(lost, word):
    def opened(kept, count, **options):
        records = [{"prompt": str(n), "completion": "X"} for n in range(kept)] + [lost] * count
        return open_data(records, tokenizer=make_tokenizer(chat_template=None), **options)

    assert (opened(16, 4).summary.skipped, opened(2, 2).summary.skipped) == (4, 2)
    with pytest.raises(Error, match=f"5 of 20 examples would be skipped.*allow=.{word}"):
        opened(15, 5)
    assert opened(15, 5, allow=word).summary.skipped == 5


def test_losses_add_up_and_what_the_author_left_out_is_no_loss():
    tokenizer = make_tokenizer(chat_template=None)
    kept, empty, long = [sized(n, 2) for n in range(1, 15)], [sized(3, 1)] * 3, [sized(40, 2)] * 3
    with pytest.raises(Error, match=r"6 of 20 examples would be skipped, 3 with nothing.*seq_len=40\."):
        open_data(kept + empty + long, tokenizer=tokenizer)
    with pytest.raises(Error, match='allow="skipped"'):
        open_data(kept + empty * 3 + long, tokenizer=tokenizer, allow="truncation")
    with pytest.raises(Error, match=r'3 of 4 examples would be skipped.*allow="truncation"'):
        open_data(kept, eval_data=[sized(20, 2), *long], tokenizer=tokenizer)
    meant = [{"text": ""}, sized(3, 2) | {"label": False}] * 10
    assert open_data(kept + meant, tokenizer=tokenizer).summary.skipped == 20


def test_skipping_every_example_is_an_error(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [sized(45, 2), sized(40, 2)])
    with pytest.raises(Error, match=r"every example is skipped.*seq_len=32.* 40 tokens"):
        open_data(path, tokenizer=make_tokenizer(chat_template=None))


def test_a_long_text_record_goes_on_in_further_rows(tmp_path):
    tokenizer = make_tokenizer("llama3")
    texts = ["Z" * 31, "Z" * 32, prose(200)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    dataset = open_data(path, tokenizer=tokenizer, training=False)
    expected = [token for text in texts for token in [*tokenizer.encode(text, start=False), tokenizer.end_id]]
    assert targets_of(dataset.all_batches(3)) == expected
    assert all(batch.mask.any() for batch in dataset.all_batches(1))


def test_used_ids_cover_padding_and_held_out_rows(tmp_path):
    dataset = numbered(tmp_path, 11)
    seen = np.unique([batch.tokens for batch in dataset.all_batches(4)])
    np.testing.assert_array_equal(dataset.used_token_ids(), seen)


def test_text_with_ids_above_65535(tmp_path):
    added = {str(1000 + number): {"content": f"<{number}>"} for number in range(66_000)}
    tokenizer = make_tokenizer(added_tokens_decoder=added)
    (path := tmp_path / "a.txt").write_text("a <65999> b")
    dataset = open_data(path, tokenizer=tokenizer, vocab_size=70_000, training=False)
    targets = targets_of(dataset.all_batches(1))
    assert max(targets) > 65_535
    assert tokenizer.decode(targets) == " <65999> b"


def test_the_fingerprint_follows_content_and_roles_not_options(tmp_path):
    first = counting(tmp_path, 500).fingerprint
    assert counting(tmp_path, 500, seed=9, seq_len=8).fingerprint == first
    assert open_data(write_ids(tmp_path / "b.bin", [*range(499), 0])).fingerprint != first
    train, valid = write_ids(tmp_path / "train.bin", range(99)), write_ids(tmp_path / "val.bin", range(50))
    assert (
        open_data(train, valid).fingerprint != open_data(train, valid.rename(tmp_path / "c.bin")).fingerprint
    )


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_an_added_token_with_no_row_matters_only_if_the_data_has_it(suffix, tmp_path):
    tokenizer = make_tokenizer("qwen3")

    def opened(text, missing):
        path = write_jsonl(tmp_path / "a.jsonl", [{"text": text}])
        if suffix == ".txt":
            (path := tmp_path / "a.txt").write_text(text)
        return open_data(path, tokenizer=tokenizer, vocab_size=tokenizer.vocab_size - missing)

    assert opened(prose(100), 1).used_token_ids().max() < tokenizer.vocab_size - 1
    with pytest.raises(Error, match=f"needs the token '</think>', whose id {tokenizer.vocab_size - 1} is"):
        opened(prose(100) + "</think>", 1)


@pytest.mark.parametrize("record", [{"text": "<s>the cat"}, {"prompt": "<s>the", "completion": " cat"}])
def test_a_start_token_in_the_data_is_not_doubled(record, tmp_path):
    tokenizer = make_tokenizer("llama2", chat_template=None)
    row = open_data(write_jsonl(tmp_path / "a.jsonl", [record]), tokenizer=tokenizer).train_batch(0, 1).tokens
    assert tokenizer.start_ids == [1]
    assert np.flatnonzero(row[0] == 1).tolist() == [0]


def test_the_fingerprint_outlives_a_new_version_of_the_cache(tmp_path, monkeypatch):
    first = numbered(tmp_path, 20).fingerprint
    monkeypatch.setattr("ane_train.data.tokens.token_cache.FORMAT_VERSION", 99)
    assert numbered(tmp_path, 20).fingerprint == first != numbered(tmp_path, 21).fingerprint
