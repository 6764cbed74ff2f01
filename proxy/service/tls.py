"""A listener's certificate, which can be replaced while it listens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL
from twisted.internet.interfaces import IOpenSSLServerConnectionCreator
from zope.interface import implementer

from proxy.config import ServerTls
from proxy.core.errors import Invalid


def load_context(tls: ServerTls) -> SSL.Context:
    context = SSL.Context(SSL.TLS_SERVER_METHOD)
    context.set_min_proto_version(SSL.TLS1_2_VERSION)
    context.set_options(SSL.OP_NO_COMPRESSION | SSL.OP_NO_RENEGOTIATION)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    context.set_session_id(b"mqproxy")
    with _reading("cert_file", tls.cert_file, "PEM certificate"):
        context.use_certificate_chain_file(str(tls.cert_file))
    key_file = tls.key_file or tls.cert_file
    with _reading("key_file", key_file, "unencrypted PEM key that fits the certificate") as pem:
        key: Any = load_pem_private_key(pem, password=None)
        context.use_privatekey(key)
        context.check_privatekey()
    if tls.client_ca_file:
        with _reading("client_ca_file", tls.client_ca_file, "PEM certificate"):
            context.load_verify_locations(str(tls.client_ca_file))
        required = SSL.VERIFY_FAIL_IF_NO_PEER_CERT if tls.require_client_cert else 0
        context.set_verify(SSL.VERIFY_PEER | required)
    return context


@contextmanager
def _reading(key: str, file: Path, wanted: str) -> Iterator[bytes]:
    try:
        yield file.read_bytes()
    except OSError as error:
        raise Invalid(f"tls.{key}: cannot read {file}: {error.strerror}") from None
    except (SSL.Error, TypeError, ValueError):
        raise Invalid(f"tls.{key}: {file} holds no {wanted}") from None


@implementer(IOpenSSLServerConnectionCreator)
class Certificate:
    def __init__(self, context: SSL.Context) -> None:
        self.context = context

    def serverConnectionForTLS(self, tlsProtocol: Any) -> SSL.Connection:
        return SSL.Connection(self.context, None)
