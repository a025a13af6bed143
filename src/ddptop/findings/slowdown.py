"""What the rules about lost time share: when there is enough to say, how bad it is, and who suffers."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from ..job.periods import Period
from ..job.series import rate
from ..job.snapshot import Rank, Snapshot
from ..job.totals import Incident
from ..wire.reading_names import CORE_WAIT_MS
from . import words
from .finding import Severity
from .thresholds import CRITICAL, INFO, REPEATED, WARNING

LIVE_EVIDENCE_US = 3_000_000
_FINAL_EVIDENCE_US = 300_000
_CLEARLY_WORSE = 1.3
_BY_CORE_WAITS = 0.25  # of a loss: the rank's own wait is half of it, and its peers wait for theirs as well
_LONG_US = 5_000_000
_PAUSE_WIDTHS = (2, 4, 8, 64)  # in buckets, of which two double the length
_FITS, _FITS_WELL = (0.75, 1.6), 0.9  # the sum of some pauses, over the time that they are to make up
_CULPRIT = 0.5  # of the worst rank's loss
_VICTIM = INFO / 2  # of a rank's time, in waiting
_STANDS_OUT = 2  # times the usual wait
_BUSY_PCT = 90


@dataclass(frozen=True)
class Slowdown:
    period: Period  # in which it shows most
    whole_cost: float
    recent_cost: float | None
    level: float  # what the severity follows

    def scaled(self, portion: float) -> Slowdown:
        recent = None if self.recent_cost is None else self.recent_cost * portion
        return Slowdown(self.period, self.whole_cost * portion, recent, self.level * portion)

    @property
    def severity(self) -> Severity:
        return severity_of(self.level)

    def lost_us(self, cause: int) -> dict[int, int]:
        return self.period.by_rank("lost_us", cause)


def severity_of(share: float) -> Severity:
    return "critical" if share >= CRITICAL else "warning" if share >= WARNING else "info"


def is_glaring(cost: Slowdown, each_us: float) -> bool:
    """Whether a pause that came only once or twice is worth a warning, in a job that has ended."""
    return each_us >= _LONG_US or cost.level >= CRITICAL


def has_settled(snapshot: Snapshot) -> bool:
    """Whether the job has run long enough past its warm-up for shares of time to mean something."""
    if snapshot.job.can.see_kernels:
        return True
    return snapshot.whole.steady_us >= (_FINAL_EVIDENCE_US if snapshot.ended else LIVE_EVIDENCE_US)


def measure(snapshot: Snapshot, cause: int) -> Slowdown:
    whole, recent = snapshot.whole.costs[cause], snapshot.recent.costs[cause]
    if snapshot.ended or not snapshot.held:
        return Slowdown(snapshot.whole, whole, None, whole)
    # A fault that begins on the second day is a small share of the whole run, yet it matters now.
    worse = recent >= INFO and recent > _CLEARLY_WORSE * whole
    if worse and max(snapshot.recent.by_rank("events", cause).values()) >= REPEATED:
        return Slowdown(snapshot.recent, whole, recent, max(recent, snapshot.held[1][cause]))
    return Slowdown(snapshot.whole, whole, None, max(whole, snapshot.held[0][cause]))


def waits_for_cores(snapshot: Snapshot, lost: float, lately: bool = False) -> bool:
    """Whether ranks have waited for a core for so long that this can be much of a lost share of the time."""
    readings = [rank.series[CORE_WAIT_MS] for rank in snapshot.ranks.values() if CORE_WAIT_MS in rank.series]
    if not readings:  # then only the node tells
        return any(node.free_cores is not None and node.free_cores < 1 for node in snapshot.nodes.values())
    return max(rate(waits.recent if lately else waits.points) for waits in readings) / 1000 >= _BY_CORE_WAITS * lost


def core_wait(rank: Rank) -> float | None:
    """The share of the rank's time in which it was ready to run and had no core."""
    return rate(rank.series[CORE_WAIT_MS].points) / 1000 if CORE_WAIT_MS in rank.series else None


