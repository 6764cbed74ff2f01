"""`connection.blocked`: telling a publisher why its sends make no progress."""

from __future__ import annotations

from typing import TYPE_CHECKING

from proxy.core.clock import later
from proxy.wire.amqp import spec

if TYPE_CHECKING:
    from proxy.frontends.amqp.conversation import Conversation

_LOOK_SECONDS = 0.5
"""Clients act on a notice, so the short pauses of ordinary flow control earn none."""


class Blocking:
    __slots__ = ("_blocked", "_conversation", "_paused_looks", "_reading", "_wanted", "_watching")

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._wanted = "connection.blocked" in conversation.capabilities
        self._reading = True
        self._paused_looks = 0
        self._blocked = self._watching = False

    def set_reading(self, reading: bool) -> None:
        self._reading, self._paused_looks = reading, 0
        self.watch()

    def watch(self) -> None:
        """Keep looking for as long as any send is unanswered."""
        if self._wanted and not self._watching:
            self._watching = True
            later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        conversation, reason = self._conversation, None
        if conversation.connection.closing:
            return
        waiting, link = conversation.awaits_backend, conversation.session.tenant.placement.writing
        self._paused_looks += not self._reading
        if waiting and not link.connected:
            reason = "the backend is away"
        elif self._paused_looks > 1:
            reason = "the backend is behind, or the tenant is over its rate"
        if self._blocked != bool(reason):
            self._blocked = bool(reason)
            notice = spec.Connection.Blocked(reason) if reason else spec.Connection.Unblocked()
            conversation.say(0, notice)
        self._watching = False
        if waiting or not self._reading:
            self.watch()
