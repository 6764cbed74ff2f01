"""A receiver's Server-Sent Events.

HTTP has no acknowledgement, so a message leaves its queue once it is safe in the receiver's log,
and a stream that was dropped is made good from there.
"""

from __future__ import annotations

import secrets
from contextlib import suppress
from typing import Any

from twisted.internet.interfaces import IPushProducer
from zope.interface import implementer

from proxy.core.backend import Delivery
from proxy.core.clock import Signal, cancel, later, now_ms, sleep, soon, spawn
from proxy.core.consumer import Consumer, ConsumerOptions
from proxy.core.errors import NotFound, ProxyError, Unavailable
from proxy.core.tenant import Tenant
from proxy.frontends.http import events, strategies
from proxy.frontends.http.access import EVERY_RIGHT, Call, revoked
from proxy.frontends.http.models import Profile
from proxy.net.outlet import socket_transport
from proxy.store.received import Events, Retention
from proxy.web import Problem

_KEEP_ALIVE_SECONDS = 15
_RETRY_MS = 1000


def _replaced() -> Problem:
    return Problem(409, "replaced", "the receiver has opened another stream")


class _Subscription:
    """The stream's session and consumer on one queue of one tenant."""

    protocol = "http"

    def __init__(self, stream: Stream, tenant: Tenant, profile: Profile, peer: str) -> None:
        self.peer = peer
        self.place = (tenant, profile.queue)
        self.waiting: list[Delivery] = []
        self.session = tenant.admit(profile.username, EVERY_RIGHT, self)
        self.consumer: Consumer | None = None
        self._stream = stream
        self._stopped = False

    async def start(self) -> None:
        while not (self._stopped or self.consumer):
            try:
                self.consumer = await self._consume()
            except Unavailable:
                await sleep(_RETRY_MS / 1000)
            except (ProxyError, Problem) as error:
                self.dismiss(error)
                return
        if self.consumer and not self._stopped:
            self.consumer.start()

    async def _consume(self) -> Consumer:
        queue, options = self.place[1], ConsumerOptions(auto_ack=True)
        try:
            return await self.session.consume(queue, self, options)
        except NotFound:
            await strategies.set_up(self.session, self._stream.profile)
            return await self.session.consume(queue, self, options)

    def stop(self) -> None:
        self._stopped = True
        if self.consumer is not None:
            self.consumer.stop()

    def deliver(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        self.waiting += deliveries
        self._stream.wake()

    def cancelled(self, consumer: Consumer, error: ProxyError | None) -> None:
        self.dismiss(error or NotFound("the queue is gone"))

    def dismiss(self, error: ProxyError | Problem) -> None:
        if not self._stopped:
            self._stream.end(error)

    def set_reading(self, reading: bool) -> None:
        return


@implementer(IPushProducer)
class Stream:
    def __init__(self, call: Call, profile: Profile) -> None:
        self.profile = profile
        self._call = call
        self._request = call.request
        self._log = call.projects.received
        self._holder = secrets.token_hex(8)
        self._subscriptions: list[_Subscription] = []  # all but the last are to be closed
        self._written = 0  # the number of the last event handed to the transport
        self._sent = self._marked = -1  # and of the last that it has passed on
        self._full = self._gone = self._idle = False
        self._reason: Problem | None = None
        self._timer: Any = None
        self._woken, self._over = Signal(), Signal()

    async def run(self, last_event_id: int | None) -> None:
        call, id = self._call, self.profile.id
        self._request.notifyFinish().addErrback(lambda _: self.stopProducing())
        try:
            await call.projects.end_stream(self.profile)
            while (rival := call.project.streams.get(id)) is not None:
                await rival.give_way()
            self.profile = call.profile(id)
            self._subscriptions.append(self._subscribe(self.profile))
            call.project.streams[id] = self
            self.review()
            if self._reason is not None:
                raise self._reason
            newest, sent = await self._log.claim(self.profile.project, id, self._holder)
            await self._serve(sent if last_event_id is None else last_event_id, newest)
        finally:
            for subscription in self._subscriptions:
                subscription.stop()
                subscription.session.close()
            if call.project.streams.get(id) is self:
                del call.project.streams[id]
            self._over.fire()

    async def _serve(self, after: int, newest: int) -> None:
        if self._gone:
            return
        self._begin(after)
        try:
            await self._replay(newest)
            await self._follow()
        except ProxyError as error:
            self.end(error)
        finally:
            cancel(self._timer)
        self._finish()
        with suppress(Unavailable):
            await self._mark()

    def _begin(self, after: int) -> None:
        request = self._request
        request.setHeader("X-Accel-Buffering", "no")  # or nginx holds events back
        with suppress(OSError):  # not TCP
            socket_transport(request.transport).setTcpNoDelay(True)
        request.registerProducer(self, True)
        self._timer = later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        # With an id from the start, even a client that got no event says where to resume.
        self._write(b"retry: %d\nid: %d\n\n" % (_RETRY_MS, after), after)

    def _finish(self) -> None:
        request = self._request
        if not self._gone:
            if self._reason is not None:
                details = self._reason.details.model_dump_json().encode()
                self._write(b"event: problem\ndata: %b\n\n" % details, self._written)
            request.unregisterProducer()
            if self._full:  # it does not read, and would hold the connection for ever
                socket_transport(request.transport).abortConnection()

    async def _replay(self, newest: int) -> None:
        while self._written < newest and self._is_open:
            if self._full:
                await self._woken.wait()
                continue
            logged = await self._log.events_after(self.profile.id, self._written)
            logged = logged or Events(newest + 1, [])
            if missed := logged.first - 1 - self._written:
                gap = b'event: gap\nid: %d\ndata: {"missed":%d}\n\n' % (logged.first - 1, missed)
                self._write(gap, logged.first - 1)
            self._write_events(logged)

    async def _follow(self) -> None:
        started = None
        while self._is_open:
            *earlier, current = self._subscriptions
            self._subscriptions = [current]
            for each in earlier:
                each.session.close()
            if current is not started:
                spawn((started := current).start())
            elif current.waiting and not self._full:
                await self._pass_on(current)
            elif self._idle:
                self._idle = False
                await self._mark()
            else:
                await self._woken.wait()

    async def _pass_on(self, subscription: _Subscription) -> None:
        deliveries, subscription.waiting = subscription.waiting, []
        queue, settings = subscription.place[1], self._call.projects.directory.settings
        lines = [events.encode(each, queue) for each in deliveries]
        ids = [each.message.id for each in deliveries]
        retention = Retention(
            settings.resume_bytes,
            settings.resume_seconds * 1000,
            settings.kept_messages,
            self.profile.persistence_time,
            self._call.project.tenant.settings.quotas.disk_bytes,
        )
        if await self._log.append(self.profile.id, self._holder, ids, lines, now_ms(), retention):
            assert subscription.consumer is not None
            subscription.session.ack(subscription.consumer, deliveries)
            if self._is_open:
                self._write_events(Events(self._written + 1, lines))
        else:
            self.end(_replaced())

    async def _mark(self) -> None:
        if self._sent > self._marked:
            self._marked = self._sent
            await self._log.mark_sent(self.profile.id, self._holder, self._sent)

    def _write_events(self, logged: Events) -> None:
        numbered = enumerate(logged.lines, logged.first)
        text = b"".join([b"id: %d\ndata: %b\n\n" % each for each in numbered if each[1]])
        self._write(text, logged.first + len(logged.lines) - 1)

    def _write(self, text: bytes, last: int) -> None:
        if not self._gone:
            self._written = last
            self._request.write(text)
            if not self._full:
                self._sent = last

    def _keep_alive(self) -> None:
        self._timer = later(_KEEP_ALIVE_SECONDS, self._keep_alive)
        if not self._full:
            self._write(b":\n\n", self._written)
        self._idle = True
        self.wake()

    def _subscribe(self, profile: Profile) -> _Subscription:
        return _Subscription(self, self._call.project.tenant_for(profile), profile, self._call.peer)

    @property
    def _is_open(self) -> bool:
        return self._reason is None and not self._gone

    # What happens to it

    def wake(self) -> None:
        soon(self._woken.fire)

    def review(self) -> None:
        """Follow a change to the profile or the logins."""
        project = self._call.project
        profile = project.profiles.get(self.profile.id)
        if profile is None or self._call.login in project.closed_logins:
            self.end(revoked())
        elif self._is_open:
            self.profile, current = profile, self._subscriptions[-1]
            try:
                if current.place != (project.tenant_for(profile), profile.queue):
                    self._subscriptions.append(self._subscribe(profile))
                    current.stop()
                    self.wake()
            except (ProxyError, Problem) as error:
                self.end(error)

    def end(self, error: ProxyError | Problem) -> None:
        if self._reason is None:
            self._reason = error if isinstance(error, Problem) else Problem.of(error)
            self.wake()

    async def give_way(self) -> None:
        self.end(_replaced())
        await self._over.wait()

    def pauseProducing(self) -> None:
        self._full = True

    def resumeProducing(self) -> None:
        self._full = False
        self._sent = self._written
        self.wake()

    def stopProducing(self) -> None:
        self._gone = True
        self.wake()
