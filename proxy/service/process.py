"""Settings of the process that suit many connections and large batches."""

import gc
import resource

_OPEN_FILES = 1_048_576


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def tune_collector() -> None:
    """A batch makes thousands of objects that die together by reference count.

    At Python's threshold of 700 the collector would walk each of them for nothing.
    """
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 20)
