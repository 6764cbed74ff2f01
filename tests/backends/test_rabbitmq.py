"""What is particular to RabbitMQ: native programs, its own routing, and its refusals."""

import queue
import secrets
import socketserver
import threading
from contextlib import suppress
from itertools import product

import amqp
import pytest
import trustme

from proxy.core.address import NATIVE, QUEUE, REPLY, Address, temporary_name, topic_address
from proxy.core.clock import gather, now_ms
from proxy.core.errors import Conflict, Invalid, NotFound, QueueFull, Unauthorized, Unavailable
from proxy.core.message import Typed, plain
from proxy.core.topology import Binding, ExchangeSpec, QueueSpec
from tests.backends.driver import PATIENCE_SECONDS, Reader, message, numbered, numbers
from tests.brokers import RabbitMQ
from tests.brokers.base import free_port
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor
from tests.support.stomp import unique


class Native:
    """A program that talks straight to the broker."""

    def __init__(self, broker):
        self.connection = amqp.Connection(f"127.0.0.1:{broker.ports['amqp']}")
        self.connection.connect()
        self.channel = self.connection.channel()
        self._inbox = queue.SimpleQueue()

    def send(self, key, body=b"", exchange="", headers=None, **properties):
        sent = amqp.Message(body, application_headers=headers, **properties)
        self.channel.basic_publish_confirm(sent, exchange, key)

    def consume(self, name):
        self.channel.basic_consume(name, no_ack=True, callback=self._inbox.put)

    def open_inbox(self, direct):
        name = "amq.rabbitmq.reply-to" if direct else self.channel.queue_declare(exclusive=True)[0]
        self.consume(name)
        return name

    def take(self):
        while self._inbox.empty():
            self.connection.drain_events(PATIENCE_SECONDS)
        return self._inbox.get()


@pytest.fixture
def rabbit(brokers):
    return brokers.get("rabbitmq")


@pytest.fixture
def native(rabbit):
    program = Native(rabbit)
    yield program
    program.connection.close()


@pytest.fixture
def driver(make_driver, rabbit):
    driver = make_driver(rabbit.url).connect()
    yield driver
    assert driver.losses.items == []


@pytest.fixture
def prefix(driver):
    return driver.context.prefix


@pytest.fixture
def jobs(driver):
    return driver.declare("jobs")


def exchanges(driver, method, *arguments):
    return in_reactor(getattr(driver.backend.exchanges, method), *arguments)


def route(driver, exchange, to, key="", kind="direct"):
    exchanges(driver, "declare", exchange, ExchangeSpec(type=kind, durable=False))
    exchanges(driver, "bind", Binding(exchange=exchange, destination=to.key, key=key))
    return Address(exchange, key)


def publish_together(driver, parcels):
    """One batch for each parcel, all under way at once."""
    results = in_reactor(lambda: gather([driver.backend.publish([each]) for each in parcels]))
    return [bounce for bounces in results for bounce in bounces]


