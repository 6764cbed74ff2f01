"""Reads are cut short only where another tenant would gain by it."""

import pytest

from proxy.frontends import fairness
from proxy.net.outlet import READ_BYTES

FLOOD = 50_000_000


@pytest.mark.parametrize(
    ("traffic", "unfinished", "expected"),
    [
        ({"loud": FLOOD}, 0, READ_BYTES),
        ({"loud": 100}, 0, READ_BYTES),
        ({"loud": FLOOD}, 50_000, 4 * READ_BYTES),
        ({"loud": FLOOD, "also loud": FLOOD}, 0, READ_BYTES),
        ({"loud": FLOOD, "only beating": 1}, 0, READ_BYTES),
        ({"loud": FLOOD, "quiet": 100}, 0, 4096),
        ({"loud": FLOOD, "quiet": 100}, 50_000, 50_000),
        ({"loud": FLOOD, "quiet": 100}, FLOOD, READ_BYTES),
    ],
)
def test_the_next_read_follows_the_last_period(monkeypatch, traffic, unfinished, expected):
    now, shares = 1, fairness.Fairness()
    monkeypatch.setattr(fairness.time, "monotonic", lambda: now)
    for tenant, size in traffic.items():
        shares.next_read(tenant, size, 0, READ_BYTES)
    now += 1
    assert shares.next_read("loud", 100, unfinished, READ_BYTES) == expected
    now += 1
    assert shares.next_read("loud", 100, 0, 4096) == READ_BYTES


@pytest.mark.parametrize(("unfinished", "expected"), [(0, 4 * READ_BYTES), (300, READ_BYTES)])
def test_reads_stay_long_until_a_small_frame_is_seen(unfinished, expected):
    assert fairness.Fairness().next_read("one", FLOOD, unfinished, 4 * READ_BYTES) == expected
