"""The clients of both tenants, started and stopped together."""

import math
import time

from tests.faults.checker import MOVER_WINDOW, lost
from tests.faults.clients import Caller, Consumer, Producer
from tests.faults.history import BACKLOG, CALLS, CONFIRMED, JOBS, LIVE_NEWS, NEWS, ORDERS
from tests.faults.stage import BYSTANDER, SHOP, await_all


class Traffic:
    def __init__(self, port, history, seed):
        self.port, self.history, self.seed = port, history, seed
        self._clerk = Producer(self, SHOP, "clerk", BACKLOG, 0.1)
        self._senders = [
            Producer(self, SHOP, "till-1", ORDERS, 0.06),
            Producer(self, SHOP, "till-2", ORDERS, 0.06),
            Producer(self, SHOP, "planner", JOBS, 0.06),
            self._clerk,
            Producer(self, SHOP, "editor", NEWS, 0.2),
            Caller(self, SHOP, "caller-1"),
            Caller(self, SHOP, "caller-2"),
            Producer(self, BYSTANDER, "till-1", ORDERS, 0.2),
            Producer(self, BYSTANDER, "editor", NEWS, 0.4),
            Caller(self, BYSTANDER, "caller-1"),
        ]
        self.mortal = [
            Consumer(self, SHOP, "packer", ORDERS),
            Consumer(self, SHOP, "worker-1", JOBS),
            Consumer(self, SHOP, "worker-2", JOBS),
            Consumer(self, SHOP, "slow-worker", JOBS, pause=0.03),
            Consumer(self, SHOP, "subscriber", NEWS),
            Consumer(self, SHOP, "server", CALLS),
        ]
        # It falls ever further behind, so that there is a backlog for a fault or a switch to hit.
        self._laggard = Consumer(self, SHOP, "laggard", BACKLOG, pause=0.04)
        self._consumers = [
            *self.mortal,
            self._laggard,
            Consumer(self, SHOP, "listener", LIVE_NEWS),
            Consumer(self, BYSTANDER, "packer", ORDERS),
            Consumer(self, BYSTANDER, "subscriber", NEWS),
            Consumer(self, BYSTANDER, "server", CALLS),
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        _stop(self._senders + self._consumers)

    def start(self):
        for each in self._consumers:
            each.start()
        await_all("subscribing", lambda: [c for c in self._consumers if not c.subscribed])
        for each in self._senders:
            each.start()
        self.flow()

    def pile_up(self):
        """Give a switch more to carry than its mover takes at once."""
        self._clerk.owed = MOVER_WINDOW + 1000
        await_all("piling up a backlog", lambda: [self._clerk] if self._clerk.owed else [])

    def flow(self):
        """Wait until every client has been served a message that was sent after this call."""
        now = time.monotonic()
        prompt = [each for each in self._senders + self._consumers if each is not self._laggard]
        await_all("fresh traffic", lambda: [each for each in prompt if each.served < now])

    def drain(self, grace):
        """Send no more, and wait for each producer's last message; for others, `grace` seconds."""
        self._laggard.pause = 0
        self.flow()
        _stop(self._senders)
        sends = [each for each in self.history.sends.values() if each.outcome == CONFIRMED]
        last = {(each.tenant, each.client): each.id for each in sends}
        deadline = math.inf

        def missing():
            nonlocal deadline
            ids = {violation.detail for violation in lost(self.history)}
            if ids.isdisjoint(last.values()):
                deadline = min(deadline, time.monotonic() + grace)
            return sorted(ids)[:5] if time.monotonic() < deadline else []

        await_all("the last messages", missing)


def _stop(applications):
    for each in applications:
        each.stopping = True
    for each in applications:
        if each.is_alive():
            each.join()
