"""Reading what one node wrote in one attempt, while its writer appends, repacks and deletes."""

import contextlib
import errno
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import msgspec

from ..wire.debug import ignoring
from ..wire.samples import Tick
from . import layout, segment
from .codec import Damaged, decode, unpack
from .layout import Name
from .remasking import remasked

_GROWING_S = 60  # a file left alone for longer has no write in progress, even as NFS shows it
_HEADERS_TRIED = 3
_TICKS_TRIED = 60


class Track:
    def __init__(self, place: Path, notify: Callable[[str, str], None]) -> None:
        """`notify` takes a topic and a sentence, which replaces any earlier one on that topic."""
        self._place = place
        self._notify = notify
        self._label = f"{place.parent.name}/{place.name}"
        self._parsed: dict[str, Name | None] = {}
        self._stale = True
        self._by_kind: dict[str, list[Name]] = {}  # live segments are among the ticks
        self._closed_incidents: dict[Name, list[tuple[int, bytes]]] = {}  # only the newest file can grow
        # Of the latest tick chunk read: its segment, start and last_us. Following need not scan to it again.
        self._bookmark: tuple[Name, int, int] | None = None
        self._digest_mark: tuple[Path, int, int] | None = None  # the same, with its end

    def refresh(self) -> None:
        self._stale = True

    def has_samples(self) -> bool:
        return bool(self._named(layout.TICKS) or self._named(layout.STATES))

    def headers(self) -> Iterator[segment.Header]:
        """Who wrote here. Where every header is damaged, the ticks can tell."""
        for kind in (layout.TICKS, layout.CLAIM, layout.STATES):
            for name in reversed(self._named(kind)[-_HEADERS_TRIED:]):
                if (header := segment.read_header(self._place / str(name))) and header.node:
                    yield header
        for tick in islice(self.ticks(-1), _TICKS_TRIED):
            yield segment.Header(tick.node, tick.attempt, tick.job.id if tick.job else None)

    def claim(self) -> segment.Header | None:
        return next((segment.read_header(self._place / str(name)) for name in self._named(layout.CLAIM)), None)

    def thinned_until_us(self) -> int | None:
        return max((name.last_us for name in self._named(layout.THINNED)), default=None)

    def bounds(self) -> tuple[int, int] | None:
        while True:
            with contextlib.suppress(_Moved):
                last_us = self._last_tick_us()
                if last_us is None:
                    latest = self.summary(1 << 63)
                    return (self._named(layout.STATES)[0].first_us, latest[0]) if latest else None
                firsts = self._named(layout.THINNED) + self._named(layout.TICKS)[:1]
                return min(name.first_us for name in firsts), last_us

    def ticks(self, after_us: int) -> Iterator[Tick]:
        self.refresh()  # a segment may have begun since the last look
        while True:
            with contextlib.suppress(_Moved):
                names = self._named(layout.TICKS)
                for name in names[max(0, _count_until(names, after_us) - 1) :]:
                    if 0 < name.last_us <= after_us:
                        continue
                    for tick in self._ticks_in(name, after_us):
                        if tick.at_us > after_us:
                            after_us = tick.at_us
                            yield tick
                return

    def digests(self, after_us: int) -> Iterator[segment.Chunk]:
        """They are a cache, so damage needs no notice. While the file that was read last grows, there is no listing."""
        mark = self._digest_mark if self._digest_mark and self._digest_mark[2] == after_us else None
        if mark:
            yield from self._digests_in(*mark)
            if self._digest_mark != mark:
                return
        self.refresh()
        names = self._named(layout.DIGESTS)
        for name in names[max(0, _count_until(names, after_us) - 1) :]:
            if (path := self._place / str(name)) != (mark and mark[0]):
                yield from self._digests_in(path, 0, after_us)

    def _digests_in(self, path: Path, start: int, after_us: int) -> Iterator[segment.Chunk]:
        with ignoring(OSError):
            for piece in segment.pieces(path, start):
                if piece.chunk and piece.chunk.kind == segment.DIGEST and piece.chunk.last_us >= after_us:
                    self._digest_mark = path, piece.end, piece.chunk.last_us
                    yield from [piece.chunk] * (piece.chunk.last_us > after_us)

    def summary(self, at_us: int) -> tuple[int, bytes] | None:
        while True:
            with contextlib.suppress(_Moved):
                names = self._named(layout.STATES)
                for name in reversed(names[: _count_until(names, at_us)]):
                    found = None
                    for _, chunk in self._chunks(name, segment.STATE):
                        if chunk.last_us > at_us:
                            break
                        found = chunk.last_us, chunk.payload
                    if found:
                        return found
                return None

    def incidents(self) -> list[tuple[int, bytes]]:
        while True:
            with contextlib.suppress(_Moved):
                names = self._named(layout.INCIDENTS)
                found = {name: self._closed_incidents.get(name) or self._incidents_in(name) for name in names}
                self._closed_incidents = {name: found[name] for name in names[:-1]}
                return [each for sets in found.values() for each in sets]

    def _incidents_in(self, name: Name) -> list[tuple[int, bytes]]:
        return [(chunk.last_us, chunk.payload) for _, chunk in self._chunks(name, segment.INCIDENTS)]

    def _named(self, kind: str) -> list[Name]:
        if self._stale:
            self._relist()
        return self._by_kind.get(kind, [])

    def _relist(self) -> None:
        self._stale = False
        texts = set(layout.listing(self._place))
        if texts == self._parsed.keys():
            return
        # A listing made during a repack can miss both the old name and the new. The next one cannot.
        texts.update(layout.listing(self._place))
        self._parsed = {text: self._parsed.get(text) or layout.parse_name(text) for text in texts}
        names = sorted(filter(None, self._parsed.values()))
        self._by_kind = {}
        for name in names:
            self._by_kind.setdefault(name.kind, []).append(name)
        self._by_kind[layout.TICKS] = layout.tick_segments(names)
        if marks := self._by_kind.get(layout.THINNED):
            minutes = max(1, round((max(mark.last_us for mark in marks) - marks[0].first_us) / 60e6))
            self._notify(
                self._label,
                f"{self._label}: the first {minutes:,} min have less detail, to stay within --max-size. "
                "Their totals and stalls are kept.",
            )

    def _last_tick_us(self) -> int | None:
        for name in reversed(self._named(layout.TICKS)):
            last_us = None
            for _, chunk in self._chunks(name, segment.TICKS, self._resume_at(name, 1 << 63)):
                last_us = chunk.last_us
            if last_us is not None:
                return last_us
        return None

    def _resume_at(self, name: Name, after_us: int) -> int:
        marked, start, last_us = self._bookmark or (None, 0, 0)
        return start if marked == name and last_us <= after_us else 0

    def _ticks_in(self, name: Name, after_us: int) -> Iterator[Tick]:
        for start, chunk in self._chunks(name, segment.TICKS, self._resume_at(name, after_us)):
            self._bookmark = name, start, chunk.last_us
            if chunk.last_us > after_us:
                try:
                    for raw in unpack(chunk.payload, list[msgspec.Raw]):
                        yield remasked(decode(raw, Tick), Tick)
                except Damaged as error:
                    self._report(name, f"holds samples that cannot be decoded ({error})")

    def _chunks(self, name: Name, kind: bytes, start: int = 0) -> Iterator[tuple[int, segment.Chunk]]:
        path = self._place / str(name)
        last_us, intact = -1, True
        try:
            for piece in segment.pieces(path, start):
                if piece.chunk is None:
                    intact = False
                    if not piece.unfinished:
                        self._report(name, f"is damaged at byte {piece.start:,}")
                    elif not self._is_growing(name):
                        self._report(name, f"is cut short at byte {piece.start:,}")
                elif piece.chunk.kind == kind:
                    last_us = piece.chunk.last_us
                    yield piece.start, piece.chunk
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE) and self._has_moved(name):
                raise _Moved from error
            self._report(name, f"cannot be read ({error.strerror})")
        else:
            if intact and name.kind == layout.TICKS and last_us < name.last_us:
                self._report(name, "is cut short")

    def _has_moved(self, name: Name) -> bool:
        self._relist()
        return str(name) not in self._parsed

    def _is_growing(self, name: Name) -> bool:
        newest = self._named(layout.TICKS if name.kind == layout.LIVE else name.kind)[-1:]
        if name.last_us or newest != [name]:
            return False
        return time.time() - (self._place / str(name)).stat().st_mtime < _GROWING_S

    def _report(self, name: Name, what: str) -> None:
        file = f"{self._label}/{name}"
        self._notify(file, f"{file} {what}. That part is left out.")


class _Moved(Exception):
    """The writer has repacked or deleted a file since it was listed. The listing is fresh again."""


def _count_until(names: list[Name], at_us: int) -> int:
    return bisect_right(names, at_us, key=lambda name: name.first_us)
