"""A loopback TCP relay that can stall and reset what goes through it."""

import math
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Relay:
    def __init__(self, port, broker_port):
        self._broker_port = broker_port
        self._listener = socket.create_server(("127.0.0.1", port))
        self._pairs = set()
        self._requests_flow, self._answers_flow = threading.Event(), threading.Event()
        self.resume()

    def __enter__(self):
        _run(self._accept)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def stall(self, requests=True):
        """Hold the broker's answers, and unless told otherwise what is sent to it too."""
        self._answers_flow.clear()
        if requests:
            self._requests_flow.clear()

    def stall_after(self, size):
        """Hold what is sent to the broker once about so many more bytes have passed."""
        self._allowance = size

    def resume(self):
        self._allowance = math.inf
        self._requests_flow.set()
        self._answers_flow.set()

    def reset(self):
        """Break every connection. What a stall was holding is lost."""
        for pair in self._pairs.copy():
            self._pairs.discard(pair)
            for each in pair:
                with suppress(OSError):
                    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
                    each.shutdown(socket.SHUT_RD)  # wakes its reader, and tells the peer nothing
        self.resume()

    @contextmanager
    def half_open(self):
        """Break every connection on the proxy's side. The broker hears of it only at the end."""
        with ExitStack() as kept:
            for _, far in self._pairs.copy():
                with suppress(OSError):
                    kept.enter_context(far.dup())
            self.reset()
            yield

    def _accept(self):
        with suppress(OSError):
            while True:
                _run(self._serve, self._listener.accept()[0])

    def _serve(self, near):
        with suppress(OSError), near, socket.socket() as far:
            far.connect(("127.0.0.1", self._broker_port))
            pair = (near, far)
            for each in pair:
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._pairs.add(pair)
            answers = _run(self._pump, pair, far, near, self._answers_flow)
            self._pump(pair, near, far, self._requests_flow)
            answers.join()
            self._pairs.discard(pair)

    def _pump(self, pair, source, sink, flow):
        with suppress(OSError):
            while (data := source.recv(1 << 18)) and flow.wait() and pair in self._pairs:
                sink.sendall(data)
                if flow is self._requests_flow:
                    self._allowance -= len(data)
                    if self._allowance < 0:
                        flow.clear()
        flow.wait()
        if pair in self._pairs:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)


def _run(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
