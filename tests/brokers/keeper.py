"""Stops a broker whose owner ended without doing so, as after a SIGKILL."""

import os
import sys
import time
from pathlib import Path

import psutil

from . import KINDS
from .base import living


def keep(kind, folder, owner):
    while folder.exists():
        if not living(owner):
            kind.attach(folder).stop()
        time.sleep(0.25)


if __name__ == "__main__":
    name, folder, pid = sys.argv[1:]
    owner = psutil.Process(int(pid))
    if os.fork() == 0:
        keep(KINDS[name], Path(folder), owner)
