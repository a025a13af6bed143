"""Finds the offsets of the nodes' clocks from the first collectives in a recording."""

from itertools import islice

from ..recording.attempts import Members
from ..recording.reader import Recording
from . import clocks
from .node_samples import NodeSamples

_BATCH_TICKS, _AMONG_MANY = 15, 4
_MAX_TICKS = 1800  # a node that has met no other by then keeps the offset that the file system's clock gave
_MAX_ENDS = 50_000


class ClockSearch:
    def __init__(self, recording: Recording, members: Members) -> None:
        self.offsets_us = {node: recording.skew_us(node) for node in members}
        self._samples = {node: NodeSamples(recording.track(number, node)) for node, number in members.items()}
        self._members = members
        thinned_us = max(
            (us + self.offsets_us[node] for node in members if (us := recording.thinned_until_us(members[node], node))),
            default=0,
        )
        self._read_us = {node: thinned_us and thinned_us - self.offsets_us[node] for node in members}
        self._ticks_read = dict.fromkeys(members, 0)
        self._ends: dict[str, clocks.Ends] = {node: {} for node in members}
        self._open = set(members)
        self._peers: set[str] = set()  # which those are set by

    @property
    def is_over(self) -> bool:
        """Until then, an offset may be a guess that the first collectives will overturn."""
        return not self._open or any(map(self._has_read_enough, self._members))

    def adopt(self, offsets_us: dict[str, int]) -> None:
        """What an earlier search has found."""
        self.offsets_us, self._open = dict(offsets_us), set()

    def advance(self) -> None:
        """As far as the recording goes now."""
        while self._open:
            reference = min((node for node, ends in self._ends.items() if ends), default=None)
            if not sum(map(self._read, self._open | self._peers | ({reference} if reference else set()))):
                return
            support = clocks.align(self._ends, self.offsets_us)
            self._open = {
                node
                for node in self._members
                if len(support.get(node, ())) < clocks.ENOUGH and self._ticks_read[node] < _MAX_TICKS
            }
            self._peers = {peer for node in self._open for peer in support.get(node, ())}
        self._ends = {}

    def _has_read_enough(self, node: str) -> bool:
        return self._ticks_read[node] >= _MAX_TICKS or len(self._ends[node]) >= _MAX_ENDS

    def _read(self, node: str) -> int:
        before = self._ticks_read[node]
        count = _AMONG_MANY if len(self._members) > clocks.MANY_NODES else _BATCH_TICKS
        if not self._has_read_enough(node):
            for tick in islice(self._samples[node].after(self._read_us[node]), count):
                clocks.note_ends(self._ends[node], tick)
                self._read_us[node] = tick.at_us
                self._ticks_read[node] += 1
        return self._ticks_read[node] - before
