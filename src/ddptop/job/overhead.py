"""ddptop's own share of the ranks' time, as each rank's probe has measured it."""

from statistics import fmean

from . import causes
from .snapshot import Rank, Snapshot
from .tally import Tally


def overhead(snapshot: Snapshot) -> float | None:
    tallies = snapshot.whole.tallies
    shares = [
        min(rank.probe_share, _not_hidden(rank, tallies[number]))
        for number, rank in snapshot.ranks.items()
        if rank.probe_share is not None
    ]
    return fmean(shares) if shares else None


def _not_hidden(rank: Rank, tally: Tally) -> float:
    """What the host does while its GPU computes costs the job nothing."""
    if not (rank.facts.on_device and tally.steady_us):
        return 1
    lost_us = tally.lost_us[causes.IDLE] + tally.lost_us[causes.COPY]
    return 1 - (sum(tally.compute_us) - lost_us) / tally.steady_us
