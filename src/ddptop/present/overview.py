"""The first screen, which must be enough: the verdict, the ranks, the chart, and panels that share what is left."""

from collections.abc import Sequence

from rich.text import Text

from ..findings.diagnose import Diagnosis
from ..job.once import once
from ..job.snapshot import Rank
from . import host_view, periods, time_chart
from .heading import verdict
from .notices import notices_of
from .overview_panels import Panel, chosen_panels, host_title, wall_time_figures
from .panels import Frame, beside, clickable
from .rank_rows import Row, culprits
from .rank_table import RankTable
from .time_chart import Chart
from .wrapping import wrapped

_BOXED_FROM = 30  # rows
_TWO_COLUMNS_FROM, _HOST_BESIDE_FROM = 130, 110  # columns
_HOST_WIDTH = 32
_CHART_SHARE = 0.28  # of the height, before any panel grows beyond its least


def table_room(height: int) -> int:
    """The rows of ranks."""
    return max(3, height * 3 // 8)


def first_choice(diagnosis: Diagnosis, rows: Sequence[Row]) -> int:
    """The row to look at when the user has chosen none: that of the rank to blame."""
    wanted = _wanted(diagnosis)
    return next((index for index, row in enumerate(rows) if wanted and wanted[0] in row), 0)


@once
def _wanted(diagnosis: Diagnosis) -> list[int]:
    ranks = diagnosis.snapshot.ranks.values()
    stalled = [rank.number for rank in ranks if rank.where and not rank.waiting]
    blamed = culprits(diagnosis) or [number for finding in diagnosis.findings[:1] for number in finding.ranks]
    return (sorted({*stalled} & {*blamed}) or blamed or stalled)[:1]


def overview(
    diagnosis: Diagnosis,
    rows: Sequence[Row],
    chosen: int,
    notices: Sequence[str],
    chart: Chart | None,
    width: int,
    height: int,
) -> list[Text]:
    snapshot, frame = diagnosis.snapshot, Frame(height >= _BOXED_FROM)
    title, said, note = verdict(diagnosis, frame.inside(width))
    lines = frame.around(title, [clickable(line, "details") for line in said], width, note=note)
    if not rows:
        body = [Text(" No rank matches the filter.")] if snapshot.ranks else []
        body += [line for text in notices_of(snapshot, notices) for line in wrapped(text, width - 2, style="dim")]
        return [*lines, *frame.around("Ranks", body, width, max(1, height - len(lines) - frame.rows))][:height]
    lines += _ranks(
        diagnosis, rows, chosen, frame, width, min(table_room(height), height - len(lines) - frame.rows - 1)
    )
    rank, left = snapshot.ranks[rows[chosen][0]], height - len(lines)
    host_is_beside = chart is not None and width >= _HOST_BESIDE_FROM and _has_host(diagnosis, rank)
    panels = chosen_panels(diagnosis, rank, notices, with_host=not host_is_beside)
    below = _laid_out(panels, frame, width, left, round(_CHART_SHARE * height) if chart else 0)
    if chart is not None and (chart_rows := left - len(below) - frame.rows) >= time_chart.LEAST_ROWS:
        lines += _chart(diagnosis, rank, chart, frame, width, chart_rows, host_is_beside)
    return [*lines, *below][:height]


def _has_host(diagnosis: Diagnosis, rank: Rank) -> bool:
    return (node := diagnosis.snapshot.nodes.get(rank.node)) is not None and node.reading is not None


def _ranks(diagnosis: Diagnosis, rows: Sequence[Row], chosen: int, frame: Frame, width: int, room: int) -> list[Text]:
    table, room = RankTable(diagnosis, rows, frame.inside(width)), max(1, room)
    top = max(0, min(chosen - room // 2, len(rows) - room))
    body = [
        clickable(line, "rank", rows[at][0])
        for at in range(top, min(len(rows), top + room))
        for line in table.lines(rows[at], at == chosen)
    ]
    more = f" (rows {top + 1}-{top + room} of {len(rows):,})" if len(rows) > room else ""
    title = f"Ranks, {periods.window(diagnosis)}{more}"
    return frame.around(title, [table.header(), *body[: room + 4]], width, note=time_chart.legend())


def _chart(
    diagnosis: Diagnosis, rank: Rank, chart: Chart, frame: Frame, width: int, rows: int, with_host: bool
) -> list[Text]:
    width -= _HOST_WIDTH * with_host
    marks = [("▲", "stall")] * bool(chart.stalls) + [("×", "hung")] * (chart.hang_us is not None)
    note = Text("  ").join(Text.assemble((glyph, "bold red"), f" {name}") for glyph, name in marks)
    drawn = frame.around(chart.title, time_chart.lines(chart, frame.inside(width), rows), width, rows, note)
    if not with_host:
        return drawn
    inside, whole = frame.inside(_HOST_WIDTH), wall_time_figures(diagnosis)
    host = host_view.lines(host_view.figures(diagnosis.snapshot.nodes[rank.node]), inside, rows)
    if not whole or (left := rows - len(host) - frame.rows) < 1:
        return beside(drawn, frame.around(host_title(diagnosis, rank), host, _HOST_WIDTH, rows))
    side = frame.around(host_title(diagnosis, rank), host, _HOST_WIDTH)
    return beside(drawn, side + frame.around("Whole run", host_view.lines(whole, inside, left), _HOST_WIDTH, left))


def _laid_out(panels: list[Panel], frame: Frame, width: int, room: int, chart_rows: int) -> list[Text]:
    """The chart gives way to the urgent rows of the first two shelves. All else takes the room that it leaves."""
    count = 2 if width >= _TWO_COLUMNS_FROM else 1
    shelves = [panels[at : at + count] for at in range(0, len(panels), count)]
    kept: list[tuple[list[tuple[Panel, int]], int]] = []
    has_chart = chart_rows > 0
    for shelf in shelves:
        widths = [width // len(shelf), width - width // 2][: len(shelf)]
        placed = list(zip(shelf, widths, strict=True))
        spare = room - frame.rows - (max(chart_rows, time_chart.LEAST_ROWS) + frame.rows) * has_chart
        if spare < 1 and (len(kept) > 1 or not any(panel.urgent_rows for panel in shelf)):
            continue
        wanted = max(len(panel.lines(frame.inside(own), panel.most_rows)[: panel.most_rows]) for panel, own in placed)
        least = min(wanted, max(panel.least_rows for panel in shelf))
        squeezed = room - frame.rows - (time_chart.LEAST_ROWS + frame.rows) * (has_chart and bool(kept))
        urgent = min(wanted, squeezed, max(panel.urgent_rows for panel in shelf)) if len(kept) < 2 else 0
        if not wanted or max(spare, urgent) < least:
            continue
        rows = max(least, urgent, min(wanted, spare if frame.is_boxed or not has_chart else min(spare, least + 2)))
        kept.append((placed, rows))
        room -= rows + frame.rows
    if kept and (not has_chart or room < time_chart.LEAST_ROWS + frame.rows):
        kept[-1] = (kept[-1][0], kept[-1][1] + room)
    return [
        line
        for placed, rows in kept
        for line in beside(
            *(frame.around(panel.title, panel.lines(frame.inside(own), rows), own, rows) for panel, own in placed)
        )
    ]
