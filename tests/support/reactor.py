"""Runs Twisted code from blocking tests, on one reactor in a background thread."""

import inspect
import threading

from twisted.internet import defer, reactor, threads

_thread = threading.Thread(target=reactor.run, args=(False,), daemon=True)


def in_reactor(function, *args, **kwargs):
    """Call on the reactor thread, wait for the Deferred or coroutine, and return the result."""
    if not _thread.is_alive():
        _thread.start()

    def call():
        result = function(*args, **kwargs)
        return defer.ensureDeferred(result) if inspect.iscoroutine(result) else result

    return threads.blockingCallFromThread(reactor, call)
