"""The further jobs of a sweep: what `run` says of them while they run, and a row for each at the end."""

import threading
from collections.abc import Callable
from pathlib import Path

from ..feed.cursor import Cursor
from ..feed.live.shared import Shared
from ..feed.opening import open_recording
from ..findings import words
from ..findings.diagnose import Diagnosis, diagnose
from ..findings.finding import Finding
from ..node import sweep
from ..node.jobs import Job
from ..present import units
from ..recording.layout import REPORT_NAME
from ..wire.debug import ignoring
from ..wire.errors import UserError
from .announcer import Announcer

_EXIT_S = 6


class Sweep:
    def __init__(
        self, job: Job, say: Callable[[str], None], notify: Callable[[Diagnosis, Finding], None] | None
    ) -> None:
        self._job, self._say, self._notify = job, say, notify
        self._members: dict[int, threading.Thread] = {}

    def follow(self) -> None:
        for number, member in sweep.members(self._job).items():
            if member is not None and number not in self._members:
                self._say(f"process {member.pid} shares no process group with the others, so it is job {member.id}.")
                self._members[number] = threading.Thread(target=self._watch, args=(member,), daemon=True)
                self._members[number].start()

    def _watch(self, member: Job) -> None:
        announcer = Announcer(lambda text: self._say(f"{member.id}: {text}"), self._notify)
        live = Shared(member)
        with ignoring(UserError, OSError):
            live.connect(timeout_s=10, may_start=False)
            while not live.ended and (live.connected or member.is_running()):
                if live.poll(0.5):
                    announcer.hear(live.diagnosis())
            announcer.conclude(live.diagnosis())

    def finish(self) -> list[Path]:
        """Once the command's own collector has ended. Gives each job's recording, or nothing if there was one job."""
        members = sweep.members(self._job)
        if not members or not self._job.recording:
            return []
        for member in filter(None, members.values()):
            member.await_removal(_EXIT_S)
            member.remove()
        for thread in self._members.values():
            thread.join(1)
        top = Path(self._job.recording)
        (first := top / str(sweep.free_number(self._job.recording, 1))).mkdir()
        for path in [path for path in top.iterdir() if not path.name.isdecimal()]:
            path.rename(first / path.name)
        return [first, *(top / str(number) for number in sorted(members))]


def table(folders: list[Path]) -> str:
    lines = [f"{len(folders)} separate jobs, which share no process group:", ""]
    lines.append(f"  {'JOB':>4}  {'STATE':<9}{'STEPS':>8}{'ms/step':>9}  VERDICT")
    for folder in folders:
        with ignoring(UserError, OSError):
            (cursor := Cursor(open_recording(folder))).seek_end()
            lines.append(f"  {folder.name:>4}  {_row(diagnose(cursor.snapshot()))}")
    return "\n".join(
        [
            *lines,
            "",
            f"Each job's folder has a {REPORT_NAME}. For a job's full report: ddptop report "
            f"{folders[0].parent / 'JOB'}",
        ]
    )


def _row(diagnosis: Diagnosis) -> str:
    snapshot = diagnosis.snapshot
    step_ms = units.step_ms(snapshot.whole, min(snapshot.ranks)) if snapshot.ranks else units.UNKNOWN
    verdict = "no warning" if snapshot.whole.steady_us else "too short to judge"
    for worst in (finding for finding in diagnosis.findings[:1] if finding.reaches("warning")):
        verdict = f"{worst.severity} {worst.name}{words.at(worst.where)}" + (
            f", {units.loss(worst)}" if worst.cost else ""
        )
    return f"{diagnosis.state:<9}{snapshot.steps:>8,}{step_ms:>9}  {verdict}"
