"""Python runs this at start-up in a process that was given `Double.environment()`."""

import atexit

# Registered before the package is imported, so that it runs after the package's own exit handlers.
atexit.register(lambda: record())

from support.double import install_from_environment  # noqa: E402

record = install_from_environment()
