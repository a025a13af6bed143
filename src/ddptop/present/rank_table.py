"""The Overview's table: a row for each rank or set of like ranks, and one for each further GPU."""

from collections.abc import Sequence

from rich.text import Text

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..job import arithmetic
from ..job.once import once
from ..job.scale import routine_s
from ..job.snapshot import STALE_US, Rank, Snapshot
from ..job.totals import GpuState
from . import glyphs, units
from .figures import slowdown_reasons
from .periods import shown_period
from .rank_rows import Row, culprits, doing

_NOW_WIDTH, _LABEL_WIDTH = 24, 14
_LISTED = 512  # ranks of a row


class RankTable:
    """Columns come and go with the width, and with what is known."""

    def __init__(self, diagnosis: Diagnosis, rows: Sequence[Row], width: int) -> None:
        self._snapshot = snapshot = diagnosis.snapshot
        self._fresh_us = STALE_US + 1_000_000 * (routine_s(len(snapshot.ranks)) - 1)
        self._period = shown_period(diagnosis)
        self._culprits = set(culprits(diagnosis))
        self._gpus, has_workers, has_work = _known(snapshot)
        self._queues = has_workers and (width >= 96 or not self._gpus)
        self._hosts = len(snapshot.nodes) > 1 and width >= 110
        self._memory = self._gpus and width >= 90
        self._shares = width >= (140 if self._gpus else 110)
        self._has_mfu = not diagnosis.hang and has_work
        self._heat = self._gpus and width >= 156
        self._label_width = min(
            _LABEL_WIDTH, max([4, *(len(_label(row)) for row in rows if len(row) > 1 or row[0] > 9999)])
        )
        self._now_width = _NOW_WIDTH if width < 110 and self._gpus else _NOW_WIDTH + 2 if width < 130 else 42
        self._bar_width = 0
        self._bar_width = max(8, min(80, width - self.header().cell_len - self._now_width + len("NOW")))

    def header(self) -> Text:
        cells = ["  ", f"{'RANK':>{self._label_width}}"]
        cells += [f" {'HOST':<12}"] * self._hosts + [" GPU"] * self._gpus
        cells += [" ms/step ", "TIME".ljust(self._bar_width), " COMP"]
        cells += [" COMM DATA PEER HOST"] * self._shares + [" QUEUE"] * self._queues + ["  MFU"] * self._has_mfu
        cells += [" UTIL    POWER"] * self._gpus + ["   MEM"] * self._memory + [" TEMP   MHz"] * self._heat
        return Text("".join(cells) + "  NOW", "bold")

    def lines(self, row: Row, selected: bool) -> list[Text]:
        rank = self._snapshot.ranks[row[0]]
        parts, alone = self._period.parts[rank.number], len(row) == 1
        gpu = rank.gpus[0] if rank.gpus else None
        blamed = rank.number in self._culprits
        line = Text("▸" if selected else " ", "")
        line.append("!" if blamed else " ", "bold red")
        line.append(self._label(row), ("bold red" if blamed else "") + (" reverse" if selected else ""))
        if self._hosts:
            line.append(f" {(rank.host or units.UNKNOWN if alone else '')[:12]:<12}")
        if self._gpus:
            line.append(f" {(gpu.facts.index if gpu else units.UNKNOWN) if alone else '':>3}")
        line.append(f" {units.step_ms(self._period, rank.number):>7} ")
        line.append(glyphs.bar(parts, self._bar_width))
        for part, us in zip(glyphs.PARTS[: None if self._shares else 1], parts, strict=False):
            line.append(f"{units.share(us, parts.total):>5}", part.style if 10 * us > parts.total else "dim")
        if self._queues:
            line.append(f" {_queue(rank):>5}")
        if self._has_mfu:
            mfu = arithmetic.of_rank(self._snapshot, self._period, rank).mfu
            line.append(f" {units.UNKNOWN if mfu is None else units.fine_share(mfu, 1):>4}")
        before_gpu = line.cell_len
        line.append(self._gpu_cells(rank, gpu)).append("  ").append(self._now(rank))
        lines = [line]
        for other in rank.gpus[1:] if alone else ():
            lead = " " * (2 + self._label_width + 13 * self._hosts) + f" {other.facts.index:>3}"
            lines.append(Text(lead.ljust(before_gpu) + self._gpu_cells(rank, other) + "  same process"))
        return lines

    def _label(self, row: Row) -> str:
        label = _label(row)
        return (label if len(label) <= self._label_width else f"{len(row):,} ranks").rjust(self._label_width)

    def _gpu_cells(self, rank: Rank, gpu: GpuState | None) -> str:
        if not self._gpus:
            return ""
        reading = gpu.reading if gpu and self._snapshot.at_us - gpu.at_us <= self._fresh_us else None
        values = reading._asdict() if reading else {}
        power = units.number(values.get("power_w"))
        if gpu and values.get("power_w") is not None:
            power = f"{values['power_w']}/{gpu.facts.power_limit_w or units.UNKNOWN}W"
        cells = f" {units.number(values.get('utilization_pct'), '%'):>4} {power:>8}"
        if self._memory:
            cells += f" {units.megabytes(values.get('memory_mb')):>5}"
        if self._heat:
            cells += f" {units.number(values.get('temperature_c'), 'C'):>4} {units.number(values.get('clock_mhz')):>5}"
        return cells

    def _now(self, rank: Rank) -> Text:
        text, for_us = doing(self._snapshot, rank)
        long = for_us is not None and for_us > rank.pace.slow_us
        if long and rank.where and not (rank.waiting or rank.idles) and (self._now_width > 40 or not rank.steps):
            text += f" at {words.place(rank.where)}"
        style = "" if not long else "dim" if rank.idles else "yellow" if rank.waiting else "bold red"
        cell = glyphs.fit(Text(text, style), self._now_width - 6)
        gap = "  " if cell.cell_len < self._now_width - 6 else " "
        return cell.append(gap + units.age(for_us)) if long else cell


