"""All nodes' parts of one attempt, as one archive.

A node's own summaries cannot tell a wait for another node from a transfer, so they are not used. Its digests
or ticks are joined instead, from the nearest checkpoint that `ddptop run` saved or that this process passed.
"""

import heapq
import time
from collections.abc import Callable, Iterator

from ..job.model import Model
from ..job.state import State
from ..job.time_series import Outline
from ..job.totals import Incident
from ..recording.attempts import Members
from ..recording.codec import MAX_SUMMARY_BYTES, pack, unpack
from ..recording.reader import Recording
from ..wire.samples import Tick
from .archive import Archive, Feed, IncidentTime
from .checkpoints import LATE_US, Checkpoints
from .clock_search import ClockSearch
from .clocks import DRIFT_US, MANY_NODES
from .cursor import Cursor
from .merge import (
    ROUND_US,
    Checkpoint,
    Merge,
    Sample,
    allow_many_nodes,
    from_the_middle,
    partial_notice,
    take_earlier_incidents,
)
from .node_samples import NodeSamples
from .recorded import Recorded

_TICK_US = 2_000_000  # the most that lies between two ticks of a node that is well
_LOOK_S = 0.001  # for each node, between two looks at the folder


class Merged(Archive):
    def __init__(
        self,
        recording: Recording,
        attempt: int,
        members: Members,
        successor: Callable[[], Archive | None] = lambda: None,
    ) -> None:
        allow_many_nodes(len(members))
        self.nodes = {node: Recorded(recording, number, node) for node, number in members.items()}
        self.checkpoints = Checkpoints(recording, members)
        self._recording = recording
        self._attempt = attempt
        self._members = members
        self._successor = successor
        self._search = ClockSearch(recording, members)
        if (saved := self.checkpoints.last_saved) and len(members) > MANY_NODES:
            self._search.adopt(saved.offsets_us)
        self._search.advance()
        self._offsets_us = dict(self._search.offsets_us)
        self._late_start: tuple[bytes, list[Incident]] | None = None
        self._thinned_us = self._find_thinned_us()
        if self._thinned_us > (saved.state.at_us if saved else 0):
            self._late_start = self._start_after(self._thinned_us)

    @property
    def notices(self) -> list[str]:
        return self._recording.notices + partial_notice(self._late_start is not None)

    @property
    def knows_clocks(self) -> bool:
        return self._search.is_over

    def bounds(self) -> tuple[int, int] | None:
        self._recording.refresh()
        saved = self.checkpoints.last_saved
        latest_us = saved.offsets_us if saved else self._offsets_us
        found = [
            (bounds[0] + self._offsets_us[node], bounds[1] + latest_us[node])
            for node, number in self._members.items()
            if (bounds := self._recording.bounds(number, node))
        ]
        return (min(first for first, _ in found), max(last for _, last in found)) if found else None

    def feed_before(self, at_us: int, with_incidents: bool = True) -> Feed:
        return MergedFeed(self, self.merge_before(at_us, with_incidents))

    def samples_of(self, node: str) -> NodeSamples:
        return NodeSamples(self._recording.track(self._members[node], node))

    def merge_before(self, at_us: int, with_incidents: bool = True) -> Merge:
        merge = self.checkpoints.before(at_us, self._thinned_us, with_incidents)
        if self._late_start is not None and not (merge and merge.partial):
            return Merge(unpack(self._late_start[0], Checkpoint, MAX_SUMMARY_BYTES), self._late_start[1])
        return merge or Merge(Checkpoint(State(attempt=self._attempt), self._offsets_us, {}))

    def outline_before(self, at_us: int) -> Outline | None:
        return None if self._late_start else self.checkpoints.outline_before(at_us)

    def whole_from_us(self) -> int:
        return 0 if self._late_start else self._thinned_us

    def incident_times(self) -> list[IncidentTime]:
        return [] if self._late_start else self.checkpoints.incident_times()

    def is_abandoned(self, age_us: int) -> bool:
        return all(node.is_abandoned(age_us) for node in self.nodes.values())

    def successor(self) -> Archive | None:
        self._search.advance()
        if any(abs(us - self._offsets_us[node]) > DRIFT_US for node, us in self._search.offsets_us.items()):
            return Merged(self._recording, self._attempt, self._members, self._successor)
        return self._successor()

    def _find_thinned_us(self) -> int:
        saved = self.checkpoints.last_saved
        offsets_us = saved.offsets_us if saved else self._offsets_us
        return max(
            (
                us + offsets_us[node] + _TICK_US
                for node, recorded in self.nodes.items()
                if (us := recorded.whole_from_us())
            ),
            default=0,
        )

    def _start_after(self, thinned_us: int) -> tuple[bytes, list[Incident]]:
        cursors = {node: Cursor(archive) for node, archive in self.nodes.items()}
        for node, cursor in cursors.items():
            cursor.seek(thinned_us + ROUND_US - self._offsets_us[node])  # by then each has a summary to go on from
        merge = from_the_middle(
            {node: cursor.model.state for node, cursor in cursors.items()}, self._offsets_us, self._attempt
        )
        take_earlier_incidents(merge, {node: cursor.model.incidents for node, cursor in cursors.items()})
        return pack(merge.checkpoint()), list(merge.model.incidents)