class TestNativePrograms:
    def test_an_ordinary_message_lies_there_with_no_header_of_the_proxy(
        self, driver, jobs, native, prefix
    ):
        headers = {"persistent": "true", "content-type": "text/plain", "priority": "3", "n": 1}
        (sent,) = driver.send([message(jobs, b"hi", headers, reply_to=Address(REPLY, "answers"))])
        got = native.channel.basic_get(prefix + "jobs")
        assert got.body == b"hi"
        assert got.properties == {
            "application_headers": {"n": 1},
            "content_type": "text/plain",
            "delivery_mode": 2,
            "message_id": sent.id,
            "priority": 3,
            "reply_to": prefix + "answers",
        }

    def test_a_native_message_keeps_its_properties_and_its_id(self, driver, jobs, native, prefix):
        native.send(prefix + "jobs", b"hi", headers={"type": 1}, message_id="m", delivery_mode=1)
        for attempts in (0, 1):
            reader = driver.consume("jobs")
            (delivery,) = reader.take(1)
            got = delivery.message
            assert (got.id, got.is_native, got.durable) == ("m", True, False)
            assert (got.destination, delivery.attempts) == (jobs, attempts)
            assert got.headers == {
                "amqp-message-id": "m",
                "persistent": "false",
                "amqp-header.type": 1,
            }
            reader.close()

    def test_odd_native_messages_do_not_stop_the_queue(self, driver, jobs, native, prefix):
        deep = {}
        for _ in range(40):
            deep = {"a": deep}
        marks = ["id", "flags", "destination", "reply-to", "expires", "headers"]
        odd = [{"deep": deep}, {"x-death": [1, {"exchange": ""}]}, {"x-delivery-count": "many"}]
        odd += [{f"mqproxy-{name}": value for name in marks} for value in (5, "[", None, [1])]
        for n, headers in enumerate(odd):
            native.send(prefix + "jobs", b"%d" % n, "", headers, reply_to="r", expiration="60000")
        native.send(prefix + "jobs", b"%d" % len(odd), correlation_id=b"\xff")
        got = driver.consume("jobs").take(len(odd) + 1)
        assert numbers(got) == list(range(len(odd) + 1))
        assert len({each.message.id for each in got}) == len(got)
        assert got[-1].message.headers == {"correlation-id": Typed("S", b"\xff")}

    def test_a_native_callers_address_survives_being_passed_on(self, driver, jobs, native, prefix):
        inbox = native.open_inbox(direct=False)
        native.send(prefix + "jobs", b"?", reply_to=inbox)
        request = driver.consume("jobs").take(1)[0].message
        driver.send([request.changed(destination=driver.declare("next"))])
        assert driver.consume("next").take(1)[0].message.reply_to == request.reply_to
        caller = Address(NATIVE, driver.replies.verify(request.reply_to.key))
        assert driver.publish((caller, [message(request.reply_to, b"!")])) == []
        assert native.take().body == b"!"

    def test_topics_are_amq_topic_without_a_prefix(self, make_driver, rabbit, native):
        driver, topic = make_driver(rabbit.url, prefix="").connect(), secrets.token_hex(8)
        inbox = native.channel.queue_declare(exclusive=True).queue
        native.channel.queue_bind(inbox, "amq.topic", topic + ".out")
        native.consume(inbox)
        listener = driver.listen(topic + ".*")
        driver.post(topic + ".out", [1])
        native.send(topic + ".in", b"2", "amq.topic")
        assert native.take().body == b"1"
        assert numbers(listener.take(2)) == [1, 2]

    def test_a_native_queue_is_used_as_it_is(self, driver, native, prefix):
        native.channel.queue_declare(prefix + "theirs", arguments={"x-max-length": 9})
        theirs = driver.declare("theirs")
        driver.declare("theirs", QueueSpec(max_length=9))
        with pytest.raises(Conflict, match="x-max-length"):
            driver.declare("theirs", QueueSpec(max_length=8))
        driver.send(numbered(theirs, range(3)))
        reader = driver.consume("theirs", 1)
        reader.set_window(10)  # which must not count as its last consumer leaving
        assert numbers(reader.take(3)) == [0, 1, 2]
        assert driver.call("find_queue", "theirs").consumers == 1

    def test_exclusive_and_auto_delete_are_not_passed_on(self, driver, native, prefix):
        driver.declare("jobs", QueueSpec(durable=False, exclusive=True, auto_delete=True))
        driver.consume("jobs").close()
        assert native.channel.queue_declare(prefix + "jobs", passive=True).queue == prefix + "jobs"

    def test_a_feed_ends_when_its_queue_is_deleted(self, driver, jobs, native, prefix):
        reader = driver.consume("jobs")
        native.channel.queue_delete(prefix + "jobs")
        assert isinstance(reader.endings.take(1)[0], NotFound)

    def test_cc_routes_no_copy(self, driver, jobs, prefix):
        driver.declare("other")
        driver.send([message(jobs, b"1", {"CC": [prefix + "other"], "BCC": [prefix + "other"]})])
        assert driver.call("find_queue", "other").depth == 0


