"""The console in a browser, on one tenant."""

import base64

import pytest
from playwright.sync_api import expect

from tests.support.stomp import Refused

HOSTILE = """<img src=x onerror="alert(1)"></td><script>alert(2)</script>&amp;'?#%2F"""


def test_the_token_is_asked_for_and_kept_only_for_the_tab(console, page):
    console.allow("401")
    page.get_by_label("Admin token").fill("wrông ✓")
    console.press("Sign in")
    console.says("the token is wrong")
    assert page.evaluate("sessionStorage.length") == 0

    console.sign_in()
    page.reload()
    console.says("Live")
    assert page.evaluate("Object.values(sessionStorage)") == [console.token]
    assert page.evaluate("localStorage.length + document.cookie.length") == 0

    console.press("Sign out")
    assert page.evaluate("sessionStorage.length") == 0

    console.sign_in()
    page.evaluate("sessionStorage.setItem(sessionStorage.key(0), 'replaced')")
    console.poll_for(page.get_by_role("alert"), "The token no longer works")
    expect(page.get_by_label("Admin token")).to_be_focused()


def test_the_policy_forbids_markup_from_strings_and_other_origins(console, page, site):
    console.allow("TrustedHTML", "Content Security Policy")
    parse = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
    assert page.evaluate(parse) == "TypeError"
    fetch = "url => fetch(url, {mode: 'no-cors'}).then(() => 'fetched', e => e.name)"
    assert page.evaluate(fetch, site) == "TypeError"
    assert "frame-ancestors 'none'" in console.response.headers["content-security-policy"]


@pytest.mark.parametrize("name", ["nothing.js", "..%2F__init__.py"])
def test_only_its_own_files_are_served(admin, name):
    assert admin.refusal("GET", f"/console/{name}") == (404, "not_found")


def test_users_text_stays_text(admin, project, console, page):
    client = admin.proxy.stomp(project, **{"client-id": HOSTILE})
    queue = HOSTILE.replace("%2F", "")
    client.send(f"/queue/{queue}", HOSTILE, {HOSTILE: HOSTILE})
    client.send(f"/queue/{queue}", b"\xff\x00")
    console.sign_in()

    console.press(queue)
    expect(console.dialog.get_by_role("heading").first).to_have_text(queue)
    expect(page.locator("pre")).to_have_text([HOSTILE, base64.b64encode(b"\xff\x00").decode()])
    expect(page.locator("dt").get_by_text(HOSTILE, exact=True)).to_be_visible()
    expect(page.locator("dd").get_by_text(HOSTILE, exact=True)).to_be_visible()
    console.press("Purge…")
    expect(console.dialog).to_contain_text(queue)
    assert page.locator("body img, body script").count() == 1  # the logo

    console.press("Cancel", "Close")
    console.tab("Connections")
    expect(console.rows("connections")).to_contain_text([HOSTILE])


def test_a_name_that_a_browser_would_resolve_reaches_no_other_queue(console, client):
    client.send("/queue/.", "dot")
    client.send("/queue/messages", "bystander")
    console.sign_in()
    console.press(".", "Purge…", "Purge")
    expect(console.dialog).to_contain_text("cannot address")
    client.subscribe("/queue/messages")
    assert client.texts(1) == ["bystander"]


def test_sending_keeps_the_form_through_polls_and_refusals(console, client, page):
    console.allow("400")
    client.subscribe("/queue/orders")
    console.sign_in()
    console.press("Send a test message…")
    page.get_by_label("Destination").fill("orders")
    page.get_by_label("Headers").fill("no colon")
    page.get_by_label("Body").fill("héllo")

    client.send("/queue/newcomer", "x")
    console.poll_for(page.locator("tbody"), "newcomer")
    expect(page.get_by_label("Body")).to_be_focused()

    console.press("Send")
    console.says("is not of the form name: value")
    page.get_by_label("Headers").fill("link: http://a:1\n\nkind:test")
    console.press("Send")
    console.says("destination: expected")
    page.get_by_label("Destination").fill("/queue/orders")
    console.press("Send")
    console.says("Sent to /queue/orders.")
    message = client.message()
    assert (message.text, message["link"], message["kind"]) == ("héllo", "http://a:1", "test")


def test_dead_letters_are_replayed_to_where_they_died(console, client, page):
    subscription = client.subscribe("/queue/work", ack="client-individual")
    client.send_all("/queue/work", ["one", "two", "three"])
    for message in client.messages(3):
        client.nack(message, requeue="false")
    client.unsubscribe(subscription)
    console.sign_in()
    console.poll_until(lambda: ["dead", "3"] in [row[:2] for row in console.cells("queues")])

    console.press("dead", "Replay…")
    page.get_by_label("How many").fill("2")
    console.press("Replay")
    console.says("Replayed 2 messages.")
    expect(page.locator("pre")).to_have_text(["three"])
    client.subscribe("/queue/work")
    assert client.texts(2) == ["one", "two"]


