"""Samples and tokens a second, and the time left in the epoch."""

from typing import NamedTuple

from .once import once
from .periods import Period
from .snapshot import Rank, Snapshot


class Throughput(NamedTuple):
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    epoch_left_s: float | None = None


def throughput(snapshot: Snapshot, period: Period) -> Throughput:
    """What a step holds over the whole run, at the pace of that period's steps."""
    if snapshot.unseen or not snapshot.ranks or not period.wall_us:
        return Throughput()
    rates = [0.0, 0.0]
    for rank in readers(snapshot):
        if rank.facts.has_optimizer and not rank.steps and (rank.dropped_batches or (rank.batches or 0) <= 1):
            return Throughput()  # training has not begun
        pace = steps_per_s(snapshot, period, rank)
        for at, count in enumerate((rank.life.volume or ())[:2]):
            rates[at] += count / max(1, rank.steps or rank.batches or 0) * pace
    return Throughput(rates[0] or None, rates[1] or None, _epoch_left_s(snapshot, period))


def steps_per_s(snapshot: Snapshot, period: Period, rank: Rank) -> float:
    number, of = rank.number, period.by_rank
    total_us = min(of("phases_us")[number], (snapshot.failed_us or snapshot.at_us) - rank.life.began_us)
    return (of("steps")[number] or of("batches")[number]) / max(1, total_us - period.start_up_us[number]) * 1e6


@once
def readers(snapshot: Snapshot) -> list[Rank]:
    """One rank for each batch: of those that share one, in a tensor-parallel group or a pipeline, the first."""
    sharing = [snapshot.members[use.group.key] for use in snapshot.uses.values() if use.role == "tensor"]
    others = {number for members in sharing for number in members[1:]}
    # A stage calls its model on microbatches, so only a loader shows what a step holds.
    first = [rank for rank in snapshot.ranks.values() if rank.stage is None or (rank.stage == 0 and rank.loaders)]
    return [rank for rank in first if rank.number not in others]


def _epoch_left_s(snapshot: Snapshot, period: Period) -> float | None:
    rank = snapshot.ranks[min(snapshot.ranks)]
    tallies = period.tallies[rank.number].loaders
    read = [loader for loader in rank.loaders if loader.facts.id in tallies and tallies[loader.facts.id].batches]
    if snapshot.ended or snapshot.hang_snapshot or not read:
        return None
    loader = max(read, key=lambda loader: tallies[loader.facts.id].batches)
    tally, length, position = (
        tallies[loader.facts.id],
        loader.facts.length or loader.facts.last_length,
        loader.state.position,
    )
    if length is None or position is None or position > length:
        return None
    return (length - position) * (tally.pass_us or period.steady_us) / tally.batches / 1e6
