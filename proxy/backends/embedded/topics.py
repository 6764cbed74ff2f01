"""Topics: messages go to whoever listens just then, and are never stored."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.backend import TopicFeed
from proxy.core.clock import Signal, soon
from proxy.core.message import Message
from proxy.core.patterns import PatternTree


@dataclass(slots=True)
class Post:
    listeners: tuple[Listener, ...]
    messages: list[Message]
    held: bool = False
    """While the rest of its atomic batch is being stored."""


class Topics:
    def __init__(self) -> None:
        self.tree: PatternTree[Listener] = PatternTree()
        self._posts: deque[Post] = deque()
        self._done = 0
        self._progress = Signal()

    def append(self, post: Post) -> None:
        self._posts.append(post)
        self.wake()

    def wake(self) -> None:
        soon(self._deliver)

    async def catch_up(self) -> None:
        goal = self._done + len(self._posts)
        while self._done < goal:
            await self._progress.wait()

    def _deliver(self) -> None:
        batches: dict[Listener, list[Message]] = {}
        while self._posts and not self._posts[0].held:
            post = self._posts.popleft()
            self._done += 1
            for listener in post.listeners:
                batches.setdefault(listener, []).extend(post.messages)
        for listener, messages in batches.items():
            if listener.open and messages:
                listener.received(messages)
        self._progress.fire()


class Listener(TopicFeed):
    def __init__(
        self, topics: Topics, pattern: str, received: Callable[[list[Message]], None]
    ) -> None:
        self.received = received
        self.open = True
        self._topics = topics
        self._pattern = pattern
        topics.tree.add(pattern, self)

    async def catch_up(self) -> None:
        await self._topics.catch_up()

    async def close(self) -> None:
        self.open = False
        self._topics.tree.remove(self._pattern, self)
