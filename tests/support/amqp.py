"""A small blocking AMQP client that hides no frame. Its codec is pika's, not the proxy's."""

import itertools
import socket
import struct
from collections import defaultdict, deque
from dataclasses import dataclass

from pika import frame, spec

from tests.support.stomp import PATIENCE, Closed, unique

CAPABILITIES = {"consumer_cancel_notify": True, "connection.blocked": True}
_UNASKED = (spec.Basic.Deliver, spec.Basic.Return, spec.Basic.Ack, spec.Basic.Nack)
_UNASKED += (spec.Basic.Cancel, spec.Connection.Blocked, spec.Connection.Unblocked)


class Refused(AssertionError):
    """The server closed a channel, or the connection."""

    def __init__(self, scope, close):
        super().__init__(f"{scope} {close.reply_code}: {close.reply_text}")
        self.outcome = (scope, close.reply_code)
        self.close = close


@dataclass
class Event:
    method: object
    properties: spec.BasicProperties = None
    raw_properties: bytes = b""
    body: bytes = b""

    @property
    def text(self):
        return self.body.decode()

    @property
    def tag(self):
        return self.method.delivery_tag


def raw_frame(kind, channel, payload):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + b"\xce"


class Client:
    def __init__(self, port, tls=None):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self.frame_max = 131072
        self.largest_frame = self.beats = 0
        self.control = Channel(self, 0)
        self.inboxes = defaultdict(deque)
        self._file = self.socket.makefile("rb")
        self._numbers = itertools.count(1)

    def close(self):
        """Drop the connection without a word."""
        self._file.close()
        self.socket.close()

    def greet(self):
        self.write(b"AMQP\0\0\x09\x01")
        return self.control.reply()

    def connect(
        self,
        host="/",
        user="guest",
        password="guest",
        frame_max=131072,
        channel_max=2047,
        heartbeat=0,
        capabilities=CAPABILITIES,
        mechanism="PLAIN",
    ):
        self.start = self.greet()
        properties = {"capabilities": {"authentication_failure_close": True} | capabilities}
        response = f"\0{user}\0{password}"
        self.tune = self.control.call(spec.Connection.StartOk(properties, mechanism, response))
        self.control.send(spec.Connection.TuneOk(channel_max, frame_max, heartbeat))
        self.frame_max = frame_max
        self.control.call(spec.Connection.Open(host))
        return self

    def disconnect(self):
        self.control.call(spec.Connection.Close(200, "", 0, 0))

    def channel(self, number=None):
        channel = Channel(self, number or next(self._numbers))
        channel.call(spec.Channel.Open())
        return channel

    def write(self, *chunks):
        self.socket.sendall(b"".join(chunks))

    def rest(self):
        """All the bytes that come before the server hangs up."""
        return self._file.read()

    def read_frame(self):
        """The next frame's channel and payload."""
        try:
            head = self._file.read(7)
        except ConnectionResetError:
            head = b""
        if len(head) < 7:
            raise Closed
        kind, channel, size = struct.unpack(">BHI", head)
        payload = self._file.read(size)
        assert self._file.read(1) == b"\xce"
        self.largest_frame = max(self.largest_frame, size + 8)
        self.beats += kind == spec.FRAME_HEARTBEAT
        return channel, payload

    def read(self):
        """Put the next command into its channel's inbox."""
        number, payload = self.read_frame()
        if not payload:
            return
        event = Event(frame.decode_frame(raw_frame(1, number, payload))[1].method)
        if spec.has_content(event.method.INDEX):
            header = self.read_frame()[1]
            event.raw_properties = header[12:]
            event.properties = spec.BasicProperties().decode(header[12:])
            parts, missing = [], int.from_bytes(header[4:12])
            while missing:
                parts.append(self.read_frame()[1])
                missing -= len(parts[-1])
            event.body = b"".join(parts)
        if isinstance(event.method, spec.Connection.Close):
            self.control.send(spec.Connection.CloseOk())
            raise Refused("connection", event.method)
        self.inboxes[number].append(event)


