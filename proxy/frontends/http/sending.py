"""The routes that send."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from pydantic_core import to_json
from twisted.internet.defer import Deferred

from proxy.core.address import QUEUE, REPLY, RESERVED_PREFIX, Address
from proxy.core.backend import Delivery
from proxy.core.clock import cancel, later, now_ms
from proxy.core.consumer import Consumer, ConsumerOptions
from proxy.core.errors import Forbidden, ProxyError
from proxy.core.message import Headers, Message, next_id
from proxy.core.rules import deadline_after
from proxy.core.session import Session
from proxy.core.target import Schedule, Target
from proxy.core.topology import PLAIN_QUEUE
from proxy.frontends.http import events
from proxy.frontends.http.access import EVERY_RIGHT, OWNER, Call
from proxy.frontends.http.models import (
    Batch,
    BatchSent,
    EncodedEvent,
    Outgoing,
    Placing,
    Profile,
    Question,
    RawOptions,
    Sent,
)
from proxy.frontends.http.strategies import address_of, invalid
from proxy.web import Problem, Routes

routes = Routes[Call](access=OWNER)
RAW_PATH = "/api/senders/{id}/send/raw"

_place_of = attrgetter(*Placing.model_fields)
_JSON_TYPE = {"content-type": events.JSON}


class _Draft(NamedTuple):
    placing: Placing
    headers: Headers
    body: bytes
    text: bool


@routes.add("POST", "/api/senders/{id}/send", bulky=True)
async def send(call: Call, id: str, body: Outgoing) -> Sent:
    """Send a message. The answer comes once it is safe."""
    return Sent(id=(await _send(call, id, [_draft(body)]))[0])


@routes.add("POST", "/api/senders/{id}/send/batch", bulky=True)
async def send_batch(call: Call, id: str, body: Batch) -> BatchSent:
    """Send messages in order.

    If one is invalid, none is sent. If the backend refuses some, `errors` names them.
    """
    return BatchSent(ids=await _send(call, id, [_draft(each) for each in body.messages]))


@routes.add("POST", RAW_PATH, bulky=True)
async def send_raw(call: Call, id: str, query: RawOptions) -> Sent:
    """Send the request's body as it is, with its content type."""
    content_type = call.request.getHeader(b"content-type")
    headers = {"content-type": content_type.decode("latin-1")} if content_type else {}
    draft = _Draft(query, headers | (query.headers or {}), call.body, False)
    return Sent(id=(await _send(call, id, [draft]))[0])


@routes.add("POST", "/api/senders/{id}/send/request", bulky=True)
async def send_request(call: Call, id: str, body: Question) -> EncodedEvent:
    """Send a message, and answer with the first reply to it."""
    if body.reply_queue is not None:
        raise invalid("replyQueue", "a request gets a reply queue of its own")
    profile, draft = call.profile(id), _draft(body)
    wait = _Wait(call.peer)
    call.request.notifyFinish().addErrback(lambda _: wait.dismiss(ProxyError("the caller left")))
    session = call.project.tenant_for(profile).admit(profile.username, EVERY_RIGHT, wait)
    timer = None
    try:
        queue = await session.access.temporary_queue()
        (await session.consume(queue, wait, ConsumerOptions(prefetch=1))).start()
        # Native workers commonly expect one, and answer on Kafka by it.
        draft = draft._replace(headers={"correlation-id": next_id()} | draft.headers)
        await _publish(session, profile, [draft], Address(REPLY, queue))
        late = Problem(
            504, "no_reply", f"the request was sent, but {body.timeout} ms brought no reply"
        )
        timer = later(body.timeout / 1000, wait.end, late)
        outcome = await wait.outcome
        if isinstance(outcome, Exception):
            raise outcome
        session.ack(*outcome)
        return events.encode(outcome[1][0], queue)
    finally:
        cancel(timer)
        session.close()


class _Wait:
    """The client and the sink of a request, which ends with whatever happens first."""

    protocol = "http"

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self._ended: Deferred[list[tuple[Consumer, list[Delivery]] | Exception]] = Deferred()

    @property
    async def outcome(self) -> tuple[Consumer, list[Delivery]] | Exception:
        return (await self._ended)[0]

    def end(self, outcome: tuple[Consumer, list[Delivery]] | Exception) -> None:
        later(0, self._settle, outcome)  # not in the midst of the core's own work

    def _settle(self, outcome: tuple[Consumer, list[Delivery]] | Exception) -> None:
        if not self._ended.called:
            self._ended.callback([outcome])

    def deliver(self, consumer: Consumer, deliveries: list[Delivery]) -> None:
        self.end((consumer, deliveries))

    def cancelled(self, consumer: Consumer, error: ProxyError | None) -> None:
        self.end(error or ProxyError("the reply queue is gone"))

    def dismiss(self, error: ProxyError) -> None:
        self.end(error)

    def set_reading(self, reading: bool) -> None:
        return


