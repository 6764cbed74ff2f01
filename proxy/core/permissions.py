"""What a user may read and write.

A pattern is a destination in which `*` stands for any text: `/queue/orders.*`, `/topic/*`,
`/exchange/billing/*`. One that starts with `re:` is instead a regular expression, searched for in
the name of the queue or exchange alone, as on RabbitMQ.
"""

import fnmatch
import re
from functools import lru_cache

from proxy.core.address import QUEUE, REPLY, Address
from proxy.core.errors import Invalid


@lru_cache(maxsize=4096)
def compile_pattern(pattern: str) -> re.Pattern[str]:
    if pattern.startswith("re:"):
        try:
            return re.compile(pattern.removeprefix("re:"))
        except re.error as error:
            raise Invalid(f"{pattern!r} is no regular expression: {error}") from None
    if not pattern.startswith(("/queue/", "/topic/", "/exchange/", "*", "/*")):
        raise Invalid(f"{pattern!r} must start with /queue/, /topic/, /exchange/, * or re:")
    return re.compile("^" + fnmatch.translate(re.sub(r"[\[?]", r"[\g<0>]", pattern)))


def allows(patterns: list[str], address: Address) -> bool:
    name = address.key if address.exchange in (QUEUE, REPLY) else address.exchange
    return any(
        compile_pattern(pattern).search(name if pattern.startswith("re:") else str(address))
        for pattern in patterns
    )


def allows_every_key(patterns: list[str], exchange: str) -> bool:
    if exchange == QUEUE:  # Its keys are queues, and an expression may leave some of them out.
        patterns = [pattern for pattern in patterns if not pattern.startswith("re:")]
    return allows(patterns, Address(exchange, "\0"))  # No name has it, so only a last `*` matches.
