"""Published client libraries work with their default settings."""

import queue as threads

import pytest
import stomp
from stompest.config import StompConfig
from stompest.sync import Stomp

from tests.support.steps import drain, new_queue
from tests.support.stomp import PATIENCE


class Inbox(stomp.ConnectionListener):
    def __init__(self):
        self.frames = threads.Queue()
        self.on_message = self.on_error = self.frames.put

    def take(self):
        frame = self.frames.get(timeout=PATIENCE)
        assert frame.cmd == "MESSAGE", frame
        return frame


@pytest.mark.parametrize("kind", [stomp.Connection10, stomp.Connection11, stomp.Connection12])
def test_stomp_py(proxy, kind):
    client, inbox, queue = kind([("127.0.0.1", proxy.ports["stomp"])]), Inbox(), new_queue()
    client.set_listener("inbox", inbox)
    client.connect("guest", "guest")
    client.subscribe(queue, id="1", ack="client")
    transaction = client.begin()
    client.send(queue, "olá", transaction=transaction, headers={"reply-to": "/temp-queue/r"})
    client.commit(transaction)
    request = inbox.take()
    client.send(request.headers["reply-to"], request.body.upper())
    naming = {
        stomp.Connection10: ["message-id"],
        stomp.Connection11: ["message-id", "subscription"],
        stomp.Connection12: ["ack"],
    }
    client.ack(*[request.headers[name] for name in naming[kind]])
    assert inbox.take().body == "OLÁ"
    client.disconnect(receipt="bye")
    assert drain(proxy.stomp(), queue) == []


@pytest.mark.parametrize("version", [None, "1.2"])
def test_stompest(proxy, version):
    uri, queue = f"tcp://127.0.0.1:{proxy.ports['stomp']}", new_queue()
    client = Stomp(StompConfig(uri, login="guest", passcode="guest", version=version))
    client.connect()

    def take():
        assert client.canRead(PATIENCE)
        return client.receiveFrame()

    token = client.subscribe(queue, {"ack": "client"} | ({"id": "1"} if version else {}))
    client.send(queue, b"hello", {"note": "a:b"})
    message = take()
    assert (message.body, message.headers["note"]) == (b"hello", "a:b")
    client.ack(message)
    client.unsubscribe(token, receipt="gone")
    assert take().command == "RECEIPT"
    client.disconnect()
    assert drain(proxy.stomp(), queue) == []
