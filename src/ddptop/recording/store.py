"""Which segment each chunk goes to, and the upkeep that follows. Everything here may block on the disk."""

import errno
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..wire.debug import dropped
from ..wire.errors import UserError
from . import layout, liveness, segment
from .appender import Appender
from .repack import repack
from .thinning import drop_old_digests, thin

# A segment is finished when it spans this long or reaches this size, whichever comes first.
_LIMITS_US_BYTES = {
    layout.LIVE: (295_000_000, 8 << 20),  # just short of ten runs of 30 ticks
    layout.STATES: (3_600_000_000, 2 << 20),
    layout.DIGESTS: (150_000_000, 4 << 20),
}
_SEGMENTS_PER_CAP = 16  # a small cap needs small segments, as thinning takes them whole
_SEGMENT_FOR = {
    segment.TICKS: layout.LIVE,
    segment.STATE: layout.STATES,
    segment.INCIDENTS: layout.INCIDENTS,
    segment.DIGEST: layout.DIGESTS,
}


class Entry(NamedTuple):
    attempt: int
    chunk: segment.Chunk
    job_id: str | None = None  # of a tick that has `job` set, and so can begin a segment


class Store:
    def __init__(self, folder: Path, node: str, max_bytes: int) -> None:
        self._folder = folder
        self._node = node
        self._max_bytes = max_bytes
        self._job_id: str | None = None
        self._open: dict[str, Appender] = {}
        self._chores: deque[Iterator[None]] = deque()
        self._thin_at_next_state = True
        self.files_vanished = False

    def append(self, entry: Entry) -> None:
        """After an OSError, call again with the same entry."""
        kind = _SEGMENT_FOR[entry.chunk.kind]
        self._job_id = entry.job_id or self._job_id
        if kind in self._open and _is_finished(self._open[kind], entry, self._max_bytes):
            self._finish(kind)
        if kind not in self._open:
            place = layout.node_folder(self._folder, entry.attempt, layout.file_stem(self._node))
            header = segment.Header(self._node, entry.attempt, self._job_id, liveness.this_process())
            self._open[kind] = Appender(place, kind, entry.chunk.last_us, header)
        try:
            self._open[kind].append(entry.chunk)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and self._open.pop(kind).size:
                self.files_vanished = True
                return self.append(entry)  # into a new file
            raise
        if kind == layout.STATES and self._thin_at_next_state:
            # The segment that was finished last may only now be covered by a summary.
            self._thin_at_next_state = False
            self._chores.append(thin(self._folder, self._node, self._max_bytes))

    def finish(self) -> None:
        if layout.LIVE in self._open:
            self._finish(layout.LIVE)

    @property
    def chores(self) -> int:
        return len(self._chores)

    def do_a_little(self) -> None:
        """A chore that fails loses nothing, and the next finished segment brings another thinning."""
        try:
            next(self._chores[0])
        except (StopIteration, OSError, UserError):
            dropped()
            self._chores.popleft()

    def _finish(self, kind: str) -> None:
        finished = self._open.pop(kind)
        if kind == layout.LIVE and finished.size:
            self._chores += repack(finished), thin(self._folder, self._node, self._max_bytes)
        elif kind == layout.DIGESTS:
            self._chores.append(drop_old_digests(self._folder, self._node))
        self._thin_at_next_state = True


def _is_finished(current: Appender, entry: Entry, max_bytes: int) -> bool:
    if current.header.attempt != entry.attempt:
        return True
    if current.name.kind not in _LIMITS_US_BYTES or not current.size:
        return False
    span_us, size = _LIMITS_US_BYTES[current.name.kind]
    size = min(size, max_bytes // _SEGMENTS_PER_CAP)
    # Ticks wait a while for one that can be read without those before it.
    if current.name.kind == layout.LIVE and entry.job_id is None:
        span_us, size = 2 * span_us, max(2 * size, 1 << 20)
    return current.size >= size or entry.chunk.last_us - current.name.first_us >= span_us
