"""CURVE keys, read from ZeroMQ's certificate files."""

from pathlib import Path
from typing import TypeAlias

import zmq
import zmq.auth
from zmq.utils import z85

from proxy.core.errors import Invalid
from proxy.core.topology import Model

SocketOptions: TypeAlias = dict[int, int | bytes]

DOMAIN = "hub"
_KEY_BYTES = 32


class ClientOptions(Model):
    hub_key_file: Path | None = None
    """The hub's public certificate."""
    key_file: Path | None = None
    """This proxy's secret certificate."""

    def load(self, base: Path) -> SocketOptions:
        if self.hub_key_file is None and self.key_file is None:
            return {}
        if self.hub_key_file is None or self.key_file is None:
            raise Invalid("hub_key_file and key_file go together")
        hub_key, _ = _read(base / self.hub_key_file)
        return {zmq.CURVE_SERVERKEY: hub_key, **_key_pair(base / self.key_file)}


def server_options(key_file: Path) -> SocketOptions:
    return {zmq.CURVE_SERVER: 1, zmq.ZAP_DOMAIN: DOMAIN.encode(), **_key_pair(key_file)}


def _key_pair(file: Path) -> SocketOptions:
    public, secret = _read(file)
    if secret is None:
        raise Invalid(f"{file} holds no secret key; name the .key_secret file")
    return {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret}


def _read(file: Path) -> tuple[bytes, bytes | None]:
    try:
        keys = zmq.auth.load_certificate(file)
        if all(len(z85.decode(key)) == _KEY_BYTES for key in keys if key is not None):
            return keys
    except OSError as problem:
        raise Invalid(f"cannot read the key file: {problem}") from None
    except Exception:  # Each way of being damaged raises something else, some quoting the key.
        pass
    raise Invalid(f"{file} is not a ZeroMQ certificate")
