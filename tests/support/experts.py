"""Small mixtures of experts that really choose, and inputs on which no choice is a near tie."""

import numpy as np
import torch
from support.gradients import gradients_of, random_tokens
from support.models import random_reference
from support.published import FULL, SLIDING

MARGIN = 0.02
"""The least gap in logits between a token's last chosen expert and the next. fp16 moves them by 0.002."""

_EXPERTS = {"hidden_size": 128, "num_experts": 11, "moe_intermediate_size": 64}
LARGE_GEMMA = {
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "intermediate_size": 192,
}
MIXTURES = {
    "qwen3_moe": _EXPERTS | {"num_experts_per_tok": 3, "norm_topk_prob": True},
    "qwen3_5_moe_text": _EXPERTS | {"num_experts_per_tok": 3},
    "gemma4_text": _EXPERTS | LARGE_GEMMA | {"enable_moe_block": True, "top_k_experts": 3},
}


def mixture(kind, **settings):
    return random_reference(kind, **MIXTURES[kind] | settings)


def routers_of(reference):
    return [each for each in reference.modules() if type(each).__name__.endswith("Router")]


def margins(reference, inputs):
    """Each input token's least gap in any layer, [rows, tokens]."""
    gaps = []

    def note(router, _, outputs):
        scores, _, chosen = outputs
        logits = scores.log() if hasattr(router, "per_expert_scale") else scores
        ranked = logits.sort(descending=True).values
        gaps.append(ranked[:, chosen.shape[1] - 1] - ranked[:, chosen.shape[1]])

    hooks = [router.register_forward_hook(note) for router in routers_of(reference)]
    with torch.no_grad():
        reference(torch.as_tensor(inputs))
    for hook in hooks:
        hook.remove()
    return torch.stack(gaps).amin(dim=0).reshape(inputs.shape).numpy()


def clear_tokens(reference, rows, seq_len):
    """Random tokens, of which each is drawn again until its routes are no near ties."""
    tokens, random = random_tokens(320, rows, seq_len), np.random.default_rng(1)
    for _ in range(200):
        if not (is_near := margins(reference, tokens[:, :-1]) < MARGIN).any():
            return tokens
        tokens[:, :-1][is_near] = random.integers(320, size=is_near.sum())
    raise AssertionError("some routes stay near ties")


def send_all_to(reference, expert):
    """Makes every token's first choice that expert, by a channel that all embeddings share."""
    reference.get_input_embeddings().weight.data[:, 0] = 3
    for router in routers_of(reference):
        weight = getattr(router, "proj", router).weight.data
        weight[:, 0] = 0
        weight[expert, 0] = 0.7


def balanced_loss_and_grads(reference, tokens, is_input=None):
    """The loss with transformers' own balancing term, over the inputs that are no padding."""
    tokens = torch.as_tensor(tokens)
    is_input = torch.ones(tokens[:, 1:].shape, dtype=bool) if is_input is None else torch.as_tensor(is_input)
    reference.zero_grad()
    outputs = reference(tokens[:, :-1], attention_mask=is_input.long(), output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(outputs.logits[is_input], tokens[:, 1:][is_input])
    loss = loss + reference.config.router_aux_loss_coef * outputs.aux_loss
    loss.backward()
    return loss.item(), outputs.aux_loss.item(), gradients_of(reference)
