"""A GPU of the job has little to do."""

from __future__ import annotations

from collections.abc import Iterator

from ..model.snapshot import Rank, Snapshot
from ..model.state import GpuState
from ..wire import codes
from . import slowdown, words
from .finding import Finding

_MIN_READINGS = 5
_WORKING_PCT = 50
_LAUNCH_GAPS = 0.25


def check(snapshot: Snapshot) -> Iterator[Finding]:
    rated = [(rank, gpu) for rank in snapshot.ranks.values() for gpu in rank.gpus if gpu.rated >= _MIN_READINGS]
    busiest = max((gpu for _, gpu in rated), key=_mean_pct, default=None)
    if busiest is not None and _mean_pct(busiest) >= _WORKING_PCT:
        for rank in snapshot.ranks.values():
            idle = [gpu for owner, gpu in rated if owner is rank and _mean_pct(gpu) < 0.4 * _mean_pct(busiest)]
            # A lone GPU that idles while its peers spin in a collective is starved, which other rules explain.
            computing = snapshot.whole.parts[rank.number].compute > 0.8 * snapshot.whole.parts[rank.number].total
            if idle and (len(rank.gpus) > 1 or (computing and _mean_pct(idle[0]) < 2)):
                yield _imbalance(snapshot, rank, idle, busiest)
    yield from _launch_bound(snapshot, rated)


def _mean_pct(gpu: GpuState) -> float:
    return gpu.utilization_pct / gpu.rated


def _imbalance(snapshot: Snapshot, rank: Rank, idle: list[GpuState], busiest: GpuState) -> Finding:
    unused = all(_mean_pct(gpu) < 1 for gpu in idle)
    idle_share = 1 - sum(map(_mean_pct, idle)) / len(idle) / 100
    phases_us = snapshot.whole.tallies[rank.number].phases_us
    phase = max(range(codes.PHASES), key=lambda each: phases_us[each])
    where = slowdown.blamed_line([], 0, slowdown.line_shares(rank, range(codes.PHASES)))
    return Finding(
        "idle-gpu",
        "unused" if unused else "imbalance",
        "warning",
        f"{words.ranks([gpu.facts.index for gpu in idle], 'GPU')} of rank {rank.number} had no kernel running for "
        f"{idle_share:.0%} of the time, while GPU {busiest.facts.index} was {_mean_pct(busiest):.0f}% busy. "
        f"Meanwhile the rank is mostly in {codes.PHASE_NAMES[phase]}{words.at(where)}.",
        "Move the work that only the first GPU does, such as the loss, into the wrapped module's forward, "
        "or use one process per GPU with DistributedDataParallel."
        if len(rank.gpus) > 1
        else "Move this rank's model and batches to its GPU.",
        [rank.number],
        where=where,
        evidence={"mean_utilization_pct": {str(gpu.facts.index): round(_mean_pct(gpu)) for gpu in (*idle, busiest)}},
        suspects=[(rank.number, -1, -1)],
    )


def _launch_bound(snapshot: Snapshot, rated: list[tuple[Rank, GpuState]]) -> Iterator[Finding]:
    """The share of time in which the host was in the model's code and the GPU had nothing to run."""
    gaps: dict[int, float] = {}
    for rank, gpu in rated:
        parts = snapshot.recent.parts[rank.number]
        if rank.facts.clock == "cuda" and len(rank.gpus) == 1 and parts.total:
            gaps[rank.number] = parts.compute / parts.total - gpu.utilization_pct / gpu.rated / 100
    for rank in snapshot.ranks.values():
        # A profiler slows the host, so a window of a live job would overstate it.
        if snapshot.job.source == "trace" and rank.profile and rank.profile.pooled and rank.profile.pooled.span_us:
            gaps[rank.number] = rank.profile.launch_gaps_us / rank.profile.pooled.span_us
    if gaps and (share := min(gaps.values())) >= _LAUNCH_GAPS:
        yield Finding(
            "idle-gpu",
            "launch-bound",
            slowdown.severity_of(share),
            "The GPU finishes kernels faster than the host launches them, "
            f"and idles between them for {share:.0%} of the time.",
            'Launch fewer, larger kernels: raise the batch size, or use torch.compile(mode="reduce-overhead").',
            sorted(gaps),
            cost=share,
            evidence={"idle_between_kernels": round(share, 2)},
        )
