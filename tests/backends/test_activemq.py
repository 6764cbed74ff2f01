"""What is particular to ActiveMQ Classic and Artemis: their native clients, and their traps."""

import itertools
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.backends.activemq.artemis import Artemis
from proxy.backends.activemq.classic import Classic
from proxy.backends.activemq.connection import Connection
from proxy.backends.activemq.reader import FrameReader
from proxy.core.address import NATIVE, REPLY, Address, queue_address, temporary_name, topic_address
from proxy.core.clock import now_ms
from proxy.core.errors import Forbidden, Invalid, Unauthorized, Unavailable
from proxy.core.message import GROUP
from proxy.core.topology import QueueSpec
from proxy.wire.stomp import FrameError
from tests import brokers as launchers
from tests.backends.driver import message, numbered, numbers
from tests.brokers.base import free_port
from tests.support.proxy import tenant, wait_until
from tests.support.steps import drain
from tests.support.stomp import Client, unique

JMS_FACTORIES = {
    "activemq": "org.apache.activemq.ActiveMQConnectionFactory",
    "artemis": "org.apache.activemq.artemis.jms.client.ActiveMQConnectionFactory",
}
both = pytest.mark.parametrize("backend", list(JMS_FACTORIES), scope="module")


@pytest.fixture(scope="module")
def broker(brokers, backend):
    return brokers.get(backend)


@pytest.fixture
def driver(make_driver, broker):
    return make_driver(broker.url).connect()


@pytest.fixture
def jobs(driver):
    return driver.declare("jobs")


class Jms:
    def __init__(self, process):
        self._process = process

    def start(self, command, queue):
        print(command, queue, file=self._process.stdin, flush=True)

    def result(self):
        return self._process.stdout.readline().strip()

    def run(self, command, queue):
        self.start(command, queue)
        return self.result()


@pytest.fixture(scope="module")
def jms(broker):
    source = Path(__file__).with_name("JmsClient.java")
    url = f"tcp://127.0.0.1:{broker.ports['jms']}"
    command = ["java", "-cp", f"{broker.jars()}/*", source, JMS_FACTORIES[broker.name], url]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, encoding="utf-8", **pipes) as process:
        yield Jms(process)
        process.kill()


@pytest.fixture
def native(broker):
    """A STOMP client of the broker, on a port where /queue/ and /topic/ have meaning."""
    with Client(broker.ports.get("stomp_prefixed", broker.ports["stomp"])) as client:
        yield client.connect(host="broker")


@both
class TestJmsPrograms:
    @pytest.fixture
    def place(self, proxy):
        """A client, a queue's destination, and that queue's name on the broker."""
        name = unique()
        return proxy.stomp("activemq"), f"/queue/{name}", proxy.prefix("activemq") + name

    def test_text_and_bytes_stay_what_they_are_for_a_reader(self, jms, place):
        client, destination, queue = place
        client.send(destination, "żółć", {GROUP: "g"}, correlation_id="c", region="eu")
        client.send(destination, b"plain")
        assert jms.run("consume", queue) == "text żółć c eu g"
        assert jms.run("consume", queue) == "bytes plain null null null"

    def test_text_and_bytes_stay_what_they_are_from_a_producer(self, jms, place):
        client, destination, queue = place
        assert jms.run("produce", queue) == "sent"
        client.subscribe(destination)
        text, binary = client.messages(2)
        assert (text.text, text["quantity"], text["type"]) == ("zażółć", "3", "order")
        assert "content-length" not in text
        assert text["padded"].rstrip("\ufffd") == "a"
        assert (binary.body, binary["content-length"]) == (b"\0\xff", "2")

    def test_a_worker_answers_a_client(self, jms, place):
        client, destination, queue = place
        client.subscribe("/temp-queue/answers")
        client.send(destination, "ping", reply_to="/temp-queue/answers", correlation_id="7")
        assert jms.run("answer", queue) == "text ping 7 null null"
        answer = client.message()
        assert (answer.text, answer["correlation-id"]) == ("pong", "7")

    def test_a_caller_is_answered_and_a_late_answer_harms_nothing(self, jms, place):
        client, destination, queue = place
        client.subscribe(destination)
        jms.start("call", queue)
        request = client.message()
        client.send(request["reply-to"], "pong", correlation_id=request["correlation-id"])
        assert jms.result() == "text pong call-1 null null"
        client.send(request["reply-to"], "late", wait=False)
        client.send(destination, "next")
        assert client.message().text == "next"


