"""Lets durable topic subscriptions hear native publishers, on brokers that do not route for us."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from proxy.core.address import TOPIC, queue_address
from proxy.core.backend import Delivery
from proxy.core.clock import spawn
from proxy.core.link import Link
from proxy.core.message import Message
from proxy.core.target import Target
from proxy.core.topics import Listener

if TYPE_CHECKING:
    from proxy.core.tenant import Tenant


def _needs_bridge(link: Link) -> bool:
    return link.backend.has_native_clients and link.backend.exchanges is None


class Bridge:
    """A send through a proxy is copied to bound queues as it is routed. For the others, the
    leading proxy listens to each bound pattern."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant = tenant
        self._listeners: dict[str, Listener] = {}

    async def update(self) -> None:
        tenant = self._tenant
        needed = tenant.leads and any(map(_needs_bridge, tenant.placement.links.values()))
        bindings = tenant.catalog.router.bindings_of(TOPIC).values() if needed else ()
        patterns = {binding.key for binding in bindings}
        for pattern in self._listeners.keys() - patterns:
            tenant.topics.remove(pattern, self._listeners.pop(pattern))
        for pattern in patterns:
            if pattern not in self._listeners:
                listener = self._listeners[pattern] = partial(self._received, pattern)
                try:
                    await tenant.topics.add(pattern, listener)
                except BaseException:
                    self._listeners.pop(pattern, None)
                    raise

    def _received(self, pattern: str, deliveries: list[Delivery], size: int, average: int) -> None:
        link: Link = deliveries[0].tag
        if not _needs_bridge(link):  # the other backend of a switch
            return
        router = self._tenant.catalog.router
        runs: dict[str, list[Message]] = {}
        for message in [each.message for each in deliveries if each.message.is_native]:
            # Every matching pattern hears the message, and only the first passes it on.
            if pattern == router.first_pattern(message.destination):
                topic = message.destination.key
                for exchange, queue in router.reach(message.destination, message.headers):
                    if exchange != TOPIC and not link.backend.copies_itself(topic, queue):
                        runs.setdefault(queue, []).append(message)
        if runs:
            sends = [(Target(queue_address(name)), messages) for name, messages in runs.items()]
            spawn(self._tenant.publisher.deliver(sends))
