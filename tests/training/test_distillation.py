"""The KL divergence from a teacher and its gradients, against the formula in PyTorch."""

from itertools import product

import numpy as np
import pytest
import torch
from support.export_models import with_trained_adapter
from support.gradients import gradients_of, random_tokens, relative_errors
from support.models import load_reference, random_reference
from support.runs import story
from support.token_rows import in_peft, tokens_with_rows, with_rows

import ane_train
from ane_train import formats
from ane_train.data import Batch
from ane_train.data.segments import unpacked_replies
from ane_train.data.tokens.bpe import train_tokenizer
from ane_train.gpu import passes
from ane_train.kernels import lm_head
from ane_train.model.quantized import quantize_parameters
from ane_train.runtime import soft_targets
from ane_train.training import step_check
from ane_train.training.teacher.model import Teacher

LENGTH = 40
TOKENS = random_tokens(320, 4, LENGTH)
MASK = np.random.default_rng(0).random((4, LENGTH)) < np.array([[1.0], [0.1], [0.6], [0.4]])
PLAIN = Batch(TOKENS, MASK)
WIDER = {"hidden_size": 128, "intermediate_size": 192}
WAYS = {
    "host": {},
    "device": {"classifier_share": 1.0},
    "two lanes": {"classifier_share": 0.5, "lanes": 2},
    "gpu": {"device": "gpu"},
    "both": {"gpu_share": 0.5},
}
DIRECTIONS = ("forward", "reverse")


def quick_at(places, cases):
    """Leaves the other cases to the slow tests."""
    return [
        pytest.param(*case, marks=[] if at in places else pytest.mark.slow) for at, case in enumerate(cases)
    ]


def trees():
    """Each row has a prefix with two replies after it, and then an example of its own."""
    segments = np.tile(np.searchsorted([7, 18, 30], np.arange(LENGTH + 1)) + 1, (4, 1))
    mask = MASK & (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 1)
    return Batch(TOKENS, mask, segments, parents=np.isin(segments, (2, 3)).astype(int))


def formula(student, teacher, batch, direction):
    """Runs each example by itself, over the ids that both models have."""
    total, size = 0, min(student.config.vocab_size, teacher.config.vocab_size)
    student.zero_grad()
    for ids, mask in unpacked_replies(batch):
        inputs = torch.as_tensor(ids[None, :-1], dtype=torch.long)
        ours, theirs = (m(inputs).logits[0, torch.as_tensor(mask), :size] for m in (student, teacher))
        ours, theirs = ours.log_softmax(-1), theirs.detach().log_softmax(-1)
        pair = (ours, theirs) if direction == "forward" else (theirs, ours)
        total += torch.nn.functional.kl_div(*pair, reduction="sum", log_target=True)
    (loss := total / batch.targets).backward()
    return loss.item(), gradients_of(student)


def trainer_of(model, teacher, **options):
    settings = {"seq_len": LENGTH, "batch_size": 4, "device": "emulator", "accum": 1, "warmup": 0}
    return ane_train.Trainer(model, teacher=teacher, **settings | options)


def assert_follows_formula(trainer, student, teacher, batch=PLAIN):
    with trainer:
        loss, gradients = trainer.loss_and_grads(batch)
        total, count = trainer.evaluate(batch)
    expected_loss, expected = formula(student, teacher, batch, trainer.options.divergence)
    assert expected_loss > 0.1
    assert [loss, total / count] == pytest.approx([expected_loss] * 2, abs=2e-3)
    errors = relative_errors(gradients, expected)
    assert {name: error for name, error in errors.items() if not error < 0.02} == {}


def saved(folder, kind, **config):
    reference = random_reference(kind, seed=1, **config)
    reference.save_pretrained(folder)
    return reference, folder


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("teacher"), "qwen3", **WIDER)


@pytest.fixture(autouse=True)
def in_many_pieces(monkeypatch):
    monkeypatch.setattr(lm_head, "MOST_CHUNK_ROWS", 96)
    monkeypatch.setattr(soft_targets, "BAND_VALUES", 4000)
    monkeypatch.setattr(soft_targets, "BLOCK_VALUES", 9000)
    monkeypatch.setattr(passes, "MOST_LOGITS", 1)


@pytest.mark.parametrize(("way", "direction"), quick_at((0, 3, 4, 6, 9), product(WAYS, DIRECTIONS)))
def test_every_weight_follows_the_formula(way, direction, wider, tmp_path):
    student = random_reference("llama3")
    trainer = trainer_of(load_reference(student, tmp_path), wider[1], divergence=direction, **WAYS[way])
    assert_follows_formula(trainer, student, wider[0])


def test_more_targets_than_one_chunk_holds(wider, tmp_path, monkeypatch):
    monkeypatch.setattr(lm_head, "LOGITS_HELD", 1)
    student, batch = random_reference("llama"), Batch(random_tokens(320, 8, LENGTH), None)
    trainer = trainer_of(load_reference(student, tmp_path), wider[1], batch_size=8, classifier_share=0.5)
    assert_follows_formula(trainer, student, wider[0], batch)


