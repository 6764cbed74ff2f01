"""The JWTs of senders and receivers. Every proxy that shares the control store can read them."""

import hmac
import math
import time
from typing import Literal, NamedTuple

import jwt

from proxy.config.http import HttpSettings
from proxy.core.errors import Unauthorized
from proxy.frontends.http.models import Profile, Tokens
from proxy.web import Problem

Use = Literal["access", "refresh"]
_ALGORITHM = "HS256"


class Claims(NamedTuple):
    project: str
    profile: str
    login: str
    """The same through every refresh, so that closing revokes them all."""


class Mint:
    def __init__(self, secret: bytes) -> None:
        self._key = hmac.digest(secret, b"http tokens", "sha256")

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
        try:
            claims = jwt.decode(token, self._key, [_ALGORITHM], audience=uses)
        except jwt.ExpiredSignatureError:
            raise Problem(401, "token_expired", "the token has expired") from None
        except jwt.InvalidTokenError:
            raise Unauthorized(f"this is no valid {' or '.join(uses)} token") from None
        return Claims(claims["project"], claims["sub"], claims["sid"])
