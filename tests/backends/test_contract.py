"""What `proxy.core.backend` promises, checked on every backend."""

import random

import pytest

from proxy.core.address import (
    NATIVE,
    REPLY,
    Address,
    queue_address,
    temporary_name,
    topic_address,
)
from proxy.core.clock import gather, now_ms
from proxy.core.errors import Invalid, NotFound, Unavailable
from proxy.core.message import GROUP, Typed
from proxy.core.topology import QueueSpec
from tests.backends.driver import message, numbered, numbers
from tests.support.reactor import in_reactor

TEMPORARY = QueueSpec(durable=False, expires=60_000)
ODD_NAMES = ["a.b", "a_b", "A.b", "a/b", "a b", "a:b::c", "a,b", "a.*", "a.>", "a.#", "a%2Fb"]
ODD_NAMES += ["app@ERP", "zamówienia-注文", "a?b=c", "a\\b", ".a..b.", "n" * 200]
HEADERS = [
    {},
    {"b": "2", "a": "1", "empty": "", "spaced": " x ", "line": "a\nb:c\\d\r", "注": "文"},
    {"dotted.name": "1", "with space": "2", "colon:name": "3", "long": "v" * 8000},
    {
        "content-type": "application/json",
        "content-encoding": "gzip",
        "correlation-id": "c-1",
        "amqp-message-id": "m-1",
        "app-id": "billing",
        "type": "order",
        "priority": "4",
        "timestamp": "1700000000",
        "persistent": "true",
        "expiration": "3600000",
        GROUP: "g",
    },
    {"priority": "high", "timestamp": "noon", "correlation-id": "c" * 300, "type": ""},
    {
        "int": -5,
        "long": 2**40,
        "float": 1.5,
        "bool": True,
        "bytes": b"\xff\x00",
        "none": None,
        "list": [1, "two", [3.0]],
        "table": {"a": {"b": False}},
        "short": Typed("s", 7),
        "decimal": Typed("D", [2, 314]),
        "time": Typed("T", 1_700_000_000),
        "latin": Typed("S", b"caf\xe9"),
    },
    # Brokers would act on these, refuse them or overwrite them.
    {"CC": "other", "BCC": ["other"], "user-id": "somebody", "amqp-header.type": "t"},
    {"AMQ_SCHEDULED_DELAY": "600000", "_AMQ_SCHED_DELIVERY": "9999999999999", "JMSXUserID": "u"},
    {"transaction": "t", "receipt": "r", "ack": "a", "subscription": "s", "redelivered": "true"},
    {"transformation": "jms-map-json", "destination-type": "MULTICAST", "x-delivery-count": "7"},
]


@pytest.fixture
def driver(make_driver, url):
    return make_driver(url).connect()


@pytest.fixture
def jobs(driver):
    return driver.declare("jobs")


def fields(sent):
    typed = {name: (type(value), value) for name, value in sent.headers.items()}
    kept = ("id", "destination", "body", "text", "durable", "expires", "reply_to")
    return {name: getattr(sent, name) for name in kept} | {"headers": typed}


def varied_messages(driver, to):
    replies = [
        queue_address("answers"),
        Address(REPLY, "answers"),
        Address(REPLY, driver.declare(temporary_name(), TEMPORARY).key),
        topic_address("answers.all"),
        Address("orders", "a key"),
    ]
    return [
        *(message(to, b"x", dict(headers)) for headers in HEADERS),
        *(message(to, b"x", reply_to=reply) for reply in replies),
        message(to, b""),
        message(to, b"", text=True),
        message(to, "żółć\n".encode(), text=True),
        message(to, b"not UTF-8: \xff", text=True),
        message(to, bytes(range(256))),
        message(to, b"x", durable=False),
        message(to, b"x", expires=now_ms() + 3_600_000),
    ]


