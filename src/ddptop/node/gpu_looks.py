"""The probe's looks at a training stream: how much it idled in each tick, and at which lines of the job."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..stacks.source_files import RawFrame, Sources
from ..wire.samples import GpuTime, HostLine, HostLines, LineWork
from ..wire.text import printable
from .inspections import Inspections

_FADES_AFTER_US = 120_000_000
_LINES_KEPT = 2000
_IDLE_LINES, _BUSY_LINES = 24, 8  # in a tick
_WORTH_TELLING = 0.02  # of the time, for the idle lines to be told often
_RESTS = (30, 120)  # ticks between two lists at most: with that much, and without
_UNKNOWN_SHARE, _TICKS_TO_ASK = 0.1, 10


@dataclass
class Looks:
    """As the probe posts them."""

    all_us: int
    steps: int
    frees: int
    retries: int
    frames: list[RawFrame] = field(default_factory=list)
    rows: list[tuple[str, list[int], tuple[int, int, int, int, int]]] = field(default_factory=list)


@dataclass
class _Seen:
    times_us: list[float] = field(default_factory=lambda: [0.0] * 5)  # as in a row of `Looks`
    stacks: Counter[tuple[str, tuple[RawFrame, ...]]] = field(default_factory=Counter)


class GpuLooks:
    def __init__(self, inspections: Inspections) -> None:
        self._inspections = inspections
        self._told_us = (0, 0)  # in the model, and idle
        self._blind_us = 0  # since the last tick: taken for idle, though a sync was waiting
        self._lines: dict[tuple[str, int], _Seen] = {}
        self._totals = HostLines()
        self._allocator: tuple[int, int] | None = None
        self._ticks = self._due = 0

    def add(self, looks: Looks) -> None:
        for call, indices, times_us in looks.rows:
            frames = tuple(looks.frames[at] for at in indices)
            key = frames[0][:2] if frames else ("", 0)
            seen = self._lines.setdefault(
                key if key in self._lines or len(self._lines) < _LINES_KEPT else ("", 0), _Seen()
            )
            seen.times_us = [old + new for old, new in zip(seen.times_us, times_us, strict=True)]
            seen.stacks[call, frames] += sum(times_us[:3])
            if self._work(
                key
            ).syncs:  # some syncs hold the GIL, so that the look comes only once the stream has drained
                self._blind_us += times_us[3]
        if not looks.all_us:
            return
        (frees, retries), self._allocator = (
            self._allocator or (looks.frees, looks.retries),
            (looks.frees, looks.retries),
        )
        totals = self._totals
        totals.of_us, totals.steps = totals.of_us + looks.all_us, totals.steps + looks.steps
        totals.frees, totals.retries = totals.frees + looks.frees - frees, totals.retries + looks.retries - retries
        if totals.of_us > _FADES_AFTER_US:
            self._totals = HostLines(totals.of_us // 2, totals.steps / 2, totals.frees / 2, totals.retries / 2)
            for seen in self._lines.values():
                seen.times_us, seen.stacks = [us / 2 for us in seen.times_us], Counter(dict(seen.stacks.most_common(2)))

    def _work(self, key: tuple[str, int]) -> LineWork:
        return self._inspections.lines.get(key) or LineWork()

    def time(self, looked_ns: tuple[int, int], steps: int, between_us: int) -> GpuTime | None:
        """For a tick in which so many steps ended, and the stream worked for so long outside the model's phases.

        Copies were timed in one early step. Those between steps cannot take longer now than all the work there.
        """
        lines, outside = self._inspections.lines.items(), self._inspections.copies_between
        copies = {key: steps * self._busy_in_copies_us(key, work.copy_us) for key, work in lines if work.copy_us}
        fetches = {key: steps * self._busy_in_copies_us(key, work.fetch_us) for key, work in lines if work.fetch_us}
        seen = min(1, between_us / max(1, sum(copies.get(key, 0) + fetches.get(key, 0) for key in outside)))
        copy_us = sum(us * seen if key in outside else us for key, us in copies.items())
        fetch_us = sum(us * seen if key in outside else us for key, us in fetches.items())
        model_us, idle_us = (ns // 1000 for ns in looked_ns)
        new_idle_us = idle_us - self._told_us[1] - self._blind_us + round(fetch_us)
        time = GpuTime(model_us - self._told_us[0], new_idle_us, round(copy_us))
        self._told_us, self._blind_us = (model_us, idle_us), 0
        return time if any(time) else None

    def _busy_in_copies_us(self, key: tuple[str, int], copies_us: float) -> float:
        """In a step: the part of a line's copies that looks took for work. The rest is counted as idle already."""
        line, steps = self._line(key, []), max(1, self._totals.steps)
        if line.work.cpu_bytes and line.work.syncs:  # then it idles for the CPU's work, and waits in the copies
            return min(copies_us, line.busy_us / steps)
        return max(0, copies_us - sum(line.idle_us) / steps)

    def lines(self, sources: Sources, is_last: bool) -> HostLines | None:
        """Often at first, and then ever more rarely."""
        self._ticks += bool(self._totals.of_us)
        if not self._totals.of_us or (self._ticks < self._due and not is_last):
            return None
        known = self._inspections.lines.items()
        keys = [*self._lines, *(key for key, work in known if work.syncs or work.copy_bytes or work.tiny)]
        every = {key: self._line(key, []) for key in keys}
        idle_us = sum(sum(line.idle_us) for line in every.values())
        self._due = self._ticks + min(max(1, self._ticks // 4), _RESTS[idle_us < _WORTH_TELLING * self._totals.of_us])
        waiting = [key for key, line in every.items() if line.work.syncs or line.work.copy_bytes or "sync" in line.call]
        chosen = [
            *sorted(every, key=lambda key: -sum(every[key].idle_us))[:_IDLE_LINES],
            *sorted(every, key=lambda key: -every[key].busy_us)[:_BUSY_LINES],
            *sorted(waiting, key=lambda key: -every[key].busy_us)[:_BUSY_LINES],
            *sorted(waiting, key=lambda key: -every[key].work.syncs - every[key].work.copy_us)[:_BUSY_LINES],
            *sorted(every, key=lambda key: -every[key].work.tiny)[:_BUSY_LINES],
        ]
        told = {key: self._line(key, self._frames(key), sources) for key in chosen if key[0]}
        for key, line in told.items():  # no kernel runs in a copy to the CPU
            us = min(line.busy_us, round(self._totals.steps * self._busy_in_copies_us(key, line.work.fetch_us)))
            line.idle_us, line.busy_us = (line.idle_us[0] + us, line.idle_us[1]), line.busy_us - us
        rest = [line for key, line in every.items() if key not in told]
        in_model_us, between_us = (sum(line.idle_us[at] for line in rest) for at in (0, 1))
        launches = sum(work.launches for key, work in self._inspections.lines.items() if key not in told)
        others = HostLine([], "", (in_model_us, between_us), sum(line.busy_us for line in rest), LineWork(launches))
        return replace(self._totals, inspected=bool(self._inspections.lines), lines=[*told.values(), others])

    def wants_inspection(self) -> bool:
        """Whether the GPU idles much at lines that no inspected step has met. Some may launch kernels."""
        if not self._inspections.lines or not self._ticks or self._ticks % _TICKS_TO_ASK:
            return False
        unknown = (seen for key, seen in self._lines.items() if key not in self._inspections.lines)
        return sum(sum(seen.times_us[:2]) for seen in unknown) > _UNKNOWN_SHARE * self._totals.of_us

    def _frames(self, key: tuple[str, int]) -> list[RawFrame]:
        return list(self._lines[key].stacks.most_common(1)[0][0][1]) if key in self._lines else [(*key, "")]

    def _line(self, key: tuple[str, int], frames: list[RawFrame], sources: Sources | None = None) -> HostLine:
        seen, work = self._lines.get(key) or _Seen(), self._work(key)
        in_model_us, between_us, busy_us, *late_us = seen.times_us
        if work.syncs:
            in_model_us, between_us, busy_us = in_model_us - late_us[0], between_us - late_us[1], busy_us + sum(late_us)
        call = printable(seen.stacks.most_common(1)[0][0][0]) if seen.stacks else ""
        placed = [sources.with_source(frame) for frame in sources.frames(frames)] if sources else []
        return HostLine(placed, call, (round(in_model_us), round(between_us)), round(busy_us), work)
