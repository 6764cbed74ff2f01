"""A listener's certificate, which can be replaced while it listens."""

from typing import Any

from OpenSSL import SSL, crypto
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
    context.set_passwd_cb(lambda *_: b"")  # or OpenSSL would ask at the terminal
    steps = [
        ("cert_file", tls.cert_file, context.use_certificate_chain_file, "PEM certificate"),
        (
            "key_file",
            tls.key_file or tls.cert_file,
            context.use_privatekey_file,
            "unencrypted PEM key that fits the certificate",
        ),
        ("client_ca_file", tls.client_ca_file, context.load_verify_locations, "PEM certificate"),
    ]
    for key, file, load, wanted in steps:
        if file is not None:
            try:
                file.open().close()
                load(str(file))
                if key == "key_file":
                    context.check_privatekey()
            except OSError as error:
                raise Invalid(f"tls.{key}: cannot read {file}: {error.strerror}") from None
            except (SSL.Error, crypto.Error):
                raise Invalid(f"tls.{key}: {file} holds no {wanted}") from None
    if tls.client_ca_file:
        required = SSL.VERIFY_FAIL_IF_NO_PEER_CERT if tls.require_client_cert else 0
        context.set_verify(SSL.VERIFY_PEER | required)
    return context


@implementer(IOpenSSLServerConnectionCreator)
class Certificate:
    def __init__(self, context: SSL.Context) -> None:
        self.context = context

    def serverConnectionForTLS(self, tlsProtocol: Any) -> SSL.Connection:
        return SSL.Connection(self.context, None)
