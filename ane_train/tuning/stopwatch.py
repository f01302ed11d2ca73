"""Times a set of choices on a scale model: a few of the layers, and as small a part of the vocabulary."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import numpy as np

from ane_train.model import Model
from ane_train.options import Options
from ane_train.runtime import Counters, Dispatcher, Pipeline, Schedule
from ane_train.runtime.batch import check_batch
from ane_train.runtime.executor import Engine
from ane_train.tuning.selection import Work

TRAINED_DEPTH = 4
"""Enough for the sgemm queue to fill, and for a quarter of the layers to send their dW to the device."""

REPEATS = 3


def now() -> float:
    return perf_counter()


def scale_model(work: Work, options: Options) -> Work:
    """It only reads the model's arrays. Frozen layers overlap with nothing, so one of them is enough."""
    model, config = work.model, work.model.config
    depth = min(config.num_hidden_layers, TRAINED_DEPTH if work.recipe(options).trains_base else 1)
    words = max(2, (work.vocabulary or config.vocab_size) * depth // config.num_hidden_layers)
    shallow = replace(config, num_hidden_layers=depth, vocab_size=min(words, config.vocab_size))
    copy = Model(
        shallow,
        {name: model.parameters[name][: shape[0]] for name, shape in shallow.parameter_shapes().items()},
    )
    if options.lora_rank:
        copy.add_adapter(options.lora_rank, options.lora_alpha, options.lora_targets)
    return replace(work, model=copy, vocabulary=None)


def time_pass(work: Work, options: Options) -> float:
    """The seconds of the quickest of a few passes, forward and backward where the work has both."""
    return _time_kernels(work, options) if work.kernels else _time_engine(work, options)


def _time_engine(work: Work, options: Options) -> float:
    model, recipe = work.model, work.recipe(options)
    gradients = model.trainable().zeros_like() if recipe.backward else None
    shape = (recipe.rows, recipe.seq_len + 1)
    batch = check_batch(
        recipe, np.random.default_rng(0).integers(model.config.vocab_size, size=shape), None, False
    )
    engine = Engine(model, recipe, work.device, gradients, budget=options.compile_budget)
    try:
        return _quickest(lambda: engine.backward(batch) if recipe.backward else engine.loss(batch))
    finally:
        engine.close()


def _time_kernels(work: Work, options: Options) -> float:
    assert work.kernels is not None
    kernels, counters = work.kernels(work.recipe(options)), Counters()
    pipeline = Pipeline(work.model, work.device, kernels, counters, budget=options.compile_budget)
    schedule = Schedule(counters)
    dispatcher = Dispatcher(pipeline, schedule, layer=0)
    for kernel in kernels:
        dispatcher.start(kernel)
    dispatcher.finish()
    try:
        pipeline.prepare()
        return _quickest(schedule.run)
    finally:
        pipeline.programs.close()


def _quickest(run: Callable[[], object]) -> float:
    run()  # It stages, finds its levels and wakes the device.
    times = []
    for _ in range(REPEATS):
        start = now()
        run()
        times.append(now() - start)
    return min(times)
