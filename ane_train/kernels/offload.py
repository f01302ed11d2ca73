"""Stages for work that the host does unless asked to share it: weight gradients and the classifier."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ane_train.kernels.ports import Operand, Role
from ane_train.kernels.recipe import Block, Recipe, aligned
from ane_train.kernels.scope import Scope

MOST_CHUNK_ROWS = 8192
"""Vocabulary rows in one dispatch: within every chip's contraction limit, and under 32 MB of weights."""

LOGITS_HELD = 1 << 24


def weight_gradients(block: Block) -> Callable[[Scope], None]:
    def stage(scope: Scope) -> None:
        graph, tokens = scope.graph, scope.recipe.tokens
        for projection in block.projections:
            dy = graph.mul(scope[f"d_{projection.result}"], scope.level(f"dw_{projection.name}_gain"))
            x = scope[projection.source]
            rows, columns = dy.shape[1], aligned(x.shape[1])
            if columns != x.shape[1]:
                x = graph.concat([x, graph.constant(np.zeros((1, columns - x.shape[1], 1, tokens)))], axis=1)
            dy, x = graph.reshape(dy, (1, 1, rows, tokens)), graph.reshape(x, (1, 1, columns, tokens))
            product = graph.matmul(dy, x, transpose_y=True)
            scope[f"dw_{projection.name}"] = graph.reshape(product, (1, rows, 1, columns))

    return stage


def classifier_tokens(recipe: Recipe) -> int:
    """Tokens whose logits are held at once, so that memory does not grow as vocabulary times tokens."""
    return min(recipe.tokens, max(256, aligned(LOGITS_HELD // recipe.config.vocab_size)))


def logit_buffers(recipe: Recipe) -> int:
    """Two if the sgemm queue reads one chunk's gradient while the next chunk's logits are made."""
    return 2 if recipe.trains_base and recipe.tokens > classifier_tokens(recipe) else 1


def classifier_chunks(recipe: Recipe, vocabulary: int) -> list[slice]:
    """The leading rows of the vocabulary that the device takes, in nearly equal chunks."""
    rows = round(vocabulary * recipe.classifier_share)
    if not rows:
        return []
    size = aligned(-(-rows // -(-rows // MOST_CHUNK_ROWS)))
    return [slice(start, min(start + size, rows)) for start in range(0, rows, size)]


def classify(rows: int, backward: bool) -> Callable[[Scope], None]:
    def stage(scope: Scope) -> None:
        width, tokens = aligned(scope.recipe.config.hidden_size), classifier_tokens(scope.recipe)
        table = Operand("classifier", Role.PARAMETER, (1, rows, 1, width))
        if backward:
            d_logits = scope.take("d_logits", (1, rows, 1, tokens))
            scope["d_features"] = scope.multiply(table, d_logits, transpose=True)
        else:
            scope["logits"] = scope.multiply(table, scope.take("features", (1, width, 1, tokens)))

    return stage
