"""The codec's one error."""

from pika import spec


class AmqpError(Exception):
    """Bytes that are not AMQP or are past a limit, or a value that AMQP cannot hold."""

    def __init__(self, reason: str, code: int = spec.FRAME_ERROR) -> None:
        super().__init__(reason)
        self.code = code  # the reply code to close the connection with


class WrongProtocol(AmqpError):
    """The peer speaks something else. A server answers with `PROTOCOL_HEADER` and hangs up."""
