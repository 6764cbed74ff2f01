def test_a_repeating_message_can_be_found_and_cancelled(admin, project):
    client, path = project.stomp(), f"{project.path}/delayed"
    client.subscribe("/queue/q")
    client.send("/queue/q", "tick", {"AMQ_SCHEDULED_PERIOD": 20, "AMQ_SCHEDULED_REPEAT": 100_000})
    client.send("/queue/q", "yearly", {"AMQ_SCHEDULED_CRON": "0 0 29 2 *"})
    first = client.message()

    waiting = admin("GET", path)
    assert waiting["count"] == 2
    ticks, yearly = waiting["first"]
    assert (ticks["id"], ticks["period"], yearly["cron"]) == (first["message-id"], 20, "0 0 29 2 *")

    admin("DELETE", f"{path}/{ticks['id']}")
    client.send("/queue/q", "cancelled")
    client.send("/queue/q", "end", x_delay=100)
    client.texts_until("cancelled")
    assert client.texts_until("end") == []
    assert admin("GET", path) == {"count": 1, "first": [yearly]}
