"""Which frame of a stack to point at."""

from __future__ import annotations

from collections.abc import Sequence

from .samples import Frame


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost of the user's own, or failing that of an installed library other than torch."""
    library = (frame for frame in frames if "-packages/" in frame.file and "/torch/" not in frame.file)
    return next((frame for frame in frames if frame.user), None) or next(library, None)
