"""The hub's side of one proxy's connection."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field, Strict, StrictBool, StrictInt, TypeAdapter, ValidationError

from proxy.backends.embedded.queues import QueueFeed
from proxy.backends.zeromq.link import Link
from proxy.backends.zeromq.protocol import (
    TOPIC_CREDIT,
    Command,
    check_batch,
    encode,
    read_batch,
    write_batch,
    write_error,
)
from proxy.backends.zeromq.space import Space
from proxy.core.address import Address
from proxy.core.backend import Delivery, TopicFeed
from proxy.core.clock import gather, spawn
from proxy.core.errors import Invalid, OverLimit, ProxyError, Unavailable
from proxy.core.message import Message
from proxy.core.topology import MAX_MILLISECONDS, QueueSpec

MAX_FEEDS = 200_000
MAX_CALLS = 200_000
_BATCH_MESSAGES = 1024  # with headers of the usual limit, well within a frame
_MARK_BYTES = TOPIC_CREDIT // 16

_Name = Annotated[str, Strict(), Field(max_length=1024)]
_Window = Annotated[StrictInt, Field(ge=1, le=65_535)]
_Lifetime = Annotated[StrictInt, Field(gt=0, le=MAX_MILLISECONDS)]
_Exchange = Literal["", "amq.topic", "amq.native"]
_ARGUMENTS: dict[str, TypeAdapter[Any]] = {
    "publish": TypeAdapter(tuple[list[tuple[_Exchange, _Name, Any]], StrictBool]),
    "consume": TypeAdapter(tuple[_Name, _Window]),
    "window": TypeAdapter(tuple[StrictInt, _Window]),
    "settle": TypeAdapter(tuple[StrictInt, list[StrictInt]]),
    "listen": TypeAdapter(tuple[_Name]),
    "credit": TypeAdapter(tuple[StrictInt]),
    "catch_up": TypeAdapter(tuple[StrictInt]),
    "close": TypeAdapter(tuple[StrictInt]),
    "declare": TypeAdapter(tuple[_Name, _Lifetime | None]),
    "find": TypeAdapter(tuple[_Name]),
    "delete": TypeAdapter(tuple[_Name]),
    "list": TypeAdapter(tuple[()]),
    "ping": TypeAdapter(tuple[()]),
    "bye": TypeAdapter(tuple[()]),
}


class _Reader:
    def __init__(self, link: Link, feed_id: int, forget: Callable[[], object]) -> None:
        self._link = link
        self._id = feed_id
        self._forget = forget

    def received(self, deliveries: list[Delivery]) -> None:
        for some in _in_batches(deliveries):
            attachments: list[bytes] = []
            batch = write_batch([each.message for each in some], attachments)
            arguments = batch, [each.tag for each in some], [each.attempts for each in some]
            self._link.send(encode("deliver", self._id, arguments, attachments))

    def ended(self, error: ProxyError) -> None:
        self._forget()
        self._link.send(encode("ended", self._id, write_error(error) or ()))


def _in_batches(items: list[Any]) -> Iterator[list[Any]]:
    return (items[at : at + _BATCH_MESSAGES] for at in range(0, len(items), _BATCH_MESSAGES))


class Session:
    """Commands take effect in their order: each runs at once, up to its first wait."""

    def __init__(self, link: Link, space: Space, end: Callable[[str | None], None]) -> None:
        self.link = link
        self._space = space
        self._engine = space.engine
        self._end = end
        self._feeds: dict[int, QueueFeed | TopicFeed] = {}
        self._calls = 0
        # Running totals of topic bytes: sent, asked about, and known to be read.
        self._posted = self._marked = self._credited = 0

    def obey(self, command: Command) -> None:
        spawn(self._answer(command))

    async def release(self) -> None:
        feeds, self._feeds = self._feeds, {}
        self._space.set_lagging(self, False)
        await gather([feed.close() for feed in feeds.values()])

    async def _answer(self, command: Command) -> None:
        self._calls += 1
        try:
            if self._calls > MAX_CALLS:
                raise OverLimit(f"more than {MAX_CALLS} calls are under way")
            arguments = _checked(command)
            result = await getattr(self, "_" + command.name)(command, *arguments)
            if command.id:
                self.link.send(encode("ok", command.id, (result,)))
            if command.name == "bye":
                self._end(None)
        except ProxyError as error:
            if command.id:
                self.link.send(encode("error", command.id, write_error(error) or ()))
            else:
                self._end(str(error))
        except Exception:
            self._end("the hub failed; see its log")
            raise
        finally:
            self._calls -= 1

    async def _publish(self, command: Command, batches: Sequence[Any], atomic: bool) -> Any:
        if sum(check_batch(batch) for _, _, batch in batches) != len(command.attachments):
            raise Invalid("publish: the attachments do not match the bodies")
        attachments = iter(command.attachments)
        parcels = [(Address(*to), read_batch(batch, attachments)) for *to, batch in batches]
        bounces = await self._space.publish(parcels, atomic)
        if not bounces:
            return []
        places = {
            message: (parcel, index)
            for parcel, (_, messages) in enumerate(parcels)
            for index, message in enumerate(messages)
        }
        return [(*places[bounce.message], write_error(bounce.error)) for bounce in bounces]

    async def _consume(self, command: Command, queue: str, window: int) -> None:
        id_ = self._new_feed_id(command)
        reader = _Reader(self.link, id_, lambda: self._feeds.pop(id_, None))
        self._feeds[id_] = await self._engine.consume(self._space.queue(queue), window, reader)

    async def _window(self, _: Command, id_: int, count: int) -> None:
        if isinstance(feed := self._feeds.get(id_), QueueFeed):
            feed.set_window(count)

    async def _settle(self, _: Command, id_: int, tags: list[int]) -> None:
        if isinstance(feed := self._feeds.get(id_), QueueFeed):
            feed.settle_tags(tags)

    async def _listen(self, command: Command, pattern: str) -> None:
        id_ = self._new_feed_id(command)
        post = partial(self._post, id_)
        self._feeds[id_] = await self._engine.listen(self._space.topic(pattern), post)

    async def _credit(self, _: Command, total: int) -> None:
        self._credited = min(total, self._posted)
        self._space.set_lagging(self, self._posted - self._credited > TOPIC_CREDIT)

    async def _catch_up(self, _: Command, id_: int) -> None:
        if id_ not in self._feeds:
            raise Unavailable("the feed is over")
        await self._feeds[id_].catch_up()

    async def _close(self, _: Command, id_: int) -> None:
        if feed := self._feeds.pop(id_, None):
            await feed.close()

    async def _declare(self, _: Command, name: str, expires: int | None) -> None:
        await self._engine.declare_queue(self._space.queue(name), QueueSpec(expires=expires))

    async def _find(self, _: Command, name: str) -> Any:
        return await self._engine.find_queue(self._space.queue(name))

    async def _delete(self, _: Command, name: str) -> None:
        await self._engine.delete_queue(self._space.queue(name))

    async def _list(self, _: Command) -> list[str]:
        return await self._space.list_queues()

    async def _ping(self, _: Command) -> None:
        """Being heard is all that it is for."""

    async def _bye(self, _: Command) -> None:
        await self.release()

    def _new_feed_id(self, command: Command) -> int:
        if not command.id or command.id in self._feeds:
            raise Invalid(f"{command.name}: a feed needs an id of its own")
        if len(self._feeds) >= MAX_FEEDS:
            raise OverLimit(f"a connection may have {MAX_FEEDS} feeds")
        return command.id

    def _post(self, feed_id: int, messages: list[Message]) -> None:
        for some in _in_batches(messages):
            attachments: list[bytes] = []
            frames = encode("post", feed_id, (write_batch(some, attachments),), attachments)
            self._posted += sum(map(len, frames))
            self.link.send(frames)
        if self._posted - self._marked >= _MARK_BYTES:
            self._marked = self._posted
            self.link.send(encode("mark", 0, (self._marked,)))
        if self._posted - self._credited > TOPIC_CREDIT:
            self._space.set_lagging(self, True)


def _checked(command: Command) -> Any:
    if command.name not in _ARGUMENTS:
        raise Invalid(f"unknown command {command.name[:40]!r}")
    try:
        return _ARGUMENTS[command.name].validate_python(command.arguments)
    except ValidationError as error:
        raise Invalid(f"{command.name}: {error.errors()[0]['msg']}") from None
