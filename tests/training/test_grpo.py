"""GRPO's loss and gradients against TRL's GRPOTrainer, on fixed samples."""

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from support.generation import model_pair
from support.gradients import gradients_of, relative_errors
from support.text_data import in_transformers, make_tokenizer

from ane_train import Error, Trainer
from ane_train.data import Batch
from ane_train.data.rows.packing import Packing
from ane_train.data.rows.replies import Written, reply_batches
from ane_train.data.segments import unpacked_replies
from ane_train.training.objectives.grpo import advantages

GROUP, PROMPT, REPLY = 4, 9, 11
REWARDS = [0.0, 1.0, 0.25, 3.0, 2.0, 2.0, 2.0, 2.0, -1.0, 0.5, 0.5, 0.5]


def samples(seed=0):
    """Three groups, whose prompts begin alike. The second's rewards are equal."""
    random = np.random.default_rng(seed)
    prompts = [[5, 6, 7, *random.integers(1, 320, size).tolist()] for size in (6, 2, 4)]
    return [
        (prompt, random.integers(1, 320, random.integers(1, REPLY + 1)).tolist())
        for prompt in prompts
        for _ in range(GROUP)
    ]


def padded(lists, width, left=False):
    rows = [[0] * (width - len(each)) + each if left else each + [0] * (width - len(each)) for each in lists]
    return torch.tensor(rows)


def in_trl(reference, folder, drawn, **settings):
    """Gives TRL's trainer, and the inputs of its loss without the log-probabilities."""
    config = trl.GRPOConfig(
        str(folder),
        num_generations=GROUP,
        per_device_train_batch_size=len(drawn),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **settings,
    )
    trainer = trl.GRPOTrainer(
        reference,
        lambda **_: [],
        config,
        train_dataset=datasets.Dataset.from_list([{"prompt": "a"}] * len(drawn)),
        processing_class=in_transformers(make_tokenizer("llama3"), folder),
    )
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    prompts, replies = zip(*drawn, strict=True)
    rewards = torch.tensor(REWARDS).view(-1, GROUP)
    inputs = {
        "prompt_ids": padded(prompts, PROMPT, left=True),
        "completion_ids": padded(replies, REPLY),
        "advantages": ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten(),
        "num_items_in_batch": torch.tensor(sum(map(len, replies))),
    }
    masks = {f"{name}_mask": (inputs[f"{name}_ids"] > 0).long() for name in ("prompt", "completion")}
    return trainer, inputs | masks


def reply_logprobs(model, drawn, temperature):
    found = []
    for prompt, reply in drawn:
        with torch.no_grad():
            logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] / temperature
        found.append(logits.log_softmax(-1)[range(len(reply)), reply].tolist())
    return found


def move_adapter(wrapped, model, seed):
    random = np.random.default_rng(seed)
    for name, matrix in model.adapter.parameters.items():
        matrix[...] = random.normal(0, 0.05, matrix.shape)
        own = "base_model.model." + name.replace(".weight", ".default.weight")
        wrapped.get_parameter(own).data = torch.from_numpy(matrix.copy())
    model.mark_updated()


@pytest.mark.parametrize(
    ("device", "beta", "is_stale", "temperature", "kind"),
    [
        ("emulator", 0.0, False, 1.0, "llama"),
        ("emulator", 0.0, True, 1.0, "qwen3"),
        ("emulator", 0.5, True, 0.7, "llama"),
        ("gpu", 0.5, True, 0.7, "llama"),
    ],
)
def test_the_loss_and_gradients_are_trls(tmp_path, device, beta, is_stale, temperature, kind):
    reference, model = model_pair(kind)
    model.add_adapter(4, 12)
    wrapped = peft.get_peft_model(
        reference, peft.LoraConfig(r=4, lora_alpha=12, target_modules=list(model.adapter.targets))
    )
    drawn, random = samples(), np.random.default_rng(1)
    peer, inputs = in_trl(wrapped, tmp_path, drawn, beta=beta, temperature=temperature)
    shape = {"batch_size": 3, "seq_len": 64, "pack": True, "share_prefixes": True}
    with Trainer(model, loss="grpo", beta=beta, temperature=temperature, device=device, **shape) as trainer:
        inputs["ref_per_token_logps"] = padded(reply_logprobs(wrapped, drawn, temperature), REPLY)
        move_adapter(wrapped, model, seed=2)
        # Each is clearly inside the clipping range or clearly outside it, on either side.
        now = reply_logprobs(wrapped, drawn, temperature)
        old = [(each + random.choice([-0.5, -0.1, 0.1, 0.5], len(each))).tolist() for each in now]
        if is_stale:
            inputs["old_per_token_logps"] = padded(old, REPLY)
        (expected := peer._compute_loss(wrapped, inputs)).backward()

        own = advantages([{"reward": each} for each in REWARDS], GROUP).ravel()
        written = [
            Written(
                prompt,
                reply,
                {"advantages": [advantage] * len(reply)} | ({"old_logprobs": then} if is_stale else {}),
            )
            for (prompt, reply), advantage, then in zip(drawn, own, old, strict=True)
        ]
        (batch,) = reply_batches(written, 3, 64, Packing.TREES)
        loss, gradients = trainer.loss_and_grads(batch)
        clipped = trainer.score(batch).means.get("clipped", 0)
    assert abs(loss - expected.item()) < 2e-3
    assert max(relative_errors(gradients, gradients_of(wrapped)).values()) < 0.02
    assert clipped == pytest.approx(peer._metrics["train"]["clip_ratio/region_mean"][-1], abs=1e-6)
    assert (clipped > 0.05) == is_stale