@both
class TestStompPrograms:
    def test_a_worker_answers_a_client(self, proxy, native):
        client, name = proxy.stomp(), unique()
        client.send(f"/queue/{name}", "ping", reply_to="/temp-queue/answers")
        native.subscribe(f"/queue/{proxy.prefix('rabbitmq')}{name}")
        native.send(native.message()["reply-to"], "pong")
        assert client.message().text == "pong"

    def test_a_caller_is_answered(self, proxy, native):
        client, name, answers = proxy.stomp(), unique(), f"/queue/{unique()}"
        client.subscribe(f"/queue/{name}")
        native.subscribe(answers)
        native.send(f"/queue/{proxy.prefix('rabbitmq')}{name}", "ping", reply_to=answers)
        client.send(client.message()["reply-to"], "pong")
        assert native.message().text == "pong"

    def test_topics_go_both_ways(self, driver, native):
        listener, topic = driver.listen("news"), f"/topic/{driver.context.prefix}news"
        native.subscribe(topic)
        driver.post("news", [1])
        native.send(topic, "2")
        assert native.texts(2) == ["1", "2"]
        assert numbers(listener.take(2)) == [1, 2]

    def test_odd_headers_do_not_stop_a_queue(self, driver, jobs, native):
        send = partial(native.send, f"/queue/{driver.context.prefix}jobs")
        marks = ["id", "types", "flags", "expires", "destination", "reply-to"]
        send("1", {f"mqproxy-{mark}": "[[" for mark in marks})
        send("2", {"back\\slash": "a:b\n", "empty": "", "nul": "\0"}, reply_to="nowhere")
        send("3", ack="x", subscription="x", message_id="x")
        first = driver.consume("jobs")
        got = first.take(3)
        assert numbers(got) == [1, 2, 3]
        assert "a:b\n" in got[1].message.headers.values()
        first.close()
        second = driver.consume("jobs")
        assert [each.message.id for each in second.drain(3)] == [each.message.id for each in got]
        second.close()
        assert driver.consume("jobs").rest() == driver.losses.items == []

    def test_a_returned_window_is_not_hoarded_by_a_narrow_feed(self, driver, jobs, native):
        driver.send(numbered(jobs, range(20)))
        wide = driver.consume("jobs")
        wide.take(20)
        wide.close()
        assert numbers(driver.consume("jobs", 1).rest()) == [0]
        native.subscribe(f"/queue/{driver.context.prefix}jobs")
        assert numbers(native.messages(19)) == list(range(1, 20))

    def test_a_small_window_leaves_the_rest_to_other_consumers(self, driver, jobs, native):
        driver.send(numbered(jobs, range(20), size=2000))
        assert numbers(driver.consume("jobs", 1).rest()) == [0]
        native.subscribe(f"/queue/{driver.context.prefix}jobs")
        assert numbers(native.messages(19)) == list(range(1, 20))

    @pytest.mark.parametrize("exchange", [None, "dead"])
    def test_the_broker_expires_only_what_has_no_dead_letter_exchange(
        self, driver, native, exchange
    ):
        to = driver.declare("jobs", QueueSpec(dead_letter_exchange=exchange))
        deadline = now_ms() + 60_000
        driver.send([message(to, expires=deadline)])
        native.subscribe(f"/queue/{driver.context.prefix}jobs")
        assert int(native.message()["expires"]) == (0 if exchange else deadline)


