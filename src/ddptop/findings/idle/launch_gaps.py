"""A launch-bound job whose stream was not looked at line by line, as in recordings up to format 2.1."""

import math
from collections.abc import Iterator

from ...job.snapshot import Rank, Snapshot
from ...job.totals import GpuState
from ...stacks.stack_profile import Among
from ...wire import codes
from .. import slowdown
from ..finding import Finding
from ..thresholds import CLEARLY_MOST, GPU_READINGS
from . import idle_advice

_ON_EVERY_RANK, _ON_THE_LAST_RANK = 0.25, 0.15  # of the time
_OFTEN_AHEAD = 0.25
_IN_THE_MODEL = Among(codes.COMPUTE_PHASES)
_ANYWHERE = Among((*codes.COMPUTE_PHASES, codes.GPU_WORK))


def check(snapshot: Snapshot) -> Iterator[Finding]:
    gaps = {number: _gaps(snapshot, rank) for number, rank in snapshot.ranks.items()}
    known = [share for share in gaps.values() if share is not None]
    share = min(known, default=0)
    if share < _ON_EVERY_RANK:
        share = max(known, default=0)
        if share < _ON_THE_LAST_RANK or not _others_lead(snapshot, gaps):
            return
    yield Finding(
        "idle-gpu",
        "launch-bound",
        slowdown.severity_of(share),
        f"The GPU finishes kernels faster than the host launches them, and is idle between them for {share:.0%} of the "
        "time.",
        idle_advice.fewer_launches(snapshot.ranks[min(snapshot.ranks)]),
        list(snapshot.ranks),
        cost=share,
        evidence={"idle_between_kernels": round(share, 2)},
        explains=("slow-compute",),
        within_compute=True,
    )


def _gaps(snapshot: Snapshot, rank: Rank) -> float | None:
    """The share of the time in which the host was in the model's code and the GPU had nothing to run."""
    of, rated = snapshot.whole.by_rank, [gpu for gpu in rank.gpus if gpu.rated >= GPU_READINGS]
    if rank.stream_averages and rank.stream_averages.ticks >= GPU_READINGS and len(rank.facts.gpus) == 1:
        return rank.stream_averages.launch_gaps  # to NVML, a collective that spins on another stream fills the gaps
    if rank.facts.on_device and len(rated) == 1 and (steady_us := of("steady_phases_us")[rank.number]):
        busy = rated[0].utilization_pct / rated[0].rated / 100
        return of("steady_phases_us", *codes.COMPUTE_PHASES)[rank.number] / steady_us - busy - _sampling_error(rated[0])
    return None if snapshot.job.can.see_kernels else 0


def _sampling_error(gpu: GpuState) -> float:
    """Twice the standard error of its mean utilisation. In a job that pauses, a few readings can all fall in pauses."""
    variance = gpu.utilization_squares / gpu.rated - (gpu.utilization_pct / gpu.rated) ** 2
    return 2 * math.sqrt(max(0, variance) / gpu.rated) / 100


def _others_lead(snapshot: Snapshot, gaps: dict[int, float | None]) -> bool:
    """Of equally slow hosts, only the last one starves its GPU. A line that the others lack shows a real difference."""
    last = snapshot.ranks[max(gaps, key=lambda number: gaps[number] or 0)]
    for other in snapshot.ranks.values():
        if other is not last and other.stream_averages and other.stream_averages.ahead >= _OFTEN_AHEAD:
            excess = last.stack_profile.hottest(_IN_THE_MODEL, other.stack_profile.line_shares(_ANYWHERE))
            return excess is None or excess.share < CLEARLY_MOST * (gaps[last.number] or 0)
    return False
