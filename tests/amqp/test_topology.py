"""Queues, exchanges and bindings."""

from urllib.parse import urlsplit

import pytest
from pika import spec

from tests.amqp.marks import any_backend
from tests.support.amqp import Refused
from tests.support.proxy import wait_until
from tests.support.stomp import unique


def is_gone(client, request):
    try:
        client.channel().call(request)
    except Refused as refusal:
        return refusal.outcome == ("channel", 404)
    return False


def queue_is_gone(client, queue):
    return is_gone(client, spec.Queue.Declare(queue=queue, passive=True))


def test_each_type_of_exchange_routes_in_its_own_way(channel):
    direct, topic, fanout, headers = map(channel.exchange, ("direct", "topic", "fanout", "headers"))
    queue = channel.queue()
    channel.bind(queue, direct, "k")
    channel.bind(queue, topic, "a.*.#")
    channel.bind(queue, topic, "#.c")
    channel.bind(queue, fanout, "ignored")
    channel.bind(queue, headers, "", {"x-match": "all", "size": 1, "kind": "pdf"})
    channel.consume(queue)
    for exchange, key, fields in [
        (direct, "k", {}),
        (direct, "other", {}),
        (topic, "a.b.c", {}),
        (topic, "a", {}),
        (fanout, "any", {}),
        (headers, "one", {"size": 1}),
        (headers, "both", {"size": 1, "kind": "pdf"}),
    ]:
        channel.publish(key, "", exchange, headers=fields)
    routes = [(each.method.exchange, each.method.routing_key) for each in channel.messages(4)]
    assert routes == [(direct, "k"), (topic, "a.b.c"), (fanout, "any"), (headers, "both")]


def test_exchanges_pass_messages_on_until_they_are_unbound(channel):
    spare, inner = channel.exchange("fanout"), channel.exchange("fanout", internal=True)
    outer = channel.exchange(arguments={"alternate-exchange": spare})
    routed, unrouted = channel.queue(), channel.queue()
    channel.bind(routed, inner)
    channel.bind(unrouted, spare)
    channel.call(spec.Exchange.Bind(0, inner, outer, "k"))
    channel.confirming().publish("k", "bound", outer)
    channel.call(spec.Exchange.Unbind(0, inner, outer, "k"))
    channel.publish("k", "unbound", outer)
    channel.confirms(2)
    channel.call(spec.Queue.Unbind(0, unrouted, spare, ""))
    channel.publish("k", "nowhere", outer, mandatory=True)
    channel.event(spec.Basic.Return)
    assert (channel.drain(routed), channel.drain(unrouted)) == (["bound"], ["unbound"])


def test_declare_purge_and_delete_count_messages(channel):
    queue = channel.queue()
    channel.confirming().publish_all(queue, "abc")
    channel.confirms(3)
    assert channel.look(queue) == spec.Queue.DeclareOk(queue, 3, 0)
    assert channel.call(spec.Queue.Purge(0, queue)).message_count == 3
    assert channel.get(queue) is None
    channel.publish(queue)
    channel.event(spec.Basic.Ack)
    with pytest.raises(Refused, match="channel 406"):
        channel.client.channel().call(spec.Queue.Delete(0, queue, if_empty=True))
    assert channel.call(spec.Queue.Delete(0, queue)).message_count == 1
    assert queue_is_gone(channel.client, queue)
    assert channel.call(spec.Queue.Delete(0, queue)).message_count == 0


def test_a_consumer_is_told_when_its_queue_is_deleted(connect):
    consumer, other = connect().channel(), connect().channel()
    queue = consumer.queue()
    tag = consumer.consume(queue)
    assert other.look(queue).consumer_count == 1
    other.call(spec.Queue.Delete(0, queue))
    assert consumer.event(spec.Basic.Cancel).method.consumer_tag == tag
    consumer.sync()


@pytest.mark.parametrize("named", [True, False])
def test_an_exclusive_queue_is_one_connections_and_ends_with_it(connect, named):
    owner, other = connect(), connect()
    queue = owner.channel().queue(unique() if named else "", exclusive=True)
    for request in (
        spec.Queue.Declare(queue=queue, passive=True),
        spec.Basic.Consume(queue=queue),
        spec.Queue.Delete(queue=queue),
    ):
        with pytest.raises(Refused, match="channel 405"):
            other.channel().call(request)
    reader = owner.channel()
    reader.consume(queue)
    other.channel().publish(queue, "anyone may write")
    assert reader.texts(1) == ["anyone may write"]
    owner.disconnect()
    wait_until(lambda: queue_is_gone(other, queue))


def test_auto_delete_follows_the_last_consumer_and_the_last_binding(channel):
    exchange = channel.exchange(auto_delete=True)
    queue = channel.queue("", durable=False, auto_delete=True)
    channel.bind(queue, exchange)
    first, second = channel.consume(queue), channel.consume(queue)
    channel.cancel(first)
    assert channel.look(queue).consumer_count == 1
    channel.cancel(second)
    wait_until(lambda: queue_is_gone(channel.client, queue))
    wait_until(lambda: is_gone(channel.client, spec.Exchange.Declare(0, exchange, passive=True)))


@any_backend
def test_requests_need_not_wait_nor_repeat_the_queues_name(channel):
    queue, exchange = unique(), unique("x")
    channel.send(spec.Exchange.Declare(0, exchange, "direct", nowait=True))
    channel.send(spec.Queue.Declare(0, queue, durable=True, nowait=True))
    channel.send(spec.Queue.Bind(0, "", exchange, "", nowait=True))
    channel.send(spec.Basic.Consume(0, "", "mine", no_ack=True, nowait=True))
    channel.publish(queue, "by the queue's name", exchange)
    assert channel.event().method.consumer_tag == "mine"


def test_if_unused_spares_a_queue_until_its_consumer_has_left(channel):
    queue = channel.queue()
    tag = channel.consume(queue)
    with pytest.raises(Refused, match="channel 406"):
        channel.client.channel().call(spec.Queue.Delete(0, queue, if_unused=True))
    channel.cancel(tag)
    channel.call(spec.Queue.Delete(0, queue, if_unused=True))
    assert queue_is_gone(channel.client, queue)


@pytest.mark.parametrize("backend", ["rabbitmq"])
def test_if_unused_spares_a_queue_that_a_native_program_reads(proxy, dial, backend_url):
    channel = dial(proxy.ports["amqp"]).connect().channel()
    native = dial(urlsplit(backend_url("rabbitmq")).port).connect().channel()
    queue = channel.queue()
    native.consume(proxy.prefix("rabbitmq") + queue)
    with pytest.raises(Refused, match="channel 406"):
        channel.call(spec.Queue.Delete(0, queue, if_unused=True))
