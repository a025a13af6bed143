"""The time of a job's earlier attempts, which each later one carries in its ticks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ...findings import wall_time
from ...findings.attempts import attempt_row
from ...findings.diagnose import diagnose
from ...job.model import Model
from ...job.snapshot import Snapshot
from ...node.jobs import Job
from ...recording.reader import Recording
from ...wire.samples import Attempt, Tick, WallTime
from ..cursor import Cursor
from ..recorded import Recorded

_ENDINGS, _ATTEMPTS = 3, 100
_SAME_SITTING_US = 600_000_000


@dataclass
class Earlier:
    time: WallTime | None = None
    ended_us: int = 0  # until the next attempt's launch is known
    endings: tuple[str, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    is_queued: bool = False  # a scheduler has started it again

    @staticmethod
    def of_recording(job: Job, resumed: Model) -> Earlier:
        """For a job that was started again into the same folder, on this node or another."""
        if resumed.state.job is not None:
            return Earlier(
                resumed.state.job.earlier, 0, tuple(resumed.state.job.endings), tuple(resumed.state.job.attempts)
            )
        recording = Recording(Path(job.recording)) if job.recording and job.attempt else None
        attempts = [attempt for attempt in recording.attempts() if attempt < job.attempt] if recording else []
        if recording is None or not attempts:
            return Earlier()
        nodes = list(recording.nodes(attempts[-1]))
        cursor = Cursor(Recorded(recording, attempts[-1], job.node if job.node in nodes else nodes[0]))
        cursor.seek_end()
        return replace(Earlier._after(replace(cursor.model.snapshot(), cut_short=True)), is_queued=job.is_requeued)

    @staticmethod
    def _after(last: Snapshot) -> Earlier:
        diagnosis = diagnose(last)
        snapshot, number = diagnosis.snapshot, diagnosis.snapshot.attempt
        fatal = [finding for finding in diagnosis.findings[:1] if finding.code == "hang" or finding.ended_job]
        elsewhere = "It failed, and the cause may be on another node."  # this one has only its own ranks
        said = [elsewhere if snapshot.unseen and not finding.ranks else finding.summary for finding in fatal]
        own = [f"Attempt {number}: {each} `--attempt {number}` has more." for each in said]
        time, row = diagnosis.wall_time, attempt_row(diagnosis, is_followed=True)
        if time is not None and row.repeated_us:
            before = snapshot.job.earlier or WallTime()
            share = row.repeated_us / max(1, time.training_us - before.training_us)
            time = time._replace(useful_us=time.useful_us - round(share * (time.useful_us - before.useful_us)))
        endings, attempts = (*snapshot.job.endings, *own)[-_ENDINGS:], (*snapshot.job.attempts, row)[-_ATTEMPTS:]
        return Earlier(time, wall_time.bounds_us(snapshot)[1], endings, attempts)

    def tell(self, tick: Tick, model: Model) -> None:
        """Before the model takes the tick."""
        state = model.state
        if tick.attempt > state.attempt and state.at_us:
            ended = self._after(model.snapshot())
            self.time, self.ended_us, self.endings, self.attempts = (
                ended.time,
                ended.ended_us,
                ended.endings,
                ended.attempts,
            )
        elif self.time and self.ended_us and (tick.end or any(rank.facts.start_up for rank in state.ranks.values())):
            gap_us = max(0, wall_time.bounds_us(model.snapshot())[0] - self.ended_us)
            if gap_us > _SAME_SITTING_US and not self.is_queued:  # someone has used the name again
                gap_us, self.time = 0, WallTime() if self.attempts[-1].ended == "finished" else self.time
            self.time, self.ended_us = self.time._replace(between_attempts_us=self.time.between_attempts_us + gap_us), 0
            tick.job = tick.job or state.job
        if tick.job is not None and self.time is not None:
            tick.job = replace(tick.job, earlier=self.time, endings=list(self.endings), attempts=list(self.attempts))
