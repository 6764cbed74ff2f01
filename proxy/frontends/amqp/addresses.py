"""Reply addresses. AMQP has only a name for one, which a worker gives to the default exchange.

A caller of another protocol may also ask for its answer on a topic, through an exchange, or on a
queue that the answer is to make. Those are spelled as in STOMP, which the default exchange reads.
"""

from collections.abc import Container

from proxy.core.address import REPLY, Address, queue_address, topic_address

DIRECT_REPLY_TO = "amq.rabbitmq.reply-to"


def spell(address: Address) -> str:
    exchange, key = address
    return key if exchange == REPLY else str(Address(exchange.replace("/", "%2F"), key))


def read(name: str, queues: Container[str]) -> Address:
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
