"""What the user must know about the readings themselves: what is missing from them, and why."""

from collections import defaultdict
from collections.abc import Sequence

from ..findings import gpu_faults, hosts, words
from ..findings.crashes import cut_short
from ..findings.hangs import rendezvous
from ..job import arithmetic
from ..job.once import once
from ..job.snapshot import STALE_US, Snapshot
from ..wire import roles
from . import memory_view

_READINGS, _MUCH_LESS = 2, 0.25  # of a GPU's utilisation, and by how much it is below the rank's share of compute


@once
def blind_spots(snapshot: Snapshot) -> list[str]:
    """What could hide a fault, so that having no finding is no verdict."""
    spots = [waiting.sentence] if (waiting := rendezvous.unfilled(snapshot)) and not waiting.hung else []
    if not snapshot.job.can.see_time and not any(rank.waiting for rank in snapshot.ranks.values()):
        spots.append("These dumps show no unfinished collective, and they contain no performance data.")
    keys = sorted({key for rank in snapshot.ranks.values() for key in rank.facts.untimed if key in snapshot.uses})
    if names := ", ".join(list(dict.fromkeys(snapshot.uses[key].label for key in keys))[:4]):
        spots.append(
            f"Some collectives of {names} cannot be timed, as they run in native code, a CUDA graph or another thread. "
            "Waits in them count as compute, and may hide a slow rank. `ddptop profile` shows them."
        )
    if snapshot.age_us > STALE_US and snapshot.job.can.see_inside and not snapshot.cut_short:
        spots.append(f"No samples for {words.duration(snapshot.age_us)}: the job or ddptop may have been killed.")
    if snapshot.ended and snapshot.exit_code is None and not snapshot.job.can.time_phases:
        spots.append("Without the probe, ddptop cannot see whether the job finished or failed.")
    spots += _idle_from_outside(snapshot)
    if lost := snapshot.lost:
        age_us = min(snapshot.ranks[number].age_us for number in lost)
        names = hosts.listed(snapshot.ranks[number].host for number in lost)
        spots.append(f"Lost {names} ({words.ranks(lost)}) {words.duration(age_us)} ago. {_about_the_lost(snapshot)}")
    if snapshot.whole.wall_us and not snapshot.job.can.see_kernels and (unseen := snapshot.unseen):
        spots.append(
            f"No data from {words.ranks(unseen)}. Waiting for {'it' if len(unseen) == 1 else 'them'} is counted as "
            f"comm, and the culprit may be there. {hosts.SEE_ALL_NODES}"
        )
    return spots


def _idle_from_outside(snapshot: Snapshot) -> list[str]:
    """A stack shows only what the host does."""
    for number, rank in snapshot.ranks.items() if not snapshot.job.can.time_phases else ():
        parts, rated = snapshot.whole.parts[number], sum(gpu.rated for gpu in rank.gpus)
        busy = sum(gpu.utilization_pct for gpu in rank.gpus) / max(1, rated) / 100
        if rated >= _READINGS and parts.total and busy < parts.compute / parts.total - _MUCH_LESS:
            return [
                f"NVML shows rank {number}'s GPU busy for only {busy:.0%} of the time. Without the probe, its idle "
                "time counts as compute. To see why it is idle, use `ddptop attach --inject` or `ddptop run`."
            ]
    return []


def _about_the_lost(snapshot: Snapshot) -> str:
    if all(cut_short.trained_on(snapshot, snapshot.ranks[number]) for number in snapshot.lost):
        return "The job has trained on, so probably only ddptop has stopped on that node. A culprit may be there."
    # Before the first step the nodes may have shared no collective, by which their clocks are set.
    return "A culprit may be there." + ("" if snapshot.whole.wall_us else " Or that node's clock is behind.")


def pauses(snapshot: Snapshot) -> list[str]:
    """Why a job that stands still is not called hung."""
    if (still := snapshot.hang_snapshot) is None or still.final:
        return []
    for position in still.positions:
        is_at_work = position.signs and not position.waiting and position.role != roles.IDLE
        if is_at_work and position.frozen_us < still.threshold_us:
            who, where = (
                (f"its worker {position.worker.id}", position.worker_where)
                if position.worker
                else ("it", position.where)
            )
            paused = f"Rank {position.rank} has paused for {words.duration(position.for_us)}{words.at(where)}"
            return [f"{paused}. This is not a hang: {who} is {words.signs_of_life(position.signs)}."]
    return []


def notices_of(snapshot: Snapshot, others: Sequence[str] = ()) -> list[str]:
    """The most pressing first."""
    return list(dict.fromkeys([*others, *_of_the_job(snapshot)]))


@once
def _of_the_job(snapshot: Snapshot) -> list[str]:
    notices = [
        f"ddptop failed in {what}, so findings may be missing ({error}). DDPTOP_LOG=FILE gives the details."
        for what, error in snapshot.failures.items()
    ]
    notices += pauses(snapshot) + blind_spots(snapshot) + snapshot.job.endings[::-1]
    if not snapshot.ranks and snapshot.ended and not snapshot.exit_code and snapshot.job.can.see_inside:
        notices.append(
            "No ranks were found: no process of the command ran a PyTorch model, DataLoader or process group "
            "with the probe. The probe does not load under `python -I` or `-E`, or when PYTHONPATH is cleared."
        )
    notices += [
        f"Rank {rank.number}'s GPU {fault.gpu} reported {gpu_faults.describe(fault)}."
        for rank in snapshot.ranks.values()
        for gpu in rank.gpus
        for _, fault in gpu.faults[-1:]
    ]
    if snapshot.overflows:
        notices.append(
            f"Some events were dropped {words.count(snapshot.overflows, 'time')}. "
            "Totals are still right, but some waiting for peers is counted as comm."
        )
    if snapshot.unmatched:
        notices.append(
            f"{words.count(snapshot.unmatched, 'collective')} could not be matched, as some ranks reported them "
            "late or never. No rank is blamed for the time that others waited in them."
        )
    if missing := snapshot.incidents_lost:
        notices.append(f"The recording has lost the details of {words.count(missing, 'stall')}. Totals include them.")
    notices += filter(None, [arithmetic.why_not(snapshot), memory_view.notice(snapshot)])
    notices += [f"Probe: {problem}" for rank in snapshot.ranks.values() for problem in rank.facts.problems]
    notices += _of_the_nodes(snapshot)
    unknown = {
        field: why for rank in snapshot.ranks.values() for gpu in rank.gpus for field, why in gpu.facts.unknown.items()
    }
    if unknown:
        notices.append("NVML gives no " + ", ".join(f"{field} ({why})" for field, why in unknown.items()) + ".")
    return notices


def _of_the_nodes(snapshot: Snapshot) -> list[str]:
    """Each with its hosts, unless all nodes have it."""
    givers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for node in snapshot.nodes.values():
        for item in node.notices.items():
            givers[item].append(node.host)
    everywhere = {node.host for node in snapshot.nodes.values()}
    return [
        text if {*own} == everywhere else f"On {hosts.listed(own)}: {text}"
        for (_, text), own in sorted(givers.items(), key=lambda item: item[0][0] == "gpu")
    ]
