"""Numbered queue, topic and request/reply traffic from stomp.py clients."""

import threading

import stomp

from tests.support.proxy import wait_until

WINDOW = 20
"""Sends that a producer has under way."""


class Peer(stomp.ConnectionListener):
    """One connection, which notes what it gets and anything that goes wrong."""

    def __init__(self, proxy, handle=None, websocket=False):
        self.numbers, self.troubles, self.receipts = [], [], 0
        self._handle = handle
        kind, listener = (
            (stomp.WSStompConnection, "http") if websocket else (stomp.Connection12, "stomp")
        )
        self.connection = kind([("127.0.0.1", proxy.ports[listener])])
        self.connection.set_listener("peer", self)
        self.connection.connect("guest", "guest", wait=True)

    def subscribe(self, destination, **options):
        before = self.receipts
        self.connection.subscribe(destination, "s", receipt="subscribed", **options)
        wait_until(lambda: self.receipts > before)
        return self

    def on_message(self, frame):
        self.numbers.append(int(frame.body))
        if self._handle:
            self._handle(self.connection, frame)

    def on_receipt(self, frame):
        self.receipts += 1

    def on_error(self, frame):
        self.troubles.append(frame.body)

    def on_disconnected(self):
        self.troubles.append("disconnected")

    def close(self):
        self.connection.remove_listener("peer")
        self.connection.transport.disconnect_socket()


def acknowledge(connection, frame):
    connection.ack(frame.headers["ack"])


def answer(connection, frame):
    connection.send(frame.headers["reply-to"], frame.body)
    acknowledge(connection, frame)


class Traffic:
    """Sends through one proxy and receives through another, which may be the same."""

    def __init__(self, sending, receiving, websocket=False):
        self.sent = 0
        self.receivers = {
            "queue": Peer(receiving, acknowledge, websocket).subscribe(
                "/queue/work", ack="client-individual"
            ),
            "auto": Peer(receiving, None, websocket).subscribe("/queue/auto"),
            "topic": Peer(receiving, None, websocket).subscribe("/topic/news.*"),
            "worker": Peer(receiving, answer).subscribe("/queue/calls", ack="client"),
            "caller": Peer(sending, None, websocket),
        }
        self._producer = self.receivers["caller"]
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._produce, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for peer in self.receivers.values():
            peer.close()

    def _produce(self):
        send = self._producer.connection.send
        while not self._stopping.wait(0.004) and not self._producer.troubles:
            if self.sent - self._producer.receipts < WINDOW:
                body = str(self.sent)
                for destination in ("/queue/work", "/queue/auto", "/topic/news.today"):
                    send(destination, body)
                send("/queue/calls", body, headers={"reply-to": "/temp-queue/answers"})
                send("/queue/backlog", body, receipt=body)
                self.sent += 1

    def flow(self, count=20):
        """Wait until that many more of each kind have come through."""
        self._wait_for(self.sent + count)

    def check(self):
        """Stop sending. Everything must have arrived, once and in order."""
        self._stopping.set()
        self._thread.join()
        self._wait_for(self.sent)
        wait_until(lambda: self._producer.receipts == self.sent)
        for name, peer in self.receivers.items():
            assert peer.numbers == list(range(self.sent)), name

    def _wait_for(self, count):
        def behind():
            assert not any(peer.troubles for peer in self.receivers.values())
            return {
                name: len(p.numbers) for name, p in self.receivers.items() if len(p.numbers) < count
            }

        try:
            wait_until(lambda: not behind())
        except AssertionError:
            troubles = {name: peer.troubles for name, peer in self.receivers.items()}
            assert not any(troubles.values()), troubles
            raise AssertionError(f"short of {count}: {behind()}") from None
