"""Logging in: choosing the tenant and checking the password."""

from __future__ import annotations

import hmac
import logging
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

from twisted.internet.threads import deferToThread

from proxy.core.clock import sleep
from proxy.core.errors import NotFound, Unauthorized
from proxy.core.locks import Locks
from proxy.core.passwords import verify
from proxy.core.session import Client, Session
from proxy.core.settings import DialectName, Limits, UserSettings
from proxy.core.tenant import Tenant

log = logging.getLogger(__name__)

_ANYONE = UserSettings()
_FREE_FAILURES = 3
_LONGEST_WAIT = 5.0
_FORGET_SECONDS = 300
_REMEMBERED = 10_000


class LoginThrottle:
    """Checks passwords: slowly for those who keep failing, at once for one that passed before."""

    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # count, and next attempt
        self._turns = Locks()
        self._key = secrets.token_bytes(32)
        self._passed: dict[str, bytes] = {}  # by hash, so that a slow hash is computed once

    async def check(
        self, peer: str, username: str, user: UserSettings | None, passwords: Sequence[str]
    ) -> bool:
        # A digest, as the name can be as long as a frame's headers.
        host = peer.rpartition(":")[0] or peer
        who = hmac.digest(self._key, f"{host} {username}".encode(), "sha256").hex()
        # In turn, or guesses made side by side would all be tried before the first had failed.
        # A crowd that reconnects under one name then needs a single slow hash, too.
        async with self._turns.hold(who):
            count, next_attempt = self._failures.get(who, (0, 0))
            now = time.monotonic()
            if now - next_attempt > _FORGET_SECONDS:
                count = 0
                self._failures.pop(who, None)
            if count < _FREE_FAILURES:
                return await self._try(who, user, passwords)
        # Each waits behind the others; one too far down the line is not tried.
        wait = max(next_attempt - now, 0) + min(0.25 * 2 ** min(count - _FREE_FAILURES, 8), 2)
        if wait > _LONGEST_WAIT:
            await sleep(_LONGEST_WAIT)
            return False
        self._failures[who] = (count, now + wait)
        await sleep(wait)
        return await self._try(who, user, passwords)

    async def _try(self, who: str, user: UserSettings | None, passwords: Sequence[str]) -> bool:
        for password in passwords:
            if user is not None and await self._matches(user, password):
                self._failures.pop(who, None)
                return True
        count, next_attempt = self._failures.pop(who, (0, 0))
        self._failures[who] = (count + 1, max(next_attempt, time.monotonic()))
        _trim(self._failures)
        return False

    async def _matches(self, user: UserSettings, password: str) -> bool:
        if user.password is not None:
            return hmac.compare_digest(user.password.encode(), password.encode())
        if user.password_hash is None:
            return False
        digest = hmac.digest(self._key, password.encode(), "sha256")
        if hmac.compare_digest(self._passed.get(user.password_hash, b""), digest):
            return True
        if not await deferToThread(verify, password, user.password_hash):
            return False
        self._passed[user.password_hash] = digest
        _trim(self._passed)
        return True


def _trim(table: dict[Any, Any]) -> None:
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]


class Entrance:
    """One listener's way in."""

    def __init__(
        self,
        tenants: Mapping[str, Tenant],
        limits: Limits,
        throttle: LoginThrottle,
        default_tenant: str | None = None,
        dialect: DialectName | None = None,
    ) -> None:
        self.tenants = tenants
        self.limits = limits
        self.throttle = throttle
        self.default_tenant = default_tenant
        self._dialect = dialect

    def dialect_of(self, session: Session) -> DialectName:
        return session.access.user.dialect or self._dialect or session.tenant.settings.dialect

    async def login(
        self,
        client: Client,
        host: str,
        username: str,
        passwords: Sequence[str],
        certified_name: str | None = None,
    ) -> Session:
        """`passwords` are the readings of the one that was sent. `certified_name` is the subject
        of a verified client certificate, which logs in a user of that name who has no password."""
        tenant = self._choose(host)
        users = tenant.settings.users
        certified = users.get(certified_name or "")
        if certified_name and certified and not (certified.password or certified.password_hash):
            return tenant.admit(certified_name, certified, client)
        user = users.get(username)
        if user is None and tenant.settings.anonymous:
            return tenant.admit(username, _ANYONE, client)
        passed = await self.throttle.check(
            client.peer, f"{tenant.name} {username}", user, passwords
        )
        if not passed or user is None or user != tenant.settings.users.get(username):
            log.warning(
                "login refused",
                extra={"tenant": tenant.name, "user": username[:100], "peer": client.peer},
            )
            raise Unauthorized(f"login refused for user {username[:100]!r}: wrong name or password")
        return tenant.admit(username, user, client)

    def _choose(self, host: str) -> Tenant:
        """Never by the user's name, which another tenant could give to a user of its own."""
        if host in self.tenants:
            return self.tenants[host]
        for tenant in self.tenants.values():
            if host in tenant.settings.aliases:
                return tenant
        if self.default_tenant is not None and self.default_tenant in self.tenants:
            return self.tenants[self.default_tenant]
        raise NotFound(f"there is no tenant {host[:100]!r}, and this listener has no default")
