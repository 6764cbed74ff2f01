"""Outgoing connections, with TLS that verifies the chain and the name."""

from pathlib import Path
from typing import Any, TypeVar

from cryptography import x509
from OpenSSL import SSL, crypto
from twisted.internet import endpoints, error, ssl
from twisted.internet.protocol import Protocol

from proxy.core.clock import reactor
from proxy.core.errors import Invalid, Unavailable
from proxy.core.topology import Model

P = TypeVar("P", bound=Protocol)

CONNECT_SECONDS = 10


class TlsOptions(Model):
    ca_file: Path | None = None
    """Trust these authorities instead of the system's."""
    cert_file: Path | None = None
    key_file: Path | None = None
    """Leave it out if `cert_file` holds the key too."""

    def for_host(self, host: str, base: Path) -> Any:
        try:
            roots = trust_root(base / self.ca_file) if self.ca_file else None
            identity = None
            if self.cert_file:
                files = (self.cert_file, self.key_file or self.cert_file)
                pem = b"\n".join((base / file).read_bytes() for file in files)
                identity = ssl.PrivateCertificate.loadPEM(pem)
        except (OSError, ValueError, crypto.Error, SSL.Error) as problem:
            raise Invalid(f"cannot load the TLS files: {problem}") from None
        return ssl.optionsForClientTLS(host, roots, identity)


def trust_root(file: Path) -> Any:
    authorities = x509.load_pem_x509_certificates(file.read_bytes())
    return ssl.trustRootFromCertificates(
        [ssl.Certificate(crypto.X509.from_cryptography(each)) for each in authorities]
    )


async def dial(host: str, port: int, protocol: P, tls: Any = None) -> P:
    """Connect. A bad certificate shows only afterwards, as the reason in `connectionLost`."""
    endpoint: Any = endpoints.HostnameEndpoint(reactor(), host, port, timeout=CONNECT_SECONDS)
    if tls is not None:
        endpoint = endpoints.wrapClientTLS(tls, endpoint)
    try:
        await endpoints.connectProtocol(endpoint, protocol)
    except (error.ConnectError, error.DNSLookupError, ValueError) as problem:
        raise Unavailable(f"cannot reach {host}:{port}: {problem}") from None
    return protocol
