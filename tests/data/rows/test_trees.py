"""Rows that hold a shared prefix once: they hold the same examples, and give the same loss and gradients."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from support import runs
from support.export_models import byte_level_files, with_trained_adapter
from support.gradients import gradients_of, reference_loss, relative_errors
from support.models import KINDS, load_reference, random_reference

import ane_train
from ane_train import Error
from ane_train.cli.main import main
from ane_train.data import Batch, Tokenizer, open_dataset
from ane_train.data.rows.packing import Packing
from ane_train.data.segments import depths_and_ends, unpacked_replies
from ane_train.support.cells import CELL

RECURRENT = ("qwen3_5_text", "qwen3_5_moe_text", "lfm2")


def token_records(seed, count=60, prefixes=(45, 70), longest=25):
    """Examples that begin with 5 common tokens, and then with one of some system prompts or with none."""
    random = np.random.default_rng(seed)

    def ids(length):
        return random.integers(1, 320, length).tolist()

    start, systems, records = ids(5), [[], *map(ids, prefixes)], []
    for _ in range(count):
        prompt = start + systems[random.integers(len(systems))] + ids(random.integers(1, 6))
        reply = ids(random.integers(1, longest))
        records.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return records


def pair_records(seed, count=24):
    lines, random = runs.story(400, seed).splitlines(), np.random.default_rng(seed)

    def text(most):
        return " ".join(random.choice(lines).split()[: random.integers(1, most)])

    system = {"role": "system", "content": lines[0]}
    return [
        {
            "prompt": [system, {"role": "user", "content": f"{n} {text(5)}"}],
            "chosen": text(3),
            "rejected": f"No {text(9)}",
        }
        for n in range(count)
    ]


def opened(records, seq_len, **options):
    tokenizer = Tokenizer(byte_level_files())
    return open_dataset(
        records, tokenizer=tokenizer, vocab_size=320, seq_len=seq_len, seed=0, training=False, **options
    )


def trees(records, seq_len):
    return opened(records, seq_len, pack=True, share_prefixes=True)


def replies_of(batch):
    """Each reply with all before it, up to its last target."""
    found = []
    for ids, mask in unpacked_replies(batch):
        if mask.any():
            end = np.flatnonzero(mask)[-1] + 1
            found.append((tuple(ids[: end + 1].tolist()), tuple(mask[:end].tolist())))
    return found


def epoch(data, number=0):
    return data.train_batch(number * data.rows_per_epoch, data.rows_per_epoch)


@pytest.mark.parametrize("seed", range(12))
def test_each_epoch_holds_each_example_once(seed):
    seq_len = [90, 128, 300, 1280][seed % 4]  # The shortest cuts some.
    records = pair_records(seed) if seed % 3 == 0 and seq_len > 200 else token_records(seed)
    data, plain = trees(records, seq_len), epoch(opened(records, seq_len))
    for number in (0, 1):
        batch = epoch(data, number)
        ours, expected = replies_of(batch), replies_of(plain)
        if data.paired:
            ours, expected = (list(zip(each[::2], each[1::2], strict=True)) for each in (ours, expected))
        assert Counter(ours) == Counter(expected) and batch.examples == plain.examples
    assert not np.array_equal(epoch(data).tokens, epoch(data, 1).tokens)


def test_a_system_prompt_takes_its_room_once_in_a_row():
    records = [each for each in token_records(0, 200, prefixes=(200,)) if len(each["input_ids"]) > 200]
    own = sum(len(each["input_ids"]) - 205 for each in records)
    assert trees(records, 512).rows_per_epoch == -(-own // (513 - 205))


def test_short_examples_keep_to_cells_beside_a_long_one():
    records = [*token_records(0, 150, prefixes=()), *token_records(0, 1, prefixes=(), longest=2)]
    records[-1] = {name: ids + [7] * 1400 for name, ids in records[-1].items()}
    data = trees(records, opened(records, 2048).lengths.row_length(2048, Packing.TREES))
    positions = [
        depths_and_ends(*each)[0] for each in zip(epoch(data).segments, epoch(data).parents, strict=True)
    ]
    goes_on = (np.array(positions) > 0) & (epoch(data).segments > 0)
    assert data.seq_len == 1536 and goes_on[:, CELL:-1:CELL].any(axis=1).sum() == 1 < data.rows_per_epoch


def one_by_one(reference, batch):
    total = sum(
        sum(mask) * reference_loss(reference, [ids], np.array([mask])) for ids, mask in replies_of(batch)
    )
    (loss := total / batch.targets).backward()
    return loss.item(), gradients_of(reference)


def assert_as_one_by_one(kind, batch, folder, **options):
    reference = random_reference(kind)
    rows, seq_len = batch.full_mask.shape
    with ane_train.Trainer(
        load_reference(reference, folder), seq_len=seq_len, batch_size=rows, **options
    ) as trainer:
        loss, gradients = trainer.loss_and_grads(batch)
    expected_loss, expected = one_by_one(reference, batch)
    assert loss == pytest.approx(expected_loss, abs=2e-3)
    assert max(relative_errors(gradients, expected).values()) < (0.02 if kind == "gemma4_text" else 0.01)


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in ("gemma4_text", "gpt2", "ministral3") else pytest.mark.slow)
        for kind in KINDS
        if kind not in RECURRENT
    ],
)
@pytest.mark.parametrize("way", ["whole", "blocks", "gpu"])
def test_the_loss_and_gradients_are_those_of_the_examples_one_by_one(
    kind, way, tmp_path, request, monkeypatch
):
    if way == "blocks":
        request.getfixturevalue("small_blocks")
    monkeypatch.setattr("ane_train.gpu.sequences.QUERY_BLOCK", 40)
    batch = trees(token_records(1), 120).train_batch(0, 2)
    assert batch.examples > 4 and batch.parents.any(axis=1).all()
    assert_as_one_by_one(kind, batch, tmp_path, device="gpu" if way == "gpu" else "emulator")


def test_cells_attend_only_within_themselves(tmp_path):
    batch = trees(token_records(1, 50), 1280).train_batch(0, 1)
    assert_as_one_by_one("qwen2", batch, tmp_path, device="emulator")


@pytest.mark.parametrize("loss", ["dpo", "orpo"])
def test_packed_pairs_give_what_pairs_in_rows_of_their_own_give(loss, tmp_path):
    model, results = with_trained_adapter(load_reference(random_reference(), tmp_path)), []
    for data in (trees(pair_records(0, 6), 256), opened(pair_records(0, 6), 160)):
        batch = epoch(data)
        shape = {
            "seq_len": data.seq_len,
            "batch_size": len(batch.tokens),
            "share_prefixes": data.summary.packed,
        }
        with ane_train.Trainer(model, device="gpu", loss=loss, **shape) as trainer:
            trainer.objective(paired=True).restore({})  # The reference is then the base.
            results.append((trainer.score(batch).means, trainer.loss_and_grads(batch)[1]))
    assert (
        results[0][0] == pytest.approx(results[1][0], abs=1e-4) and abs(results[0][0]["reward_margin"]) > 0.01
    )
    assert max(relative_errors(results[0][1], results[1][1]).values()) < 2e-3


def test_what_cannot_share_a_prefix_is_refused(tmp_path):
    batch = trees(token_records(1), 120).train_batch(0, 1)
    model = load_reference(random_reference("lfm2"), tmp_path)
    with pytest.raises(Error, match="not possible, because this model has layers that hand a state"):
        ane_train.Trainer(model, share_prefixes=True)
    with (
        pytest.raises(Error, match="cannot share a prefix"),
        ane_train.Trainer(model, seq_len=120) as trainer,
    ):
        trainer.step(batch)
    with pytest.raises(Error, match=r"both replies lie in one row, .* give seq_len"):
        trees(pair_records(0), 60)
    tangled = Batch(
        np.ones((1, 5), int), None, np.array([[1, 2, 2, 3, 3]]), parents=np.array([[0, 0, 0, 1, 1]])
    )
    with (
        pytest.raises(Error, match="segment 3 goes on from segment 1"),
        runs.make_trainer(seq_len=4) as trainer,
    ):
        trainer.step(tangled)


def test_finetune_packs_pairs_keeps_the_reference_and_resumes_exactly(tmp_path, monkeypatch):
    reference = random_reference(hidden_size=48, intermediate_size=64, num_hidden_layers=1)
    model = load_reference(reference, tmp_path / "weights")
    model.tokenizer_files = byte_level_files()
    model.save(tmp_path / "base")
    (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pair_records(0, 20)))
    flags = [
        "finetune",
        "--model",
        f"{tmp_path}/base",
        "--data",
        f"{tmp_path}/pairs.jsonl",
        "--sample-tokens",
        "0",
    ]
    evaluator = ane_train.training.Trainer
    with monkeypatch.context() as patch:
        passes = runs.signal_at_call(patch, evaluator, "logprobs_with", 0, 0)
        assert main([*flags, "--out", f"{tmp_path}/whole"]) == 0
    options = json.loads((tmp_path / "whole" / "run.json").read_text())["options"]
    assert options["share_prefixes"] and next(passes) <= options["steps"] / 3 + 3
    assert runs.metrics(tmp_path / "whole")[0]["initial_val_loss"] == pytest.approx(
        float(torch.tensor(2).log()), abs=1e-3
    )
    with monkeypatch.context() as patch:
        runs.signal_at_call(patch, evaluator, "step", 7, runs.signal.SIGINT)
        main([*flags, "--out", f"{tmp_path}/broken"])
    assert main(["finetune", "--resume", "--out", f"{tmp_path}/broken"]) == 0
    runs.assert_same_training(tmp_path / "broken", tmp_path / "whole")
    scored = runs.evaluation("--model", tmp_path / "whole")
    assert scored["loss"] == pytest.approx(runs.report(tmp_path / "whole")["best_val_loss"], abs=1e-3)
    other = load_reference(random_reference("lfm2"), tmp_path / "recurrent")
    other.tokenizer_files = model.tokenizer_files
    other.save(tmp_path / "other")
    beside = runs.evaluation("--model", tmp_path / "other", tmp_path / "whole")
    assert beside[0]["pairs"] == scored["pairs"] and beside[1]["loss"] == pytest.approx(
        scored["loss"], abs=1e-3
    )
