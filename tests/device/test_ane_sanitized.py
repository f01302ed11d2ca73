"""The bridge's tests again, built with ASan and UBSan. A minute or two, so by default only in CI."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import double_build

pytestmark = [] if os.environ.get("CI") == "true" else pytest.mark.slow


def test_the_bridge_is_clean_under_the_sanitizers(ane_double):
    files = [Path(__file__).with_name(f"test_ane{part}.py") for part in ("", "_guards", "_faults")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "--capture=sys", "-p", "no:cacheprovider", *files],
        env=os.environ | double_build.sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "skipped" not in result.stdout
    assert b"__asan_report" in (double_build.build(sanitize=True) / "_ane.so").read_bytes()
