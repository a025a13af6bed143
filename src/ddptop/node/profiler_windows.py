"""Asks ranks for torch.profiler windows, and has their traces read in a process of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..recording.codec import Damaged, unpack
from ..recording.folder import TRACES, file_stem
from ..wire.background import in_thread
from ..wire.profiles import Profile
from ..wire.ranges import to_ranges
from ..wire.text import printable
from .jobs import Job
from .posted import WindowOutcome
from .probed import ProbedRank
from .protocol import Update

MAX_STEPS = 100
_LEAD_S = 1.0
_OPEN_S = 15
_PATIENCE_S = 60
_READ_LIMIT_S = 300
_CUPTI_WARNING = "On CUDA the profiler attaches CUPTI, which can leave the job up to 30% slower until it is restarted."

Answer = Callable[[Update], None]


@dataclass
class _Window:
    id: int
    answer: Answer
    scratch: str
    deadline: float
    waiting: dict[int, ProbedRank]
    reading: dict[int, Future[tuple[Profile, str]]] = field(default_factory=dict)
    results: dict[str, list[int]] = field(default_factory=dict)  # what came of it, and on which ranks
    failed: bool = False

    def summary(self) -> str:
        lines = []
        for result, ranks in sorted(self.results.items(), key=lambda item: min(item[1])):
            numbers = ", ".join(f"{first}-{last}" if first < last else str(first) for first, last in to_ranges(ranks))
            lines.append(f"Rank{'s' if len(ranks) > 1 else ''} {numbers}: {result}.")
        return "\n".join(lines)


class Windows:
    def __init__(self, job: Job) -> None:
        self.notice = ""
        self._job = job
        self._open: _Window | None = None
        self._finished: _Window | None = None

    def request(self, ranks: dict[int, ProbedRank], wanted: list[int], steps: int, hung: bool, answer: Answer) -> None:
        chosen = {number: ranks[number] for number in wanted or ranks if number in ranks and not ranks[number].gone}
        refusal = self._refusal(ranks, chosen, wanted, steps, hung)
        if refusal:
            answer(Update(answer=f"Cannot profile: {refusal}", failed=True, final=True))
            return
        step_s = max(rank.pace.usual_step_us or 1e6 for rank in chosen.values()) / 1e6
        on_cuda = any(rank.facts.on_device for rank in chosen.values())
        # Far enough ahead that every rank hears of it in time, and so records the same steps.
        lead = 2 + int(_LEAD_S / max(step_s, 1e-4))
        first = max(rank.launched_steps for rank in chosen.values()) + lead
        # The rank exports to a local folder: the recording's disk may be full or stalled.
        try:
            scratch = tempfile.mkdtemp(prefix="ddptop-window-")
        except OSError as error:
            text = f"Cannot profile: no temporary folder for its trace ({error.strerror}). Free some space there."
            answer(Update(answer=text, failed=True, final=True))
            return
        limit_s = _OPEN_S + 3 * step_s * steps
        to_go = first - min(rank.steps or rank.batches for rank in chosen.values())
        deadline = time.monotonic() + _PATIENCE_S + limit_s + 2 * step_s * to_go
        self._open = window = _Window(time.monotonic_ns(), answer, scratch, deadline, chosen)
        for number, rank in chosen.items():
            rank.tell(
                "profile", id=window.id, first=first, steps=steps, limit_s=limit_s, path=f"{scratch}/{number}.json"
            )
        warning = ""
        if on_cuda and not self.notice:
            warning = self.notice = _CUPTI_WARNING
        answer(Update(answer=f"Recording {_stretch(steps, first)}. {warning}".strip()))

    def take(self) -> list[Profile]:
        window = self._open
        if window is None:
            return []
        for number, rank in list(window.waiting.items()):
            outcome = rank.claims.window
            if outcome is not None and outcome.id == window.id:
                # One trace at a time, as reading one can take hundreds of megabytes.
                if outcome.error:
                    self._fail(window, number, printable(outcome.error))
                elif not window.reading:
                    window.reading[number] = self._read(window, number, outcome)
                    del window.waiting[number]
            elif rank.gone or time.monotonic() > window.deadline:
                rank.tell("profile", cancel=True)
                self._fail(window, number, "it ended first" if rank.gone else "it made no steps in time")
        profiles = [profile for number in list(window.reading) if (profile := self._collect(window, number))]
        if not window.waiting and not window.reading:
            shutil.rmtree(window.scratch, ignore_errors=True)
            self._open, self._finished = None, window
        return profiles

    def answer_finished(self) -> None:
        """After the tick that carries the profiles, so that whoever asked has them by then."""
        window, self._finished = self._finished, None
        if window is not None:
            window.answer(Update(answer=window.summary(), failed=window.failed, final=True))

    def finish(self, timeout_s: float) -> list[Profile]:
        profiles, deadline = self.take(), time.monotonic() + timeout_s
        while self._open and time.monotonic() < deadline:
            for number, rank in list(self._open.waiting.items()):
                if rank.claims.window is None or rank.claims.window.id != self._open.id:
                    self._fail(self._open, number, "it ended first")
            profiles += self.take()
            time.sleep(0.05)
        if self._open:
            shutil.rmtree(self._open.scratch, ignore_errors=True)
        return profiles

    def _refusal(
        self, ranks: dict[int, ProbedRank], chosen: dict[int, ProbedRank], wanted: list[int], steps: int, hung: bool
    ) -> str:
        if hung:
            return (
                "the job is hung, and a profiler cannot stop until the GPU finishes its "
                "work. Look at its stacks instead."
            )
        if self._open is not None:
            return "another is still being recorded."
        if not 1 <= steps <= MAX_STEPS:
            return f"give between 1 and {MAX_STEPS} steps."
        if missing := sorted(set(wanted) - chosen.keys()):
            return f"rank {missing[0]} is not running on this node, which has {sorted(ranks) or 'no ranks yet'}."
        if not chosen:
            return "no rank is running with the probe yet."
        return ""

    def _fail(self, window: _Window, number: int, reason: str) -> None:
        window.waiting.pop(number, None)
        window.results.setdefault(f"no window, as {reason}", []).append(number)
        window.failed = True

    def _read(self, window: _Window, number: int, outcome: WindowOutcome) -> Future[tuple[Profile, str]]:
        name = f"{file_stem(self._job.node)}.rank{number}.step{outcome.first}.{window.id % 65536:04x}.json.gz"
        kept = os.path.join(self._job.recording or window.scratch, TRACES, name)
        command = [sys.executable, "-m", "ddptop", "read_window", f"{window.scratch}/{number}.json", str(number), kept]

        def read() -> tuple[Profile, str]:
            done = subprocess.run(command, capture_output=True, timeout=_READ_LIMIT_S, check=False)
            complaint = printable(done.stderr.decode(errors="replace").strip()[-300:])
            if done.returncode:
                raise Damaged(complaint)
            where = f"into {printable(os.path.dirname(kept))}" if self._job.recording else "but the job keeps no traces"
            result = f"recorded {_stretch(outcome.steps, outcome.first)}, {complaint or where}"
            return unpack(done.stdout, Profile), result

        return in_thread(read)

    def _collect(self, window: _Window, number: int) -> Profile | None:
        if not window.reading[number].done():
            return None
        try:
            profile, result = window.reading.pop(number).result()
        except (Damaged, OSError, subprocess.TimeoutExpired) as error:
            self._fail(window, number, f"its trace could not be read ({error})")
            return None
        window.results.setdefault(result, []).append(number)
        return profile


def _stretch(steps: int, first: int) -> str:
    return f"{steps} step{'s' if steps != 1 else ''} from step {first:,}"
