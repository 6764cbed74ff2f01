"""Any client reaches any other, and can answer it, whatever their protocols and the backend."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support import stomp
from tests.support.http import succeeded
from tests.support.stomp import PATIENCE, unique
from tests.support.websocket import connect_websocket


class Received(NamedTuple):
    text: str
    colour: str
    reply_to: str | None


class StompParty:
    def __init__(self, client, name):
        self.client, self.caller = client(), client()
        self.client.subscribe(f"/queue/{name}")

    def send(self, queue, text, colour):
        self.client.send(f"/queue/{queue}", text, colour=colour)

    def receive(self):
        message = self.client.message()
        return Received(message.text, message.get("colour"), message.get("reply-to"))

    def call(self, queue, text):
        self.caller.send(f"/queue/{queue}", text, reply_to="/temp-queue/answers")
        return self.caller.message().text

    def answer(self, request, text):
        self.client.send(request.reply_to, text)


class AmqpParty:
    def __init__(self, channel, name):
        self.channel, self.caller = channel(), channel()
        self.channel.consume(self.channel.queue(name))
        self.caller.consume("amq.rabbitmq.reply-to")

    def send(self, queue, text, colour):
        self.channel.publish(queue, text, headers={"colour": colour})

    def receive(self):
        message = self.channel.event()
        properties = message.properties
        return Received(message.text, (properties.headers or {}).get("colour"), properties.reply_to)

    def call(self, queue, text):
        self.caller.publish(queue, text, reply_to="amq.rabbitmq.reply-to")
        return self.caller.event().text

    def answer(self, request, text):
        self.channel.publish(request.reply_to, text)


class HttpParty:
    def __init__(self, project, name):
        self.sender, self.stream = project.sender(queue=name), project.receiver(queue=name).stream()

    def send(self, queue, text, colour):
        self.sender.send(text, queue=queue, headers={"colour": colour})

    def receive(self):
        message = self.stream.message()
        return Received(message["data"], message["headers"].get("colour"), message.get("replyTo"))

    def call(self, queue, text):
        request = {"data": text, "queue": queue}
        return succeeded(self.sender.call("POST", "/send/request", json=request))["data"]

    def answer(self, request, text):
        self.sender.send(text, inReplyTo=request.reply_to)


def test_every_protocol_reaches_and_answers_every_other(proxy, make_project, dial):
    project = make_project(proxy)
    parties = {
        "stomp": StompParty(lambda: proxy.stomp(project.name), "stomp"),
        "websocket": StompParty(lambda: connect_websocket(proxy, project.name), "websocket"),
        "amqp": AmqpParty(
            lambda: dial(proxy.ports["amqp"]).connect(project.name).channel(), "amqp"
        ),
        "http": HttpParty(project, "http"),
    }
    with ThreadPoolExecutor() as threads:
        for (source, sender), (queue, receiver) in product(parties.items(), repeat=2):
            text = f"{source} → {queue}"
            sender.send(queue, text, "red: é")
            assert receiver.receive() == (text, "red: é", None)
            answer = threads.submit(sender.call, queue, f"{text}?")
            request = receiver.receive()
            assert request.text == f"{text}?"
            receiver.answer(request, f"{text}!")
            assert answer.result() == f"{text}!"
    succeeded(project.admin.delete(project.path, params={"force": True}))


def test_amqp_and_stomp_meet_on_topics_and_read_each_others_properties(proxy, dial):
    client, channel = proxy.stomp(), dial(proxy.ports["amqp"]).connect().channel()
    topic, queue = unique("t"), channel.private_queue()
    channel.bind(queue, "amq.topic", f"{topic}.stomp")
    channel.consume(queue)
    client.subscribe(f"/topic/{topic}.amqp")

    typed = {"n": 7, "list": [True]}
    channel.publish(f"{topic}.amqp", b"\xff", "amq.topic", priority=3, type="t", headers=typed)
    message = client.message()
    shown = [message[name] for name in ("priority", "type", "n", "list")]
    assert (message.body, shown) == (b"\xff", ["3", "t", "7", "[true]"])

    client.send(f"/topic/{topic}.stomp", "hi", correlation_id="c", persistent=True, n=7)
    message = channel.event()
    properties = message.properties
    assert (message.method.exchange, message.method.routing_key) == ("amq.topic", f"{topic}.stomp")
    assert (properties.correlation_id, properties.delivery_mode) == ("c", 2)
    assert properties.headers == {"n": "7"}


class Worker:
    """Knows nothing but the default exchange and the `reply_to` that it is given."""

    def __init__(self, channel):
        self.channel, self.queue = channel, channel.queue()
        channel.consume(self.queue)

    def answer(self):
        request = self.channel.event().properties
        self.channel.publish(request.reply_to, "pong", correlation_id=request.correlation_id)
        self.channel.sync()


@pytest.fixture
def hire(proxy, dial):
    return lambda host="/": Worker(dial(proxy.ports["amqp"]).connect(host).channel())


def test_an_amqp_worker_answers_wherever_a_stomp_caller_asks(proxy, hire):
    worker, name = hire(), unique()
    exchange = worker.channel.exchange(name=f"{name}/x").replace("/", "%2F")
    for reply_to in (f"/topic/{name}", f"/exchange/{exchange}/k", f"/queue/{name}"):
        caller, is_queue = proxy.stomp(), reply_to.startswith("/queue/")
        if not is_queue:
            caller.subscribe(reply_to)
        caller.send(f"/amq/queue/{worker.queue}", "ping", reply_to=reply_to)
        worker.answer()
        if is_queue:  # which only the answer has made
            caller.subscribe(reply_to)
        assert caller.message().text == "pong"

    for dialect in ("activemq", "artemis"):
        caller, worker = proxy.stomp(dialect), hire(dialect)
        caller.subscribe("/temp-queue/r")
        caller.send(f"/queue/{worker.queue}", "ping", reply_to="/temp-queue/r")
        worker.answer()
        assert caller.message().text == "pong"


@pytest.mark.parametrize("backend", ["rabbitmq"])
def test_an_amqp_worker_answers_a_native_rabbitmq_caller(proxy, hire, dial, backend_url):
    worker = hire()
    native = dial(urlsplit(backend_url("rabbitmq")).port).connect().channel()
    for reply_to in (native.private_queue(), "amq.rabbitmq.reply-to"):
        native.consume(reply_to)
        native.publish(proxy.prefix("rabbitmq") + worker.queue, reply_to=reply_to)
        worker.answer()
        assert native.event().text == "pong"


@pytest.mark.parametrize("backend", ["activemq"])
def test_an_amqp_worker_answers_a_native_activemq_caller(proxy, hire, backend_url):
    worker = hire()
    with stomp.Client(urlsplit(backend_url("activemq")).port).connect() as native:
        native.subscribe("/temp-queue/r")
        queue = proxy.prefix("rabbitmq") + worker.queue
        native.send(f"/queue/{queue}", "ping", reply_to="/temp-queue/r", correlation_id="7")
        worker.answer()
        answer = native.message()
    assert (answer.text, answer["correlation-id"]) == ("pong", "7")


@pytest.mark.parametrize("backend", ["kafka"])
def test_an_amqp_worker_answers_a_native_kafka_caller(proxy, hire, backend_url):
    worker, replies = hire(), unique("replies")
    settings = {"bootstrap.servers": urlsplit(backend_url("kafka")).netloc}
    admin, producer = AdminClient(settings), Producer(settings)
    admin.create_topics([NewTopic(replies, 1)])[replies].result()
    headers = {"kafka_replyTopic": replies, "kafka_correlationId": "7"}
    producer.produce(proxy.prefix("rabbitmq") + worker.queue, b"ping", headers=headers)
    producer.flush()
    worker.answer()
    with Consumer(settings | {"group.id": unique("g")}) as consumer:
        consumer.assign([TopicPartition(replies, 0, OFFSET_BEGINNING)])
        answer = consumer.poll(PATIENCE)
    assert (answer.value(), dict(answer.headers())["kafka_correlationId"]) == (b"pong", b"7")