class TestRefusals:
    def test_a_deleted_exchange_bounces_its_own_messages_only(self, driver, jobs, native, prefix):
        gone, kept = route(driver, "gone", jobs), route(driver, "kept", jobs)
        driver.send(numbered(gone, [0]))
        native.channel.exchange_delete(prefix + "gone")
        targets = [(jobs, gone, kept)[n % 3] for n in range(60)]
        bounces = publish_together(
            driver, [(to, numbered(to, [n])) for n, to in enumerate(targets)]
        )
        assert numbers(bounces) == list(range(1, 60, 3))
        assert {(each.address, type(each.error)) for each in bounces} == {(gone, NotFound)}
        assert numbers(driver.consume("jobs").rest()) == [0, *(n for n in range(60) if n % 3 != 1)]

    def test_order_holds_across_many_exchanges(self, driver, jobs):
        targets = [jobs, *(route(driver, f"e{n}", jobs) for n in range(70))] * 2
        parcels = [(to, numbered(to, range(n * 20, n * 20 + 20))) for n, to in enumerate(targets)]
        assert publish_together(driver, parcels) == []
        assert numbers(driver.consume("jobs", 5000).rest()) == list(range(len(targets) * 20))

    def test_just_the_unrouted_messages_bounce(self, driver, jobs):
        bound, unbound = route(driver, "e", jobs, "yes"), Address("e", "no")
        same = numbered(bound, range(3))
        bounces = driver.publish((bound, same), (unbound, same[1:]), (bound, same))
        assert bounces == [(unbound, same[1], None), (unbound, same[2], None)]

    def test_a_full_queue_bounces_what_does_not_fit(self, driver, jobs):
        full = driver.declare("full", QueueSpec(max_length=2, overflow="reject-publish"))
        bounces = driver.publish((full, numbered(full, range(5))), (jobs, numbered(jobs, [9])))
        assert sorted(numbers(bounces)) == [2, 3, 4]
        assert {type(each.error) for each in bounces} == {QueueFull}

    def test_what_amqp_cannot_carry_is_refused_alone(self, driver, jobs):
        long_topic = topic_address("t" * 256)
        sent = [message(jobs, b"0"), message(jobs, b"1", {"a": "v" * 140_000}), message(jobs, b"2")]
        bounces = driver.publish((jobs, sent), (long_topic, numbered(long_topic, [3])))
        assert (numbers(bounces), {type(each.error) for each in bounces}) == ([1, 3], {Invalid})
        assert sorted(numbers(driver.publish((jobs, sent), atomic=True))) == [0, 1, 2]
        assert numbers(driver.consume("jobs").rest()) == [0, 2]

    def test_a_message_that_cannot_be_encoded_costs_other_batches_nothing(self, driver, jobs):
        odd = [{}, {"a": "v" * 140_000}, {}, {"CC": object()}, {}]
        sent = [message(jobs, b"%d" % number, headers) for number, headers in enumerate(odd)]
        bounces = publish_together(driver, [(jobs, [each]) for each in sent])
        assert (numbers(bounces), all(each.error for each in bounces)) == ([1, 3], True)
        assert numbers(driver.consume("jobs").rest()) == [0, 2, 4]

    def test_messages_of_many_kinds_in_one_batch_keep_their_own_fields(self, driver, jobs):
        choices = {
            "headers": [{"a": "1"}, {"a": 1}, {"a": True}, {"persistent": "true"}, {"type": "t"}],
            "text": [False, True],
            "durable": [False, True],
            "expires": [0, now_ms() + 600_000, now_ms() + 700_000],
            "reply_to": [None, Address(REPLY, "a"), Address(REPLY, "b"), jobs, topic_address("t")],
            "destination": [jobs, topic_address("elsewhere")],
        }
        sent = [
            message(jobs).changed(**dict(zip(choices, fields, strict=True)))
            for fields in product(*choices.values())
        ]
        got = driver.consume("jobs")
        driver.send(sent)
        assert [repr(each.message) for each in got.take(len(sent))] == list(map(repr, sent))

    def test_headers_that_would_end_the_connection_come_back(self, driver, jobs):
        headers = {"n" * 300: "v", "far": float("inf"), "expiration": "soon", "mqproxy-id": "x"}
        headers |= {"persistent": "false", "amqp-message-id": "mqp-1", "x-death": "never"}
        (sent,) = driver.send([message(jobs, b"", headers)])
        got = driver.consume("jobs").take(1)[0].message
        assert (got.id, got.headers, got.durable) == (sent.id, headers, True)

    def test_names_that_the_broker_would_refuse_or_alter_work(self, make_driver, rabbit):
        driver, stem = make_driver(rabbit.url, prefix="").connect(), secrets.token_hex(4)
        names = [f"amq.{stem}", f"{stem}\n", stem, f"amq.{stem}".ljust(255, "x")]
        for n, name in enumerate(names):
            to = driver.declare(name)
            driver.send(numbered(to, [n], reply_to=to))
        for n, name in enumerate(names):
            (got,) = [each.message for each in driver.consume(name).rest()]
            assert (int(got.body), got.destination, got.reply_to) == (n, *[(QUEUE, name)] * 2)

    def test_exchanges_name_conflicts_and_missing_ends(self, driver, jobs):
        to = route(driver, "e", jobs, "k")
        with pytest.raises(Conflict):
            exchanges(driver, "declare", "e", ExchangeSpec(type="fanout"))
        with pytest.raises(NotFound):
            exchanges(driver, "bind", Binding(exchange="e", destination="missing"))
        exchanges(driver, "unbind", Binding(exchange="e", destination="jobs", key="k"))
        assert numbers(driver.publish((to, numbered(to, [1])))) == [1]
        assert exchanges(driver, "exists", "e")
        exchanges(driver, "delete", "e")
        assert not exchanges(driver, "exists", "e")