@both
class TestTraps:
    def test_a_backlog_keeps_its_order_when_it_turns_durable(self, driver, jobs):
        for first, durable in [(0, False), (700, True), (1400, False)]:
            driver.send(numbered(jobs, range(first, first + 700), durable=durable))
        assert numbers(driver.consume("jobs").drain(2100)) == list(range(2100))

    def test_a_wide_window_fills_without_any_settling(self, driver, jobs):
        driver.send(numbered(jobs, range(1500)))
        started = now_ms()
        assert numbers(driver.consume("jobs", 2000).take(1500)) == list(range(1500))
        assert now_ms() - started < 15_000  # Left alone, Classic goes on every 30 s.

    @pytest.fixture
    def credit(self, monkeypatch):
        """The window of each subscription made from here on, in the broker's unit."""
        asked, subscribe = [], Connection.subscribe

        def noting(connection, id_, headers, inbox):
            if "ack" in headers:
                asked.append(
                    int(headers.get(Classic.window_header) or headers[Artemis.window_header])
                )
            return subscribe(connection, id_, headers, inbox)

        monkeypatch.setattr(Connection, "subscribe", noting)
        return asked

    def test_a_feed_widens_though_it_never_looks_full(self, driver, jobs, credit):
        """As with a distant broker, whose messages are settled before the next ones arrive."""
        reader = driver.consume("jobs", 10)
        reader.set_window(1000)
        for n in range(3):
            driver.send(numbered(jobs, [n]))
            reader.drain(1)
        assert credit == [credit[0], 99 * credit[0]]

    def test_one_large_message_does_not_open_the_floodgates(self, driver, jobs, credit):
        reader = driver.consume("jobs", 2000)
        driver.send(numbered(jobs, [1], size=2_000_000))
        reader.drain(1)
        assert sum(credit) < 20_000_000

    def test_windows_of_any_size_go_back_in_order(self, driver, jobs):
        driver.send(numbered(jobs, range(60)))
        for narrow, wide in [(5, 40), (2, 3), (7, 20), (1, 60)]:
            reader = driver.consume("jobs", narrow)
            got = reader.take(narrow)
            reader.set_window(wide)
            assert numbers(got + reader.rest()) == list(range(wide))
            reader.close()

    def test_clean_restarts_do_not_use_up_delivery_attempts(
        self, make_driver, broker, driver, jobs
    ):
        driver.send(numbered(jobs, [1]))
        for _ in range(12):
            other = make_driver(broker.url, prefix=driver.context.prefix).connect()
            assert numbers(other.consume("jobs").take(1)) == [1]
            other.close()

    def test_headers_past_the_brokers_limits_come_back(self, driver, jobs):
        sent = [{"long": "é:" * 15_000, "nul": "a\0b"}, {f"h{n}": "v" for n in range(1100)}]
        sent += [{"100%s": "%d", "persistent": state} for state in ("true", "false", "maybe")]
        driver.send([message(jobs, b"x", headers) for headers in sent])
        assert [each.message.headers for each in driver.consume("jobs").take(5)] == sent

    def test_the_brokers_own_destinations_are_out_of_reach(self, make_driver, broker):
        driver, name = make_driver(broker.url, prefix="").connect(), unique()
        everything = driver.listen("#")
        own = ["ActiveMQ.Advisory.Queue", "activemq.management", "activemq.notifications"]
        listeners = [driver.listen(topic) for topic in own]
        driver.declare(name)
        for n, topic in enumerate(own):
            driver.post(topic, [n])
        assert [numbers(listener.rest()) for listener in listeners] == [[0], [1], [2]]
        heard = everything.rest()
        assert [m.destination.key for m in heard if m.destination.key in own] == own
        assert not [m for m in heard if "ActiveMQ.Advisory" in m.destination.key and m.is_native]

    def test_a_native_reply_address_cannot_fan_out_or_manage(self, driver, jobs):
        name = driver.context.prefix + "jobs"
        for raw in [f"/queue/{name},/queue/{name}", "activemq.management", "/topic/>"]:
            assert len(driver.publish((Address(NATIVE, raw), numbered(jobs, [1])))) == 1
        assert driver.consume("jobs").rest() == []

    def test_the_next_host_is_tried_and_the_other_broker_is_named(self, make_driver, broker):
        hosts = f"127.0.0.1:{free_port()},127.0.0.1:{broker.ports['stomp']}"
        make_driver(f"{broker.name}://{hosts}").connect().declare("jobs")
        (other,) = JMS_FACTORIES.keys() - {broker.name}
        with pytest.raises(Invalid, match=f"cannot reach.*not for {other}://"):
            make_driver(f"{other}://{hosts}").connect()


