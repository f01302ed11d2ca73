"""Files that are too large, or not ours, to keep with the tests."""

import os
from pathlib import Path

import pytest


def real_file(name):
    """Skips the test if it is not there."""
    path = Path(os.environ.get("ANE_TRAIN_TEST_DATA", ""), name)
    if not path.exists():
        pytest.skip(f"set ANE_TRAIN_TEST_DATA to a folder that holds {name}")
    return path
