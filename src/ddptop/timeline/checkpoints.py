"""The points that a merge of a recording's nodes can start from: in memory, and in the recording itself."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from ..model.state import Incident
from ..recording.attempts import Members
from ..recording.codec import pack, unpack
from ..recording.layout import ALL_NODES
from ..recording.reader import Recording
from ..recording.writer import Writer
from .archive import FOREVER_US, Mark
from .merge import Checkpoint, Merge
from .summaries import Summaries

_SETTLED_US = 90_000_000  # by then even a slow file system shows every node's ticks
_MAX_BYTES = 48 << 20


class _Kept(NamedTuple):
    at_us: int
    packed: bytes
    incidents: tuple[Incident, ...]
    incident_count: int


class Checkpoints:
    def __init__(self, recording: Recording, members: Members) -> None:
        self.writer: Writer | None = None  # set in the one process that saves them
        self._members = members
        self._attempt = max(members.values())
        self._summaries = Summaries(recording, self._attempt, ALL_NODES)
        self._kept: list[_Kept] = []
        self._bytes = 0
        self.last_saved = next(self._summaries.before(FOREVER_US, Checkpoint), (0, None))[1]
        if self.last_saved and self.last_saved.offsets_us.keys() != members.keys():
            self.last_saved = None  # a node has joined since, or the folder lacks one
        self._saved = (self.last_saved.state.at_us, self.last_saved.state.incidents) if self.last_saved else (0, 0)

    def before(self, at_us: int, with_incidents: bool) -> Merge | None:
        index = bisect_right(self._kept, at_us, key=lambda kept: kept.at_us)
        kept = self._kept[index - 1] if index else None
        for found_us, saved in self._summaries.before(at_us, Checkpoint) if self._saved[0] else ():
            if (kept is None or kept.at_us < found_us) and saved.offsets_us.keys() == self._members.keys():
                return Merge(saved, self._summaries.incidents(found_us) if with_incidents else ())
            break
        return kept and Merge(unpack(kept.packed, Checkpoint), kept.incidents)

    def marks(self) -> list[Mark]:
        return self._summaries.marks() if self._saved[0] else []

    def keep(self, merge: Merge) -> None:
        state = merge.model.state
        if state.at_us <= max(self._saved[0], self._kept[-1].at_us if self._kept else 0):
            return
        self._kept.append(_Kept(state.at_us, pack(merge.checkpoint()), tuple(merge.model.incidents), state.incidents))
        self._bytes += _weight(self._kept[-1])
        self.save(state.at_us - _SETTLED_US)
        if self._bytes > _MAX_BYTES:
            self._kept = self._kept[::-2][::-1]
            self._bytes = sum(map(_weight, self._kept))

    def forget_from(self, at_us: int) -> None:
        del self._kept[bisect_left(self._kept, at_us, key=lambda kept: kept.at_us) :]
        self._bytes = sum(map(_weight, self._kept))

    def save(self, until_us: int) -> None:
        if self.writer is None:
            return
        for kept in self._kept:
            if self._saved[0] < kept.at_us <= until_us:
                new = kept.incident_count - self._saved[1]
                incidents = pack(list(kept.incidents[-new:])) if new > 0 else b""
                self.writer.write_summary(self._attempt, kept.at_us, kept.packed, incidents)
                self._saved = (kept.at_us, kept.incident_count)
        saved = bisect_right(self._kept, self._saved[0], key=lambda kept: kept.at_us)
        self._bytes -= sum(map(_weight, self._kept[: max(0, saved - 1)]))
        del self._kept[: max(0, saved - 1)]


def _weight(kept: _Kept) -> int:
    return len(kept.packed) + 8 * len(kept.incidents)