@pytest.mark.parametrize("flavour", [Classic, Artemis])
@settings(derandomize=True, max_examples=300, deadline=None)
@given(name=st.text("aB0-%.,*>#?:/ $é\n", max_size=8), prefix=st.sampled_from(["", "a.", "a%"]))
def test_any_name_is_one_plain_destination_and_reads_back(flavour, name, prefix):
    names = flavour(prefix).names
    physical = names.on_broker(name)
    assert names.of_tenant(physical) == name
    assert names.is_ordinary(physical)
    assert all(word and word == word.strip() for word in physical.split("."))


WRITTEN = {
    b"CONNECTED\nsession:ID:a:1\n\n": ("CONNECTED", {"session": "ID:a:1"}, b""),
    b"MESSAGE\na:1\nb:\\c\n\none\n\n": ("MESSAGE", {"a": "1", "b": "\\c"}, b"one\n\n"),
    b"MESSAGE\na:1:2\nb:\0\n\n": ("MESSAGE", {"a": "1:2", "b": "\ufffd"}, b""),
    b"MESSAGE\na:\xc3\xa9\na:2\n\n": ("MESSAGE", {"a": "é"}, b""),
    b"MESSAGE\ncontent-length:3\n\n\0\n\0": ("MESSAGE", {"content-length": "3"}, b"\0\n\0"),
    b"MESSAGE\ncontent-length:0\n\n": ("MESSAGE", {"content-length": "0"}, b""),
}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    written=st.lists(st.sampled_from(list(WRITTEN)), min_size=1, max_size=8),
    reads=st.lists(st.integers(1, 60), min_size=1),
)
def test_frames_are_read_however_they_are_cut(written, reads):
    data, reader, frames = b"".join(b"\n%b\0\n" % each for each in written), FrameReader(), []
    sizes = itertools.cycle(reads)
    while data:
        size = next(sizes)
        frames += itertools.chain.from_iterable(reader.read(data[:size]))
        data = data[size:]
    assert frames == [WRITTEN[each] for each in written]


@pytest.mark.parametrize(
    "data",
    [
        b"\0\0\1\x5e\1ActiveMQ",
        b"MESSAGE\nno colon\n\n\0",
        b"MESSAGE\na:\xff\n\n\0",
        b"MESSAGE\ncontent-length:x\n\n\0",
        b"MESSAGE\ncontent-length:1\n\nab\0",
    ],
)
def test_what_is_not_stomp_is_refused(data):
    with pytest.raises(FrameError):
        list(FrameReader().read(data))


@pytest.mark.parametrize("backend", ["activemq"], scope="module")
class TestVirtualTopicsWithNoPrefix:
    @pytest.fixture
    def topic(self):
        return f"VirtualTopic.{unique()}.orders"

    def test_each_group_gets_each_message_once(self, start_proxy, broker, native, topic):
        config = {"tenants": {"main": tenant(dialect="activemq", prefix="")}}
        proxy = start_proxy(config, broker.url)
        client, witness = proxy.stomp(), proxy.stomp()
        witness.subscribe(f"/queue/Consumer.only-the-proxy-fills.{topic.replace('orders', '*')}")
        ours, theirs, moved = (f"/queue/Consumer.{g}.{topic}" for g in ("é:1", "theirs", "moved"))
        assert drain(client, ours) == []
        native.subscribe(theirs)
        native.unsubscribe(native.subscribe(moved))
        stored = {"persistent": "true"}  # Classic keeps order only within one kind.
        client.send_all(f"/topic/{topic}", ["one", "two"], stored)
        native.send(f"/topic/{topic}", "three", stored)
        assert [each.text for each in native.messages(3)] == ["one", "two", "three"]
        assert [each.text for each in witness.messages(3)] == ["one", "two", "three"]
        assert drain(client, ours) == drain(client, moved) == ["one", "two", "three"]

    def test_catching_up_passes_any_number_of_spare_copies(self, make_driver, broker, topic):
        driver = make_driver(broker.url, prefix="").connect()
        queue = driver.declare(f"Consumer.A.{topic}")
        sent = numbered(topic_address(topic), range(1000))
        assert driver.publish((topic_address(topic), sent), (queue, sent)) == []
        assert numbers(driver.consume(queue.key, window=2).rest()) == [0, 1]


