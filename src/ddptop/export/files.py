"""Opens a file so that no reader sees half of it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from ..wire.debug import ignoring


@contextlib.contextmanager
def opened(name: str) -> Iterator[TextIO]:
    """A file that is there already is replaced only by a whole new one."""
    if name == "-":
        yield sys.stdout
        return
    in_place = os.path.exists(name) and (os.path.islink(name) or not os.path.isfile(name))
    draft = name if in_place else f"{name}.{os.getpid()}.new"
    try:
        with open(draft, "w", encoding="utf-8", newline="") as file:
            yield file
        if not in_place:
            os.replace(draft, name)
    finally:
        if not in_place:
            with ignoring(OSError):
                os.unlink(draft)
