"""The native host routines. Importing this loads BLAS."""

import sys
from importlib.util import find_spec
from pathlib import Path

from ane_train import _native
from ane_train.errors import Error


def _find_blas() -> tuple[str, str]:
    """The library's path, and the prefix of its symbols."""
    if sys.platform == "darwin":
        return "/System/Library/Frameworks/Accelerate.framework/Accelerate", ""
    # Importing the package would put its symbols in the global namespace, where SciPy's own copy finds them.
    package = find_spec("scipy_openblas32")
    if package is not None and package.origin is not None:
        for library in sorted(Path(package.origin).parent.glob("lib/libscipy_openblas*.so")):
            return str(library), "scipy_"
    raise Error("no BLAS library was found: run `pip install scipy-openblas32`")


_native.load_blas(*_find_blas())
