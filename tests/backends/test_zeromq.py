import random
import subprocess
import sys

import pytest
import zmq
import zmq.auth

from proxy.backends.zeromq import protocol
from proxy.core.address import NATIVE, REPLY, Address, temporary_name, topic_address
from proxy.core.clock import deferred
from proxy.core.errors import Invalid, NotFound, OverLimit, Unauthorized, Unavailable
from proxy.core.message import Typed, as_text
from proxy.core.packing import pack, pack_messages, unpack, unpack_messages
from proxy.core.topology import QueueSpec
from tests.backends.driver import Inbox, message, numbered, numbers
from tests.brokers import ZeroMQ
from tests.brokers.base import free_port
from tests.support.proxy import wait_until
from tests.support.reactor import in_reactor

PREFIX = "plain."
PLAIN_SOCKETS = {
    "topics-in": [],
    "topics-out": [],
    "queue-in": ["inbox"],
    "queue-out": ["outbox"],
    "requests-in": ["calls"],
    "requests-out": ["work"],
}


@pytest.fixture(scope="module")
def hub():
    arguments = ["--prefix", PREFIX]
    for name, queue in PLAIN_SOCKETS.items():
        arguments += [f"--{name}", f"tcp://127.0.0.1:${name.replace('-', '_')}", *queue]
    ports = [name.replace("-", "_") for name in PLAIN_SOCKETS]
    with ZeroMQ(extra_ports=ports, arguments=arguments) as started:
        yield started
        assert "Traceback" not in started.log.read_text()


@pytest.fixture
def dial():
    """`dial(hub, port name, socket type)` is a stock pyzmq socket."""
    context, sockets = zmq.Context(), []

    def connect(hub, port, kind, **options):
        socket = context.socket(kind)
        sockets.append(socket)
        for name, value in {"rcvtimeo": 20_000, "sndtimeo": 20_000, **options}.items():
            setattr(socket, name, value)
        socket.connect(f"tcp://127.0.0.1:{hub.ports[port]}")
        return socket

    yield connect
    context.destroy(linger=0)


class Speaker:
    """Speaks the protocol as its manual describes it."""

    def __init__(self, socket, prefix=None):
        self.socket = socket
        self._frames = []
        if prefix is not None:
            assert self.call("hello", 1, prefix)[0] == "ok"

    def send(self, name, id_, *arguments):
        self.socket.send(pack([name, id_, arguments, 0]))

    def read(self):
        while True:
            self._frames = self._frames or self.socket.recv_multipart()
            name, id_, arguments, count = unpack(self._frames[0])
            del self._frames[: 1 + count]
            if name != "ping":
                return name, id_, arguments

    def call(self, name, *arguments, id_=1):
        self.send(name, id_, *arguments)
        answer, _, results = self.read()
        return answer, results


def batch(**columns):
    sound = {
        "id": ["m1"],
        "destination": [[["", "jobs"]], [0]],
        "headers": [{"a": "b", "c": [1, {"d": Typed("D", [1, 5])}]}],
        "body": [b"1"],
        "text": [False],
        "durable": [False],
        "expires": [0],
        "reply_to": [[None], [0]],
    }
    return list((sound | columns).values())


