"""Sources get their shares of the rows, and each is held out from by itself."""

import random
from collections import Counter
from fractions import Fraction

import pytest
from support.text_data import (
    conversation,
    make_tokenizer,
    open_data,
    prose,
    targets_of,
    write_ids,
    write_jsonl,
)

from ane_train import Error
from ane_train.data.rows.mixture import take_turn

TOKENIZER = make_tokenizer("llama3")


def chats(word, numbers):
    return [{"messages": conversation(f"{word} {n}?", f"{word} {n}")} for n in numbers]


def mixed(*sources, **options):
    return open_data(*sources, tokenizer=TOKENIZER, seq_len=48, **options)


def learnt(data, rows):
    batch = data.train_batch(0, rows)
    return [TOKENIZER.decode(row[1:][mask]) for row, mask in zip(batch.tokens, batch.mask, strict=True)]


@pytest.fixture
def book(tmp_path):
    (path := tmp_path / "book.txt").write_text(prose(900))
    return path


@pytest.mark.parametrize("seed", range(20))
def test_every_source_stays_close_to_its_share_and_skips_none_of_its_rows(seed):
    pick = random.Random(seed)
    weights = [pick.randint(1, 30) for _ in range(pick.randint(1, 5))]
    shares, taken = [Fraction(weight, sum(weights)) for weight in weights], Counter()
    for turn in range(2 * sum(weights)):
        source, before = take_turn(turn, shares)
        assert before == taken[source]
        taken[source] += 1
        assert all(abs(taken[n] - (turn + 1) * share) <= len(shares) / 2 for n, share in enumerate(shares))
    assert [taken[n] for n in range(len(weights))] == [2 * weight for weight in weights]


def test_the_order_that_runs_resume_in():
    shares = [Fraction(1, 2), Fraction(1, 3), Fraction(1, 6)]
    assert [take_turn(turn, shares)[0] for turn in range(6)] == [0, 1, 0, 2, 0, 1]


def test_an_epoch_passes_once_over_the_largest_share_and_repeats_a_small_source():
    data = mixed(chats("cat", range(40)), chats("dog", range(7)), mix=[0.6, 0.2])
    assert data.rows_per_epoch == 48
    counts = Counter(learnt(data, 48))
    assert Counter((text[:3], count) for text, count in counts.items()) == {("cat", 1): 36, ("dog", 2): 6}
    assert [(each.share, each.passes_per_epoch) for each in data.summary.sources] == [(0.75, 1), (0.25, 2)]
    held = [exchange.reply for exchange in data.exchanges()]
    assert Counter(text[:3] for text in held) == {"cat": 4, "dog": 1}
    assert counts.keys().isdisjoint(held)


@pytest.mark.parametrize("pack", [False, True])
def test_text_beside_chats_gives_the_targets_that_each_gives_alone(book, pack):
    records = chats("cat", range(30))
    data, alone = mixed(records, book, pack=pack), [mixed(records, pack=pack), mixed(book)]
    assert data.rows_per_epoch == sum(each.rows_per_epoch for each in alone)
    ours = targets_of([data.train_batch(0, data.rows_per_epoch)])
    assert Counter(ours) == Counter(targets_of(each.train_batch(0, each.rows_per_epoch) for each in alone))
    for source, own in zip(data.validation, alone, strict=True):
        assert targets_of(data.sampled_batches(source, 2)) == targets_of(own.validation_batches(2))


def test_no_source_trains_on_what_another_holds_out():
    data = mixed(chats("cat", range(60)), chats("cat", range(20, 50)) + chats("dog", range(200)), mix=[1, 1])
    held = {exchange.reply for exchange in data.exchanges()}
    assert held & {f"cat {n}" for n in range(20, 50)}
    assert held.isdisjoint(learnt(data, 500))


def test_pairs_stay_whole():
    def pairs(word):
        return [{"prompt": f"{n}?", "chosen": f"{word} {n}", "rejected": f"no {word} {n}"} for n in range(9)]

    texts = learnt(mixed(pairs("cat"), pairs("dog"), mix=[2, 1]), 60)
    assert [f"no {text}" for text in texts[::2]] == texts[1::2]
    assert Counter(text[:3] for text in texts[::2]) == {"cat": 20, "dog": 10}


def test_given_validation_data_is_scored_under_its_own_names(book, tmp_path):
    tests = [write_jsonl(tmp_path / f"{word}.jsonl", chats(word, range(3))) for word in ("x", "y", "z")]
    for count, weights in [(2, [3, 1]), (3, [None] * 3)]:
        data = mixed(chats("cat", range(9)), book, mix=[3, 1], eval_data=tests[:count])
        assert [each.name for each in data.validation] == [path.name for path in tests[:count]]
        assert [each.weight for each in data.validation] == weights
        assert data.training[0].rows.size == 9


def test_files_of_one_name_are_told_apart(tmp_path):
    for word in ("cat", "dog"):
        (tmp_path / word).mkdir()
        write_jsonl(tmp_path / word / "a.jsonl", chats(word, range(9)))
    data = mixed(*sorted(tmp_path.glob("*/a.jsonl")), mix=[1, 1])
    assert [source.name for source in data.validation] == ["cat/a.jsonl", "dog/a.jsonl"]


def test_what_cannot_be_mixed_is_refused(book, tmp_path):
    records = write_jsonl(tmp_path / "a.jsonl", chats("cat", range(9)))
    test = write_jsonl(tmp_path / "test.jsonl", chats("dog", range(9)))
    for sources, mix, cause in [
        ([records, book], [1], "1 share for the 2 sources"),
        ([records, book], [1, 0], "numbers above 0"),
        ([records, records], [1, 1], "in two sources"),
        ([records, test], [1, 1], "test.jsonl has a share of mix, but is held-out"),
        ([tmp_path], [], "one source cannot mix them"),
        (
            [[{"prompt": "a", "chosen": "b", "rejected": "c"}], book],
            [1, 1],
            "both preference pairs and other",
        ),
    ]:
        with pytest.raises(Error, match=cause):
            mixed(*sources, mix=mix)
    with pytest.raises(Error, match="tokenizer"):
        open_data(records, write_ids(tmp_path / "a.bin", range(99)))
