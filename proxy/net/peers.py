"""Who is at the other end of a connection."""

from typing import Any

from cryptography.x509 import NameOID


def peer_name(transport: Any) -> str:
    peer = transport.getPeer()
    return f"{peer.host}:{peer.port}" if hasattr(peer, "host") else "local"


def certified_name(transport: Any) -> str | None:
    """The common name in the peer's certificate, which a listener takes only if it verifies."""
    certificate = (
        transport.getPeerCertificate() if hasattr(transport, "getPeerCertificate") else None
    )
    if certificate is None:
        return None
    names = certificate.to_cryptography().subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    return str(names[0].value) if names else None