def run_hub(*arguments):
    command = [sys.executable, "-m", "proxy.backends.zeromq", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


class TestSeveralProxies:
    def test_they_compete_on_a_queue_and_each_hear_a_topic(self, hub, make_driver):
        drivers = [make_driver(hub.url, prefix="fleet.").connect() for _ in range(2)]
        jobs = drivers[0].declare("jobs")
        readers = [driver.consume("jobs") for driver in drivers]
        listeners = [driver.listen("news") for driver in drivers]
        drivers[0].send(numbered(jobs, range(100)))
        drivers[1].post("news", [1])
        shares = [numbers(reader.rest()) for reader in readers]
        assert sorted(shares[0] + shares[1]) == list(range(100))
        assert list(map(len, shares)) == [50, 50]
        assert [numbers(listener.rest()) for listener in listeners] == [[1], [1]]
        assert drivers[0].call("find_queue", "jobs") == (0, 2)
        drivers[0].call("delete_queue", "jobs")
        assert isinstance(readers[1].endings.take(1)[0], NotFound)

    @pytest.mark.parametrize("fate", ["gone", "silent"])
    def test_a_dead_proxys_deliveries_go_to_another(self, private_broker, make_driver, dial, fate):
        hub = private_broker("zeromq", arguments=["--timeout", "2"])
        driver = make_driver(hub.url, prefix="").connect()
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, range(3)))
        dying = Speaker(dial(hub, "hub", zmq.DEALER), "")
        dying.call("consume", "jobs", 10)
        assert dying.read()[0] == "deliver"
        if fate == "gone":
            dying.socket.close()
        got = driver.consume("jobs").take(3)
        assert (numbers(got), {each.attempts for each in got}) == ([0, 1, 2], {1})
        assert driver.losses.items == []

    def test_a_proxy_that_is_behind_on_topics_slows_their_senders(self, hub, make_driver, dial):
        driver, news = make_driver(hub.url).connect(), topic_address("news")
        listener = driver.listen("news")
        slow = Speaker(dial(hub, "hub", zmq.DEALER), driver.context.prefix)
        slow.call("listen", "news")
        for n in range(5):
            driver.send(numbered(news, [n], 4_000_000))
        listener.rest()
        confirmed = Inbox()

        def send():
            sending = deferred(driver.backend.publish([(news, numbered(news, [5]))]))
            sending.addCallback(lambda bounces: confirmed.received([bounces]))

        in_reactor(send)
        driver.send(numbered(driver.declare("jobs"), [1]))
        assert confirmed.items == []
        while (command := slow.read())[0] != "mark":
            pass
        slow.send("credit", 0, *command[2])
        assert confirmed.take(1) == [[]]


class TestOutages:
    def test_a_killed_hub_is_noticed_and_has_kept_what_it_confirmed(
        self, private_broker, make_driver
    ):
        hub = private_broker("zeromq")
        driver = make_driver(hub.url).connect()
        jobs = driver.declare("jobs")
        driver.send(numbered(jobs, range(5)))
        old = driver.consume("jobs")
        stale = old.take(5)
        hub.kill()
        assert isinstance(driver.losses.take(1)[0], Unavailable)
        with pytest.raises(Unavailable):
            old.rest()
        hub.start()
        new = driver.connect().consume("jobs")
        old.settle(stale)
        assert [(int(each.message.body), each.attempts) for each in new.rest()] == [
            (n, 1) for n in range(5)
        ]
        hub.shut_down()
        # Its goodbye and the end of the connection come on two sockets, so either may be first.
        reason = str(driver.losses.take(1)[0])
        assert "shutting down" in reason or "connection was closed" in reason
        assert "Traceback" not in hub.log.read_text()

    def test_a_frozen_hub_is_given_up_and_temporary_queues_outlive_that(
        self, private_broker, make_driver
    ):
        hub = private_broker("zeromq", arguments=["--timeout", "2"])
        driver = make_driver(hub.url).connect()
        replies = driver.declare(temporary_name(), QueueSpec(expires=60_000))
        driver.consume(replies.key)
        driver.send(numbered(replies, [1]))
        hub.freeze()
        with pytest.raises(Unavailable, match="nothing was heard for 2 s"):
            driver.call("find_queue", "jobs")
        assert len(driver.losses.items) == 1
        hub.thaw()
        assert numbers(driver.connect().consume(replies.key).take(1)) == [1]

    def test_a_wrong_address_is_named(self, make_driver):
        port = free_port()
        with pytest.raises(Unavailable, match=f"127.0.0.1:{port}: cannot connect"):
            make_driver(f"zeromq://127.0.0.1:{port}").connect()

    def test_a_full_hub_bounces_just_what_it_cannot_store(self, private_broker, make_driver):
        hub = private_broker("zeromq", arguments=["--disk-bytes", "100000"])
        driver = make_driver(hub.url).connect()
        small, large = driver.declare("small"), driver.declare("large")
        too_much = numbered(large, [2, 3], 90_000)
        bounces = driver.publish((small, numbered(small, [1])), (large, too_much))
        assert [bounce[:2] for bounce in bounces] == [(large, each) for each in too_much]
        assert isinstance(bounces[0].error, OverLimit)


