"""Turns options into a recipe, and says which options go together."""

from __future__ import annotations

from ane_train.kernels import Recipe
from ane_train.model import ModelConfig
from ane_train.options import Options, check_combination, with_defaults


def make_recipe(config: ModelConfig, options: Options, backward: bool = True) -> Recipe:
    check_combination(options, backward)
    options = with_defaults(options)
    rank, lanes = options.lora_rank, options.lanes or 1
    return Recipe(
        config,
        options.batch_size // lanes,
        options.seq_len,
        plan=options.plan,
        weights=options.weights,
        activation=options.activation,
        quantize=options.quantize,
        lora_rank=rank,
        lora_scale=(options.lora_alpha or 2 * rank) / rank if rank else 1.0,
        lora_targets=options.lora_targets if rank else (),
        backward=backward,
        norm_on_device=options.weights == "baked",
        dw_share=(options.dw_share or 0.0) * backward,
        classifier_share=options.classifier_share or 0.0,
        lanes=lanes,
    )
