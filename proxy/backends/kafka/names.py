"""Which Kafka topic holds what. This is a stored format.

A topic name has at most 249 of `A-Za-z0-9._-`. Any other byte is written `--XX`, as is a dash that
would read as the start of such an escape.
"""

import hashlib
import re
from collections.abc import Mapping

from proxy.core.address import RESERVED_PREFIX

MAX_LENGTH = 249

_ILLEGAL = re.compile(rb"[^A-Za-z0-9._-]|-(?=-[0-9A-F]{2})")
_ILLEGAL_OR_COLLIDING = re.compile(rb"[^A-Za-z0-9-]|-(?=-[0-9A-F]{2})")
_ESCAPE = re.compile(rb"--([0-9A-F]{2})")
_SHORTENED = "--FF"  # No UTF-8 text holds this byte.


class Names:
    def __init__(self, prefix: str, mapped: Mapping[str, str]) -> None:
        self._prefix = prefix
        self.mapped = mapped
        self.group = f"{prefix}mqproxy"
        self.topics = f"{prefix}{RESERVED_PREFIX}topics"
        self.replies = f"{prefix}{RESERVED_PREFIX}replies"
        self.claims = f"{prefix}{RESERVED_PREFIX}claims"
        self.archive = f"{prefix}{RESERVED_PREFIX}archive"
        self._taken = {"", ".", "..", self.topics, self.replies, self.claims, self.archive}
        # The archive is made when it is first needed, and nothing may collide with it by then.
        self._taken.add(prefix + self.archive.removeprefix(prefix).replace(".", "_"))

    def spellings(self, queue: str) -> list[str]:
        """The topics that may hold a queue, the plainest first.

        Kafka refuses `a_b` where `a.b` exists and the other way round, so whichever comes second
        has its dots and underscores escaped too.
        """
        plain = self._spell(queue, _ILLEGAL)
        safe = self._spell(queue, _ILLEGAL_OR_COLLIDING)
        if plain == safe or plain in self._taken or plain.startswith("__"):
            return [safe]
        return [plain, safe]

    def queue_in(self, topic: str) -> str | None:
        """The tenant's queue that a topic would hold, unless its name was shortened."""
        escaped = topic.removeprefix(self._prefix).encode()
        queue = _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]), escaped).decode(errors="replace")
        return queue if queue and topic in self.spellings(queue) else None

    def covers(self, topic: str) -> bool:
        return topic.startswith(self._prefix)

    def _spell(self, queue: str, unwanted: re.Pattern[bytes]) -> str:
        raw = queue.encode()
        topic = self._prefix + unwanted.sub(lambda m: b"--%02X" % m[0][0], raw).decode()
        if len(topic) <= MAX_LENGTH:
            return topic
        ending = _SHORTENED + hashlib.sha256(raw).hexdigest()[:32]
        return topic[: MAX_LENGTH - len(ending)] + ending
