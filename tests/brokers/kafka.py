"""Apache Kafka as a single KRaft node, or as a cluster."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .base import JavaBroker

CLUSTER_ID = "bXFwcm94eS10ZXN0cy0wMQ"
SETTINGS = {
    "process.roles": "broker,controller",
    "node.id": 1,
    "controller.quorum.voters": "1@127.0.0.1:$controller",
    "controller.listener.names": "CONTROLLER",
    "listeners": "PLAINTEXT://127.0.0.1:$kafka,CONTROLLER://127.0.0.1:$controller",
    "inter.broker.listener.name": "PLAINTEXT",
    "listener.security.protocol.map": (
        "CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,"
        "SASL_PLAINTEXT:SASL_PLAINTEXT,SASL_SSL:SASL_SSL"
    ),
    "log.dirs": "$folder/data",
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 1,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.num.partitions": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "share.coordinator.state.topic.replication.factor": 1,
    "share.coordinator.state.topic.min.isr": 1,
}


class Kafka(JavaBroker):
    """`settings` are lines of server.properties."""

    name = "kafka"
    port_names = ("kafka", "controller")
    url_template = "kafka://127.0.0.1:$kafka"
    ready_line = "Kafka Server started"
    artifacts = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")

    def _configure(self):
        self._write_settings("server.properties", SETTINGS)
        arguments = ["format", "--cluster-id", CLUSTER_ID, "--config", "server.properties"]
        self._run(self._java("-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", *arguments))

    def _launch(self):
        self._spawn(self._java("kafka.Kafka", "server.properties"))


class KafkaCluster(ExitStack):
    """Three nodes, of which any one may fail. `nodes` has them by id."""

    def __init__(self):
        super().__init__()
        quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
        self.nodes = {number: Kafka(java_options=quick_start) for number in (1, 2, 3)}
        voters = [f"{n}@127.0.0.1:{node.ports['controller']}" for n, node in self.nodes.items()]
        for number, node in self.nodes.items():
            node.settings = {
                "node.id": number,
                "controller.quorum.voters": ",".join(voters),
                "broker.heartbeat.interval.ms": 500,
                "broker.session.timeout.ms": 3000,
                "offsets.topic.replication.factor": 3,
                "transaction.state.log.replication.factor": 3,
                "transaction.state.log.min.isr": 2,
            }
        hosts = [node.url.removeprefix("kafka://") for node in self.nodes.values()]
        self.url = "kafka://" + ",".join(hosts)

    def __enter__(self):
        with ExitStack() as started:
            for node in self.nodes.values():
                started.callback(node.stop)
            with ThreadPoolExecutor() as threads:  # None is ready without a second one.
                list(threads.map(Kafka.start, self.nodes.values()))
            self.push(started.pop_all())
        return self
