"""`report.html`, which a run leaves in its recording.

Of the nodes that share a folder, rank 0's sees them all, so its page replaces any other. Another node's is there in
case that one dies, and replaces nothing.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ..cluster.shared import Shared
from ..collect.jobs import Job
from ..export.html import GENERATOR
from ..model.course import Course
from ..playback.cursor import Cursor
from ..playback.opening import open_recording
from ..playback.recorded import open_node
from ..recording.layout import TEMPORARY_SUFFIX
from ..wire.debug import dropped, ignoring
from ..wire.errors import UserError
from .failure import describe
from .terminal import say

_NAME = "report.html"
_PATIENCE_S = 5  # with a stalled disk
_ONE_NODE = "This is one node's view. If the nodes shared a folder, `ddptop export --format html` gives all of them."


class LastReport:
    """It takes readings while the job runs, so that the exit need not wait for the recording to be read."""

    def __init__(self, live: Shared) -> None:
        self._live, self._course = live, Course()
        self._path = Path(live.job.recording, _NAME) if live.job.recording else None
        self._writing: threading.Thread | None = None
        self._written = False
        self._due = 0.0
        if self._path is not None:
            threading.Thread(target=_remove_ours, args=(self._path,), daemon=True).start()  # an earlier attempt's

    def follow(self) -> None:
        with ignoring(Exception):  # it costs a chart its detail, and must not end the watch
            if time.monotonic() >= self._due and self._course.note(self._live.snapshot()):
                self._due = time.monotonic() + self._course.pause_us / 1e6

    def begin(self, notices: Sequence[str]) -> None:
        self._writing = threading.Thread(target=self._write, args=(notices,), daemon=True)
        self._writing.start()

    def finish(self) -> str | None:
        """The file, if this run wrote it."""
        if self._writing is not None:
            self._writing.join(_PATIENCE_S)
            if self._writing.is_alive():
                _apologize(f"it took more than {_PATIENCE_S} s.")
        return str(self._path) if self._written else None

    def _write(self, notices: Sequence[str]) -> None:
        def text() -> str:
            from ..export.html.page import page

            return page(diagnosis, self._course, [*notices, *[_ONE_NODE] * (0 in diagnosis.snapshot.unseen)])

        try:
            diagnosis = self._live.diagnosis()
            self._written = self._path is not None and _put(self._path, text, 0 in diagnosis.snapshot.ranks)
        except Exception as error:  # noqa: BLE001 - nothing may change how the run ends
            dropped("the report failed")
            _apologize(describe(error))


def write_from_recording(job: Job) -> None:
    """For the collector of a `ddptop run` that was killed."""
    from ..export.html.recorded import page_of_archive

    with ignoring(UserError, OSError):
        if job.recording and (own := open_node(Path(job.recording), job.node, job.attempt)):
            (cursor := Cursor(own)).seek_end()
            if leads := 0 in cursor.model.state.ranks:
                (cursor := Cursor(open_recording(Path(job.recording)))).seek_end()
            notices = [_ONE_NODE] * (0 in cursor.snapshot().unseen)
            _put(Path(job.recording, _NAME), lambda: page_of_archive(cursor.archive, cursor.snapshot(), notices), leads)


def _put(path: Path, text: Callable[[], str], replacing: bool) -> bool:
    if os.path.lexists(path):
        if not _is_ours(path):
            raise UserError("a file of that name is there already, and is not ddptop's.")
        if not replacing:
            return False
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        draft.write_text(text())
        with ignoring(FileExistsError):
            (os.replace if replacing else os.link)(draft, path)
            return True
        return False
    finally:
        draft.unlink(missing_ok=True)


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(1024)


def _remove_ours(path: Path) -> None:
    with ignoring(OSError):
        if _is_ours(path):
            path.unlink()


def _apologize(why: str) -> None:
    say(f"{_NAME} was not written: {why} `ddptop export --format html` makes it from the recording.")
