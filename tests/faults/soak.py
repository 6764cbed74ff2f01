"""The fault test at length: `make soak [SEED=n] [FAULTS=n] [BACKEND=name]`."""

import argparse
import math
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

from tests.faults import scenario
from tests.faults.checker import check, describe
from tests.faults.schedule import ANYWHERE, ON_A_BROKER, ON_DISK, long_schedule
from tests.support.proxy import BACKENDS


def soak(home, seed, count, tally):
    """Says whether the promises held."""
    away = random.Random(f"{seed}/{home}/away").choice([b for b in BACKENDS if b != home])
    folder = Path(tempfile.mkdtemp(prefix=f"mqproxy-soak-{home}-"))
    started = time.monotonic()

    def report(step):
        tally[step.kind, step.backend] += 1
        switch = f", in a switch to {step.switch_to}" if step.switch_to else ""
        print(f"{time.monotonic() - started:6.0f} s  {step.kind} on {step.backend}{switch}")

    print(f"{home}, with switches to {away} and back")
    try:
        steps = long_schedule(seed, home, away, count)
        history = scenario.run(folder, [home, away], steps, seed, report=report)
    except Exception:
        problems = traceback.format_exc()
    else:
        outcomes = Counter(send.outcome for send in history.sends.values())
        repeats = len(history.deliveries) - len({(d.id, d.source) for d in history.deliveries})
        print(f"  sends: {dict(outcomes)}; repeats: {repeats}")
        problems = describe(check(history))
    if problems:
        print(f"FAILED; the history and the proxy's log are in {folder}\n{problems}")
    else:
        shutil.rmtree(folder)
    return not problems


def print_summary(tally):
    print(f"\n{'':15}" + "".join(f"{name:>10}" for name in BACKENDS))
    for kind in ANYWHERE + ON_A_BROKER + ON_DISK:
        print(f"{kind:15}" + "".join(f"{tally[kind, name] or '-':>10}" for name in BACKENDS))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1_000_000))
    parser.add_argument("--faults", type=int, default=200, help="in all")
    parser.add_argument("--backend", choices=BACKENDS, help="instead of each in turn")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)

    homes = [options.backend] if options.backend else BACKENDS
    count, tally = math.ceil(options.faults / len(homes)), Counter()
    print(f"seed {options.seed}")
    failed = [home for home in homes if not soak(home, options.seed, count, tally)]
    print_summary(tally)
    print(f"\n{tally.total()} faults with seed {options.seed}: {'FAILED' if failed else 'passed'}")
    for home in failed:
        print(f"To repeat: make soak SEED={options.seed} FAULTS={count} BACKEND={home}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
