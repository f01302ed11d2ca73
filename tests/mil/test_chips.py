from dataclasses import fields

import pytest

from ane_train import Error, mil


@pytest.mark.parametrize("chip", mil.CHIPS.values(), ids=mil.CHIPS)
def test_every_fact_has_a_source(chip):
    assert {field.name for field in fields(chip)} - chip.sources.keys() == {"name", "sources"}


@pytest.mark.parametrize(
    ("architecture", "name"),
    [("h13", "m1"), ("h14g", "m2"), ("h15g", "m3"), ("H16", "m4"), ("h17s", "m5"), ("h18g", "m6")],
)
def test_an_architecture_names_its_chip(architecture, name):
    assert mil.chip_for_architecture(architecture) is mil.chip(name.upper())


@pytest.mark.parametrize("architecture", ["", "h1", "h19", "h160", "m4"])
def test_an_unknown_architecture_is_not_guessed(architecture):
    assert mil.chip_for_architecture(architecture) is None


@pytest.mark.parametrize("name", ["m9", "", None, 4])
def test_a_bad_name_lists_the_choices(name):
    with pytest.raises(Error, match="choose one of m1, m2, m3, m4, m5, m6"):
        mil.chip(name)
