"""The time in which a GPU has no kernel to run: how much of each span that is, and what the host does meanwhile."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from ..wire import codes
from ..wire.samples import GpuReading, HostLine, HostLines, RankTick, Tuning
from . import causes
from .arrays import Floats, Ints, ratio
from .state import RankState
from .tally import AT, SPAN

LAUNCH, SYNC, CODE, ALLOCATOR, AUTOTUNE, COPY, HELD = "launch", "sync", "code", "allocator", "autotune", "copy", "held"
FETCH = "fetch"  # copying much to the CPU, and working on it there

_LAUNCH_US = (15, 50, 250)  # on the host: a plain launch, and the least and the most that one may be given
_SLOW_LAUNCH = 3  # times the rank's usual one
_VIEW_US = 10
_OF_ITS_OWN = 0.01  # of the time. Less at one line is the Python around any launch.
_COPY_BYTES = 1 << 20  # in a step
_MOSTLY_COPYING = 0.5  # of a line's time
_MANY_READS, _MANY_KERNELS = 8, 100  # in a step
_LINES_AFTER_A_FETCH = 5
_FREES = 0.2  # in a step
_MISSED_AT_MOST = 0.3  # of the gaps between launches
_READINGS_KEPT, _READING_AGE_US = 6, 500_000
_READINGS_TO_BE_SURE, _CLEAR_EXCESS = 3, 0.03
_BLOCKED = slice(codes.BLOCKED, codes.BLOCKED + 1)
_NEW_SHAPES = 3
_WAITS = ("synchronize", "empty_cache")


class Piece(NamedTuple):
    """Idle time of one kind at one line."""

    kind: str
    line: HostLine
    in_model_us: float
    between_us: float  # between steps

    @property
    def us(self) -> float:
        return self.in_model_us + self.between_us

    def part(self, portion: float) -> "Piece":
        return Piece(self.kind, self.line, self.in_model_us * portion, self.between_us * portion)


def take_looks(rank: RankState, tick: RankTick, gpu: GpuReading | None) -> None:
    """Before the tick's spans are folded. Looks at a span that has not ended wait for it."""
    model_us, idle_us, copy_us = tick.gpu_time or (0, 0, 0)
    looked_us, idle_us = rank.looked_us[0] + model_us, rank.looked_us[1] + idle_us
    if not (looked_us or copy_us or any(rank.gpu_shares)):
        return
    ended_us = sum(sum(span.us[codes.FORWARD : codes.OPTIMIZER + 1]) for span in tick.spans)
    all_us = ended_us + sum(sum(span.us[codes.GPU_WORK :]) for span in tick.spans)
    seen = idle = min(1, max(0, idle_us / looked_us)) if looked_us else rank.gpu_shares[0]
    if looked_us and ended_us and rank.warm_up_us is not None:
        total_us, blocked_us = (sum(sum(span.us[phases]) for span in tick.spans) for phases in (slice(None), _BLOCKED))
        busy = (all_us - seen * ended_us - copy_us + blocked_us) / total_us
        missed_us = total_us * _missed(rank, gpu, busy, seen * ended_us / total_us)
        idle = min(1, max(0, seen - missed_us / ended_us))
    rank.gpu_shares = idle, min(copy_us, all_us - idle * ended_us) / all_us if all_us else 0
    open_us = tick.now.for_us + sum(tick.now.open_us) if tick.now else 0
    left_us = min(max(0, looked_us - ended_us), open_us)
    rank.looked_us = left_us, round(seen * left_us)


def _missed(rank: RankState, gpu: GpuReading | None, busy: float, idle: float) -> float:
    """The share of the time in which NVML counts kernels that the looks do not see. Both arguments are such shares.

    A look holds the host up for some microseconds, in which the smallest kernels end. NVML sees them, but it covers
    only a part of each second and counts a waiting collective too. So it corrects the gaps between launches alone,
    unless it shows again and again that the rank has more: on another stream, or far shorter than a look.
    It also counts the driver's work in cudaMalloc and cudaFree, so it corrects nothing while the job keeps doing those.
    """
    if gpu and gpu.utilization_pct is not None and rank.total_us - (rank.warm_up_us or 0) > _READING_AGE_US:
        rank.nvml_excess = [*rank.nvml_excess[1 - _READINGS_KEPT :], round(gpu.utilization_pct / 100 - busy, 3)]
    if not rank.nvml_excess or not idle or (rank.host_lines and frees_memory(rank.host_lines)):
        return 0
    found = pieces(rank.host_lines)
    gaps_us = sum(piece.in_model_us for piece in found if piece.kind in (LAUNCH, SYNC) or _only_launches(piece.line))
    most = _MISSED_AT_MOST * idle * gaps_us / max(1, sum(piece.in_model_us for piece in found))
    is_alone = gpu is not None and len(gpu.processes) == 1 and (rank.facts.world_size or 1) == 1
    is_sure = len(rank.nvml_excess) >= _READINGS_TO_BE_SURE and min(rank.nvml_excess) > _CLEAR_EXCESS
    elsewhere = fmean(rank.nvml_excess) if is_alone and is_sure else -1
    return max(min(fmean(rank.nvml_excess), most), -most * is_alone, elsewhere)


