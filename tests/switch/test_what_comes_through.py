"""Everything that a tenant has, and that its clients are in the middle of, survives a switch."""

import pika
import pytest

from tests.support.proxy import wait_until
from tests.switch.operator import Operator
from tests.switch.traffic import Traffic

# Between them: into and out of a broker that routes, a log, and one with fixed prefetch.
pairs = pytest.mark.parametrize(
    ("source", "target"),
    [
        ("embedded", "rabbitmq"),
        ("rabbitmq", "kafka"),
        ("kafka", "activemq"),
        ("activemq", "embedded"),
    ],
)


@pairs
def test_work_in_hand_is_finished_on_the_other_side(start_on, source, target):
    proxy = start_on(source, target)
    client, worker, operator = proxy.stomp(), proxy.stomp(), Operator(proxy)
    worker.subscribe("/queue/jobs", ack="client-individual", prefetch_count=2)
    client.send_all("/queue/jobs", ["acked", "refused", "waiting"])
    acked, refused = worker.messages(2)
    client.request("BEGIN", transaction="open")
    client.send("/queue/jobs", "committed", transaction="open", wait=False)
    client.send("/queue/calls", "ping", reply_to="/temp-queue/r")

    operator.flip(target)

    assert "unacknowledged" in operator.ask("/finish").json()["detail"]
    worker.nack(refused)
    again = worker.message()
    assert (again.text, again["redelivered"]) == ("refused", "true")
    worker.ack(acked)
    worker.ack(again)
    operator.finish()
    client.request("COMMIT", transaction="open")
    assert worker.texts(2) == ["waiting", "committed"]
    responder = proxy.stomp()
    responder.subscribe("/queue/calls")
    responder.send(responder.message()["reply-to"], "pong")
    assert client.message().text == "pong"


@pairs
def test_exchanges_arguments_and_delays_come_along(start_on, source, target):
    proxy = start_on(
        source,
        target,
        exchanges={"orders": {"type": "topic"}},
        queues={"europe": {}, "last": {"max_length": 1}},
        bindings=[{"exchange": "orders", "destination": "europe", "key": "eu.#"}],
    )
    client, watcher = proxy.stomp(), proxy.stomp()
    watcher.subscribe("/exchange/orders/us.#")
    client.send("/exchange/orders/eu.de", "before")
    client.send("/queue/last", "old")
    client.send("/queue/later", "delayed", x_delay=1500)

    Operator(proxy).switch(target)

    client.send("/exchange/orders/eu.fr", "after")
    client.send("/exchange/orders/us.ny", "watched")
    client.send("/queue/last", "new")
    assert watcher.message().text == "watched"
    client.subscribe("/queue/europe")
    assert [(m.text, m["destination"]) for m in client.messages(2)] == [
        ("before", "/exchange/orders/eu.de"),
        ("after", "/exchange/orders/eu.fr"),
    ]
    for queue, expected in (("last", "new"), ("later", "delayed")):
        client.subscribe(f"/queue/{queue}")
        assert client.message().text == expected


def test_a_message_keeps_its_id_and_its_deadline(start_on):
    proxy = start_on("rabbitmq", "embedded", dialect="activemq")
    client, deadline = proxy.stomp(), 4_000_000_000_000
    client.send("/queue/q", "x", expires=deadline)
    client.subscribe("/queue/q", browser=True)
    before, _ = client.messages(2)
    Operator(proxy).switch("embedded")
    client.subscribe("/queue/q")
    after = client.message()
    assert (after["message-id"], after["expires"]) == (before["message-id"], str(deadline))


def test_native_programs_left_on_the_source_are_served_until_the_finish(start_on, backend_url):
    proxy = start_on("rabbitmq", "embedded")
    worker = proxy.stomp()
    worker.subscribe("/queue/calls")
    Operator(proxy).flip("embedded")
    with pika.BlockingConnection(pika.URLParameters(backend_url("rabbitmq"))) as connection:
        channel = connection.channel()
        replies = channel.queue_declare("", exclusive=True).method.queue
        channel.basic_publish(
            "", proxy.prefix() + "calls", b"ping", pika.BasicProperties(reply_to=replies)
        )
        worker.send(worker.message()["reply-to"], "pong")
        assert wait_until(lambda: channel.basic_get(replies, auto_ack=True)[2]) == b"pong"


def test_amqp_and_websocket_clients_stay_connected(start_on):
    proxy = start_on("embedded", "rabbitmq", "kafka", listeners=("stomp", "amqp", "http"))
    operator, received, sent = Operator(proxy), [], []
    parameters = pika.ConnectionParameters("127.0.0.1", proxy.ports["amqp"])
    with (
        pika.BlockingConnection(parameters) as connection,
        Traffic(proxy, proxy, websocket=True) as traffic,
    ):
        channel = connection.channel()
        channel.confirm_delivery()
        channel.queue_declare("amqp", durable=True)

        def on_message(channel, method, _, body):
            received.append(body)
            channel.basic_ack(method.delivery_tag)

        def exchange_until(done):
            sent.append(b"%d" % len(sent))
            channel.basic_publish("", "amqp", sent[-1])
            connection.process_data_events(0)
            return done()

        channel.basic_consume("amqp", on_message)
        for target in ("rabbitmq", "kafka", "embedded"):
            traffic.flow()
            operator.do(backend=target)
            wait_until(lambda: exchange_until(lambda: operator.status()["phase"] == "linger"))
            wait_until(lambda: exchange_until(lambda: operator.ask("/finish").is_success))
        wait_until(lambda: connection.process_data_events(0) or len(received) >= len(sent))
        traffic.check()
    assert received == sent
