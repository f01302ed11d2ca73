"""The weights that `--quantize int8` computes with, for a reference model."""

import torch


def round_to_int8(adapted):
    """Rounds the frozen projections of a peft model in place."""
    with torch.no_grad():
        for name, weight in adapted.named_parameters():
            if name.endswith("base_layer.weight"):
                step = (weight.abs().amax(1, keepdim=True) / 127).half().float()
                weight.copy_((weight / step).round().clamp(-127, 127) * step)
