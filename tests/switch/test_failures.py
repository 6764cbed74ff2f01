"""The proxy or the target dies in the middle of a switch."""

from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.faults.relay import Relay
from tests.support.proxy import wait_until
from tests.switch.operator import Operator

MOVER_WINDOW = 4096
BACKLOG = [f"{number:0200}" for number in range(30_000)]


def assert_whole(proxy, sent, most_repeats):
    reader = proxy.stomp()
    reader.subscribe("/queue/q")
    reader.send("/queue/q", "end")
    received = reader.texts_until("end")
    assert list(dict.fromkeys(received)) == sent
    assert len(received) - len(sent) <= most_repeats


@pytest.mark.parametrize("phase", ["prepare", "move", "flip", "linger", "settled"])
def test_it_resumes_after_a_crash_in_any_phase(start_on, phase):
    proxy = start_on("embedded", "rabbitmq")
    operator, sent, env = Operator(proxy), BACKLOG[:3000], proxy.env
    proxy.stomp().send_all("/queue/q", sent[:-1])
    proxy.env = env | {
        "PYTHONPATH": str(Path(__file__).with_name("crash")),
        "CRASH_IN_PHASE": phase,
    }
    proxy.restart()
    with suppress(httpx.TransportError):
        operator.switch("rabbitmq")
    proxy.process.wait(10)

    proxy.env = env
    proxy.start()
    proxy.stomp().send("/queue/q", sent[-1])
    if phase != "settled":
        operator.flipped("rabbitmq")
        operator.finish()
    assert operator.status()["backend"] == "rabbitmq"
    assert_whole(proxy, sent, MOVER_WINDOW)


@pytest.mark.parametrize(("source", "target"), [("embedded", "rabbitmq"), ("rabbitmq", "embedded")])
def test_a_crash_in_mid_move_repeats_one_window_at_most(start_on, source, target):
    proxy = start_on(source, target)
    operator = Operator(proxy)
    proxy.stomp().send_all("/queue/q", BACKLOG)
    operator.do(backend=target)
    operator.wait_for_first_moves()
    proxy.restart()
    operator.flipped(target)
    assert_whole(proxy, BACKLOG, MOVER_WINDOW)


def test_order_holds_when_the_flip_is_slow_to_be_recorded(start_on):
    proxy = start_on("embedded", "zeromq")
    proxy.env |= {"PYTHONPATH": str(Path(__file__).with_name("slow_store"))}
    operator, client = Operator(proxy.restart()), proxy.stomp()
    client.send("/queue/q", "first")
    operator.do(backend="zeromq")
    wait_until(lambda: operator.status()["phase"] in ("flip", "linger"))
    # So many that a mover could not have carried them by the time that the last is sent.
    client.send_all("/queue/q", BACKLOG)
    operator.flipped("zeromq")
    assert_whole(proxy, ["first", *BACKLOG], 0)


def test_it_goes_on_when_the_target_comes_back(start_on, mortal_hub):
    proxy = start_on("rabbitmq", "hub", urls={"hub": mortal_hub.url})
    operator, client = Operator(proxy), proxy.stomp()
    client.send_all("/queue/q", BACKLOG)
    mortal_hub.die_in_a_move(operator)
    client.send("/queue/q", "while away")
    mortal_hub.start()
    operator.flipped("hub")
    assert_whole(proxy, [*BACKLOG, "while away"], MOVER_WINDOW)


def test_it_goes_on_from_the_source_when_the_target_is_lost(start_on, private_broker):
    hub = private_broker("zeromq", arguments=["--timeout", "1"])
    proxy = start_on("embedded", "hub", urls={"hub": hub.url})
    operator, client, worker = Operator(proxy), proxy.stomp(), proxy.stomp()
    worker.subscribe("/queue/live")
    client.send_all("/queue/q", BACKLOG[:100])
    operator.flip("hub")
    hub.kill()
    wait_until(lambda: operator.status()["problem"])
    client.send("/queue/live", "held", wait=False, receipt="held")

    assert operator.do("/abort") == {"backend": "hub", "queues": {"q": 100}}

    assert client.expect("RECEIPT")["receipt-id"] == "held"
    assert worker.message().text == "held"
    # What was stranded is not lost: a later switch finds it.
    hub.start()
    operator.switch("hub")
    assert_whole(proxy, BACKLOG[:100], 0)


def test_another_proxy_takes_over_from_a_leader_that_dies(start_on, control_store):
    leader, other = start_on("rabbitmq", "zeromq", control_store=control_store)
    operator, client = Operator(other), other.stomp()
    client.send_all("/queue/q", BACKLOG)
    operator.do(backend="zeromq")
    operator.wait_for_first_moves()
    leader.kill()
    client.send("/queue/q", "meanwhile")
    operator.flipped("zeromq")
    assert_whole(other, [*BACKLOG, "meanwhile"], MOVER_WINDOW)


def test_it_is_not_finished_while_the_source_deals_to_a_dead_connection(start_on, private_broker):
    hub = private_broker("zeromq", extra_ports=["relay"], arguments=["--timeout", "60"])
    with Relay(hub.ports["relay"], hub.ports["hub"]) as relay:
        url = f"zeromq://127.0.0.1:{hub.ports['relay']}"
        proxy = start_on("hub", "embedded", urls={"hub": url})
        operator, worker = Operator(proxy), proxy.stomp()
        worker.send("/queue/q", "held")
        worker.subscribe("/queue/q", ack="client")
        worker.message()
        operator.flip("embedded")
        with relay.half_open():
            wait_until(lambda: proxy.log.count("backend connected") == 3)
            assert "another reader" in operator.ask("/finish").text
        hub.restart()
        operator.finish()
    assert worker.message().text == "held"
