"""The shop's side: a STOMP client, written for RabbitMQ."""

import json
from collections import defaultdict
from queue import Queue

import stomp

REQUESTS = "/amq/queue/app@DATASUL"
REPLIES = "/temp-queue/erp"
OWN_QUEUE = "shop@ANSWERS"
PATIENCE = 60


class Caller(stomp.ConnectionListener):
    def __init__(self, port: int) -> None:
        self._inboxes = defaultdict(Queue)
        self._connection = stomp.Connection12([("127.0.0.1", port)])
        self._connection.set_listener("caller", self)
        self._connection.connect("guest", "guest", wait=True)
        # Subscribing makes the queue. Answers then wait there until somebody reads them.
        self._connection.subscribe(f"/queue/{OWN_QUEUE}", "make")
        self._connection.unsubscribe("make")

    def on_message(self, frame) -> None:
        self._inboxes[frame.headers["subscription"]].put(frame)

    def call(self, number: str, item: str, quantity: int, wait: bool = True) -> dict:
        """Returns the answer. Without `wait` it returns a receipt, and the answer comes later."""
        headers = {"reply-to": REPLIES, "correlation-id": number}
        if not wait:
            headers["answer-to"] = OWN_QUEUE
        replies = self._inboxes[REPLIES]
        order = json.dumps({"item": item, "quantity": quantity})
        self._connection.send(REQUESTS, order, "application/json", headers)
        # After a failure an answer may come twice, so the number has to be checked.
        while (reply := replies.get(timeout=PATIENCE)).headers["correlation-id"] != number:
            pass
        return json.loads(reply.body)

    def collect(self, queue: str, count: int) -> list[tuple[str, dict]]:
        """Take messages from a queue, each with the number of its order."""
        inbox = self._inboxes[queue]
        self._connection.subscribe(f"/amq/queue/{queue}", queue, ack="client")
        frames = [inbox.get(timeout=PATIENCE) for _ in range(count)]
        self._connection.ack(frames[-1].headers["ack"])
        self._connection.unsubscribe(queue)
        return [(frame.headers["correlation-id"], json.loads(frame.body)) for frame in frames]

    def close(self) -> None:
        self._connection.disconnect()