class TestMessages:
    def test_every_field_comes_back_from_a_queue(self, driver, jobs):
        routed = [message(topic_address("a.b")), message(Address("orders", "eu"))]
        sent = varied_messages(driver, jobs) + routed
        expected = {each.id: fields(each) for each in sent}
        assert driver.publish((jobs, sent)) == []
        got = driver.consume("jobs").take(len(sent))
        assert {each.message.id: fields(each.message) for each in got} == expected
        assert [fields(each) for each in sent] == list(expected.values())

    def test_every_field_comes_back_from_a_topic(self, driver):
        listener = driver.listen("news.#")
        sent = driver.send(varied_messages(driver, topic_address("news.eu")))
        got = listener.take(len(sent))
        assert {each.id: fields(each) for each in got} == {each.id: fields(each) for each in sent}

    def test_large_bodies_keep_their_place_among_small_ones(self, driver, jobs):
        bodies = [random.Random(size).randbytes(size) for size in (1, 148_000, 2, 4 << 20, 3)]
        driver.send([message(jobs, body) for body in bodies])
        got = driver.consume("jobs").take(len(bodies))
        assert [hash(each.message.body) for each in got] == list(map(hash, bodies))

    def test_a_message_sent_to_two_queues_and_twice_to_one_arrives_each_time(self, driver, jobs):
        copies = driver.declare("copies")
        same = [message(topic_address("news"), b"1")]
        assert driver.publish((jobs, same), (copies, same)) == []
        assert driver.publish((jobs, same)) == []
        assert numbers(driver.consume("jobs").rest()) == [1, 1]
        assert numbers(driver.consume("copies").rest()) == [1]


class TestOrder:
    def test_batches_under_way_together_keep_the_order_of_the_calls(self, driver, jobs):
        other = driver.declare("other")
        reader = driver.consume("jobs", 100)

        def batch(n):
            some = range(n * 10, n * 10 + 10)
            parcels = [(to, numbered(to, some, durable=n % 3 == 0)) for to in (jobs, other)]
            return driver.backend.publish(parcels, atomic=n % 7 == 0)

        assert in_reactor(lambda: gather([batch(n) for n in range(50)])) == [[]] * 50
        assert numbers(reader.drain(500)) == list(range(500))
        assert numbers(driver.consume("other").take(500)) == list(range(500))

    def test_transient_and_durable_messages_keep_their_order(self, driver, jobs):
        driver.send([message(jobs, b"%d" % n, durable=n % 3 == 1) for n in range(30)])
        reader = driver.consume("jobs")
        got = reader.take(30)
        assert numbers(got) == list(range(30))
        assert [each.rank for each in got] == sorted(each.rank for each in got)
        assert {(each.feed, each.attempts) for each in got} == {(reader.feed, 0)}
        assert not reader.called_early


