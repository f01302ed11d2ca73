"""The trial of a whole training step on one unit, with its power."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from ane_train import mil
from ane_train.autotune.cost import SPEED_RANGE, CostModel
from ane_train.autotune.memory import Budget
from ane_train.device import Device
from ane_train.device.power import PowerMeter
from ane_train.formats.hf.quantized_config import Storage
from ane_train.gpu import open_gpu
from ane_train.kernels import Spec
from ane_train.model import Model, ModelConfig
from ane_train.model.parameters import uniform
from ane_train.options import FIELDS, Options
from ane_train.probes.timing import Row, Skipped
from ane_train.reports.trial import FIGURE, Each, OrNull, Trial, is_whole
from ane_train.runs.trainer import Trainer
from ane_train.support.checks import NOT_NEGATIVE
from ane_train.support.errors import Error

FEWEST_STEPS = 3
AGREEMENT = {"first_loss": 0.005, "first_grad_norm": 0.05}
"""How far apart, relatively, the two units may be on the same weights and tokens."""

SETTLED = ("plan", "weights", "activation", "recompute", "avoid")
"""The choices that a Mac's faults or its memory may change."""


@dataclass(frozen=True)
class Step(Trial):
    """Forward, backward and an update, on random weights and tokens."""

    title: str
    config: ModelConfig
    unit: str
    """`ane` or `gpu`."""
    options: dict[str, Any]
    seconds: float = 5.0
    """Some chips update their energy counters only every few seconds."""

    shape: ClassVar = {
        "setup_s": FIGURE,
        **dict.fromkeys(AGREEMENT, NOT_NEGATIVE),
        "step_s": FIGURE,
        "tokens_per_s": FIGURE,
        "choices": OrNull({name: FIELDS[name].metadata["kind"] for name in SETTLED}),
        "watts": OrNull(Each(NOT_NEGATIVE)),
    }

    @property
    def name(self) -> str:
        return f"{self.title} on {self.unit}"

    def measure(self, device: Device) -> Iterator[Row]:
        options = Options(accum=1, warmup=0, lr=1e-5, **self.options)
        self._require_unit_and_memory(options)
        model = _frozen_model(self.config) if options.lora_rank else Model.random(self.config)
        random, shape = np.random.default_rng(0), (options.batch_size, options.seq_len + 1)
        chip = device.chip.name if self.unit == "ane" else None
        start = time.perf_counter()
        with Trainer(model, options.giving(device=self.unit, chip=chip)) as trainer:

            def step() -> float:
                tokens, began = random.integers(self.config.vocab_size, size=shape), time.perf_counter()
                loss = trainer.step(tokens)
                if trainer.skipped_updates or not math.isfinite(loss):
                    raise Error(f"step {trainer.steps_done} overflowed, so its time means nothing")
                return time.perf_counter() - began

            step()
            assert trainer.last
            choices = {name: getattr(trainer.resolved_options, name) for name in SETTLED}
            yield {
                "setup_s": time.perf_counter() - start,
                "first_loss": trainer.last.loss,
                "first_grad_norm": trainer.last.grad_norm,
                "choices": choices if self.unit == "ane" else None,
            }
            if self.unit == "gpu":
                yield {"gpu": trainer.device.description}
            samples: list[float] = []
            with PowerMeter() as meter:
                while len(samples) < FEWEST_STEPS or sum(samples) < self.seconds:
                    samples.append(step())
                energy = meter.read()
        median = statistics.median(samples)
        yield {
            "step_s": median,
            "tokens_per_s": options.batch_size * options.seq_len / median,
            "watts": energy and {part: joules / sum(samples) for part, joules in asdict(energy).items()},
        }

    def differences(self, row: Row, chip: mil.Chip, section: Mapping[str, Row]) -> Iterator[str]:
        if self.unit != "ane":
            return  # Nothing models the GPU.
        settled = {name: row["choices"][name] for name in SETTLED} if row["choices"] else {}
        spec = Spec.of(self.config, Options(accum=1, **self.options | settled))
        modelled = CostModel(chip).step(spec).seconds
        slowest, quickest = (modelled / factor for factor in SPEED_RANGE)
        if not quickest <= row["step_s"] <= slowest:
            yield f"{row['step_s']:.3g} s a step; the cost model gives {quickest:.3g} to {slowest:.3g}"
        if (gpu := section.get(f"{self.title} on gpu")) and is_whole(gpu):
            for name, tolerance in AGREEMENT.items():
                if abs(row[name] - gpu[name]) > tolerance * gpu[name]:
                    yield f"{name} is {row[name]:.4g}; the GPU gives {gpu[name]:.4g}"

    def _require_unit_and_memory(self, options: Options) -> None:
        try:
            if self.unit == "gpu":
                open_gpu("this step")
            storage = Storage("bfloat16" if options.lora_rank else "float32")
            Budget(self.config, storage).check(options.replace(device=self.unit))
        except Error as error:
            raise Skipped(str(error)) from None


def _frozen_model(config: ModelConfig) -> Model:
    """Makes a model in bf16, as most are published. Its weights repeat, as drawing each takes too long."""
    random = np.random.default_rng(0)
    draw = uniform(random, (1 << 21,), 0.02 * math.sqrt(3)).astype(ml_dtypes.bfloat16)
    parameters: dict[str, Any] = {}
    for name, shape in config.parameter_shapes().items():
        # Each has a period of its own, which is odd so that no two rows are equal.
        period = draw[2 * random.integers(len(draw) // 4) + 1 :]
        parameters[name] = np.resize(period, shape) if len(shape) == 2 else np.ones(shape, draw.dtype)
    return Model(config, parameters)
