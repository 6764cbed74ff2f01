"""Reply addresses of native callers, signed so that clients can answer them and forge none."""

import base64
import hmac

from proxy.core.address import REPLY, RESERVED_PREFIX, Address

SIGNED_PREFIX = RESERVED_PREFIX + "reply."


class NativeReplies:
    """Signs for one tenant on one backend.

    A native reply address may lie outside the tenant's prefix, so a client must not be able to
    name one freely. The signature also tells which backend the caller waits on during a switch.
    """

    def __init__(self, secret: bytes, tenant: str, backend: str) -> None:
        self._key = hmac.digest(secret, f"{tenant}\0{backend}".encode(), "sha256")

    def sign(self, native: str) -> Address:
        """The `reply_to` for a message whose caller gave this address in the broker's spelling."""
        raw = native.encode()
        token = base64.urlsafe_b64encode(self._signature(raw) + raw).rstrip(b"=")
        return Address(REPLY, SIGNED_PREFIX + token.decode())

    def verify(self, queue: str) -> str | None:
        """The native address in a name that `sign` made, or None for any other name."""
        if not queue.startswith(SIGNED_PREFIX):
            return None
        try:
            token = base64.urlsafe_b64decode(queue.removeprefix(SIGNED_PREFIX) + "==")
        except ValueError:
            return None
        signature, raw = token[:12], token[12:]
        return raw.decode() if hmac.compare_digest(signature, self._signature(raw)) else None

    def _signature(self, raw: bytes) -> bytes:
        return hmac.digest(self._key, raw, "sha256")[:12]
