from tests.support.http import refused

LISTEN = """([url, token]) => new Promise(opened => {
    window.got = [];
    const source = new EventSource(`${url}/receive?accessToken=${token}`);
    source.onmessage = event => got.push(JSON.parse(event.data).data);
    source.onopen = () => opened();
})"""
SEND = """([url, token, data]) => fetch(`${url}/send`, {
    method: "POST",
    headers: {"Authorization": `Bearer ${token}`, "Content-Type": "application/json"},
    body: JSON.stringify({data}),
}).then(response => response.status, () => "blocked")"""


def test_a_listed_site_sends_and_its_event_source_resumes_by_itself(
    start, make_project, page, site
):
    proxy = start({"http": {"origins": [site]}, "log": {"level": "debug"}})
    project = make_project(proxy)
    sender, receiver = project.sender(), project.receiver()
    to_send, to_listen = (
        [proxy.url("http") + each.path, each.tokens["accessToken"]] for each in (sender, receiver)
    )
    page.goto(site)
    page.evaluate(LISTEN, to_listen)
    assert page.evaluate(SEND, [*to_send, "<b>\n\nfirst"]) == 200
    page.wait_for_function("got.length == 1")

    # While the page is cut off, the next message leaves the queue for a stream that is not its own.
    receiver.stream()
    sender.send("second")
    page.wait_for_function("got.length == 2")
    assert proxy.terminate() == 0
    proxy.start()
    sender.send("third")
    page.wait_for_function("got.length == 3")
    assert page.evaluate("got") == ["<b>\n\nfirst", "second", "third"]

    page.goto(site.replace("127.0.0.1", "localhost"))
    assert page.evaluate(SEND, [*to_send, "unlisted"]) == "blocked"
    refused(sender.call("GET", headers={"Origin": "https://other.example"}), 403, "origin_refused")
    assert receiver.tokens["accessToken"] not in proxy.log
