"""The load generator runs every row on real brokers, and notices what goes wrong."""

from functools import partial

import pytest

from benchmarks.clients.amqp import AmqpClient
from benchmarks.clients.stomp import StompClient
from benchmarks.clients.websocket import WebSocketClient
from benchmarks.comparisons import choose
from benchmarks.http import HTTP_ROWS, http_runner
from benchmarks.measure import compare, measure
from benchmarks.messages import Failure, InOrder, Shape, Stencil
from benchmarks.rows import ROWS

SHAPE = Shape(size=32)
FIRST, SECOND, THIRD = Stencil(SHAPE.body).copies(range(3))


@pytest.mark.parametrize(
    ("bodies", "fault"),
    [
        ([FIRST, THIRD], "2 overtook 1"),
        ([SECOND, FIRST], "1 overtook 0"),
        ([FIRST, SECOND, SECOND], "1 was repeated"),
        ([FIRST, SECOND[:20] + b"!" + SECOND[21:]], "damaged"),
        ([FIRST, SECOND[:10]], "damaged"),
    ],
)
def test_a_wrong_delivery_fails_the_row(bodies, fault):
    with pytest.raises(Failure, match=fault):
        InOrder(SHAPE).take(bodies)


@pytest.mark.parametrize(
    ("client", "port"),
    [(StompClient, "stomp"), (WebSocketClient, "web_stomp"), (AmqpClient, "amqp")],
)
def test_each_client_runs_each_kind_of_row(brokers, client, port):
    connect = partial(client, port=brokers.get("rabbitmq").ports[port])
    for row in ("durable", "fanout-50", "148KB", "rpc-64", "churn", "latency"):
        assert min(ROWS[row](connect, 0.02).values()) > 0


def test_ratios_are_against_the_best_peer_and_leave_out_the_warm_up():
    (comparison,) = choose(["stomp"], ["embedded"])
    rounds = [[1, 90, 60, 10], [999, 20, 20, 20], [999, 30, 30, 30], [999, 5, 5, 5]]
    runners = {
        target: lambda row, seconds, left=figures: dict.fromkeys(["/s", "p50 µs"], left.pop(0))
        for target, figures in zip(comparison.targets, rounds, strict=True)
    }
    medians, faults = measure("queue", runners, seconds=1, rounds=3)
    assert not faults
    assert [line["ratio"] for line in compare(comparison, "queue", medians)] == [60 / 30, 5 / 60]


def test_a_target_that_fails_gets_no_figure_and_no_ratio():
    def lose(row, seconds):
        raise Failure("lost")

    (comparison,) = choose(["amqp"], ["embedded"])
    proxy, peer = comparison.targets
    medians, faults = measure("queue", {proxy: lose, peer: lambda *_: {"/s": 1}}, 1, 1)
    (line,) = compare(comparison, "queue", medians)
    assert (faults, line["figures"], line["ratio"]) == ({proxy: "lost"}, {"rabbitmq": 1}, None)


def test_the_http_rows_run(tmp_path):
    with http_runner("embedded:", tmp_path) as run:
        for row in HTTP_ROWS:
            assert run(row, 0.02)["/s"] > 0