class Channel:
    def __init__(self, client, number):
        self.client = client
        self.number = number
        self.unasked = deque()

    def send(self, method):
        self.client.write(frame.Method(self.number, method).marshal())

    def _next(self):
        while not (inbox := self.client.inboxes[self.number]):
            self.client.read()
        event = inbox.popleft()
        if isinstance(event.method, spec.Channel.Close):
            self.send(spec.Channel.CloseOk())
            raise Refused("channel", event.method)
        return event

    def _answer(self):
        while isinstance((event := self._next()).method, _UNASKED):
            self.unasked.append(event)
        return event

    def reply(self):
        return self._answer().method

    def call(self, method):
        self.send(method)
        return self.reply()

    def event(self, kind=spec.Basic.Deliver):
        """The next thing that the server says by itself, which must be of this kind."""
        event = self.unasked.popleft() if self.unasked else self._next()
        assert isinstance(event.method, kind), event
        return event

    def messages(self, count):
        return [self.event() for _ in range(count)]

    def texts(self, count):
        return [each.text for each in self.messages(count)]

    def sync(self):
        """A round trip, after which a refusal of anything earlier has been raised."""
        self.call(spec.Exchange.Declare(exchange="amq.direct", passive=True))

    def close(self):
        self.call(spec.Channel.Close(200, "", 0, 0))

    def queue(self, name=None, durable=True, **fields):
        name = unique() if name is None else name
        return self.call(spec.Queue.Declare(queue=name, durable=durable, **fields)).queue

    def private_queue(self):
        return self.queue("", exclusive=True)

    def look(self, queue):
        return self.call(spec.Queue.Declare(queue=queue, passive=True))

    def exchange(self, type="direct", name=None, **fields):
        name = name or unique("x")
        self.call(spec.Exchange.Declare(exchange=name, type=type, **fields))
        return name

    def bind(self, queue, exchange, key="", arguments=None):
        self.call(spec.Queue.Bind(0, queue, exchange, key, arguments=arguments))

    def publish(self, key, body="", exchange="", mandatory=False, raw=None, **properties):
        """`raw` stands for the properties, already encoded."""
        body = body.encode() if isinstance(body, str) else body
        raw = raw or b"".join(spec.BasicProperties(**properties).encode())
        step = self.client.frame_max - 8
        self.client.write(
            frame.Method(self.number, spec.Basic.Publish(0, exchange, key, mandatory)).marshal(),
            raw_frame(2, self.number, struct.pack(">HHQ", 60, 0, len(body)) + raw),
            *(raw_frame(3, self.number, body[at : at + step]) for at in range(0, len(body), step)),
        )

    def publish_all(self, key, bodies, **options):
        for body in bodies:
            self.publish(key, body, **options)

    def confirming(self):
        self.call(spec.Confirm.Select())
        return self

    def confirms(self, count):
        """Whether each of the channel's first `count` publishes was taken. Each is told once."""
        told = {}
        while len(told) < count:
            method = self.event((spec.Basic.Ack, spec.Basic.Nack)).method
            last = method.delivery_tag
            assert last not in told
            for number in range(1, last + 1) if method.multiple else [last]:
                told.setdefault(number, isinstance(method, spec.Basic.Ack))
        return [told[number] for number in range(1, count + 1)]

    def qos(self, count, shared=False):
        self.call(spec.Basic.Qos(0, count, shared))

    def consume(self, queue, no_ack=True, **fields):
        return self.call(spec.Basic.Consume(queue=queue, no_ack=no_ack, **fields)).consumer_tag

    def cancel(self, tag):
        self.call(spec.Basic.Cancel(tag))

    def get(self, queue, no_ack=True):
        self.send(spec.Basic.Get(0, queue, no_ack))
        event = self._answer()
        return event if isinstance(event.method, spec.Basic.GetOk) else None

    def drain(self, queue):
        """The bodies of all that is in the queue."""
        return [each.text for each in iter(lambda: self.get(queue), None)]

    def ack(self, message, multiple=False):
        self.send(spec.Basic.Ack(message.tag, multiple))

    def nack(self, message, multiple=False, requeue=True):
        self.send(spec.Basic.Nack(message.tag, multiple, requeue))