class TestFeeds:
    def test_the_window_holds_back_until_something_is_settled(self, driver, jobs):
        driver.send(numbered(jobs, range(10)))
        reader = driver.consume("jobs", 3)
        first = reader.rest()
        assert numbers(first) == [0, 1, 2]
        reader.settle([first[1]])
        assert numbers(reader.take(1)) == [3]
        assert reader.rest() == []

    def test_a_window_of_one_works_through_the_queue(self, driver, jobs):
        driver.send(numbered(jobs, range(20)))
        assert numbers(driver.consume("jobs", 1).drain(20)) == list(range(20))

    def test_widening_keeps_the_order_and_what_is_out(self, driver, jobs):
        driver.send(numbered(jobs, range(300)))
        reader = driver.consume("jobs", 2)
        got = reader.take(2)
        reader.set_window(50)
        got += reader.take(48)
        reader.set_window(65_535)
        got += reader.rest()
        assert numbers(got) == list(range(300))
        reader.settle(got)
        reader.close()
        assert driver.consume("jobs").rest() == []

    def test_a_widened_feed_is_still_one_reader(self, driver, jobs):
        driver.send(numbered(jobs, range(50)))
        reader = driver.consume("jobs", 1)
        reader.take(1)
        reader.set_window(50)
        reader.take(49)
        assert driver.call("find_queue", "jobs").consumers in (1, None)

    def test_a_narrowed_feed_keeps_delivering(self, driver, jobs):
        reader = driver.consume("jobs", 100)
        reader.set_window(2)
        driver.send(numbered(jobs, range(20)))
        assert numbers(reader.drain(20)) == list(range(20))

    def test_closing_gives_back_in_order_just_what_was_not_settled(self, driver, jobs):
        sent = driver.send(numbered(jobs, range(12)))
        reader = driver.consume("jobs", 8)
        got = reader.take(8)
        reader.settle([got[6], got[0]])
        reader.settle([got[3]])
        reader.close()
        again = driver.consume("jobs").rest()
        assert numbers(again) == [1, 2, 4, 5, 7, 8, 9, 10, 11]
        assert [each.message.id for each in again] == [sent[n].id for n in numbers(again)]
        assert all(each.attempts >= 1 for each in again[:5])

    def test_opening_and_closing_again_and_again_loses_nothing(self, driver, jobs):
        driver.send(numbered(jobs, range(3)))
        for _ in range(25):
            reader = driver.consume("jobs")
            assert numbers(reader.take(3)) == [0, 1, 2]
            reader.close()

    def test_a_rejected_message_is_gone(self, driver, jobs):
        driver.send(numbered(jobs, range(2)))
        reader = driver.consume("jobs")
        in_reactor(reader.feed.reject, reader.take(2)[:1])
        reader.close()
        assert numbers(driver.consume("jobs").rest()) == [1]

    def test_calls_on_a_closed_feed_do_nothing(self, driver, jobs):
        driver.send(numbered(jobs, [0]))
        old = driver.consume("jobs")
        stale = old.take(1)
        old.close()
        new = driver.consume("jobs")
        new.take(1)
        old.settle(stale)
        old.set_window(5)
        old.close()
        with pytest.raises(Unavailable):
            old.rest()
        new.close()
        assert numbers(driver.consume("jobs").rest()) == [0]
        assert old.items == driver.losses.items == []

    def test_catching_up_brings_everything_confirmed_before(self, driver, jobs):
        reader = driver.consume("jobs")
        assert reader.rest() == []

        async def publish_and_catch_up(some):
            await driver.backend.publish([(jobs, numbered(jobs, some, durable=some[0] % 40 == 0))])
            await reader.feed.catch_up()
            return numbers(reader.items)

        for end in range(20, 201, 20):
            assert in_reactor(publish_and_catch_up, range(end - 20, end)) == list(range(end))