def _only_launches(line: HostLine) -> bool:
    return bool(line.work.launches and not (line.work.cpu_bytes or line.work.copy_bytes))


def _copies(line: HostLine) -> bool:
    return line.work.copy_bytes >= _COPY_BYTES and not line.work.cpu_bytes


def in_span(rank: RankState, durations: Sequence[int]) -> tuple[int, int]:
    """Of its compute: the time with no kernel, and the time in copies from the host."""
    idle, copy = rank.gpu_shares
    if not (idle or copy):
        return 0, 0
    model_us = sum(durations[codes.FORWARD : codes.OPTIMIZER + 1])
    all_us = model_us + sum(durations[codes.GPU_WORK :])
    return int(idle * model_us), min(int(copy * all_us), all_us - int(idle * model_us))


def frees_memory(seen: HostLines) -> bool:
    return seen.frees >= _FREES * seen.steps > 0


def keeps_tuning(tuning: Tuning | None) -> bool:
    return tuning is not None and tuning.passes[1] >= _NEW_SHAPES


def waits(line: HostLine) -> bool:
    return bool(line.work.syncs) or line.call in _WAITS


def pieces(seen: HostLines | None, tunes: bool = False) -> list[Piece]:
    """`tunes` says that cuDNN keeps meeting new shapes."""
    if seen is None or not seen.of_us:
        return []
    launch_us = _LAUNCH_US[0] if frees_memory(seen) else _launch_us(seen)
    found = [piece for line in seen.lines for piece in _of_line(seen, line, launch_us, tunes) if piece.us > 0]
    fetching = _fetching(seen)
    return [piece._replace(kind=FETCH) if id(piece.line) in fetching else piece for piece in _with_syncs(seen, found)]


def _fetching(seen: HostLines) -> set[int]:
    """The ids of the lines that copy much to the CPU, and of those just after them that compute on the CPU."""
    places = [line.frames[0] for line in seen.lines if line.frames and line.work.fetch_bytes >= _COPY_BYTES]
    return {
        id(line)
        for place in places
        for line in seen.lines
        if line.frames and line.frames[0].file == place.file
        if 0 <= line.frames[0].line - place.line <= _LINES_AFTER_A_FETCH * bool(line.work.cpu_bytes)
    }


def working_the_gpu(seen: HostLines) -> set[tuple[str, int]]:
    """The lines that copy to the GPU, or work on its tensors. That is no input, as no DataLoader worker could do it."""
    fetching = _fetching(seen)
    return {
        frame[:2]
        for line in seen.lines
        if id(line) in fetching
        or (_copies(line) and seen.steps * line.work.copy_us >= _MOSTLY_COPYING * (sum(line.idle_us) + line.busy_us))
        or (line.work.syncs >= _MANY_READS and "from the CPU" not in line.work.sync)
        or (line.work.tiny >= _MANY_KERNELS and _only_launches(line))
        for frame in line.frames[:1]
    }


def _launch_us(seen: HostLines) -> float:
    """The most that a launch takes this host when nothing holds it up. The median launch tells."""
    lines = sorted(
        (sum(line.idle_us) / max(1, seen.steps) / line.work.launches, line.work.launches)
        for line in seen.lines
        if line.work.launches
    )
    reached = np.cumsum([launches for _, launches in lines])
    usual_us = lines[int(np.searchsorted(reached, reached[-1] / 2))][0] if lines else 0
    return min(max(_SLOW_LAUNCH * usual_us, _LAUNCH_US[1]), _LAUNCH_US[2])


