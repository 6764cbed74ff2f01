"""Who is calling, and whether they may."""

import binascii
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from proxy.core.entrance import LoginThrottle
from proxy.core.errors import Forbidden, ProxyError, Unauthorized
from proxy.core.session import Session
from proxy.core.settings import UserSettings
from proxy.core.tenant import Tenant
from proxy.frontends.http.models import Profile, Role
from proxy.frontends.http.projects import Project, Projects
from proxy.frontends.http.tokens import Use
from proxy.net.peers import peer_name
from proxy.web import Problem, Route, bearer_token

PROJECT, EITHER, OWNER, STREAM, LOGIN, BASIC = (
    "project",
    "projectOrAccess",
    "access",
    "stream",
    "accessOrRefresh",
    "password",
)
_BEARERS = {
    PROJECT: "The project's token.",
    EITHER: "The project's token, or the profile's access token.",
    OWNER: "The profile's access token.",
    STREAM: "The receiver's access token, which may be in the query instead.",
    LOGIN: "An access token or a refresh token.",
}
SCHEMES = {BASIC: {"type": "http", "scheme": "basic"}} | {
    name: {"type": "http", "scheme": "bearer", "description": text}
    for name, text in _BEARERS.items()
}
EVERY_RIGHT = UserSettings()


@dataclass
class Call:
    request: Any
    projects: Projects
    throttle: LoginThrottle
    role: Role
    peer: str
    body: bytes
    login: str = ""
    caller: Profile | None = None
    """None for a project's token."""
    _project: Project | None = None

    protocol = "http"

    @property
    def project(self) -> Project:
        assert self._project is not None, "the route takes no token"
        return self._project

    def profile(self, id: str) -> Profile:
        return self.project.profile(self.role, id)

    async def identify(self, token: str, *uses: Use) -> Profile:
        claims = self.projects.mint.read(token, *uses)
        project = await self.projects.get(claims.project)
        profile = project.profiles.get(claims.profile) if project else None
        if project is None or profile is None or claims.login in project.closed_logins:
            raise revoked()
        if profile.role != self.role:
            raise Forbidden(f"this token is for /api/{profile.role}")
        self._project, self.caller, self.login = project, profile, claims.login
        return profile

    async def check_password(self, project_name: str) -> Profile:
        username, password = _basic(self.request.getHeader(b"authorization") or b"")
        project = await self.projects.get(project_name)
        profile = project.named(self.role, username) if project else None
        user = UserSettings(password_hash=profile.password_hash) if profile else None
        who = f"{project_name[:100]}/{self.role}/{username[:100]}"
        if not await self.throttle.check(self.peer, who, user, [password]) or profile is None:
            raise Unauthorized("wrong project, name or password")
        return profile

    # A request is a client of the core for as long as it takes.

    @contextmanager
    def session(self, tenant: Tenant, profile: Profile) -> Iterator[Session]:
        session = tenant.admit(profile.username, EVERY_RIGHT, self)
        try:
            yield session
        finally:
            session.close()

    def set_reading(self, reading: bool) -> None:
        """Its connection takes no other request until this one is answered."""

    def dismiss(self, error: ProxyError) -> None:
        """It ends by itself, as soon as it has its answer."""


def revoked() -> Problem:
    return Problem(401, "token_revoked", "the login was closed, or its profile removed")


async def admit(
    projects: Projects, throttle: LoginThrottle, request: Any, route: Route, path: Mapping[str, str]
) -> Call:
    role: Role = "senders" if route.path.startswith("/api/senders") else "receivers"
    peer, body = peer_name(request.transport), request.content.getvalue()
    call = Call(request, projects, throttle, role, peer, body)
    if route.access in (None, BASIC):
        return call
    token = bearer_token(request)
    if token is None and route.access == STREAM and b"accessToken" in request.args:
        token = request.args[b"accessToken"][-1].decode("latin-1")
    if token is None:
        raise Unauthorized("send a token, as `Authorization: Bearer TOKEN`")
    if "." not in token:  # so it is no JWT
        name = projects.directory.project_of(token)
        call._project = await projects.get(name) if name else None
        if call._project is None:
            raise Unauthorized("the token is wrong")
        if route.access not in (PROJECT, EITHER):
            raise Forbidden(f"this needs a token from /api/{role}/connect, not the project's")
    elif route.access == LOGIN:
        await call.identify(token, "access", "refresh")
    else:
        profile = await call.identify(token, "access")
        if route.access == PROJECT:
            raise Forbidden("this needs the project's token")
        if profile.id != path["id"]:
            raise Forbidden("this token is another profile's")
    return call


def _basic(authorization: bytes) -> tuple[str, str]:
    scheme, _, encoded = authorization.partition(b" ")
    try:
        username, colon, password = binascii.a2b_base64(encoded).decode().partition(":")
    except ValueError:
        colon = ""
    if scheme.lower() != b"basic" or not colon:
        raise Unauthorized("send the name and password as `Authorization: Basic`, in UTF-8")
    return username, password
