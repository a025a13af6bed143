"""Which of a job's launchers joins the nodes of a shared folder.

The one that leads keeps rewriting a small file. If that stands still, the first of the others to make the next
term's file takes over. No clocks are compared, and nothing is locked.
"""

import os
import shutil
import time
from pathlib import Path

from ...recording import layout
from ...wire.debug import ignoring

LOOK_EVERY_S = 2
_SILENT_S = 12  # a shared folder may show a change some seconds late


class Lead:
    def __init__(self, folder: Path, is_first: bool) -> None:
        """The launcher that has rank 0 `is_first`, and takes the lead at once."""
        self._folder = folder / layout.LEAD
        self.is_first = is_first
        self._term: int | None = None  # its own
        self._seen: tuple[int, bytes] | None = None
        self._changed = time.monotonic()
        self._has_seen_one = False

    def is_held(self) -> bool:
        """Keeps the lead, or takes it over. Call it every `LOOK_EVERY_S` at least."""
        term = max((int(name) for name in layout.listing(self._folder) if name.isdecimal()), default=-1)
        if self._term is not None and term > self._term:
            self._term, self.is_first = None, False  # it was stopped for a while, and another has taken over
        if self._term is None and (self.is_first or self._is_silent(term)):
            self._take(term + 1)
        with ignoring(OSError):
            if self._term is not None:
                (self._folder / str(self._term)).write_bytes(os.urandom(8).hex().encode())
        return self._term is not None or self.is_first

    @property
    def is_anothers(self) -> bool:
        """Whether another launcher has the lead, or had it until the job ended. Then the folder is a shared one."""
        return self._has_seen_one and self._term is None

    def end(self) -> None:
        """The job is over on all nodes."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _is_silent(self, term: int) -> bool:
        seen = (term, b"")
        with ignoring(OSError):
            seen = (term, (self._folder / str(term)).read_bytes())
            self._has_seen_one = True
        if seen != self._seen:
            self._seen, self._changed = seen, time.monotonic()
        return time.monotonic() - self._changed > _SILENT_S

    def _take(self, term: int) -> None:
        with ignoring(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / str(term)).touch(exist_ok=False)
            self._term = term
