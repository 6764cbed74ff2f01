"""The ERP's side: an AMQP worker, written for RabbitMQ. Usage: worker.py AMQP_URL"""

import json
import sys

import pika

REQUESTS = "app@DATASUL"
ERRORS = "erp.errors"
FAILURES = "erp.failures"
PRICES = {"bolt": 2, "gear": 35}


def price_order(order: dict) -> dict:
    if order["item"] not in PRICES:
        raise ValueError(f"there is no item {order['item']!r}")
    return {"total": PRICES[order["item"]] * order["quantity"]}


def handle(channel, delivery, request, body: bytes) -> None:
    def send(exchange: str, key: str, content: dict) -> None:
        properties = pika.BasicProperties(
            content_type="application/json", correlation_id=request.correlation_id, delivery_mode=2
        )
        channel.basic_publish(exchange, key, json.dumps(content), properties)

    # A caller that will not wait names a queue of its own, and gets only a receipt for now.
    answer_to = (request.headers or {}).get("answer-to")
    if answer_to:
        send("", request.reply_to, {"status": "received"})
    try:
        answer = {"status": "done"} | price_order(json.loads(body))
    except (KeyError, TypeError, ValueError) as error:
        answer = {"status": "failed", "reason": str(error)}
        send(ERRORS, REQUESTS, answer | {"request": body.decode(errors="replace")})
    send("", answer_to or request.reply_to, answer)
    channel.basic_ack(delivery.delivery_tag)


def main(url: str) -> None:
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.queue_declare(REQUESTS, durable=True)
        channel.exchange_declare(ERRORS, "fanout", durable=True)
        channel.queue_declare(FAILURES, durable=True)
        channel.queue_bind(FAILURES, ERRORS)
        channel.basic_qos(prefetch_count=10)
        channel.basic_consume(REQUESTS, handle)
        print("ready", flush=True)
        channel.start_consuming()


if __name__ == "__main__":
    main(sys.argv[1])
