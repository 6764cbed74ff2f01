import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from proxy.core.address import queue_address, temporary_name, topic_address
from proxy.core.errors import Invalid, Locked, OverLimit
from proxy.core.topology import QueueSpec
from tests.backends.driver import numbered, numbers
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor

MIB = 1024 * 1024
HERE = Path(__file__).parent


@pytest.fixture
def embedded(make_driver):
    """Opens the one tenant's file, with the smallest memory budget."""

    def open_backend(tenant="shop", quota=lambda: None, **options):
        options = {"memory_bytes": MIB, **options}
        return make_driver("embedded:", tenant=tenant, disk_limit=quota, options=options).connect()

    return open_backend


@pytest.fixture
def file(tmp_path):
    return tmp_path / "embedded" / "test" / "shop.sqlite"


@contextmanager
def scene(folder, *arguments, **environment):
    command = [sys.executable, "-m", "tests.backends.embedded_process", folder, *arguments]
    options = {"cwd": HERE.parent.parent, "env": os.environ | environment, "text": True}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, *arguments, **environment):
    with scene(folder, *arguments, **environment) as process:
        output = process.communicate()[0]
    assert process.returncode == 0
    return output


def disk_use(file):
    return sum(each.stat().st_size for each in file.parent.iterdir())


def test_a_crash_keeps_what_was_confirmed_and_flags_what_may_be_a_repeat(embedded, tmp_path):
    with scene(tmp_path, "stream") as process:
        lines = [process.stdout.readline() for _ in range(100)]
        process.kill()
        confirmed = int([*lines, *process.stdout][-1])
    driver = embedded()
    got = driver.consume("jobs", 65_535).rest()
    assert len(got) >= confirmed - 5
    assert numbers(got) == list(range(5, 5 + len(got)))
    assert [each.attempts for each in got[:10]] == [1] * 10
    assert {each.attempts for each in got[80:]} == {0}
    assert [each.attempts for each in driver.consume("untouched").rest()] == [0] * 5


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)
def test_a_message_is_synced_before_it_is_confirmed_and_settling_is_not(tmp_path):
    shim = tmp_path / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, HERE / "sync_shim.c", "-ldl"], check=True)
    events = output_of(tmp_path, "confirm", LD_PRELOAD=str(shim)).replace("\n", " ")
    assert re.match(r"(sending (written )+synced confirmed (written )*settled ){4}", events), events


@pytest.mark.parametrize(
    ("count", "queues", "batch", "header_bytes"),
    [(200_000, 1, 500, 8), (100_000, 500, 4, 8), (4000, 1, 10, 30_000)],
    ids=["one queue", "many queues", "large headers"],
)
def test_a_backlog_of_transient_messages_does_not_grow_the_process(
    tmp_path, count, queues, batch, header_bytes
):
    # In memory each would take over 90 MiB. The last has 30 MiB out on its feed.
    grown = int(output_of(tmp_path, "backlog", count, queues, batch, header_bytes))
    assert grown < (70 if header_bytes > 8 else 30)


def test_space_is_used_again(embedded, file):
    driver = embedded()
    jobs = driver.declare("jobs")
    for round_ in range(12):
        driver.send(numbered(jobs, range(80), 50_000))
        if round_ % 2:
            driver.call("delete_queue", "jobs")
        else:
            reader = driver.consume("jobs")
            reader.drain(80)
            reader.close()
    assert disk_use(file) < 20 * MIB  # of 46 MiB written


def test_a_reader_that_keeps_up_gets_the_very_objects_that_were_sent(embedded):
    driver = embedded()
    idle, jobs = driver.declare("idle"), driver.declare("jobs")
    driver.send(numbered(idle, range(100), 50_000))
    reader = driver.consume("jobs")
    for durable in (True, False) * 5:
        sent = driver.send(numbered(jobs, range(10), durable=durable))
        assert [each.message for each in reader.drain(10)] == sent


