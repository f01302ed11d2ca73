"""Estimates what the GPU holds beside the model's stored weights."""

from __future__ import annotations

import math

from ane_train.gpu.limits import MOST_LOGITS, MOST_WIDENED, QUERY_BLOCK
from ane_train.kernels import Spec
from ane_train.model.experts import experts_of
from ane_train.model.layers import Attention, Branch

# These follow MLX's own count of its peak, which tests/gpu/test_gpu_memory.py holds them to.
VALUE_COPIES = 5
"""Of a branch's values: those that are made again, their gradients, and those of the branch beside it."""
SCORE_COPIES = 4
LOGIT_COPIES = 6
"""Two chunks of logits are under way at once, each with its softmax and its gradient."""
FORWARD_COPIES = 2
"""Of any of these, where there is no backward pass."""


def gpu_bytes(spec: Spec, rows: int, is_quantized: bool, is_shared: bool) -> int:
    """Counts activations, and for a model whose weights all train, their copy and their gradients."""
    network, tokens = spec.config.network, rows * spec.seq_len
    widens, table = not is_quantized and not spec.trains_base, network.head.outputs * network.stem.width
    in_branch = max(_working_bytes(spec, each, rows, widens) for layer in network.layers for each in layer)
    logits = min(MOST_LOGITS, tokens * network.head.outputs)
    in_head = 4 * (LOGIT_COPIES if spec.backward else FORWARD_COPIES) * logits
    in_head += 4 * 2 * (table if spec.trains_base else min(MOST_WIDENED, table) * widens)
    total = max(in_branch, in_head)
    if spec.trains_base:
        # Beside the device, gradients wait for it to finish with the buffer.
        total += 4 * spec.config.parameter_count() * (2 if is_shared else 1)
    for layer in network.layers[len(network.layers) - spec.backward_layers :]:
        total += tokens * sum(_kept_bytes(spec, branch) for branch in layer)
    return total


def _kept_bytes(spec: Spec, branch: Branch) -> int:
    """Counts what a token keeps for the backward pass."""
    products = branch.linears if branch.post_norm else branch.linears[:-1]
    values = 0 if spec.recompute else sum(each.result.width for each in products)
    return 4 * branch.input.width + (4 if branch.is_recurrent else 2) * values


def _working_bytes(spec: Spec, branch: Branch, rows: int, widens: bool) -> int:
    values = sum(node.result.width for node in branch.nodes)
    if experts := experts_of(branch):
        # Each choice has its own copy of the token, going in and coming out.
        values += experts.router.top_k * 2 * (experts.result.width + experts.width)
    queries = spec.seq_len if spec.seq_len <= 2 * QUERY_BLOCK else QUERY_BLOCK
    scores = queries * sum(node.result.heads for node in branch.nodes if isinstance(node, Attention))
    live = (
        VALUE_COPIES * values + SCORE_COPIES * scores if spec.backward else FORWARD_COPIES * (values + scores)
    )
    sizes = [math.prod(linear.shape) for linear in branch.linears]
    # A weight that trains has a gradient here, and a 16-bit one has a block in fp32.
    weights = 2 * sum(sizes) if spec.trains_base else sum(min(MOST_WIDENED, size) for size in sizes) * widens
    if experts and (spec.trains_base or widens):  # A stack is widened whole.
        weights += experts.count * experts.values_per_expert * (2 if spec.trains_base else 1)
    return 4 * (rows * spec.seq_len * live + weights)