@once
def _known(snapshot: Snapshot) -> tuple[bool, bool, bool]:
    """Whether any rank has GPUs, workers, and FLOPs on a GPU."""
    ranks = snapshot.ranks.values()
    has_workers = any(loader.state.workers for rank in ranks for loader in rank.loaders)
    return any(rank.gpus for rank in ranks), has_workers, any(rank.work and rank.gpus for rank in ranks)


def gpu_lines(rank: Rank) -> list[Text]:
    """All that is known of one rank's GPUs."""
    lines = []
    allocators = dict(zip(rank.facts.gpus, rank.allocator_mb, strict=False))
    for gpu in rank.gpus:
        facts, reading = gpu.facts, gpu.reading
        if reading is None:
            continue
        memory = f"{units.megabytes(reading.memory_mb)}/{units.megabytes(facts.memory_mb)}"
        if facts.uuid in allocators:
            memory += " (torch {} of {})".format(*map(units.megabytes, allocators[facts.uuid]))
        line = Text(
            f" GPU {facts.index}  {memory}  "
            f"{units.number(reading.temperature_c, 'C')}  {units.number(reading.clock_mhz, ' MHz')}"
        )
        if reasons := slowdown_reasons(reading.reasons):
            line.append(f"  slowed: {', '.join(reasons)}", "yellow")
        lines.append(
            line.append(f"  {words.count(len(reading.processes), 'process', 'processes')}  {facts.name or ''}", "dim")
        )
    return lines


def _label(row: Row) -> str:
    if len(row) > _LISTED and row[-1] - row[0] >= len(row):
        return f"{len(row):,} ranks".rjust(_LABEL_WIDTH)  # their numbers would not fit
    if len(row) > _LISTED:
        return f"{row[0]}-{row[-1]}"
    return words.numbers(row).replace(" ", "")


def _queue(rank: Rank) -> str:
    """Batches ready, out of those asked for, in the loader that is in use."""
    rows = loader.state.workers if (loader := rank.loader_in_use) else []
    if not rows or any(row.ready is None for row in rows):
        return units.UNKNOWN
    return f"{sum(row.ready or 0 for row in rows)}/{sum((row.outstanding or 0) + (row.parked or 0) for row in rows)}"
