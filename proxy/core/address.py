"""Where a message goes: an exchange and a key. Queues and topics are two built-in exchanges."""

import secrets
from typing import NamedTuple

QUEUE = ""
"""The key names a queue."""

TOPIC = "amq.topic"
"""The key names a topic: words joined by dots."""

REPLY = "amq.reply"
"""Only in `reply_to`. The key names a queue that a reply must not create."""

NATIVE = "amq.native"
"""Only in a parcel. The key is a native caller's reply address, in its broker's own spelling."""

RESERVED_PREFIX = "mqproxy."
TEMPORARY_PREFIX = RESERVED_PREFIX + "tmp."
MAX_NAME_BYTES = 255


class Address(NamedTuple):
    exchange: str
    key: str

    def __str__(self) -> str:
        """The spelling used in permissions, logs and the admin API."""
        if self.exchange in (QUEUE, REPLY):
            return f"/queue/{self.key}"
        if self.exchange == TOPIC:
            return f"/topic/{self.key}"
        return f"/exchange/{self.exchange}/{self.key}"


def queue_address(name: str) -> Address:
    return Address(QUEUE, name)


def topic_address(name: str) -> Address:
    return Address(TOPIC, name)


def temporary_name() -> str:
    """A queue name that cannot be guessed: knowing it is the permission to send to it."""
    return TEMPORARY_PREFIX + secrets.token_hex(16)


def is_temporary(queue: str) -> bool:
    """Temporary queues have one reader, in one proxy, and need not survive that proxy."""
    return queue.startswith(TEMPORARY_PREFIX)
