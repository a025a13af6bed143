"""Reading a recording, finished or still growing."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ..wire.errors import UserError
from ..wire.samples import Tick
from ..wire.text import printable
from . import layout, liveness
from .track import Track


def is_recording(path: str | os.PathLike[str]) -> bool:
    return any(any(map(layout.parse_name, layout.listing(place))) for place in _places(Path(path)))


class Recording:
    """Files are opened as they are needed, so any method may raise UserError for a newer format."""

    def __init__(self, folder: Path) -> None:
        if not is_recording(folder):
            raise UserError(
                f"{folder} {_why_not(folder)}. Give the folder that `ddptop run` recorded into: "
                "its --out, or ./ddptop-runs/JOB."
            )
        self.folder = folder
        self._tracks: dict[Path, Track] = {}
        self._nodes: dict[int, dict[str, str | None]] = {}  # by attempt and stem; None for one that is left out
        self._newer: UserError | None = None
        self._skews_us: dict[str, int] = {}
        self._notices: dict[str, str] = {}
        self._job_id = self._find_job_id()
        if self._newer and self.attempts()[-1:] != layout.attempt_numbers(folder)[-1:]:
            raise self._newer

    def refresh(self) -> None:
        """Folders are listed again when they are next asked about."""
        for track in self._tracks.values():
            track.refresh()

    @property
    def job_id(self) -> str:
        """Empty while nothing intact names the job."""
        self._job_id = self._job_id or self._find_job_id()
        return self._job_id

    @property
    def notices(self) -> list[str]:
        """The damage and thinning met so far."""
        return [printable(text) for text in self._notices.values()]

    def attempts(self) -> list[int]:
        """Those that hold samples: a run that was claimed but never began does not hide the one before."""
        return [number for number in layout.attempt_numbers(self.folder) if any(self._nodes_in(number))]

    def nodes(self, attempt: int) -> list[str]:
        return sorted(self._nodes_in(attempt))

    def bounds(self, attempt: int, node: str) -> tuple[int, int] | None:
        """The first and last at_us, thinned time included."""
        return self.track(attempt, node).bounds()

    def skew_us(self, node: str) -> int:
        """How far the file system's clock was ahead of the node's as its run began. 0 if they agreed."""
        if node not in self._skews_us:
            attempts = reversed(layout.attempt_numbers(self.folder))
            claims = (self.track(attempt, node).claim() for attempt in attempts)
            self._skews_us[node] = next((claim.skew_us for claim in claims if claim), 0)
        return self._skews_us[node]

    def thinned_until_us(self, attempt: int, node: str) -> int | None:
        """The time of the last tick deleted. An earlier summary does not join up with the ticks left."""
        return self.track(attempt, node).thinned_until_us()

    def is_abandoned(self, attempt: int, node: str, age_s: float) -> bool:
        return liveness.is_abandoned(layout.node_folder(self.folder, attempt, layout.file_stem(node)), age_s)

    def ticks(self, attempt: int, node: str, after_us: int) -> Iterator[Tick]:
        return self.track(attempt, node).ticks(after_us)

    def summary(self, attempt: int, node: str, at_us: int) -> tuple[int, bytes] | None:
        """The latest intact state at or before `at_us`, with its time."""
        return self.track(attempt, node).summary(at_us)

    def incidents(self, attempt: int, node: str) -> list[tuple[int, bytes]]:
        return self.track(attempt, node).incidents()

    def track(self, attempt: int, node: str) -> Track:
        return self._track(layout.node_folder(self.folder, attempt, layout.file_stem(node)))

    def _track(self, place: Path) -> Track:
        if place not in self._tracks:
            self._tracks[place] = Track(place, self._notices.__setitem__)
        return self._tracks[place]

    def _nodes_in(self, attempt: int) -> Iterator[str]:
        parent, known = layout.node_folder(self.folder, attempt, ""), self._nodes.setdefault(attempt, {})
        for stem in layout.listing(parent):
            if stem not in known and layout.is_stem(stem) and (track := self._track(parent / stem)).has_samples():
                try:
                    known.update((stem, header.node) for header in islice(track.headers(), 1))
                except UserError as error:  # it costs only that node's rows, unless all are like it
                    self._newer, known[stem] = error, None
                    self._notices[stem] = (
                        f"{parent.name}/{stem} is left out, as a newer ddptop wrote it. Upgrade to read it."
                    )
            if (node := known.get(stem)) and node != layout.ALL_NODES:
                yield node

    def _find_job_id(self) -> str:
        for place in _places(self.folder):
            try:
                if job := next((header.job for header in self._track(place).headers() if header.job), ""):
                    return job
            except UserError as error:
                self._newer = error
        return ""


def _places(folder: Path) -> Iterator[Path]:
    """Every node's folder, latest attempt first: that is where a newer ddptop would have written."""
    for attempt in reversed(layout.attempt_numbers(folder)):
        yield from layout.node_folders(folder, attempt)


def _why_not(folder: Path) -> str:
    try:
        os.listdir(folder)
    except OSError as error:
        return f"cannot be read as a recording: {error.strerror}"
    return "holds no ddptop recording"