class _Refusals(dict[int, ProxyError]):
    def bounced(self, position: int, message: Message, error: ProxyError | None) -> None:
        if error is not None:
            self[position - 1] = error

    def confirmed(self, position: int) -> None:
        return

    def problem(self, count: int) -> Problem:
        first = Problem.of(next(iter(self.values())))
        if count == 1:
            return first
        runs: list[list[int]] = []
        for index in self:
            if runs and runs[-1][1] == index - 1:
                runs[-1][1] = index
            else:
                runs.append([index, index])
        faults = [(f"messages[{low}:{high + 1}]", str(self[low])) for low, high in runs]
        detail = f"{len(self)} of {count} were not confirmed: {first}"
        return Problem(first.details.status, first.details.code, detail, faults)


def _draft(outgoing: Outgoing) -> _Draft:
    data, headers = outgoing.data, outgoing.headers or {}
    if isinstance(data, str):
        return _Draft(outgoing, headers, data.encode(), "\0" not in data)
    body = to_json(data)
    if (b"NaN" in body or b"Infinity" in body) and not events.is_json(body):
        raise invalid("data", "a number is too large, or is none")
    return _Draft(outgoing, _JSON_TYPE | headers, body, True)


async def _send(call: Call, id: str, drafts: Sequence[_Draft]) -> list[str]:
    profile = call.profile(id)
    with call.session(call.project.tenant_for(profile), profile) as session:
        return await _publish(session, profile, drafts)


async def _publish(
    session: Session, profile: Profile, drafts: Sequence[_Draft], reply_to: Address | None = None
) -> list[str]:
    places: dict[object, tuple[Target, Address | None]] = {}
    sends: list[tuple[Target, Message]] = []
    try:
        for draft in drafts:
            placing = draft.placing
            if (key := _place_of(placing)) not in places:
                target = await _target(session, profile, placing)
                places[key] = target, reply_to or _reply_address(session, placing)
            target, reply = places[key]
            sends.append((target, _message(session, profile, draft, target, reply)))
    except (Problem, ProxyError) as error:
        if len(drafts) == 1:
            raise
        details = (error if isinstance(error, Problem) else Problem.of(error)).details
        fault = (f"messages[{len(sends)}]", details.detail)
        raise Problem(details.status, details.code, ": ".join(fault), [fault]) from None
    outbox = session.outbox(refusals := _Refusals())
    for target, message in sends:
        outbox.send(target, message)
    await outbox.drained()
    if refusals:
        raise refusals.problem(len(sends))
    return [message.id for _, message in sends]


async def _target(session: Session, profile: Profile, placing: Placing) -> Target:
    if placing.delay > (limit := session.tenant.limits.delay_ms):
        raise invalid("delay", f"the limit is {limit}")
    if placing.in_reply_to is None:
        address = await address_of(session, profile, placing)
    elif "/" in placing.in_reply_to:
        address = events.reply_address(placing.in_reply_to)
    else:
        raise invalid("inReplyTo", "expected the replyTo of a received message")
    declares = address.exchange == QUEUE and not address.key.startswith(RESERVED_PREFIX)
    cleared = session.access.target(address, PLAIN_QUEUE if declares else None)
    target = _lasting_target(session.tenant.name, cleared.address, declares)
    return target.delayed(Schedule(placing.delay)) if placing.delay else target


@lru_cache(4096)
def _lasting_target(tenant: str, address: Address, declares: bool) -> Target:
    """A target remembers that its queue is there, which saves each request from asking again."""
    return Target(address, PLAIN_QUEUE if declares else None)


def _reply_address(session: Session, placing: Placing) -> Address | None:
    if placing.reply_queue is None:
        return None
    session.access.check("use", address := Address(QUEUE, placing.reply_queue))
    return address


def _message(
    session: Session, profile: Profile, draft: _Draft, target: Target, reply_to: Address | None
) -> Message:
    tenant, headers = session.tenant, profile.headers | draft.headers
    limits = tenant.limits
    if len(headers) > limits.header_count or len(to_json(headers)) > limits.header_bytes:
        detail = f"the limits are {limits.header_count} headers and {limits.header_bytes} bytes"
        raise invalid("headers", detail)
    if headers.get("user-id", profile.username) != profile.username:
        raise Forbidden(f"user-id: only {profile.username!r}, the login, is allowed")
    persistent, expiration = headers.get("persistent"), headers.get("expiration")
    durable = tenant.settings.persistent if persistent is None else persistent == "true"
    expires = 0 if expiration is None else deadline_after(int(expiration), now_ms())
    return Message(
        next_id(), target.address, headers, draft.body, draft.text, durable, expires, reply_to
    )
