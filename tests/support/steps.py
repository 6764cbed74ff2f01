"""Steps that many STOMP tests share."""

import time

import pytest

from tests.support.proxy import wait_until
from tests.support.stomp import Refused, unique

EACH = "client-individual"


def new_queue():
    return f"/queue/{unique()}"


def new_topic():
    return f"/topic/{unique()}"


def name_of(destination):
    return destination.split("/", 2)[2]


def numbered(count):
    return [str(number) for number in range(count)]


def now_ms():
    return int(time.time() * 1000)


def rest(client, destination, headers=None, **more):
    """Every body still to come to a subscriber: those ahead of a sentinel sent to `destination`."""
    sentinel = unique("end")
    client.send(destination, sentinel, headers, **more)
    return client.texts_until(sentinel)


def drain(client, queue, headers=None):
    """Every body in a queue that nobody else is reading."""
    subscription = client.subscribe(queue, headers)
    bodies = rest(client, queue, headers)
    client.unsubscribe(subscription)
    return bodies


def refusal(client, request, *arguments, **headers):
    """The reason given for refusing a request, once the connection has closed behind it."""
    with pytest.raises(Refused) as refused:
        getattr(client, request)(*arguments, **headers)
    assert client.until_closed() == []
    return refused.value.frame.reason


def shares(clients, count):
    """The bodies that each of several competing clients gets, out of `count` in all."""
    got = [[] for _ in clients]

    def poll():
        for client, bodies in zip(clients, got, strict=True):
            while not client.is_quiet(0.01):
                bodies.append(client.message().text)
        return sum(map(len, got)) >= count

    wait_until(poll)
    return got
