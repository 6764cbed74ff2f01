"""The `[http]` table of the configuration."""

from typing import Annotated

from pydantic import Field, PositiveInt

from proxy.core.settings import MIB
from proxy.core.topology import Model

Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][a-z0-9+.-]*://[^/A-Z\s]+)$")]


class HttpSettings(Model):
    origins: list[Origin] = []
    """Sites whose pages may connect, such as `https://shop.example`. `*` is any."""
    access_token_seconds: PositiveInt = 15 * 60
    refresh_token_seconds: PositiveInt = 12 * 3600
    resume_bytes: PositiveInt = 32 * MIB
    """Of each receiver's latest events. It must exceed what the network can hold in flight."""
    resume_seconds: PositiveInt = 24 * 3600
    kept_messages: PositiveInt = 1_000_000
    """For each receiver. The oldest make way."""
