"""The routes that senders and receivers have in common: their profiles and their logins."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from twisted.internet.threads import deferToThread

from proxy.core.clock import now_ms
from proxy.core.errors import OverLimit, ProxyError, Unavailable
from proxy.core.passwords import hash_password
from proxy.frontends.http import strategies
from proxy.frontends.http.access import BASIC, EITHER, LOGIN, PROJECT, Call
from proxy.frontends.http.models import (
    BrokerChoice,
    Login,
    PersistenceChoice,
    Profile,
    ProfileView,
    QueueChoice,
    Registration,
    Renewal,
    StrategyChoice,
    Tokens,
)
from proxy.web import Problem, Routes

log = logging.getLogger(__name__)

routes = Routes[Call]()
Handler = Callable[..., Awaitable[Any]]


def _for_both(
    method: str, path: str, access: str = EITHER, status: int = 200
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for role in ("senders", "receivers"):
            routes.add(method, f"/api/{role}{path}", status, access)(handler)
        return handler

    return register


@_for_both("POST", "", PROJECT, 201)
async def register(call: Call, body: Registration) -> ProfileView:
    """Register a profile, and make its queue, exchange and binding."""
    project = call.project
    profile = Profile(
        id=secrets.token_hex(12),
        project=project.name,
        role=call.role,
        password_hash=await deferToThread(hash_password, body.password),
        **body.model_dump(exclude={"password"}),
    )
    async with project.changing():
        if project.named(call.role, body.username):
            raise Problem(409, "duplicate", f"the name {body.username!r} is taken")
        if len(project.profiles) >= (limit := project.tenant.limits.profiles):
            raise OverLimit(f"a project may have {limit} profiles (limits.profiles)")
        profile = profile.model_copy(update={"broker": await project.pin(body.broker)})
        await _set_up(call, profile)
        await project.save(profile.id, profile)
    return profile.view()


@_for_both("GET", "", PROJECT)
async def list_profiles(call: Call) -> list[ProfileView]:
    """List the project's profiles."""
    own = [each for each in call.project.profiles.values() if each.role == call.role]
    return [each.view() for each in sorted(own, key=lambda each: each.username)]


@_for_both("POST", "/connect", BASIC)
async def connect(call: Call, body: Login) -> Tokens:
    """Log in."""
    profile = await call.check_password(body.project)
    return call.projects.mint.issue(
        profile, secrets.token_hex(12), call.projects.directory.settings
    )


@_for_both("POST", "/refresh", "")
async def refresh(call: Call, body: Renewal) -> Tokens:
    """Get new tokens for the same login."""
    profile = await call.identify(body.refresh_token, "refresh")
    return call.projects.mint.issue(profile, call.login, call.projects.directory.settings)


@_for_both("POST", "/close", LOGIN, 204)
async def close(call: Call) -> None:
    """Revoke every token of this login, and end its stream."""
    await call.project.close_login(call.login)


@_for_both("GET", "/{id}")
async def read_profile(call: Call, id: str) -> ProfileView:
    """Read a profile."""
    return call.profile(id).view()


@_for_both("DELETE", "/{id}", status=204)
async def delete_profile(call: Call, id: str) -> None:
    """Remove a profile, with its binding and kept messages. Its queue stays."""
    async with call.project.changing():
        profile = call.profile(id)
        await call.project.save(id, None)
        await call.projects.end_stream(profile)
        await call.projects.received.forget(id)
        await _unbind(call, profile)


@_for_both("PUT", "/{id}/queue")
async def change_queue(call: Call, id: str, body: QueueChoice) -> ProfileView:
    """Use another queue. What waits in the old one stays there."""
    return await _move(call, id, dict(body))


@_for_both("PUT", "/{id}/strategy")
async def change_strategy(call: Call, id: str, body: StrategyChoice) -> ProfileView:
    """Replace the strategy, with its exchange, routing key and headers."""
    return await _move(call, id, dict(body))


@_for_both("PUT", "/{id}/broker")
async def change_broker(call: Call, id: str, body: BrokerChoice) -> ProfileView:
    """Use another of the project's backends. What waits on the old one stays there."""
    call.profile(id)
    return await _move(call, id, {"broker": await call.project.pin(body.broker)})


@_for_both("PUT", "/{id}/persistence")
async def change_persistence(call: Call, id: str, body: PersistenceChoice) -> ProfileView:
    """Change how long received messages are kept, those kept now included."""
    async with call.project.changing():
        profile = call.profile(id).model_copy(update=dict(body))
        await call.project.save(id, profile)
        await call.projects.received.keep_for(id, body.persistence_time, now_ms())
    return profile.view()


async def _move(call: Call, id: str, changes: dict[str, Any]) -> ProfileView:
    """The new place is ready before the old one is left, so that nothing falls between them."""
    async with call.project.changing():
        old = call.profile(id)
        if "queue" in changes and old.exchange is None and old.strategy == "direct":
            changes["routing_key"] = None  # it could only repeat the old name
        new = old.model_copy(update=changes)
        await _set_up(call, new)
        await call.project.save(id, new)
        await _unbind(call, old)
    return new.view()


async def _set_up(call: Call, profile: Profile) -> None:
    strategies.check(profile)
    tenant = call.project.tenant_for(profile)
    if not tenant.ready:
        raise Unavailable(f"the backend {tenant.backend_name} is away; nothing was changed")
    with call.session(tenant, profile) as session:
        await strategies.set_up(session, profile)


async def _unbind(call: Call, old: Profile) -> None:
    """Unless a profile still needs the binding. The change stands even if this fails."""
    project, binding = call.project, strategies.binding_of(old)
    if binding is None or any(
        each.broker == old.broker and strategies.binding_of(each) == binding
        for each in project.profiles.values()
    ):
        return
    try:
        with call.session(project.tenant_for(old), old) as session:
            await session.access.unbind(binding)
    except (ProxyError, Problem) as error:
        extra = {"tenant": project.name, "queue": old.queue, "reason": str(error)}
        log.warning("a receiver's old binding stays", extra=extra)
