"""What is known of a loader that ranks wait for."""

from collections import Counter
from dataclasses import dataclass

from ...job.loader_totals import bucket_us
from ...job.snapshot import Loader, Rank, Snapshot
from ...job.totals import LoaderTally
from ...wire import codes, roles
from ..slowdown import Slowdown
from ..thresholds import CLEARLY_MOST, MOST

FREE_CORE = 0.5
MANY_LEAVES = 32  # objects in a batch
_MOSTLY_IDLE = 0.3  # of the workers' time, in fetches
_ENOUGH_SAMPLES = 5
_USUAL_FETCH = 0.35  # of the way up among all, as a loader with a fault has many long ones

Member = tuple[Rank, Loader, LoaderTally]


@dataclass(frozen=True)
class Starved:
    """One loader, on all the ranks that it starves."""

    snapshot: Snapshot
    cost: Slowdown
    members: list[Member]  # the longest wait first

    def total(self, field: str) -> int:
        return sum(getattr(tally, field) for _, _, tally in self.members)

    @property
    def fetches(self) -> Counter[int]:
        fetches: Counter[int] = Counter()
        for _, _, tally in self.members:
            fetches.update(tally.fetches)
        return fetches

    @property
    def usual_fetch_us(self) -> float | None:
        fetches, passed = self.fetches, 0
        for bucket in sorted(fetches):
            passed += fetches[bucket]
            if passed >= _USUAL_FETCH * fetches.total():
                return bucket_us(bucket)
        return None

    @property
    def mean_fetch_us(self) -> float:
        return self.total("fetch_us") / max(1, self.fetches.total())

    @property
    def workers_idle(self) -> bool:
        """Fetches are timed, and are too short to be what the ranks wait for.

        On a crowded host, batches that were made in good time are slow to come over.
        """
        _, loader, tally = self.members[0]
        in_good_time = self.crowded and tally.fetch_us < _MOSTLY_IDLE * (loader.facts.num_workers or 0) * tally.pass_us
        return self.usual_fetch_us is not None and (
            in_good_time or self.total("fetch_us") < CLEARLY_MOST * self.total("wait_us")
        )

    @property
    def batch_us(self) -> float:
        """How fast a rank would take batches if nobody waited for data, after a warm-up that can take seconds."""
        period, ranks = self.cost.period, [rank.number for rank, _, _ in self.members]
        tallies = [period.tallies[number] for number in ranks]
        if batches := sum(one.batches - one.unsteady_batches for one in tallies):
            waits_us = sum(one.steady_phases_us[phase] for one in tallies for phase in codes.DATA_PHASES)
            return max(1.0, (sum(one.steady_us - one.steady_peer_us for one in tallies) - waits_us) / batches)
        parts = [period.parts[number] for number in ranks]
        batches = sum(one.batches for one in tallies)
        return max(1.0, sum(part.compute + part.comm + part.host for part in parts) / max(1, batches))

    @property
    def free_cores(self) -> float | None:
        node = self.snapshot.nodes.get(self.members[0][0].node)
        return node.free_cores if node else None

    @property
    def crowded(self) -> bool:
        return self.free_cores is not None and self.free_cores < FREE_CORE

    @property
    def workers_that_fit(self) -> int | None:
        """For each rank, if they compute: those that it has, and its share of the free cores, but one at least."""
        first, loader, _ = self.members[0]
        sharing = sum(rank.node == first.node for rank, _, _ in self.members)
        if self.free_cores is None:
            return None
        return (loader.facts.num_workers or 0) + max(1, round(self.free_cores / sharing))

    def mostly_in(self, role: str) -> bool:
        """Whether that is where the rank itself was seen, for most of its time in the loader."""
        seen = self.members[0][0].stack_profile.looks(roles.IN_LOADER)
        return seen[role] >= max(_ENOUGH_SAMPLES, MOST * seen.total())

    def stalled_now(self) -> list[Rank]:
        return [
            rank
            for rank, loader, _ in self.members
            if rank.now and rank.now.phase in codes.DATA_PHASES and rank.now.loader == loader.facts.id
            if rank.now.for_us > rank.pace.slow_us
        ]
