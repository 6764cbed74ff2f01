"""How far one partition of a queue has been read, in a form that fits an offset commit.

The committed offset is that of the oldest unsettled record, so Kafka's own tools show the true lag.
The commit's metadata tells which later records are unsettled too. This is a stored format.
"""

import base64
import struct
from collections import deque
from collections.abc import Iterator

_FORMAT = "mqproxy1"
_METADATA_CHARACTERS = 4096  # Kafka's default `offset.metadata.max.bytes`.
_HEAD_CHARACTERS = 80

# Offsets are taken 32 at a time. An entry holds the distance from the block before, and a bit for
# each unsettled offset. Settling only ever removes entries, so what fits now fits whatever follows.
_ENTRY = struct.Struct(">HI")
_BLOCK = 32
_LONGEST_STEP = 0xFFFF
_MAX_ENTRIES = (_METADATA_CHARACTERS - _HEAD_CHARACTERS) * 4 // 5 // _ENTRY.size


class Progress:
    def __init__(self, topic_id: str, frontier: int) -> None:
        self.topic_id = topic_id
        self.frontier = frontier
        """Every record before this offset has been delivered at some time."""
        self._unsettled: dict[int, int] = {}  # Block numbers, ascending, to bits.
        self._returned: deque[int] = deque()  # Left unsettled by an earlier feed and not met yet.

    @classmethod
    def restore(cls, topic_id: str, offset: int, metadata: str, start: int, end: int) -> "Progress":
        """From a commit (a negative offset if none), for a log that now runs from start to end."""
        frontier, unsettled = offset, []
        match metadata.split(" "):
            case [format_, committed_id, span, entries] if format_ == _FORMAT:
                if committed_id == topic_id:
                    frontier, unsettled = offset + int(span), _read_entries(offset, entries)
                else:  # It speaks of an earlier topic of the same name.
                    frontier = start
        progress = cls(topic_id, min(max(frontier, start), end))
        progress._returned.extend(each for each in unsettled if start <= each < end)
        for each in progress._returned:
            block, bit = divmod(each, _BLOCK)
            progress._unsettled[block] = progress._unsettled.get(block, 0) | 1 << bit
        return progress

    @property
    def floor(self) -> int:
        """Every record before this offset is settled."""
        for block, bits in self._unsettled.items():
            return block * _BLOCK + (bits & -bits).bit_length() - 1
        return self.frontier

    def waiting(self, end: int) -> int:
        """How many offsets before `end` have yet to be delivered."""
        return len(self._returned) + max(end - self.frontier, 0)

    def has_settled_any(self, since: int) -> bool:
        """Whether reading from this offset with no commit to go by could replay a record."""
        return self.frontier - since > sum(map(int.bit_count, self._unsettled.values()))

    def deliver(self, offsets: list[int]) -> int:
        """Note the first delivery of as many of these records as a commit has room for."""
        unsettled, count = self._unsettled, 0
        self.reach(offsets[0])
        for block, bits, length in _stretches(offsets):
            if unsettled and block not in unsettled:
                fillers = (block - next(iter(unsettled))) // _LONGEST_STEP
                if len(unsettled) + fillers >= _MAX_ENTRIES:
                    break
            unsettled[block] = unsettled.get(block, 0) | bits
            count += length
            self.frontier = offsets[count - 1] + 1
        return count

    def deliver_again(self, offset: int) -> bool:
        """Whether this record from before the frontier is still unsettled."""
        self.reach(offset)
        if self._returned and self._returned[0] == offset:
            self._returned.popleft()
            return True
        return False

    def reach(self, offset: int) -> None:
        """No further record comes before this offset: compaction and transactions leave gaps."""
        while self._returned and self._returned[0] < offset:
            self.settle([self._returned.popleft()])
        self.frontier = max(self.frontier, offset)

    def settle(self, offsets: list[int]) -> None:
        for block, bits, _ in _stretches(sorted(offsets)):
            if left := self._unsettled[block] & ~bits:
                self._unsettled[block] = left
            else:
                del self._unsettled[block]

    def metadata(self) -> str:
        entries = bytearray()
        previous = self.floor // _BLOCK
        for block, bits in self._unsettled.items():
            fillers, step = divmod(block - previous, _LONGEST_STEP)
            entries += _ENTRY.pack(_LONGEST_STEP, 0) * fillers + _ENTRY.pack(step, bits)
            previous = block
        span = self.frontier - self.floor
        return f"{_FORMAT} {self.topic_id} {span} {base64.b85encode(entries).decode()}"


def _stretches(offsets: list[int]) -> Iterator[tuple[int, int, int]]:
    """Ascending offsets in runs that have no gap and lie in one block: its number, bits, length."""
    index = 0
    while index < len(offsets):
        block, bit = divmod(offsets[index], _BLOCK)
        length = min(_BLOCK - bit, len(offsets) - index)
        if offsets[index + length - 1] - offsets[index] >= length:
            length = 1
        yield block, (1 << length) - 1 << bit, length
        index += length


def _read_entries(floor: int, text: str) -> list[int]:
    offsets = []
    block = floor // _BLOCK
    for step, bits in _ENTRY.iter_unpack(base64.b85decode(text)):
        block += step
        offsets += [block * _BLOCK + bit for bit in range(_BLOCK) if bits >> bit & 1]
    return offsets