class TestDeadLetters:
    def test_an_expired_message_comes_out_where_it_was_sent_on_to(self, driver):
        dead = driver.declare("dead")
        jobs = driver.declare(
            "jobs", QueueSpec(dead_letter_exchange="", dead_letter_routing_key="dead")
        )
        sent = message(topic_address("t"), b"1", {"expiration": "20"}, expires=now_ms() + 20)
        assert driver.publish((jobs, [sent])) == []
        got = driver.consume("dead").take(1)[0].message
        assert (got.id, got.destination, got.expires) == (sent.id, dead, 0)
        (death,) = plain(got.headers["x-death"])
        assert (death["queue"], death["reason"]) == ("jobs", "expired")
        assert death["routing-keys"] == ["jobs"]
        assert got.headers["x-first-death-queue"] == got.headers["x-last-death-queue"] == "jobs"
        assert "expiration" not in got.headers

    def test_a_rejected_message_is_routed_by_its_queues_name(self, driver):
        to = route(driver, "failed", driver.declare("dead"), "jobs")
        driver.send(numbered(driver.declare("jobs", QueueSpec(dead_letter_exchange="failed")), [1]))
        reader = driver.consume("jobs")
        in_reactor(reader.feed.reject, reader.take(1))
        got = driver.consume("dead").take(1)[0].message
        assert (got.destination, got.headers["x-first-death-reason"]) == (to, "rejected")

    def test_a_dead_letter_cannot_leave_its_tenant(self, driver, native):
        foreign = native.channel.queue_declare(exclusive=True).queue
        jobs = driver.declare("jobs", QueueSpec(dead_letter_exchange=""))
        driver.send(numbered(route(driver, "e", jobs, foreign), [1]))
        reader = driver.consume("jobs")
        in_reactor(reader.feed.reject, reader.take(1))
        assert reader.take(1)[0].message.destination == jobs
        assert native.channel.basic_get(foreign) is None


