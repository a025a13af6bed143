"""Opens what a path holds: a recording, or torch.profiler traces."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from ..recording.reader import is_recording
from ..wire.errors import UserError
from .archive import Archive, Imported, open_recording

Progress = Callable[[int, int, str], None]


def open_paths(paths: Sequence[Path], attempt: int | None = None, progress: Progress | None = None) -> Archive:
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a recording's folder, or torch.profiler traces.")
    recordings = [path for path in paths if is_recording(path)]
    if recordings and len(paths) > 1:
        raise UserError(f"{recordings[0]} is a recording, which opens alone. `ddptop diff` compares two.")
    if recordings:
        return open_recording(recordings[0], attempt)
    from ..kineto.ticks import read_traces  # numpy takes a while to import

    return Imported(read_traces(paths, progress))
