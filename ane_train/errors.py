"""The errors that a user can cause. Commands print them without a traceback."""

from ane_train.printable import printable


class Error(Exception):
    """Bad input, or a failure with a known cause; the message says what to do."""

    def __str__(self) -> str:
        return printable(super().__str__())


class DeviceError(Error):
    """The device refused or failed a compile, load or evaluation."""


class CompileBudgetError(Error):
    """This process has used the compiles that it may make."""
