"""What changes behind a switch's back, or is refused in the middle of one, costs no message."""

import time
from concurrent.futures import ThreadPoolExecutor

import pika
import pytest

from tests.support.admin import Admin
from tests.support.proxy import wait_until
from tests.support.steps import EACH, drain, numbered, rest
from tests.switch.operator import Operator


@pytest.fixture
def native(backend_url):
    with pika.BlockingConnection(pika.URLParameters(backend_url("rabbitmq"))) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def test_a_binding_made_after_the_flip_comes_along_on_the_way_back(start_on):
    proxy = start_on("rabbitmq", "embedded")
    operator, client = Operator(proxy), proxy.stomp()
    client.send("/queue/q", "before")
    operator.flip("embedded")
    client.subscribe("/topic/t", {"x-queue-name": "q", "auto-delete": "false"})
    operator.flip("rabbitmq")
    client.send("/topic/t", "after")
    assert rest(client, "/queue/q") == ["before", "after"]


def test_a_refused_finish_leaves_the_sources_bindings_alone(start_on, native):
    proxy = start_on(
        "rabbitmq",
        "embedded",
        queues={"q": {}},
        exchanges={"x": {"type": "fanout"}},
        bindings=[{"exchange": "x", "destination": "q"}],
    )
    operator, worker = Operator(proxy), proxy.stomp()
    worker.send("/queue/q", "held")
    worker.subscribe("/queue/q", ack=EACH)
    worker.message()
    operator.flip("embedded")
    assert "unacknowledged" in operator.ask("/finish").text
    native.basic_publish(proxy.prefix() + "x", "", b"native", mandatory=True)
    assert worker.message().text == "native"


def test_a_queue_that_appears_on_the_source_after_the_flip_is_carried(start_on, native):
    proxy = start_on("rabbitmq", "embedded")
    operator, client = Operator(proxy), proxy.stomp()
    operator.flip("embedded")
    client.send("/queue/new", "proxied")
    wait_until(lambda: operator.status()["queues"])  # its mover finds nothing on the source
    client.send("/queue/other", "a round later")
    wait_until(lambda: len(operator.status()["queues"]) == 2)
    native.queue_declare(proxy.prefix() + "new", durable=True)
    native.basic_publish("", proxy.prefix() + "new", b"native")
    operator.finish()
    assert drain(client, "/queue/new") == ["proxied", "native"]


def test_a_durable_subscription_gets_a_native_message_from_the_source_once(start_on, native):
    proxy = start_on("rabbitmq", "kafka")
    operator, client = Operator(proxy), proxy.stomp()
    client.subscribe("/topic/t", {"x-queue-name": "q"})  # RabbitMQ routes; Kafka needs a bridge
    operator.flip("kafka")
    client.subscribe("/topic/u", {"x-queue-name": "other"})  # receipted once the bridge is up
    native.basic_publish(proxy.prefix() + "amq.topic", "t", b"native", mandatory=True)
    operator.finish()
    assert rest(client, "/queue/q") == ["native"]


@pytest.mark.parametrize(
    ("target", "tight"), [("kafka", {"max_message_bytes": 2**20}), ("embedded", {})]
)
def test_nothing_overtakes_a_message_that_the_target_refuses(start_on, target, tight):
    proxy = start_on(target, "zeromq", quotas={"disk_bytes": 2**20}, queues={"q": {}})
    operator, client, admin = Operator(proxy), proxy.stomp(), Admin(proxy)
    operator.switch("zeromq")  # a Kafka topic keeps the limit that it was made with
    roomy = proxy.config["backends"][target]
    proxy.config["backends"][target] = roomy | tight
    proxy.write_config()
    admin("POST", "/api/reload")
    sent = [*numbered(50), "large" * 300_000, *numbered(5000)[50:]]
    client.send_all("/queue/q", sent)
    operator.do(backend=target)

    def stuck():
        [queue] = operator.status()["queues"] or [{"problem": None}]
        return queue["problem"] and queue["moved"] >= 50 and queue

    assert wait_until(stuck)["moved"] == 50
    proxy.config["backends"][target] = roomy
    proxy.config["tenants"]["main"]["quotas"] = {}
    proxy.write_config()
    admin("POST", "/api/reload")
    operator.flipped(target)
    assert drain(client, "/queue/q") == sent


def test_nothing_overtakes_a_message_that_a_full_rabbitmq_queue_refuses(start_on, native):
    bounded = {"max_length_bytes": 1000, "overflow": "reject-publish"}
    proxy = start_on("rabbitmq", "embedded", queues={"q": bounded})
    operator, client = Operator(proxy), proxy.stomp()
    operator.switch("embedded")
    sent = ["a" * 600, "b" * 600, *numbered(10)]
    native.basic_publish("", proxy.prefix() + "q", sent[0])
    client.send_all("/queue/q", sent[1:])
    operator.do(backend="rabbitmq")
    wait_until(lambda: any(queue["problem"] for queue in operator.status()["queues"]))
    assert operator.status()["queues"][0]["moved"] == 0
    client.subscribe("/queue/q")
    assert client.texts(len(sent)) == sent


def test_order_holds_when_the_target_is_away_for_longer_than_a_send_waits(start_on, mortal_hub):
    proxy = start_on("embedded", "hub", urls={"hub": mortal_hub.url}, limits={"send_seconds": 5})
    operator, client = Operator(proxy), proxy.stomp()
    sent = [f"{number:0200}" for number in range(20_000)]
    client.send_all("/queue/q", sent)
    client.send("/queue/slow", "0")
    mortal_hub.die_in_a_move(operator)
    slow, until = ["0"], time.monotonic() + 6  # the first are overdue by then, and the last not

    def trickle():
        slow.append(str(len(slow)))
        client.send("/queue/slow", slow[-1])

    with ThreadPoolExecutor() as pool:
        wait_until(lambda: trickle() or time.monotonic() > until)
        back = pool.submit(mortal_hub.start)
        wait_until(lambda: trickle() or (back.done() and proxy.log.count("backend connected") > 2))
    operator.flipped("hub")
    assert list(dict.fromkeys(drain(client, "/queue/slow"))) == slow
