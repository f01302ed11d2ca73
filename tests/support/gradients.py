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
    constants = {name for name in ours if name.endswith("layer_scalar")}
    assert not any(ours[name].any() for name in constants)
    assert ours.keys() - constants == theirs.keys() - constants
    return {
        name: float(np.linalg.norm(ours[name] - grad) / np.linalg.norm(grad))
        for name, grad in theirs.items()
        if name not in constants
    }


def usual_tolerance(reference):
    """Gemma 4's example is three times as deep, and the delta rule normalises outputs that are nearly 0."""
    return 0.02 if reference.config.model_type.startswith(("gemma4", "qwen3_5")) else 0.01


def assert_matches(trainer, reference, tokens, mask=None, tolerance=None):
    tolerance = tolerance or usual_tolerance(reference)
    loss, grads = trainer.loss_and_grads(tokens, mask)
    expected_loss, expected = reference_loss_and_grads(reference, tokens, mask)
    assert abs(loss - expected_loss) < 2e-3
    errors = relative_errors(grads, expected)
    assert {name: error for name, error in errors.items() if not error < tolerance} == {}
