"""Classic's virtual topics, which would fill a queue a second time.

The core routes a topic's messages to the queues that are bound to it. Classic also copies those of
`VirtualTopic.T` to every `Consumer.GROUP.VirtualTopic.T`, unless it is set up not to, which STOMP
cannot tell. So both go ahead. The topic's message names the groups that have one from the core, and
their readers drop it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from proxy.backends.activemq.names import Names
from proxy.core.address import QUEUE, TOPIC
from proxy.core.backend import Parcel
from proxy.core.message import OWN_PREFIX
from proxy.wire.stomp import escape

_SERVED = OWN_PREFIX + "served"
_CONSUMER_QUEUE = re.compile(r"Consumer\.([^.]+)\.(VirtualTopic\..+)")
_MOST_BYTES = 8000
"""Classic drops the connection over a line of 10 KiB. A group past this gets two copies."""


def group_of(queue_on_broker: str) -> str | None:
    """As a header has it."""
    match = _CONSUMER_QUEUE.fullmatch(queue_on_broker)
    return match and escape(match[1], "1.2")


def topic_of(queue_on_broker: str) -> str | None:
    match = _CONSUMER_QUEUE.fullmatch(queue_on_broker)
    return match and match[2]


def served_lines(parcels: Sequence[Parcel], names: Names) -> dict[tuple[str, str], bytes]:
    """Header lines for the parcels' topic messages, by topic and message id."""
    topics = {names.on_broker(key): key for (exchange, key), _ in parcels if exchange == TOPIC}
    groups: dict[tuple[str, str], bytes] = defaultdict(bytes)
    for (exchange, key), messages in parcels if topics else ():
        queue = names.on_broker(key)
        if exchange == QUEUE and (topic := topics.get(topic_of(queue) or "")):
            group = f"{group_of(queue)},".encode()
            for message in messages:
                if len(groups[topic, message.id]) + len(group) < _MOST_BYTES:
                    groups[topic, message.id] += group
    return {at: b"%b:%b\n" % (_SERVED.encode(), listed[:-1]) for at, listed in groups.items()}


def is_spare(headers: Mapping[str, str], group: str) -> bool:
    return group in headers.get(_SERVED, "").split(",")
