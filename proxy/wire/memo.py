"""Remembered results, for code that runs with every message."""

from collections.abc import Callable
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """`memo[key]` is `function(key)`, quicker than by `lru_cache`. When full, it starts over."""

    __slots__ = ("_function", "_limit")

    def __init__(self, function: Callable[[K], V], limit: int = 1024) -> None:
        self._function = function
        self._limit = limit

    def __missing__(self, key: K) -> V:
        if len(self) >= self._limit:
            self.clear()
        value = self[key] = self._function(key)
        return value
