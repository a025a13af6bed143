"""The kinds of `Sampled`, and keeping their branches few. Recordings hold these names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from .frames import own_frame
from .samples import Branch, Frame

STAGES = "stages"  # of a loader's fetches: the stage
FILES = "files"  # while the rank waited for a loader: the mount and the file, or nothing if none was open
INPUT = "input"  # of input that no DataLoader delivers: the job's functions
PAUSE = "pause"  # the same, for the rest of host time
LONG_PAUSE = "long-pause"  # and for stalls, which would weigh far too much among the others' samples

READ, DECODE, COLLATE = "read", "decode", "collate"  # the stages that are not named after a class or function

Counts = Counter[tuple[tuple[str, ...], Frame | None]]
_KEPT = 40
_DEPTH = 10


def path_of(frames: Sequence[Frame]) -> tuple[str, ...]:
    """The job's own functions on a stack, outermost first. Without any, the library's function that it is in."""
    own = [each for each in frames if each.user] or list(filter(None, [own_frame(frames)]))
    names = [each.function.rpartition("<locals>.")[2] for each in reversed(own)]
    return tuple(dict.fromkeys(each for each in names if not each.endswith(("comp>", "<genexpr>"))))[-_DEPTH:]


def pruned(counts: Counts) -> list[Branch]:
    """The rarest lose their line, and then the end of their path, so that the sums above them hold."""
    counts = +counts
    for depth in reversed(range(max((len(path) for path, _ in counts), default=0) + 1)):
        if len(counts) <= _KEPT:
            break
        for (path, where), samples in counts.most_common()[_KEPT * 3 // 4 :]:
            counts[path, where] -= samples
            counts[path[:depth], None] += samples
        counts = +counts
    return [Branch(path, where, samples) for (path, where), samples in counts.most_common()]
