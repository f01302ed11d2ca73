import math

from ane_train.kernels import Scale
from ane_train.runtime.levels import WINDOW, Levels


def levels():
    return Levels(Scale.LOSS, 2, start=1.0, least=2.0**-8, most=2.0**20)


def observe(levels, *unscaled):
    levels.clear()
    for site, peak in enumerate(unscaled):
        levels.see(site, peak * levels.values[site])


def test_centring_puts_each_peak_just_under_the_target():
    each = levels()
    observe(each, 3.0, 20000.0)
    assert each.overflowed and each.centre(slack=2)
    observe(each, 3.0, 20000.0)
    assert each.peaks == [768.0, 625.0]
    assert not each.centre(slack=2)


def test_an_infinite_peak_lowers_the_level_down_to_its_floor():
    each = levels()
    for _ in range(3):
        observe(each, math.inf, 1000.0)
        each.centre(slack=2)
    assert each.values == [2.0**-8, 1.0]


def test_a_level_drops_at_once_but_rises_only_after_a_quiet_window():
    each = levels()
    observe(each, 5000.0, 100.0)
    each.follow()
    assert each.values == [0.125, 1.0]
    for _ in range(WINDOW - 1):
        assert each.values[1] == 1.0
        observe(each, 1.0, 1.0)
        each.follow()
    assert each.values == [0.125, 8.0]
