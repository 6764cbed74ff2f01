"""Messages as JSON."""

from base64 import b64encode
from urllib.parse import quote, unquote

from pydantic_core import from_json, to_json

from proxy.core.address import Address
from proxy.core.backend import Delivery
from proxy.core.message import Message, plain

JSON = "application/json"


def encode(delivery: Delivery, queue: str) -> bytes:
    """An `Event`, on one line."""
    message = delivery.message
    fields = {"id": message.id, "queue": queue, "headers": plain(message.headers)}
    if message.reply_to is not None:
        fields["replyTo"] = f"{quote(message.reply_to.exchange, safe='')}/{message.reply_to.key}"
    if delivery.attempts:
        fields["redelivered"] = True
    return b'%b,"data":%b}' % (to_json(fields, inf_nan_mode="null")[:-1], _data(message))


def reply_address(reply_to: str) -> Address:
    exchange, _, key = reply_to.partition("/")
    return Address(unquote(exchange), key)


def _data(message: Message) -> bytes:
    body = message.body
    if str(message.headers.get("content-type")).startswith(JSON) and is_json(body):
        # As its sender wrote it, so that no digit is lost. Line ends can only be white space.
        return body.translate(None, b"\r\n")
    try:
        return to_json(body.decode())
    except UnicodeDecodeError:
        return b'"%b","encoding":"base64"' % b64encode(body)


def is_json(body: bytes) -> bool:
    try:
        from_json(body, allow_inf_nan=False)
    except ValueError:
        return False
    return True
