"""What every control store does, and what a shared one does among several proxies."""

import random
import signal
import sqlite3
import stat
import subprocess
import sys
import time

import psycopg
import pytest

from proxy.core.clock import deferred, gather
from proxy.core.errors import Conflict, Invalid, Locked, OverLimit, Unavailable
from proxy.core.store import Change, Delayed
from proxy.store import create_store
from proxy.store.membership import DEAD_SECONDS
from proxy.store.received import Retention
from proxy.store.sql import DUE_BYTES, DUE_COUNT
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor

ODD = "a\0b'%s?\udc80é"


@pytest.fixture
def open_store(tmp_path):
    opened = []

    def open_store(url=None):
        opened.append(create_store(url, tmp_path / "data"))
        in_reactor(opened[-1].open)
        return opened[-1]

    yield open_store
    for store in opened:
        in_reactor(store.close)


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request):
    return None if request.param == "sqlite" else request.getfixturevalue("control_store")


def answering(value):
    async def answerer(question):
        if isinstance(value, Exception):
            raise value
        return [value, question]

    return answerer


def test_records_and_the_secret_outlive_a_restart(open_store, url):
    store = open_store(url)
    in_reactor(store.write, ODD, [Change("q", ODD, {"x": [ODD, 1]}), Change("q", "gone", 1)])
    in_reactor(store.write, ODD, [Change("q", "gone", None), Change("r", "", False)])
    in_reactor(store.write, "other", [Change("q", "a", None), Change("q", "a", 2)])
    in_reactor(store.close)
    again = open_store(url)
    assert again.secret == store.secret and again.proxy_id != store.proxy_id
    assert in_reactor(again.load, ODD) == [("q", ODD, {"x": [ODD, 1]}), ("r", "", False)]
    in_reactor(again.forget, ODD)
    assert in_reactor(again.load, ODD) == []
    assert in_reactor(again.load, "other") == [("q", "a", 2)]


def test_calls_take_effect_in_the_order_made(open_store, url):
    store = open_store(url)

    async def race():
        writes = [deferred(store.write("t", [Change("k", "n", n)])) for n in range(100)]
        loaded = await store.load("t")
        await gather(writes)
        return loaded

    assert in_reactor(race) == [("k", "n", 99)]


def test_delayed_messages_come_by_time_then_by_order_of_adding(open_store, url):
    store = open_store(url)
    items = [Delayed("z", 20, b"1"), Delayed("a", 20, b"2"), Delayed("m", 10, b"\0")]
    in_reactor(store.put_delayed, "t", [*items, Delayed("late", 15, b"")])
    in_reactor(store.put_delayed, "t", [Delayed("late", 30, b"moved")])
    assert in_reactor(store.due_delayed, "t", 9) == ([], 10)
    assert in_reactor(store.due_delayed, "t", 20) == ([items[2], *items[:2]], 30)
    assert in_reactor(store.due_delayed, "other", 99) == ([], None)
    in_reactor(store.remove_delayed, "t", ["z", "a", "m"])
    assert in_reactor(store.due_delayed, "t", 30) == ([("late", 30, b"moved")], None)
    assert in_reactor(store.count_delayed, "t") == 1


def test_a_batch_of_delayed_messages_is_bounded(open_store, url):
    store = open_store(url)
    in_reactor(store.put_delayed, "many", [Delayed(str(n), n, b"") for n in range(DUE_COUNT + 5)])
    batch, following = in_reactor(store.due_delayed, "many", 10**6)
    assert (len(batch), following) == (DUE_COUNT, DUE_COUNT)
    in_reactor(store.put_delayed, "big", [Delayed(n, 1, bytes(DUE_BYTES + 1)) for n in "ab"])
    batch, following = in_reactor(store.due_delayed, "big", 1)
    assert ([item.id for item in batch], following) == (["a"], 1)


