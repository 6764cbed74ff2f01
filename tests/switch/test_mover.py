"""The mover's timing, which real brokers show only with a deep backlog and by chance."""

from collections import deque
from types import SimpleNamespace

from proxy.core import mover
from proxy.core.address import queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import deferred
from proxy.core.message import Message

BATCH = 16
MESSAGE = Message("id", queue_address("q"), {}, b"body")


class Source:
    """Fills the window the moment that there is room in it, in several batches."""

    queue = "q"

    def __init__(self, depth):
        self.depth, self.unsettled, self.window = depth, 0, 0

    def attach(self, receiver):
        self.receiver = receiver

    def set_window(self, count):
        self.window = count

    def settle(self, deliveries):
        self.unsettled -= len(deliveries)
        self.deliver()

    def deliver(self):
        while count := min(self.depth, self.window - self.unsettled, BATCH):
            self.depth -= count
            self.unsettled += count
            self.receiver.received([Delivery(MESSAGE, None, None) for _ in range(count)])

    async def catch_up(self):
        self.deliver()


def test_a_window_that_is_always_full_is_not_taken_for_an_empty_source(monkeypatch):
    source, unconfirmed = Source(depth=50_000), deque()
    target = SimpleNamespace(publish=lambda _, atomic, answer, patient: unconfirmed.append(answer))
    monkeypatch.setattr(mover, "soon", lambda work: work())
    monkeypatch.setattr(mover, "settle", source.settle)
    moving = mover.Mover(source, target, declare=None, singly=lambda: False)
    source.deliver()
    drained = deferred(moving.drain())
    while not drained.called:
        unconfirmed.popleft()([])
    assert moving.moved == 50_000
