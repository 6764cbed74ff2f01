"""Every tenant and backend: those of the file, and those made through the admin API."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping

from proxy.config.model import BackendConfig, Config
from proxy.config.rules import check_tenants
from proxy.core.settings import TenantSettings, UserSettings
from proxy.core.store import Change, Json
from proxy.core.topology import Model

PROJECT, BACKEND, USER, PIN, GUARDED = KINDS = ("project", "backend", "user", "pin", "guarded")
"""The kinds of control store record that are kept here, in the scope of no tenant."""


class Project(Model):
    """A tenant made through the admin API. Its users have records of their own."""

    settings: TenantSettings
    brokers: list[str]
    token_hash: str


def hash_token(token: str) -> str:
    """Tokens are long and random, so a quick hash is enough."""
    return hashlib.sha256(token.encode()).hexdigest()


def pin_name(project: str, backend: str) -> str:
    """The tenant of a project's HTTP profiles that are pinned to another of its backends."""
    return f"{project}@{backend}"


def user_key(tenant: str, user: str) -> str:
    return json.dumps([tenant, user])


class Catalog:
    """Never changed. Where the file and the store hold the same name, the file wins."""

    def __init__(self, config: Config, records: Mapping[tuple[str, str], Json] = {}) -> None:
        self.config = config
        self.records = records
        self.backends = {
            name: BackendConfig.model_validate(value) for name, value in self._of_kind(BACKEND)
        } | config.backends
        self.projects = {
            name: Project.model_validate(value)
            for name, value in self._of_kind(PROJECT)
            if name not in config.tenants
        }
        self.tenants: dict[str, TenantSettings] = {**config.tenants}
        self.tenants |= {name: project.settings for name, project in self.projects.items()}
        self.pins: dict[str, str] = {}  # each with its project
        for name, (owner, backend) in self._of_kind(PIN):
            self.pins[name] = owner
            if owner in self.projects and backend in self.projects[owner].brokers:
                own = self.projects[owner].settings
                # A prefix of its own, as the project may switch to the same broker one day.
                apart = {"prefix": f"pin.{own.prefix}", "aliases": [], "anonymous": False}
                self.tenants[name] = own.model_copy(update=apart | {"backend": backend})
        self.added_users: dict[str, dict[str, UserSettings]] = {}
        for key, value in self._of_kind(USER):
            tenant, user = json.loads(key)
            self.added_users.setdefault(tenant, {})[user] = UserSettings.model_validate(value)
        for name in self.added_users.keys() & self.tenants.keys():
            users = self.added_users[name] | self.tenants[name].users
            self.tenants[name] = self.tenants[name].model_copy(update={"users": users})
        # A tenant that has had users is remembered, so that taking them away cannot open it.
        self.guarded = {name for name, _ in self._of_kind(GUARDED)}
        self.guarded |= {name for name in config.tenants if self.tenants[name].users}
        self.records = {**records, **{(GUARDED, name): True for name in self.guarded}}
        if all(each.place.is_loopback for each in config.listeners if each.protocol != "admin"):
            for name, given in config.tenants.items():
                if name not in self.guarded and "anonymous" not in given.model_fields_set:
                    self.tenants[name] = given.model_copy(update={"anonymous": True})

    def _of_kind(self, wanted: str) -> list[tuple[str, Json]]:
        return [(name, value) for (kind, name), value in self.records.items() if kind == wanted]

    def brokers_for(self, tenant: str) -> list[str]:
        """The backends that it may use, its own first. One from the file may use them all."""
        if tenant in self.projects:
            return self.projects[tenant].brokers
        own = self.tenants[tenant].backend
        if tenant in self.pins:
            return [own]
        return [own, *(name for name in self.backends if name != own)]

    def project_of(self, token: str) -> str | None:
        wanted = hash_token(token)
        return next((id for id, each in self.projects.items() if each.token_hash == wanted), None)

    def changed(self, changes: Iterable[Change]) -> Catalog:
        records = {**self.records, **{(kind, name): value for kind, name, value in changes}}
        return Catalog(
            self.config,
            {key: value for key, value in records.items() if value is not None and key[0] in KINDS},
        )

    def check(self, in_use: Mapping[str, Collection[str]]) -> None:
        """`in_use` names the backends that each running tenant has messages on."""
        also_on = {name: [*in_use.get(name, ())] for name in self.tenants}
        for name, project in self.projects.items():
            also_on[name] += project.brokers
        check_tenants(self.tenants, self.backends, also_on)
