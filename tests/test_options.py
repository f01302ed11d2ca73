from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ane_train import Error
from ane_train.options import FIELDS, Options
from ane_train.training.objectives import OBJECTIVES


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("steps", 0),
        ("steps", 2.5),
        ("steps", True),
        ("steps", None),
        ("warmup", -1),
        ("seed", -1),
        ("lr", float("nan")),
        ("lr", -1e-3),
        ("lr", 10**400),
        ("clip", float("inf")),
        ("dw_share", 1.5),
        ("lora_alpha", 0),
        ("lora_targets", []),
        ("max_time", 0),
        ("max_time", "soon"),
        ("max_time", "nan"),
        ("max_time", "1h30"),
        ("mask_prompt", "false"),
        ("out", ""),
        ("data", [3]),
    ],
)
def test_a_bad_value_names_its_option(name, value):
    with pytest.raises(Error, match=f"^{name} must be"):
        Options(**{name: value})


@pytest.mark.parametrize(
    ("keywords", "meant"),
    [
        ({"mask_promt": True}, "mask_prompt"),
        ({"plan": "fussed"}, "fused"),
        ({"lora_targets": "q,v_prj"}, None),
    ],
)
def test_a_typo_is_refused_with_the_likely_word(keywords, meant):
    with pytest.raises(Error, match=f"did you mean {meant}" if meant else "q_proj, k_proj"):
        Options.from_keywords(**keywords)


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("0.5s", 0.5), ("45m", 2700), ("1h 30m", 5400)])
def test_times(text, seconds):
    assert Options(max_time=text).max_time == seconds


def test_values_from_python_get_one_stored_form():
    loose = Options(steps=np.int64(5), lr=1, data=Path("a.txt"), lora_targets="v_proj, q_proj")
    assert loose == Options(steps=5, lr=1.0, data=("a.txt",), lora_targets=("q_proj", "v_proj"))
    assert type(loose.steps) is int


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(FIELDS)), SCALARS | st.lists(SCALARS, max_size=2))
def test_any_value_is_refused_or_survives_storage(name, value):
    try:
        options = Options(**{name: value})
    except Error:
        return
    assert Options.from_keywords(**options.to_json()) == options


def test_the_choices_of_loss_are_the_objectives():
    assert FIELDS["loss"].metadata["kind"].choices == ("auto", *OBJECTIVES)
    assert all(Options(loss=name).is_paired == kind.takes_pairs for name, kind in OBJECTIVES.items())
