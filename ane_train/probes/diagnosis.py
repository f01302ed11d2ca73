"""The checks behind `doctor`: every kind of kernel, and a small model's gradients."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ane_train.device import Device, TransientError
from ane_train.formats.hf.config import parse_config
from ane_train.kernels import Kernel, Plan, Spec
from ane_train.kernels.forms import AVOIDABLE, FORMS, Form, forms_of
from ane_train.model import PRESETS, PROJECTION_PATHS, Model, ModelConfig
from ane_train.model.architectures import ARCHITECTURES, ENCODERS, Architecture
from ane_train.model.architectures.base import SIZES
from ane_train.options import Options
from ane_train.runs.trainer import Trainer
from ane_train.runtime.programs import ANE_COMPILE_BUDGET
from ane_train.selftest import (
    FailedForms,
    FormSearch,
    SelfTestError,
    Verifier,
    WrongNumbersError,
    relative_error,
    structure_key,
)
from ane_train.selftest.form_search import spellings_of, without
from ane_train.support.errors import Error

SMALL = replace(PRESETS["tiny"], num_hidden_layers=2, num_key_value_heads=2, vocab_size=256)

TRAINING: dict[str, dict[str, Any]] = {
    "classic, packed, sigmoid": {"plan": "classic", "weights": "packed", "activation": "sigmoid"},
    "classic, packed": {"plan": "classic", "weights": "packed"},
    "fused, packed": {"plan": "fused", "weights": "packed"},
    "fused, separate": {"plan": "fused", "weights": "separate"},
}
"""From the forms that most Macs have run to the usual choice."""

EXTRAS: dict[str, dict[str, Any]] = {
    "dW and classifier": {"dw_share": 1.0, "classifier_share": 1.0},
    "second forms": {"avoid": AVOIDABLE},
    "baked": {"weights": "baked"},
    "LoRA on int8": {"lora_rank": 8, "quantize": "int8", "weights": "baked"},
}

OWN_GROUPS = ("fused, separate", "generation", *TRAINING, *EXTRAS)
"""The kernels of the model that is checked, with the most used first."""

MOST_FAULTS = 5
"""A burst of refused programs can stall the system's compiler for every app."""

MOST_KERNELS = ANE_COMPILE_BUDGET // 2
"""A process can compile only so much. The rest is for the arithmetic, the gradients and tracing faults."""
GRADIENT_COMPILES = 12
"""Enough for any plan of the small model."""

GRADIENT_TOLERANCE = 0.03
LOSS_CHANGE = 0.08
"""Of a finite difference: far above the noise of fp16, and small enough for the loss to be straight."""

PARTS = ("embed_tokens", *PROJECTION_PATHS, "norm")


@dataclass(frozen=True)
class Check:
    group: str
    name: str
    status: str
    """`passed`, `failed` or `skipped`."""
    difference: float | None = None
    problem: str | None = None
    forms: dict[str, str] = field(default_factory=dict)
    """Each form that is to blame, and how its smallest program failed."""
    has_forms: tuple[str, ...] = ()
    """Every form in the kernel's program."""


def check_kernels(
    device: Device, config: ModelConfig, options: Options, most: int = MOST_KERNELS
) -> Iterator[Check]:
    """Whatever the cache says. A program that several groups share is run once."""
    groups = dict(kernel_groups(config, options))
    chosen, checker = choose_programs(groups, most), _KernelChecker(device)
    done: dict[str, Check] = {}
    for group, kernels in groups.items():
        for kernel in kernels:
            # Under another family's name, the kernels that it shares would seem to vouch for its own.
            if (key := _key(kernel)) not in chosen or (key in done and group not in OWN_GROUPS):
                continue
            if key not in done:
                check = checker.check(kernel, len(chosen) - len(done) + GRADIENT_COMPILES)
                forms = forms_of(spellings_of(kernel, _functions(kernel)))
                done[key] = replace(check, has_forms=tuple(form.name for form in forms))
            yield replace(done[key], group=group, name=kernel.name)


def choose_programs(groups: Mapping[str, list[Kernel]], most: int = MOST_KERNELS) -> dict[str, Kernel]:
    """Each that brings a new spelling of a form, then the model's own others up to `most`.

    So a new family adds a program only if it adds a spelling.
    """
    chosen: dict[str, Kernel] = {}
    seen: set[str] = set()
    own = [kernel for name in OWN_GROUPS for kernel in groups.get(name, ())]
    every = {_key(kernel): kernel for kernel in itertools.chain(own, *groups.values())}
    for key, kernel in every.items():
        if not (found := spellings_of(kernel, _functions(kernel))) <= seen:
            chosen[key], seen = kernel, seen | found
    for kernel in own:
        if len(chosen) < most:
            chosen[_key(kernel)] = kernel
    return chosen


def _functions(kernel: Kernel) -> int:
    return 2 if kernel.baked else 1


def _key(kernel: Kernel) -> str:
    return structure_key(kernel, _functions(kernel))


