"""Planning, refusing, turning back and remembering a switch."""

import pika

from tests.brokers.base import free_port
from tests.support.proxy import wait_until
from tests.switch.operator import Operator
from tests.switch.traffic import Traffic

TWO_LOCAL = {"one": "embedded:", "two": "embedded:"}


def test_the_command_plans_switches_and_finishes(start_on):
    proxy = start_on("one", "two", urls=TWO_LOCAL)
    client = proxy.stomp()
    client.send_all("/queue/orders", [str(number) for number in range(137)])

    planned = proxy.command("switch", "main", "two", "--dry-run")
    assert planned.returncode == 0, planned.stderr
    assert "orders" in planned.stdout and "137" in planned.stdout
    assert Operator(proxy).status()["phase"] == "settled"

    assert proxy.command("switch", "main", "two").returncode == 0
    status = Operator(proxy).status()
    assert (status["phase"], status["backend"]) == ("linger", "two")
    assert [(q["name"], q["moved"], q["left"]) for q in status["queues"]] == [("orders", 137, 0)]

    assert proxy.command("switch", "main", "two", "--finish").returncode == 0
    assert Operator(proxy).status()["phase"] == "settled"


def test_what_would_be_left_behind_stops_it_unless_forced(start_on, backend_url):
    proxy = start_on("rabbitmq", "embedded")
    operator, client, prefix = Operator(proxy), proxy.stomp(), proxy.prefix()
    client.send("/queue/shared", "x")
    with pika.BlockingConnection(pika.URLParameters(backend_url("rabbitmq"))) as connection:
        channel = connection.channel()
        channel.basic_consume(prefix + "shared", lambda *_: None)
        channel.exchange_declare(prefix + "theirs", "fanout")
        client.send("/exchange/theirs", "x")

        plan = operator.do("/plan", backend="embedded")
        consumer, exchange = plan["obstacles"]
        assert "shared" in consumer and "theirs" in exchange
        assert "cannot list" in plan["warnings"][0]
        assert "native consumer" in operator.ask(backend="embedded").json()["detail"]
        operator.flip("embedded", force=True)
        channel.exchange_delete(prefix + "theirs")


def test_refused_switches_leave_traffic_alone(start_on):
    urls = TWO_LOCAL | {"three": "embedded:", "dead": f"amqp://127.0.0.1:{free_port()}"}
    proxy = start_on(*urls, urls=urls)
    operator = Operator(proxy)

    def refusal(path="", by=operator, **body):
        answer = by.ask(path, **body)
        assert answer.headers["content-type"] == "application/problem+json"
        return answer.status_code, answer.json()["detail"]

    with Traffic(proxy, proxy) as traffic:
        status, reason = refusal(backend="dead")
        assert status == 503 and "unreachable" in reason
        assert refusal(backend="one") == (409, "the tenant is on one already")
        assert refusal(backend="nowhere")[0] == 404
        assert refusal(by=Operator(proxy, "nobody"), backend="two")[0] == 404
        assert refusal("/finish")[0] == refusal("/abort")[0] == 409
        operator.flip("two")
        status, reason = refusal(backend="three")
        assert status == 409 and "under way" in reason
        assert "switch back" in refusal("/abort")[1]
        traffic.flow()
        traffic.check()


def test_turning_back_in_mid_move_keeps_the_order(start_on, private_broker):
    hub = private_broker("zeromq")
    proxy = start_on("embedded", "hub", urls={"hub": hub.url})
    operator, client = Operator(proxy), proxy.stomp()
    backlog = [f"{number:0500}" for number in range(40_000)]
    client.send_all("/queue/long", backlog)
    with Traffic(proxy, proxy) as traffic:
        operator.do(backend="hub")
        wait_until(lambda: operator.status()["phase"] != "prepare")
        operator.do(backend="embedded")
        operator.flipped("embedded")
        operator.finish()
        traffic.flow()
        traffic.check()
    client.subscribe("/queue/long")
    client.send("/queue/long", "end")
    assert client.texts_until("end") == backlog


def test_a_switched_tenant_stays_switched_and_the_file_starts_a_switch(start_on):
    proxy = start_on("one", "two", "three", urls=TWO_LOCAL | {"three": "embedded:"})
    operator = Operator(proxy)
    proxy.stomp().send("/queue/q", "kept")
    operator.switch("two")
    proxy.restart()
    assert operator.status()["backend"] == "two"

    proxy.config["tenants"]["main"]["backend"] = "three"
    proxy.write_config()
    proxy.restart()
    operator.flipped("three")
    client = proxy.stomp()
    client.subscribe("/queue/q")
    assert client.message().text == "kept"
