"""Bad input gets one ERROR that names the cause, then a close, and hurts nobody else."""

import pytest

from tests.support.proxy import Proxy, tenant
from tests.support.steps import EACH, drain, new_queue, new_topic, numbered, rest
from tests.support.stomp import Refused

SEND = "SEND\ndestination:/queue/refused\n"
SUBSCRIBE = "SUBSCRIBE\nid:bad\ndestination:/queue/refused\n"
BAD_FRAMES = [
    ("rabbitmq", "SHOUT\n", "SHOUT"),
    ("rabbitmq", "CONNECT\n", "already"),
    ("rabbitmq", "SEND\n", "destination"),
    ("rabbitmq", "SEND\ndestination:\n", "destination"),
    ("rabbitmq", "SEND\ndestination:/queue/\n", "/queue/"),
    ("rabbitmq", "SEND\ndestination:/nowhere/x\n", "/nowhere/x"),
    ("rabbitmq", f"SEND\ndestination:/queue/{'x' * 300}\n", "255"),
    ("rabbitmq", "SEND\ndestination:/exchange/absent/key\n", "absent"),
    ("rabbitmq", SEND + "odd\n", "colon"),
    ("rabbitmq", SEND + "a:\\t\n", "escape"),
    ("rabbitmq", SEND + "content-length:many\n", "content-length"),
    ("rabbitmq", SEND + "transaction:absent\n", "absent"),
    ("rabbitmq", SEND + "priority:high\n", "priority"),
    ("rabbitmq", SEND + "expiration:soon\n", "expiration"),
    ("rabbitmq", SEND + "expiration:-1\n", "expiration"),
    ("rabbitmq", SEND + "x-delay:later\n", "x-delay"),
    ("rabbitmq", SEND + "x-delay:99999999999999\n", "x-delay"),
    ("rabbitmq", SEND + "x-max-length:few\n", "x-max-length"),
    ("activemq", SEND + "expires:never\n", "expires"),
    ("activemq", SEND + "AMQ_SCHEDULED_DELAY:1.5\n", "AMQ_SCHEDULED_DELAY"),
    ("activemq", SEND + "AMQ_SCHEDULED_REPEAT:x\n", "AMQ_SCHEDULED_REPEAT"),
    ("activemq", SEND + "AMQ_SCHEDULED_CRON:61 * * * *\n", "AMQ_SCHEDULED_CRON"),
    ("activemq", SEND + "AMQ_SCHEDULER_ACTION:REMOVEALL\n", "admin API"),
    ("activemq", SUBSCRIBE + "transformation:jms-map-json\n", "transformation"),
    ("artemis", SEND + "_AMQ_SCHED_DELIVERY:noon\n", "_AMQ_SCHED_DELIVERY"),
    ("artemis", "SEND\ndestination:a\ndestination-type:BROADCAST\n", "destination-type"),
    ("rabbitmq", "SUBSCRIBE\nid:bad\n", "destination"),
    ("rabbitmq", "SUBSCRIBE\nid:held\ndestination:/queue/refused\n", "held"),
    ("rabbitmq", "SUBSCRIBE\nid:bad\ndestination:/amq/queue/absent\n", "absent"),
    ("rabbitmq", SUBSCRIBE + "ack:maybe\n", "ack"),
    ("rabbitmq", SUBSCRIBE + "prefetch-count:-1\n", "prefetch-count"),
    ("rabbitmq", SUBSCRIBE + "x-dead-letter-routing-key:k\n", "x-dead-letter-exchange"),
    ("activemq", SUBSCRIBE + "selector:a = = 1\n", "selector"),
    ("activemq", SUBSCRIBE + "activemq.prefetchSize:x\n", "activemq.prefetchSize"),
    ("activemq", "SUBSCRIBE\nid:bad\ndestination:/queue/>\nbrowser:true\n", "browser"),
    ("activemq", "SUBSCRIBE\nid:bad\ndestination:/topic/t\nbrowser:true\n", "browser"),
    ("artemis", SUBSCRIBE + "consumer-window-size:wide\n", "consumer-window-size"),
    ("rabbitmq", "UNSUBSCRIBE\nid:absent\n", "absent"),
    ("rabbitmq", "ACK\nid:absent\n", "absent"),
    ("rabbitmq", "NACK\n", "id"),
    ("rabbitmq", "BEGIN\n", "transaction"),
    ("rabbitmq", "BEGIN\ntransaction:open\n", "open"),
    ("rabbitmq", "COMMIT\ntransaction:absent\n", "absent"),
    ("rabbitmq", "ABORT\ntransaction:absent\n", "absent"),
]


@pytest.mark.parametrize(("dialect", "head", "cause"), BAD_FRAMES, ids=lambda text: text[-30:])
def test_a_bad_frame_ends_its_connection_and_loses_nothing(embedded_proxy, dialect, head, cause):
    client, queue = embedded_proxy.stomp(dialect), new_queue()
    client.subscribe(queue, id="held", ack=EACH)
    client.send(queue, "unacknowledged")
    client.message()
    client.request("BEGIN", transaction="open")
    client.write(
        client.encode("SEND", {"destination": queue, "receipt": "good"}, "before"),
        head.replace("\n", "\nreceipt:bad\n", 1).encode() + b"\n\0",
        client.encode("SEND", {"destination": queue}, "after"),
    )
    assert client.expect("RECEIPT")["receipt-id"] == "good"
    error = client.error()
    assert cause in error.reason
    assert error["receipt-id"] == "bad"
    assert drain(embedded_proxy.stomp(dialect), queue) == ["unacknowledged", "before"]


