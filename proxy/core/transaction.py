"""Sends and acknowledgements that a client makes together, kept here until it commits."""

from collections.abc import Callable

from proxy.core.errors import OverLimit
from proxy.core.message import Message, approximate_size
from proxy.core.outbox import Outbox
from proxy.core.session import Session
from proxy.core.target import Run, Target

_VERDICT_BYTES = 256


class Transaction:
    def __init__(self, session: Session, outbox: Outbox) -> None:
        self._session = session
        self._outbox = outbox
        self._runs: list[Run] = []
        self._verdicts: list[Callable[[], None]] = []
        self._size = 0

    def send(self, target: Target, message: Message) -> None:
        self.weigh(approximate_size([message]))
        if self._runs and self._runs[-1][0] is target:
            self._runs[-1][1].append(message)
        else:
            self._runs.append((target, [message]))

    def on_commit(self, verdict: Callable[[], None]) -> None:
        """An acknowledgement or refusal, made after the sends so that it waits for them."""
        self.weigh(_VERDICT_BYTES)
        self._verdicts.append(verdict)

    def commit(self) -> None:
        runs, verdicts = self._runs, self._verdicts
        self.abort()
        if runs:
            self._outbox.send_together(runs)
        for verdict in verdicts:
            verdict()

    def abort(self) -> None:
        self._session.transaction_bytes -= self._size
        self._runs, self._verdicts, self._size = [], [], 0

    def weigh(self, size: int) -> None:
        session, limit = self._session, self._session.tenant.limits.transaction_bytes
        if session.transaction_bytes + size > limit:
            raise OverLimit(f"a connection's open transactions may hold {limit} bytes")
        session.transaction_bytes += size
        self._size += size