def test_a_clean_restart_keeps_attempts_exactly_and_drops_what_is_transient(embedded):
    driver = embedded()
    jobs, replies = driver.declare("jobs"), driver.declare(temporary_name())
    driver.declare("empty")
    driver.send(numbered(jobs, range(5)) + numbered(jobs, range(5, 99), 50_000, durable=False))
    driver.send(numbered(replies, range(99), 50_000))
    for window in (3, 1):
        reader = driver.consume("jobs", window)
        reader.take(window)
        reader.close()
    driver.close()
    driver = embedded()
    assert sorted(driver.call("list_queues")) == ["empty", "jobs"]
    assert driver.call("find_queue", replies.key) is None
    assert driver.call("find_queue", "jobs").depth == 5
    assert [each.attempts for each in driver.consume("jobs").rest()] == [2, 1, 1, 0, 0]


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_work_matches_a_plain_list(embedded, seed):
    """Competing feeds, settling out of order, spilling and restarts, all at once."""
    chance, driver = random.Random(seed), embedded()
    jobs = driver.declare("jobs")
    waiting, attempts, transient, out, windows = [], {}, set(), {}, {}

    def give_back(reader):
        for number in numbers(out.pop(reader)):
            attempts[number] += 1
            waiting.append(number)
        waiting.sort()

    for _ in range(300):
        action = chance.choices(["send", "open", "settle", "close", "restart"], [6, 4, 9, 3, 0.5])[
            0
        ]
        reader = chance.choice(list(out)) if out else None
        if action == "send":
            new = range(len(attempts), len(attempts) + chance.randint(1, 12))
            durable = chance.random() < 0.5
            driver.send(numbered(jobs, new, chance.choice([1, 40_000]), durable=durable))
            waiting += new
            attempts |= dict.fromkeys(new, 0)
            transient.update(() if durable else new)
        elif action == "open" and len(out) < 3:
            window = chance.randint(1, 20)
            reader = driver.consume("jobs", window)
            out[reader], windows[reader] = [], window
        elif action == "settle" and reader:
            some = chance.sample(out[reader], chance.randint(0, len(out[reader])))
            out[reader] = [each for each in out[reader] if each not in some]
            reader.settle(some)
        elif action == "close" and reader:
            reader.close()
            give_back(reader)
        elif action == "restart":
            driver.close()
            for reader in list(out):
                give_back(reader)
            waiting[:] = [number for number in waiting if number not in transient]
            driver.connect()
        room = sum(windows[reader] - len(out[reader]) for reader in out)
        arrived = []
        for reader in out:
            got = reader.rest()
            out[reader] += got
            arrived += got
        arrived.sort(key=lambda each: each.rank)
        assert numbers(arrived) == waiting[:room]
        assert [each.attempts for each in arrived] == [attempts[n] for n in waiting[:room]]
        del waiting[:room]
        assert driver.call("find_queue", "jobs").depth == len(waiting)


@pytest.mark.parametrize("durable", [True, False])
def test_the_quota_refuses_sends_until_readers_make_room(embedded, durable):
    driver = embedded(quota=lambda: 2 * MIB)
    jobs = driver.declare("jobs")
    for count in range(100):
        if bounces := driver.publish((jobs, numbered(jobs, [count], 50_000, durable=durable))):
            break
    assert isinstance(bounces[0].error, OverLimit)
    assert "disk quota of 2097152 bytes" in str(bounces[0].error)
    assert count >= 40
    reader = driver.consume("jobs", 3)
    assert numbers(reader.drain(count)) == list(range(count))
    assert reader.rest() == []
    driver.send(numbered(jobs, range(38), 50_000))


def test_the_quota_counts_what_an_earlier_process_stored(embedded):
    driver = embedded()
    jobs = driver.declare("jobs")
    driver.send(numbered(jobs, range(30), 50_000))
    driver.close()
    driver = embedded(quota=lambda: 2 * MIB)
    more = numbered(jobs, range(30), 50_000)
    assert len(driver.publish((jobs, more))) == 30
    driver.call("delete_queue", "jobs")
    driver.send(more)