class MergedFeed:
    def __init__(self, archive: Merged, merge: Merge) -> None:
        self.merge = merge
        self._archive = archive
        self._readers: dict[str, Callable[[int], Iterator[Sample]]] = {}
        self._heads: list[tuple[int, str, Sample, Iterator[Sample]]] = []  # a heap of each node's next one
        self._looked = -float("inf")

    @property
    def model(self) -> Model:
        return self.merge.model

    def next_us(self) -> int | None:
        """Among many nodes there is always one with news, so looks are spaced out."""
        count = len(self._archive.nodes)
        if not self._heads and (count <= MANY_NODES or time.monotonic() - self._looked > _LOOK_S * count):
            self._look_again()
        return self._heads[0][0] if self._heads else None

    def use_ticks(self) -> None:
        self._readers = {node: archive.ticks for node, archive in self._archive.nodes.items()}
        self._open_nodes()

    def step(self) -> None:
        if isinstance(sample := self._take(), Tick):
            self.model.apply(self._admit(sample))
        else:
            self.merge.join(sample)

    def pop(self) -> Tick:
        tick = self._take()
        assert isinstance(tick, Tick)
        return self._admit(tick)

    def _take(self) -> Sample:
        merge = self.merge
        if merge.begins_round(self._heads[0][0]):
            merge.begin_round(self._heads[0][0])
            self._archive.checkpoints.keep(merge)
            self._heads = sorted((merge.aligned_us(each), node, each, rest) for _, node, each, rest in self._heads)
        _, _, sample, rest = heapq.heappop(self._heads)
        self._push(rest)
        return sample

    def _admit(self, tick: Tick) -> Tick:
        if tick.node in self.merge.incomplete:
            (own := Cursor(self._archive.nodes[tick.node])).seek(self.merge.taken_us[tick.node])
            self.merge.restore(tick.node, own.model.state)
        return self.merge.admit(tick)

    def _push(self, samples: Iterator[Sample]) -> None:
        if (sample := next(samples, None)) is not None and sample.node in self.merge.offsets_us:
            heapq.heappush(self._heads, (self.merge.aligned_us(sample), sample.node, sample, samples))

    def _open_nodes(self) -> None:
        self._heads, self._looked = [], time.monotonic()
        self._readers = self._readers or {node: self._archive.samples_of(node).after for node in self._archive.nodes}
        for node, read in self._readers.items():
            self._push(read(self.merge.taken_us.get(node, 0)))

    def _look_again(self) -> None:
        self._open_nodes()
        reached_us = self.model.state.at_us
        if not self._heads or (late_us := self._heads[0][0]) > reached_us - LATE_US or len(self._readers) > MANY_NODES:
            return
        # A node that seemed lost was only slow to show up in the folder. Join that time again, with it.
        self._archive.checkpoints.forget_from(late_us)
        self.merge = self._archive.merge_before(late_us)
        self._open_nodes()
        while self._heads and self._heads[0][0] < reached_us:
            self.step()
