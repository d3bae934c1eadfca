"""Settings for a process that does nothing but serve."""

import contextlib
import gc
import resource

from riffle_server import native


def tune_process() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each consumer has a connection
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    native.tune_allocators()
    native.keep_arrow_from_importing_pandas()
    gc.freeze()
