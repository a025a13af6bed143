"""`ddptop export`."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..export.html.recorded import page_of_archive
from ..export.perfetto import write_perfetto
from ..export.steps_csv import write_csv
from ..model.unroll import unroll
from ..playback.cursor import Cursor
from ..recording.layout import REPORT_NAME
from ..wire.debug import ignoring
from ..wire.errors import UserError
from .targets import open_archive


def run(options: argparse.Namespace) -> int:
    source, target = (Path(os.path.realpath(each)) for each in (options.path, options.output))
    if target.exists() and (target == source or (source in target.parents and target.name != REPORT_NAME)):
        raise UserError(f"{options.output} is part of what is being exported. Choose another file with -o.")
    archive = open_archive([options.path], options.attempt)
    cursor = Cursor(archive)
    cursor.seek_end()
    final = cursor.snapshot()
    write = write_csv if options.format == "csv" else write_perfetto
    try:
        with _opened(options.output) as out:
            if options.format == "html":
                out.write(page_of_archive(archive, final))
            else:
                cursor.rewind()
                write(out, final, unroll(cursor.model, cursor.rest()))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(f"cannot write {options.output}: {error.strerror}. Choose another file with -o.") from error
    for notice in archive.notices:
        print(f"ddptop: {notice}", file=sys.stderr)
    return 0


@contextlib.contextmanager
def _opened(name: str) -> Iterator[TextIO]:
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
