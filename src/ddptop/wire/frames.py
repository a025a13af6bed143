"""Which frame of a stack to point at, and which collective a call's name stands for."""

from __future__ import annotations

import re
from collections.abc import Sequence

from . import codes
from .samples import Frame

_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/|^<|/torchinductor_|/bin/[^/.]+$")


def is_installed(path: str) -> bool:
    """Or generated, and so not the user's own."""
    return bool(_INSTALLED.search(path))


def op_of(call: str) -> str:
    """`nccl:_all_gather_base` is an all_gather."""
    name = call.replace("_", "")
    ops = sorted((op for op in codes.OPS if op), key=lambda op: (op != "barrier", -len(op)))
    return next((op for op in ops if op.replace("_", "") in name), "wait")


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost of the user's own, or failing that of an installed library other than torch."""
    library = (frame for frame in frames if "-packages/" in frame.file and "/torch/" not in frame.file)
    return next((frame for frame in frames if frame.user), None) or next(library, None)


def frame_json(frame: Frame | None) -> dict[str, object] | None:
    if frame is None:
        return None
    return {"file": frame.file, "line": frame.line, "function": frame.function, "source": frame.source or None}
