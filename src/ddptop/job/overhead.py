"""ddptop's own share of the ranks' time, as each rank's probe has measured it."""

from statistics import fmean

from .snapshot import Snapshot


def overhead(snapshot: Snapshot) -> float | None:
    """A host that runs ahead of its GPU hides this time, so there it is the most that the job can lose."""
    shares = [rank.probe_share for rank in snapshot.ranks.values() if rank.probe_share is not None]
    return fmean(shares) if shares else None