class TestKeys:
    def test_only_known_keys_get_in(self, private_broker, make_driver, dial, tmp_path):
        known = tmp_path / "known"
        known.mkdir()
        hub_public, hub_secret = zmq.auth.create_certificates(tmp_path, "hub")
        other_public, other_secret = zmq.auth.create_certificates(tmp_path, "other")
        _, secret = zmq.auth.create_certificates(known, "proxy")
        arguments = ["--key-file", hub_secret, "--client-keys", known]
        arguments += ["--queue-in", "tcp://127.0.0.1:$pull", "inbox"]
        hub = private_broker("zeromq", extra_ports=["pull"], arguments=arguments)

        def connect(**options):
            return make_driver(hub.url, prefix="", options=options).connect()

        with pytest.raises(Unauthorized, match="key_file was refused"):
            connect(hub_key_file=hub_public, key_file=other_secret)
        with pytest.raises(Unavailable, match="hub_key_file"):
            connect(hub_key_file=other_public, key_file=secret)
        with pytest.raises(Unavailable, match="hub_key_file"):
            connect()
        with pytest.raises(Invalid, match="holds no secret key"):
            connect(hub_key_file=hub_public, key_file=other_public)
        reader = connect(hub_key_file=hub_public, key_file=secret).consume("inbox")

        def pusher(key_file):
            public, private = zmq.auth.load_certificate(key_file)
            server, _ = zmq.auth.load_certificate(hub_public)
            keys = {"curve_publickey": public, "curve_secretkey": private}
            socket = dial(hub, "pull", zmq.PUSH, curve_serverkey=server, **keys)
            socket.disconnect(endpoint := socket.last_endpoint.decode())
            handshakes = socket.get_monitor_socket(
                zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_SUCCEEDED
            )
            socket.connect(endpoint)
            socket.send(key_file.encode())
            with handshakes:
                assert handshakes.poll(20_000)
                socket.disable_monitor()

        pusher(other_secret)
        pusher(secret)
        assert [each.message.body for each in reader.take(1) + reader.rest()] == [secret.encode()]

    @pytest.mark.parametrize("option", [["--bind"], ["--topics-out"]])
    def test_without_keys_the_hub_stays_on_loopback(self, tmp_path, option):
        own = f"tcp://127.0.0.1:{free_port()}"
        # The port is one that nothing could bind, should the check ever fail.
        result = run_hub("--data-dir", tmp_path, "--bind", own, *option, "tcp://0.0.0.0:none")
        assert result.returncode == 1
        assert "give --key-file and --client-keys" in result.stderr
        assert "Traceback" not in result.stderr

    def test_a_key_without_a_list_of_clients_is_refused(self, tmp_path):
        _, secret = zmq.auth.create_certificates(tmp_path, "hub")
        assert "go together" in run_hub("--data-dir", tmp_path, "--key-file", secret).stderr

    def test_a_second_hub_on_one_folder_is_refused(self, hub):
        own = f"tcp://127.0.0.1:{free_port()}"
        result = run_hub("--data-dir", hub.folder / "data", "--bind", own)
        assert (result.returncode, "in use by another process" in result.stderr) == (1, True)