@pytest.mark.parametrize(
    ("capped", "way", "direction"),
    quick_at((1, 7), product(("student", "teacher"), ("two lanes", "gpu"), DIRECTIONS)),
)
def test_one_model_caps_its_logits_and_the_other_scales_them(capped, way, direction, tmp_path):
    kinds = [("gemma4_text", {"final_logit_softcapping": 1.5}), ("granite", {"logits_scaling": 0.8})]
    (kind, config), (teachers_kind, teachers_config) = kinds if capped == "student" else kinds[::-1]
    student = random_reference(kind, **config)
    teacher, folder = saved(tmp_path / "teacher", teachers_kind, **teachers_config)
    model = load_reference(student, tmp_path / "student")
    assert_follows_formula(trainer_of(model, folder, divergence=direction, **WAYS[way]), student, teacher)


@pytest.mark.parametrize(
    ("kind", "way"),
    quick_at((0, 1), [("qwen3", "host"), ("lfm2", "host"), ("gpt2", "gpu"), ("qwen3_moe", "both")]),
)
def test_rows_that_share_prefixes_suit_any_teacher(kind, way, tmp_path):
    student, (teacher, folder) = random_reference("llama"), saved(tmp_path / "teacher", kind)
    trainer = trainer_of(load_reference(student, tmp_path / "student"), folder, **WAYS[way])
    assert_follows_formula(trainer, student, teacher, trees())


@pytest.mark.parametrize("way", ["two lanes", pytest.param("gpu", marks=pytest.mark.slow)])
def test_both_models_have_trained_rows_of_new_tokens(way, tmp_path):
    teacher, taught = with_rows(tmp_path / "base", "qwen3", **WIDER)
    formats.export(taught, tmp_path / "teacher", "peft")
    student, model = with_rows(tmp_path / "student")
    trainer = trainer_of(model, tmp_path / "teacher", seq_len=32, **WAYS[way])
    batch = Batch(tokens_with_rows(4), None)
    assert_follows_formula(trainer, in_peft(student, model), in_peft(teacher, taught), batch)


@pytest.mark.parametrize(("size", "way"), quick_at((0,), [(310, "two lanes"), (310, "gpu"), (352, "host")]))
def test_tables_may_be_padded_to_different_sizes(size, way, tmp_path):
    student, teacher = random_reference("llama"), random_reference("qwen3", seed=1, vocab_size=size)
    model, other = load_reference(student, tmp_path / "student"), load_reference(teacher, tmp_path / "base")
    model.tokenizer_files = other.tokenizer_files = dict(train_tokenizer([story()], 300, chat=False).files)
    other.save(tmp_path / "teacher")
    trainer = trainer_of(model, tmp_path / "teacher", divergence="reverse", **WAYS[way])
    assert_follows_formula(trainer, student, teacher, Batch(TOKENS % 300, MASK))


@pytest.mark.parametrize("way", ["host", pytest.param("gpu", marks=pytest.mark.slow)])
def test_a_teacher_in_four_bits_is_that_of_the_rounded_weights(way, wider, tmp_path):
    rounded, teacher = ane_train.load(wider[1]).parameters, random_reference("qwen3", **WIDER)
    quantize_parameters(rounded, 4)
    teacher.load_state_dict({k: torch.tensor(np.asarray(v)) for k, v in rounded.items()}, strict=False)
    student = random_reference("llama")
    trainer = trainer_of(load_reference(student, tmp_path), wider[1], teacher_quantize="int4", **WAYS[way])
    assert_follows_formula(trainer, student, teacher)


def test_a_model_is_at_no_distance_from_itself(wider):
    with trainer_of(ane_train.load(wider[1]), wider[1]) as trainer:
        total, count = trainer.evaluate(PLAIN)
    assert abs(total / count) < 1e-5


def test_folded_steps_equal_single_ones_and_ask_the_teacher_once(wider, tmp_path, monkeypatch):
    batches, losses = [PLAIN.only([row]) for row in (0, 2, 3, 1)], []
    asked, features = [], Teacher.features
    monkeypatch.setattr(Teacher, "features", lambda self, batch: asked.append(1) or features(self, batch))
    for fold in (1, 2):
        model = load_reference(random_reference("llama"), tmp_path / str(fold))
        with trainer_of(model, wider[1], batch_size=1, accum=2, fold=fold, lr=0.003) as trainer:
            losses.append([trainer.step(each, ahead=batches[at + 1 :]) for at, each in enumerate(batches)])
    assert losses[1] == pytest.approx(losses[0], abs=2e-3) and len(asked) == 8


def test_the_gpu_checks_the_divergence_that_a_neural_engine_gives(ane_double, wider, tmp_path, monkeypatch):
    model = with_trained_adapter(load_reference(random_reference("llama"), tmp_path))
    monkeypatch.setattr(step_check, "SHARE_OF_TIME", 1e9)
    with trainer_of(model, wider[1], device="ane", plan="fused", classifier_share=0.5) as trainer:
        trainer.step(PLAIN)
        assert trainer.checked_step == 0
        write = soft_targets.Divergence.write_gradient
        monkeypatch.setattr(soft_targets.Divergence, "write_gradient", lambda s, w, x: write(s, -w, x))
        monkeypatch.setattr(step_check, "fallbacks_for", lambda *_: [])
        with pytest.raises(step_check.WrongStepsError, match="its gradient is"):
            trainer.step(PLAIN)
