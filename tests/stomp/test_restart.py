"""What outlives the proxy's process."""

import contextlib
import threading

from tests.support.steps import EACH, drain, name_of, new_queue, new_topic, numbered, refusal, rest


def test_a_crash_in_mid_stream_loses_nothing_that_was_promised(start_proxy, backend, backend_url):
    """One crash serves for every kind of state, since starting a proxy is what takes the time."""
    proxy = start_proxy(url=backend_url(backend))
    stream, jobs, results, later, topic = *(new_queue() for _ in range(4)), new_topic()
    durable = {"id": "d", "durable": True, "auto-delete": False}
    client = proxy.stomp()
    client.subscribe(topic, **durable)
    client.disconnect()
    client = proxy.stomp()
    client.send(topic, "collected")
    client.send(later, "delayed", x_delay=3000, x_max_length=7)
    client.send_all(jobs, numbered(50))
    client.subscribe(jobs, ack=EACH)
    in_hand = client.messages(50)

    producer = proxy.stomp()
    frames = [
        producer.encode("SEND", {"destination": stream}, n, receipt=n) for n in numbered(5000)
    ]

    def pour():
        with contextlib.suppress(OSError):
            for frame in frames:
                producer.socket.sendall(frame)

    pouring = threading.Thread(target=pour)
    pouring.start()
    receipts = [producer.expect("RECEIPT") for _ in range(200)]
    for job in in_hand[1:]:
        client.send(results, job.body, wait=False)
        client.ack(job, wait=False)
    receipts.append(producer.expect("RECEIPT"))
    proxy.kill()
    receipts += producer.until_closed()
    pouring.join()

    client = proxy.start().stomp()
    survivors = drain(client, stream)
    assert survivors == numbered(len(survivors))
    assert len(survivors) >= len(receipts)
    undone = drain(client, jobs)
    assert undone[0] == "0"
    assert {*undone, *drain(client, results)} == set(numbered(50))
    client.subscribe(topic, **durable)
    assert rest(client, topic) == ["collected"]
    client.subscribe(f"/amq/queue/{name_of(later)}")
    assert client.message().text == "delayed"
    assert "x-max-length" in refusal(client, "send", later, x_max_length=8)


def test_after_a_clean_stop_only_the_unacknowledged_come_again(start_proxy, backend, backend_url):
    proxy, queue = start_proxy(url=backend_url(backend)), new_queue()
    client = proxy.stomp()
    client.send_all(queue, numbered(5))
    client.subscribe(queue, ack=EACH)
    messages = client.messages(5)
    for index in (1, 2, 4):
        client.ack(messages[index])
    assert proxy.terminate() == 0
    assert drain(proxy.start().stomp(), queue) == ["0", "3"]


def test_a_tenant_may_make_transience_the_default(start_proxy):
    proxy, queue = start_proxy(persistent=False), new_queue()
    client = proxy.stomp()
    client.send(queue, "transient")
    client.send(queue, "durable", persistent=True)
    client.subscribe(queue, selector="JMSDeliveryMode = 'PERSISTENT'", ack=EACH)
    assert client.message().text == "durable"
    assert "durable" in drain(proxy.restart().stomp(), queue)
