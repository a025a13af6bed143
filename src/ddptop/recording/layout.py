"""Where a recording's files lie. Their names carry their times, so a listing is the index."""

import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from ..wire.debug import ignoring

TRACES = "traces"
TEMPORARY_SUFFIX = ".tmp"
REPORT_NAME = "report.html"  # in the top folder
ROW_NAME = "row.json"  # there too: what `ddptop runs` shows of it
LEAD = "lead"  # a folder there: which launcher joins the nodes
ALL_NODES = "(all nodes)"  # in place of a node's name: the writer of summaries of the whole job

# Kinds of segment, which are also their suffixes.
CLAIM = "claim"
LIVE = "live"
TICKS = "ticks"
STATES = "states"
INCIDENTS = "incidents"
THINNED = "thinned"
DIGESTS = "digests"

_ATTEMPT = re.compile(r"attempt-(0|[1-9][0-9]*)")
_STEM = re.compile(r"[\w-]*-[0-9a-f]{8}", re.ASCII)
_SEGMENT = re.compile(
    rf"([0-9]+)-([0-9]+)-([0-9a-f]{{8}})\.({CLAIM}|{LIVE}|{TICKS}|{STATES}|{INCIDENTS}|{THINNED}|{DIGESTS})"
)


class Name(NamedTuple):
    """A segment's file name. Names sort by time."""

    first_us: int
    last_us: int  # 0 where the file is appended to
    token: str  # random, so that no two writers want the same name
    kind: str

    def __str__(self) -> str:
        return f"{self.first_us}-{self.last_us}-{self.token}.{self.kind}"


def new_name(kind: str, first_us: int, last_us: int = 0) -> Name:
    return Name(first_us, last_us, os.urandom(4).hex(), kind)


def file_stem(node: str) -> str:
    """A node's name made safe for a file name. The checksum keeps node1's from being a prefix of node10's."""
    safe = re.sub(r"[^\w-]|^-", "_", node[:64], flags=re.ASCII)
    return f"{safe}-{zlib.crc32(node.encode(errors='replace')):08x}"


def node_folder(folder: Path, attempt: int, stem: str) -> Path:
    return folder / f"attempt-{attempt}" / stem


def listing(folder: Path) -> list[str]:
    with ignoring(OSError):
        return os.listdir(folder)
    return []


def attempt_numbers(folder: Path) -> list[int]:
    return sorted(int(match[1]) for match in map(_ATTEMPT.fullmatch, listing(folder)) if match)


def node_folders(folder: Path, attempt: int) -> list[Path]:
    parent = node_folder(folder, attempt, "")
    return [parent / stem for stem in sorted(listing(parent)) if is_stem(stem)]


def is_stem(text: str) -> bool:
    return bool(_STEM.fullmatch(text))


def parse_name(text: str) -> Name | None:
    match = _SEGMENT.fullmatch(text)
    return Name(int(match[1]), int(match[2]), match[3], match[4]) if match else None


def segment_names(place: Path) -> list[Name]:
    return sorted(filter(None, map(parse_name, listing(place))))


def tick_segments(names: list[Name]) -> list[Name]:
    """A live segment is left out once its repacked twin exists."""
    repacked = {name.token for name in names if name.kind == TICKS}
    return [name for name in names if name.kind == TICKS or (name.kind == LIVE and name.token not in repacked)]
