"""AMQP 0-9-1 for either end of a connection: bytes in, commands out, and back.

`Publish`, `Deliver` and `Ack` come with every message and are packed here. Every other method is
an instance of its class in `spec`, which is pika's.
"""

from pika import spec

from proxy.wire.amqp.errors import AmqpError, WrongProtocol
from proxy.wire.amqp.frames import (
    FRAME_OVERHEAD,
    HEARTBEAT,
    PROTOCOL_HEADER,
    Ack,
    Deliver,
    Pieces,
    Publish,
    ack_frame,
    add_content,
    deliver_frame,
    method_frame,
    properties_room,
    publish_frame,
)
from proxy.wire.amqp.parser import Command, Greeting, Oversized, Parser
from proxy.wire.amqp.properties import PropertyEncoder, decode_properties
from proxy.wire.amqp.tables import MAX_NESTING, decode_table, encode_table

__all__ = [
    "FRAME_OVERHEAD",
    "HEARTBEAT",
    "MAX_NESTING",
    "PROTOCOL_HEADER",
    "Ack",
    "AmqpError",
    "Command",
    "Deliver",
    "Greeting",
    "Oversized",
    "Parser",
    "Pieces",
    "PropertyEncoder",
    "Publish",
    "WrongProtocol",
    "ack_frame",
    "add_content",
    "decode_properties",
    "decode_table",
    "deliver_frame",
    "encode_table",
    "method_frame",
    "properties_room",
    "publish_frame",
    "spec",
]
