"""Topic patterns: words joined by dots, where `*` is one word and `#` is any number of them."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")

_REMEMBERED_KEYS = 4096


def is_pattern(text: str) -> bool:
    return not {"*", "#"}.isdisjoint(text.split("."))


class _Node(Generic[T]):
    __slots__ = ("children", "repeats", "values")

    def __init__(self, repeats: bool) -> None:
        self.children: dict[str, _Node[T]] = {}
        self.values: dict[T, None] = {}
        self.repeats = repeats


class PatternTree(Generic[T]):
    """Finds the values whose patterns match a key, without trying the patterns one by one."""

    def __init__(self) -> None:
        self._root: _Node[T] = _Node(repeats=False)
        self._found: dict[str, tuple[T, ...]] = {}

    def __bool__(self) -> bool:
        return bool(self._root.children)

    def add(self, pattern: str, value: T) -> None:
        node = self._root
        for word in pattern.split("."):
            node = node.children.setdefault(word, _Node(repeats=word == "#"))
        node.values[value] = None
        self._found.clear()

    def remove(self, pattern: str, value: T) -> None:
        node, path = self._root, []
        for word in pattern.split("."):
            if word not in node.children:
                return
            path.append((node, word))
            node = node.children[word]
        node.values.pop(value, None)
        for parent, word in reversed(path):
            if parent.children[word].values or parent.children[word].children:
                break
            del parent.children[word]
        self._found.clear()

    def match(self, key: str) -> tuple[T, ...]:
        """Each matching value once."""
        found = self._found.get(key)
        if found is None:
            if len(self._found) >= _REMEMBERED_KEYS:
                self._found.clear()
            found = self._found[key] = self._search(key)
        return found

    def _search(self, key: str) -> tuple[T, ...]:
        nodes = _with_empty_matches([self._root])
        for word in key.split("."):
            reached = [node for node in nodes if node.repeats]
            for node in nodes:
                reached += [node.children[step] for step in (word, "*") if step in node.children]
            nodes = _with_empty_matches(reached)
        return tuple({value: None for node in nodes for value in node.values})


def _with_empty_matches(nodes: list[_Node[T]]) -> dict[_Node[T], None]:
    """Add the nodes that lie behind a `#` matching no word at all."""
    reached: dict[_Node[T], None] = {}
    for start in nodes:
        node: _Node[T] | None = start
        while node is not None and node not in reached:
            reached[node] = None
            node = node.children.get("#")
    return reached
