"""Switches and outages, as the console shows them."""

import pika
import pytest
from playwright.sync_api import expect

from tests.support.proxy import tenant
from tests.switch.operator import Operator

BODIES = [str(number) for number in range(300)]


@pytest.fixture
def start_between(start_proxy):
    def start(old, new):
        backends = {"old": {"url": old}, "new": {"url": new}}
        config = {"backends": backends, "tenants": {"main": tenant("old")}}
        return start_proxy(config, listeners=["stomp", "admin"])

    return start


def wait_for_flip(console, source, target):
    console.poll_for(console.page.get_by_role("status"), f"Sends go to {target}.")
    expect(console.page.get_by_role("heading", name=f"{source} → {target}")).to_be_visible()


def test_a_whole_switch_with_a_turn_back(start_between, backend_url, open_console, page):
    proxy = start_between("embedded:", backend_url("rabbitmq"))
    client = proxy.stomp()
    client.send_all("/queue/orders", BODIES)
    client.send("/queue/refunds", "one")
    console = open_console(proxy, "main/switch")
    console.sign_in()
    expect(console.node("Backends", "new")).to_contain_text("Not in use")

    console.press("Plan")
    console.says("Dry run: old → new")
    planned = [row[:2] for row in console.cells("planned queues")]
    assert planned == [["orders", "300"], ["refunds", "1"]]
    assert Operator(proxy).status()["phase"] == "settled"

    console.press("Start the switch to new")
    wait_for_flip(console, "old", "new")
    moved = [["orders", "100%", "300", "0"], ["refunds", "100%", "1", "0"]]
    console.poll_until(lambda: [row[:4] for row in console.cells("moving queues")] == moved)
    console.poll_for(console.node("Tenants", "main"), "Flipped")
    expect(page.locator(".wires .moving")).to_have_count(1)
    assert page.evaluate("document.activeElement !== document.body")
    page.set_viewport_size({"width": 340, "height": 640})
    console.poll_until(console.fits)

    console.press("Turn back…", "Turn back")
    wait_for_flip(console, "new", "old")
    console.press("Finish…", "Finish")
    console.says("Switched to old.")
    console.says("main is on old.")
    expect(page.locator(".wires .moving")).to_have_count(0)
    client.subscribe("/queue/orders")
    assert client.texts(len(BODIES)) == BODIES


def test_an_obstacle_must_be_accepted(start_between, backend_url, open_console, page):
    proxy = start_between(backend_url("rabbitmq"), "embedded:")
    proxy.stomp().send("/queue/orders", "x")
    console = open_console(proxy, "main/switch")
    console.sign_in()
    with pika.BlockingConnection(pika.URLParameters(backend_url("rabbitmq"))) as native:
        native.channel().basic_consume(proxy.prefix() + "orders", print)
        console.press("Plan")
        console.says("queue orders has 1 native consumer")
        console.press("Start the switch to new")
        expect(page.get_by_label("Switch even so")).to_be_focused()
        page.keyboard.press("Space")
        console.press("Start the switch to new")
        console.poll_for(page.get_by_role("heading"), "old → new")
        expect(console.button("Turn back…")).to_be_visible()


def test_a_lost_target_and_a_lost_proxy(start_between, private_broker, open_console, page):
    hub = private_broker("zeromq")
    proxy = start_between("embedded:", hub.url)
    proxy.stomp().send_all("/queue/orders", BODIES)
    Operator(proxy).flip("new")
    console = open_console(proxy)
    console.sign_in()

    hub.kill()
    console.poll_for(console.node("Backends", "new"), "Away")
    console.says("Its backend is away")
    console.poll_until(console.button("Abort…").is_visible)
    console.press("Abort…", "Abort")
    console.says("Back on old. Stranded on new: orders (300).")

    console.allow("net::ERR_")
    proxy.kill()
    console.poll_for(page.get_by_role("alert"), "What you see may be out of date")
    proxy.start()
    console.poll_for(page.get_by_role("banner"), "Live")
    expect(console.node("Tenants", "main")).to_contain_text("Ready")
