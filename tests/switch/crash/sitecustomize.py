"""On a proxy's PYTHONPATH, kills it the moment that it has recorded a given phase of a switch."""

import logging
import os
import signal


def crash_in_phase(record):
    if getattr(record, "phase", None) == os.environ["CRASH_IN_PHASE"]:
        os.kill(os.getpid(), signal.SIGKILL)
    return True


logging.getLogger("proxy.core.switch_record").addFilter(crash_in_phase)