@pytest.mark.parametrize(
    ("limit", "cause"),
    [({"quota": lambda: 100_000}, "quota"), ({"min_free_bytes": 2**62}, "the disk is full")],
)
def test_without_room_an_atomic_batch_reaches_nobody(embedded, limit, cause):
    driver = embedded(**limit)
    small, large, news = driver.declare("small"), driver.declare("large"), topic_address("news")
    readers = [driver.consume("small"), driver.consume("large"), driver.listen("news")]
    parcels = [
        (small, numbered(small, [1], durable=False)),
        (large, numbered(large, [2], 200_000)),
        (news, numbered(news, [3])),
    ]
    bounces = driver.publish(*parcels, atomic=True)
    assert numbers(bounces) == [1, 2, 3]
    assert all(cause in str(bounce.error) for bounce in bounces)
    assert [reader.rest() for reader in readers] == [[], [], []]
    assert numbers(driver.publish(*parcels)) == [2]
    assert [numbers(reader.rest()) for reader in readers] == [[1], [], [3]]


def test_failing_writes_refuse_sends_but_readers_drain_and_nothing_comes_back(embedded, tmp_path):
    assert "cannot write to the disk" in output_of(tmp_path, "failing_writes")
    assert numbers(embedded().consume("jobs").rest()) == [777]


def test_a_temporary_queue_expires_only_while_it_is_not_read(embedded):
    driver = embedded()
    read, unread = temporary_name(), temporary_name()
    driver.declare(read)
    reader = driver.consume(read)
    for name in (read, unread):
        driver.declare(name, QueueSpec(expires=20))
    wait_until(lambda: driver.call("find_queue", unread) is None)
    assert driver.call("find_queue", read) is not None
    reader.close()
    wait_until(lambda: driver.call("find_queue", read) is None)


def test_a_cancelled_send_does_not_block_its_queue(embedded):
    driver = embedded()
    jobs = driver.declare("jobs")

    def send_and_cancel():
        driver.backend.publish([(jobs, numbered(jobs, [1]))]).addErrback(lambda _: None).cancel()

    in_reactor(send_and_cancel)
    driver.send(numbered(jobs, [2]))
    assert numbers(driver.consume("jobs").rest()) == [1, 2]


def test_a_second_process_is_refused(embedded, tmp_path):
    with scene(tmp_path, "hold") as process:
        assert process.stdout.readline() == "open\n"
        with pytest.raises(Locked, match=r"shop\.sqlite is in use by another process"):
            embedded()
    embedded()


def test_a_newer_format_is_refused_and_left_alone(embedded, file):
    embedded().close()
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("PRAGMA user_version = 2")
    before = file.read_bytes()
    with pytest.raises(Invalid, match="has format 2"):
        embedded()
    assert file.read_bytes() == before


def test_a_file_of_another_kind_is_refused(embedded, file):
    file.parent.mkdir(parents=True)
    file.write_text("not a database, " * 100)
    with pytest.raises(Invalid, match=r"cannot open .*shop\.sqlite"):
        embedded()


def test_each_tenant_has_its_own_file_inside_the_folder(embedded, file, tmp_path):
    tenants = ["shop", "Shop", "../shop", "/", "%2f", "..", "a\0b", "é" * 200, "é" * 201]
    for tenant in tenants:
        embedded(tenant).close()
    files = list(tmp_path.rglob("*.sqlite"))
    assert {each.parent for each in files} == {file.parent}
    assert len({each.name.lower() for each in files}) == len(tenants)
    assert file.parent.stat().st_mode & 0o077 == 0


def test_closing_ends_the_thread(embedded):
    before = set(threading.enumerate())
    driver = embedded()
    driver.send(numbered(queue_address("jobs"), [1]))
    (writer,) = (each for each in set(threading.enumerate()) - before if "embedded" in each.name)
    driver.close()
    assert not writer.is_alive()


@pytest.mark.parametrize("url", ["embedded:/some/path", "embedded:?memory=1"])
def test_a_url_that_says_more_than_it_can_is_refused(make_driver, url):
    with pytest.raises(Invalid, match=r"data_dir|memory: unknown key"):
        make_driver(url)