class TestQueues:
    def test_a_queue_is_found_from_declaring_until_deleting(self, driver):
        assert driver.call("find_queue", "jobs") is None
        assert driver.call("find_queue", "jobs") is None
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, range(3)))
        driver.declare("jobs")
        assert driver.call("find_queue", "jobs").depth in (3, None)
        driver.call("delete_queue", "jobs")
        assert driver.call("find_queue", "jobs") is None
        driver.call("delete_queue", "jobs")
        assert driver.losses.items == []

    def test_a_queue_made_again_starts_empty(self, driver, jobs):
        driver.send(numbered(jobs, range(3)))
        reader = driver.consume("jobs")
        reader.drain(2)
        reader.close()
        driver.call("delete_queue", "jobs")
        driver.send(numbered(driver.declare("jobs"), [7]))
        assert numbers(driver.consume("jobs").rest()) == [7]

    def test_a_send_to_a_queue_that_has_gone_is_bounced_or_kept(self, driver, jobs):
        driver.call("delete_queue", "jobs")
        bounced = [bounce.message for bounce in driver.publish((jobs, numbered(jobs, [1])))]
        driver.declare("jobs")
        assert numbers(bounced + driver.consume("jobs").rest()) == [1]

    def test_odd_names_stay_apart_and_are_listed_as_given(self, driver):
        queues = [driver.declare(name) for name in ODD_NAMES]
        driver.declare(temporary_name(), TEMPORARY)
        assert driver.publish(*((to, numbered(to, [n])) for n, to in enumerate(queues))) == []
        readers = [driver.consume(name) for name in ODD_NAMES]
        for n, reader in enumerate(readers):
            got = reader.rest()
            assert (numbers(got), got[0].message.destination) == ([n], queues[n])
        listed = driver.call("list_queues")
        assert listed is None or sorted(listed) == sorted(ODD_NAMES)

    def test_the_longest_name_works_or_is_refused(self, driver):
        name = "é" * 127
        try:
            to = driver.declare(name)
        except Invalid:
            to = driver.declare("short")
        driver.send(numbered(to, [1]))
        assert numbers(driver.consume(to.key).take(1)) == [1]

    def test_a_temporary_queue_holds_messages_for_its_reader(self, driver):
        mine, other = (driver.declare(temporary_name(), TEMPORARY) for _ in range(2))
        reader = driver.consume(mine.key, 2)
        driver.consume(other.key)
        driver.send(numbered(other, [9]))
        driver.send(numbered(mine, range(5)))
        assert numbers(reader.drain(5)) == list(range(5))
        assert driver.call("find_queue", mine.key) is not None

    def test_a_late_reply_does_not_bring_a_temporary_queue_back(self, driver, jobs):
        gone = driver.declare(temporary_name(), TEMPORARY)
        driver.consume(gone.key).close()
        driver.call("delete_queue", gone.key)
        bounces = driver.publish((gone, numbered(gone, [1])), (jobs, numbered(jobs, [2])))
        assert all(bounce.address == gone for bounce in bounces)
        assert driver.call("find_queue", gone.key) is None
        assert numbers(driver.consume("jobs").rest()) == [2]

    def test_a_reply_to_a_native_caller_who_has_gone_harms_nothing(self, driver, jobs):
        nobody = Address(NATIVE, driver.context.prefix + "nobody")
        bounces = driver.publish((nobody, numbered(jobs, [1])), (jobs, numbered(jobs, [2])))
        assert all(bounce.address == nobody for bounce in bounces)
        assert numbers(driver.consume("jobs").rest()) == [2]
        assert driver.call("find_queue", "nobody") is None

    def test_an_atomic_batch_reaches_all_its_destinations(self, driver, jobs):
        targets = [jobs, driver.declare("other"), topic_address("news")]
        readers = [driver.consume("jobs"), driver.consume("other"), driver.listen("news")]
        assert driver.publish(*((to, numbered(to, range(3))) for to in targets), atomic=True) == []
        assert [numbers(reader.rest()) for reader in readers] == [[0, 1, 2]] * 3


