"""Keeping one node's files under its size cap. Incidents and each attempt's latest state always stay."""

import os
import stat
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from ..wire.debug import ignoring
from . import layout, segment
from .layout import Name

_STATES_SHARE = 0.25  # of the cap; beyond it, states give way before ticks do
_DIGEST_FILES = 4
_SETTLED_S = 60  # a younger trace or temporary file may still be in use


def thin(folder: Path, node: str, max_bytes: int) -> Iterator[None]:
    """Yields between steps, so that new ticks need not wait for all of them."""
    files = _NodeFiles(folder, layout.file_stem(node))
    # Traces that would have to go in the end must not take the run's whole history with them first.
    while sum(files.traces.values()) > max_bytes:
        files.drop_trace()
    while files.total_bytes > max_bytes and files.drop_digests(2):
        yield
    while files.total_bytes > max_bytes:
        crowded = files.states_bytes > max_bytes * _STATES_SHARE
        if not ((crowded and files.thin_states()) or files.drop_ticks() or files.thin_states() or files.drop_trace()):
            return
        yield


def drop_old_digests(folder: Path, node: str) -> Iterator[None]:
    """Those that are left reach back beyond the latest summary of all nodes."""
    files = _NodeFiles(folder, layout.file_stem(node))
    while files.drop_digests(_DIGEST_FILES):
        yield


class _NodeFiles:
    """Each method that frees room takes one step, and says whether there was one to take."""

    def __init__(self, folder: Path, stem: str) -> None:
        self._sizes: dict[Path, dict[Name, int]] = {}  # oldest attempt first
        for attempt in layout.attempt_numbers(folder):
            place = layout.node_folder(folder, attempt, stem)
            sizes = self._sizes[place] = {}
            for text, info in _regular_files(place):
                if name := layout.parse_name(text):
                    sizes[name] = info.st_size
                elif text.endswith(layout.TEMPORARY_SUFFIX) and _is_settled(info):
                    (place / text).unlink(missing_ok=True)  # left by a writer that was killed
        traces = sorted(_regular_files(folder / layout.TRACES, stem), key=lambda file: file[1].st_mtime)
        self.traces = {folder / layout.TRACES / text: info.st_size for text, info in traces if _is_settled(info)}

    @property
    def total_bytes(self) -> int:
        return sum(sum(sizes.values()) for sizes in self._sizes.values()) + sum(self.traces.values())

    @property
    def states_bytes(self) -> int:
        everything = (entry for sizes in self._sizes.values() for entry in sizes.items())
        return sum(size for name, size in everything if name.kind == layout.STATES)

    def drop_trace(self) -> bool:
        oldest = next(iter(self.traces), None)
        if oldest:
            oldest.unlink(missing_ok=True)
            del self.traces[oldest]
        return oldest is not None

    def drop_digests(self, kept: int) -> bool:
        files = [(place, name) for place in self._sizes for name in self._named(place, layout.DIGESTS)]
        if len(files) > kept:
            self._delete(*files[0])
        return len(files) > kept

    def drop_ticks(self) -> bool:
        for place, sizes in self._sizes.items():
            ticks = layout.tick_segments(sorted(sizes))
            if len(ticks) < 2:
                continue
            oldest = ticks[0]
            in_it = () if oldest.last_us else segment.chunks(place / str(oldest), segment.TICKS)
            last_us = max((chunk.last_us for chunk in in_it), default=max(oldest.last_us, oldest.first_us))
            if self._latest_state_us(place) >= last_us:
                self._mark_thinned(place, oldest.first_us, last_us)
                for name in [name for name in sizes if name.token == oldest.token]:
                    self._delete(place, name)
                return True
        return False

    def thin_states(self) -> bool:
        """States whose ticks are gone go first: the others are what keeps seeking fast."""
        return self._halve_a_file(only_thinned=True) or self._halve_a_file(False) or self._drop_a_state()

    def _halve_a_file(self, only_thinned: bool) -> bool:
        candidates = []
        for place, sizes in self._sizes.items():
            thinned_us = max((name.last_us for name in self._named(place, layout.THINNED)), default=-1)
            candidates += [
                (-sizes[name], name, place)
                for name, following in pairwise(self._named(place, layout.STATES))
                if not name.last_us and (not only_thinned or following.first_us <= thinned_us)
            ]
        if not candidates:
            return False
        _, name, place = min(candidates)
        path = place / str(name)
        kept = list(segment.chunks(path, segment.STATE))[::-2][::-1]
        header = segment.read_header(path) or segment.Header("", 0)
        if len(kept) > 1:
            segment.write_whole(path, header, kept)
            self._sizes[place][name] = path.stat().st_size
            return True
        # The end time in the name says that the file is down to one state, and cannot be halved again.
        single = name._replace(last_us=max(name.first_us, 1))
        segment.write_whole(place / str(single), header, kept)
        self._sizes[place][single] = (place / str(single)).stat().st_size
        self._delete(place, name)
        return True

    def _drop_a_state(self) -> bool:
        """The one whose neighbours are closest, which keeps the rest evenly spread."""
        candidates = []
        for place in self._sizes:
            names = self._named(place, layout.STATES)
            # The last file but one stays, in case a kill or a full disk left the last one empty.
            for before, name, after in zip(names, names[1:], names[2:-1], strict=False):
                candidates.append((after.first_us - before.first_us, name, place))
        if candidates:
            _, name, place = min(candidates)
            self._delete(place, name)
        return bool(candidates)

    def _named(self, place: Path, kind: str) -> list[Name]:
        return sorted(name for name in self._sizes[place] if name.kind == kind)

    def _latest_state_us(self, place: Path) -> int:
        for name in reversed(self._named(place, layout.STATES)):
            if times := [chunk.last_us for chunk in segment.chunks(place / str(name), segment.STATE)]:
                return max(times)
        return -1

    def _mark_thinned(self, place: Path, first_us: int, last_us: int) -> None:
        earlier = self._named(place, layout.THINNED)
        mark = layout.new_name(layout.THINNED, min([first_us, *(name.first_us for name in earlier)]), last_us)
        (place / str(mark)).touch()
        self._sizes[place][mark] = 0
        for name in earlier:
            self._delete(place, name)

    def _delete(self, place: Path, name: Name) -> None:
        (place / str(name)).unlink(missing_ok=True)
        del self._sizes[place][name]


def _is_settled(info: os.stat_result) -> bool:
    return time.time() - info.st_mtime > _SETTLED_S


def _regular_files(folder: Path, prefix: str = "") -> Iterator[tuple[str, os.stat_result]]:
    for text in layout.listing(folder):
        with ignoring(FileNotFoundError):
            if text.startswith(prefix) and stat.S_ISREG((info := os.lstat(f"{folder}/{text}")).st_mode):
                yield text, info
