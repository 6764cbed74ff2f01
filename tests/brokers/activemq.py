"""ActiveMQ Classic and Artemis, each with a STOMP port and a port for JMS clients."""

from pathlib import Path
from urllib.parse import urlencode
from xml.sax.saxutils import escape

from .base import JavaBroker

LOGGER = "org.slf4j:slf4j-simple:2.0.17"

# The address settings are those that `artemis create` writes.
ARTEMIS_XML = """<configuration xmlns="urn:activemq">
  <core xmlns="urn:activemq:core">
    <security-enabled>false</security-enabled>
    <jmx-management-enabled>false</jmx-management-enabled>
    <journal-type>NIO</journal-type>
    <max-disk-usage>-1</max-disk-usage>
    <acceptors>{acceptors}</acceptors>
    <address-settings>
      <address-setting match="#">
        <dead-letter-address>DLQ</dead-letter-address>
        <expiry-address>ExpiryQueue</expiry-address>
        <auto-delete-queues>false</auto-delete-queues>
        <auto-delete-addresses>false</auto-delete-addresses>
      </address-setting>
    </address-settings>
    <addresses>
      <address name="DLQ"><anycast><queue name="DLQ"/></anycast></address>
      <address name="ExpiryQueue"><anycast><queue name="ExpiryQueue"/></anycast></address>
    </addresses>
  </core>
</configuration>"""


class _JmsBroker(JavaBroker):
    own_listeners: tuple[str, ...]

    def __init__(self, *, listeners=(), **options):
        """`listeners` are more connector or acceptor URIs, such as "stomp+ssl://127.0.0.1:$tls"."""
        super().__init__(**options)
        self.listeners = (*self.own_listeners, *listeners)


class ActiveMQ(_JmsBroker):
    """`settings` are options of the broker URI. The `jms` port speaks OpenWire."""

    name = "activemq"
    port_names = ("stomp", "jms")
    url_template = "activemq://127.0.0.1:$stomp"
    ready_line = "Broker is ready"
    own_listeners = ("stomp://127.0.0.1:$stomp", "tcp://127.0.0.1:$jms")
    artifacts = (
        "org.apache.activemq:activemq-broker:6.3.3",
        "org.apache.activemq:activemq-stomp:6.3.3",
        "org.apache.activemq:activemq-kahadb-store:6.3.3",
        "com.thoughtworks.xstream:xstream:1.4.21",  # as shipped; without it STOMP gets no advisory
        LOGGER,
    )

    def _launch(self):
        settings = {"useJmx": "false", "schedulerSupport": "true"} | self.settings
        options = urlencode({key: self._fill(value) for key, value in settings.items()})
        launcher = Path(__file__).with_name("ClassicBroker.java")
        self._spawn(self._java(launcher, f"broker:()?{options}", *map(self._fill, self.listeners)))


class Artemis(_JmsBroker):
    """`settings` are broker properties. The `jms` port speaks the core protocol.

    The `stomp` port is as Artemis ships it; on `stomp_prefixed`, /queue/ and /topic/ have meaning.
    """

    name = "artemis"
    port_names = ("stomp", "stomp_prefixed", "jms")
    url_template = "artemis://127.0.0.1:$stomp"
    ready_line = "AMQ221007"  # "Server is now active"
    own_listeners = (
        "tcp://127.0.0.1:$stomp?protocols=STOMP",
        "tcp://127.0.0.1:$stomp_prefixed?protocols=STOMP;anycastPrefix=/queue/;"
        "multicastPrefix=/topic/",
        "tcp://127.0.0.1:$jms?protocols=CORE",
    )
    artifacts = (
        "org.apache.artemis:artemis-server:2.57.0",
        "org.apache.artemis:artemis-stomp-protocol:2.57.0",
        "org.apache.artemis:artemis-jakarta-client:2.57.0",
        LOGGER,
    )

    def _configure(self):
        acceptors = "".join(
            f'<acceptor name="acceptor{number}">{escape(self._fill(uri))}</acceptor>'
            for number, uri in enumerate(self.listeners)
        )
        (self.folder / "etc").mkdir()
        (self.folder / "etc/broker.xml").write_text(ARTEMIS_XML.format(acceptors=acceptors))
        self._write_settings("broker.properties", {})

    def _launch(self):
        properties = f"-Dbroker.properties={self.folder}/broker.properties"
        # The audit log has a line for every message; the distribution turns it off too.
        no_audit = "-Dorg.slf4j.simpleLogger.log.org.apache.activemq.audit=off"
        main = "org.apache.activemq.artemis.core.server.embedded.Main"
        self._spawn(self._java(properties, no_audit, main, self.folder))
