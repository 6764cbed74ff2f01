"""Settings of the process that suit many connections and large batches."""

import ctypes
import gc
import platform
import resource
from collections.abc import Callable
from typing import Any

from twisted.python import log

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 32 * 1024 * 1024
_OPEN_FILES = 1_048_576


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def tune() -> None:
    """Call once start-up is over."""
    _tune_memory()
    # Around each socket event the reactor sets up a log prefix, which our logs never show. That
    # takes as long as parsing a frame and writing its answer.
    log.callWithLogger = _call_plainly


def _call_plainly(logger: Any, func: Callable[..., Any], *args: Any, **kw: Any) -> Any:
    return func(*args, **kw)


def _tune_memory() -> None:
    # A batch makes thousands of objects that die together by reference count. At Python's
    # threshold of 700 the collector would walk each of them for nothing.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000, 10, 20)
    # glibc hands a large body's pages back when it is freed, and faults them in for the next one.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _KEPT_BYTES)
