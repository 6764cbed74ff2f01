"""STOMP over WebSocket, one frame to a text message as browsers send it."""

import base64
import os
import struct
from functools import cache

from ..messages import Failure
from .stomp import StompClient

# With the same byte four times as the key, one `translate` masks a whole batch of messages.
KEY = 0x5A
MASK = bytes(byte ^ KEY for byte in range(256))
FINAL_TEXT = 0x81
UPGRADE = (
    "GET /ws HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Protocol: v12.stomp\r\n"
    "Sec-WebSocket-Key: {key}\r\n\r\n"
)


@cache
def masked_header(length):
    """Masked beforehand, so that masking the batch makes it plain again."""
    if length < 126:
        header = struct.pack("!BB", FINAL_TEXT, 0x80 | length)
    elif length < 65536:
        header = struct.pack("!BBH", FINAL_TEXT, 0x80 | 126, length)
    else:
        header = struct.pack("!BBQ", FINAL_TEXT, 0x80 | 127, length)
    return (header + bytes([KEY] * 4)).translate(MASK)


class WebSocketClient(StompClient):
    def open_transport(self):
        self._upgraded = False
        self._unread = b""
        self._payload_due = 0
        key = base64.b64encode(os.urandom(16)).decode()
        self.write(UPGRADE.format(port=self.socket.getpeername()[1], key=key).encode())
        self.loop.run_until(lambda: self._upgraded)

    def write_frames(self, frames):
        batch = b"".join([masked_header(len(frame)) + frame for frame in frames])
        self.write(batch.translate(MASK))

    def received(self, data):
        data = self._unread + data
        if self._upgraded:
            super().received(self._unwrap(data))
        elif not data.endswith(b"\r\n\r\n"):
            self._unread = data
        elif data.startswith(b"HTTP/1.1 101"):
            self._upgraded, self._unread = True, b""
        else:
            raise Failure(f"the server answered the upgrade with {data[:400]!r}")

    def _unwrap(self, data):
        """The payload bytes in `data`; STOMP needs no message boundaries."""
        position, size = self._payload_due, len(data)
        payloads = [data[:position]]
        while position + 2 <= size:
            length, start = data[position + 1], position + 2
            if length >= 126:
                start += 2 if length == 126 else 8
                if start > size:
                    break
                length = int.from_bytes(data[position + 2 : start])
            if data[position] & 0x08:
                # A control message: a ping, or the close that comes before a hang-up.
                if start + length > size:
                    break
            else:
                payloads.append(data[start : start + length])
            position = start + length
        self._unread = data[position:]
        self._payload_due = max(0, position - size)
        return b"".join(payloads)