def test_every_way_out_of_the_store_gives_back_its_share_of_the_quota(open_store, url):
    store = open_store(url)
    log, line = store.received, b"x" * 1000

    def append(receiver, now, count=1, quota=10_000):
        retention = Retention(log_bytes=2500, log_ms=50, kept_count=3, kept_ms=50, quota=quota)
        ids = [f"{now}.{n}" for n in range(count)]
        return in_reactor(log.append, receiver, "holder", ids, [line] * count, now, retention)

    def counted():
        query = "SELECT sum(bytes) FROM mqproxy_usage"
        return in_reactor(store._database.run, lambda sql: sql.execute(query).fetchone()[0])

    for receiver in "abc":
        in_reactor(log.claim, "t", receiver, "holder")
    for now in range(12):
        append("ab"[now % 2], now, count=1 + now % 3)
    assert 5000 < counted() <= 10_000
    with pytest.raises(OverLimit, match="yet to read"):
        append("c", 12, quota=1000)
    assert in_reactor(log.events_after, "b", 0).lines == [line] * 3  # never sent, so it stays
    append("b", 13)
    assert in_reactor(log.delete, "b", "13.0", 14)
    in_reactor(log.mark_sent, "b", "holder", 99)
    in_reactor(log.forget, "a")
    in_reactor(log.sweep, 99)
    in_reactor(store.put_delayed, "t", [Delayed("d", 1, line), Delayed("d", 1, line)], 1500)
    with pytest.raises(OverLimit):
        in_reactor(store.put_delayed, "t", [Delayed("e", 1, line)], 1500)
    in_reactor(store.put_delayed, "t", [Delayed("d", 2, line * 2)])
    in_reactor(store.remove_delayed, "t", ["d", "e"])
    assert counted() == 0


def test_names_from_clients_may_be_longer_than_an_index_can_hold(open_store, url):
    store, name = open_store(url), random.Random(0).randbytes(5000).hex()
    assert in_reactor(store.acquire, name)
    in_reactor(store.release, name)
    in_reactor(store.received.claim, "t", "receiver", "holder")
    retention = Retention(log_bytes=100, log_ms=50, kept_count=3, kept_ms=50, quota=None)
    in_reactor(store.received.append, "receiver", "holder", [name], [b"line"], 0, retention)
    assert in_reactor(store.received.find, "receiver", name, 1) == b"line"


def test_the_file_is_private_and_for_one_proxy(open_store, tmp_path):
    open_store()
    assert {stat.S_IMODE(f.stat().st_mode) for f in (tmp_path / "data").iterdir()} == {0o600}
    with pytest.raises(Locked, match="another mqproxy"):
        open_store()


def test_a_newer_format_is_refused(open_store, tmp_path):
    in_reactor(open_store().close)
    database = sqlite3.connect(tmp_path / "data" / "control.db", isolation_level=None)
    database.execute("UPDATE mqproxy_store SET format = 99")
    database.close()
    with pytest.raises(Invalid, match="format 99"):
        open_store()


def test_a_write_returns_once_the_other_proxies_have_heard(open_store, control_store):
    writer, other = open_store(control_store), open_store(control_store)
    own, heard = [], []
    in_reactor(writer.watch, "t", own.append)
    stop = in_reactor(other.watch, "t", heard.append)
    changes = [Change("q", ODD, "x" * 20_000), Change("q", "b", None)]
    in_reactor(writer.write, "t", changes)
    assert heard == changes
    in_reactor(writer.write, "elsewhere", changes)
    in_reactor(stop)
    in_reactor(writer.write, "t", changes)
    assert (own, heard) == ([], changes)


def test_proxies_that_write_one_record_at_once_end_up_agreeing(open_store, control_store):
    stores, beliefs = [open_store(control_store), open_store(control_store)], {}

    async def write(store):
        store.watch("t", lambda change: beliefs.update({store: change.value}))
        await store.write("t", [Change("k", "n", store.proxy_id)])
        beliefs[store] = store.proxy_id

    in_reactor(gather, map(write, stores))
    [record] = in_reactor(stores[0].load, "t")
    wait_until(lambda: set(beliefs.values()) == {record.value})


