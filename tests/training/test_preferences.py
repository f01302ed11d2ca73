"""DPO and ORPO against the formulas of their papers, in torch."""

import math

import numpy as np
import peft
import pytest
import torch
from support.generation import model_pair
from support.gradients import gradients_of, random_tokens, relative_errors
from torch.nn.functional import logsigmoid

from ane_train import Error, Trainer
from ane_train.data import Batch
from ane_train.kernels.choices import lane_counts
from ane_train.options import Options
from ane_train.runtime import executor
from ane_train.training.objectives.dpo import DpoLoss
from ane_train.training.objectives.orpo import OrpoLoss

SHAPE = {"batch_size": 4, "seq_len": 40, "device": "emulator"}


def pairs(seed=0):
    """Two pairs. Each shares its prompt, and no two replies are equally long."""
    tokens, mask = random_tokens(320, 4, 40, seed), np.zeros((4, 40), bool)
    for row, (prompt, reply) in enumerate([(9, 12), (9, 31), (20, 7), (20, 3)]):
        tokens[row, : prompt + 1] = tokens[row - row % 2, : prompt + 1]
        mask[row, prompt : prompt + reply] = True
    return tokens, mask


def reply_logprobs(model, tokens, mask):
    ids = torch.as_tensor(tokens)
    logprobs = model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    return (logprobs * torch.as_tensor(mask)).sum(-1)


def dpo(replies, reference, beta):
    """Equation 7 of Rafailov et al. Gives the loss and the margins."""
    ratios = replies - reference
    margins = beta * (ratios[0::2] - ratios[1::2])
    return -logsigmoid(margins).mean(), margins


def orpo(replies, mask, beta):
    """Equations 3 to 7 of Hong et al."""
    means = replies / torch.as_tensor(mask).sum(-1)
    odds = means.exp() / (1 - means.exp())
    loss = -means[0::2] - beta * logsigmoid((odds[0::2] / odds[1::2]).log())
    return loss.mean(), beta * (means[0::2] - means[1::2])


def adapted(reference, model):
    """Both get the same adapter, which is not zero."""
    model.add_adapter(4, 12)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=list(model.adapter.targets))
    wrapped = peft.get_peft_model(reference, config)
    move_adapter(wrapped, model, seed=5)
    return wrapped


def move_adapter(wrapped, model, seed):
    random = np.random.default_rng(seed)
    for name, matrix in model.adapter.parameters.items():
        if ".lora_B." in name:
            matrix[...] = random.normal(0, 0.03, matrix.shape)
        wrapped.get_parameter("base_model.model." + name.replace(".weight", ".default.weight")).data.copy_(
            torch.from_numpy(matrix)
        )
    model.revision += 1


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3", {"lanes": 2, "beta": 0.2}),
        ("qwen2", {"classifier_share": 1.0, "plan": "classic"}),
    ],
)
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", ["dpo", "orpo"])
def test_losses_gradients_and_metrics_are_those_of_the_papers(name, lora, kind, options):
    (policy, model), (tokens, mask), beta = model_pair(kind), pairs(), options.get("beta", 0.1)
    with torch.no_grad():
        policy = adapted(policy, model) if lora else policy
        frozen = reply_logprobs(policy if lora else model_pair(kind, seed=1)[0], tokens, mask)
    trainer = Trainer(model, loss=name, **SHAPE, **options)  # An adapter's reference is the adapter of now.
    if lora:
        move_adapter(policy, model, seed=6)
    replies = reply_logprobs(policy, tokens, mask)
    expected, margins = dpo(replies, frozen, beta) if name == "dpo" else orpo(replies, mask, beta)
    expected.backward()

    batch = Batch(tokens, mask, reference=None if lora else frozen.numpy())
    with trainer:
        loss, grads = trainer.loss_and_grads(batch)
        assert trainer.evaluate(batch) == (pytest.approx(2 * loss, abs=1e-3), 2)
        assert trainer.step(batch) == pytest.approx(loss, abs=1e-3)
    errors = relative_errors(grads, gradients_of(policy))
    assert abs(loss - expected.item()) < 2e-3 and abs(loss - math.log(2)) > 0.01
    assert max(errors.values()) < 0.02
    assert trainer.last.metrics == {
        "reward_margin": pytest.approx(margins.mean().item(), abs=5e-3),
        "reward_accuracy": (margins > 0).float().mean().item(),
        "chosen_loss": pytest.approx(-(replies.detach().numpy() / mask.sum(1))[::2].mean(), abs=2e-3),
    }


