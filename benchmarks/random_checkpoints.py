"""Writes checkpoints of real models' shapes with random weights, a few rows at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ane_train.formats import peek_config
from ane_train.formats.io import tensor_file
from ane_train.model import ModelConfig
from ane_train.model.mapped import row_blocks
from ane_train.model.parameters import uniform
from ane_train.model.quantized import GROUP_SIZE, group_names, is_quantizable
from ane_train.probes.workloads import LLAMA_1B

BOUND = 0.02 * math.sqrt(3)
"""Of uniform weights with the usual deviation of 0.02."""


def _llama(
    width: int, inner: int, layers: int, heads: tuple[int, int], words: int, tied: bool
) -> dict[str, Any]:
    return LLAMA_1B | {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": words,
        "tie_word_embeddings": tied,
    }


def _qwen3_moe(
    width: int, inner: int, layers: int, heads: tuple[int, int], experts: tuple[int, int], words: int
) -> dict[str, Any]:
    return {
        "model_type": "qwen3_moe",
        "hidden_size": width,
        "moe_intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": 128,
        "num_experts": experts[0],
        "num_experts_per_tok": experts[1],
        "norm_topk_prob": True,
        "vocab_size": words,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


SHAPES = {
    "Llama-3.2-1B": LLAMA_1B,
    "Llama-3.2-3B": _llama(3072, 8192, 28, (24, 8), 128256, tied=True),
    "Llama-3.1-8B": _llama(4096, 14336, 32, (32, 8), 128256, tied=False),
    "SmolLM2-135M": _llama(576, 1536, 30, (9, 3), 49152, tied=True),
    "Qwen3-0.6B, with Llama's vocabulary": _llama(1024, 3072, 28, (16, 8), 128256, tied=True)
    | {"model_type": "qwen3", "head_dim": 128},
    "narrow": _llama(128, 384, 32, (4, 2), 1024, tied=False),
    "narrow-experts": _qwen3_moe(128, 64, 32, (1, 1), (8, 2), 1024),
    "Qwen3-30B-A3B": _qwen3_moe(2048, 768, 48, (32, 4), (128, 8), 151936),
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "vocab_size": 248320,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    },
}


def write_checkpoint(folder: Path, shape: dict[str, Any], bits: int) -> None:
    """In bf16 if `bits` is 16, and else as mlx-lm quantises."""
    settings = dict(shape)
    if bits != 16:
        settings["quantization"] = {"bits": bits, "group_size": GROUP_SIZE}
    (folder / "config.json").write_text(json.dumps(settings))
    layout: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name, size in _shapes_in_mlx_lm(peek_config(folder)):
        if bits == 16 or not is_quantizable(size):
            layout[name] = "BF16", size
        else:
            layout[name] = "U32", (*size[:-1], size[-1] * bits // 32)
            layout |= dict.fromkeys(group_names(name), ("BF16", (*size[:-1], size[-1] // GROUP_SIZE)))
    tensor_file.write_tensors(folder / "model.safetensors", layout, _blocks(layout, bits))


def _shapes_in_mlx_lm(config: ModelConfig) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the weights, with a stack of experts for each of their three projections."""
    for name, size in config.parameter_shapes().items():
        layer, is_stack, stack = name.partition(".experts.")
        if not is_stack:
            yield name, size
            continue
        for kind in (kinds := stack.split("_")[:-1]):
            yield f"{layer}.switch_mlp.{kind}_proj.weight", (size[0], size[1] // len(kinds), size[2])


def _blocks(layout: tensor_file.Layout, bits: int) -> Iterator[np.ndarray]:
    random, bf16 = np.random.default_rng(0), tensor_file.numpy_type("BF16")
    # Drawing every weight would take minutes, so each block is a piece of one long draw.
    floats, codes = (
        uniform(random, (1 << 24,), BOUND).astype(bf16),
        random.integers(0, 2**32, 1 << 24, np.uint32),
    )
    constants = {"scales": 2 * BOUND / (2**bits - 1), "biases": -BOUND}
    for name, (kind, shape) in layout.items():
        if len(shape) == 1 or name.endswith(tuple(constants)):
            yield np.full(shape, constants.get(name.rpartition(".")[2], 1.0), bf16)
            continue
        for rows in row_blocks(shape):
            draw, count = codes if kind == "U32" else floats, (rows.stop - rows.start) * math.prod(shape[1:])
            yield draw[random.integers(len(draw) - count) :][:count]
