"""A message's properties, as an AMQP client is shown them."""

from collections import defaultdict

from proxy.core.address import MAX_NAME_BYTES, Address
from proxy.core.message import OWN_PREFIX, Message
from proxy.frontends.amqp.addresses import spell
from proxy.wire.amqp import PropertyEncoder

ENCODER = PropertyEncoder(withholds=lambda name: name.startswith(OWN_PREFIX))
"""Marks a `Message.encoded` as this front end's."""


def encode_properties(messages: list[Message]) -> None:
    """Leave each message's properties in its `encoded`, unless they are there already."""
    kinds: dict[tuple[Address | str | None, ...], list[Message]] = defaultdict(list)
    for each in messages:
        if each.encoded is None or each.encoded[0] is not ENCODER:
            kinds[each.reply_to, *each.headers].append(each)
    for alike in kinds.values():
        address = alike[0].reply_to
        headers, reply_to = [each.headers for each in alike], address and spell(address)
        if reply_to and len(reply_to.encode()) > MAX_NAME_BYTES:
            headers, reply_to = [each | {"reply-to": reply_to} for each in headers], None
        written = ENCODER.encode(headers, [reply_to] * len(alike) if reply_to else ())
        for message, properties in zip(alike, written, strict=True):
            message.encoded = (ENCODER, properties)
