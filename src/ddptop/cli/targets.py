"""Finds what a command was pointed at: a running job, a recording or traces."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..findings.diagnose import Diagnosis, diagnose
from ..recording.reader import is_recording
from ..timeline.archive import Archive
from ..timeline.cursor import Cursor
from ..timeline.sources import open_paths
from ..wire import runtime
from ..wire.errors import UserError
from ..wire.text import printable

if TYPE_CHECKING:
    from ..timeline.live import Live

DEFAULT_RUNS = Path(runtime.DEFAULT_RUNS)


def open_live(wanted: str | None, detailed: bool = False) -> Live:
    from ..collect import discovery
    from ..timeline.live import Live

    live = Live(discovery.find(wanted), detailed)
    live.connect()
    return live


def open_archive(targets: Sequence[str], attempt: int | None = None) -> Archive:
    """A finished job's id stands for its recording in the default place."""
    paths = [Path(each) for each in targets]
    paths = [DEFAULT_RUNS / path if not path.exists() and is_recording(DEFAULT_RUNS / path) else path for path in paths]
    return open_paths(paths, attempt, _show_progress if sys.stderr.isatty() else None)


def verdict(targets: Sequence[str], attempt: int | None = None) -> tuple[Diagnosis, list[str]]:
    """The latest diagnosis of a running job or of files, with the notices of their source."""
    name = targets[0] if len(targets) == 1 else None
    # A folder that merely shares a job's name, as its checkpoints' may, does not hide the job.
    is_data = name is not None and (Path(name).is_file() or is_recording(name) or "/" in name)
    if len(targets) <= 1 and attempt is None and not is_data:
        try:
            live = open_live(name, detailed=True)
        except UserError:
            if name is None or not (Path(name).exists() or is_recording(DEFAULT_RUNS / name)):
                raise
        else:
            from .watch import until_telling

            until_telling(live)
            return diagnose(live.snapshot()), live.notices
    if not targets:
        raise UserError("--attempt needs a recording. Name its folder.")
    cursor = Cursor(open_archive(targets, attempt))
    cursor.seek_end()
    return diagnose(cursor.snapshot()), cursor.archive.notices


def _show_progress(done: int, total: int, name: str) -> None:
    text = f"Reading trace {done + 1} of {total}: {printable(name)[-50:]}" if done < total else ""
    print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
