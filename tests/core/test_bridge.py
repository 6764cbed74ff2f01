from urllib.parse import urlsplit

from tests.support.stomp import Client


def test_a_durable_subscription_collects_from_native_publishers_once(backend_url, start_proxy):
    bindings = [{"exchange": "amq.topic", "destination": "q", "key": key} for key in ("a.*", "a.#")]
    proxy = start_proxy(url=backend_url("activemq"), queues={"q": {}}, bindings=bindings)
    client, durable = proxy.stomp(), {"id": "d", "durable": "true", "auto-delete": "false"}
    client.subscribe("/topic/a.b", durable)
    client.unsubscribe("d")
    client.send("/topic/a.b", "proxied")
    with Client(urlsplit(backend_url("activemq")).port).connect() as native:
        native.send_all(f"/topic/{proxy.prefix()}a.b", ["native", "end"])
    for destination, headers in (("/topic/a.b", durable), ("/queue/q", None)):
        client.subscribe(destination, headers)
        assert client.texts_until("end") == ["proxied", "native"]