@pytest.mark.parametrize("backend", ["artemis"], scope="module")
def test_the_diverts_of_a_dead_proxy_go_once_its_queues_have(make_driver, broker, native):
    prefix, answers = unique() + ".", f"/queue/{unique()}"
    dead, living, later = (make_driver(broker.url, prefix=prefix).connect() for _ in range(3))
    native.subscribe(answers)

    def call(driver):
        name = driver.declare(temporary_name(), QueueSpec(expires=60_000)).key
        driver.send([message(driver.declare("jobs"), reply_to=Address(REPLY, name))])
        return name

    def diverted():
        question = {"_AMQ_ResourceName": "broker", "_AMQ_OperationName": "getDivertNames"}
        native.send("activemq.management", "[]", question, reply_to=answers)
        (names,) = json.loads(native.message().text)
        return {name.partition(prefix)[2] for name in names if prefix in name}

    kept, left = call(living), call(dead)
    assert diverted() == {kept, left}
    living.call("delete_queue", left)  # as the broker would
    new = call(later)
    wait_until(lambda: diverted() == {kept, new})
    dead.declare(left, QueueSpec(expires=60_000))  # It was only cut off.
    assert diverted() == {kept, left, new}


LOGIN_MODULE = """activemq {
  org.apache.activemq.artemis.spi.core.security.jaas.PropertiesLoginModule required
  org.apache.activemq.jaas.properties.user="users" org.apache.activemq.jaas.properties.role="roles";
};"""
RIGHTS = ["send", "consume", "createAddress", "deleteAddress", "manage"]
RIGHTS += [f"{verb}{kind}DurableQueue" for verb in ("create", "delete") for kind in ("", "Non")]


