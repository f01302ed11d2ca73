"""Measuring a Mac's arithmetic, through a double whose silicon is not always what it claims."""

import pytest

from ane_train import mil
from ane_train.device import Emulator, open_device
from ane_train.device.arithmetic import measure_arithmetic

STEP, OVERFLOW = "the accumulator's step", "overflow of a sum"
CLIP, INT8 = "clipping behind a last-axis slice offset", "overflow of an int8 conv with the scale 1/64"


def measured(double, silicon, claimed):
    double.machine.chip, double.machine.processor, double.machine.exact = silicon, f"Apple {claimed}", True
    with open_device("ane") as device:
        measurements = {each.name: each for each in measure_arithmetic(device)}
        assert device.loaded_programs == 0
    return measurements


@pytest.mark.parametrize("chip", mil.CHIPS)
def test_a_mac_that_fits_its_profile_shows_no_difference(ane_double, chip):
    measurements = measured(ane_double, chip, chip.upper()).values()
    assert all(str(each).endswith("(as in the profile)") and not each.differs for each in measurements)
    assert ane_double.calls["compile"] == 4


def test_the_words_for_an_m4_are_the_recorded_facts(ane_double):
    assert {name: each.found for name, each in measured(ane_double, "m4", "M4").items()} == {
        STEP: "2^-16; 2^-17 gives 1.53e-05",
        "the least product of two small numbers": "2^-16; 2^-17 gives 0",
        "the least term that counts beside 1024": "2^-16; 2^-17 gives 1.53e-05",
        OVERFLOW: "32752 is kept, and 32768 gives inf",
        "16384 + 16384 - 16384 - 16384 + 1": "inf",
        "infinity / 16 in a matmul": "4096",
        "ties in a matmul": "away from zero",
        "ties in an addition": "away from zero",
        CLIP: "none up to 65504",
        INT8: "511 is kept, and 512 gives inf",
    }


@pytest.mark.parametrize(
    ("silicon", "claimed", "found", "agreeing"),
    [
        ("m3", "M4", {STEP: "2^-14; 2^-15 gives 0", OVERFLOW: "32752 is kept, and 32768 gives 0"}, []),
        ("m1", "M6", {CLIP: "4094 is kept, and 4096 gives inf", INT8: "none up to 32752"}, [OVERFLOW]),
        ("m2", "M5", {STEP: "2^-24 or finer"}, [OVERFLOW, INT8]),
        ("m4", "M2", {CLIP: "none up to 65504"}, [OVERFLOW, INT8]),
    ],
)
def test_other_silicon_is_named_where_it_differs(ane_double, silicon, claimed, found, agreeing):
    measurements = measured(ane_double, silicon, claimed)
    for name, words in found.items():
        assert measurements[name].differs
        assert str(measurements[name]).startswith(f"{name}: {words} (the profile says ")
    assert not any(measurements[name].differs for name in [*agreeing, "ties in a matmul"])


def test_ties_to_even_are_found():
    class RoundsToEven(Emulator):
        def compile(self, source, label):
            program = super().compile(source, label)
            if " add(" in source.text:
                program.evaluate = lambda arrays: {"y": arrays["x"][:, :32] + arrays["x"][:, 32:]}
            return program

    differing = [
        str(each) for each in measure_arithmetic(RoundsToEven(mil.chip("m4"), exact=True)) if each.differs
    ]
    assert differing == ["ties in an addition: to even (the profile says away from zero)"]


@pytest.mark.parametrize(("call", "how"), [("compile", "refused"), ("evaluate", "nil")])
def test_a_probe_that_fails_is_reported_and_the_others_still_run(ane_double, call, how):
    ane_double.fail(call, how, matching="constexpr")
    measurements = measured(ane_double, "m4", "M4")
    assert [name for name, each in measurements.items() if not each.measured] == [INT8]
    assert f"{call} failed" in measurements[INT8].found and "\n" not in str(measurements[INT8])
    assert not any(each.differs for each in measurements.values())