def test_passes_add_up_to_one_batch_and_equal_groups_count_only_in_the_mean():
    drawn, own = samples(), advantages([{"reward": each} for each in REWARDS], GROUP).ravel()
    written = [Written(*each, {"advantages": [x] * len(each[1])}) for each, x in zip(drawn, own, strict=True)]
    differing, count = (
        [each for each in written if each.arrays["advantages"][0]],
        sum(len(r) for _, r in drawn),
    )
    reports = []
    for replies, rows, packing in [(written, 12, Packing.NONE), (differing, 1, Packing.TREES)]:
        batches = list(reply_batches(replies, rows, 32, packing))
        with Trainer(model_pair()[1], loss="grpo", batch_size=rows, seq_len=32, device="emulator") as trainer:
            trainer.step_over(batches, count, {}, lambda: None)
            reports.append((trainer.last, len(batches)))
    (whole, _), (in_parts, passes) = reports
    assert passes > 2 and len(differing) == 8
    assert in_parts.loss == pytest.approx(whole.loss, abs=1e-6)
    assert in_parts.grad_norm == pytest.approx(whole.grad_norm, rel=0.01)


def test_a_reply_with_no_reward_has_no_say_in_its_group():
    found = advantages([{"reward": each} for each in (1.0, None, 3.0, None, None, 5.0, 0.1, 0.1, 0.1)], 3)
    np.testing.assert_allclose(found, [[-(0.5**0.5), 0, 0.5**0.5], [0, 0, 0], [0, 0, 0]], atol=1e-4)


def test_a_batch_of_the_users_own_needs_advantages():
    tokens = np.ones((2, 33), int)
    with Trainer(model_pair()[1], loss="grpo", batch_size=2, seq_len=32, device="emulator") as trainer:
        assert trainer.step(Batch(tokens, None, advantages=np.array([1.0, -3.0]))) == pytest.approx(1.0)
        with pytest.raises(Error, match="needs a Batch with advantages"):
            trainer.step(tokens)


@pytest.mark.parametrize("packing", Packing)
@pytest.mark.parametrize("seed", range(8))
def test_every_reply_lies_once_after_its_own_prompt(packing, seed):
    random = np.random.default_rng(seed)

    def ids(least, most):
        return random.integers(1, 4, random.integers(least, most + 1)).tolist()

    start = ids(0, 6)
    prompts = [start + ids(1, 8) for _ in range(random.integers(1, 6))]
    drawn = [(prompt, ids(1, 10)) for prompt in prompts for _ in range(random.integers(1, 6))]
    written = [Written(prompt, reply, {"own": [10 * x for x in reply]}) for prompt, reply in drawn]
    found = []
    for batch in reply_batches(written, 2, 23, packing):
        np.testing.assert_equal(batch.arrays["own"], 10 * batch.tokens[:, 1:] * batch.mask)
        for tokens, mask in unpacked_replies(batch):
            if mask.any():
                first, last = np.flatnonzero(mask)[[0, -1]] + 1
                found.append((tokens[:first].tolist(), tokens[first : last + 1].tolist()))
    assert sorted(found) == sorted(drawn)


def test_a_group_computes_its_prompt_once():
    written = [Written(list(range(1, 41)), [50 + n, 60]) for n in range(8)]
    (batch,) = reply_batches(written, 1, 64, Packing.TREES)
    assert np.count_nonzero(batch.tokens[0, batch.segments[0] > 0] == 20) == 1
