"""The process around a run: signals that ask it to stop, and the Mac's idle sleep."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

log = logging.getLogger("ane_train")

CAFFEINATE = "/usr/bin/caffeinate"
# Launchers such as timeout and mpirun pass a Ctrl-C on, so that one key press can arrive twice.
ECHO_SECONDS = 1.0


class StopSignals:
    """Holds Ctrl-C, SIGTERM and SIGHUP until the loop is between steps. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at = 0.0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
                self._handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.received is None:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > ECHO_SECONDS:
            raise KeyboardInterrupt


@contextmanager
def staying_awake() -> Iterator[None]:
    """On a Mac, holds off idle sleep. The hold ends with this process even if it is killed."""
    helper = None
    if sys.platform == "darwin":
        quiet = subprocess.DEVNULL
        command = [CAFFEINATE, "-i", "-w", str(os.getpid())]
        try:
            helper = subprocess.Popen(
                command, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
            )
        except OSError as error:
            log.warning(f"this Mac may sleep during the run: cannot start {CAFFEINATE}: {error.strerror}")
    try:
        yield
    finally:
        if helper:
            helper.terminate()
            helper.wait()
