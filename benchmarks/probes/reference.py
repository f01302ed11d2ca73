"""The loss of a Llama preset in plain numpy, in float64, to check a trainer against."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ane_train.model import ModelConfig


def llama_loss(config: ModelConfig, weights: Mapping[str, np.ndarray], tokens: np.ndarray) -> float:
    """Of one row of tokens, for a model with tied embeddings and as many key heads as query heads."""
    inputs, targets = tokens[:-1], tokens[1:]
    length, size = len(inputs), config.head_dim
    angles = np.outer(np.arange(length), config.rope_theta ** (-np.arange(0, size, 2) / size))
    future = np.triu(np.full((length, length), -np.inf), 1)

    def norm(x: np.ndarray, name: str) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * weights[f"{name}.weight"]

    def linear(x: np.ndarray, name: str) -> np.ndarray:
        return x @ weights[f"{name}.weight"].T

    def rotate(x: np.ndarray) -> np.ndarray:
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][inputs].astype(np.float64)
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            linear(h, f"{layer}.self_attn.{n}_proj").reshape(length, -1, size).swapaxes(0, 1) for n in "qkv"
        )
        attention = np.exp(_log_softmax(rotate(q) @ rotate(k).swapaxes(1, 2) / np.sqrt(size) + future))
        mixed = (attention @ v).swapaxes(0, 1).reshape(length, -1)
        x = x + config.residual_scale * linear(mixed, f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(h, f"{layer}.mlp.gate_proj"), linear(h, f"{layer}.mlp.up_proj")
        x = x + config.residual_scale * linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    logits = linear(norm(x, "model.norm"), "model.embed_tokens")
    return float(-_log_softmax(logits)[np.arange(length), targets].mean())


def _log_softmax(x: np.ndarray) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
