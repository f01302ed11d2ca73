import ctypes
import subprocess
from dataclasses import astuple
from pathlib import Path

import pytest

from ane_train.device import power
from ane_train.device.power import Energy, PowerMeter

GROUP = "Energy Model"


@pytest.fixture(scope="module")
def library_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("ioreport") / "libioreport.so"
    source = Path(__file__).parents[1] / "double" / "ioreport.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o", path], check=True)
    return str(path)


@pytest.fixture
def ioreport(library_path, monkeypatch):
    monkeypatch.setattr(power, "IOREPORT", library_path)
    monkeypatch.setattr(power, "CORE_FOUNDATION", library_path)
    library = ctypes.CDLL(library_path)
    library.double_reset()
    yield library
    assert library.double_living() == 0


def set_counters(library, channels, times):
    """Counters start far from zero, as they do on a machine that has been up for a while."""
    for index, (*labels, step) in enumerate(channels):
        library.double_set(index, *map(str.encode, labels), ctypes.c_int64(2**40 + step * times))


def test_an_ultra_adds_its_dies_in_joules_and_ignores_other_channels(ioreport):
    channels = [
        (GROUP, "ANE0_0", "mJ", 500),
        (GROUP, "ANE0_1", "uJ ", 250_000),
        (GROUP, "DIE_0_CPU Energy", "mJ", 4000),
        (GROUP, "DIE_1_CPU Energy", "mJ", 3000),
        (GROUP, "GPU Energy", "nJ", 6_000_000_000),
        (GROUP, "GPU", "mJ", 6000),
        (GROUP, "PCPU0", "mJ", 999),
        (GROUP, "BACKPLANE", "mJ", 999),
        (GROUP, "", "mJ", 999),
        (GROUP, "ANE1", "ticks", 999),
        ("Energy Model Extra", "ANE", "mJ", 999),
    ]
    set_counters(ioreport, channels, 0)
    with PowerMeter() as meter:
        set_counters(ioreport, channels, 1)
        first = meter.read()
        set_counters(ioreport, channels, 3)
        second = meter.read()
    assert astuple(first) == pytest.approx((0.75, 7.0, 6.0))
    assert astuple(second) == pytest.approx((2.25, 21.0, 18.0))
    assert (second - first).total == pytest.approx(27.5)
    assert meter.read() is None


@pytest.mark.parametrize(("cpu", "expected"), [(0, None), (1000, Energy(0.0, 1.0, 2.0))])
def test_a_still_cpu_counter_means_unavailable_but_an_idle_ane_is_zero(ioreport, cpu, expected):
    channels = [(GROUP, "ANE", "mJ", 0), (GROUP, "CPU Energy", "mJ", cpu), (GROUP, "GPU Energy", "mJ", 2000)]
    set_counters(ioreport, channels, 0)
    with PowerMeter() as meter:
        set_counters(ioreport, channels, 1)
        assert meter.read() == expected


@pytest.mark.parametrize(
    ("function", "from_the_start"),
    [
        ("CFStringCreateWithCString", True),
        ("IOReportCopyChannelsInGroup", True),
        ("CFDictionaryCreateMutableCopy", True),
        ("IOReportCreateSubscription", True),
        ("IOReportCreateSamples", True),
        ("IOReportCreateSamples", False),
        ("IOReportCreateSamplesDelta", False),
        ("CFDictionaryGetValue", False),
    ],
)
def test_null_from_any_call_means_unavailable_and_leaks_nothing(ioreport, function, from_the_start):
    channels = [(GROUP, "CPU Energy", "mJ", 1000)]
    set_counters(ioreport, channels, 0)
    ioreport.double_fail(function.encode() if from_the_start else b"")
    with PowerMeter() as meter:
        ioreport.double_fail(function.encode())
        set_counters(ioreport, channels, 1)
        assert meter.read() is None


def test_without_the_library_power_is_unavailable(monkeypatch, tmp_path):
    monkeypatch.setattr(power, "IOREPORT", str(tmp_path / "missing.dylib"))
    with PowerMeter() as meter:
        assert meter.read() is None