def test_purging_by_keyboard_alone(console, client, page):
    client.send_all("/queue/work", ["one", "two"])
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type(console.token + "\n")
    for name in ("work", "Purge…"):
        console.tab_to(console.button(name))
        page.keyboard.press("Enter")

    expect(console.button("Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(console.button("Purge…")).to_be_focused()
    assert not [url for url in console.requests if url.endswith("/messages")]
    expect(page.locator("pre")).to_have_text(["one", "two"])

    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    console.says("Purged 2 messages.")
    console.says("No message is waiting.")
    page.keyboard.press("Escape")
    expect(console.button("work")).to_be_focused()


def test_closing_a_connection(admin, project, console, client):
    admin.proxy.stomp(project, **{"client-id": "bystander"})
    console.sign_in()
    console.tab("Connections")
    expect(console.rows("connections")).to_have_count(2)
    console.rows("connections").filter(has_not_text="bystander").get_by_role("button").click()
    console.press("Close connection")
    with pytest.raises(Refused, match="an operator closed"):
        client.message()
    console.poll_until(lambda: [row[2] for row in console.cells("connections")] == ["bystander"])


def test_the_picture_and_charts_follow_traffic(project, console, client, page):
    console.sign_in()
    expect(console.node("Tenants", project)).to_contain_text("1 connection")
    expect(console.node("Backends", "main")).to_contain_text("Connected")
    depth = page.get_by_role("figure", name="Messages in queues")
    rates = page.get_by_role("figure", name="Messages a second")
    expect(depth).to_contain_text("Waiting 0")

    client.send_all("/queue/work", ["x"] * 100)
    console.poll_until(lambda: "In 0" not in rates.text_content())
    console.poll_for(depth, "Waiting 100")
    line = depth.locator(".line").first.evaluate("line => line.getBBox().height")
    assert line == 100  # from the bottom of the chart to its top

    console.node("Tenants", "main").get_by_role("link").click()
    console.says("No queues yet")
    console.tab("Connections")
    console.says("No client is connected")
    console.tab("Switch")
    console.says("Configure another backend")


def test_a_row_keeps_the_focus_while_the_order_changes(console, client, page):
    client.send_all("/queue/a", ["x"] * 2)
    client.send("/queue/b", "x")
    console.sign_in()
    console.press("Waiting")
    console.button("b").focus()
    client.send_all("/queue/b", ["x"] * 2)
    console.poll_until(lambda: console.cells("queues")[0][:2] == ["b", "3"])
    expect(console.button("b")).to_be_focused()


def test_long_lists_are_paged_filtered_and_sorted(admin, project, console, client, page):
    path = f"/api/projects/{project}"
    admin("PATCH", path, queues={f"q{number}": {} for number in range(999)})
    client.send("/queue/q777", "x")
    # One real connection, ten thousand times: so many sockets are more than a test may open.
    [real] = admin("GET", f"{path}/connections")
    crowd = [real | {"id": str(number), "user": f"user{number}"} for number in range(10_000)]
    page.route("**/connections", lambda route: route.fulfill(json=crowd))
    console.sign_in()

    console.poll_for(page.locator(".range"), "1–50 of 1,000")
    console.press("Next")
    assert [row[0] for row in console.cells("queues")] == [f"q{n}" for n in range(49, 99)]
    console.press("Waiting")
    assert console.cells("queues")[0][:2] == ["q777", "1"]

    console.tab("Connections")
    console.says("1–50 of 10,000")
    page.get_by_label("Filter connections").fill("USER9999")
    assert [row[1] for row in console.cells("connections")] == ["user9999"]
    page.get_by_label("Filter connections").fill("nobody")
    console.says("No connections match")


def test_a_narrow_dark_screen(console, client, page):
    name = "long" * 50
    client.send(f"/queue/{name}", "body" * 500, {name: name})
    page.set_viewport_size({"width": 340, "height": 640})
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colour) != light
    assert console.fits()

    console.sign_in()
    console.press(name)
    expect(page.locator("pre")).to_be_visible()
    console.press("Purge…")
    assert console.fits()
    console.press("Cancel", "Close")
    console.tab("Connections")
    expect(console.rows("connections").get_by_role("button")).to_be_visible()
    assert console.fits()
