"""The version of this package."""


def version() -> str:
    from importlib import metadata  # Slow to import, and seldom needed.

    try:
        return metadata.version("ane_train")
    except metadata.PackageNotFoundError:
        return "(not installed)"
