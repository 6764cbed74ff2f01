"""The JWTs of senders and receivers. Every proxy that shares the control store can read them."""

import hmac
import math
import time
from functools import lru_cache
from typing import Literal, NamedTuple

import jwt

from proxy.config.http import HttpSettings
from proxy.core.errors import Unauthorized
from proxy.frontends.http.models import Profile, Tokens
from proxy.web import Problem

Use = Literal["access", "refresh"]
_ALGORITHM = "HS256"
_REMEMBERED = 4096


class Claims(NamedTuple):
    project: str
    profile: str
    login: str
    """The same through every refresh, so that closing revokes them all."""
    expires: int


class Mint:
    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"http tokens", "sha256")
        self._verified = lru_cache(_REMEMBERED)(self._verify)

    def issue(self, profile: Profile, login: str, settings: HttpSettings) -> Tokens:
        def sign(use: Use, seconds: int) -> str:
            claims = {"sub": profile.id, "project": profile.project, "sid": login, "aud": use}
            return jwt.encode(
                claims | {"exp": math.ceil(time.time()) + seconds}, self._key, _ALGORITHM
            )

        return Tokens(
            id=profile.id,
            access_token=sign("access", settings.access_token_seconds),
            refresh_token=sign("refresh", settings.refresh_token_seconds),
            expires_in=settings.access_token_seconds,
        )

    def read(self, token: str, *uses: Use) -> Claims:
        claims = self._verified(token, uses)
        if claims.expires <= time.time():
            raise Problem(401, "token_expired", "the token has expired")
        return claims

    def _verify(self, token: str, uses: tuple[Use, ...]) -> Claims:
        """All that does not change with time."""
        try:
            claims = jwt.decode(
                token, self._key, [_ALGORITHM], {"verify_exp": False}, audience=uses
            )
        except jwt.InvalidTokenError:
            raise Unauthorized(f"this is no valid {' or '.join(uses)} token") from None
        return Claims(claims["project"], claims["sub"], claims["sid"], claims["exp"])