class TestTopics:
    def test_overlapping_patterns_each_get_their_matches_once_and_in_order(self, driver):
        topics = ["a", "a.b", "a.b.c", "a.c", "b", "x.b.c", "a.b.x.c", "ab"]
        expected = {
            "a.b": [1],
            "a.*": [1, 3],
            "a.#": [0, 1, 2, 3, 6],
            "*": [0, 4, 7],
            "#": list(range(8)),
            "*.b.*": [2, 5],
            "a.#.c": [2, 3, 6],
            "#.b": [1, 4],
        }
        listeners = {pattern: driver.listen(pattern) for pattern in expected}
        for n, topic in enumerate(topics):
            driver.post(topic, [n, n + 100])
        for pattern, listener in listeners.items():
            got = numbers(listener.rest())
            assert sorted(got) == expected[pattern] + [n + 100 for n in expected[pattern]], pattern
            assert all(got.index(n) < got.index(n + 100) for n in expected[pattern])

    def test_a_listener_gets_just_what_is_published_while_it_listens(self, driver):
        for n in range(0, 15, 3):
            driver.post("news", [n])
            listener = driver.listen("news")
            driver.post("news", [n + 1])
            assert numbers(listener.rest()) == [n + 1]
            listener.close()
            driver.post("news", [n + 2])
            assert listener.items == []

    def test_a_long_stream_keeps_its_order(self, driver):
        listener = driver.listen("news")
        for first in range(0, 3000, 500):
            driver.post("news", range(first, first + 500))
        assert numbers(listener.rest()) == list(range(3000))

    def test_characters_that_brokers_treat_specially_are_plain_in_a_topic(self, driver):
        topics = ["a.>", "a.b", "a,b", "a/b", "a b", "a.b*", "注文"]
        listeners = [driver.listen(topic) for topic in topics]
        for n, topic in enumerate(topics):
            driver.post(topic, [n])
        got = [[each.destination.key for each in listener.rest()] for listener in listeners]
        assert got == [[topic] for topic in topics]

    def test_a_queue_and_a_topic_of_one_name_are_unrelated(self, driver, jobs):
        listener, reader = driver.listen("jobs"), driver.consume("jobs")
        driver.post("jobs", [1])
        driver.send(numbered(jobs, [2]))
        assert (numbers(listener.rest()), numbers(reader.rest())) == ([1], [2])


class TestTenants:
    @pytest.mark.parametrize("ending", [".", "_"])
    def test_tenants_see_nothing_of_each_other(self, make_driver, url, driver, ending):
        stem = driver.context.prefix[:-1]
        tenants = [
            make_driver(url, tenant=name, prefix=stem + name + ending).connect()
            for name in ("a", "b")
        ]
        listeners = [[tenant.listen(pattern) for pattern in ("#", "*")] for tenant in tenants]
        tenants[0].declare("private")
        for n, tenant in enumerate(tenants):
            tenant.send(numbered(tenant.declare("jobs"), [n]))
            tenant.post("news", [n])
        for n, tenant in enumerate(tenants):
            assert numbers(tenant.consume("jobs").rest()) == [n]
            assert [numbers(listener.rest()) for listener in listeners[n]] == [[n], [n]]
        assert tenants[1].call("find_queue", "private") is None
        assert tenants[1].call("list_queues") in (["jobs"], None)


class TestConnection:
    def test_a_later_backend_finds_what_was_not_settled(self, make_driver, url, driver):
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, range(6)))
        reader = driver.consume("jobs")
        got = reader.take(6)

        async def settle_and_close():
            reader.feed.settle([got[0], got[1], got[4]])
            await driver.backend.close()

        in_reactor(settle_and_close)
        later = make_driver(url, prefix=driver.context.prefix).connect()
        later.declare("jobs")
        assert numbers(later.consume("jobs").take(3)) == [2, 3, 5]
        assert driver.losses.items == []

    def test_calls_are_unavailable_before_connecting_and_after_closing(self, make_driver, url):
        driver, jobs = make_driver(url), queue_address("jobs")
        calls = [
            lambda: driver.publish((jobs, numbered(jobs, [1]))),
            lambda: driver.declare("jobs"),
            lambda: driver.consume("jobs"),
            lambda: driver.listen("news"),
            lambda: driver.call("find_queue", "jobs"),
            lambda: driver.call("delete_queue", "jobs"),
        ]
        for step in (lambda: None, lambda: driver.connect().close(), driver.close):
            step()
            for call in calls:
                with pytest.raises(Unavailable):
                    call()

    def test_reading_a_missing_queue_leaves_other_work_alone(self, driver, jobs):
        reader = driver.consume("jobs")
        try:
            driver.declared.add("missing")
            driver.consume("missing").close()
        except NotFound:
            assert driver.call("find_queue", "missing") is None
        driver.send(numbered(jobs, [1]))
        assert numbers(reader.take(1)) == [1]
        assert driver.losses.items == []