def test_many_patterns_may_be_opened_at_once(driver):
    readers = {f"room.{n}.*": Reader() for n in range(400)}
    listen = driver.backend.listen
    feeds = in_reactor(lambda: gather([listen(p, r.received) for p, r in readers.items()]))
    driver.post("room.7.joined", [1])
    in_reactor(feeds[7].catch_up)
    assert [pattern for pattern, reader in readers.items() if reader.items] == ["room.7.*"]


def test_a_feed_may_close_while_its_window_changes(driver):
    name = driver.send(numbered(driver.declare(temporary_name()), [1]))[0].destination.key

    async def widen_and_close():
        feed = await driver.backend.consume(name, 1, Reader())
        await feed.catch_up()
        feed.set_window(100)
        await feed.close()

    for _ in range(20):
        in_reactor(widen_and_close)
    assert driver.call("find_queue", name).consumers == 0


class TestQuorumQueues:
    @pytest.mark.parametrize(("limit", "rounds"), [(None, 25), (1, 4)])
    def test_giving_back_a_window_never_drops_a_message(self, driver, limit, rounds):
        jobs = driver.declare("jobs", QueueSpec(queue_type="quorum", delivery_limit=limit))
        sent = driver.send(numbered(jobs, range(3)))
        for _ in range(rounds):
            reader = driver.consume("jobs")
            for delivery, expected in zip(reader.rest(), sent, strict=True):
                assert (delivery.message.id, delivery.message.headers) == (expected.id, {})
                delivery.attempts = 0  # as the core does, knowing that no client has had it
            reader.close()

    def test_a_window_that_was_never_read_is_not_dropped_either(self, driver):
        driver.send(numbered(driver.declare("jobs", QueueSpec(queue_type="quorum")), range(3)))

        async def open_and_close():
            await (await driver.backend.consume("jobs", 10, Reader())).close()

        for _ in range(25):
            in_reactor(open_and_close)
        assert numbers(driver.consume("jobs").rest()) == [0, 1, 2]

    def test_a_worn_window_is_renewed_before_the_broker_times_it_out(self, driver, monkeypatch):
        jobs = driver.declare("jobs", QueueSpec(queue_type="quorum", delivery_limit=2))
        driver.send(numbered(jobs, [1]))
        first = driver.consume("jobs")
        first.take(1)
        first.close()
        monkeypatch.setattr("proxy.backends.rabbitmq.feed.WORN_SECONDS", 0.05)
        stuck = driver.consume("jobs")
        assert stuck.take(1)[0].attempts == 1
        assert isinstance(stuck.endings.take(1)[0], Unavailable)
        assert [each.attempts for each in driver.consume("jobs").rest()] == [0]

    @pytest.mark.parametrize("single", [None, True], ids=["shared", "single-active"])
    def test_order_holds_while_the_window_changes_under_traffic(self, driver, single):
        jobs = driver.declare("jobs", QueueSpec(queue_type="quorum", single_active_consumer=single))
        reader, got = driver.consume("jobs", 2), []

        def send_and_resize(n, window):
            for each in numbered(jobs, range(n * 30, n * 30 + 30)):
                driver.backend.publish([(jobs, [each])])
            reader.feed.set_window(window)

        for n, window in enumerate([8, 200, 3, 40] * 8):
            in_reactor(send_and_resize, n, window)
            got += reader.drain(25)
        got += reader.drain(32 * 5)
        assert [(int(each.message.body), each.attempts) for each in got] == [
            (n, 0) for n in range(32 * 30)
        ]


