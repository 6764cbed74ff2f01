"""ActiveMQ Classic. STOMP cannot manage it, so this makes do with browsers and advisories."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from xml.etree import ElementTree

from proxy.backends.activemq.connection import Connection, Inbox, Refused
from proxy.backends.activemq.flavour import Flavour, Link, Progress, Route
from proxy.backends.activemq.names import Names, quoted
from proxy.core.backend import QueueInfo
from proxy.core.errors import Invalid, Unavailable
from proxy.core.locks import Lock
from proxy.core.topology import QueueSpec
from proxy.wire.stomp import unescape

_MAX_BODY_BYTES = 100 * 1024 * 1024
_PAGE = 200
"""How many messages a queue takes from its store at a time."""
_MAX_THIN_PAGES = 20
_REMEMBERED_DELETIONS = 100_000
# Beyond its prefetch, the shipped policy discards a topic subscriber's messages.
_NO_LIMIT = {"activemq.prefetchSize": str(2**30)}
_SCRATCH_QUEUE = "/temp-queue/mqproxy"
_QUEUE_ADVISORIES = "/topic/ActiveMQ.Advisory.Queue"


async def _browse(
    connection: Connection,
    destination: str,
    selector: str = "FALSE",
    enough: Callable[[Mapping[str, str]], bool] = lambda headers: False,
) -> bool:
    """Look through a queue, and say whether a message was `enough` to stop at.

    Unlike a receipt, the end of a browse comes behind all that is dispatched to the connection.
    """
    id_ = connection.new_id()

    def arrived() -> None:
        for frame in inbox.take():
            if "expires" not in frame[1] or enough(frame[1]):
                connection.answer(id_, frame)

    inbox, last = Inbox(arrived), connection.expect(id_)
    try:
        source = {"destination": destination, "browser": "true", "selector": selector}
        await connection.subscribe(id_, source, inbox)
        return "expires" in (await last)[1]
    finally:
        last.addErrback(lambda _: None).cancel()
        connection.unsubscribe(id_)


class _Advisories:
    """The names of the broker's queues, followed on a connection of their own."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = Lock()
        self._connection: Connection | None = None
        self._inbox = Inbox(self._arrived)
        self._heard = False
        self._names: set[str] = set()

    async def queues(self) -> set[str] | None:
        """None if advisories are off, forbidden to this login, or beyond this broker's STOMP."""
        async with self._lock:
            if self._connection is None or (self._heard and self._connection.error):
                self._connection = await self._link.dial()
                await self._follow(self._connection)
        if not self._heard:
            return None
        await _browse(self._connection, _SCRATCH_QUEUE)
        return self._names

    async def _follow(self, connection: Connection) -> None:
        self._heard, self._names = False, set()
        # The scratch queue's own advisory shows that they work on a broker with no queues yet.
        source = {
            "destination": f"{_QUEUE_ADVISORIES},/topic/ActiveMQ.Advisory.TempQueue",
            "transformation": "jms-advisory-xml",
        }
        with suppress(Unavailable):
            await connection.subscribe(connection.new_id(), source | _NO_LIMIT, self._inbox)
            await _browse(connection, _SCRATCH_QUEUE)
        if not self._heard:
            connection.drop(Unavailable("there are no advisories"))

    def _arrived(self) -> None:
        self._heard = True
        for _, headers, body in self._inbox.take():
            if headers["destination"] == _QUEUE_ADVISORIES:
                with suppress(ElementTree.ParseError):  # XML cannot hold every name.
                    change = ElementTree.fromstring(body)
                    added = change.findtext("operationType") == "0"
                    name = change.findtext("destination//string", "")
                    (self._names.add if added else self._names.discard)(name)


class _Drain(Progress):
    def __init__(self) -> None:
        self.inbox = Inbox(self.arrivals)
        self._count = 0

    def arrivals(self) -> int:
        self._count += len(self.inbox.take())
        return self._count


