"""Several proxies that share a control store behave as one."""

import httpx
import pytest

from tests.support.proxy import tenant, wait_until
from tests.support.stomp import Refused


@pytest.fixture
def fleet(start_proxy, backend_url, control_store):
    """Two proxies, the first of them leading, on a backend that leaves the routing to them."""
    config = {
        "control_store": control_store,
        "backends": {"main": {"url": backend_url("zeromq")}},
        "tenants": {"main": tenant()},
    }
    return [start_proxy(config, listeners=["stomp", "admin"]) for _ in range(2)]


def succeeds(attempt):
    try:
        attempt()
    except Refused:
        return False
    return True


def test_a_binding_holds_on_every_proxy_once_it_is_receipted(fleet):
    subscriber, sender = (proxy.stomp() for proxy in fleet)
    for number in range(10):
        subscriber.subscribe(f"/exchange/amq.direct/key{number}")
        sender.send(f"/exchange/amq.direct/key{number}", str(number))
        assert subscriber.message().text == str(number)


def test_each_delayed_message_is_released_once_even_if_the_leader_dies(fleet):
    leader, other = fleet
    reader, bodies = other.stomp(), [str(number) for number in range(100)]
    reader.subscribe("/queue/q")
    leader.stomp().send_all("/queue/q", bodies[:50], x_delay=200)
    other.stomp().send_all("/queue/q", bodies[50:], x_delay=200)
    reader.send("/queue/q", "end", x_delay=500)
    assert reader.texts_until("end") == bodies

    reader.send("/queue/q", "orphan", x_delay=1000)
    leader.kill()
    assert set(reader.texts_until("orphan")) <= {"end"}


def test_client_ids_and_exclusive_queues_are_one_connections_until_its_proxy_dies(fleet):
    first, second = fleet
    owner = first.stomp(client_id="only")
    owner.subscribe("/queue/mine", exclusive=True)
    with pytest.raises(Refused, match="client-id"):
        second.stomp(client_id="only")
    with pytest.raises(Refused, match="another connection"):
        second.stomp().subscribe("/queue/mine")
    first.kill()
    wait_until(lambda: succeeds(lambda: second.stomp(client_id="only")))
    wait_until(lambda: succeeds(lambda: second.stomp().subscribe("/queue/mine")))


def test_an_exclusive_consumer_on_another_proxy_stands_by(fleet):
    active, standby = (proxy.stomp() for proxy in fleet)
    exclusive, bodies = {"activemq.exclusive": "true"}, [str(number) for number in range(50)]
    subscription = active.subscribe("/queue/q", exclusive)
    active.send("/queue/q", "taken")
    assert active.message().text == "taken"
    standby.subscribe("/queue/q", exclusive)
    standby.send_all("/queue/q", bodies)
    assert active.texts(len(bodies)) == bodies
    active.unsubscribe(subscription)
    active.send("/queue/q", "next")
    assert standby.message().text == "next"


def test_a_group_stays_with_one_consumer(fleet):
    workers, sender = [proxy.stomp() for proxy in fleet], fleet[0].stomp()
    for worker in workers:
        worker.subscribe("/queue/q")
    bodies = [str(number) for number in range(100)]
    for body in bodies:
        sender.send("/queue/q", body, {"JMSXGroupID": "one"})
    owner = wait_until(lambda: next((each for each in workers if not each.is_quiet(0.05)), None))
    assert owner.texts(len(bodies)) == bodies


def test_the_sweeper_makes_way_for_a_consumer_on_another_proxy(fleet):
    sender, reader = (proxy.stomp() for proxy in fleet)
    arguments = {
        "x-message-ttl": "600000",
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "dead",
    }
    sender.subscribe("/queue/dead")
    sender.send("/queue/q", "stale", arguments, expiration=1)
    sender.send("/queue/q", "fresh", arguments)
    assert sender.message().text == "stale"
    reader.subscribe("/queue/q")
    assert reader.message().text == "fresh"


def test_an_auto_delete_queue_stays_while_any_proxy_has_a_consumer(fleet):
    leaving, staying = (proxy.stomp() for proxy in fleet)
    first, second = (each.subscribe("/queue/q", auto_delete=True) for each in (leaving, staying))
    leaving.unsubscribe(first)
    leaving.subscribe("/queue/other")
    leaving.send("/amq/queue/q", "still there")
    assert staying.message().text == "still there"
    staying.unsubscribe(second)
    url, token = fleet[0].url("admin") + "/api/projects/main/queues", fleet[0].admin_token
    headers = {"Authorization": f"Bearer {token}"}
    wait_until(
        lambda: [each["name"] for each in httpx.get(url, headers=headers).json()] == ["other"]
    )


def test_a_proxy_that_was_given_up_sends_nothing_before_it_has_caught_up(fleet):
    subscriber, sender = (proxy.stomp() for proxy in fleet)
    sender.send("/exchange/amq.direct/key", "before the binding")
    fleet[1].freeze()
    subscriber.subscribe("/exchange/amq.direct/key")  # receipted once the other is taken for dead
    sender.send("/exchange/amq.direct/key", "after", wait=False)
    fleet[1].thaw()
    assert subscriber.message().text == "after"
