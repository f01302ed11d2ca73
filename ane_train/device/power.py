"""Energy use from IOReport, which needs no root. The figures are the system's model, not a meter's.

The calls are those of github.com/vladkens/macmon, whose issue 76 reports that macOS 27 withholds the figures.
"""

from __future__ import annotations

import ctypes
import threading
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_long, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

IOREPORT = "/usr/lib/libIOReport.dylib"
CORE_FOUNDATION = "/System/Library/Frameworks/CoreFoundation.framework/CoreFoundation"

GROUP = "Energy Model"
JOULES_PER_UNIT = {"mJ": 1e-3, "uJ": 1e-6, "nJ": 1e-9}
UTF8 = 0x08000100

# Name: result type, then argument types.
_CORE_FOUNDATION_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "CFRelease": (None, c_void_p),
    "CFStringCreateWithCString": (c_void_p, c_void_p, c_char_p, c_uint32),
    "CFStringGetCString": (c_bool, c_void_p, c_char_p, c_long, c_uint32),
    "CFDictionaryCreateMutableCopy": (c_void_p, c_void_p, c_long, c_void_p),
    "CFDictionaryGetValue": (c_void_p, c_void_p, c_void_p),
    "CFArrayGetCount": (c_long, c_void_p),
    "CFArrayGetValueAtIndex": (c_void_p, c_void_p, c_long),
}
_IOREPORT_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "IOReportCopyChannelsInGroup": (c_void_p, c_void_p, c_void_p, c_uint64, c_uint64, c_uint64),
    "IOReportCreateSubscription": (c_void_p, c_void_p, c_void_p, c_void_p, c_uint64, c_void_p),
    "IOReportCreateSamples": (c_void_p, c_void_p, c_void_p, c_void_p),
    "IOReportCreateSamplesDelta": (c_void_p, c_void_p, c_void_p, c_void_p),
    "IOReportChannelGetGroup": (c_void_p, c_void_p),
    "IOReportChannelGetChannelName": (c_void_p, c_void_p),
    "IOReportChannelGetUnitLabel": (c_void_p, c_void_p),
    "IOReportSimpleGetIntegerValue": (c_int64, c_void_p, c_int32),
}


@dataclass(frozen=True)
class Energy:
    """Joules used by the whole machine, not by this process alone."""

    ane: float
    cpu: float
    gpu: float

    @property
    def total(self) -> float:
        return self.ane + self.cpu + self.gpu

    def __sub__(self, earlier: Energy) -> Energy:
        return Energy(self.ane - earlier.ane, self.cpu - earlier.cpu, self.gpu - earlier.gpu)


class PowerMeter:
    """Counts energy from its creation. Some chips update in bursts, so take differences over seconds."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owned: list[int] = []
        self._first_sample: int | None = None
        try:
            self._api = SimpleNamespace(
                **_functions(CORE_FOUNDATION, _CORE_FOUNDATION_FUNCTIONS),
                **_functions(IOREPORT, _IOREPORT_FUNCTIONS),
            )
            self._subscribe()
        except (OSError, AttributeError):
            self.close()

    def read(self) -> Energy | None:
        """Gives the energy so far; None without IOReport, and for as long as the CPU's counter has not moved.

        A running CPU always uses energy, so a still counter means that the system withholds the figures.
        """
        with self._lock:
            if self._first_sample is None:
                return None
            api = self._api
            sample = api.IOReportCreateSamples(self._subscription, self._channels, None)
            if not sample:
                return None
            change = api.IOReportCreateSamplesDelta(self._first_sample, sample, None)
            api.CFRelease(sample)
            if not change:
                return None
            try:
                energy = self._add_up(change)
            finally:
                api.CFRelease(change)
        return energy if energy.cpu > 0 else None

    def close(self) -> None:
        with self._lock:
            self._first_sample = None
            while self._owned:
                self._api.CFRelease(self._owned.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _subscribe(self) -> None:
        api = self._api
        self._channels_key = self._own(api.CFStringCreateWithCString(None, b"IOReportChannels", UTF8))
        group = self._own(api.CFStringCreateWithCString(None, GROUP.encode(), UTF8))
        offered = self._own(api.IOReportCopyChannelsInGroup(group, None, 0, 0, 0))
        self._channels = self._own(api.CFDictionaryCreateMutableCopy(None, 0, offered))
        subscribed = c_void_p()
        subscription = api.IOReportCreateSubscription(None, self._channels, ctypes.byref(subscribed), 0, None)
        if subscribed.value:
            self._own(subscribed.value)
        self._subscription = self._own(subscription)
        self._first_sample = self._own(api.IOReportCreateSamples(self._subscription, self._channels, None))

    def _own(self, reference: int | None) -> int:
        if not reference:
            raise OSError("IOReport offers no energy channels")
        self._owned.append(reference)
        return reference

    def _add_up(self, change: int) -> Energy:
        api = self._api
        joules = {"ane": 0.0, "cpu": 0.0, "gpu": 0.0}
        channels = api.CFDictionaryGetValue(change, self._channels_key)
        for index in range(api.CFArrayGetCount(channels) if channels else 0):
            channel = api.CFArrayGetValueAtIndex(channels, index)
            part = _part(self._text(api.IOReportChannelGetChannelName(channel)))
            if part and self._text(api.IOReportChannelGetGroup(channel)) == GROUP:
                unit = JOULES_PER_UNIT.get(self._text(api.IOReportChannelGetUnitLabel(channel)), 0.0)
                joules[part] += max(api.IOReportSimpleGetIntegerValue(channel, 0), 0) * unit
        return Energy(**joules)

    def _text(self, string: int | None) -> str:
        buffer = ctypes.create_string_buffer(256)
        if string and self._api.CFStringGetCString(string, buffer, len(buffer), UTF8):
            return buffer.value.decode(errors="replace").strip()
        return ""


def _part(channel: str) -> str | None:
    """Says whose energy a channel counts, or None to leave it out.

    An Ultra has a channel for each die. The channels of single cores would count the CPU twice.
    """
    if channel.startswith("ANE"):
        return "ane"
    if channel.endswith("CPU Energy"):
        return "cpu"
    return "gpu" if channel == "GPU Energy" else None


def _functions(path: str, prototypes: dict[str, tuple[Any, ...]]) -> dict[str, Any]:
    library = ctypes.CDLL(path)
    return {name: ctypes.CFUNCTYPE(*types)((name, library)) for name, types in prototypes.items()}
