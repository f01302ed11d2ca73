"""What the families with experts share: their settings, and the layouts in which checkpoints hold them."""

from __future__ import annotations

import re
from typing import Any

from ane_train.model.architectures.settings import Settings, count
from ane_train.model.hyperparameters import Hyperparameters
from ane_train.model.stacked import part_name
from ane_train.support.checks import real
from ane_train.support.errors import Error

BALANCING = "router_aux_loss_coef"
_MOST_EXPERTS = 1 << 12
_BANDS = {"gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0)}


def read_experts(settings: Settings, top_k: str) -> dict[str, Any]:
    """Reads how many experts there are, how wide, and under the key `top_k` how many a token takes."""
    # transformers saves the count under another name in some families.
    experts = {"num_experts": settings.get("num_local_experts", settings.get("num_experts"))}
    total, weight = count(experts, "num_experts", most=_MOST_EXPERTS), settings.get(BALANCING) or 0.0
    return {
        "num_experts": total,
        top_k: count(settings, top_k, most=total),
        "moe_intermediate_size": count(settings, "moe_intermediate_size", most=1 << 20),
        BALANCING: float(real("a number, 0 or more", lambda x: x >= 0).check(BALANCING, weight)),
    }


def name_parts(c: Hyperparameters, tensors: dict[str, Any], module: str, in_mlx_lm: str) -> None:
    """Renames the experts' tensors as parts of transformers' two stacks, in place. No values are read.

    Older checkpoints have three matrices for each expert of `module`, and mlx-lm has three stacks.
    """
    owner = rf"({re.escape(in_mlx_lm)}|{re.escape(module)}\.(0|[1-9]\d*))"
    pattern = re.compile(rf"(.+\.\d+)\.{owner}\.({'|'.join(_BANDS)})\.(weight|scales|biases)")
    for found in filter(None, map(pattern.fullmatch, list(tensors))):
        layer, _, expert, projection, kind = found.groups()
        (stack, band), tensor = _BANDS[projection], tensors.pop(found[0])
        if tensor.ndim != (2 if expert else 3) or (not expert and len(tensor) != c.own.get("num_experts")):
            raise Error(f"tensor {found[0]} is {list(tensor.shape)}, which does not suit the model's experts")
        name = part_name(f"{layer}.{module}.{stack}", band, int(expert or 0)).removesuffix("weight")
        tensors[name + kind] = tensor.reshape(-1, tensor.shape[-1])
