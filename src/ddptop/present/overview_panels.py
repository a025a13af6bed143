"""What the Overview shows below the ranks and the chart. Each function gives a panel, or None if it has nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.text import Text

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..job import incidents
from ..job.once import once
from ..job.snapshot import Rank
from ..stacks import source_context
from . import evidence, host_view, memory_view, units, whole_run
from .groups_view import chain_lines, group_table, has_mesh, heat_map
from .heading import badge
from .loaders_view import worker_table
from .notices import notices_of
from .panels import clickable
from .rank_table import gpu_lines
from .stacks_view import frame_lines
from .summary import describe_incidents
from .wrapping import wrapped

_SOURCE_LINES = 7
_INPUT_CODES = ("slow-input", "duplicate-data")


class Panel(NamedTuple):
    title: str
    lines: Callable[[int, int], list[Text]]  # for a width, and at most so many rows
    least_rows: int = 1
    most_rows: int = 8
    urgent_rows: int = 0  # for which the chart gives way


def chosen_panels(diagnosis: Diagnosis, rank: Rank, notices: Sequence[str], with_host: bool) -> list[Panel]:
    """The most useful first."""
    is_about_memory = any("peak_mb" in finding.evidence for finding in diagnosis.findings[:1])
    memory = _memory(rank, with_chart=is_about_memory)
    also, is_news = _also(diagnosis, notices)
    found = (
        memory if is_about_memory else None,
        _workers(diagnosis, rank),
        _source(diagnosis, rank),
        _mesh(diagnosis),
        also if is_news else None,
        None if is_about_memory else memory,
        _host(diagnosis, rank) if with_host else None,
        _whole_run(diagnosis, with_wall_time=with_host),
        _stack(diagnosis, rank),
        None if is_news else also,
    )
    return [panel for panel in found if panel]


def _source(diagnosis: Diagnosis, rank: Rank) -> Panel | None:
    """The worst finding's line, or else the one at which the chosen rank is stalled."""
    blamed = [finding.where for finding in diagnosis.findings[:1] if finding.where]
    if not (where := next(iter(blamed), None if rank.idles else rank.where)) or not where.source:
        return None

    def lines(width: int, rows: int) -> list[Text]:
        return [
            Text(f" ▸{number:>4}  {text}", "bold yellow")
            if number == where.line
            else Text.assemble((f"  {number:>4}  ", "dim"), text)
            for number, text in source_context.around(where, rows)
        ]

    return Panel(f"Source: {words.place(where)} in {where.function}", lines, 1, _SOURCE_LINES, 3)


def _workers(diagnosis: Diagnosis, rank: Rank) -> Panel | None:
    """They matter if a finding is about the input, or if the rank has been waiting for one."""
    is_blamed = any(finding.code in _INPUT_CODES or finding.workers for finding in diagnosis.findings)
    is_waiting = rank.owing is not None and rank.now is not None and rank.now.for_us > rank.pace.slow_us
    if (loader := rank.loader_in_use) is None or not (is_blamed or is_waiting):
        return None
    title = f"DataLoader workers of rank {rank.number}, now"
    return Panel(title, lambda width, rows: worker_table(rank, loader, width, most=rows - 1), 2, 9, 2)


def _memory(rank: Rank, with_chart: bool) -> Panel | None:
    if not rank.gpus and memory_view.shown_use(rank) is None:
        return None

    def lines(width: int, rows: int) -> list[Text]:
        blocks = memory_view.lines(rank, width)[: 1 + with_chart]
        return [*(line for block in blocks for line in block), *gpu_lines(rank)]

    what = "GPU memory of rank {}, at its peak" if memory_view.shown_use(rank) else "GPUs of rank {}, now"
    return Panel(what.format(rank.number), lines, least := 3 if memory_view.shown_use(rank) else 1, 8, least)


def _mesh(diagnosis: Diagnosis) -> Panel | None:
    snapshot = diagnosis.snapshot

    def lines(width: int, rows: int) -> list[Text]:
        drawn = [*chain_lines(diagnosis, width, 3), *group_table(snapshot, each=False)]
        return [line.copy() for line in drawn + (heat_map(snapshot, width) if rows > len(drawn) else [])]

    return Panel("Process groups, whole run", lines, 1, 12, 1) if has_mesh(snapshot) else None


