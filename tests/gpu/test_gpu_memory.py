"""The estimate of the GPU's memory against MLX's own count."""

import dataclasses
import gc

import mlx.core as mx
import numpy as np
import pytest
from support.gradients import random_tokens

import ane_train
from ane_train.autotune.memory import Budget
from ane_train.model import PRESETS, Model

QUANTIZED = {"lora_rank": 4, "quantize": "int4"}
WIDE = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 2, "vocab_size": 300}
EXPERTS = {
    "model_type": "qwen3_moe",
    "qk_norm": True,
    "num_hidden_layers": 2,
    "vocab_size": 300,
    "own": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
    | {"has_experts": [True], "norm_topk_prob": True},
}


@pytest.mark.parametrize(
    ("shape", "rows", "length", "options"),
    [
        ({"num_hidden_layers": 8}, 2, 32, QUANTIZED),
        ({"num_hidden_layers": 8}, 2, 32, QUANTIZED | {"recompute": "on"}),
        ({"num_hidden_layers": 1, "vocab_size": 300}, 1, 512, QUANTIZED),
        (WIDE, 1, 8, {"lora_rank": 4}),
        (WIDE, 1, 8, {}),
        ({"vocab_size": 32000}, 1, 8, {"lora_rank": 4}),
        (EXPERTS, 2, 64, QUANTIZED),
        (EXPERTS, 1, 8, {"lora_rank": 4}),
        (EXPERTS, 1, 8, {}),
    ],
    ids=[
        "deep",
        "recomputed",
        "long",
        "16 bits",
        "every weight",
        "many words",
        "experts",
        "16-bit experts",
        "every expert",
    ],
)
def test_the_estimate_is_near_the_peak_of_a_step(shape, rows, length, options):
    model = Model.random(dataclasses.replace(PRESETS["tiny"], max_position_embeddings=512, **shape))
    if options:
        model.parameters = {name: each.astype(np.float16) for name, each in model.parameters.items()}
    gc.collect()  # or an earlier test's arrays would count as held, and then go
    held = mx.get_active_memory()
    with ane_train.Trainer(model, device="gpu", batch_size=rows, seq_len=length, **options) as trainer:
        trainer._executor.prepare()
        if options:  # Frozen weights are another part of the estimate.
            held = mx.get_active_memory()
        mx.reset_peak_memory()
        for _ in range(3):  # How far MLX runs ahead varies, and the estimate is for the furthest.
            trainer.step(random_tokens(300, rows, length))
        estimate = Budget.of(model).estimate(trainer.resolved_options).parts["GPU"]
    assert 0.8 < estimate / (mx.get_peak_memory() - held) < 1.4
