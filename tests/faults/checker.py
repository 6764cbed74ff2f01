"""Judges a history by the proxy's promises. It knows nothing of how the history came about."""

from bisect import bisect
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.faults.history import (
    BACKLOG,
    CONFIRMED,
    FAILED,
    LIVE_NEWS,
    NEWS,
    ORDERS,
    PREFETCH,
    REPLIES,
)

SETTLING_SECONDS = 3
"""How long an acknowledgement may take from the client to the broker's disk."""
MOVER_WINDOW = 4096
WITH_ONE_READER = (ORDERS, BACKLOG, NEWS)


class Violation(NamedTuple):
    kind: str
    detail: str


def check(history):
    rules = (lost, strangers, disorder, repeats, disconnections, stalls, leaks)
    return [violation for rule in rules for violation in rule(history)]


def describe(violations, examples=5):
    by_kind = defaultdict(list)
    for kind, detail in violations:
        by_kind[kind].append(detail)
    return "\n".join(
        f"{kind} ({len(details)}):\n    " + "\n    ".join(details[:examples])
        for kind, details in by_kind.items()
    )


def lost(history):
    """A message that a consumer only held when it died does not count as arrived."""
    if history.stalls:  # the run ended before the queues were read out
        return
    done = {
        each.id
        for each in history.deliveries
        if each.acknowledged and each.source not in (LIVE_NEWS, REPLIES)
    }
    for send in list(history.sends.values()):
        if send.outcome == CONFIRMED and send.id not in done:
            yield Violation("lost", send.id)


def strangers(history):
    for each in history.deliveries:
        send, seen = history.sends.get(each.id), f"{each.id} at {each.tenant}/{each.client}"
        if send is None:
            yield Violation("invented", seen)
        elif send.tenant != each.tenant:
            yield Violation("crossed tenants", seen)
        elif send.digest != each.digest:
            yield Violation("damaged", seen)
        elif each.source == REPLIES:
            if send.connection != each.connection:
                yield Violation("wrong caller", seen)
        elif send.destination != (NEWS if each.source == LIVE_NEWS else each.source):
            yield Violation("misrouted", seen)
        elif send.outcome == FAILED and each.source != LIVE_NEWS:
            yield Violation("refused but delivered", seen)


def _arrivals(history):
    """Each message with its deliveries from one source, in the order of first arrival."""
    copies = defaultdict(list)
    for each in history.deliveries:
        if each.id in history.sends:
            copies[each.id, each.source].append(each)
    return [(history.sends[id], deliveries) for (id, _), deliveries in copies.items()]


class _SwitchAllowance:
    """For each queue, a fault during a switch may affect `size(fault)` of the messages there."""

    def __init__(self, history, size):
        self._faults = [fault for fault in history.faults if fault.in_switch]
        self._size = size
        self._used = Counter()

    def covers(self, send, delivery):
        for fault in self._faults:
            key = (fault.began, delivery.source)
            has_room = self._used[key] < self._size(fault)
            if has_room and fault.touches(send.tenant, send.at, delivery.at):
                self._used[key] += 1
                return True
        return False


def disorder(history):
    """One producer's confirmed messages first arrive in the order sent.

    Only what was dealt to a dead connection may be overtaken: the proxy's to the broker, until
    the broker notices, or a consumer's in a switch, as that is carried over behind the rest.
    """
    leaders = defaultdict(list)  # by producer, the messages that nothing overtook
    allowance = _SwitchAllowance(history, lambda fault: MOVER_WINDOW if fault.ghost else PREFETCH)
    ghosts = [fault for fault in history.faults if fault.ghost]
    for send, (first, *_) in _arrivals(history):
        if send.outcome != CONFIRMED or first.source not in WITH_ONE_READER:
            continue
        line = leaders[send.tenant, send.client]
        place = bisect(line, send.at, key=lambda leader: leader[0].at)
        if place == len(line):
            line.append((send, first.at))
            continue
        ahead, passed = line[place]
        haunted = any(g.touches(send.tenant, passed - SETTLING_SECONDS, passed) for g in ghosts)
        if not (haunted or allowance.covers(send, first)):
            yield Violation("out of order", f"{send.id} came after {ahead.id}")


def repeats(history):
    """A message may come once more for each time that a fault caught it in a window: sent and not
    yet confirmed, delivered and not yet settled, or with a switch's mover."""
    allowance = _SwitchAllowance(history, lambda fault: MOVER_WINDOW)
    for send, deliveries in _arrivals(history):
        if len(deliveries) == 1 or deliveries[0].source == REPLIES:  # those follow their requests
            continue
        windows = [(send.at, send.answered)]
        windows += [(each.at, each.released + SETTLING_SECONDS) for each in deliveries[:-1]]
        caught = sum(
            fault.touches(send.tenant, *window) and fault.began <= deliveries[-1].at
            for fault in history.faults
            for window in windows
        )
        if not all(allowance.covers(send, each) for each in deliveries[1 + caught :]):
            where = deliveries[0].source
            yield Violation("repeated", f"{send.id} came {len(deliveries)} times from {where}")


def disconnections(history):
    """Only the proxy's own death ends a connection, or a send that a full disk refuses."""
    for drop in history.drops:
        causes = ("kill-proxy", "fill-disk") if drop.sends else ("kill-proxy",)
        if not any(
            fault.kind in causes and fault.touches(drop.tenant, drop.opened, drop.at)
            for fault in history.faults
        ):
            yield Violation("disconnected", f"{drop.tenant}/{drop.client}: {drop.reason}")


def stalls(history):
    return [Violation("stuck", each) for each in history.stalls]


def leaks(history):
    for name, count in history.resources_after.items():
        if count > (before := history.resources_before[name]):
            yield Violation("leaked", f"{name}: {before} before, {count} after")
