"""A running job seen from one of its nodes: that node by its collector, and all of them by the shared folder."""

import time
from collections.abc import Callable
from pathlib import Path

from ...findings.diagnose import Diagnosis
from ...job.scale import beat_s
from ...job.snapshot import STALE_US, Snapshot
from ...node.jobs import Job
from ...node.protocol import Request
from .follower import Follower, Seen
from .lead import Lead
from .node_link import Live

_OTHERS_END_S = 4


class Shared(Live):
    """`model` and `ended` stay this node's own. Snapshots are the whole job's, whenever those are fresh."""

    def __init__(
        self,
        job: Job,
        detailed: bool = False,
        launcher: bool = False,
        beside: Callable[[], Follower | None] | None = None,
    ) -> None:
        """Only one launcher joins the nodes. A screen in rank 0's shows what the launcher `beside` it has joined."""
        super().__init__(job, detailed)
        self._launcher, self._beside = launcher, beside
        self.follower: Follower | None = None
        self._shown: Seen | None = None
        self._concluded = False

    @property
    def notices(self) -> list[str]:
        return super().notices + self.merge_notices

    @property
    def another_leads(self) -> bool:
        """This launcher then sees only its own node, and leaves the verdict on the whole job to that one."""
        return self.follower is not None and self.follower.another_leads

    @property
    def merge_notices(self) -> list[str]:
        seen, follower = self._seen(), self.follower
        if seen is not None:
            late = self._concluded and not seen.diagnosis.snapshot.is_over
            return seen.notices + (["Other nodes have not ended yet."] if late else [])
        if follower is not None and (follower.seen is not None or not follower.looked.is_set()):
            return ["This is one node's view: the shared folder is still being read, or has stalled."]
        return []

    def poll(self, timeout_s: float) -> bool:
        changed = super().poll(timeout_s)
        if changed:
            self._start_following()
        shown, self._shown = self._shown, self._seen()
        return (self._shown and self._shown.diagnosis) is not (shown and shown.diagnosis) or (
            changed and (shown is None or bool(self.answers))
        )

    def await_others(self, timeout_s: float) -> None:
        self._start_following()
        if self.follower is not None:
            self.follower.looked.wait(timeout_s)

    def snapshot(self) -> Snapshot:
        seen = self._seen()
        return seen.diagnosis.snapshot if seen else super().snapshot()

    def diagnosis(self) -> Diagnosis:
        seen = self._seen()
        return seen.diagnosis if seen else super().diagnosis()

    def send(self, request: Request) -> None:
        super().send(request)
        if request.op == "stacks" and self.follower is not None:
            self.follower.ask_for_stacks()
        elif request.op == "focus" and self.follower is not None:
            self.follower.focus(request.targets)
        elif request.op == "show" and self.follower is not None:
            self.follower.show(request.ranks)

    def conclude(self) -> None:
        """Once this node has ended, wait a little for the others, so that the last snapshot is the whole job's."""
        self._start_following()
        if self.follower is not None:
            self.follower.stop(_OTHERS_END_S)
        self._concluded = True

    def close(self) -> None:
        super().close()
        if self.follower is not None and not (self._beside and self.follower is self._beside()):
            self.follower.stop(0)

    def _seen(self) -> Seen | None:
        seen = self.follower.seen if self.follower else None
        if seen is None or self._concluded or seen.diagnosis.snapshot.ended:
            return seen
        return (
            seen if time.monotonic() - seen.when < STALE_US / 1e6 * beat_s(len(seen.diagnosis.snapshot.ranks)) else None
        )

    def _start_following(self) -> None:
        ranks = self.model.state.ranks
        if self.follower is not None or not self.job.recording:
            return
        if self._beside and (0 in ranks or not ranks):
            self.follower = self._beside()
        elif any((rank.facts.world_size or 0) > len(ranks) for rank in ranks.values()) or not (ranks or self._launcher):
            self.follower = Follower(self.job, Lead(Path(self.job.recording), 0 in ranks) if self._launcher else None)
