"""What the probe has posted of a rank's work beside its steps."""

from dataclasses import dataclass, field
from typing import Any

from ..stacks import signs
from ..stacks.source_files import RawFrame, Sources
from ..stacks.training_loop import TrainingLoop
from ..wire import reading_names as names
from ..wire import roles
from ..wire.samples import Activity, Frame, InferenceRuns, OtherThread, OwnCollectives, RankTick
from ..wire.text import printable
from .posted import convert


@dataclass
class _Runs:
    stack: list[RawFrame]
    runs: int
    calls: int
    us: int
    after_us: int
    prompts: int
    tokens: int


@dataclass
class _Posted:
    threads: int
    process_groups: int
    runs: list[_Runs] = field(default_factory=list)
    starts_threads_at: Frame | None = None
    makes_groups_at: Frame | None = None
    own_collectives: OwnCollectives | None = None
    other_thread: OtherThread | None = None
    probe_share: float | None = None


class ActivityBoard:
    def __init__(self) -> None:
        self._posted: _Posted | None = None
        self._told: Activity | None = None
        self._told_share: float | None = None

    def take(self, posted: Any) -> None:
        """Raises DamagedRing."""
        self._posted = convert(posted, _Posted)

    def add_to(self, tick: RankTick, sources: Sources, loop: TrainingLoop) -> None:
        posted, self._posted = self._posted, None
        if posted is None:
            return
        tick.readings.update({names.THREADS: posted.threads, names.PROCESS_GROUPS: posted.process_groups})
        if posted.probe_share is not None and (share := float(f"{posted.probe_share:.2g}")) != self._told_share:
            tick.probe_share = self._told_share = share
        places = sources.placed(posted.starts_threads_at), sources.placed(posted.makes_groups_at)
        found = Activity([_placed(runs, sources, loop) for runs in posted.runs], *places)
        if own := posted.own_collectives:
            found.own_collectives = OwnCollectives(sources.placed(own.where), own.calls, own.nbytes)
        if other := posted.other_thread:
            found.other_thread = OtherThread(
                other.group, printable(other.thread), sources.placed(other.where), other.step
            )
        if found != self._told:
            tick.activity = self._told = found


def _placed(runs: _Runs, sources: Sources, loop: TrainingLoop) -> InferenceRuns:
    frames = sources.frames(runs.stack)
    role = signs.ROLES_OF_INFERENCE.in_frames(frames) or loop.role_of(frames)
    role = role if role in (roles.ROLLOUT, roles.EVALUATION) else ""
    figures = runs.runs, runs.calls, runs.us, runs.after_us, runs.prompts, runs.tokens
    return InferenceRuns(role, sources.place(runs.stack), *figures, loop.steps_an_environment(frames))