class _KernelChecker:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._search = FormSearch(device, 0)
        self._guilty: dict[Form, bool] = {}
        """For each form that has failed, whether its program did not even run."""
        self._faults = 0
        self._unexplained = 0

    def check(self, kernel: Kernel, reserved: int) -> Check:
        """Tracing a fault leaves `reserved` compiles of the budget for later."""
        self._search.most_compiles = ANE_COMPILE_BUDGET - reserved
        if self._faults >= MOST_FAULTS:
            return Check("", "", "skipped", problem=f"not tried after {self._faults} faults")
        forms = forms_of(spellings_of(kernel))
        if refused := [form.name for form in forms if self._guilty.get(form)]:
            return Check("", "", "skipped", problem=f"it has the form {refused[0]}")
        try:
            with Verifier(self._device) as verifier:
                difference = verifier.test(kernel, _functions(kernel))
        except Error as error:
            is_fault = not isinstance(error, WrongNumbersError)
            self._faults += is_fault
            is_new = isinstance(error, SelfTestError) and self._guilty.keys().isdisjoint(forms)
            verdicts = self._blame(kernel) if is_new else {}
            self._guilty |= dict.fromkeys(verdicts, is_fault)
            return Check(
                "", "", "failed", problem=str(error), forms={form.name: verdicts[form] for form in verdicts}
            )
        for form in forms:
            if form.fallback and form not in self._guilty:
                self._search.forget(form)
        return Check("", "", "passed", difference)

    def _blame(self, kernel: Kernel) -> FailedForms:
        """Where the search comes to nothing twice, the fault is not one of forms."""
        if self._unexplained >= 2:
            return {}
        try:
            verdicts = self._search.find(kernel, lambda _: True)
        except TransientError:
            verdicts = {}
        self._unexplained += not verdicts
        return verdicts


def check_gradients(device: Device, kernels: list[Check]) -> list[Check]:
    """With the best choice whose kernels all passed, or else with the fallbacks of the forms that failed."""
    failed = {check.group for check in kernels if check.status != "passed"}
    guilty = [FORMS[name] for check in kernels for name in check.forms]
    options = Options(seq_len=32, device=device.name, chip=device.chip.name, arithmetic="exact")
    if group := next((name for name in reversed(TRAINING) if name not in failed), None):
        options = options.replace(**TRAINING[group])
    elif guilty:
        group, options = "with the fallbacks", without(options.replace(plan="fused"), guilty)
    else:
        return [Check("any plan", "gradients", "skipped", problem="the kernels of no plan passed")]
    tokens = np.random.default_rng(0).integers(SMALL.vocab_size, size=(1, options.seq_len + 1))
    try:
        with Trainer(_small_model(), options) as trainer:
            _, gradients = trainer.loss_and_grads(tokens)
            errors = {"against finite differences": max(_slope_errors(trainer, tokens, gradients))}
        if device.name == "ane":
            with Trainer(_small_model(), options, device="emulator") as trainer:
                _, expected = trainer.loss_and_grads(tokens)
            errors["against the emulator"] = max(relative_error(gradients[n], expected[n]) for n in expected)
    except Error as error:
        return [Check(group, "gradients", "failed", problem=str(error))]
    return [
        Check(group, name, "passed", error)
        if error <= GRADIENT_TOLERANCE
        else Check(group, name, "failed", problem=f"gradients are off by {error:.1%} {name}")
        for name, error in errors.items()
    ]


def kernel_groups(config: ModelConfig, options: Options) -> Iterator[tuple[str, list[Kernel]]]:
    for name, choices in (TRAINING | EXTRAS).items():
        yield name, Plan(Spec.of(config, options.replace(**choices))).all_kernels()
    for architecture in (*ARCHITECTURES.values(), *ENCODERS.values()) if config is SMALL else ():
        if architecture is not config.architecture:
            yield architecture.title, Plan(Spec.of(small_config(architecture), options)).all_kernels()
    yield from _rare_groups() if config is SMALL else ()
    if not config.pooling:
        yield "generation", Plan(Spec.of(config, options, backward=False, cache=128)).all_kernels()


def _rare_groups() -> Iterator[tuple[str, list[Kernel]]]:
    """Gives the forms that only larger jobs bring, at a small size."""
    options, normed = Options(seq_len=128), small_config(ARCHITECTURES["qwen3"])
    spec = Spec.of(normed, options)
    specs = {
        "packed rows": replace(spec, rows=2, segmented=True),
        "wide products": replace(spec, tile=64),
        "long rows": replace(spec, block=32),
        "second forms of head norms": replace(spec, avoid=AVOIDABLE),
        "baked head norms": Spec.of(normed, options.replace(weights="baked", lora_rank=8)),
    }
    return ((name, Plan(each).all_kernels()) for name, each in specs.items())


def small_config(architecture: Architecture) -> ModelConfig:
    """Of that family, as large as SMALL."""
    sizes = {name: getattr(SMALL, name) for name in (*SIZES, "num_key_value_heads", "head_dim")}
    return parse_config({"model_type": architecture.model_type, **sizes, **architecture.example})


def _small_model() -> Model:
    """Fresh weights barely use attention, so these are larger, and no two norm weights are equal."""
    random = np.random.default_rng(0)
    parameters = {
        name: random.normal(0, shape[1] ** -0.5, shape)
        if len(shape) == 2
        else random.uniform(0.5, 1.5, shape)
        for name, shape in SMALL.parameter_shapes().items()
    }
    return Model(SMALL, {name: values.astype(np.float32) for name, values in parameters.items()})


def _slope_errors(trainer: Trainer, tokens: np.ndarray, gradients: dict[str, np.ndarray]) -> Iterator[float]:
    """Moves each kind of parameter along its gradient; the loss has to change as that gradient says."""
    model = trainer.model
    for part in PARTS:
        direction = {name: gradient for name, gradient in gradients.items() if part in name}
        slope = sum(float(np.square(gradient, dtype=np.float64).sum()) for gradient in direction.values())
        if not 0 < slope < math.inf:
            yield math.inf
            continue
        start, losses = {name: np.array(model.parameters[name]) for name in direction}, []
        for sign in (1, -1, 0):
            for name, gradient in direction.items():
                model.parameters[name][...] = start[name] + sign * LOSS_CHANGE / slope * gradient
            model.revision += 1
            total, count = trainer.evaluate(tokens)
            losses.append(total / count)
        yield abs((losses[0] - losses[1]) / (2 * LOSS_CHANGE) - 1)
