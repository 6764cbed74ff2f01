"""On a proxy's PYTHONPATH, makes the record of a flip take longer than sends are usually held."""

from proxy.core.clock import sleep
from proxy.core.switch_follower import LONGEST_HOLD_SECONDS
from proxy.store.sqlite import SqliteStore

_write = SqliteStore.write


async def write(store, scope, changes):
    if any(kind == "placement" and value["phase"] == "linger" for kind, _, value in changes):
        await sleep(LONGEST_HOLD_SECONDS + 0.1)
    await _write(store, scope, changes)


SqliteStore.write = write
