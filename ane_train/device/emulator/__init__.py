"""Runs MIL programs on the CPU, on the hardware's surface layout and with its arithmetic."""

from ane_train.device.emulator.device import Emulator

__all__ = ["Emulator"]
