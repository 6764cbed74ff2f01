"""What a logged-in client's frames do, and the receipts that they earn."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING, TypeAlias

from proxy.core.backend import Delivery
from proxy.core.consumer import Consumer
from proxy.core.errors import Invalid, OverLimit, ProxyError
from proxy.core.message import Message
from proxy.core.session import Session
from proxy.core.transaction import Transaction
from proxy.frontends.stomp import subscribing
from proxy.frontends.stomp.dialects import Dialect
from proxy.frontends.stomp.headers import flag, required
from proxy.frontends.stomp.sending import NeedsTemporaryQueue, Sending
from proxy.frontends.stomp.subscription import Subscription
from proxy.wire.stomp import Frame, escape

if TYPE_CHECKING:
    from proxy.frontends.stomp.connection import Connection

Unacknowledged: TypeAlias = tuple[Subscription, Consumer, Delivery]


class Conversation:
    __slots__ = (
        "_ack_header",
        "_acked",
        "_connection",
        "_outbox",
        "_receipts",
        "_transactions",
        "dialect",
        "line",
        "receipt",
        "sending",
        "session",
        "subscriptions",
        "unacknowledged",
        "version",
    )

    def __init__(
        self, connection: Connection, session: Session, dialect: Dialect, version: str
    ) -> None:
        self.line = connection.line
        self.session = session
        self.dialect = dialect
        self.version = version
        self.sending = Sending(session, dialect)
        self.subscriptions: dict[str, Subscription] = {}
        self.unacknowledged: dict[str, Unacknowledged] = {}
        self.receipt: str | None = None  # of the frame in hand
        self._connection = connection
        self._outbox = session.outbox(self)
        self._ack_header = "id" if version == "1.2" else "message-id"
        self._acked: list[Unacknowledged] = []
        # Receipts wait, in frame order, for the sends up to their position.
        self._receipts: list[tuple[int, str]] = []
        self._transactions: dict[str, tuple[Transaction, list[str]]] = {}

    def handle(self, frames: Iterator[Frame]) -> Awaitable[None] | None:
        """Act on frames until one needs time, and return its work. The rest wait for that."""
        outbox, send, unacknowledged = self._outbox, self.sending.send, self.unacknowledged
        try:
            for command, headers, body in frames:
                receipt = self.receipt = headers.pop("receipt", None)
                if "transaction" in headers and command in ("SEND", "ACK", "NACK"):
                    self._join_transaction(command, headers, body)
                elif command == "SEND":
                    send(headers, body, outbox)
                elif command == "ACK":
                    key = headers.get(self._ack_header, "")
                    if key not in unacknowledged:
                        key = self._find_ack_id(headers)
                    if unacknowledged[key][0].in_order is None:
                        self._acked.append(unacknowledged.pop(key))
                    else:
                        self._acked += self._take(key, cumulative=True)
                else:
                    self._pass_on_acks()
                    if (work := self._handle_other(command, headers)) is not None:
                        return self._then_receipt(work)
                if receipt is not None:
                    self._give_receipt()
        except NeedsTemporaryQueue as need:
            return self._send_with(need.label, headers, body)
        finally:
            self._pass_on_acks()
        return None

    def _handle_other(self, command: str, headers: dict[str, str]) -> Awaitable[None] | None:
        if command == "NACK":
            self._refusal(headers)()
        elif command == "SUBSCRIBE":
            return self._after_sends(subscribing.subscribe, headers)
        elif command == "UNSUBSCRIBE":
            return self._after_sends(subscribing.unsubscribe, headers)
        elif command == "BEGIN":
            self._begin(required(headers, "transaction"))
        elif command in ("COMMIT", "ABORT"):
            self._end_transaction(headers, commit=command == "COMMIT")
        elif command == "DISCONNECT":
            return self._disconnect()
        elif command in ("CONNECT", "STOMP"):
            raise Invalid("this connection is logged in already")
        else:
            raise Invalid(f"there is no command {command[:40]!r}")
        return None

    async def _then_receipt(self, work: Awaitable[None]) -> None:
        await work
        self._give_receipt()

    async def _after_sends(
        self,
        act: Callable[[Conversation, dict[str, str]], Awaitable[None]],
        headers: dict[str, str],
    ) -> None:
        await self.session.drained()
        if not self._connection.closing:
            await act(self, headers)

    async def _disconnect(self) -> None:
        self.stop_delivering()
        await self.session.drained()
        await self.session.vacate()
        self._give_receipt()
        self._connection.hang_up()

    def stop_delivering(self) -> None:
        for subscription in self.subscriptions.values():
            subscription.end(release=False)

    def fail(self, error: ProxyError, **headers: str) -> None:
        self._connection.fail(error, headers)

    # Sending

    async def temporary_queue(self, label: str) -> str:
        queues = self.sending.temporary
        if label not in queues:
            queues[label] = await self.session.access.temporary_queue()
        return queues[label]

    async def _send_with(self, label: str, headers: dict[str, str], body: bytes) -> None:
        queue = await self.temporary_queue(label)
        if headers.get("reply-to") == label:
            if self.dialect.implicit_replies:
                await subscribing.subscribe_to_replies(self, label, queue)
            self.sending.remember_reply_address(label)
        if self.receipt is not None:
            headers["receipt"] = self.receipt
        if not self._connection.closing and (more := self.handle(iter([("SEND", headers, body)]))):
            await more

    def _give_receipt(self) -> None:
        receipt, self.receipt = self.receipt, None
        if receipt is None:
            return
        outbox = self._outbox
        self._receipts.append((outbox.sent, receipt))
        if outbox.confirmed == outbox.sent:
            self.confirmed(outbox.confirmed)

    def confirmed(self, position: int) -> None:
        receipts = self._receipts
        if receipts and (due := bisect_right(receipts, position, key=itemgetter(0))):
            ids = [receipt for _, receipt in receipts[:due]]
            del receipts[:due]
            version = self.version
            self._connection.write(
                [f"RECEIPT\nreceipt-id:{escape(each, version)}\n\n\0".encode() for each in ids]
            )
            if self.session.tracer is not None:
                for each in ids:
                    self.session.trace("out", "RECEIPT", {"receipt-id": each}, 0)

    def bounced(self, position: int, message: Message, error: ProxyError | None) -> None:
        if error is not None:
            self.confirmed(position - 1)
            # The first receipt that would have covered the send, and none after it.
            receipts, self._receipts = self._receipts, []
            receipt = receipts[0][1] if receipts else self.receipt
            self._connection.fail(
                error, {} if receipt is None else {"receipt-id": receipt}, at_once=True
            )

    def write_messages(self, pieces: list[bytes], deliveries: list[Delivery]) -> None:
        self._connection.write(pieces, len(pieces) // len(deliveries))
        if self.session.tracer is not None:
            for message in (each.message for each in deliveries):
                shown = {"destination": str(message.destination), "message-id": message.id}
                self.session.trace("out", "MESSAGE", shown | message.headers, len(message.body))

    # Acknowledging

    def _find_ack_id(self, headers: dict[str, str]) -> str:
        """Clients mix up the versions' ways to name a message."""
        named = [
            headers[name] for name in (self._ack_header, "message-id", "id") if name in headers
        ]
        for key in named:
            if key in self.unacknowledged:
                return key
        if not named:
            raise Invalid(f"the {self._ack_header} header is missing")
        raise Invalid(f"{self._ack_header}: no message {named[0][:300]!r} awaits acknowledgement")

    def _take(self, key: str, cumulative: bool) -> list[Unacknowledged]:
        if key not in self.unacknowledged:  # answered twice in a transaction
            return []
        keys, in_order = [key], self.unacknowledged[key][0].in_order
        if in_order is not None and cumulative:
            keys = [in_order.popitem(last=False)[0]]
            while keys[-1] != key:
                keys.append(in_order.popitem(last=False)[0])
        elif in_order is not None:
            del in_order[key]
        return [self.unacknowledged.pop(each) for each in keys]

    def _pass_on_acks(self) -> None:
        if self._acked:
            acked, self._acked = self._acked, []
            for consumer, deliveries in _by_consumer(acked):
                self.session.ack(consumer, deliveries)

    def _acknowledge(self, key: str) -> None:
        self._acked += self._take(key, cumulative=True)

    def _refusal(self, headers: dict[str, str]) -> Callable[[], None]:
        requeue = flag(headers, "requeue", default=self.dialect.nack_requeues)
        return partial(self._refuse, self._find_ack_id(headers), requeue)

    def _refuse(self, key: str, requeue: bool) -> None:
        session, dialect = self.session, self.dialect
        for consumer, deliveries in _by_consumer(self._take(key, dialect.nack_is_cumulative)):
            if requeue:
                session.nack(consumer, deliveries)
                continue
            for kept, run in groupby(
                deliveries, lambda each: each.message.durable or dialect.keeps_transient_dead
            ):
                session.reject(consumer, list(run), dialect.dead_letter_queue if kept else None)

    # Transactions

    def _begin(self, name: str) -> None:
        limit = self.session.tenant.limits.open_transactions
        if name in self._transactions:
            raise Invalid(f"transaction: {name[:300]!r} is open already")
        if len(self._transactions) >= limit:
            raise OverLimit(f"a connection may have {limit} open transactions")
        self._transactions[name] = (Transaction(self.session, self._outbox), [])

    def _transaction(self, headers: dict[str, str]) -> tuple[Transaction, list[str]]:
        name = required(headers, "transaction")
        if name not in self._transactions:
            raise Invalid(f"transaction: {name[:300]!r} is not open")
        return self._transactions[name]

    def _join_transaction(self, command: str, headers: dict[str, str], body: bytes) -> None:
        transaction, held_receipts = self._transaction(headers)
        if command == "ACK":
            transaction.on_commit(partial(self._acknowledge, self._find_ack_id(headers)))
        elif command == "NACK":
            transaction.on_commit(self._refusal(headers))
        else:
            self.sending.send(headers, body, transaction)
            if self.dialect.holds_receipts and self.receipt is not None:
                transaction.weigh(len(self.receipt))
                held_receipts.append(self.receipt)
                self.receipt = None

    def _end_transaction(self, headers: dict[str, str], commit: bool) -> None:
        transaction, held_receipts = self._transaction(headers)
        del self._transactions[headers["transaction"]]
        if not commit:
            transaction.abort()
            return
        transaction.commit()
        self._give_receipt()
        for self.receipt in held_receipts:
            self._give_receipt()


def _by_consumer(taken: list[Unacknowledged]) -> Iterator[tuple[Consumer, list[Delivery]]]:
    for consumer, run in groupby(taken, itemgetter(1)):
        yield consumer, [each[2] for each in run]
