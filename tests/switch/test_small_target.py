"""Targets that are too small for the mover's transactions."""

from pathlib import Path

from tests.brokers import ActiveMQ, Kafka
from tests.support.steps import drain, refusal
from tests.switch.operator import Operator


class SmallActiveMQ(ActiveMQ):
    def _launch(self):
        launcher = Path(__file__).with_name("SmallClassicBroker.java")
        self._spawn(self._java(launcher, self._fill("stomp://127.0.0.1:$stomp")))


def test_a_backlog_moves_in_transactions_that_the_target_has_room_for(start_on):
    with SmallActiveMQ() as broker:
        proxy = start_on("embedded", "small", urls={"small": broker.url})
        client, sent = proxy.stomp(), [f"{number:0100000}" for number in range(400)]
        client.send_all("/queue/q", sent)
        Operator(proxy).switch("small")
        assert drain(client, "/queue/q") == sent


def test_a_kafka_with_too_few_brokers_for_transactions_says_so(start_on, start_proxy):
    setting = "transaction.state.log.replication.factor"
    with Kafka(settings={setting: 3}) as broker:
        elsewhere = start_on("embedded", "lone", urls={"lone": broker.url})
        answer = Operator(elsewhere).ask(backend="lone", force=True)
        assert answer.is_error and setting in answer.text
        assert Operator(elsewhere).status()["phase"] == "settled"

        there = start_proxy(url=broker.url)
        client = there.stomp()
        client.request("BEGIN", transaction="t")
        for body in ("one", "two"):
            client.send("/queue/q", body, transaction="t", wait=False)
        assert setting in refusal(client, "request", "COMMIT", transaction="t")
        client = there.stomp()
        client.send("/queue/q", "alone")
        assert drain(client, "/queue/q") == ["alone"]
