"""One channel: which part of it answers each method, its mode, and its end."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from proxy.core.clock import spawn
from proxy.core.errors import Conflict, OverLimit
from proxy.core.transaction import Transaction
from proxy.frontends.amqp.codes import Closure, name_of
from proxy.frontends.amqp.consuming import Consuming
from proxy.frontends.amqp.publishing import Publishing
from proxy.frontends.amqp.topology import REQUESTS
from proxy.wire.amqp import AmqpError, Oversized, spec

if TYPE_CHECKING:
    from proxy.frontends.amqp.conversation import Conversation

log = logging.getLogger(__name__)


class Channel:
    __slots__ = (
        "closed",
        "consuming",
        "conversation",
        "last_queue",
        "number",
        "publishing",
        "session",
        "transaction",
    )

    def __init__(self, conversation: Conversation, number: int) -> None:
        self.conversation = conversation
        self.session = conversation.session
        self.number = number
        self.closed = False
        self.last_queue = ""  # what an empty queue name stands for
        self.transaction: Transaction | None = None
        self.publishing = Publishing(self)
        self.consuming = Consuming(self)

    def handle(self, method: Any) -> Awaitable[None] | None:
        """Any method but a publish, an ack or a close. Returns its work, if it needs time."""
        consuming = self.consuming
        if (request := REQUESTS.get(type(method))) is not None:
            return self._after_sends(lambda method: self._reply(method, request), method)
        match method:
            case spec.Basic.Nack(delivery_tag=int(tag)):
                consuming.refuse(tag, method.multiple, method.requeue)
            case spec.Basic.Reject(delivery_tag=int(tag)):
                consuming.refuse(tag, False, method.requeue)
            case spec.Basic.Get():
                return self._after_sends(consuming.get, method)
            case spec.Basic.Consume():
                return self._after_sends(consuming.consume, method)
            case spec.Basic.Cancel(consumer_tag=str(name)):
                consuming.cancel(name)
                self.answer(method, spec.Basic.CancelOk(name))
            case spec.Basic.CancelOk():  # some clients answer our cancel
                pass
            case spec.Basic.Qos(prefetch_size=0):
                consuming.set_prefetch(method.prefetch_count, method.global_qos)
                self.say(spec.Basic.QosOk())
            case spec.Basic.Recover(requeue=True):
                consuming.recover()
                self.say(spec.Basic.RecoverOk())
            case spec.Basic.RecoverAsync(requeue=True):
                consuming.recover()
            case spec.Confirm.Select():
                return self._after_sends(self._select_confirms, method)
            case spec.Tx.Select():
                return self._after_sends(self._select_transactions, method)
            case spec.Tx.Commit():
                return self._commit()
            case spec.Tx.Rollback():
                self._roll_back()
            case spec.Channel.Flow(active=True):
                self.say(spec.Channel.FlowOk(True))
            case spec.Access.Request():  # 0-8's, which old clients still send
                self.say(spec.Access.RequestOk(1))
            case _:
                raise self._refusal(method)
        return None

    def _refusal(self, method: Any) -> Exception:
        match method:
            case Oversized(size):
                limit = self.session.tenant.limits.frame_bytes
                return OverLimit(f"a body of {size} bytes is over the limit of {limit}")
            case spec.Basic.Qos():
                return AmqpError("prefetch_size must be 0", spec.NOT_IMPLEMENTED)
            case spec.Basic.Recover() | spec.Basic.RecoverAsync():
                return AmqpError("requeue must be true", spec.NOT_IMPLEMENTED)
            case spec.Channel.Flow():
                return AmqpError("active must be true", spec.NOT_IMPLEMENTED)
            case spec.Channel.Open():
                return AmqpError(f"channel {self.number} is open already", spec.CHANNEL_ERROR)
        return AmqpError(f"{name_of(method)} is not expected here", spec.COMMAND_INVALID)

    async def _after_sends(self, act: Callable[[Any], Awaitable[None]], method: Any) -> None:
        await self.session.drained()
        if not self.consuming.stopped:
            await act(method)

    async def _reply(self, method: Any, request: Callable[[Channel, Any], Awaitable[Any]]) -> None:
        self.answer(method, await request(self, method))

    # Modes

    async def _select_confirms(self, method: Any) -> None:
        if self.transaction is not None:
            raise Conflict("a channel that has transactions cannot have confirms")
        self.publishing.outcomes.start_confirming()
        self.answer(method, spec.Confirm.SelectOk())

    async def _select_transactions(self, method: Any) -> None:
        if self.publishing.outcomes.confirming:
            raise Conflict("a channel that has confirms cannot have transactions")
        if self.transaction is None:
            self.transaction = Transaction(self.session, self.publishing.outbox)
        self.say(spec.Tx.SelectOk())

    def _open_transaction(self) -> Transaction:
        if self.transaction is None:
            raise Conflict("the channel has no transactions: send tx.select first")
        return self.transaction

    async def _commit(self) -> None:
        self._open_transaction().commit()
        await self.publishing.outbox.drained()
        self.say(spec.Tx.CommitOk())

    def _roll_back(self) -> None:
        self._open_transaction().abort()
        self.publishing.outcomes.roll_back(self.publishing.outbox.sent)
        self.consuming.roll_back()
        self.say(spec.Tx.RollbackOk())

    # Writing. A closed channel says nothing: its number may be in use again.

    def write(self, *frames: bytes | memoryview) -> None:
        if not self.closed:
            self.conversation.connection.write(frames)

    def say(self, method: Any) -> None:
        if not self.closed:
            self.conversation.say(self.number, method)

    def answer(self, request: Any, reply: Any) -> None:
        if not getattr(request, "nowait", False):
            self.say(reply)

    # The end

    def fail(self, why: Closure) -> None:
        connection = self.conversation.connection
        if self.closed:
            return
        if why.ends_connection:
            connection.fail(why, at_once=True)
        else:
            log.info("channel closed", extra={"peer": connection.peer, "reason": why.reply_text})
            self.say(spec.Channel.Close(*why))
        self.close()

    def close(self) -> None:
        """Unacknowledged messages go back. Sends already made still go out."""
        if not self.closed:
            self.closed = True
            if self.transaction is not None:
                self.transaction.abort()
            self.consuming.close()
            spawn(self.session.close_outbox(self.publishing.outbox))