class TestBadInput:
    @pytest.mark.parametrize(
        ("frames", "cause"),
        [
            ([b"\xc1"], "not MessagePack"),
            ([b"\x91" * 5000], "not MessagePack"),
            ([b"\xdd\xff\xff\xff\xff"], "not MessagePack"),
            ([pack({"a": 1})], "is not [name"),
            ([pack(["hello", 1, [1, ""], 2**63]), b""], "lacks its attachments"),
            ([pack(["list", 1, [], 0])], "must be hello"),
            ([pack(["hello", 1, [2, ""], 0])], "speaks version 1"),
            ([pack(["hello", 1, [1, "a/b"], 0])], "a prefix must match"),
        ],
    )
    def test_a_bad_opening_is_told_why(self, hub, dial, frames, cause):
        speaker = Speaker(dial(hub, "hub", zmq.DEALER))
        speaker.socket.send_multipart(frames)
        name, _, (reason,) = speaker.read()
        assert name == "bye" and cause in reason

    @pytest.mark.parametrize(
        ("command", "cause"),
        [
            (["release"], "unknown command"),
            (["consume", "jobs", 65_536], "less than or equal to 65535"),
            (["declare", "n" * 1025, None], "at most 1024"),
            (["publish", [["", "jobs", batch(body=["text"])]], False], "bad body column"),
            (["publish", [["", "jobs", batch(body=[None])]], False], "attachments"),
            (["publish", [["", "jobs", batch(headers=[{b"a": 1}])]], False], "bad headers"),
            (["publish", [["", "jobs", batch(reply_to=[[None], [1]])]], False], "bad reply-to"),
        ],
    )
    def test_a_bad_call_is_refused_and_the_session_goes_on(self, hub, dial, command, cause):
        speaker = Speaker(dial(hub, "hub", zmq.DEALER), "bad.")
        answer, (kind, text) = speaker.call(*command)
        assert (answer, kind) == ("error", "Invalid") and cause in text
        assert speaker.call("list") == ("ok", [[]])

    def test_damaged_commands_harm_neither_the_hub_nor_a_reader(self, hub, dial, make_driver):
        chance = random.Random(1)
        junk = [None, True, -1, 0, 2**63, 1.5, "", "jobs", b"", [], [[]], {}, {"a": []}]
        junk += [Typed("D", "x"), Typed("D", [9**9, 1]), Typed("s", [Typed("s", 1)])]
        sound = [
            ["publish", [["", "jobs", batch()], ["amq.topic", "a", batch()]], False],
            ["publish", [["", "jobs", batch()]], True],
            *(["consume", "other", 5], ["listen", "a.#"], ["declare", "other", 5]),
            *(["window", 2, 9], ["settle", 2, [0, 1]], ["credit", 5], ["close", 2], ["find", "x"]),
        ]

        def damaged(value):
            if isinstance(value, list) and value and chance.random() < 0.85:
                at = chance.randrange(len(value))
                return [*value[:at], damaged(value[at]), *value[at + 1 :]]
            if isinstance(value, dict) and chance.random() < 0.85:
                return {**value, "x": chance.choice(junk)}
            return chance.choice(junk)

        driver = make_driver(hub.url).connect()
        driver.declare("jobs")
        speaker = Speaker(dial(hub, "hub", zmq.DEALER), driver.context.prefix)
        answers = []
        for id_ in range(2, 3000):
            name, *arguments = chance.choices(sound, [9, 9] + [1] * 8)[0]
            changed = damaged(arguments)
            speaker.send(name, id_, *(changed if isinstance(changed, list) else [changed]))
            while (command := speaker.read())[1] != id_:
                assert command[0] != "bye", command
            answers.append(command[0])
        assert answers.count("ok") > 100 and answers.count("error") > 1000
        stored = [each.message for each in driver.consume("jobs", 65_535).rest()]
        assert stored and all(isinstance(as_text(each.headers), str) for each in stored)
        assert len(unpack_messages(pack_messages(stored))) == len(stored)

    def test_damaged_bytes_are_decoded_or_called_invalid(self):
        chance, outcomes = random.Random(2), set()
        (sound,) = protocol.encode("publish", 1, batch())
        for _ in range(20_000):
            frame = bytearray(sound)
            for _ in range(chance.randint(1, 3)):
                frame[chance.randrange(len(frame))] = chance.randrange(256)
            try:
                for command in protocol.decode([bytes(frame)]):
                    attachments = [b""] * protocol.check_batch(command.arguments)
                    pack_messages(protocol.read_batch(command.arguments, iter(attachments)))
                outcomes.add("decoded")
            except Invalid:
                outcomes.add("refused")
        assert outcomes == {"decoded", "refused"}

    def test_a_frame_that_claims_to_be_too_long_ends_the_connection(self, hub, dial):
        raw = dial(hub, "hub", zmq.STREAM)
        peer, _ = raw.recv_multipart()
        greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(64, b"\0")
        ready = b"\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
        raw.send_multipart([peer, greeting + b"\x04" + bytes([len(ready)]) + ready])
        heard = b""
        while b"ROUTER" not in heard:
            heard += raw.recv_multipart()[1]
        raw.send_multipart([peer, b"\x02" + (protocol.MAX_FRAME_BYTES + 1).to_bytes(8)])
        assert raw.recv_multipart() == [peer, b""]