class TestConnecting:
    def test_a_wrong_login_or_virtual_host_is_named(self, make_driver, rabbit):
        for url, cause in [
            (rabbit.url.replace(":guest@", ":hunter2@"), "Login was refused"),
            (rabbit.url.replace("%2F", "nowhere"), "nowhere"),
        ]:
            with pytest.raises(Unauthorized, match=cause) as caught:
                make_driver(url).connect()
            assert "hunter2" not in str(caught.value)

    def test_a_port_of_another_protocol_is_named(self, make_driver):
        class Greeter(socketserver.StreamRequestHandler):
            def handle(self):
                self.wfile.write(b"SSH-2.0-OpenSSH\r\n")
                self.rfile.read(8)

        with socketserver.TCPServer(("127.0.0.1", 0), Greeter) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            address = f"127.0.0.1:{server.server_address[1]}"
            with pytest.raises(Unavailable, match=f"{address} does not answer in AMQP"):
                make_driver(f"amqp://{address}").connect()

    def test_the_next_host_is_tried(self, make_driver, rabbit):
        driver = make_driver(rabbit.url.replace("@", f"@127.0.0.1:{free_port()},")).connect()
        assert driver.call("find_queue", "jobs") is None

    @pytest.mark.filterwarnings("ignore:Using readBody")
    def test_queues_are_listed_through_the_management_api(self, make_driver, rabbit):
        address = f"127.0.0.1:{rabbit.ports['management']}"
        driver = make_driver(rabbit.url, options={"management_url": f"http://{address}"}).connect()
        for name in ("jobs", "a\nb", temporary_name()):
            driver.declare(name)
        driver.listen("news")
        assert sorted(driver.call("list_queues")) == ["a\nb", "jobs"]
        refused = make_driver(rabbit.url, options={"management_url": f"http://a:b@{address}"})
        with pytest.raises(Unauthorized, match="management API"):
            refused.call("list_queues")

    def test_an_alarm_holds_sends_and_nothing_else(self, make_driver, private_broker, caplog):
        broker = private_broker("rabbitmq", settings={"disk_free_limit.absolute": "900000GB"})
        driver = make_driver(broker.url).connect()
        jobs = driver.declare("jobs")
        news = topic_address("news")

        def start_sending(to):
            return in_reactor(lambda: [driver.backend.publish([(to, [message(to)])])])[0]

        start_sending(news).addErrback(lambda _: None)  # The broker blocks upon the first.
        wait_until(lambda: "holds back all sends" in caplog.text)
        sending = start_sending(jobs)
        assert driver.consume("jobs").rest() == driver.listen("other").rest() == []
        assert not sending.called
        driver.close()
        with pytest.raises(Unavailable):
            in_reactor(lambda: sending)


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    """A broker with TLS, tight limits, and the features refused that 4.3 refuses."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(folder / "s.pem")
    settings = {
        "listeners.ssl.1": "127.0.0.1:$tls",
        "ssl_options.cacertfile": str(folder / "ca.pem"),
        "ssl_options.certfile": str(folder / "s.pem"),
        "ssl_options.keyfile": str(folder / "s.pem"),
        "channel_max": 16,
        "max_message_size": 100_000,
        "deprecated_features.permit.transient_nonexcl_queues": "false",
        "deprecated_features.permit.global_qos": "false",
    }
    with RabbitMQ(extra_ports=["tls"], settings=settings) as broker:
        broker.ca_file = folder / "ca.pem"
        yield broker


class TestStrictBroker:
    def test_tls_verifies_the_chain_and_the_name(self, make_driver, strict):
        port, trusted = strict.ports["tls"], {"ca_file": strict.ca_file}
        driver = make_driver(f"amqps://localhost:{port}", options=trusted).connect()
        driver.send(numbered(driver.declare("jobs"), [1]))
        assert numbers(driver.consume("jobs").take(1)) == [1]
        with pytest.raises(Unavailable, match="certificate verify failed"):
            make_driver(f"amqps://localhost:{port}").connect()
        with pytest.raises(Unavailable, match=r"127\.0\.0\.1.*(Mismatch|verify|Verif)"):
            make_driver(f"amqps://127.0.0.1:{port}", options=trusted).connect()

    def test_more_feeds_than_a_connection_has_channels(self, make_driver, strict):
        driver, spec = make_driver(strict.url).connect(), QueueSpec(durable=False, expires=60_000)
        queues = [driver.declare(temporary_name(), spec) for _ in range(40)]
        readers = [driver.consume(to.key, 1) for to in queues]
        readers[0].set_window(5)
        readers.append(driver.listen("news"))
        for n, to in enumerate([*queues, topic_address("news")]):
            driver.send(numbered(to, [n]))
        assert [numbers(reader.take(1)) for reader in readers] == [[n] for n in range(41)]

    def test_a_body_past_the_brokers_limit_bounces_alone(self, make_driver, strict):
        driver = make_driver(strict.url).connect()
        jobs = driver.declare("jobs")
        sizes = [9, 100_001, 90_000, 9, 200_000, 100_000, 9]
        bounces = driver.publish((jobs, [numbered(jobs, [n], s)[0] for n, s in enumerate(sizes)]))
        assert numbers(bounces) == [1, 4]
        assert all(type(each.error) is Invalid and "100000" in str(each.error) for each in bounces)
        assert numbers(driver.consume("jobs").rest()) == [0, 2, 3, 5, 6]

    def test_nothing_in_an_atomic_batch_overtakes_a_body_past_the_limit(self, make_driver, strict):
        driver = make_driver(strict.url).connect()
        jobs, gone = driver.declare("jobs"), Address(QUEUE, "gone")
        sent = [numbered(jobs, [n], size)[0] for n, size in enumerate([90_000, 100_001, 9, 9])]
        bounces = driver.publish((gone, numbered(gone, [9])), (jobs, sent), atomic=True)
        assert numbers(driver.consume("jobs").rest()) == [0]
        assert numbers(bounces) == [9, 1, 2, 3]
        assert [type(each.error) for each in bounces] == [type(None), Invalid, Invalid, Invalid]

    def test_a_silent_broker_is_lost_before_sends_fail(self, make_driver, strict):
        driver = make_driver(strict.url, options={"heartbeat": 1}).connect()
        jobs = driver.declare("jobs")
        reader = driver.consume("jobs")

        async def losses_when_the_send_fails():
            with suppress(Unavailable):
                await driver.backend.publish([(jobs, numbered(jobs, [1]))])
            return list(map(str, driver.losses.items))

        strict.freeze()
        try:
            (loss,) = in_reactor(losses_when_the_send_fails)
        finally:
            strict.thaw()
        assert "heartbeats" in loss
        assert reader.endings.items == []
        assert driver.connect().call("find_queue", "jobs") is not None


class TestErpFlow:
    @pytest.fixture
    def proxy(self, start_proxy, rabbit):
        return start_proxy(url=rabbit.url, prefix="")

    def test_a_stomp_caller_is_answered_by_a_native_worker(self, proxy, native):
        name = unique("app") + "@DATASUL"
        native.channel.queue_declare(name, durable=False, auto_delete=True)
        native.consume(name)
        caller = proxy.stomp()
        headers = {"reply-to": "/temp-queue/response-msg", "content-type": "application/json"}
        caller.send(f"/amq/queue/{name}", '{"order": 1}', headers | {"correlation-id": "c"})
        request = native.take()
        assert (request.body, request.content_type) == (b'{"order": 1}', "application/json")
        native.send(request.reply_to, b"ok", correlation_id=request.correlation_id)
        answer = caller.message()
        assert (answer.text, answer["correlation-id"]) == ("ok", "c")
        assert answer["subscription"] == "/temp-queue/response-msg"

    def test_a_native_caller_is_answered_by_a_stomp_worker(self, proxy, native):
        name, worker = unique("app") + "@DATASUL", proxy.stomp()
        worker.subscribe(f"/queue/{name}")
        for direct in (False, True):
            native.send(name, b"?", reply_to=native.open_inbox(direct), correlation_id="c")
            request = worker.message()
            worker.send(request["reply-to"], "ok", {"correlation-id": request["correlation-id"]})
            answer = native.take()
            assert (answer.body, answer.correlation_id) == (b"ok", "c")