@pytest.fixture(scope="module")
def secrets_folder(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    key = serialization.load_pem_private_key(issued.private_key_pem.bytes(), None)
    certificate = x509.load_pem_x509_certificate(issued.cert_chain_pems[0].bytes())
    locked = serialization.BestAvailableEncryption(b"secret")
    store = pkcs12.serialize_key_and_certificates(b"broker", key, certificate, None, locked)
    (folder / "broker.p12").write_bytes(store)
    (folder / "login.config").write_text(LOGIN_MODULE)
    (folder / "users").write_text("shop=pass:word\nlowly=lowly\n")
    (folder / "roles").write_text("staff=shop\nguests=lowly\n")
    return folder


@pytest.fixture(scope="module")
def guarded(backend, secrets_folder):
    """A broker with a TLS port. Artemis also checks logins, and deletes idle queues at once."""
    store = secrets_folder / "broker.p12"
    if backend == "activemq":
        options = [f"-Djavax.net.ssl.keyStore={store}", "-Djavax.net.ssl.keyStorePassword=secret"]
        listener = "stomp+ssl://127.0.0.1:$tls"
        broker = launchers.ActiveMQ(extra_ports=["tls"], listeners=[listener], java_options=options)
    else:
        tls = f"sslEnabled=true;keyStorePath={store};keyStorePassword=secret"
        rules = {f"securityRoles.#.staff.{right}": "true" for right in RIGHTS}
        rules |= {f'securityRoles."*.secret".guests.{right}': "true" for right in RIGHTS}
        rules |= {"addressSettings.#.autoDeleteQueues": "true", "addressQueueScanPeriod": "20"}
        broker = launchers.Artemis(
            extra_ports=["tls"],
            listeners=[f"tcp://127.0.0.1:$tls?protocols=STOMP;securityDomain=activemq;{tls}"],
            settings={"securityEnabled": "true"} | rules,
            java_options=[f"-Djava.security.auth.login.config={secrets_folder}/login.config"],
        )
    with broker:
        yield broker


@pytest.fixture
def dial(make_driver, guarded, secrets_folder):
    def dial(login="shop:pass%3Aword", host="127.0.0.1", prefix="t.", **options):
        url = f"{guarded.name}s://{login}@{host}:{guarded.ports['tls']}"
        options = {"ca_file": secrets_folder / "ca.pem"} | options
        return make_driver(url, prefix=prefix, options=options).connect()

    return dial


@both
class TestGuardedBroker:
    def test_tls_checks_the_chain_and_the_name(self, dial):
        driver = dial()
        driver.send(numbered(driver.declare("jobs"), range(3), size=200_000))
        assert numbers(driver.consume("jobs").take(3)) == [0, 1, 2]
        driver.close()
        for wrong in [{"ca_file": None}, {"host": "localhost"}]:
            with pytest.raises(Unavailable, match="certificate"):
                dial(**wrong)

    def test_the_empty_queues_of_others_are_found_and_listed(self, dial):
        prefix = unique() + "."
        mine, theirs = dial(prefix=prefix), dial(prefix=prefix)
        theirs.declare("early")
        assert mine.call("find_queue", "late: é") is None
        theirs.declare("late: é")
        assert mine.call("find_queue", "late: é") is not None
        assert sorted(mine.call("list_queues")) == ["early", "late: é"]
        mine.call("delete_queue", "early")
        assert mine.call("list_queues") == ["late: é"]

    def test_a_silent_broker_is_reported_once_and_can_be_dialled_again(self, dial, guarded):
        driver = dial(prefix=unique() + ".", heartbeat_seconds=0.5)
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, [1]))
        guarded.freeze()
        try:
            with pytest.raises(Unavailable):
                driver.publish((topic_address("news"), numbered(jobs, [2])))
            assert ["silent" in str(error) for error in driver.losses.items] == [True]
        finally:
            guarded.thaw()
        assert numbers(driver.connect().consume("jobs").take(1)) == [1]

    def test_a_refusal_hurts_no_other_work(self, dial, guarded):
        driver = dial(prefix=unique() + ".")
        jobs = driver.declare("jobs")
        reader = driver.consume("jobs")
        refused = {
            "activemq": Address(NATIVE, "/remote-temp-queue/ID:gone:1"),
            "artemis": queue_address("secret"),
        }[guarded.name]
        parcels = [(to, numbered(to, [n, n + 1])) for n, to in [(1, jobs), (7, refused), (3, jobs)]]
        bounces = driver.publish(*parcels)
        assert numbers(bounces) == [7, 8]
        if guarded.name == "artemis":
            assert all(isinstance(bounce.error, Forbidden) for bounce in bounces)
            assert len(driver.publish(*parcels, atomic=True)) == 6
            with pytest.raises(Forbidden):
                driver.consume("secret")
        assert numbers(reader.rest()) == [1, 2, 3, 4]
        assert driver.losses.items == []


@pytest.mark.parametrize("backend", ["artemis"], scope="module")
def test_artemis_does_not_delete_a_declared_queue_when_it_is_idle(dial):
    driver = dial(prefix=unique() + ".")
    for name in (driver.declare("declared").key, "made-by-artemis"):
        driver.consume(name).close()
    wait_until(lambda: driver.call("find_queue", "made-by-artemis") is None)
    assert driver.call("find_queue", "declared") == (0, 0)


@pytest.mark.parametrize("backend", ["artemis"], scope="module")
def test_a_wrong_password_and_a_missing_right_are_named(dial):
    with pytest.raises(Unauthorized, match="password"):
        dial(login="shop:wrong")
    with pytest.raises(Forbidden, match="manage"):
        dial(login="lowly:lowly")


def test_an_artemis_that_is_shutting_down_is_away_and_refuses_nothing(make_driver, private_broker):
    broker = private_broker("artemis")
    driver = make_driver(broker.url).connect()
    driver.declare("jobs")
    driver.declared.clear()  # it goes with the broker

    def keep_asking(*request):
        with pytest.raises(Unavailable):  # noqa: PT012
            while True:
                driver.call(*request)

    with ThreadPoolExecutor() as pool:
        requests = [("find_queue", "jobs"), ("declare_queue", "jobs", QueueSpec())] * 2
        askers = [pool.submit(keep_asking, *request) for request in requests]
        broker.shut_down()
        for each in askers:
            each.result()
    driver.losses.take(1)
