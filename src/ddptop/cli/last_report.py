"""`report.html`, which a run leaves in its recording.

Of the nodes that share a folder, the one that leads sees them all, so its page replaces any other. Another node's is
there in case that one dies, and replaces nothing. The leader also writes it now and then while the job runs, as a node
that fails, or a scheduler that kills every process, leaves nobody to write it at the end.
"""

import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..export.html import GENERATOR
from ..feed.cursor import Cursor
from ..feed.live.shared import Shared
from ..feed.opening import open_recording
from ..feed.recorded import open_node
from ..findings.diagnose import Diagnosis
from ..job.time_series import TimeSeries
from ..node.jobs import Job
from ..recording.layout import REPORT_NAME, TEMPORARY_SUFFIX
from ..wire.debug import dropped, ignoring
from ..wire.errors import UserError
from .failure import describe
from .terminal import say

_PATIENCE_S = 5  # with a stalled disk
_FIRST_PAGE_S, _BETWEEN_PAGES_S = 60, 300
_AFTER_SIGTERM_S = 3  # by when most jobs have ended
_SO_FAR = (
    "The job was still running when this page was written. "
    "`ddptop export --format html` also includes what was recorded later."
)
_ONE_NODE = "This is one node's view. If the nodes shared a folder, `ddptop export --format html` gives all of them."


class LastReport:
    """It takes readings while the job runs, so that the exit need not wait for the recording to be read.

    All that touches the disk is done off the caller's thread, one thing at a time.
    """

    def __init__(self, live: Shared, folder: str) -> None:
        self._live, self._path, self._time_series = live, Path(folder, REPORT_NAME), TimeSeries()
        self._reading_due, self._page_due, self._terminated = 0.0, time.monotonic() + _FIRST_PAGE_S, False
        self._concluded, self._written = False, False
        self._trouble: str | None = None
        self._busy: threading.Thread | None = None
        self._queue(partial(_remove_ours, self._path))  # an earlier attempt's

    def follow(self, terminated: bool) -> None:
        """`terminated` is for a job that has had SIGTERM, after which schedulers kill all that is left."""
        now = time.monotonic()
        if terminated and not self._terminated:
            self._terminated, self._page_due = True, now + _AFTER_SIGTERM_S
        with ignoring(Exception):  # it costs a chart its detail, and must not end the watch
            if now >= self._reading_due and self._time_series.note(self._live.snapshot()):
                self._reading_due = now + self._time_series.pause_us / 1e6
            if now >= self._page_due and self._live.model.state.ranks and self._is_done():
                self._page_due = now + _BETWEEN_PAGES_S
                if 0 in self._live.snapshot().ranks:
                    self._start([_SO_FAR, *self._live.merge_notices])

    def begin(self, notices: Sequence[str]) -> None:
        """The last page, which is written while the run prints its summary and waits for the collector."""
        self._start(notices)
        self._concluded = True

    def finish(self) -> str | None:
        """The file, if this run wrote it."""
        if not self._concluded:
            return None
        trouble = self._trouble if self._is_done(_PATIENCE_S) else f"it took more than {_PATIENCE_S} s."
        if trouble:
            say(f"{REPORT_NAME} was not written: {trouble} `ddptop export --format html` makes it from the recording.")
        return str(self._path) if self._written and not trouble else None

    def _start(self, notices: Sequence[str]) -> None:
        self._queue(partial(self._write, self._live.diagnosis(), self._time_series.copy(), notices))

    def _write(self, diagnosis: Diagnosis, time_series: TimeSeries, notices: Sequence[str]) -> None:
        def text() -> str:
            from ..export.html.page import page

            return page(diagnosis, time_series, [*notices, *[_ONE_NODE] * (0 in diagnosis.snapshot.unseen)])

        try:
            self._written, self._trouble = _put(self._path, text, 0 in diagnosis.snapshot.ranks), None
        except Exception as error:  # noqa: BLE001 - nothing may change how the run ends
            dropped("the report failed")
            self._trouble = describe(error)

    def _queue(self, work: Callable[[], None]) -> None:
        def in_turn(before: threading.Thread | None) -> None:
            if before is not None:
                before.join()
            work()

        try:
            (thread := threading.Thread(target=in_turn, args=(self._busy,), daemon=True)).start()
            self._busy = thread
        except RuntimeError as error:  # the job has used up the limit on threads
            self._trouble = f"{error}."

    def _is_done(self, within_s: float = 0) -> bool:
        if self._busy is not None:
            self._busy.join(within_s)
        return self._busy is None or not self._busy.is_alive()


def write_from_recording(job: Job) -> None:
    """For the collector of a `ddptop run` that was killed."""
    from ..export.html.from_recording import page_of_archive

    with ignoring(UserError, OSError):
        if job.recording and (own := open_node(Path(job.recording), job.node, job.attempt)):
            (cursor := Cursor(own)).seek_end()
            if leads := 0 in cursor.model.state.ranks:
                (cursor := Cursor(open_recording(Path(job.recording)))).seek_end()
            notices = [_ONE_NODE] * (0 in cursor.snapshot().unseen)
            _put(
                Path(job.recording, REPORT_NAME),
                lambda: page_of_archive(cursor.archive, cursor.snapshot(), notices),
                leads,
            )


def _put(path: Path, text: Callable[[], str], replacing: bool) -> bool:
    if os.path.lexists(path):
        if not _is_ours(path):
            raise UserError("a file of that name is there already, and was not written by ddptop.")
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