@pytest.mark.parametrize(
    ("wire", "cause"),
    [
        (b"SEND\ndestination:/queue/refused\n\n\0", "CONNECT"),
        (
            b"CONNECT\naccept-version:1.2\nlogin:guest\npasscode:guest\nheart-beat:x\n\n\0",
            "heart-beat",
        ),
        (b"\xff\xfe\n\n\0", "UTF-8"),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n\0", "CONNECT"),
    ],
)
def test_a_bad_opening_is_refused(embedded_proxy, wire, cause):
    client = embedded_proxy.dial()
    client.write(wire)
    assert cause in client.error().reason


# Each of these would end a channel or a connection if a broker got it as it stands.
UPSETTING = [
    {"user-id": "somebody-else"},
    {"CC": "elsewhere", "BCC": "elsewhere"},
    {"correlation-id": "c" * 300},
    {"h" * 300: "long name"},
    {"wide": "w" * 40_000},
    {"priority": "300"},
    {"timestamp": "yesterday"},
    {"expires": "never"},
    {"expiration": "9" * 15},
    {"JMSXGroupSeq": "first", "JMSXDeliveryCount": "often"},
    {"transformation": "jms-map-json", "amq-msg-type": "odd"},
    {"reply-to": "a,b?c=d"},
]


def test_no_header_upsets_a_broker_connection_that_others_share(proxy):
    bystander, held, queue = proxy.stomp(), new_queue(), new_queue()
    bystander.subscribe(held, ack=EACH)
    bystander.send(held)
    message = bystander.message()
    accepted = []
    for number, headers in zip(numbered(99), UPSETTING, strict=False):
        client = proxy.stomp()
        client.send(queue, number, headers, receipt="r", wait=False)
        answer = client.read()
        if answer.command == "RECEIPT":
            accepted.append(number)
        else:
            assert "unknown" not in answer.reason, headers
    assert drain(proxy.stomp(), queue) == accepted
    bystander.ack(message)
    assert rest(bystander, held) == []


LIMITS = {
    "frame_bytes": 100_000,
    "header_count": 20,
    "header_bytes": 2000,
    "login_seconds": 2,
    "open_transactions": 3,
    "transaction_bytes": 150_000,
    "subscriptions": 4,
    "unconfirmed_bytes": 50_000,
    "topic_buffer_bytes": 1_000_000,
    "slow_subscriber_seconds": 1,
    "delay_ms": 5000,
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    config = {
        "limits": LIMITS,
        "backends": {"main": {"url": "embedded:"}},
        "tenants": {"main": tenant(), "eager": tenant(dialect="activemq")},
    }
    with Proxy(config, tmp_path_factory.mktemp("limited")) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("start", "limit"),
    [
        (SEND + "content-length:100001\n\n", "frame_bytes"),
        (SEND + "\n" + "x" * 100_001, "frame_bytes"),
        (SEND + "a:" + "x" * 2001, "header_bytes"),
        (SEND + "a:b\n" * 20 + "\n", "header_count"),
    ],
    ids=["announced", "unannounced", "wide", "many"],
)
def test_an_oversized_frame_is_refused_before_it_ends(limited, start, limit):
    client = limited.stomp()
    client.write(start.encode())
    assert str(LIMITS[limit]) in client.error().reason


@pytest.mark.parametrize(
    ("limit", "allowed", "step"),
    [
        ("open_transactions", 2, lambda client, n: client.request("BEGIN", transaction=n)),
        ("subscriptions", 4, lambda client, n: client.subscribe(new_topic())),
        (
            "subscriptions",
            4,
            lambda client, n: client.send("/topic/t", reply_to=f"/temp-queue/{n}"),
        ),
        ("transaction_bytes", 2, lambda c, n: c.send("/topic/t", "x" * 60_000, transaction="t")),
        ("delay_ms", 2, lambda client, n: client.send("/topic/t", x_delay=4999 + n)),
    ],
)
def test_a_connection_gets_as_much_as_a_limit_allows_and_no_more(limited, limit, allowed, step):
    client = limited.stomp("eager")  # its dialect receipts a send before the COMMIT
    client.request("BEGIN", transaction="t")
    for number in range(allowed):
        step(client, number)
    with pytest.raises(Refused, match=str(LIMITS[limit])):
        step(client, allowed)


def test_a_client_that_never_logs_in_is_dropped_but_one_that_did_is_not(limited):
    prompt, dawdler = limited.stomp(), limited.dial()
    dawdler.write(b"CONNECT\n")
    assert "2" in dawdler.error().reason
    prompt.disconnect()


def test_a_stuck_topic_subscriber_is_closed_without_a_gap_and_stalls_nobody(limited):
    topic, stuck, healthy = new_topic(), limited.stomp(), limited.stomp()
    stuck.subscribe(topic, ack=EACH, prefetch_count=1)
    healthy.subscribe(topic)
    for number in numbered(30):
        healthy.send(topic, "x" * 50_000, n=number)
        assert healthy.message()["n"] == number
    assert "slow" in stuck.error().reason
    assert [message["n"] for message in stuck.inbox] == ["0"]


def test_a_deep_queue_never_pauses_its_producer(limited):
    client, queue = limited.stomp(), new_queue()
    client.subscribe(queue, ack=EACH, prefetch_count=1)
    client.send_all(queue, ["x" * 90_000] * 100)
    for _ in range(100):
        client.ack(client.message())
