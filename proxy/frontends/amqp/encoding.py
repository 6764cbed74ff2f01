"""A message's properties, as an AMQP client is shown them."""

from proxy.core.address import MAX_NAME_BYTES
from proxy.core.message import OWN_PREFIX, Message
from proxy.frontends.amqp.addresses import spell
from proxy.wire.amqp import PropertyEncoder

ENCODER = PropertyEncoder(withholds=lambda name: name.startswith(OWN_PREFIX))
"""Marks a `Message.encoded` as this front end's."""


def properties_of(message: Message) -> bytes:
    if (encoded := message.encoded) is None or encoded[0] is not ENCODER:
        headers, reply_to = message.headers, message.reply_to and spell(message.reply_to)
        if reply_to and len(reply_to.encode()) > MAX_NAME_BYTES:
            headers, reply_to = headers | {"reply-to": reply_to}, None
        encoded = message.encoded = (ENCODER, ENCODER.encode(headers, reply_to or None))
    properties: bytes = encoded[1]
    return properties
