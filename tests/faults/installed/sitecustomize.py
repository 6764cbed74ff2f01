"""Starts at once the threads that would come on demand, so that none is taken for a leak."""

import threading
from concurrent.futures import ThreadPoolExecutor

from twisted.python.threadpool import ThreadPool
from zmq.utils import garbage

_make_executor, _start_pool = ThreadPoolExecutor.__init__, ThreadPool.start


def _make_full_executor(executor, max_workers, *arguments, **options):
    _make_executor(executor, max_workers, *arguments, **options)
    all_there = threading.Barrier(max_workers)
    for started in [executor.submit(all_there.wait) for _ in range(max_workers)]:
        started.result()


def _start_full_pool(pool):
    pool.min = pool.max
    _start_pool(pool)


ThreadPoolExecutor.__init__, ThreadPool.start = _make_full_executor, _start_full_pool
garbage.gc.start()  # pyzmq does this for the first large frame
