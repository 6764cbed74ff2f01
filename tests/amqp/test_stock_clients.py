"""Stock clients, with their default settings, on every backend."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import aio_pika
import amqp
import pika
import pytest
from celery import Celery

from tests.support.proxy import shared_tenant, wait_until
from tests.support.stomp import PATIENCE, unique

CELERY = shared_tenant("celery")  # its queues and exchanges have fixed names
HEADERS = {"text": "é", "n": 2**40, "flag": True, "none": None, "list": [1, "a"], "map": {"k": 1.5}}


@pytest.fixture
def url(proxy):
    return f"amqp://guest:guest@127.0.0.1:{proxy.ports['amqp']}/"


def test_pika(url):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel, queue = connection.channel(), unique()
        channel.queue_declare(queue, durable=True)
        channel.confirm_delivery()
        with pytest.raises(pika.exceptions.UnroutableError):
            channel.basic_publish("", unique(), b"", mandatory=True)
        replies = channel.consume("amq.rabbitmq.reply-to", auto_ack=True, inactivity_timeout=0.01)
        next(replies)
        asking = pika.BasicProperties(reply_to="amq.rabbitmq.reply-to", headers=HEADERS)
        channel.basic_publish("", queue, b"ping", asking)

        worker = connection.channel()
        worker.basic_qos(prefetch_count=1)
        method, properties, body = next(worker.consume(queue, inactivity_timeout=PATIENCE))
        assert (properties.headers, body) == (HEADERS, b"ping")
        worker.basic_publish("", properties.reply_to, b"pong")
        worker.basic_ack(method.delivery_tag)
        assert wait_until(lambda: next(replies)[2]) == b"pong"

        with pytest.raises(pika.exceptions.ChannelClosedByBroker, match="404"):
            connection.channel().queue_declare(unique(), passive=True)


def test_py_amqp(proxy):
    with amqp.Connection(f"127.0.0.1:{proxy.ports['amqp']}", confirm_publish=True) as connection:
        channel, exchange, received = connection.channel(), unique("x"), []
        with pytest.raises(amqp.NotFound):
            channel.queue_declare(unique(), passive=True)
        channel.exchange_declare(exchange, "topic")  # on the channel that it has opened again
        queue = channel.queue_declare().queue
        channel.queue_bind(queue, exchange, "worker.#")
        channel.basic_consume(queue, callback=received.append)
        message = amqp.Message(b"hello", application_headers=HEADERS)
        channel.basic_publish(message, exchange, "worker.up")
        while not received:
            connection.drain_events(PATIENCE)
        assert (received[0].body, received[0].headers) == (b"hello", HEADERS)
        channel.basic_ack(received[0].delivery_tag)


def test_aio_pika(url):
    async def run():
        async with await aio_pika.connect(url) as connection:
            channel = await connection.channel(on_return_raises=True)
            queue = await channel.declare_queue(unique(), durable=True)
            publish = channel.default_exchange.publish
            with pytest.raises(aio_pika.exceptions.PublishError):
                await publish(aio_pika.Message(b""), unique())
            messages = [aio_pika.Message(b"%d" % n, headers=HEADERS) for n in range(50)]
            await asyncio.gather(*(publish(each, queue.name) for each in messages))
            async with queue.iterator() as incoming:
                received = [await anext(incoming) for _ in messages]
                await received[0].nack()
                again = await anext(incoming)
                await again.ack(multiple=True)
            assert [each.body for each in received] == [each.body for each in messages]
            assert (again.body, again.redelivered, again.headers) == (b"0", True, HEADERS)

    asyncio.run(asyncio.wait_for(run(), PATIENCE))


def test_celery(url, tmp_path):
    output = tmp_path / "worker.log"
    with output.open("w") as log:
        worker = subprocess.Popen(
            [sys.executable, "-m", "celery", "-A", "celery_app", "worker", "-c", "1", "-l", "info"],
            cwd=Path(__file__).parent,
            env=os.environ | {"CELERY_BROKER_URL": url + CELERY},
            stdout=log,
            stderr=log,
        )
    try:
        with Celery(broker=url + CELERY, backend="rpc://", set_as_current=False) as app:
            sums = [app.send_task("add", (n, 1)) for n in range(10)]
            assert [each.get(2 * PATIENCE) for each in sums] == list(range(1, 11))
            assert app.send_task("divide", (1, 4), countdown=0.2).get(PATIENCE) == 0.25
            with pytest.raises(ZeroDivisionError):
                app.send_task("divide", (1, 0)).get(PATIENCE)
            (answer,) = app.control.ping(timeout=PATIENCE, limit=1)
            assert list(answer.values()) == [{"ok": "pong"}]
    finally:
        worker.terminate()
        code = worker.wait(PATIENCE)
        print(output.read_text())
    assert code == 0 and "Connection to broker lost" not in output.read_text()