class TestPlainSockets:
    @pytest.fixture
    def driver(self, hub, make_driver):
        return make_driver(hub.url, prefix=PREFIX).connect()

    def test_push_fills_a_queue(self, hub, dial, driver):
        push = dial(hub, "queue_in", zmq.PUSH)
        for n in range(2000):
            push.send(b"%d" % n)
        got = driver.consume("inbox").drain(2000)
        assert numbers(got) == list(range(2000))
        assert len({each.message.id for each in got}) == 2000
        assert got[0].message.is_native and got[0].message.destination == ("", "inbox")

    def test_pull_takes_from_a_queue_only_while_it_is_connected(self, hub, dial, driver):
        outbox = driver.declare("outbox")
        driver.send(numbered(outbox, range(3000), 5000))
        assert driver.call("find_queue", "outbox") == (3000, 0)
        pull = dial(hub, "queue_out", zmq.PULL, rcvhwm=1)
        assert [int(pull.recv()) for _ in range(3000)] == list(range(3000))
        pull.close()
        wait_until(lambda: driver.call("find_queue", "outbox") == (0, 0))

    def test_pub_reaches_listeners(self, hub, dial, driver):
        listener = driver.listen("prices.*")
        publisher = dial(hub, "topics_in", zmq.XPUB)
        publisher.recv()  # the hub's subscription
        for frames in (
            [b"no body"],
            [b"other", b"0"],
            [b"prices.\xff", b"1"],
            [b"prices.eu", b"2"],
        ):
            publisher.send_multipart(frames)
        got = listener.take(2)
        assert (numbers(got), got[1].destination) == ([1, 2], topic_address("prices.eu"))

    def test_sub_hears_its_own_tenants_topics(self, hub, dial, driver, make_driver):
        subscriber = dial(hub, "topics_out", zmq.SUB, subscribe=b"prices.")
        stranger = make_driver(hub.url).connect()

        def heard():
            stranger.post("prices.eu", [0])
            driver.post("other", [0])
            driver.post("prices.eu", [1])
            return subscriber.poll(20)

        wait_until(heard)  # nothing tells a SUB socket when its subscription has arrived
        stranger.post("prices.eu", [0])
        driver.post("prices.eu", [2])
        while (frames := subscriber.recv_multipart()) != [b"prices.eu", b"2"]:
            assert frames == [b"prices.eu", b"1"]

    def test_req_calls_a_proxys_worker(self, hub, dial, driver):
        callers = [dial(hub, "requests_in", zmq.REQ) for _ in range(2)]
        for n, caller in enumerate(callers):
            caller.send(b"%d" % n)
        for request in driver.consume("calls").drain(2):
            to = Address(NATIVE, driver.replies.verify(request.message.reply_to.key))
            assert driver.publish((to, [message(to, b"re " + request.message.body)])) == []
        assert [caller.recv() for caller in callers] == [b"re 0", b"re 1"]

    def test_rep_answers_a_proxys_caller_and_a_native_one(self, hub, dial, driver):
        worker = dial(hub, "requests_out", zmq.REP)
        work, answers = driver.declare("work"), driver.declare(temporary_name())
        reply_to = Address(REPLY, answers.key)
        driver.send([message(work, b"1", {"correlation-id": "c", "x": "y"}, reply_to=reply_to)])
        worker.send(b"re " + worker.recv())
        (answer,) = driver.consume(answers.key).take(1)
        assert (answer.message.body, answer.message.headers) == (b"re 1", {"correlation-id": "c"})

        caller = dial(hub, "requests_in", zmq.REQ)
        caller.send(b"2")
        (request,) = driver.consume("calls").drain(1)
        assert driver.publish((work, [request.message])) == []
        worker.send(b"re " + worker.recv())
        assert caller.recv() == b"re 2"


class TestThroughTheProxy:
    @pytest.fixture
    def client(self, hub, start_proxy):
        return start_proxy(url=hub.url, prefix=PREFIX).stomp()

    def test_stomp_clients_and_plain_sockets_exchange_messages_and_calls(self, hub, dial, client):
        client.subscribe("/queue/inbox")
        dial(hub, "queue_in", zmq.PUSH).send(b"pushed")
        assert client.message().body == b"pushed"

        client.send("/queue/outbox", "pulled")
        assert dial(hub, "queue_out", zmq.PULL).recv() == b"pulled"

        client.subscribe("/topic/prices.*")
        publisher = dial(hub, "topics_in", zmq.XPUB)
        publisher.recv()
        publisher.send_multipart([b"prices.eu", b"7"])
        assert client.message()["destination"] == "/topic/prices.eu"

        worker = dial(hub, "requests_out", zmq.REP)
        client.send("/queue/work", "ping", reply_to="/temp-queue/a", correlation_id="c")
        worker.send(worker.recv().upper())
        answer = client.message()
        assert (answer.body, answer["correlation-id"]) == (b"PING", "c")

        client.subscribe("/queue/calls")
        caller = dial(hub, "requests_in", zmq.REQ)
        caller.send(b"ping")
        client.send(client.message()["reply-to"], "pong")
        assert caller.recv() == b"pong"

    def test_a_call_is_answered_by_a_worker_on_another_proxy(self, hub, start_proxy, client):
        worker = start_proxy(url=hub.url, prefix=PREFIX).stomp()
        worker.subscribe("/queue/remote")
        client.send("/queue/remote", "ping", reply_to="/temp-queue/a")
        worker.send(worker.message()["reply-to"], "pong")
        assert client.message().text == "pong"
