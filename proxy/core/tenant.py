"""A tenant: one namespace of destinations and users, and the parts that serve it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred

from proxy.core.backend import Backend
from proxy.core.catalog import Catalog
from proxy.core.clock import Signal, gather, persevere, sleep, spawn, within
from proxy.core.counters import Counters
from proxy.core.deadletters import DeadLetters
from proxy.core.errors import Locked, NotFound, OverLimit, ProxyError, Unauthorized, Unavailable
from proxy.core.housekeeper import Housekeeper
from proxy.core.inspector import Inspector
from proxy.core.link import Link
from proxy.core.locks import Lease
from proxy.core.placement import Placement
from proxy.core.publisher import Publisher
from proxy.core.queue import Queue
from proxy.core.rate import Rate
from proxy.core.replies import NativeReplies
from proxy.core.scheduler import Scheduler
from proxy.core.session import Client, Session
from proxy.core.settings import Limits, TenantSettings, UserSettings
from proxy.core.store import Change, Store, load_and_watch
from proxy.core.switch import Switch
from proxy.core.topics import Topics
from proxy.core.topology import BUILT_IN_EXCHANGES, PLAIN_QUEUE

log = logging.getLogger(__name__)

_START_SECONDS = 5
_DRAIN_SECONDS = 15


class Tenant:
    def __init__(
        self,
        name: str,
        settings: TenantSettings,
        limits: Limits,
        store: Store,
        open_backend: Callable[[str, NativeReplies], Backend],
    ) -> None:
        self.name = name
        self.settings = settings
        self.limits = limits
        self.store = store
        self.sessions: dict[str, Session] = {}
        self.subscriptions = 0
        self.queues: dict[str, Queue] = {}  # those in use
        self.counters = Counters()
        self.rate = Rate()
        self.placement = Placement()
        self.catalog = Catalog(self)
        self.publisher = Publisher(self)
        self.topics = Topics(self)
        self.dead_letters = DeadLetters(self)
        self.scheduler = Scheduler(self)
        self.housekeeper = Housekeeper(self)
        self.inspector = Inspector(self)
        self.switch = Switch(self)
        self._open_backend = open_backend
        self._leadership: Lease | None = None
        self._claims: dict[str, object] = {}
        self._tasks: set[Deferred[None]] = set()
        self._watches: list[Callable[[], None]] = []
        self._session_ended = Signal()
        self._stopping = False

    @property
    def backend_name(self) -> str:
        """Where its sends go now."""
        return self.placement.writing.name

    @property
    def ready(self) -> bool:
        return all(link.connected for link in self.placement.declaring)

    @property
    def leads(self) -> bool:
        """Whether this is the proxy that does the work that only one may do."""
        return self._leadership is not None and self._leadership.held

    # Life cycle

    async def start(self) -> None:
        """Returns once it is serving, or has found its backend to be away."""
        self.rate.quota = self.settings.quotas.messages_per_second
        records, stop_watching = await load_and_watch(self.store, self.name, self._changed)
        self._watches = [stop_watching, self.store.watch_standing(self._standing_changed)]
        for change in records:
            self._changed(change)
        await self.switch.resume()
        self._leadership = Lease(self.store, f"{self.name}/lead", self._leadership_changed)
        for part in (self.scheduler, self.housekeeper, self.switch.leader):
            self.keep_trying(part.run)
        with suppress(Unavailable):
            await within(_START_SECONDS, self.placement.writing.first_attempt(), "start")
        await self._apply_settings()

    async def reconfigure(self, settings: TenantSettings) -> None:
        """Closes connections of users who changed or went. A new `backend` starts a switch."""
        before, self.settings = self.settings, settings
        self.rate.quota = settings.quotas.messages_per_second
        for session in list(self.sessions.values()):
            name = session.username
            changed = before.users.get(name) != settings.users.get(name)
            if changed or (name not in settings.users and before.anonymous > settings.anonymous):
                session.client.dismiss(Unauthorized(f"user {name!r} was changed or removed"))
        await self._apply_settings()

    async def _apply_settings(self) -> None:
        declared = self._start_task(self._declare_configured())
        if self.ready:
            await declared
        self.keep_trying(self.switch.follow_settings)

    def keep_trying(self, work: Callable[[], Awaitable[None]]) -> None:
        """In the background, until it ends well or the tenant stops."""
        if not self._stopping:
            self._start_task(persevere(work))

    def _start_task(self, work: Coroutine[Any, Any, None]) -> Deferred[None]:
        self._tasks.add(task := spawn(work))
        return task.addCallback(lambda _: self._tasks.discard(task))

    async def _declare_configured(self) -> None:
        settings, catalog, wiring = self.settings, self.catalog, self.catalog.wiring
        queues = dict(settings.queues)
        if settings.dead_letter_queue is not None:
            queues.setdefault(settings.dead_letter_queue, PLAIN_QUEUE)
        steps = [
            *(partial(wiring.declare_exchange, *each) for each in settings.exchanges.items()),
            *(partial(catalog.declare_queue, *each) for each in queues.items()),
            *(partial(wiring.bind, each) for each in settings.bindings),
        ]
        while steps:
            await self.placement.writing.until_connected()
            try:
                await steps[0]()
            except Unavailable:
                await sleep(1)
                continue
            except ProxyError as error:
                log.error("cannot declare", extra={"tenant": self.name, "reason": str(error)})
            del steps[0]

    async def stop(self) -> None:
        """Let clients' sends finish, send the clients away, and give back what is unsettled."""
        self._stopping = True
        for session in list(self.sessions.values()):
            session.client.dismiss(Unavailable("the proxy is shutting down"))
        with suppress(Unavailable):
            await within(_DRAIN_SECONDS if self.ready else 1, self._drained(), "stop")
        for task in list(self._tasks):
            task.cancel()
        for stop_watching in self._watches:
            stop_watching()
        await self.switch.stop()
        for queue in list(self.queues.values()):
            queue.retire()
        await gather(self.close_link(name) for name in list(self.placement.links))
        if self._leadership is not None:
            await self._leadership.drop()

    async def delete_queues(self) -> None:
        """Before the tenant itself is deleted. Queues that others made on the broker stay."""
        for name, known in list(self.catalog.queues.items()):
            if known.spec is not None:
                await self.catalog.delete_queue(name)
        for name in self.catalog.wiring.exchanges.keys() - BUILT_IN_EXCHANGES.keys():
            await self.catalog.wiring.delete_exchange(name)

    async def _drained(self) -> None:
        while self.sessions:
            await self._session_ended.wait()
        await self.publisher.idle()

    def _changed(self, change: Change) -> None:
        self.catalog.apply(change)
        self.switch.apply(change)

    def _standing_changed(self, good: bool) -> None:
        """The others may flip a switch or add a binding without us, so sends wait."""
        (self.publisher.release if good else self.publisher.hold)(self.store)

    def _leadership_changed(self) -> None:
        self.scheduler.wake()
        self.switch.wake()

    # Backends

    def new_link(self, backend: str) -> Link:
        replies = NativeReplies(self.store.secret, self.name, backend)
        opened = self._open_backend(backend, replies)
        link = Link(backend, self.name, opened, replies, self.limits.send_seconds, self._restore)
        link.start()
        return link

    def redial(self, backend: str) -> None:
        """Connect afresh, after the backend's settings have changed. Clients stay."""
        if (link := self.placement.links.get(backend)) is not None:
            link.replace_backend(self._open_backend(backend, link.replies))

    async def close_link(self, name: str) -> None:
        link = self.placement.links.pop(name)
        if link.connected:
            closing = gather(supply.close() for supply in list(link.supplies.values()))
            with suppress(Unavailable):
                await within(_START_SECONDS, closing, "stop")
        await link.stop()

    async def _restore(self, link: Link) -> None:
        self.catalog.invalidate()
        if link in self.placement.declaring:
            await self.catalog.restore(link)
        if link.name in self.placement.links:
            await self.topics.restore(link)

    # Sessions and queues

    def admit(self, username: str, user: UserSettings, client: Client) -> Session:
        quota = self.settings.quotas.connections
        if self._stopping:
            raise Unavailable("the proxy is shutting down")
        if quota is not None and len(self.sessions) >= quota:
            raise OverLimit(f"the tenant's quota of {quota} connections is used up")
        session = Session(self, username, user, client)
        self.sessions[session.id] = session
        return session

    def session_ended(self, session: Session) -> None:
        del self.sessions[session.id]
        self._session_ended.fire()

    async def claim(self, name: str, holder: object, refusal: str) -> None:
        """Reserve a name for one holder among all proxies, or raise `Locked`."""
        if self._claims.setdefault(name, holder) is not holder:
            raise Locked(refusal)
        acquired = False
        try:
            acquired = await self.store.acquire(f"{self.name}/{name}")
        finally:
            if not acquired:
                del self._claims[name]
        if not acquired:
            raise Locked(refusal)

    async def disclaim(self, name: str, holder: object) -> None:
        if self._claims.get(name) is holder:
            del self._claims[name]
            await self.store.release(f"{self.name}/{name}")

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            self.queues[name] = Queue(name, self)
        return self.queues[name]

    def queue_gone(self, name: str) -> None:
        self.switch.stop_carrying(name)
        self.counters.queue_in.pop(name, None)
        self.counters.queue_out.pop(name, None)
        if name in self.queues:
            self.queues[name].retire(NotFound(f"queue {name} was deleted"))
