"""Each project's profiles and closed logins, kept in step with the control store."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Protocol

from proxy.config.http import HttpSettings
from proxy.core.clock import now_ms, sleep, spawn
from proxy.core.errors import NotFound, Unavailable
from proxy.core.locks import Locks, leased
from proxy.core.store import Change, Json, Store, load_and_watch
from proxy.core.tenant import Tenant
from proxy.frontends.http.models import Profile, Role
from proxy.frontends.http.tokens import Mint
from proxy.store.received import Received
from proxy.web import Problem

if TYPE_CHECKING:
    from proxy.frontends.http.stream import Stream

PROFILE, CLOSED_LOGIN = "profile", "closed-login"
_END_STREAM = "http.end-stream"
_SWEEP_SECONDS = 2
_CHANGE_SECONDS = 30


class Directory(Protocol):
    """What the service around the front end knows of projects."""

    @property
    def settings(self) -> HttpSettings: ...

    def project_of(self, token: str) -> str | None: ...

    def brokers_of(self, project: str) -> list[str]: ...

    def tenant(self, project: str, pin: str | None = None) -> Tenant | None:
        """The project's own, or the one for its profiles that are pinned to a backend."""

    async def pin(self, project: str, broker: str) -> None:
        """Start that tenant on every proxy, for good."""


class Project:
    def __init__(self, tenant: Tenant, directory: Directory) -> None:
        self.name = tenant.name
        self.tenant = tenant
        self.profiles: dict[str, Profile] = {}
        self.closed_logins: dict[str, int] = {}  # until when a token of theirs could last
        self.streams: dict[str, Stream] = {}  # those in this proxy, by receiver
        self._directory = directory
        self._locks = Locks()
        self.stop_watching: Callable[[], None] = lambda: None

    async def load(self) -> None:
        store = self.tenant.store
        records, self.stop_watching = await load_and_watch(store, self.name, self._apply)
        for change in records:
            self._apply(change)

    def profile(self, role: Role, id: str) -> Profile:
        profile = self.profiles.get(id)
        if profile is None or profile.role != role:
            raise NotFound(f"there is no such {role.removesuffix('s')}")
        return profile

    def named(self, role: Role, username: str) -> Profile | None:
        profiles = self.profiles.values()
        return next((p for p in profiles if p.username == username and p.role == role), None)

    def tenant_for(self, profile: Profile) -> Tenant:
        if (tenant := self._directory.tenant(self.name, profile.broker)) is None:
            self._check_broker(profile.broker)
            raise Unavailable("the project is not running")
        return tenant

    async def pin(self, broker: str | None) -> str | None:
        """A profile's `broker` as it is to be stored, with its tenant running."""
        if broker is None or broker == self.tenant.backend_name:
            return None
        self._check_broker(broker)
        if self._directory.tenant(self.name, broker) is None:
            await self._directory.pin(self.name, broker)
        return broker

    def _check_broker(self, broker: str | None) -> None:
        if broker is not None and broker not in (own := self._directory.brokers_of(self.name)):
            detail = f"the project may use {', '.join(own)}, and not {broker[:100]!r}"
            raise Problem(403, "broker_not_allowed", detail, [("broker", detail)])

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[None]:
        """One change to the profiles at a time, among all proxies."""
        store, lease = self.tenant.store, f"{self.name}/profiles"
        rival = "another change to the profiles"
        async with self._locks.hold(lease), leased(store, lease, _CHANGE_SECONDS, rival):
            yield

    async def save(self, id: str, profile: Profile | None) -> None:
        await self._write(Change(PROFILE, id, profile and profile.model_dump()))

    async def close_login(self, login: str) -> None:
        now, settings = now_ms(), self._directory.settings
        lasts = max(settings.access_token_seconds, settings.refresh_token_seconds) + 1
        over = [each for each, until in self.closed_logins.items() if until < now]
        await self._write(
            *(Change(CLOSED_LOGIN, each, None) for each in over),
            Change(CLOSED_LOGIN, login, now + 1000 * lasts),
        )

    async def _write(self, *changes: Change) -> None:
        await self.tenant.store.write(self.name, changes)
        for change in changes:
            self._apply(change)

    def _apply(self, change: Change) -> None:
        kind, name, value = change
        if kind == PROFILE:
            self.profiles.pop(name, None)
            if value is not None:
                self.profiles[name] = Profile.model_validate(value)
            if name in self.streams:
                self.streams[name].review()
        elif kind == CLOSED_LOGIN and value is None:
            self.closed_logins.pop(name, None)
        elif kind == CLOSED_LOGIN:
            self.closed_logins[name] = value
            for stream in list(self.streams.values()):
                stream.review()


class Projects:
    """One for all the `http` listeners of a proxy."""

    def __init__(self, directory: Directory, store: Store, received: Received) -> None:
        self.directory = directory
        self.received = received
        self.mint = Mint(store.secret)
        self._store = store
        self._loaded: dict[str, Project] = {}
        self._locks = Locks()
        store.answer(_END_STREAM, self._end_stream)
        spawn(self._sweep())

    async def get(self, name: str) -> Project | None:
        if (project := self._current(name)) is not None:
            return project
        async with self._locks.hold(name):
            if (tenant := self.directory.tenant(name)) is not None and not self._current(name):
                project = Project(tenant, self.directory)
                await project.load()
                self._loaded[name] = project
            return self._current(name)

    def _current(self, name: str) -> Project | None:
        """Drops a project that was deleted, even if another has its name now."""
        project = self._loaded.get(name)
        if project is None or project.tenant is self.directory.tenant(name):
            return project
        self._loaded.pop(name).stop_watching()
        return None

    async def end_stream(self, profile: Profile) -> None:
        """On whichever proxy it is."""
        await self._store.ask(_END_STREAM, [profile.project, profile.id])

    async def _end_stream(self, question: Json) -> None:
        name, id = question
        if name in self._loaded and (stream := self._loaded[name].streams.get(id)):
            await stream.give_way()

    async def _sweep(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.received.sweep(now_ms())
            for name in list(self._loaded):
                self._current(name)
            await sleep(_SWEEP_SECONDS)
