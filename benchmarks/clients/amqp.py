"""AMQP 0-9-1 on one channel: pika's codec for setting up, `struct` for the messages."""

import struct
from functools import cache

from pika import frame, spec

from ..messages import NUMBER, Failure, Stencil
from .base import PREFETCH, Client

CHANNEL = 1
FRAME_MAX = 131072
METHOD, HEADER, BODY = spec.FRAME_METHOD, spec.FRAME_HEADER, spec.FRAME_BODY
FRAME_START = struct.Struct("!BxxI")
BODY_SIZE = struct.Struct("!4xQ")
CONFIRM = struct.Struct("!4xQ?")
DELIVER, ACK = (struct.pack("!I", each.INDEX) for each in (spec.Basic.Deliver, spec.Basic.Ack))
ACK_FRAME = struct.pack("!BHI", METHOD, CHANNEL, 13) + ACK + b"%b\0\xce"


def encode_frame(kind, payload):
    return struct.pack("!BHI", kind, CHANNEL, len(payload)) + payload + b"\xce"


@cache
def encode_publish(exchange, key):
    return frame.Method(CHANNEL, spec.Basic.Publish(exchange=exchange, routing_key=key)).marshal()


def encode_header(shape, **properties):
    properties = spec.BasicProperties(
        content_type="text/plain",
        delivery_mode=2 if shape.durable else 1,
        correlation_id=NUMBER.decode(),
        **properties,
    )
    return frame.Header(CHANNEL, shape.size, properties).marshal()


def reply_route(header):
    """The correlation id and reply address in a content header."""
    flags, position = int.from_bytes(header[12:14]), 14
    if flags & 0x0600 != 0x0600:
        raise Failure("a request lost its reply-to or correlation-id")
    for short_string in (0x8000, 0x4000):  # content type and encoding
        if flags & short_string:
            position += 1 + header[position]
    if flags & 0x2000:  # headers
        position += 4 + int.from_bytes(header[position : position + 4])
    position += (flags & 0x1800).bit_count()  # delivery mode and priority
    address = position + 1 + header[position]
    return header[position + 1 : address], header[address + 1 : address + 1 + header[address]]


class AmqpClient(Client):
    def __init__(self, loop, port):
        super().__init__(loop, port)
        self._unread = b""
        self._answer = None
        self._on_messages = None
        self._deliver = self._header = b""
        self._parts, self._body_due = [], 0
        self._confirmed_early = set()
        self._exchange(frame.ProtocolHeader().marshal())
        self._ask(spec.Connection.StartOk({}, "PLAIN", "\0guest\0guest"), channel=0)
        self.write(frame.Method(0, spec.Connection.TuneOk(CHANNEL, FRAME_MAX, 0)).marshal())
        self._ask(spec.Connection.Open("/"), channel=0)
        self._ask(spec.Channel.Open())

    def subscribe(self, destination, shape, on_bodies, acks=False):
        def on_messages(delivers, headers, bodies):
            if acks:
                # The delivery tag follows the consumer tag, which is one byte long.
                self.write(b"".join([ACK_FRAME % deliver[6:14] for deliver in delivers]))
            on_bodies(bodies)

        if destination.kind == "topic":
            queue = self._temporary_queue()
            self._ask(spec.Queue.Bind(0, queue, "amq.topic", destination.name))
        else:
            queue = self._durable_queue(destination)
        self._consume(queue, on_messages, acks)

    def publisher(self, destination, shape):
        if shape.confirmed:
            self._ask(spec.Confirm.Select())
        return self._sender(destination, shape, headers=shape.headers)

    def serve(self, queue, shape):
        before_id, after_id = encode_header(shape).split(NUMBER)

        def answer(delivers, headers, bodies):
            replies = []
            for (correlation_id, address), body in zip(
                map(reply_route, headers), bodies, strict=True
            ):
                replies += encode_publish("", address), before_id, correlation_id, after_id
                replies.append(encode_frame(BODY, body))
            self.write(b"".join(replies))

        self._consume(self._durable_queue(queue), answer)

    def caller(self, queue, shape, on_bodies):
        replies = self._temporary_queue()
        self._consume(replies, lambda delivers, headers, bodies: on_bodies(bodies))
        return self._sender(queue, shape, reply_to=replies)

    def say_goodbye(self):
        self._ask(spec.Connection.Close(200, "", 0, 0), channel=0)

    def received(self, data):
        data = self._unread + data
        delivers, headers, bodies = [], [], []
        position, size, confirmed = 0, len(data), self.confirmed
        while position + 8 <= size:
            kind, length = FRAME_START.unpack_from(data, position)
            end = position + 7 + length
            if end >= size:
                break
            payload = data[position + 7 : end]
            if kind == BODY:
                self._parts.append(payload)
                self._body_due -= length
                if self._body_due <= 0:
                    delivers.append(self._deliver)
                    headers.append(self._header)
                    bodies.append(b"".join(self._parts))
            elif kind == HEADER:
                self._header, self._parts = payload, []
                (self._body_due,) = BODY_SIZE.unpack_from(payload)
            elif payload.startswith(DELIVER):
                self._deliver = payload
            elif payload.startswith(ACK):
                self._confirm(*CONFIRM.unpack(payload))
            elif kind == METHOD:
                self._handle(frame.decode_frame(data[position : end + 1])[1].method)
            position = end + 1
        self._unread = data[position:]
        if bodies:
            self._on_messages(delivers, headers, bodies)
        if self.confirmed > confirmed:
            self.on_confirmed()

    def _confirm(self, tag, multiple):
        early = self._confirmed_early
        early.update(range(self.confirmed + 1, tag + 1) if multiple else (tag,))
        while self.confirmed + 1 in early:
            self.confirmed += 1
            early.remove(self.confirmed)

    def _handle(self, method):
        if isinstance(method, (spec.Connection.Close, spec.Channel.Close, spec.Basic.Nack)):
            raise Failure(f"the server sent {method}")
        self._answer = method

    def _exchange(self, data):
        self._answer = None
        self.write(data)
        self.loop.run_until(lambda: self._answer)
        return self._answer

    def _ask(self, method, channel=CHANNEL):
        return self._exchange(frame.Method(channel, method).marshal())

    def _durable_queue(self, destination):
        return self._ask(spec.Queue.Declare(queue=destination.name, durable=True)).queue

    def _temporary_queue(self):
        return self._ask(spec.Queue.Declare(exclusive=True)).queue

    def _consume(self, queue, on_messages, acks=False):
        self._on_messages = on_messages
        if acks:
            self._ask(spec.Basic.Qos(prefetch_count=PREFETCH))
        self._ask(spec.Basic.Consume(queue=queue, consumer_tag="c", no_ack=not acks))

    def _sender(self, destination, shape, **properties):
        exchange = "amq.topic" if destination.kind == "topic" else ""
        body, step = shape.body, FRAME_MAX - 8
        frames = [encode_publish(exchange, destination.name), encode_header(shape, **properties)]
        frames += (encode_frame(BODY, body[at : at + step]) for at in range(0, shape.size, step))
        stencil = Stencil(b"".join(frames))
        return lambda numbers: self.write(b"".join(stencil.copies(numbers)))
