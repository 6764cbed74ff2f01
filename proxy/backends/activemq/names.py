"""A tenant's names as the broker holds them: plain, but for `%XX` where it would misread them."""

import re
from functools import lru_cache

from proxy.core.patterns import is_pattern

_REMEMBERED = 4096
_EMPTY_WORD = "%--"
_ESCAPED = re.compile(r"%--|(?:%[0-9A-F]{2})+")
# Brokers split at a comma, trim each word, and find a queue or a type in `a::b`, `a://b` and `/a`.
_AWKWARD = r"[\x00-\x1f,]|%(?=[0-9A-F-]{2})|:(?=[:/])|(?<![^.]) | (?![^.])|^/"


class Names:
    def __init__(self, prefix: str, special: str, internal: str, many_words: str) -> None:
        """`special` are the broker's own characters; its own names start with `internal`."""
        self._prefix = prefix
        self._internal = re.compile(internal)
        self._special = re.compile(f"[{re.escape(special)},]")
        self._unsafe = re.compile(f"{_AWKWARD}|[{re.escape(special)}]|^(?={internal}).")
        self._many_words = many_words
        self.on_broker = lru_cache(_REMEMBERED)(self._on_broker)

    def _on_broker(self, name: str) -> str:
        return self._escape(self._prefix + name)

    def of_tenant(self, physical: str) -> str | None:
        """None for a name that is the broker's own or another tenant's."""
        name = _ESCAPED.sub(_unescape, physical)
        if self._internal.match(physical) or not name.startswith(self._prefix):
            return None
        return name.removeprefix(self._prefix)

    def is_ordinary(self, physical: str) -> bool:
        """Whether it names just one destination, and none of the broker's own."""
        return not (self._internal.match(physical.strip()) or self._special.search(physical))

    def covering(self, pattern: str) -> str:
        """A broker pattern that matches all that this one does, and perhaps more."""
        if not is_pattern(pattern):
            return self.on_broker(pattern)
        words = self.on_broker(pattern).split(".")
        # A wildcard takes the place of its whole word, with any part of the prefix that is in it.
        for place, word in enumerate(pattern.split("."), self._prefix.count(".")):
            if word == "#":
                return ".".join([*words[:place], self._many_words])
            if word == "*":
                words[place] = word
        return ".".join(words)

    def _escape(self, name: str) -> str:
        escaped = self._unsafe.sub(lambda match: f"%{ord(match[0]):02X}", name)
        return ".".join(word or _EMPTY_WORD for word in escaped.split("."))


def _unescape(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("%", "").replace("-", "")).decode(errors="replace")


def quoted(text: str) -> str:
    """A string literal for a selector."""
    return "'" + text.replace("'", "''") + "'"
