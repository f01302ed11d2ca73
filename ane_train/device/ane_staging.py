"""The former name of `program_files`, until the commands import that."""

from ane_train.device.program_files import program_files, write_files

__all__ = ["program_files", "write_files"]
