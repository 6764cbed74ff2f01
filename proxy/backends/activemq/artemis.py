"""ActiveMQ Artemis, which is asked about its queues through management messages."""

import itertools
import json
import re
import secrets
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from proxy.backends.activemq.connection import Connection, Inbox, Refused
from proxy.backends.activemq.flavour import Flavour, Link, Progress, Route
from proxy.backends.activemq.names import Names, quoted
from proxy.core.address import is_temporary
from proxy.core.backend import Delivery, QueueInfo
from proxy.core.clock import gather, sleep, spawn, within
from proxy.core.errors import Invalid, Unavailable
from proxy.core.locks import Lock
from proxy.core.patterns import is_pattern
from proxy.core.topology import QueueSpec
from proxy.wire.stomp import encode, unescape

_MANAGEMENT = "activemq.management"
_ANSWERS = "activemq.mqproxy.answers"
_DIVERT = "mqproxy.reply-to."
_QUEUE = "queue://"
_ANSWER_SECONDS = 30
_SWEEP_SECONDS = 600
_NOT_RUNNING = re.compile(r"Broker is not started|Cannot find resource with name broker\b")
"""It still answers for a moment while it starts or stops."""
_POLL_SECONDS = 0.005
_MAX_IDLE_POLLS = 200
_INTAKE = 1000
"""How many new messages a queue takes in at a time."""
_NO_SUCH_MESSAGE = -1
_REMEMBERED_RETURNS = 100_000
_FRAME_OVERHEAD = 80
"""Covers the command and the headers that Artemis writes twice."""
# Artemis holds text as UTF-16, and a record must fit its journal buffer of 490 KiB. Once a
# message passes 100 KiB, its headers alone must not.
_MAX_HEAD_BYTES = 200_000
_MAX_HEAD_BYTES_WHEN_LARGE = 45_000
_SPELLINGS = {
    "queue://": "ANYCAST",
    "temp-queue://": "ANYCAST",
    "/queue/": "ANYCAST",
    "topic://": "MULTICAST",
    "temp-topic://": "MULTICAST",
    "/topic/": "MULTICAST",
}


class _Failed(Refused):
    """A management operation was tried, and failed."""


