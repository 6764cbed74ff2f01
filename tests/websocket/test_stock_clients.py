"""Other people's clients, unchanged."""

import queue
import shutil
import subprocess
from pathlib import Path

import pytest
import stomp

from tests.brokers.base import accepts, free_port
from tests.brokers.fetch import Unavailable, maven_jars, npm_package
from tests.support.proxy import wait_until
from tests.support.stomp import PATIENCE, unique
from tests.support.websocket import WebSocketClient

SPRING = [
    "org.springframework.boot:spring-boot-starter-websocket:3.5.6",
    "org.springframework.boot:spring-boot-starter-reactor-netty:3.5.6",
]
CONNECT = """url => new Promise(settled => {
    window.got = [];
    window.client = new StompJs.Client({
        brokerURL: url,
        connectHeaders: {login: "guest", passcode: "guest"},
        heartbeatIncoming: 500,
        reconnectDelay: 0,
        onConnect: () => settled(client.webSocket.protocol),
        onWebSocketClose: event => settled(window.closing = [event.code, event.wasClean]),
    });
    client.activate();
})"""
SUBSCRIBE = """() => { client.subscribe("/queue/in", message => {
    got.push([...message.binaryBody]);
    message.ack();
    if (message.headers["reply-to"]) {
        client.publish({destination: message.headers["reply-to"], body: `re: ${message.body}`});
    }
}, {ack: "client-individual"}) }"""


def fetched(fetch, *arguments):
    try:
        return fetch(*arguments)
    except Unavailable as reason:
        pytest.skip(str(reason))


def test_stomp_py(embedded_proxy):
    got, destination = queue.Queue(), f"/queue/{unique()}"

    class Listener(stomp.ConnectionListener):
        def on_message(self, frame):
            got.put(frame.body)

    address = ("127.0.0.1", embedded_proxy.ports["http"])
    connection = stomp.WSConnection([address], auto_decode=False)
    connection.set_listener("", Listener())
    connection.connect("guest", "guest", wait=True)
    connection.subscribe(destination, id="1")
    for body in ("olá".encode(), b"\xff\xfe"):  # it calls both text
        connection.send(destination, body)
        assert got.get(timeout=PATIENCE) == body
    connection.disconnect()


def test_stompjs_in_a_browser(start_proxy, page, site):
    script = fetched(npm_package, "@stomp/stompjs", "7.5.0") / "bundles/stomp.umd.js"
    proxy = start_proxy({"http": {"origins": [site]}}, listeners=["stomp", "http"])
    url = f"ws://127.0.0.1:{proxy.ports['http']}/ws"

    page.goto(site.replace("127.0.0.1", "localhost"))
    page.add_script_tag(path=script)
    assert page.evaluate(CONNECT, url) == [1006, False]

    page.goto(site)
    page.add_script_tag(path=script)
    assert page.evaluate(CONNECT, url) == "v12.stomp"
    page.evaluate(SUBSCRIBE)
    other = proxy.stomp()
    other.send("/queue/in", "olá", reply_to="/temp-queue/r")
    assert other.message().text == "re: olá"
    other.send("/queue/in", b"\xff\x00\xfe")
    page.wait_for_function("got.length == 2")
    assert page.evaluate("got[1]") == [255, 0, 254]

    other.subscribe("/queue/out")
    page.evaluate("client.publish({destination: '/queue/out', binaryBody: Uint8Array.of(200, 0)})")
    assert other.message().body == b"\xc8\x00"
    page.evaluate("client.publish({destination: '/queue/mqproxy.reserved'})")
    page.wait_for_function("window.closing")
    assert page.evaluate("closing") == [1000, True]


def test_a_spring_applications_broker_relay(start_proxy, tmp_path):
    jars, proxy = fetched(maven_jars, "spring", SPRING), start_proxy()
    port, log = free_port(), tmp_path / "spring.log"
    command = [
        *(shutil.which("java"), "-XX:TieredStopAtLevel=1", "-cp", jars / "*"),
        f"-Drelay.port={proxy.ports['stomp']}",
        Path(__file__).with_name("RelayApplication.java"),
        *(f"--server.port={port}", "--server.address=127.0.0.1"),
    ]

    def is_up():
        assert application.poll() is None, log.read_text()
        return "relay available: true" in log.read_text() and accepts(port)

    with log.open("w") as output:
        application = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        wait_until(is_up, 3 * PATIENCE)
        with WebSocketClient(port) as ann, WebSocketClient(port) as bob:
            for browser in (ann, bob):
                browser.connect()
                browser.subscribe("/topic/room")
                browser.subscribe("/user/queue/private")
            bob.send("/app/whisper", "to himself", wait=False)
            private = bob.message()
            assert private.text == "whispered to himself"
            assert private["destination"] == "/user/queue/private"
            ann.send("/app/say", "hello", wait=False)
            assert ann.texts(1) == bob.texts(1) == ["said hello"]
            proxy.stomp().send("/topic/room", "from outside")
            assert ann.texts(1) == bob.texts(1) == ["from outside"]
        assert "relay available: false" not in log.read_text()
    finally:
        application.kill()
        application.wait()
