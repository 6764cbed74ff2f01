"""Scenes that need a process of their own: `python -m ... FOLDER SCENE [NUMBER...]`."""

import itertools
import os
import resource
import sys
import threading
from pathlib import Path

import psutil

from tests.backends.driver import Driver, message, numbered, numbers

MIB = 1024 * 1024


def say(*words):
    os.write(1, f"{' '.join(map(str, words))}\n".encode())


def stream(driver):
    """Publishes until killed, with a reader that settled 0 to 4 and holds 5 to 14."""
    jobs = driver.declare("jobs")
    driver.send(numbered(driver.declare("untouched"), range(5)))
    driver.send(numbered(jobs, range(200)))
    reader = driver.consume("jobs", 10)
    reader.drain(5)
    reader.take(10)
    for first in itertools.count(200, 50):
        driver.send(numbered(jobs, [-1], durable=False) + numbered(jobs, range(first, first + 50)))
        say(first + 50)


def confirm(driver):
    jobs = driver.declare("jobs")
    reader = driver.consume("jobs")
    for _ in range(4):
        say("sending")
        driver.send([message(jobs, b"MARKED")])
        say("confirmed")
        reader.drain(1)
        reader.close()
        reader = driver.consume("jobs")
        say("settled")


def backlog(driver, count, queues, batch, header_bytes):
    """Says by how many MiB the process grew, over a backlog that is then read back in order."""
    targets = [driver.declare(f"q{n}") for n in range(queues)]
    share = count // queues
    resident = psutil.Process().memory_info
    before = most = resident().rss
    for first in range(0, share, batch):
        parcels = []
        for to in targets:
            bodies = [b"%-256d" % n for n in range(first, first + batch)]
            some = [message(to, body, {"h": "x" * header_bytes}, durable=False) for body in bodies]
            parcels.append((to, some))
        assert driver.publish(*parcels) == []
        most = max(most, resident().rss)
    for to in targets:
        reader = driver.consume(to.key)
        for first in range(0, share, 100):
            assert numbers(reader.drain(100)) == list(range(first, first + 100))
        most = max(most, resident().rss)
    say((most - before) // MIB)


def failing_writes(driver):
    """Writes fail for real, once a file would pass 2 MiB."""
    jobs = driver.declare("jobs")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2 * MIB, limits[1]))
    count = 0
    while not (bounces := driver.publish((jobs, numbered(jobs, [count], 50_000)))):
        count += 1
    say(bounces[0].error)
    # Not even a settlement can be written now.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    assert count > 10
    assert numbers(driver.consume("jobs", 2).drain(count)) == list(range(count))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    driver.send(numbered(jobs, [777]))


def hold(driver):
    say("open")
    threading.Event().wait()


if __name__ == "__main__":
    folder, scene, *arguments = sys.argv[1:]
    opened = Driver("embedded:", Path(folder), options={"memory_bytes": 4 * MIB}).connect()
    globals()[scene](opened, *map(int, arguments))
    opened.close()
