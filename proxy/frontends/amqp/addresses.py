"""The names in a publish, and the addresses that they stand for.

AMQP has only a name for a reply address, which a worker gives to the default exchange. A caller
of another protocol may also ask for its answer on a topic, through an exchange, or on a queue that
the answer is to make. Those are spelled as in STOMP, which the default exchange therefore reads.
"""

from collections.abc import Container

from proxy.core.address import QUEUE, REPLY, Address, queue_address, topic_address
from proxy.core.session import Session
from proxy.core.target import Target
from proxy.core.topology import PLAIN_QUEUE
from proxy.wire.amqp import AmqpError, Publish, spec

DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"
_REMEMBERED = 1024


class Targets(dict[Publish, Target]):
    """Where a connection's publishes go. Each route is resolved and authorised once."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __missing__(self, method: Publish) -> Target:
        if method.immediate:
            raise AmqpError("immediate must be false", spec.NOT_IMPLEMENTED)
        address, declare = Address(method.exchange, method.routing_key), None
        if address.exchange == QUEUE:
            address = _read(address.key, self._session.tenant.catalog.queues)
            declare = PLAIN_QUEUE if address.exchange == QUEUE else None
        if len(self) >= _REMEMBERED:
            self.clear()
        target = self[method] = self._session.access.target(address, declare)
        return target


class ReplyAddresses(dict[str, Address]):
    """The same for `reply_to`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __missing__(self, name: str) -> Address:
        address = _read(name, self._session.tenant.catalog.queues)
        self._session.access.check("use", address)
        if len(self) >= _REMEMBERED:
            self.clear()
        self[name] = address
        return address


def spell(address: Address) -> str:
    exchange, key = address
    return key if exchange == REPLY else str(Address(exchange.replace("/", "%2F"), key))


def _read(name: str, queues: Container[str]) -> Address:
    """The reverse of `spell`. A queue that really has such a name comes first."""
    match name.split("/", 2):
        case ["", "queue", key] if key:
            address = queue_address(key)
        case ["", "topic", key]:
            address = topic_address(key)
        case ["", "exchange", rest]:
            exchange, _, key = rest.partition("/")
            address = Address(exchange.replace("%2F", "/"), key)
        case _:
            return Address(REPLY, name)
    return address if spell(address) == name and name not in queues else Address(REPLY, name)
