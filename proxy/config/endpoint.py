"""What a Twisted endpoint description says about where a listener can be reached."""

import ipaddress
import re
from typing import NamedTuple

_PART = re.compile(r"(?:\\.|[^:\\])+")
_EVERYWHERE = {"tcp": "0.0.0.0", "ssl": "0.0.0.0", "tcp6": "::"}


class Endpoint(NamedTuple):
    kind: str
    interface: str | None
    """None, like the port, for a kind that is not plain TCP."""
    port: int | None

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can connect. When in doubt, no."""
        if self.interface is None:
            return self.kind == "unix"
        return is_loopback(self.interface)

    @property
    def host(self) -> str | None:
        """Where a client on this machine connects."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.interface or "", self.interface)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_endpoint(description: str) -> Endpoint:
    parts = [re.sub(r"\\(.)", r"\1", part) for part in _PART.findall(description)]
    kind, *arguments = parts or [""]
    if kind not in _EVERYWHERE:
        return Endpoint(kind, None, None)
    named = dict(part.split("=", 1) for part in arguments if "=" in part)
    port = named.get("port") or next(iter(arguments), "")
    if not (port.isdecimal() and int(port) < 65536):
        raise ValueError(f'expected a port up to 65535, as in "{kind}:61613:interface=127.0.0.1"')
    return Endpoint(kind, named.get("interface") or _EVERYWHERE[kind], int(port))
