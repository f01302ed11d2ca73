import io
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

from ane_train.runs.showing import curves as module
from ane_train.runs.showing import picture
from ane_train.runs.showing.curves import Curves


def line(step, **entries):
    record = {"step": step, "loss": 5 - math.log10(step), "tokens_per_s": 900.0, "elapsed_s": step / 7}
    return json.dumps(record | {"phase_seconds": {"device": step / 9}} | entries) + "\n"


def read(path, text):
    path.write_text(text)
    curves = Curves(path)
    curves.refresh()
    return curves


def test_it_follows_a_file_that_grows_is_torn_and_is_cut_back(tmp_path):
    path, first = tmp_path / "metrics.jsonl", line(1, initial_val_loss=6.0, val_loss=6.0)
    curves = read(path, first + line(2, val_loss=4.0) + line(3)[:20])
    assert [step for step, _ in curves.loss.points()] == [1, 2]
    path.write_text(first + line(2, val_loss=4.0) + line(3, loss=None) + line(4))
    curves.refresh()
    curves.refresh()
    assert [record["step"] for record in curves.recent] == [1, 2, 3, 4]
    assert [step for step, _ in curves.loss.points()] == [1, 2, 4]
    assert curves.val_loss.points() == [(0, 6.0), (2, 4.0)]
    path.write_text(first + "".join(line(step, loss=1.0) for step in range(2, 9)))
    curves.refresh()
    assert curves.loss.points() == [(1, 5.0), *((step, 1.0) for step in range(2, 9))]
    assert curves.val_loss.points() == [(0, 6.0)]


@pytest.mark.parametrize("every", [1, 997])
def test_a_long_file_is_averaged_but_keeps_its_shape_and_its_validations(tmp_path, every):
    steps = 20_000
    text = "".join(line(n, **({} if n % every else {"val_loss": 1 / n})) for n in range(1, steps + 1))
    curves = read(tmp_path / "metrics.jsonl", text)
    assert curves.best == (steps - steps % every, curves.last_val_loss)
    assert curves.recent[-1]["step"] == steps and curves.last_val_loss == 1 / (steps - steps % every)
    x, y = np.array(curves.loss.points()).T
    assert module.MOST_POINTS / 2 <= len(x) <= module.MOST_POINTS
    np.testing.assert_allclose(y[3:], 5 - np.log10(x[3:]), atol=0.01)
    if every > 1:
        assert curves.val_loss.points() == [(n, 1 / n) for n in range(every, steps, every)]


def test_the_picture_shows_the_curves(tmp_path):
    text = "".join(line(n, **({} if n % 50 else {"val_loss": 2 + n / 100})) for n in range(1, 301))
    pixels = np.array(Image.open(io.BytesIO(picture.png(read(tmp_path / "metrics.jsonl", text)))))[35:385]
    for colour, falls in ((picture.BLUE, True), (picture.ORANGE, False)):
        rows, columns = np.nonzero((pixels == ImageColor.getrgb(colour)).all(axis=2))
        assert np.ptp(columns) > 600 and np.corrcoef(rows, columns)[0, 1] * (1 if falls else -1) > 0.8


VALUES = (
    st.none() | st.floats() | st.integers() | st.text(max_size=3) | st.just(10**400) | st.just({"a": "b"})
)
NAMES = st.sampled_from([*module.TOTALS, *module.OPTIONAL, "phase_seconds", "power_w", "step"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(NAMES, VALUES), max_size=4), st.binary(max_size=30))
def test_any_values_can_be_drawn(tmp_path_factory, changes, noise):
    path = tmp_path_factory.mktemp("run") / "metrics.jsonl"
    lines = [json.dumps(json.loads(line(n)) | change) + "\n" for n, change in enumerate(changes, 2)]
    path.write_bytes(noise + b"\n" + (line(1) + "".join(lines)).encode())
    curves = Curves(path)
    curves.refresh()
    assert Image.open(io.BytesIO(picture.png(curves))).size == (picture.WIDTH, picture.HEIGHT)
