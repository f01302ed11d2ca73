"""Tells the framework's passing failures from its verdicts, and waits them out for a bounded time."""

from __future__ import annotations

import logging
import math
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ane_train.device.ane.staging import DiskFullError
from ane_train.device.base import RefusedError, TransientError
from ane_train.support.errors import DeviceError
from ane_train.support.long_phases import stop_if_asked

LONGEST_SECONDS = 60.0
"""How long a failure is waited out if it is known to pass, or if the same call has worked before."""

BRIEF_SECONDS = 5.0
"""How long any other is, since it may well be the program's fault."""

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 4.0
COMPILER_REST_SECONDS = 15.0

ADVICE = (
    "Close other apps that use the Neural Engine, free some memory and disk space, and try again; "
    "or give --device gpu, if the whole model fits in memory"
)

# What others have found the framework's errors to mean. Projects are on GitHub.
#   "(transient; retry)": the Mac is short of memory, has just woken, or serves another app. This is
#       inferred from the strings of AppleNeuralEngine.framework 382.15.1.
#   0x20004: the loaded programs fill the address window of about 4 GiB (jundot/omlx, issue 2781).
#   0x50004: too many programs are loaded (tmc/apple, x/ane/compile.go).
#   "Failed to allocate memory", "connection to service": the compiler lacked memory or disk, or crashed.
#   "InvalidMILProgram", "CompilationFailure": it refuses an op or a blob (both 0xCopy/ANE, mlir/README.md).
# These match no pattern below:
#   A bare "ANECCompile() FAILED", or no error at all: the disk may be full.
#   "Compiler internal error": another try may work (both ddalcu/mlx-serve, lib/ane/ane_bridge.m).
#   "status=0xf": the dispatch timed out (the decompiled framework).
#   "status=0x1d": a surface is smaller than its port.
#   Error 10, "verifyBundleAtPath": macOS 27 rejects the program's files (both 0xCopy/ANE).
_NO_ROOM = re.compile(r"0x[25]0004\b|no ANE resources|no memory")
_PASSING = re.compile(
    rf"{_NO_ROOM.pattern}|\(transient|Failed to allocate memory"
    r"|NSCocoaErrorDomain (error |Code=)409[79]\b|helper application|connection to service"
)
# A full disk gives the same codes as a refusal, but names no cause.
_REFUSAL = re.compile("InvalidMILProgram|CompilationFailure")

Result = TypeVar("Result")

log = logging.getLogger("ane_train")


def is_passing(error: DeviceError) -> bool:
    return isinstance(error, DiskFullError) or bool(_PASSING.search(str(error)))


def lacks_room(error: DeviceError) -> bool:
    """Says whether a load that failed so might succeed with fewer programs loaded."""
    return bool(_NO_ROOM.search(str(error)))


def is_refusal(error: DeviceError) -> bool:
    """Says whether a failed compile is a verdict on the program. Internal errors come and go."""
    text = str(error)
    return bool(_REFUSAL.search(text)) and not is_passing(error) and "internal error" not in text


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float] = time.monotonic
    sleep: Callable[[float], None] = time.sleep


class Patience:
    """All the waiting of one process."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.seconds_waited = 0.0
        self._compiler_ready_at = -math.inf
        self._gave_up_at: dict[str, float] = {}

    def persist(
        self, step: str, attempt: Callable[[], Result], unexplained_seconds: float = BRIEF_SECONDS
    ) -> Result:
        """Repeats `attempt`, with growing pauses, until it succeeds. `step` names it for the user.

        A failure that is known to pass, but lasts, becomes a TransientError. Any other is raised as it is.
        """
        began, pause, has_told = None, FIRST_PAUSE, False
        while True:
            try:
                result = attempt()
            except (RefusedError, TransientError):
                raise
            except DeviceError as error:
                allowed = LONGEST_SECONDS if is_passing(error) else unexplained_seconds
                if began is None:
                    began = self.clock.now()
                elif self._is_over(step, began, allowed):
                    if is_passing(error):
                        raise TransientError(
                            f"{error}. That is no fault of the program, but waiting did not end it. {ADVICE}"
                        ) from None
                    raise
                elif not has_told:
                    log.warning("%s. Trying again for up to %.0f s", error, allowed)
                    has_told = True
            else:
                if has_told:
                    log.info("The Neural Engine works again")
                return result
            if has_told and step != "unload":
                stop_if_asked()
            self._wait(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def note_failed_compile(self) -> None:
        self._compiler_ready_at = self.clock.now() + COMPILER_REST_SECONDS

    def let_compiler_rest(self) -> None:
        # A failed compile can restart the system's compiler service, and a burst of them stalls every app.
        if (remaining := self._compiler_ready_at - self.clock.now()) > 0:
            log.warning("Waiting %.0f s for the Neural Engine's compiler to recover", remaining)
            self._wait(remaining)

    def _wait(self, seconds: float) -> None:
        self.clock.sleep(seconds)
        self.seconds_waited += seconds

    def _is_over(self, step: str, began: float, allowed: float) -> bool:
        """Says whether to give up. One outage is waited for once, and not again by each program in turn."""
        now = self.clock.now()
        is_same_outage = began - self._gave_up_at.get(step, -math.inf) < BRIEF_SECONDS
        if now - began < allowed and not is_same_outage:
            return False
        if allowed == LONGEST_SECONDS or step == "unload":
            self._gave_up_at[step] = now
        return True
