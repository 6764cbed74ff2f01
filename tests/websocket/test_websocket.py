import ssl

import pytest
import trustme
from websocket import ABNF, WebSocketBadStatusException

from tests.support.steps import drain
from tests.support.stomp import unique
from tests.support.websocket import connect_websocket, dial_websocket


@pytest.fixture
def queue():
    return f"/queue/{unique()}"


def test_text_comes_as_text_and_other_bytes_as_binary_unchanged(proxy, queue):
    browser, other = connect_websocket(proxy), proxy.stomp()
    browser.subscribe(queue)
    bodies = {b"plain": False, "olá\0".encode(): False, b"\xff\xfe\0": True, b"\xed\xa0\x80": True}
    for sender in (other, browser):
        for body, is_binary in bodies.items():
            sender.send(queue, body, wait=False)
            assert (browser.message().body, browser.was_binary) == (body, is_binary)


@pytest.mark.parametrize(
    ("path", "offered", "chosen"),
    [
        ("/ws", ["v10.stomp", "chat", "v12.stomp"], "v12.stomp"),
        ("/api/senders?x=1", ["v11.stomp"], "v11.stomp"),
        ("/", None, None),
    ],
)
def test_any_path_with_the_best_subprotocol_or_none(embedded_proxy, path, offered, chosen):
    client = connect_websocket(embedded_proxy, path=path, subprotocols=offered)
    assert client.socket.getheaders().get("sec-websocket-protocol") == chosen


def test_another_protocol_is_refused(embedded_proxy):
    with pytest.raises(WebSocketBadStatusException, match="400"):
        dial_websocket(embedded_proxy, subprotocols=["mqtt"])


def test_only_listed_origins_and_the_servers_own_are_let_in(start_proxy):
    proxy = start_proxy({"http": {"origins": ["https://shop.example"]}}, listeners=["http"])
    port = proxy.ports["http"]
    connect_websocket(proxy, origin="https://shop.example")
    connect_websocket(proxy, origin=f"http://127.0.0.1:{port}")
    connect_websocket(proxy, suppress_origin=True)
    others = ["http://shop.example", "https://shop.example.org", "http://127.0.0.1:1", "null"]
    rebound = {"origin": f"http://rebound.example:{port}", "host": f"rebound.example:{port}"}
    for options in [rebound, *({"origin": origin} for origin in others)]:
        with pytest.raises(WebSocketBadStatusException, match="403"):
            dial_websocket(proxy, **options)


def test_frames_may_be_split_joined_and_fragmented(embedded_proxy, queue):
    client = connect_websocket(embedded_proxy)
    client.subscribe(queue)
    frame = client.encode("SEND", body="é", destination=queue)
    client.write(frame[:5], frame[5:] + frame, b"\n")
    client.socket.send_frame(ABNF.create_frame(frame[:-2], ABNF.OPCODE_TEXT, fin=0))
    client.socket.ping()
    client.socket.send_frame(ABNF.create_frame(frame[-2:], ABNF.OPCODE_CONT))
    assert client.texts(3) == ["é"] * 3


def test_a_fault_in_websocket_itself_closes_the_connection(embedded_proxy):
    client = connect_websocket(embedded_proxy)
    client.socket.send_frame(ABNF.create_frame(b"continues nothing", ABNF.OPCODE_CONT))
    assert (client.until_closed(), client.close_code) == ([], 1002)


@pytest.mark.parametrize("end", [b"\xff\0", b"\xed\xa0\x80\0", b"\xc0\x80\0", b"\xc3"])
def test_text_that_is_not_utf8_closes_the_connection_and_is_not_sent(embedded_proxy, queue, end):
    client = connect_websocket(embedded_proxy)
    client.send(queue, "before")
    client.socket.send(f"SEND\ndestination:{queue}\n\n".encode() + end, ABNF.OPCODE_TEXT)
    client.write(b"\0")
    assert (client.until_closed(), client.close_code) == ([], 1007)
    assert drain(embedded_proxy.stomp(), queue) == ["before"]


def test_text_may_be_cut_within_a_character(embedded_proxy, queue):
    client, body = connect_websocket(embedded_proxy), "é€😀" * 20_000
    frame = f"SEND\ndestination:{queue}\nreceipt:r\n\n{body}\0".encode()
    client.socket.send_frame(ABNF.create_frame(frame[:-4], ABNF.OPCODE_TEXT, fin=0))
    client.socket.send_frame(ABNF.create_frame(frame[-4:-3], ABNF.OPCODE_CONT, fin=0))
    client.socket.send_frame(ABNF.create_frame(frame[-3:], ABNF.OPCODE_CONT))
    client.expect("RECEIPT")
    assert drain(embedded_proxy.stomp(), queue) == [body]


@pytest.mark.parametrize("logs_in", [False, True])
def test_a_frame_over_the_limit_is_refused_before_it_has_all_come(embedded_proxy, logs_in):
    client = (connect_websocket if logs_in else dial_websocket)(embedded_proxy)
    start = b"SEND\ndestination:/queue/a\n\n" + b"x" * ((17 if logs_in else 1) << 20)
    client.socket.send_frame(ABNF.create_frame(start, ABNF.OPCODE_BINARY, fin=0))
    assert "limit" in client.error().reason
    assert client.close_code == 1000


def test_a_send_just_before_the_close_is_delivered(embedded_proxy, queue):
    client = dial_websocket(embedded_proxy)
    client.write(
        client.encode("CONNECT", accept_version="1.2", login="guest", passcode="guest"),
        client.encode("SEND", body="last words", destination=queue),
    )
    client.socket.close()
    reader = embedded_proxy.stomp()
    reader.subscribe(queue)
    assert reader.texts(1) == ["last words"]


@pytest.mark.parametrize("secure", [False, True])
def test_what_a_stalled_subscriber_never_took_goes_to_the_next(start_proxy, tmp_path, secure):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    listener = {"protocol": "http", "tls": {"cert_file": str(pem)} if secure else None}
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    proxy, options = start_proxy(listeners=["stomp", listener]), {"tls": trust if secure else None}
    stalled, bodies = connect_websocket(proxy, **options), [f"{n:04}" * 50_000 for n in range(200)]
    stalled.subscribe("/queue/q", ack="auto")
    proxy.stomp().send_all("/queue/q", bodies)
    stalled.close()

    reader = connect_websocket(proxy, **options)
    reader.subscribe("/queue/q", ack="auto")
    got = set()
    # Those that fitted in the sockets' buffers are gone, as auto ack allows.
    while not got.issuperset(bodies[60:]):
        got.add(reader.message().text)
    reader.disconnect()
    assert proxy.terminate() == 0


def test_heart_beats_flow_and_silence_ends_the_connection(embedded_proxy):
    client = dial_websocket(embedded_proxy)
    client.connect(login="guest", passcode="guest", heart_beat="300,250")
    assert "heart-beat" in client.error().reason
    assert client.beats >= 2


def test_frames_either_side_of_each_length_field_arrive_whole(embedded_proxy, queue):
    client = connect_websocket(embedded_proxy)
    client.subscribe(queue)
    bodies = [b"x" * size for size in (0, *range(65_330, 65_430, 7), 300_000)]
    client.send_all(queue, bodies)
    assert [message.body for message in client.messages(len(bodies))] == bodies
