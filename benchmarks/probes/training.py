"""Baked against dynamic training, by the wall clock, with the share that goes into compiling."""

from __future__ import annotations

import math
import time

import numpy as np

import ane_train
from ane_train.device import Device
from ane_train.options import Options
from ane_train.probes.timing import Row, summary
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from probes.reference import llama_loss
from probes.sizes import Sizes

LOSS_TOLERANCE = 0.01
GRADIENT_TOLERANCE = 0.03
NUDGE = 1e-3


def train(device: Device, sizes: Sizes, weights: str) -> Row:
    """Each sample is `accum` steps, with one update among them and the rebuilding that follows it."""
    model = ane_train.load(sizes.model)
    tokens = np.random.default_rng(0).integers(0, model.config.vocab_size, (1, sizes.seq_len + 1))
    with ane_train.Trainer(
        model,
        Options.from_keywords(device=device.name, weights=weights),
        chip=device.chip.name,
        arithmetic="fast",
        plan="classic",
        activation="exp",
        dw_share=0.0,
        classifier_share=0.0,
        batch_size=1,
        seq_len=sizes.seq_len,
        accum=sizes.accum,
        lr=1e-4,
        warmup=0,
        compile_budget=ANE_COMPILE_BUDGET,
    ) as trainer:
        if (chosen := trainer.resolved_options.weights) != weights:
            raise ane_train.Error(f"the trainer chose {chosen} weights in place of {weights}")
        first_loss = trainer.step(tokens)
        first_compile = trainer.phase_seconds["compile"]
        samples: list[float] = []
        rebuilt = 0
        while len(samples) < sizes.updates and trainer.device.compiles + rebuilt <= ANE_COMPILE_BUDGET:
            compiles, start = trainer.device.compiles, time.perf_counter()
            for _ in range(sizes.accum):
                trainer.step(tokens)
            samples.append(time.perf_counter() - start)
            rebuilt = trainer.device.compiles - compiles
        compiling = trainer.phase_seconds["compile"] - first_compile
        errors = check_trainer(trainer, tokens, first_loss)
    trained = len(samples) * sizes.accum * sizes.seq_len
    return {
        **summary(samples),
        **errors,
        "tokens_per_s": trained / sum(samples),
        "tokens_per_s_without_compiling": trained / (sum(samples) - compiling),
        "compile_share": compiling / sum(samples),
        "compiles_per_update": rebuilt,
        "first_compile_s": first_compile,
    }


def check_trainer(trainer: ane_train.Trainer, tokens: np.ndarray, first_loss: float) -> Row:
    """The loss must have fallen by more than its tolerance, or programs with stale weights would pass."""
    if trainer.skipped_updates:
        raise ane_train.Error(f"{trainer.skipped_updates} updates were skipped, which flatters the times")
    config, weights = trainer.model.config, trainer.model.trainable().arrays
    loss, gradients = trainer.loss_and_grads(tokens)
    expected = llama_loss(config, weights, tokens[0])
    if not abs(loss - expected) <= LOSS_TOLERANCE:
        raise ane_train.Error(f"the trainer's loss is {loss:.4f}, but numpy's is {expected:.4f}")
    if not expected < first_loss - 2 * LOSS_TOLERANCE:
        raise ane_train.Error(f"training took the loss only from {first_loss:.4f} to {expected:.4f}")

    # Along a true gradient, the loss rises at the rate of that gradient's norm.
    layers = {name: gradient for name, gradient in gradients.items() if ".layers." in name}
    norm = math.sqrt(sum(np.square(gradient, dtype=np.float64).sum() for gradient in layers.values()))
    if not 0 < norm < math.inf:
        raise ane_train.Error(f"the layers' gradient has the norm {norm}")
    above, below = (
        llama_loss(config, weights | {n: weights[n] + step / norm * g for n, g in layers.items()}, tokens[0])
        for step in (NUDGE, -NUDGE)
    )
    slope = (above - below) / (2 * NUDGE)
    error = abs(slope / norm - 1)
    if not error <= GRADIENT_TOLERANCE:
        raise ane_train.Error(f"the gradient promises a slope of {norm:.4g}, but numpy finds {slope:.4g}")
    return {"loss_error": abs(loss - expected), "relative_error": error, "tolerance": GRADIENT_TOLERANCE}
