"""What a screen shows: the job as it is now, or as it was at a moment that the user has moved to."""

import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from ..findings.diagnose import Diagnosis, diagnose
from ..job.snapshot import Rank, Snapshot
from ..node.collector import DEFAULT_STEPS
from ..node.protocol import Request
from ..present.time_chart import Chart, chart_of
from ..wire.errors import UserError
from .archive import Archive, IncidentTime
from .cursor import Cursor
from .merge import FOCUS_EVERY_S
from .watched import Watched

_SPEEDS = (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
_FOLLOW_S = 1.0
_SAMPLE_US = 1_000_000


@dataclass(frozen=True)
class View:
    diagnosis: Diagnosis
    mode: str  # live, paused, playing or following
    speed: float
    bounds_us: tuple[int, int]
    incident_times: Sequence[IncidentTime]
    notices: list[str]
    output: list[str] | None  # None where there is no live job
    end: Diagnosis  # the latest moment that is known

    @property
    def is_live(self) -> bool:
        return self.mode in ("live", "following") and not self.end.snapshot.ended

    def chart(self, is_zoomed: bool | None = None) -> Chart | None:
        """A live job shows its last minutes, and any other its whole run, unless the user has chosen."""
        is_recent = self.is_live if is_zoomed is None else is_zoomed
        stalls = [(stall.at_us, stall.for_us) for stall in self.incident_times]
        return chart_of(self.diagnosis, self.end, stalls, is_recent)


class Timeline:
    """Not thread-safe: one thread polls it and carries out the user's moves."""

    def __init__(self, live: Watched | None = None, archive: Archive | None = None) -> None:
        self.messages: list[str] = []
        self.watched: list[Rank] = []  # are sampled for as long as they are here; any thread may set it
        self.shown: list[int] = []  # the ranks whose latest readings a screen wants; the same
        self._focused = 0.0
        self._live = live
        self._cursor = None if archive is None else Cursor(archive)
        self._mode = "live"
        self._speed = 1.0
        self._asked_us = 0.0  # the time that the user is at, which may lie between ticks
        self._polled = self._drawn = time.monotonic()
        self._frozen: Diagnosis | None = None  # a live job that is paused with no recording to go by
        self._incident_times: set[IncidentTime] = set()
        self._bounds_us = (0, 0)
        self._end: Snapshot | None = None
        self._end_diagnosis: Diagnosis | None = None
        if self._cursor is not None:
            self._incident_times.update(self._cursor.archive.incident_times())
            self.go_live()

    def poll(self, timeout_s: float) -> bool:
        """Let time pass. Whether there is something new to show."""
        if self._live is None:
            time.sleep(timeout_s)
        changed = self._live is not None and self._live.poll(timeout_s)
        while self._live and self._live.answers:
            self.messages.append(self._live.answers.popleft().answer or "")
        now = time.monotonic()
        passed_s, self._polled = now - self._polled, now
        if self._live and (self.watched or self.shown) and now - self._focused > FOCUS_EVERY_S and not self._live.ended:
            self._focused = now
            if self.watched:
                self._live.send(Request("focus", targets=[each for rank in self.watched for each in _processes(rank)]))
            if self.shown:
                self._live.send(Request("show", self.shown))
        if self._cursor is not None and self._mode == "playing":
            changed |= self._play(self._cursor, passed_s)
        if now - self._drawn >= _FOLLOW_S * (1 if self._live is None else 2):
            changed |= self._live is not None or self._follow()
            self._drawn = now
        return changed

    def view(self) -> View:
        self._drawn = time.monotonic()
        live, cursor = self._live, self._cursor
        if live is not None and self._mode == "live":
            diagnosis, notices = live.diagnosis(), live.notices
            self._note(diagnosis.snapshot)
        elif self._frozen is not None:
            diagnosis, notices = self._frozen, []
        else:
            assert cursor is not None
            diagnosis, notices = diagnose(cursor.snapshot()), cursor.archive.notices
            if live is not None:
                self._note(live.snapshot(), cursor.model.state.first_us)
        output = None if live is None else list(live.output)
        end = diagnosis if self._end is None or diagnosis.snapshot.at_us >= self._end.at_us else self._diagnosed_end()
        stalls = sorted(self._incident_times)
        return View(diagnosis, self._mode, self._speed, self._bounds_us, stalls, notices, output, end)

    def _diagnosed_end(self) -> Diagnosis:
        assert self._end is not None
        if self._end_diagnosis is None or self._end_diagnosis.snapshot.at_us != self._end.at_us:
            self._end_diagnosis = diagnose(self._end)
        return self._end_diagnosis

    def toggle_pause(self) -> None:
        if self._mode in ("live", "playing", "following"):
            self._pause()
        elif self._frozen is not None:
            self.go_live()
        else:
            assert self._cursor is not None
            if self._cursor.at_us >= self._bounds_us[1] and self._live is None:
                self._seek(self._bounds_us[0])
            self._mode = "playing"

    def step(self, forward: bool) -> None:
        cursor = self._rewindable()
        # Each of several nodes has its own tick in a second, and one sample is one from each.
        at_us, reach_us = cursor.at_us, _SAMPLE_US if len(cursor.model.state.nodes) > 1 else 1
        cursor.seek(at_us + reach_us if forward else at_us - reach_us)
        if forward and cursor.at_us == at_us:
            cursor.step()
        self._asked_us = cursor.at_us

    def skip(self, seconds: float) -> None:
        self._seek(self._rewindable().at_us + int(seconds * 1e6))

    def go_to_incident(self, forward: bool) -> None:
        """To the last sample taken while it lasted, which has the most evidence."""
        self._rewindable()
        ends = sorted((stall.at_us + stall.for_us, stall.at_us) for stall in self._incident_times)
        beyond = (
            [end for end in ends if end[0] > self._asked_us]
            if forward
            else [end for end in reversed(ends) if end[0] < self._asked_us]
        )
        if not beyond:
            raise UserError(f"No {'later' if forward else 'earlier'} stall.")
        self._seek(beyond[0][0])
        if self._cursor is not None and self._cursor.at_us < beyond[0][1]:  # no sample fell inside it
            self._cursor.step()

    def go_to(self, place: str) -> None:
        cursor, place = self._rewindable(), place.strip().replace(",", "")
        if place.isdecimal():
            cursor.seek_step(int(place))
            self._asked_us = cursor.at_us
            if (steps := cursor.model.snapshot().steps) < int(place):
                self.messages.append(f"The run has only {steps:,} steps.")
        else:
            self._seek(_parse_time(place, *self._bounds_us))

    def go_to_moment(self, at_us: int) -> None:
        self._rewindable()
        self._seek(at_us)

    def change_speed(self, faster: bool) -> None:
        index = _SPEEDS.index(self._speed) + (1 if faster else -1)
        self._speed = _SPEEDS[max(0, min(len(_SPEEDS) - 1, index))]
        self.messages.append(f"Replay speed {self._speed:g}x")

    def go_live(self) -> None:
        self._frozen, self._mode = None, "live"
        if self._live is None and self._cursor is not None:
            self._cursor.seek_end()
            self._reach_end(self._cursor)

    def take_stacks(self) -> None:
        self._ask(Request("stacks"), "New stacks can be taken only from a live job. These are the recorded ones.")

    def profile(self) -> None:
        self._ask(Request("profile", steps=DEFAULT_STEPS), "Profiling needs a live job.")

    def inject(self) -> None:
        self._ask(Request("inject"), "The probe can be loaded only into a live job.")

    def _ask(self, request: Request, refusal: str) -> None:
        if self._live is None or self._live.ended:
            raise UserError(refusal)
        self.go_live()
        self._live.send(request)

    def _pause(self) -> None:
        if self._live is not None and self._mode == "live":
            archive = self._live.archive()
            self._cursor = None if archive is None else Cursor(archive)
            if self._cursor is None:
                self._frozen = self._live.diagnosis()
            else:
                # A merge of collectors may differ from the recording's by milliseconds, so incidents come from one.
                self._cursor.seek(self._live.snapshot().at_us)
                self._incident_times = set(self._cursor.archive.incident_times())
                self._bounds_us = (0, 0)
                self._reach_end(self._cursor)
        self._mode = "paused"

    def _rewindable(self) -> Cursor:
        self._pause()
        if self._cursor is None:
            raise UserError("The job's recording cannot be read from here, so you cannot go back in time.")
        return self._cursor

    def _seek(self, at_us: int) -> None:
        assert self._cursor is not None
        self._cursor.seek(at_us)
        self._asked_us = min(max(at_us, self._bounds_us[0]), max(self._bounds_us[1], self._cursor.at_us))

    def _play(self, cursor: Cursor, passed_s: float) -> bool:
        before_us = cursor.at_us
        self._asked_us += passed_s * self._speed * 1e6
        if self._asked_us > self._bounds_us[1]:
            self.go_live()
            return True
        cursor.seek(int(self._asked_us))
        return cursor.at_us != before_us

    def _follow(self) -> bool:
        if self._cursor is None or self._mode != "following":
            return False
        if not self._cursor.follow():
            return self._cursor.snapshot().age_us > 0  # its age shows, and grows
        self._reach_end(self._cursor)
        return True

    def _reach_end(self, cursor: Cursor) -> None:
        snapshot = cursor.model.snapshot()
        self._note(snapshot)
        self._asked_us = cursor.at_us
        self._mode = "paused" if snapshot.ended else "following"

    def _note(self, snapshot: Snapshot, first_us: int = 0) -> None:
        """Learn the run's extent and incidents from a snapshot of its end."""
        first_us = first_us or snapshot.first_us
        if self._bounds_us[0] not in (0, first_us):
            self._incident_times = set(
                self._cursor.archive.incident_times() if self._cursor and self._mode != "live" else ()
            )
        self._bounds_us, self._end = (first_us, snapshot.at_us), snapshot
        if snapshot.first_us == first_us:
            self._incident_times.update(
                IncidentTime(incident.at_us, incident.for_us) for incident in snapshot.incidents
            )


def _processes(rank: Rank) -> list[tuple[int, int, int]]:
    """It, and two workers of the loader that it reads."""
    loader = rank.loader_in_use
    workers = [(rank.number, loader.facts.id, row.id) for row in loader.state.workers[:2]] if loader else []
    return [(rank.number, -1, -1), *workers]


def _parse_time(text: str, first_us: int, last_us: int) -> int:
    if since := re.fullmatch(r"\+?(\d+(?:\.\d+)?) ?([smh])", text):
        return first_us + int(float(since[1]) * {"s": 1, "m": 60, "h": 3600}[since[2]] * 1e6)
    clock = re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", text)
    if clock is None:
        raise UserError("Give a step (1200), a time of day (03:15:20), or a time into the run (90s, 15m, 2h).")
    last = datetime.fromtimestamp(last_us / 1e6)
    moment = last.replace(hour=int(clock[1]), minute=int(clock[2]), second=int(clock[3] or 0), microsecond=0)
    if moment > last:
        moment -= timedelta(days=1)
    at_us = int(moment.timestamp() * 1e6) + 999_999
    if at_us + 60_000_000 < first_us:
        raise UserError(f"The run does not cover {text}.")
    return at_us
