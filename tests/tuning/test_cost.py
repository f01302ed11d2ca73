"""The cost model against published timings, and against what the real passes do."""

import dataclasses

import numpy as np
import pytest

from ane_train import Model, Trainer, mil
from ane_train.model import PRESETS
from ane_train.options import Options
from ane_train.tuning.choices import make_recipe
from ane_train.tuning.cost import CostModel
from ane_train.tuning.timeline import Timeline

M4 = CostModel(mil.chip("m4"))
STORIES = PRESETS["stories110m"]
SMALL = dataclasses.replace(
    PRESETS["tiny"],
    model_type="qwen3",
    qk_norm=True,
    intermediate_size=172,
    num_key_value_heads=2,
    vocab_size=320,
)


def project(config=STORIES, vocabulary=None, **keywords):
    options = Options(**keywords)
    return M4.step(make_recipe(config, options), options.accum, vocabulary)


def test_it_reproduces_the_published_classic_step_on_m4_pro():
    """That step has 9,205 words in its softmax and no update."""
    step = project(plan="classic", weights="packed", vocabulary=9205)
    assert step.device_seconds == pytest.approx(0.044, rel=0.3)
    assert step.seconds - step.phases["update"] == pytest.approx(0.095, rel=0.3)


@pytest.mark.parametrize(
    "keywords",
    [
        {"plan": "classic", "weights": "packed"},
        {"plan": "classic", "weights": "separate", "lora_rank": 4, "lora_targets": ["q_proj", "down_proj"]},
        {"weights": "packed", "dw_share": 0.5},
        {"batch_size": 2, "dw_share": 1.0, "classifier_share": 0.5},
        {"batch_size": 2, "dw_share": 0.5, "classifier_share": 0.5, "lanes": 2},
        {"weights": "baked"},
    ],
)
def test_it_counts_the_dispatches_and_bytes_of_a_real_step(keywords):
    tokens = np.random.default_rng(0).integers(0, 320, (keywords.get("batch_size", 1), 41))
    with Trainer(Model.random(SMALL), seq_len=40, accum=2, device="emulator", **keywords) as trainer:
        trainer.step(tokens)
        before = dataclasses.replace(trainer.counters)
        trainer.step(tokens)
    step = project(SMALL, seq_len=40, **keywords)
    assert step.dispatches == trainer.counters.dispatches - before.dispatches
    assert step.staged_bytes == pytest.approx(trainer.counters.staged_bytes - before.staged_bytes, rel=0.02)
    assert set(step.phases) <= set(trainer.phase_seconds)


def test_accelerate_is_charged_for_dw_and_the_classifier():
    layers, table = 12 * (4 * 768 * 768 + 3 * 768 * 2048), 32000 * 768
    assert project().sgemm_seconds == pytest.approx(2 * 256 * (layers + 3 * table) / 1.25e12)
    everything_shared = project(dw_share=1.0, classifier_share=1.0)
    assert everything_shared.sgemm_seconds == pytest.approx(2 * 256 * table / 1.25e12)


def test_a_step_overlaps_its_parts_but_is_no_shorter_than_any():
    step = project()
    host = step.seconds - sum(step.phases[name] for name in ("device", "dw_wait", "classifier"))
    parts = (host, step.device_seconds, step.sgemm_seconds)
    assert max(parts) < step.seconds < sum(parts)


def test_updates_and_baking_are_spread_over_the_accumulation():
    each, tenth = project(SMALL, weights="baked", accum=1), project(SMALL, weights="baked", accum=10)
    for phase in ("update", "compile"):
        assert each.phases[phase] == pytest.approx(10 * tenth.phases[phase])
    assert "compile" not in project(SMALL, weights="baked", lora_rank=4).phases


def test_the_timeline_waits_only_for_what_is_unfinished():
    time = Timeline("m1")
    first, second, product = time.dispatch(2.0), time.dispatch(3.0), time.multiply(7e12)
    time.work("staging", 4.0)
    for phase, moment in (("device", first), ("device", second), ("dw_wait", product)):
        time.wait(phase, moment)
    assert time.phases == {"staging": 4.0, "device": 1.0, "dw_wait": 2.0}
