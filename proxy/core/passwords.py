"""Password hashes: argon2 for new ones, and RabbitMQ's own for imported users."""

import base64
import hashlib
import hmac

import argon2

from proxy.core.errors import Invalid

RABBITMQ_ALGORITHMS = ("sha256", "sha512", "md5")
_RABBITMQ_PREFIX = "rabbitmq-"
_RABBITMQ_SALT_BYTES = 4

# OWASP's profile. The library's default takes 64 MiB a login, too much for a crowd reconnecting.
_hasher = argon2.PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


def hash_password(password: str) -> str:
    """Slow on purpose: call it off the reactor thread."""
    return _hasher.hash(password)


def from_rabbitmq(algorithm: str, password_hash: str) -> str:
    """Our spelling of a hash in RabbitMQ's exported definitions."""
    return check_hash(f"{_RABBITMQ_PREFIX}{algorithm}:{password_hash}")


def verify(password: str, password_hash: str) -> bool:
    """Slow on purpose: call it off the reactor thread."""
    secret = password.encode(errors="surrogatepass")
    if password_hash.startswith(_RABBITMQ_PREFIX):
        algorithm, salt, digest = _rabbitmq_parts(password_hash)
        return hmac.compare_digest(hashlib.new(algorithm, salt + secret).digest(), digest)
    try:
        return _hasher.verify(password_hash, secret)
    except (argon2.exceptions.VerificationError, ValueError):
        return False


def check_hash(text: str) -> str:
    """Return the text if `verify` can read it, or raise `Invalid`."""
    try:
        if text.startswith(_RABBITMQ_PREFIX):
            _rabbitmq_parts(text)
        else:
            argon2.extract_parameters(text)
    except ValueError:
        raise Invalid("this is not a password hash; make one with `mqproxy passwd`") from None
    return text


def _rabbitmq_parts(text: str) -> tuple[str, bytes, bytes]:
    algorithm, _, encoded = text.removeprefix(_RABBITMQ_PREFIX).partition(":")
    raw = base64.b64decode(encoded, validate=True)
    salt, digest = raw[:_RABBITMQ_SALT_BYTES], raw[_RABBITMQ_SALT_BYTES:]
    if algorithm not in RABBITMQ_ALGORITHMS or len(digest) != hashlib.new(algorithm).digest_size:
        raise ValueError("not one of RabbitMQ's hashes")
    return algorithm, salt, digest
