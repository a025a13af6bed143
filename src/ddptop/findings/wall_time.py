"""Where all the time went, from the launch to the exit, over all attempts."""

from operator import add
from statistics import fmean
from typing import NamedTuple

from ..job.snapshot import Rank, Snapshot
from ..wire.samples import Frame, WallTime


class StartUpParts(NamedTuple):
    """Of the rank that waited least, which is the one that the others waited for."""

    rank: int
    parts_us: dict[str, int]
    lines: list[tuple[Frame, int]]
    idle_us: int  # the longest that another rank waited for it


def bounds_us(snapshot: Snapshot) -> tuple[int, int]:
    """This attempt's launch and end. One that was restarted ended with its ranks."""
    lives = [(rank.life, rank.facts.start_up) for rank in snapshot.ranks.values()]
    launches_us = [life.began_us - start_up.total_us for life, start_up in lives if start_up and life.began_us > 0]
    over = lives and not snapshot.ended and not any(rank.now for rank in snapshot.ranks.values())
    end_us = max(max(life.alive_us, life.died_us) for life, _ in lives) if over else snapshot.at_us
    return min([snapshot.first_us, *launches_us]), end_us or snapshot.at_us


def wall_time(snapshot: Snapshot, hung: bool) -> WallTime | None:
    """None for a source that does not see the whole of it."""
    ranks = list(snapshot.ranks.values())
    if not snapshot.job.can.see_inside or not snapshot.first_us or any(rank.life.began_us < 0 for rank in ranks):
        return None
    launch_us, end_us = bounds_us(snapshot)
    begun = [rank for rank in ranks if rank.life.began_us]
    began_us = round(fmean(rank.life.began_us for rank in begun)) if begun else end_us
    over = snapshot.ended or not any(rank.now for rank in ranks)
    still = snapshot.hang_snapshot if hung else None
    hung_from_us = still.at_us - max(position.for_us for position in still.positions) if still else end_us
    hung_us = 0 if still is None else min(still.for_us, end_us - hung_from_us)
    worked_us = max((rank.life.worked_us for rank in begun), default=end_us) if over and not still else hung_from_us
    worked_us = worked_us if still else snapshot.failed_us or worked_us
    began_us = max(launch_us, min(began_us, hung_from_us))
    worked_us = min(max(worked_us, began_us), end_us - hung_us)
    first_step_us = min(worked_us - began_us, round(_mean([_before_training_us(snapshot, rank) for rank in begun])))
    if not snapshot.steps and not still and any(rank.facts.has_optimizer for rank in ranks):
        worked_us, first_step_us = end_us, end_us - began_us  # it never got beyond its start
    training_us = worked_us - began_us - first_step_us

    steps, computes_us = snapshot.whole.by_rank("steps"), snapshot.whole.keyed(snapshot.whole.parts_us[:, 0])
    trainers = [rank for rank in begun if steps[rank.number]]
    trains, begun = bool(trainers), trainers or begun
    compute_us = [computes_us[rank.number] - rank.life.evaluation_compute_us * trains for rank in begun]
    evaluation_us = max((rank.life.evaluation_us for rank in begun), default=0) * trains
    saved_us = max((rank.life.volume.saved_us for rank in begun if rank.life.volume), default=0)
    of_training = (min(training_us, max(0, round(us))) for us in (_mean(compute_us), evaluation_us, saved_us))
    own = WallTime(
        began_us - launch_us + first_step_us, training_us, hung_us, end_us - worked_us - hung_us, 0, *of_training
    )
    return WallTime(*map(add, own, snapshot.job.earlier or WallTime()))


def _before_training_us(snapshot: Snapshot, rank: Rank) -> int:
    return max(snapshot.whole.start_up_us[rank.number], rank.dropping_us)


def _mean(values: list[int]) -> float:
    return fmean(values) if values else 0


def start_up_parts(snapshot: Snapshot) -> StartUpParts | None:
    known = [(rank, start_up) for rank in snapshot.ranks.values() if (start_up := rank.facts.start_up)]
    if not known:
        return None
    # Waits in warm-up are for a rank that is still starting its workers, or compiling.
    tallies = snapshot.whole.tallies
    waits_us = {
        rank.number: start_up.waiting_us + max(0, tallies[rank.number].peer_us - tallies[rank.number].steady_peer_us)
        for rank, start_up in known
    }
    rank, start_up = min(known, key=lambda each: waits_us[each[0].number])
    workers_us, compile_us = tallies[rank.number].start_up_us
    parts_us = {
        "launcher": start_up.launcher_us,
        "imports": start_up.imports_us,
        "rendezvous": start_up.waiting_us,
        "code": start_up.code_us,
        "workers": workers_us,
        "compile": compile_us,
    }
    return StartUpParts(rank.number, parts_us, start_up.lines, max(waits_us.values()) - waits_us[rank.number])