def _of_line(seen: HostLines, line: HostLine, launch_us: float, tunes: bool) -> list[Piece]:
    whole, work = Piece(LAUNCH, line, *line.idle_us), line.work
    if line.call == "empty_cache":
        return [whole._replace(kind=ALLOCATOR)]
    if not whole.us or not (line.frames or line.call):
        return [whole]
    needed_us = min(whole.us, seen.steps * (launch_us * (work.launches + work.syncs) + _VIEW_US * work.views))
    if not seen.inspected:
        kind = CODE if not whole.in_model_us else HELD
    elif _copies(line):
        kind = COPY
    elif work.launches and not work.cpu_bytes and tunes and (work.convolves or line.call == "_engine_run_backward"):
        kind = AUTOTUNE
    elif work.launches and not work.cpu_bytes and frees_memory(seen):
        kind = ALLOCATOR
    else:
        kind = CODE if line.frames or not work.launches else HELD
    is_small = whole.us - needed_us < _OF_ITS_OWN * seen.of_us
    if (kind in (CODE, HELD) and is_small and (work.launches or whole.in_model_us)) or line.call in _WAITS:
        return [whole]
    return [whole.part(needed_us / whole.us), whole.part(1 - needed_us / whole.us)._replace(kind=kind)]


def _with_syncs(seen: HostLines, found: list[Piece]) -> list[Piece]:
    """Each sync has its own gap, as a launch has. And without it, the host would launch while it now waits."""
    found = [part for piece in found for part in _with_own_syncs(piece)]
    syncing = [line for line in seen.lines if waits(line)]
    waited_us, count = sum(line.busy_us for line in syncing), sum(line.work.syncs for line in syncing)
    launching = [piece for piece in found if piece.kind == LAUNCH]
    if not waited_us or not launching:
        return found
    gaps = Piece(SYNC, syncing[0], *(sum(piece[at] for piece in launching) for at in (2, 3)))  # type: ignore[misc]
    portion = min(1, waited_us / gaps.us)
    weights = [line.busy_us / waited_us + line.work.syncs / max(1, count) for line in syncing]
    caused = [
        gaps.part(portion * weight / sum(weights))._replace(
            kind=ALLOCATOR if line.call == "empty_cache" else SYNC, line=line
        )
        for line, weight in zip(syncing, weights, strict=True)
    ]
    rest = [piece.part(1 - portion) if piece.kind == LAUNCH else piece for piece in found]
    return [piece for piece in (*rest, *caused) if piece.us > 0]


def _with_own_syncs(piece: Piece) -> list[Piece]:
    work = piece.line.work
    if piece.kind != LAUNCH or not work.syncs:
        return [piece]
    share = work.syncs / (work.syncs + work.launches)
    own = piece.part(share)._replace(kind=SYNC)
    return [own, piece.part(1 - share)] if work.launches else [own]


def sort_launches(counters: Ints, shares: Floats) -> Ints:
    """A row for each rank. Short pauses in which the host launches kernels, as for an EMA, become `causes.IDLE`."""
    if not shares.any():
        return counters
    lost, events, lead = (SPAN[name].start for name in ("lost_us", "events", "lead_us"))
    pause_us, steady_us = counters[:, lost + causes.PAUSE], counters[:, SPAN["steady_phases_us"]].sum(axis=1)
    short_us = np.maximum(pause_us - counters[:, AT["stalled_us"]] - counters[:, AT["lone_us"]], 0)
    host_us = counters[:, SPAN["steady_phases_us"].start + codes.HOST] - counters[:, AT["stalled_us"]]
    # Bounded by its share of all looks, it cannot swallow a pause that has begun since they were taken.
    all_us = np.minimum(shares[:, 0] * host_us, 2 * shares[:, 1] * steady_us).clip(0).astype(np.int64)
    moved_us = np.minimum(all_us * ratio(short_us, np.maximum(host_us, short_us)), short_us).astype(np.int64)
    portion = moved_us.max() / max(1, moved_us.max() + (pause_us - moved_us).max())
    lead_us, counters = (counters[:, lead + causes.PAUSE] * portion).astype(np.int64), counters.copy()
    counters[:, lost + causes.PAUSE] -= moved_us
    counters[:, lead + causes.PAUSE] -= lead_us
    counters[:, lost + causes.IDLE] += all_us
    counters[:, lead + causes.IDLE] += lead_us + (all_us - moved_us).max()  # gaps too short for the replay
    counters[:, events + causes.IDLE] += (counters[:, events + causes.PAUSE] * ratio(moved_us, pause_us)).astype(
        np.int64
    )
    return counters


def launch_shares(seen: HostLines) -> tuple[float, float]:
    """Its share of the short idle times between steps, and of all the time."""
    found = pieces(seen)
    own_us = sum(piece.between_us for piece in found if piece.kind != CODE)
    return (own_us / sum(piece.between_us for piece in found), own_us / seen.of_us) if own_us else (0, 0)
