"""Which queues an exchange gives a message to, for backends that do not route."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from proxy.core.address import TOPIC, Address, queue_address, topic_address
from proxy.core.backend import Parcel
from proxy.core.message import SHADOWED_PREFIX, Headers, Message, as_text
from proxy.core.patterns import PatternTree
from proxy.core.topology import Binding, ExchangeSpec


class _Table:
    """One exchange's bindings by id, and their ids by key."""

    def __init__(self) -> None:
        self.bindings: dict[str, Binding] = {}
        self.exact: dict[str, dict[str, None]] = {}
        self.patterns: PatternTree[str] = PatternTree()


class Router:
    def __init__(self, exchanges: Mapping[str, ExchangeSpec]) -> None:
        self._exchanges = exchanges
        self._tables: dict[str, _Table] = {}
        self._reads_headers = False

    def add(self, binding_id: str, binding: Binding) -> None:
        table = self._tables.setdefault(binding.exchange, _Table())
        table.bindings[binding_id] = binding
        table.exact.setdefault(binding.key, {})[binding_id] = None
        table.patterns.add(binding.key, binding_id)

    def remove(self, binding_id: str, binding: Binding) -> None:
        table = self._tables[binding.exchange]
        del table.bindings[binding_id], table.exact[binding.key][binding_id]
        if not table.exact[binding.key]:
            del table.exact[binding.key]
        table.patterns.remove(binding.key, binding_id)
        if not table.bindings:
            del self._tables[binding.exchange]

    def bindings_of(self, exchange: str) -> Mapping[str, Binding]:
        return self._tables[exchange].bindings if exchange in self._tables else {}

    def first_pattern(self, address: Address) -> str | None:
        """The first, in alphabetical order, of the bound topic patterns that match."""
        matches = self._matches(address.exchange, ExchangeSpec(type="topic"), address.key, {})
        return min((binding.key for binding in matches), default=None)

    def route(
        self, address: Address, messages: list[Message]
    ) -> tuple[list[Parcel], list[Message]]:
        """Parcels for queues and topics, and the messages that go to neither."""
        self._reads_headers = False
        reached = self.reach(address, messages[0].headers)
        if not self._reads_headers:
            return [(each, messages) for each in reached], [] if reached else messages
        parcels: dict[Address, list[Message]] = {}
        unrouted = []
        for message in messages:
            reached = self.reach(address, message.headers)
            for each in reached:
                parcels.setdefault(each, []).append(message)
            if not reached:
                unrouted.append(message)
        return list(parcels.items()), unrouted

    def reach(self, address: Address, headers: Headers) -> dict[Address, None]:
        reached: dict[Address, None] = {}
        exchanges = [address.exchange]
        for exchange in exchanges:  # grows as we go
            if (spec := self._exchanges.get(exchange)) is None:
                continue
            if exchange == TOPIC:
                reached[topic_address(address.key)] = None
            matches = list(self._matches(exchange, spec, address.key, headers))
            onward = [binding.destination for binding in matches if binding.to_exchange]
            if not matches and spec.alternate_exchange is not None:
                onward.append(spec.alternate_exchange)
            exchanges += [name for name in dict.fromkeys(onward) if name not in exchanges]
            for binding in matches:
                if not binding.to_exchange:
                    reached[queue_address(binding.destination)] = None
        return reached

    def _matches(
        self, exchange: str, spec: ExchangeSpec, key: str, headers: Headers
    ) -> Iterable[Binding]:
        if (table := self._tables.get(exchange)) is None:
            return ()
        if spec.type == "fanout":
            return table.bindings.values()
        if spec.type == "headers":
            self._reads_headers = True
            return [each for each in table.bindings.values() if _headers_match(each, headers)]
        ids = table.patterns.match(key) if spec.type == "topic" else table.exact.get(key, ())
        return [table.bindings[each] for each in ids]


def _headers_match(binding: Binding, headers: Headers) -> bool:
    mode = binding.arguments.get("x-match", "all")
    results = []
    for name, wanted in binding.arguments.items():
        if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-")):
            found = SHADOWED_PREFIX + name if SHADOWED_PREFIX + name in headers else name
            results.append(
                found in headers and (wanted is None or as_text(headers[found]) == as_text(wanted))
            )
    return any(results) if mode.startswith("any") else all(results)
