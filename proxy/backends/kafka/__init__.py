"""Apache Kafka, through confluent-kafka."""

from proxy.backends.kafka.backend import KafkaBackend
from proxy.core.backend import Backend, BackendContext


def create(context: BackendContext) -> Backend:
    return KafkaBackend(context)