def test_a_question_reaches_every_proxy_that_answers(open_store, control_store):
    first, second, silent = (open_store(control_store) for _ in range(3))
    first.answer("s", answering("first"))
    second.answer("s", answering("second"))
    question = "é" * 20_000
    assert in_reactor(first.ask, "s", question) == [["first", question], ["second", question]]
    silent.answer("s", answering(Conflict("no")))
    with pytest.raises(Conflict, match="no"):
        in_reactor(first.ask, "s", None)


def test_a_lease_has_one_holder_until_released_or_closed(open_store, control_store):
    first, second = open_store(control_store), open_store(control_store)
    assert in_reactor(first.acquire, ODD) and in_reactor(first.acquire, ODD)
    in_reactor(second.release, ODD)
    assert not in_reactor(second.acquire, ODD)
    in_reactor(first.release, ODD)
    assert in_reactor(second.acquire, ODD)
    in_reactor(second.close)
    assert in_reactor(first.acquire, ODD)
    assert in_reactor(first.live_proxies) == {first.proxy_id}


HOLDER = """
import sys
from twisted.internet import defer, task
from proxy.store import create_store

async def hold(reactor):
    store = create_store(sys.argv[1], None)
    await store.open()
    store.watch("t", lambda change: print(change.value, flush=True))
    store.watch_standing(lambda good: print(good, flush=True))
    store.answer("s", lambda question: defer.succeed(print(question, flush=True)))
    print(await store.acquire("lease"), flush=True)
    await defer.Deferred()

task.react(hold)
"""


def test_a_frozen_proxy_is_given_up_within_seconds_and_knows_it(open_store, control_store):
    store = open_store(control_store)
    command = [sys.executable, "-c", HOLDER, control_store]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "True\n"
            holder.send_signal(signal.SIGSTOP)
            frozen = time.monotonic()
            assert not in_reactor(store.acquire, "lease")
            assert in_reactor(store.ask, "s", "stale") == []
            assert time.monotonic() - frozen < DEAD_SECONDS + 3
            assert in_reactor(store.acquire, "lease")
            in_reactor(store.write, "t", [Change("k", "n", "missed")])
            holder.send_signal(signal.SIGCONT)
            heard = [holder.stdout.readline().strip() for _ in range(3)]
            assert heard == ["False", "missed", "True"]
        finally:
            holder.kill()


def test_a_proxy_that_was_cut_off_catches_up_before_it_stands_again(open_store, control_store):
    writer, cut = open_store(control_store), open_store(control_store + "?application_name=cut")
    events = []
    in_reactor(writer.write, "t", [Change("k", "old", 1)])
    in_reactor(cut.watch, "t", events.append)
    in_reactor(cut.watch_standing, events.append)
    assert in_reactor(cut.acquire, "lease")
    with psycopg.connect(control_store, autocommit=True) as database:
        database.execute(
            """SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
            WHERE application_name = 'cut' AND datname = current_database()"""
        )
    in_reactor(writer.write, "t", [Change("k", "old", None)])
    wait_until(lambda: len(events) == 3)
    assert events == [False, ("k", "old", None), True]
    assert in_reactor(writer.acquire, "lease")


def test_the_store_survives_a_restart_of_the_database(open_store, private_broker):
    server = private_broker("postgresql")
    stores = [open_store(server.url), open_store(server.url)]
    in_reactor(stores[0].write, "t", [Change("k", "n", 1)])
    server.shut_down()
    wait_until(lambda: not any(store.in_good_standing() for store in stores))
    with pytest.raises(Unavailable):
        in_reactor(stores[0].load, "t")
    server.start()
    wait_until(lambda: all(store.in_good_standing() for store in stores))
    stores[1].answer("s", answering("back"))
    assert in_reactor(stores[0].ask, "s", 1) == [["back", 1]]
    assert in_reactor(stores[1].load, "t") == [("k", "n", 1)]
