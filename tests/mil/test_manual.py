import re
from pathlib import Path

import numpy as np

import ane_train

MANUAL = (Path(__file__).parents[2] / "docs/reference/custom-programs.md").read_text(encoding="utf-8")


def test_the_example_builds_checks_and_runs_a_kernel(capsys):
    [example] = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    names = {}
    exec(example, names)
    assert capsys.readouterr().out == "m1 passes\nm4 passes\n"

    gate, up = names["w_gate"] @ names["tokens"], names["w_up"] @ names["tokens"]
    expected = gate / (1 + np.exp(-gate)) * up
    error = names["y"].reshape(expected.shape) - expected
    assert np.linalg.norm(error) < 3e-3 * np.linalg.norm(expected)


def test_it_lists_every_method_of_the_builder():
    methods = {name for name in vars(ane_train.Graph) if not name.startswith("_")}
    assert methods - set(re.findall(r"`(\w+)[`(]", MANUAL)) == set()
