"""SUBSCRIBE and UNSUBSCRIBE: what each dialect's headers ask of the core."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from proxy.core.access import subscription_queue
from proxy.core.address import QUEUE, REPLY, RESERVED_PREFIX, TOPIC, Address, queue_address
from proxy.core.clock import spawn
from proxy.core.consumer import Consumer, ConsumerOptions
from proxy.core.errors import Invalid, Locked, NotFound, ProxyError
from proxy.core.message import Message
from proxy.core.patterns import PatternTree, is_pattern
from proxy.core.selector import parse_selector
from proxy.core.supply import MAX_WINDOW
from proxy.core.topology import Binding
from proxy.frontends.stomp.dialects import TEMPORARY, Place
from proxy.frontends.stomp.headers import (
    first_of,
    flag,
    number,
    queue_spec,
    refuse_unsupported,
    required,
    routing_type,
)
from proxy.frontends.stomp.subscription import Outflow, Subscription

if TYPE_CHECKING:
    from proxy.frontends.stomp.conversation import Conversation

_ACK_MODES = ("auto", "client", "client-individual")
# The misspelling is ActiveMQ's own, and old clients still send it.
_DURABLE_NAMES = (
    "durable-subscription-name",
    "durable-subscriber-name",
    "activemq.subscriptionName",
    "activemq.subcriptionName",
)


async def subscribe(owner: Conversation, headers: Mapping[str, str]) -> None:
    destination = required(headers, "destination")
    id_, ack = headers.get("id") or destination, headers.get("ack") or "auto"
    if ack not in _ACK_MODES:
        raise Invalid(f"ack: {ack[:40]!r} is not one of {', '.join(_ACK_MODES)}")
    refuse_unsupported(headers)
    options = _options(owner, headers, ack)
    if destination.startswith(TEMPORARY):
        name = await owner.temporary_queue(destination)
        places = [Place(queue_address(name), destination)]
        if (implicit := owner.subscriptions.get(destination)) is not None:
            del owner.subscriptions[destination]
            implicit.end(release=True)
    else:
        kind = routing_type(headers, "subscription-type")
        places = owner.dialect.places(destination, kind, owner.session.tenant.catalog.queues)
    if id_ in owner.subscriptions:
        raise Invalid(f"id: there is already a subscription {id_[:300]!r}")
    subscription = owner.subscriptions[id_] = Subscription(owner, id_, destination, ack)
    for place in places:
        if place.address.exchange in (QUEUE, REPLY):
            await _read_queues(subscription, place, headers, options)
        else:
            await _read_exchange(subscription, place, headers, options)
    for consumer in subscription.consumers:
        consumer.start()


async def subscribe_to_replies(owner: Conversation, label: str, queue: str) -> None:
    """The subscription that naming a temporary queue in `reply-to` implies."""
    if not any(each.destination == label for each in owner.subscriptions.values()):
        subscription = owner.subscriptions[label] = Subscription(owner, label, label, "auto")
        place = Place(queue_address(queue), owner.dialect.spell(queue_address(queue)))
        (await _consume(subscription, place, queue, ConsumerOptions(auto_ack=True))).start()


async def unsubscribe(owner: Conversation, headers: Mapping[str, str]) -> None:
    id_ = headers.get("id")
    if id_:
        ended = [owner.subscriptions[id_]] if id_ in owner.subscriptions else []
    else:
        wanted = headers.get("destination")
        ended = [each for each in owner.subscriptions.values() if each.destination == wanted]
    destination = ended[0].destination if ended else headers.get("destination", "")
    durable = _durable_queue(owner, headers, destination, id_ or destination)
    if not ended and durable is None:
        raise Invalid(f"there is no subscription {(id_ or destination)[:300]!r}")
    for subscription in ended:
        del owner.subscriptions[subscription.id]
        subscription.end(release=not owner.dialect.keeps_unacknowledged)
        owner.sending.forget_reply_address(subscription.destination)
    if durable is not None and (named := headers.get("x-queue-name")):
        await _unbind_all(owner, named)
        await owner.session.access.delete_queue(named)
    elif durable is not None:
        await owner.session.access.delete_subscription(durable)


def _options(owner: Conversation, headers: Mapping[str, str], ack: str) -> ConsumerOptions:
    dialect = owner.dialect
    counted = [
        name
        for name in ("prefetch-count", "activemq.prefetchSize")
        if name not in dialect.prefetch_in_bytes
    ]
    count = number(headers, *counted)
    window = number(headers, *dialect.prefetch_in_bytes, least=-1)
    if count is None and window is None:
        count, window = dialect.default_prefetch, dialect.default_prefetch_bytes or None
    elif count == 0 and "prefetch-count" not in headers:
        count = 1  # ActiveMQ's "fetch on demand", for which STOMP has no frame
    return ConsumerOptions(
        auto_ack=ack == "auto",
        prefetch=min(count or 0, MAX_WINDOW),
        prefetch_bytes=0 if window is None or window < 0 or ack == "auto" else max(window, 1),
        selector=_selector(owner, headers),
        priority=number(headers, "x-priority", "activemq.priority", least=-(2**31), most=2**31)
        or 0,
        exclusive=flag(headers, "activemq.exclusive"),
    )


def _selector(owner: Conversation, headers: Mapping[str, str]) -> Callable[[Message], bool] | None:
    selector = parse_selector(headers["selector"]) if headers.get("selector") else None
    if not flag(headers, "activemq.noLocal", "no-local"):
        return selector
    suffix = owner.sending.id_suffix = f"-{owner.session.id}"
    return lambda message: suffix not in message.id and (selector is None or selector(message))


async def _consume(
    subscription: Subscription, place: Place, queue: str, options: ConsumerOptions
) -> Consumer:
    consumer = await subscription.owner.session.consume(
        queue, Outflow(subscription, place), options
    )
    subscription.consumers.append(consumer)
    return consumer


async def _read_queues(
    subscription: Subscription, place: Place, headers: Mapping[str, str], options: ConsumerOptions
) -> None:
    session, dialect = subscription.owner.session, subscription.owner.dialect
    name = place.address.key
    if dialect.queue_wildcards and not place.binding and is_pattern(dialect.pattern(name)):
        _refuse_browser(headers)
        await _read_matching_queues(subscription, dialect.pattern(name), options)
        return
    if place.declares:
        await session.access.declare_queue(name, queue_spec(headers))
    if place.binding is not None:
        await session.access.bind(place.binding)
    place = place._replace(address=queue_address(name))
    if flag(headers, "browser"):
        subscription.consumers.append(
            await session.browse(name, Outflow(subscription, place), options)
        )
    else:
        await _consume(subscription, place, name, options)


def _refuse_browser(headers: Mapping[str, str]) -> None:
    if flag(headers, "browser"):
        raise Invalid("browser: only a queue can be browsed, and without wildcards")


async def _read_matching_queues(
    subscription: Subscription, pattern: str, options: ConsumerOptions
) -> None:
    owner, tenant = subscription.owner, subscription.owner.session.tenant
    owner.session.access.check("read", queue_address(pattern))
    tree: PatternTree[bool] = PatternTree()
    tree.add(pattern, True)
    joining: set[str] = set()

    async def join(name: str) -> None:
        address = queue_address(name)
        if name in joining or name.startswith(RESERVED_PREFIX) or not tree.match(name):
            return
        joining.add(name)
        try:
            if owner.session.access.permits("read", address):
                with suppress(Locked, NotFound):
                    place = Place(address, owner.dialect.spell(address))
                    consumer = await _consume(subscription, place, name, options)
                    if owner.subscriptions.get(subscription.id) is subscription:
                        consumer.start()
                    else:
                        subscription.end(release=True)
        except ProxyError as error:
            owner.fail(error, subscription=subscription.id)
        finally:
            joining.remove(name)

    def on_new_queue(name: str) -> None:
        spawn(join(name))

    names = await tenant.inspector.names()
    subscription.watchers.append(on_new_queue)
    tenant.catalog.watchers[on_new_queue] = None
    for name in dict.fromkeys([*names, *tenant.catalog.queues]):
        await join(name)


async def _read_exchange(
    subscription: Subscription, place: Place, headers: Mapping[str, str], options: ConsumerOptions
) -> None:
    """A plain topic subscription needs no queue. Any other is a queue bound to the exchange."""
    _refuse_browser(headers)
    owner = subscription.owner
    session, access = owner.session, owner.session.access
    exchange, key = place.address.exchange, owner.dialect.pattern(place.address.key)
    named = headers.get("x-queue-name")
    durable = _durable_queue(owner, headers, place.spelled, subscription.id)
    has_client_name = first_of(headers, *_DURABLE_NAMES) is not None
    spec = queue_spec(headers, auto_delete=not has_client_name)
    if exchange == TOPIC and not (named or durable or spec.arguments()):
        subscription.consumers.append(
            await session.listen(key, Outflow(subscription, place), options)
        )
        return
    access.check("read", Address(exchange, key))
    await access.require_exchange(exchange)
    if durable and not named:
        access.open_subscription(durable, Address(exchange, key))
    if queue := named or durable:
        await access.declare_queue(queue, spec)
    else:
        queue = await access.temporary_queue(spec.model_copy(update={"auto_delete": True}))
    binding = Binding(exchange=exchange, destination=queue, key=key)
    if durable and not named and "," not in subscription.destination:
        await _unbind_all(owner, queue, keep=binding)  # the name may have stood for another topic
    await access.bind(binding)
    await _consume(subscription, place, queue, replace(options, filters=not named))


def _durable_queue(
    owner: Conversation, headers: Mapping[str, str], destination: str, id_: str
) -> str | None:
    """The queue of the durable subscription that the headers speak of, if they do."""
    client_id = owner.session.client_id
    if (name := first_of(headers, *_DURABLE_NAMES)) is not None:
        if client_id is None:
            raise Invalid(f"{name} needs a client-id in CONNECT")
        return subscription_queue("client", client_id, headers[name])
    if destination.startswith(("/topic/", "/exchange/")) and flag(headers, "durable", "persistent"):
        return subscription_queue("id", destination, id_)
    return None


async def _unbind_all(owner: Conversation, queue: str, keep: Binding | None = None) -> None:
    for binding in owner.session.tenant.catalog.bindings_to(queue):
        if binding != keep:
            await owner.session.access.unbind(binding)
