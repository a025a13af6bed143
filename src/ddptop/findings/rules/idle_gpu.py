"""A GPU waits for its own host: after a sync, for CPU work, for launches, for memory, for a copy or for the GIL."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...job import causes, gpu_idle
from ...job.gpu_idle import Piece
from ...job.snapshot import Rank, Snapshot
from .. import slowdown
from ..finding import Finding
from ..idle import gil, idle_advice, launch_gaps
from ..idle.idle_advice import Idling
from ..slowdown import Slowdown
from ..thresholds import CLEARLY_MOST, INFO, MOST, NOTABLE, REPEATED

_CAUSES = {
    gpu_idle.SYNC: "sync",
    gpu_idle.CODE: "host-code",
    gpu_idle.LAUNCH: "launch-bound",
    gpu_idle.ALLOCATOR: "allocator",
    gpu_idle.AUTOTUNE: "autotune",
    gpu_idle.COPY: "copy",
    gpu_idle.FETCH: "sync",
    gpu_idle.HELD: None,
}
_RANKS_SAMPLED = 4
_IS_THE_PROBES = 0.25  # of a loss. From there on, the severity follows only the rest.
_LOOP = 0.03  # of the time. It has a line and an easy fix, so less is worth saying.
_LEAST_KERNEL_US = 2  # that the GPU takes for any kernel, and that one launch for a whole loop saves
_STRAGGLING = (causes.STRAGGLE, causes.STAGE)


def check(snapshot: Snapshot) -> Iterator[Finding]:
    idle = slowdown.measure(snapshot, causes.IDLE)
    if (held := gil.finding(snapshot, idle)) is not None:
        yield held
        left = 1 - (held.cost or 0) / max(idle.whole_cost, 1e-9)
        idle = idle.scaled(left if left > MOST else 0)  # or else the rest cannot be told until that is fixed
    looked_at = [rank for rank in snapshot.ranks.values() if rank.has_host_lines]
    if not looked_at:
        yield from launch_gaps.check(snapshot)
        return
    lost_us = idle.lost_us(causes.IDLE)
    rank = max(looked_at, key=lambda rank: lost_us[rank.number])
    by_kind: defaultdict[str, list[Piece]] = defaultdict(list)
    for piece in rank.idle_pieces:  # the job's own code between steps is a pause
        by_kind[piece.kind].append(piece._replace(between_us=0) if piece.kind == gpu_idle.CODE else piece)
    all_us = sum(piece.us for pieces in by_kind.values() for piece in pieces) or 1
    costs = {kind: idle.scaled(sum(piece.us for piece in pieces) / all_us) for kind, pieces in by_kind.items()}
    costs[gpu_idle.COPY] = _added(slowdown.measure(snapshot, causes.COPY), costs.get(gpu_idle.COPY))
    if (tuning := _tuning_share(rank, idle)) is not None:
        costs[gpu_idle.AUTOTUNE] = Slowdown(idle.period, tuning, None, tuning)
    if loop := idle_advice.loop_of_launches(Idling(snapshot, rank, idle, by_kind[gpu_idle.LAUNCH])):
        tally = idle.period.tallies[rank.number]
        kernels_us = _LEAST_KERNEL_US * sum(max(line.work.launches, line.work.tiny) for line in loop)
        share = min(kernels_us * (tally.steps or tally.steady_steps) / max(1, idle.period.wall_us), 1 - idle.whole_cost)
        both = _added(Slowdown(idle.period, share, None, share), costs.get(gpu_idle.LAUNCH))
        # The kernels' share is an estimate, so it does not raise the severity of the idle time that was measured.
        costs[gpu_idle.LAUNCH] = replace(both, level=max(share, both.level - share))
    if _copies_what_it_computed(Idling(snapshot, rank, idle, by_kind[gpu_idle.CODE])):
        costs[gpu_idle.CODE] = _added(costs[gpu_idle.CODE], costs.pop(gpu_idle.COPY))
    elif Idling(snapshot, rank, idle, []).copying.work.pageable:
        costs[gpu_idle.COPY] = costs[gpu_idle.COPY].scaled(idle_advice.SAVED_BY_PINNING)
    for kind, cost in costs.items():
        if cost.level >= (_LOOP if loop and kind == gpu_idle.LAUNCH else INFO) and (
            found := _finding(Idling(snapshot, rank, cost, by_kind[kind]), kind)
        ):
            yield found


def _added(cost: Slowdown, more: Slowdown | None) -> Slowdown:
    if more is None:
        return cost
    return Slowdown(cost.period, cost.whole_cost + more.whole_cost, cost.recent_cost, cost.level + more.level)


def _copies_what_it_computed(code: Idling) -> bool:
    """Then the copy goes with the CPU work, and one fix removes both."""
    lines, _ = code.in_top_function()
    functions = {(frame.file, frame.function) for line in lines if line.work.cpu_bytes for frame in line.frames[:2]}
    return any((frame.file, frame.function) in functions for frame in code.copying.frames[:1])


def _tuning_share(rank: Rank, idle: Slowdown) -> float | None:
    """Tuning runs kernels too, so it is priced by how much longer a pass takes if its shape is new."""
    if (tuning := rank.facts.tuning) is None or min(tuning.passes) < REPEATED:
        return None
    (known, new), (known_us, new_us), tally = tuning.passes, tuning.times_us, idle.period.tallies[rank.number]
    return (
        max(0, new_us - new * known_us / known)
        / max(1, known_us + new_us)
        * sum(tally.compute_us)
        / max(1, idle.period.wall_us)
    )


def _finding(idling: Idling, kind: str) -> Finding | None:
    snapshot, cost, said = idling.snapshot, idling.cost, idle_advice.explain(idling, kind)
    if said is None or (said.where is None and kind != gpu_idle.COPY and cost.level < NOTABLE):
        return None  # every job has a few gaps between its launches
    culprits = _culprits(idling, kind)
    if len(culprits) < len(snapshot.ranks) and _makes_a_straggler(idling):
        return None
    own = idling.rank.probe_share or 0
    if kind in (gpu_idle.SYNC, gpu_idle.LAUNCH) and own >= max(INFO, _IS_THE_PROBES * cost.level):
        cost = replace(cost, level=cost.level - own)
        said = said._replace(
            summary=f"{said.summary} Up to {min(own, cost.whole_cost):.0%} of the time is lost to ddptop's own hooks."
        )
    return Finding(
        "slow-input" if kind == gpu_idle.COPY else "idle-gpu",
        said.cause or _CAUSES[kind],
        "info" if kind == gpu_idle.HELD and snapshot.job.can.see_kernels else cost.severity,
        said.summary + idle_advice.caveat(snapshot, kind),
        said.fix,
        culprits,
        cost=cost.whole_cost,
        where=said.where,
        evidence=said.evidence,
        recent_cost=cost.recent_cost,
        suspects=[(number, -1, -1) for number in dict.fromkeys([idling.rank.number, *culprits[:_RANKS_SAMPLED]])],
        explains=("slow-compute",) if kind != gpu_idle.COPY else (),
        within_compute=True,
    )


def _culprits(idling: Idling, kind: str) -> list[int]:
    """Of equally slow hosts, only the last one starves its GPU. The others' GPUs wait in the collectives."""
    top = max(idling.pieces, key=lambda piece: piece.us, default=None)
    is_spread = kind == gpu_idle.LAUNCH and top is not None and top.in_model_us > top.between_us
    if top is None or is_spread or not top.line.frames:
        return list(idling.snapshot.ranks)

    def amount(rank: Rank) -> float:
        seen = rank.host_lines
        line = next((line for line in seen.lines if line.frames[:1] == top.line.frames[:1]), None) if seen else None
        if seen is None or line is None:
            return 0
        return (
            line.work.syncs
            if kind == gpu_idle.SYNC and line.work.syncs
            else (sum(line.idle_us) + line.busy_us) / seen.of_us
        )

    least = CLEARLY_MOST * amount(idling.rank)
    return [number for number, rank in idling.snapshot.ranks.items() if amount(rank) >= least]


def _makes_a_straggler(idling: Idling) -> bool:
    """Then the finding is that this rank differs from the others."""
    tally = idling.cost.period.tallies[idling.rank.number]
    in_model = sum(piece.in_model_us for piece in idling.pieces) > sum(piece.between_us for piece in idling.pieces)
    behind_us = sum(tally.lost_us[cause] for cause in _STRAGGLING)
    return in_model and behind_us > NOTABLE * idling.cost.whole_cost * tally.steady_us