def needs_cores_to_transfer(snapshot: Snapshot, lost: float) -> bool:
    """Whether the scheduler, and no network, is what makes transfers vary. Gloo's threads copy on the CPU."""
    on_cpu = not any(rank.facts.on_device for rank in snapshot.ranks.values())
    one_host = len({node.host for node in snapshot.nodes.values()}) == 1 and snapshot.job.can.see_inside
    return on_cpu and (one_host or waits_for_cores(snapshot, lost))


def leaders(amounts: Mapping[int, float], fraction: float = _CULPRIT) -> list[int]:
    """Those with at least this fraction of the largest amount."""
    top = max(amounts.values(), default=0)
    return sorted(key for key, amount in amounts.items() if amount > 0 and amount >= fraction * top)


def victims(period: Period, culprits: Collection[int]) -> list[int]:
    blamed = set(culprits)
    return sorted(number for number, share in period.peer_shares.items() if share > _VICTIM and number not in blamed)


def chain(period: Period, culprits: Collection[int]) -> str:
    """`, and rank 0 waits for rank 1`, or nothing."""
    waiting = victims(period, culprits)
    if not waiting:
        return ""
    who = f"rank {waiting[0]} waits" if len(waiting) == 1 else f"{len(waiting):,} ranks wait"
    return f", and {who} for {words.ranks(culprits) if len(culprits) == 1 else 'them'}"


def busy_but_waiting(snapshot: Snapshot, waiting: Iterable[int]) -> str:
    """Why nvidia-smi looks fine, or did while these ranks waited."""
    for rank in (snapshot.ranks[number] for number in waiting):
        for gpu in rank.gpus:
            reading, limit_w = gpu.while_waiting, gpu.facts.power_limit_w
            if reading and (reading.utilization_pct or 0) >= _BUSY_PCT:
                power = f" at {reading.power_w} of {limit_w} W" if reading.power_w and limit_w else ""
                return f" The waiting GPUs read {reading.utilization_pct}% busy{power}, because NCCL busy-waits."
    return ""


def stalls(snapshot: Snapshot, period: Period, kind: str, culprits: Collection[int]) -> list[Incident]:
    since_us = 0 if period is snapshot.whole else snapshot.at_us - period.wall_us
    return [
        incident
        for incident in snapshot.incidents
        if incident.kind == kind and incident.rank in culprits and incident.at_us >= since_us
    ]


def held_up_us(waits_us: Iterable[int]) -> int:
    """A wait that all ranks have counts once, however many they are. What stands out from it adds up."""
    ordered = sorted(waits_us) or [0]
    usual_us = ordered[(len(ordered) - 1) // 2]
    return usual_us + sum(us - usual_us for us in ordered if us > _STANDS_OUT * usual_us)


def counted_pauses(rank: Rank, wanted_us: int) -> tuple[int, int] | None:
    """The number and sum of those pauses, alike in length, that make up about this much time."""
    for width in _PAUSE_WIDTHS:
        near = [
            [pause for bucket, pause in rank.pauses.items() if abs(bucket - middle) <= width] for middle in rank.pauses
        ]
        sums = [(sum(count for count, _ in each), sum(us for _, us in each)) for each in near]
        if fitting := [each for each in sums if _FITS[0] <= each[1] / max(1, wanted_us) <= _FITS[1]]:
            return min(fitting, key=lambda each: (each[1] < _FITS_WELL * wanted_us, each[0]))
    return None


def stall_evidence(past: list[Incident]) -> dict[str, object]:
    if not past:
        return {}
    return {"stalls": len(past), "longest_stall_s": round(max(incident.for_us for incident in past) / 1e6, 2)}


def time_left(snapshot: Snapshot, waiting: Iterable[tuple[int, int]]) -> float | None:
    """Seconds until the first timeout, given each waiter's group and how long it has waited."""
    left = [
        group.timeout_s - for_us / 1e6
        for key, for_us in waiting
        if (group := snapshot.groups.get(key)) and group.timeout_s
    ]
    return max(0.0, min(left)) if left and not (snapshot.is_over or snapshot.cut_short) else None


def timeout_sentence(left_s: float | None) -> str:
    return f" The collective times out in {words.duration(left_s * 1e6)}." if left_s else ""
