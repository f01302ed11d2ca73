"""Hardware probes: what a Neural Engine can do, from programs whose results are checked first."""

from probes.catalogue import PROBES
from probes.suite import run_suite

__all__ = ["PROBES", "run_suite"]