class _Management:
    """Answers come on the connection of the feeds, behind what the broker has written to those."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._token = secrets.token_hex(8)
        self._inbox = Inbox(self._arrived)

    async def open(self) -> None:
        source = {
            "destination": _ANSWERS,
            "subscription-type": "MULTICAST",
            "selector": f"JMSCorrelationID LIKE '{self._token}%'",
        }
        await self._connection.subscribe(self._connection.new_id(), source, self._inbox)

    async def call(self, operation: str, *arguments: object, on: str = "broker") -> Any:
        key = self._token + self._connection.new_id()
        headers = {
            "destination": _MANAGEMENT,
            "reply-to": _ANSWERS,
            "correlation-id": key,
            "_AMQ_ResourceName": on,
            "_AMQ_OperationName": operation,
        }
        self._connection.write(encode("SEND", headers, json.dumps(arguments).encode()))
        _, answer, body = await within(_ANSWER_SECONDS, self._connection.expect(key), operation)
        if answer.get("_AMQ_OperationSucceeded") != "true":
            reason = f"the broker said: {body.decode(errors='replace')[:400]}"
            if _NOT_RUNNING.search(reason):
                self._connection.drop(Unavailable(reason))
                raise Unavailable(reason)
            raise _Failed(reason)
        return json.loads(body)[0] if body else None

    async def queue_with(self, field: str, value: str, test: str = "EQUALS") -> dict[str, str]:
        """The figures of the first such queue. Empty if there is none."""
        condition = json.dumps({"field": field, "operation": test, "value": value})
        found = json.loads(await self.call("listQueues", condition, 1, 1))["data"]
        return found[0] if found else {}

    def _arrived(self) -> None:
        for frame in self._inbox.take():
            self._connection.answer(frame[1].get("correlation-id", ""), frame)


def _waiting(queue: Mapping[str, str]) -> int:
    busy = int(queue.get("deliveringCount", 0)) + int(queue.get("scheduledCount", 0))
    return max(0, int(queue.get("messageCount", 0)) - busy)


class Artemis(Flavour):
    ack_header = "message-id"
    window_header = "consumer-window-size"
    least_weight = 200
    keeps_one_order = True
    needs_prodding = False
    carries_priority = False

    def __init__(self, prefix: str) -> None:
        self.names = Names(prefix, special="*#", internal=r"activemq\.|\$", many_words="#")
        self._returned: dict[str, bool] = {}
        self._to_divert: set[str] = set()
        self._diverted: set[str] = set()
        self._next_sweep = 0.0

    async def attach(self, link: Link) -> None:
        await super().attach(link)
        self._management = _Management(link.inbound)
        self._trials: Connection | None = None
        self._trial_lock = Lock()
        try:
            await self._management.open()
            await self._management.call("getVersion")
        except Refused as refusal:
            need = f"the login must be able to manage on {_MANAGEMENT} and subscribe to {_ANSWERS}"
            raise Refused(f"{need}; {refusal}").final() from None

    def is_server(self, server: str) -> bool:
        return "Artemis" in server

    def route(self, name: str, topic: bool) -> Route:
        return {"destination": name, "destination-type": "MULTICAST" if topic else "ANYCAST"}

    def reply_to(self, name: str, topic: bool) -> str:
        alias = ("topic://" if topic else _QUEUE) + name
        if alias not in self._diverted:
            self._to_divert.add(alias)
        return alias

    async def prepare_replies(self) -> None:
        if self._to_divert:
            await gather([self._divert(alias) for alias in list(self._to_divert)])
            if time.monotonic() >= self._next_sweep:
                self._next_sweep = time.monotonic() + _SWEEP_SECONDS
                spawn(self._sweep_diverts())

    async def _divert(self, alias: str) -> None:
        """JMS workers need `queue://name`, which to STOMP workers is an address of its own."""
        scheme, separator, name = alias.partition("://")
        divert, kind = _DIVERT + alias, _SPELLINGS[scheme + separator]
        with suppress(_Failed):  # It may be there from an earlier run.
            await self._management.call(
                "createDivert", divert, divert, alias, name, True, None, None, kind
            )
        self._to_divert.discard(alias)
        self._diverted.add(alias)

    async def _undivert(self, alias: str) -> None:
        call = self._management.call
        with suppress(_Failed):  # The address is there only if a STOMP worker has used it.
            await gather([call("destroyDivert", _DIVERT + alias), call("deleteAddress", alias)])

    async def _sweep_diverts(self) -> None:
        """Remove those of temporary queues that have gone, as a proxy that dies leaves them."""
        with suppress(Unavailable):
            diverts = await self._management.call("getDivertNames")
            queues = set(await self.queues() or ())
            for divert in diverts:
                name = divert.removeprefix(_DIVERT + _QUEUE)
                ours = name != divert and is_temporary(self.names.of_tenant(name) or "")
                if ours and name not in queues:
                    await self._undivert(_QUEUE + name)
                    # Its owner makes it again after the broker has restarted.
                    if await self.find(name, likely=False) is not None:
                        await self._divert(_QUEUE + name)

    def name_in(self, destination: str) -> str:
        # A message keeps the prefix that its sender used on an acceptor which has them.
        return destination.removeprefix("/topic/")

    def header_name(self, written: str) -> str:
        return unescape(written)

    def weight(self, headers: Mapping[str, str], body: bytes) -> int:
        head = "".join(headers) + "".join(headers.values())
        return len(head.encode()) + 2 * len(headers) + len(body) + _FRAME_OVERHEAD

    def is_text(self, names: tuple[str, ...]) -> bool:
        # Text that is not empty has a content-length too, but as the last header.
        return "content-length" not in names or names[-1] == "content-length"

    def native_id(self, headers: Mapping[str, str]) -> str:
        return "artemis-" + headers["message-id"].rpartition(",")[2]

    def note_returned(self, acks: Iterable[str]) -> None:
        # Artemis does not count a delivery that ends in UNSUBSCRIBE.
        returned = self._returned
        returned.update((ack.rpartition(",")[2], True) for ack in acks)
        for old in list(itertools.islice(returned, max(0, len(returned) - _REMEMBERED_RETURNS))):
            del returned[old]

    def recall_returned(self, deliveries: list[Delivery]) -> None:
        if returned := self._returned:
            for delivery in deliveries:
                if returned.pop(delivery.tag.rpartition(",")[2], False):
                    delivery.attempts = 1

    def check_size(self, head_bytes: int, body_bytes: int) -> None:
        large = body_bytes > _MAX_HEAD_BYTES_WHEN_LARGE
        limit = _MAX_HEAD_BYTES_WHEN_LARGE if large else _MAX_HEAD_BYTES
        if head_bytes > limit:
            raise Invalid(f"the headers are over Artemis's limit of {limit} bytes for such a body")

    async def reply_route(self, reply_to: str) -> Route | None:
        routes = [{"destination": reply_to}]
        for prefix, kind in _SPELLINGS.items():
            if reply_to.startswith(prefix):
                routes.insert(0, {"destination": reply_to[len(prefix) :], "destination-type": kind})
        for route in routes:
            address = route["destination"].partition("::")[0]
            ordinary = self.names.is_ordinary(address)
            if ordinary and await self._management.queue_with("address", address):
                return route
        return None

    async def queue_source(self, name: str) -> Route:
        return await self._tried({"destination": name, "subscription-type": "ANYCAST"})

    async def topic_source(self, pattern: str, key: str) -> Route:
        address = self.names.covering(pattern)
        # The last test is always true. It lets `catch_up_topic` find the subscription's queue.
        selector = f"AMQAddress NOT LIKE 'activemq.%' AND AMQAddress <> {quoted(key)}"
        if not is_pattern(pattern):
            # Subscribing to the address itself would read the queue of that name, if there is one.
            selector += f" AND AMQAddress = {quoted(address)}"
            address += ".#"
        source = {"destination": address, "subscription-type": "MULTICAST", "selector": selector}
        return await self._tried(source)

    async def _tried(self, source: Route) -> Route:
        """Try it on a spare connection, since a refusal would close the one that feeds share."""
        async with self._trial_lock:
            if self._trials is None or self._trials.error:
                self._trials = await self.link.dial()
            trials, id_ = self._trials, self._trials.new_id()
            try:
                await trials.subscribe(id_, source | {"selector": "1=0"}, Inbox(lambda: None))
            except Refused as refusal:
                trials.drop(refusal)
                raise
            trials.unsubscribe(id_)
            await trials.round_trip()
        return source

    async def catch_up_queue(self, name: str, feed: Progress) -> None:
        queue = await self._management.queue_with("name", name)
        # A busy queue may never be empty, but it is done with once this much has come.
        goal = feed.arrivals() + int(queue.get("messageCount", 0)) + 10 * _INTAKE
        idle_polls = 0
        # What waits for another consumer, as a group's messages may, is given up on after a while.
        while queue and idle_polls < _MAX_IDLE_POLLS:
            before, unsettled = feed.arrivals(), feed.unsettled()
            if before >= goal or feed.is_full():
                return
            if _waiting(queue):
                queue = await self._management.queue_with("name", name)
            else:
                queue, dealt = await self._count_exactly(name)
                if not _waiting(queue) and feed.arrivals() - before < _INTAKE // 2:
                    if dealt <= unsettled:
                        return
                    # The last message to be dealt may still be on its way, but no other.
                    goal = min(goal, feed.arrivals() + 1)
            idle_polls = 0 if feed.arrivals() > before else idle_polls + 1
            if idle_polls > 2:
                await sleep(_POLL_SECONDS)

    async def _count_exactly(self, name: str) -> tuple[dict[str, str], int]:
        """The queue's figures, and how many unacknowledged messages are dealt to this proxy."""
        call, on = self._management.call, f"queue.{name}"
        # New messages count only once the queue has taken them in, which any search makes it do.
        _, queue, consumers = await gather(
            [
                call("removeMessage", _NO_SUCH_MESSAGE, on=on),
                self._management.queue_with("name", name),
                call("listConsumersAsJSON", on=on),
            ]
        )
        session = self.link.inbound.session
        ours = [each for each in json.loads(consumers) if each["connectionID"] == session]
        return queue, sum(each["messagesInTransit"] for each in ours)

    async def catch_up_topic(self, key: str, feed: Progress) -> None:
        queue = await self._management.queue_with("filter", key, "CONTAINS")
        if not queue:
            raise Unavailable("the subscription has gone from the broker")
        await self.catch_up_queue(queue["name"], feed)

    async def declare(self, name: str, spec: QueueSpec, temporary: bool) -> None:
        # A queue that Artemis makes by itself may be deleted as soon as it is empty and unread.
        settings = {
            "name": name,
            "address": name,
            "routing-type": "ANYCAST",
            "auto-create-address": True,
            "auto-delete": temporary,
            "auto-delete-delay": spec.expires or 0,
            "auto-delete-message-count": -1 if temporary else 0,
        }
        await self._management.call("createQueue", json.dumps(settings), True)
        if temporary and _QUEUE + name in self._diverted:  # It may have been swept meanwhile.
            await self._divert(_QUEUE + name)

    async def find(self, name: str, likely: bool) -> QueueInfo | None:
        queue = await self._management.queue_with("name", name)
        if queue.get("routingType") != "ANYCAST":
            return None
        readers = int(queue["consumerCount"])
        if readers > 1:  # A feed that has widened is several subscriptions on one connection.
            with suppress(_Failed):
                consumers = await self._management.call("listConsumersAsJSON", on=f"queue.{name}")
                readers = len({each["connectionID"] for each in json.loads(consumers)})
        return QueueInfo(_waiting(queue), readers)

    async def delete(self, name: str, temporary: bool) -> None:
        if temporary and _QUEUE + name in self._diverted:
            self._diverted.remove(_QUEUE + name)
            await self._undivert(_QUEUE + name)
        if await self.find(name, likely=False) is not None:
            try:
                await self._management.call("destroyQueue", name, True, True)
            except _Failed:
                if await self.find(name, likely=False) is not None:
                    raise

    async def queues(self) -> list[str] | None:
        return list(await self._management.call("getQueueNames", "ANYCAST"))
