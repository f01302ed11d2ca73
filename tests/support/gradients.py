"""Losses and gradients from transformers and peft, and their distance from ours."""

import numpy as np
import torch


def random_tokens(vocabulary, rows, seq_len, seed=0):
    return np.random.default_rng(seed).integers(0, vocabulary, (rows, seq_len + 1))


def reference_loss(reference, tokens, mask=None):
    tokens = torch.as_tensor(np.asarray(tokens), dtype=torch.long)
    logits = reference(tokens[:, :-1]).logits
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
    )
    return losses.mean() if mask is None else losses[torch.as_tensor(mask).flatten()].mean()


def reference_loss_and_grads(reference, tokens, mask=None):
    reference.zero_grad()
    loss = reference_loss(reference, tokens, mask)
    loss.backward()
    return loss.item(), gradients_of(reference)


def gradients_of(reference):
    return {
        name.removeprefix("base_model.model.").replace(".default", ""): parameter.grad.numpy().copy()
        for name, parameter in reference.named_parameters()
        if parameter.requires_grad
    }


def relative_errors(ours, theirs):
    assert ours.keys() == theirs.keys()
    return {
        name: float(np.linalg.norm(ours[name] - grad) / np.linalg.norm(grad)) for name, grad in theirs.items()
    }


def assert_matches(trainer, reference, tokens, mask=None, tolerance=0.01):
    loss, grads = trainer.loss_and_grads(tokens, mask)
    expected_loss, expected = reference_loss_and_grads(reference, tokens, mask)
    assert abs(loss - expected_loss) < 2e-3
    errors = relative_errors(grads, expected)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