class Classic(Flavour):
    ack_header = "ack"
    window_header = "activemq.prefetchSize"
    least_weight = 1
    keeps_one_order = False
    needs_prodding = True
    carries_priority = True
    has_virtual_topics = True

    def __init__(self, prefix: str) -> None:
        self.names = Names(prefix, special="*>?", internal=r"ActiveMQ\.", many_words=">")
        self._declared: set[str] = set()
        self._deleted: dict[str, None] = {}

    async def attach(self, link: Link) -> None:
        await super().attach(link)
        self._advisories = _Advisories(link)

    def is_server(self, server: str) -> bool:
        return server.startswith("ActiveMQ/")

    def route(self, name: str, topic: bool) -> Route:
        return {"destination": ("/topic/" if topic else "/queue/") + name}

    def name_in(self, destination: str) -> str:
        return destination.removeprefix("/topic/")

    def header_name(self, written: str) -> str:
        return written

    def weight(self, headers: Mapping[str, str], body: bytes) -> int:
        return 1

    def is_text(self, names: tuple[str, ...]) -> bool:
        return "content-length" not in names

    def native_id(self, headers: Mapping[str, str]) -> str:
        return unescape(headers["message-id"])

    def check_size(self, head_bytes: int, body_bytes: int) -> None:
        if body_bytes > _MAX_BODY_BYTES:
            raise Invalid(f"the body is over ActiveMQ's limit of {_MAX_BODY_BYTES} bytes")

    async def reply_route(self, reply_to: str) -> Route | None:
        spelled_out = reply_to.startswith("/")
        kind, _, name = reply_to[1:].partition("/") if spelled_out else ("queue", "", reply_to)
        if kind == "queue":
            there = self.names.is_ordinary(name) and await self.find(name, spelled_out) is not None
        else:
            known = kind in ("topic", "remote-temp-queue", "remote-temp-topic")
            there = known and self.names.is_ordinary(name)
        return {"destination": f"/{kind}/{name}"} if there else None

    async def queue_source(self, name: str) -> Route:
        self._remember(name)
        return self.route(name, topic=False)

    async def topic_source(self, pattern: str, key: str) -> Route:
        source = self.route(self.names.covering(pattern), topic=True) | _NO_LIMIT
        return source | {"selector": "JMSDestination NOT LIKE 'topic://ActiveMQ.%'"}

    async def catch_up_queue(self, name: str, feed: Progress) -> None:
        # Each browse makes the queue deal out one more page. A thin page means that the store was
        # empty, or that others took their share; on a busy queue there may never be an empty one.
        thin_pages = 0
        while thin_pages < _MAX_THIN_PAGES and not feed.is_full():
            before, spares = feed.arrivals(), feed.spares
            await _browse(self.link.inbound, f"/queue/{name}")
            if not (page := feed.arrivals() - before):
                return
            thin_pages += feed.spares - spares < page < _PAGE // 2

    async def catch_up_topic(self, key: str, feed: Progress) -> None:
        await _browse(self.link.inbound, _SCRATCH_QUEUE)

    async def fix_order(self, name: str) -> None:
        # Browsing moves messages from the two stores, which take turns, into one list.
        with suppress(Refused):
            await _browse(self.link.inbound, f"/queue/{name}", "JMSDeliveryMode='NON_PERSISTENT'")

    async def declare(self, name: str, spec: QueueSpec, temporary: bool) -> None:
        # A login that may only write makes the queue with its first message.
        with suppress(Refused):
            await _browse(self.link.inbound, f"/queue/{name}")
        self._remember(name)

    async def find(self, name: str, likely: bool) -> QueueInfo | None:
        if name in self._deleted:
            there = await self._has_messages(name)
        elif name in self._declared:
            there = True
        elif (queues := await self._advisories.queues()) is not None:
            there = name in queues
        else:
            there = likely or await self._has_messages(name)
        return QueueInfo(depth=None) if there else None

    async def delete(self, name: str, temporary: bool) -> None:
        if await self.find(name, likely=False) is not None:
            inbound, drain = self.link.inbound, _Drain()
            id_ = inbound.new_id()
            await inbound.subscribe(id_, self.route(name, topic=False), drain.inbox)
            try:
                await self.catch_up_queue(name, drain)
            finally:
                inbound.unsubscribe(id_)
            await inbound.round_trip()
        self._declared.discard(name)
        self._deleted[name] = None
        if len(self._deleted) > _REMEMBERED_DELETIONS:
            del self._deleted[next(iter(self._deleted))]

    async def queues(self) -> list[str] | None:
        queues = await self._advisories.queues()
        return None if queues is None else [name for name in queues if name not in self._deleted]

    def _remember(self, name: str) -> None:
        self._declared.add(name)
        self._deleted.pop(name, None)

    async def _has_messages(self, name: str) -> bool:
        # This pattern also matches the name itself and, being a pattern, creates nothing.
        selector = f"JMSDestination = {quoted(f'queue://{name}')}"
        return await _browse(self.link.inbound, f"/queue/{name}.>", selector, lambda headers: True)
