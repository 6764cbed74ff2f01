"""Each rule of the checker objects to a history that breaks it, and to no other."""

from dataclasses import replace

import pytest

from tests.faults.checker import check
from tests.faults.history import (
    CALLS,
    CONFIRMED,
    FAILED,
    JOBS,
    ORDERS,
    PREFETCH,
    REPLIES,
    UNKNOWN,
    Delivery,
    Drop,
    Fault,
    History,
    Send,
)


def sent(number, at=0, to=ORDERS, outcome=CONFIRMED):
    at += number / 1000
    return Send(str(number), "shop", "till", 1, to, number, at, outcome, answered=at + 1)


def got(number, at=10, source=ORDERS, **changes):
    delivery = Delivery(str(number), "shop", "packer", 2, source, number, at, True, at + 1)
    return replace(delivery, **changes)


def fault(at, kind="reset-link", tenant="shop", in_switch=False, ghost=False):
    return Fault(kind, "kafka", (tenant,), in_switch, ghost, at, at + 0.5)


def dropped(sends=False):
    return Drop("shop", "till", sends, opened=0, at=10, reason="closed")


def late(count):
    """That many messages are overtaken by one."""
    return [*map(sent, range(count + 1)), got(count), *map(got, range(count))]


CALL = [sent(1, to=CALLS), got(1, source=CALLS)]
TWICE = [sent(1), got(1), got(1, at=30)]
CASES = {
    "all is well": ([sent(1), sent(2), got(1), got(2)], None),
    "lost": ([sent(1), fault(0)], "lost"),
    "only held": ([sent(1), got(1, acknowledged=False)], "lost"),
    "unknown either way": ([sent(1, outcome=UNKNOWN), sent(2, outcome=UNKNOWN), got(2)], None),
    "invented": ([got(1)], "invented"),
    "damaged": ([sent(1), got(1, digest=0)], "damaged"),
    "other tenant": ([sent(1), got(1, tenant="bystander")], "crossed tenants"),
    "other queue": ([sent(1), got(1, source=JOBS)], "misrouted"),
    "refused": ([sent(1, outcome=FAILED), got(1)], "refused but delivered"),
    "right caller": ([*CALL, got(1, source=REPLIES, connection=1)], None),
    "wrong caller": ([*CALL, got(1, source=REPLIES, connection=3)], "wrong caller"),
    "overtaken": ([*late(1), fault(5)], "out of order"),
    "overtaken beside a dead connection": ([*late(1), fault(9, ghost=True)], None),
    "overtaken long after that": ([*late(1), fault(5, ghost=True)], "out of order"),
    "overtaken in a struck switch": ([*late(PREFETCH), fault(5, in_switch=True)], None),
    "too many overtaken": ([*late(PREFETCH + 1), fault(5, in_switch=True)], "out of order"),
    "repeat in calm": (TWICE, "repeated"),
    "repeat of an unconfirmed send": ([*TWICE, fault(0.2)], None),
    "repeat of an unsettled delivery": ([*TWICE, fault(10.2)], None),
    "repeat from a mover": ([*TWICE, fault(5, in_switch=True)], None),
    "repeat of what lay on the broker": ([*TWICE, fault(5)], "repeated"),
    "repeat of what was long settled": ([*TWICE, fault(20)], "repeated"),
    "repeat by another's fault": ([*TWICE, fault(10.2, tenant="bystander")], "repeated"),
    "two repeats for one fault": ([*TWICE, got(1, at=40), fault(10.2)], "repeated"),
    "dropped with the proxy": ([dropped(), fault(9, "kill-proxy")], None),
    "dropped with the broker": ([dropped(), fault(9, "kill-broker")], "disconnected"),
    "sender dropped by a full disk": ([dropped(sends=True), fault(9, "fill-disk")], None),
    "reader dropped by a full disk": ([dropped(), fault(9, "fill-disk")], "disconnected"),
}


@pytest.mark.parametrize(("events", "objection"), CASES.values(), ids=CASES)
def test_the_verdict(events, objection):
    def of(kind):
        return [each for each in events if isinstance(each, kind)]

    history = History({each.id: each for each in of(Send)}, of(Delivery), of(Drop), of(Fault))
    assert [violation.kind for violation in check(history)] == ([objection] if objection else [])


def test_a_leak_and_a_standstill_are_violations():
    history = History(
        stalls=["no traffic"],
        resources_before={"timers": 3, "sockets": 5},
        resources_after={"timers": 4, "sockets": 5},
    )
    assert check(history) == [("stuck", "no traffic"), ("leaked", "timers: 3 before, 4 after")]