@pytest.mark.parametrize("size", [1e-4, 0.3, 50.0], ids=["near certain", "usual", "hopeless"])
def test_the_weights_are_the_derivative_at_any_probability(size):
    (tokens, mask), random = pairs(), np.random.default_rng(0)
    values, frozen = -size * random.random(mask.shape) * mask, -size * 8 * random.random(4)
    for loss, formula in [
        (DpoLoss(Batch(tokens, mask), 0.2, frozen), lambda replies: dpo(replies, torch.tensor(frozen), 0.2)),
        (OrpoLoss(Batch(tokens, mask), 0.2), lambda replies: orpo(replies, mask, 0.2)),
    ]:
        logprobs = torch.tensor(values, requires_grad=True)
        total = 2 * formula((logprobs * torch.as_tensor(mask)).sum(-1))[0]
        total.backward()
        assert loss.total(values) == pytest.approx(total.item())
        np.testing.assert_allclose(loss.weights(lambda: values), -logprobs.grad, rtol=1e-6, atol=1e-30)


@pytest.mark.filterwarnings("error")
def test_certain_replies_leave_orpo_finite():
    loss, certain = OrpoLoss(Batch(*pairs()), 0.1), np.zeros((4, 40), np.float32)
    assert loss.total(certain) == pytest.approx(0.2 * math.log(2))
    assert np.isfinite(loss.weights(lambda: certain)).all()


def test_dpo_starts_at_ln_2_with_every_pair_a_tie():
    with Trainer(model_pair()[1], lora_rank=4, **SHAPE) as trainer:
        assert trainer.step(Batch(*pairs(), paired=True)) == pytest.approx(math.log(2), abs=1e-6)
        assert trainer.last.metrics["reward_accuracy"] == 0.5


def test_the_reference_has_no_adapter_even_if_its_pass_builds_other_programs(monkeypatch):
    (reference, model), (tokens, mask) = model_pair(), pairs()
    expected = reply_logprobs(reference, tokens, mask).detach()
    adapted(reference, model)
    monkeypatch.setattr(executor, "SAFE_SQUARE_SPREAD", 0.0)
    with Trainer(model, weights="baked", **SHAPE) as trainer:
        first = trainer.device_model
        base = trainer.logprobs(Batch(tokens, mask), adapter=False)
        assert trainer.device_model is not first
    np.testing.assert_allclose(base.sum(1), expected, atol=0.03)


def test_pairs_that_are_learnt_leave_the_loss_scales_ready_for_a_hard_one(monkeypatch):
    monkeypatch.setattr("ane_train.runtime.scales.WINDOW", 3)
    tokens, mask = pairs()
    with Trainer(model_pair(num_hidden_layers=1)[1], loss="dpo", lr=0, accum=1, **SHAPE) as trainer:
        own = trainer.logprobs(Batch(tokens, mask)).sum(axis=1, dtype=float)
        for lead in [0, *[100] * 8, 0]:
            trainer.step(Batch(tokens, mask, reference=own - lead * np.array([1, 0, 1, 0])))
        assert trainer.skipped_updates == 0


def test_a_pair_is_never_split_between_lanes():
    assert [lane_counts(Options(loss="dpo", batch_size=rows), "separate") for rows in (2, 4, 6)] == [
        (1,),
        (1, 2),
        (1,),
    ]
    with pytest.raises(
        Error, match="lanes=2 takes whole pairs, so batch_size must be a multiple of 4, not 6"
    ):
        Trainer(model_pair()[1], loss="orpo", batch_size=6, lanes=2)


def test_batches_that_are_no_pairs_are_refused():
    (tokens, mask), model = pairs(), model_pair()[1]
    with pytest.raises(Error, match="must be a multiple of 2, not 1"):
        Trainer(model, loss="dpo", batch_size=1)
    with Trainer(model, loss="dpo", **SHAPE) as trainer:
        for batch, message in [
            (Batch(tokens, mask, referense=np.zeros(4)), "an array named referense"),
            (Batch(tokens, mask), "no adapter to turn off"),
            (Batch(tokens, mask, reference=np.zeros((4, 40))), "a float for each row"),
            (
                Batch(tokens, mask * np.array([[1], [1], [1], [0]]), reference=np.zeros(4)),
                "no target in row 3",
            ),
            (Batch(tokens, mask & False, reference=np.zeros(4)), "no target to learn from"),
        ]:
            with pytest.raises(Error, match=message):
                trainer.step(batch)
        with pytest.raises(Error, match="a preference pair is two whole rows"):
            trainer.evaluate(Batch(tokens[:3], mask[:3], reference=np.zeros(3)))
