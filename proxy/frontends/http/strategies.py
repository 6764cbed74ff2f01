"""The four strategies, in the core's terms: exchanges of the same four types."""

from proxy.core.address import QUEUE, TOPIC, Address
from proxy.core.errors import Conflict
from proxy.core.session import Session
from proxy.core.topology import PLAIN_QUEUE, Binding, ExchangeSpec, ExchangeType
from proxy.frontends.http.models import Placing, Profile
from proxy.web import Problem

_DEFAULT_EXCHANGES = {
    "direct": QUEUE,
    "topic": TOPIC,
    "fanout": "amq.fanout",
    "headers": "amq.headers",
}
_NEEDS_EXCHANGE = "with the direct strategy it needs an exchange; without one, use queue"


def invalid(field: str, detail: str) -> Problem:
    return Problem(400, "invalid", f"{field}: {detail}", [(field, detail)])


def _exchange_of(profile: Profile) -> str:
    return profile.exchange or _DEFAULT_EXCHANGES[profile.strategy]


def binding_of(profile: Profile) -> Binding | None:
    exchange = _exchange_of(profile)
    if profile.role == "senders" or exchange == QUEUE:
        return None
    has_key = profile.strategy in ("direct", "topic")
    return Binding(
        exchange=exchange,
        destination=profile.queue,
        key=(profile.routing_key or profile.queue) if has_key else "",
        arguments=profile.headers,
    )


def check(profile: Profile) -> None:
    """Refuse settings that would do nothing."""
    if _exchange_of(profile) == QUEUE and profile.routing_key not in (None, profile.queue):
        raise invalid("routingKey", _NEEDS_EXCHANGE)
    if profile.role == "receivers" and profile.headers and profile.strategy != "headers":
        raise invalid("headers", "a receiver matches them only with the headers strategy")


async def set_up(session: Session, profile: Profile) -> None:
    """Make what the profile needs. From then on a receiver's queue collects its messages."""
    exchange = _exchange_of(profile)
    await _require_exchange(session, exchange, profile.strategy)
    if profile.role == "receivers" or exchange == QUEUE:
        await session.access.declare_queue(profile.queue, PLAIN_QUEUE)
    if (binding := binding_of(profile)) is not None:
        await session.access.bind(binding)


async def address_of(session: Session, profile: Profile, placing: Placing) -> Address:
    """Where a send goes. Another strategy leaves the profile's exchange and key behind."""
    strategy = placing.strategy or profile.strategy
    own = profile if strategy == profile.strategy else None
    exchange = placing.exchange or (own and own.exchange) or _DEFAULT_EXCHANGES[strategy]
    if exchange == QUEUE:
        queue = placing.queue or profile.queue
        if placing.routing_key not in (None, queue):
            raise invalid("routingKey", _NEEDS_EXCHANGE)
        return Address(QUEUE, queue)
    await _require_exchange(session, exchange, strategy)
    key = placing.routing_key or placing.queue or (own and own.routing_key) or profile.queue
    return Address(exchange, key)


async def _require_exchange(session: Session, name: str, strategy: ExchangeType) -> None:
    if name == QUEUE:
        return
    known = session.tenant.catalog.wiring.exchanges.get(name)
    if known is None:
        try:
            await session.access.declare_exchange(name, ExchangeSpec(type=strategy))
        except Conflict as error:
            raise Problem(409, "exchange_type", str(error)) from None
    elif known.type != strategy:
        raise Problem(409, "exchange_type", f"exchange {name} is {known.type}, not {strategy}")
