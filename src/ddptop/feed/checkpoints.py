"""The points that a merge of a recording's nodes can start from: in memory, and in the recording itself."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

import msgspec

from ..job.scale import checkpoint_s
from ..job.time_series import Outline
from ..job.totals import Incident
from ..recording.attempts import Members
from ..recording.codec import MAX_SUMMARY_BYTES, pack, unpack
from ..recording.layout import ALL_NODES
from ..recording.reader import Recording
from ..recording.writer import Writer
from .archive import FOREVER_US, IncidentTime
from .merge import ROUND_US, Checkpoint, Merge
from .summaries import Summaries, decode_state

LATE_US = 3_000_000
_SETTLED_US = 90_000_000  # by then even a slow file system shows every node's ticks
_MAX_BYTES = 48 << 20


class _Kept(NamedTuple):
    at_us: int
    packed: bytes
    incidents: tuple[Incident, ...]
    incident_count: int


class _Saved(msgspec.Struct):
    state: msgspec.Raw
    offsets_us: dict[str, int]
    taken_us: dict[str, int]
    partial: bool = False
    incomplete: set[str] = set()


class _Outlined(msgspec.Struct):
    state: Outline


def _read(packed: bytes) -> Checkpoint:
    saved = unpack(packed, _Saved, MAX_SUMMARY_BYTES)
    return Checkpoint(decode_state(saved.state), saved.offsets_us, saved.taken_us, saved.partial, saved.incomplete)


class Checkpoints:
    def __init__(self, recording: Recording, members: Members) -> None:
        self.writer: Writer | None = None  # set in the one process that saves them
        self._members = members
        self._attempt = max(members.values())
        self._summaries = Summaries(recording, self._attempt, ALL_NODES)
        self._kept: list[_Kept] = []
        self._bytes = 0
        self.last_saved = next(self._summaries.before(FOREVER_US, _read), (0, None))[1]
        if self.last_saved and self.last_saved.offsets_us.keys() != members.keys():
            self.last_saved = None  # a node has joined since, or the folder lacks one
        self._saved = (self.last_saved.state.at_us, self.last_saved.state.incidents) if self.last_saved else (0, 0)

    def before(self, at_us: int, thinned_us: int, with_incidents: bool) -> Merge | None:
        index = bisect_right(self._kept, at_us, key=lambda kept: kept.at_us)
        kept = self._kept[index - 1] if index else None
        start = (
            self._summaries.start_for(at_us, thinned_us, _read, lambda checkpoint: checkpoint.state)
            if self._saved[0]
            else None
        )
        if start and (kept is None or kept.at_us < start[0]) and start[1].offsets_us.keys() == self._members.keys():
            return Merge(start[1], self._summaries.incidents(start[0]) if with_incidents else ())
        return kept and Merge(_read(kept.packed), kept.incidents)

    def outline_before(self, at_us: int) -> Outline | None:
        is_saved = self._saved[0] and not (self._kept and self._saved[0] < self._kept[0].at_us <= at_us)
        return found.state if is_saved and (found := self._summaries.latest(at_us, _Outlined)) else None

    def incident_times(self) -> list[IncidentTime]:
        return self._summaries.incident_times() if self._saved[0] else []

    def keep(self, merge: Merge) -> None:
        state = merge.model.state
        latest_us = max(self._saved[0], self._kept[-1].at_us if self._kept else 0)
        if state.at_us - (latest_us or state.first_us) <= checkpoint_s(len(state.ranks)) * 1_000_000 - ROUND_US + 1:
            return
        self._kept.append(_Kept(state.at_us, pack(merge.checkpoint()), tuple(merge.model.incidents), state.incidents))
        self._bytes += _weight(self._kept[-1])
        on_time = [node.end or node.at_us > state.at_us - LATE_US for node in state.nodes.values()]
        self.save(state.at_us - _SETTLED_US * (sum(map(bool, on_time)) < len(self._members)))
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
