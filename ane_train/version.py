"""The version of this package."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("ane_train")
    except metadata.PackageNotFoundError:
        return "(not installed)"
