"""The former name of `ane.system`, until the commands import that."""

from ane_train.device.ane.system import Mac, this_mac

__all__ = ["Mac", "this_mac"]
