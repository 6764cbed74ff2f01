"""The backend's options, and the librdkafka settings that follow from them and from the URL."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, StringConstraints, field_validator

from proxy.backends.urls import parse_url
from proxy.core.backend import BackendContext
from proxy.core.errors import Invalid
from proxy.core.settings import MIB
from proxy.core.topology import Name
from proxy.net.dial import TlsOptions

DEFAULT_PORT = 9092
TopicName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


class KafkaOptions(TlsOptions):
    tls: bool = False
    """Implied by any of the TLS files."""
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    partitions: PositiveInt = 1
    replication: PositiveInt | None = None
    """By default 3, or as many brokers as there are."""
    max_message_bytes: Annotated[int, Field(ge=MIB, le=90 * MIB)] = 17 * MIB
    fetch_wait_ms: Annotated[int, Field(ge=1, le=1000)] = 25
    """A newly opened queue has to wait out the fetch that is under way."""
    topics: dict[str, dict[Name, TopicName]] = {}
    """For each tenant, its topic names that stand for existing Kafka topics."""

    @field_validator("topics")
    @classmethod
    def _one_name_each(cls, tenants: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        if any(len(set(topics.values())) < len(topics) for topics in tenants.values()):
            raise ValueError("two of a tenant's names stand for the same Kafka topic")
        return tenants


def client_settings(context: BackendContext, options: KafkaOptions) -> dict[str, Any]:
    """What all of a tenant's librdkafka clients have in common."""
    url = parse_url(context.url, DEFAULT_PORT)
    if url.path:
        raise Invalid("url: expected kafka://host:port,host:port, with no path")
    files = {
        "ssl.ca.location": options.ca_file,
        "ssl.certificate.location": options.cert_file,
        "ssl.key.location": options.key_file or options.cert_file,
    }
    paths = {key: str(context.config_dir / file) for key, file in files.items() if file}
    transport = "ssl" if options.tls or paths else "plaintext"
    settings = {
        "bootstrap.servers": ",".join(
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}" for host, port in url.hosts
        ),
        "client.id": "mqproxy",
        "security.protocol": transport,
        "allow.auto.create.topics": False,
        "enable.metrics.push": False,
        "retry.backoff.ms": 10,
        "topic.metadata.propagation.max.ms": 2000,
        "log_level": 0,  # Errors come through callbacks; the log would go straight to stderr.
        **paths,
    }
    if url.username is not None:
        if not (url.username and url.password):
            raise Invalid("url: SASL needs both a user and a password")
        settings |= {
            "security.protocol": f"sasl_{transport}",
            "sasl.mechanism": options.sasl_mechanism,
            "sasl.username": url.username,
            "sasl.password": url.password,
        }
    return settings