def _also(diagnosis: Diagnosis, notices: Sequence[str]) -> tuple[Panel | None, bool]:
    """And whether it says more than that the host has no GPU."""
    snapshot = diagnosis.snapshot
    items = [(Text(" Victims  ", "bold"), text, "") for text in _victims(diagnosis)]
    items += [(badge(finding), finding.summary, "") for finding in diagnosis.findings[1:]]
    said = notices_of(snapshot, notices)
    items += [(Text(" Note  ", "dim"), text, "dim") for text in said if not text.startswith("No GPU readings: no")]
    items += [
        (Text(" ▲ ", "bold red"), describe_incidents(group), "") for group in incidents.grouped(snapshot.incidents)[:4]
    ]
    is_news = bool(items)
    items += [(Text(" Note  ", "dim"), text, "dim") for text in said if text.startswith("No GPU readings: no")]

    def lines(width: int, rows: int) -> list[Text]:
        drawn: list[Text] = []
        for lead, text, style in items:
            if rows > len(drawn):
                drawn += wrapped(text, width, lead, style, most=min(3, rows - len(drawn)))
        return [clickable(line, "open", "findings") for line in drawn]

    return Panel("Other findings, stalls and notes", lines, 1, 8, int(is_news)) if items else None, is_news


@once
def _victims(diagnosis: Diagnosis) -> list[str]:
    return [row.text for one in diagnosis.findings[:1] for row in evidence.rows(one) if row.key == "victims"]


def _host(diagnosis: Diagnosis, rank: Rank) -> Panel | None:
    node = diagnosis.snapshot.nodes.get(rank.node)
    if node is None or node.reading is None:
        return None
    return Panel(host_title(diagnosis, rank), lambda width, rows: [host_view.one_line(node)])


def host_title(diagnosis: Diagnosis, rank: Rank) -> str:
    return f"Host {rank.host or units.UNKNOWN}, {'at the end' if diagnosis.snapshot.ended else 'now'}"


def wall_time_figures(diagnosis: Diagnosis) -> list[host_view.Figure]:
    if (time := diagnosis.wall_time) is None or not time.total_us:
        return []
    parts = zip(("Start-up", "Training", "Hung", "Tear-down", "Between attempts"), time, strict=False)
    return [
        ("Goodput", units.share(time.useful_us, time.total_us), None),
        ("Wall time", words.duration(time.total_us), None),
        *((f"  {label}", words.duration(us), None) for label, us in parts if us),
    ]


def _whole_run(diagnosis: Diagnosis, with_wall_time: bool) -> Panel | None:
    snapshot = diagnosis.snapshot

    def lines(width: int, rows: int) -> list[Text]:
        wall_time = whole_run.wall_time_sentence(diagnosis)
        split = whole_run.parts_of_a_step(diagnosis.snapshot) if wall_time else ""
        said = [("Each step", f"{split}.")] * bool(split) + [("Wall time", wall_time)] * bool(
            wall_time and with_wall_time
        )
        drawn = [line for label, text in said for line in wrapped(text, width, Text(f" {label:<11}", "dim"))]
        return [*drawn, *(Text(f" {line}") for line in whole_run.attempt_lines(diagnosis))]

    has_wall_time = (
        with_wall_time and snapshot.job.can.see_inside and not snapshot.ranks[min(snapshot.ranks)].life.began_us < 0
    )
    return Panel("Whole run", lines, 2) if has_wall_time or snapshot.job.attempts or lines(80, 2) else None


def _stack(diagnosis: Diagnosis, rank: Rank) -> Panel | None:
    """The stack that shows the rank's stall, or else that of its latest one."""
    worker = rank.owing.id if rank.owing else -1
    current = [seen.stack for seen in rank.stacks if rank.where and not rank.idles and seen.stack.worker == worker]
    past = [stall.stacks[0] for stall in diagnosis.snapshot.incidents if stall.rank == rank.number and stall.stacks]
    if not current and not past:
        return None
    stack = (current or past)[-1]
    who = f"rank {rank.number}" + (f", worker {stack.worker}" if stack.worker >= 0 else "")
    title = f"Stack of {who}, in {'this' if current else 'its latest'} stall"
    return Panel(title, lambda width, rows: frame_lines(stack.frames, indent=" "), 3, 9)
