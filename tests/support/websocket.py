"""The tests' STOMP client, over WebSocket."""

import itertools
import time
from collections import deque

import websocket

from tests.support.stomp import PATIENCE, Client, Closed


class WebSocketClient(Client):
    """Insists on one frame to a message. `was_binary` tells how the last one came."""

    def __init__(self, port, version="1.2", tls=None, path="/ws", **options):
        url = f"wss://localhost:{port}{path}" if tls else f"ws://127.0.0.1:{port}{path}"
        options = {"subprotocols": ["v12.stomp"], "http_no_proxy": ["*"]} | options
        self.socket = websocket.create_connection(
            url, PATIENCE, sslopt={"context": tls}, skip_utf8_validation=True, **options
        )
        self.version = version
        self.connected = self.was_binary = self.close_code = None
        self.inbox = deque()
        self.beats = 0
        self._buffer = bytearray()
        self._numbers = itertools.count(1)

    def close(self):
        self.socket.shutdown()

    def write(self, *chunks):
        self.socket.settimeout(PATIENCE)
        for chunk in chunks:
            kind = websocket.ABNF.OPCODE_TEXT if chunk.isascii() else websocket.ABNF.OPCODE_BINARY
            self.socket.send(chunk, kind)

    def read(self, timeout=PATIENCE):
        deadline = time.monotonic() + timeout
        while True:
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                kind, data = self.socket.recv_data()
            except websocket.WebSocketTimeoutException:
                raise TimeoutError from None
            except (websocket.WebSocketConnectionClosedException, ConnectionError):
                raise Closed from None
            if kind == websocket.ABNF.OPCODE_CLOSE:
                self.close_code = int.from_bytes(data[:2])
                raise Closed
            self.was_binary = kind == websocket.ABNF.OPCODE_BINARY
            self._buffer += data
            frame = self._take_frame()
            assert not self._buffer, "a message held more or less than one frame"
            if frame is not None:
                return frame


def dial_websocket(proxy, listener="http", **options):
    """A client that has yet to send CONNECT, and is closed after the test."""
    proxy._clients.append(WebSocketClient(proxy.ports[listener], **options))
    return proxy._clients[-1]


def connect_websocket(proxy, tenant=None, **options):
    return dial_websocket(proxy, **options).connect(host=tenant, login="guest", passcode="guest")
