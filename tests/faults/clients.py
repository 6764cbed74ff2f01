"""The applications of a fault run. Each reconnects for ever, and writes down what it sees."""

import itertools
import random
import threading
import time
import zlib
from contextlib import suppress

from tests.faults.history import (
    CALLS,
    CONFIRMED,
    FAILED,
    LIVE_NEWS,
    NEWS,
    PREFETCH,
    REPLIES,
    Delivery,
    Drop,
    Send,
)
from tests.support.stomp import Client, Refused

_POLL_SECONDS = 0.1
_connections = itertools.count(1)
_numbers = itertools.count(1)


class _Stopped(Exception):
    pass


def _digest(body, note):
    return zlib.crc32(body + note.encode())


class Application(threading.Thread):
    sends = False

    def __init__(self, run, tenant, name):
        """`run` has the `history`, the `seed` and the proxy's `port`."""
        super().__init__(name=name, daemon=True)
        self.tenant = tenant
        self.served = 0.0
        """The time of sending of the newest message with which it got all the way."""
        self.stopping = False
        self._port, self._history = run.port, run.history
        self._random = random.Random(f"{run.seed}/{tenant}/{name}")

    def __str__(self):
        return f"{self.tenant}/{self.name}"

    def run(self):
        while not self.stopping:
            opened, self._connection = time.monotonic(), next(_connections)
            self._unanswered, self._held = {}, []
            try:
                with suppress(_Stopped), Client(self._port) as self._client:
                    self._write("CONNECT", host=self.tenant, accept_version="1.2", **_LOGIN)
                    self._await("CONNECTED")
                    self._work()
            except (OSError, Refused) as error:
                drop = (self.tenant, self.name, self.sends, opened, time.monotonic(), repr(error))
                self._history.drops.append(Drop(*drop))
            for send in self._unanswered.values():
                send.answered = time.monotonic()
            for delivery in self._held:
                delivery.released = time.monotonic()
            time.sleep(_POLL_SECONDS)

    def _write(self, command, headers=None, body=b"", **more):
        self._client.write(self._client.encode(command, headers, body, **more))

    def _read(self):
        """The next frame, however long that takes. Receipts and errors are noted on the way."""
        while not self.stopping:
            with suppress(TimeoutError):
                frame = self._client.read(_POLL_SECONDS)
                break
        else:
            raise _Stopped
        if send := self._unanswered.pop(frame.get("receipt-id"), None):
            send.answered = time.monotonic()
            if frame.command == "RECEIPT":
                send.outcome = CONFIRMED
            elif "unknown" not in frame.reason:
                send.outcome = FAILED
        if frame.command == "ERROR":
            raise Refused(frame)
        return frame

    def _await(self, command):
        while (frame := self._read()).command != command:
            pass
        return frame

    def _send(self, destination, **headers):
        id = f"{self}/{next(_numbers)}"
        size = 100_000 if self._random.random() < 0.002 else self._random.randrange(400)
        body, note = self._random.randbytes(size), f"é:{self._random.random()}"
        record = (id, self.tenant, self.name, self._connection, destination, _digest(body, note))
        send = self._history.sends[id] = self._unanswered[id] = Send(*record, time.monotonic())
        headers |= {"destination": destination, "receipt": id, "content_length": size}
        self._write("SEND", {"x-id": id, "x-note": note}, body, **headers)
        return send

    def _note(self, message, source):
        digest = _digest(message.body, message.get("x-note", ""))
        record = (message.get("x-id"), self.tenant, self.name, self._connection, source, digest)
        self._history.deliveries.append(delivery := Delivery(*record, time.monotonic()))
        return delivery

    def _done(self, delivery):
        delivery.acknowledged, delivery.released = True, time.monotonic()
        if send := self._history.sends.get(delivery.id):
            self.served = max(self.served, send.at)


_LOGIN = {"login": "guest", "passcode": "guest"}


class Producer(Application):
    sends = True

    def __init__(self, run, tenant, name, destination, pause):
        super().__init__(run, tenant, name)
        self._destination, self._pause = destination, pause
        self.owed = 0
        """So many more messages are sent in a hurry."""

    def _work(self):
        while True:
            hurried = min(self.owed, 500)
            for _ in range(hurried or self._random.randint(1, 16)):
                last = self._send(self._destination)
            while self._unanswered:
                self._read()
            self.served, self.owed = last.at, self.owed - hurried
            time.sleep(self._random.uniform(0, 2 * self._pause))


class Caller(Application):
    """Makes some calls and leaves, so that temporary queues come and go all the time."""

    sends = True

    def _work(self):
        for _ in range(self._random.randint(1, 20)):
            waiting = {self._send(CALLS, reply_to=REPLIES).id for _ in range(3)}
            while waiting or self._unanswered:
                if (frame := self._read()).command == "MESSAGE":
                    self._done(reply := self._note(frame, REPLIES))
                    waiting.discard(reply.id)
            time.sleep(0.05)


class Consumer(Application):
    def __init__(self, run, tenant, name, source, pause=0.0):
        super().__init__(run, tenant, name)
        self.pause = pause
        self.subscribed = False
        self.doomed = False
        """Once set, it takes some messages, acknowledges none and drops its connection."""
        self._source = source

    def _work(self):
        headers = {"destination": self._source, "id": self.name, "prefetch-count": PREFETCH}
        if self._source == NEWS:
            headers |= {"durable": "true", "auto-delete": "false"}
        elif self._source == LIVE_NEWS:
            headers["destination"] = NEWS
        self._write("SUBSCRIBE", headers, ack="client-individual", receipt="subscribed")
        self._await("RECEIPT")
        self.subscribed = True
        while len(self._held) < 3:
            message = self._await("MESSAGE")
            self._held.append(self._note(message, self._source))
            if not self.doomed:
                time.sleep(self.pause)
                if "reply-to" in message:
                    self._reply(message)
                self._write("ACK", id=message["ack"])
                self._done(self._held.pop())
        self.doomed = False

    def _reply(self, request):
        headers = {name: request.get(name) for name in ("x-id", "x-note")}
        headers |= {"destination": request["reply-to"], "content-length": len(request.body)}
        self._write("SEND", headers, request.body)
