"""A tenant's users. No route gives out a password or its hash."""

from typing import Literal

from twisted.internet.threads import deferToThread

from proxy.admin.access import PROJECT, Call
from proxy.admin.projects import defined_in_file
from proxy.config.catalog import USER, Catalog, user_key
from proxy.config.model import UserConfig
from proxy.core.address import MAX_NAME_BYTES
from proxy.core.errors import Invalid, NotFound, OverLimit
from proxy.core.passwords import hash_password
from proxy.core.settings import DialectName
from proxy.core.store import Change
from proxy.core.topology import Model
from proxy.web import Routes

routes = Routes[Call](access=PROJECT)


class UserView(Model):
    name: str
    origin: Literal["file", "api"]
    read: list[str] | None
    write: list[str] | None
    dialect: DialectName | None


def _in_file(catalog: Catalog, id: str, name: str) -> bool:
    return id in catalog.config.tenants and name in catalog.config.tenants[id].users


def _check_changeable(catalog: Catalog, id: str, name: str) -> None:
    if id not in catalog.tenants:
        raise NotFound(f"there is no tenant {id!r}")
    if _in_file(catalog, id, name):
        raise defined_in_file(f"the user {name!r}")


@routes.add("GET", "/api/projects/{id}/users")
async def list_users(call: Call, id: str) -> list[UserView]:
    """List a tenant's users."""
    return [await read_user(call, id, name) for name in sorted(call.tenant(id).settings.users)]


@routes.add("GET", "/api/projects/{id}/users/{name}")
async def read_user(call: Call, id: str, name: str) -> UserView:
    """Read a user."""
    user = call.tenant(id).settings.users.get(name)
    if user is None:
        raise NotFound(f"there is no user {name!r}")
    origin: Literal["file", "api"] = "file" if _in_file(call.registry.catalog, id, name) else "api"
    return UserView(
        name=name, origin=origin, read=user.read, write=user.write, dialect=user.dialect
    )


@routes.add("PUT", "/api/projects/{id}/users/{name}")
async def put_user(call: Call, id: str, name: str, body: UserConfig) -> UserView:
    """Create or replace a user, closing the connections that the user has.

    Without `password` or `password_hash`, a user who exists keeps the password, and a new one
    logs in by client certificate only.
    """
    if len(name.encode()) > MAX_NAME_BYTES:
        raise Invalid(f"a name is over the limit of {MAX_NAME_BYTES} bytes")
    # A hash names its own cost, and a regular expression can take any time: both on our CPU.
    if body.password_hash is not None:
        call.require_admin("giving a password_hash")
    if any(each.startswith("re:") for each in [*(body.read or ()), *(body.write or ())]):
        call.require_admin("giving a regular expression")
    if body.password == "":
        raise Invalid("password: it is empty")
    hashed = await deferToThread(hash_password, body.password) if body.password else None

    def propose(catalog: Catalog) -> list[Change]:
        _check_changeable(catalog, id, name)
        before = catalog.tenants[id].users.get(name)
        limit = catalog.config.limits.users
        if before is None and len(catalog.added_users.get(id, ())) >= limit:
            raise OverLimit(f"a tenant may have {limit} users besides the file's (limits.users)")
        password_hash = hashed or body.password_hash or (before and before.password_hash)
        record = body.model_dump() | {"password": None, "password_hash": password_hash}
        return [Change(USER, user_key(id, name), record)]

    await call.registry.change(propose)
    return await read_user(call, id, name)


@routes.add("DELETE", "/api/projects/{id}/users/{name}", status=204)
async def delete_user(call: Call, id: str, name: str) -> None:
    """Delete a user, closing the connections that the user has."""

    def propose(catalog: Catalog) -> list[Change]:
        _check_changeable(catalog, id, name)
        if name not in catalog.tenants[id].users:
            raise NotFound(f"there is no user {name!r}")
        return [Change(USER, user_key(id, name), None)]

    await call.registry.change(propose)
