"""The views. Each turns what the timeline shows into lines, and knows what the arrow keys mean in it."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from rich.text import Text
from textual.geometry import Size
from textual.widget import Widget

from ..feed.timeline import View
from ..findings.diagnose import Diagnosis
from ..findings.finding import Finding
from ..job.scale import is_large
from ..job.snapshot import Rank
from ..present import heading, overview, rank_rows
from ..present.findings import findings_view
from ..present.groups_view import groups_view
from ..present.inside_view import inside_view
from ..present.kernels import kernel_lines
from ..present.loaders_view import loaders_view
from ..present.stacks_view import stacks_view
from .lines import Lines

_MAX_RANKS_LISTED = 32


@dataclass
class Choices:
    """What the user has chosen, which all views share."""

    rank: int | None = None  # None follows the rank to blame
    shown_rank: int = 0
    sort: str = "rank"
    inverted: bool = False
    wanted: str = ""
    is_zoomed: bool | None = None  # the chart shows the last minutes


class Pane(Lines):
    def __init__(self, name: str, ascii_only: bool, choices: Choices) -> None:
        super().__init__(name, ascii_only)
        self.choices = choices
        self.view: View | None = None
        self.shown: list[int] = []  # the ranks whose readings it has drawn
        self._drawn_for = Size()

    @property
    def room(self) -> Size:
        """A pane has no size while it is hidden, and must not come back with what it last showed."""
        return cast(Widget, self.parent).size

    def draw(self, view: View | None = None) -> None:
        self.view = view or self.view
        if self.view is not None and self.room.width:
            self._drawn_for = self.room
            self.show(self.lines(self.view))

    def lines(self, view: View) -> list[Text]:
        raise NotImplementedError

    def move(self, by: int) -> None:
        self.top += by
        self.draw()

    def on_resize(self) -> None:
        if self.room != self._drawn_for:
            self.draw()

    def ranks(self, view: View) -> list[Rank]:
        """Those that pass the filter, the chosen one first."""
        snapshot, choices = view.diagnosis.snapshot, self.choices
        passing = list(snapshot.ranks.values())
        if choices.wanted:
            passing = [rank for rank in passing if rank_rows.matches(snapshot, rank, choices.wanted)]
        at = bisect_left(passing, choices.shown_rank, key=lambda rank: rank.number)
        if at < len(passing) and passing[at].number == choices.shown_rank:
            passing.insert(0, passing.pop(at))
        return passing


class Overview(Pane):
    _options: tuple[int, str, bool, str] | None = None
    _made: Sequence[tuple[Diagnosis, object, list[rank_rows.Row]]] = ()  # the latest rows, and what they were made from

    def lines(self, view: View) -> list[Text]:
        rows, chosen = self._rows(view)
        if rows:
            self.choices.shown_rank = rows[chosen][0]
        room = overview.table_room(self.room.height)
        self.shown = [row[0] for row in rows[max(0, chosen - room) : chosen + room]]
        chart = view.chart(self.choices.is_zoomed)
        return overview.overview(view.diagnosis, rows, chosen, view.notices, chart, *self.room)

    def move(self, by: int) -> None:
        if self.view is not None:
            rows, chosen = self._rows(self.view)
            self.choices.rank = rows[max(0, min(len(rows) - 1, chosen + by))][0] if rows else None
            self.draw()

    def prepare(self, view: View) -> None:
        """Any thread may do this before the view is shown, so that no key waits for it."""
        if options := self._options:
            rows = rank_rows.rows(view.diagnosis, *options)
            self._made = [(view.diagnosis, options, rows), *self._made[:1]]
            if is_large(len(view.diagnosis.snapshot.ranks)):  # what this adds up over all ranks is then known
                heading.status_line(view.diagnosis, Text(), 0)
                overview.overview(
                    view.diagnosis,
                    rows,
                    overview.first_choice(view.diagnosis, rows),
                    [],
                    view.chart(),
                    *self._drawn_for,
                )

    def _rows(self, view: View) -> tuple[list[rank_rows.Row], int]:
        choices = self.choices
        self._options = (overview.table_room(self.room.height), choices.sort, choices.inverted, choices.wanted)
        rows = next((made[2] for made in self._made if made[0] is view.diagnosis and made[1] == self._options), None)
        if rows is None:
            rows = rank_rows.rows(view.diagnosis, *self._options)
            self._made = [(view.diagnosis, self._options, rows)]
        chosen = next((index for index, row in enumerate(rows) if choices.rank in row), None)
        return rows, overview.first_choice(view.diagnosis, rows) if chosen is None else chosen


class Loaders(Pane):
    def lines(self, view: View) -> list[Text]:
        ranks = self.ranks(view)
        self.shown = [rank.number for rank in ranks[:_MAX_RANKS_LISTED]]
        lines = loaders_view(view.diagnosis.snapshot, ranks[:_MAX_RANKS_LISTED], self.room.width)
        if len(ranks) > _MAX_RANKS_LISTED:
            lines.append(Text(f" and {len(ranks) - _MAX_RANKS_LISTED:,} more ranks; / chooses among them", "dim"))
        return lines


class Stacks(Pane):
    every_frame = False

    def lines(self, view: View) -> list[Text]:
        return stacks_view(view.diagnosis.snapshot, self.ranks(view), self.every_frame)


class Kernels(Pane):
    def lines(self, view: View) -> list[Text]:
        profiles = [rank.profile for rank in view.diagnosis.snapshot.ranks.values() if rank.profile]
        number = next((rank.number for rank in self.ranks(view) if rank.profile), self.choices.shown_rank)
        return [Text.assemble(" ", line) for line in kernel_lines(profiles, number, self.room.width - 1)]


class Findings(Pane):
    chosen = 0
    _starts: Sequence[int] = ()

    def lines(self, view: View) -> list[Text]:
        self.chosen = max(0, min(self.chosen, len(view.diagnosis.findings) - 1))
        lines, self._starts = findings_view(view.diagnosis, view.notices, self.room.width, self.chosen)
        return lines

    def move(self, by: int) -> None:
        """To the next finding if its first line is in view, or else by lines."""
        in_view = [at for at, line in enumerate(self._starts) if 0 <= line - self.top < self.room.height - 1]
        if abs(by) == 1 and self.chosen + by in in_view:
            self.chosen, by = self.chosen + by, 0
        elif abs(by) > 1:
            self.chosen = bisect_left(self._starts, self.top + by)
        super().move(by)


class Inside(Pane):
    finding = ""  # the name of the one that it was opened on
    beside_peers = False

    def rank(self, view: View) -> Rank | None:
        ranks = view.diagnosis.snapshot.ranks
        return ranks.get(self.choices.shown_rank) or next(iter(ranks.values()), None)

    def lines(self, view: View) -> list[Text]:
        if (rank := self.rank(view)) is None:
            return [Text(" No rank has been seen yet.")]
        blaming = [finding for finding in view.diagnosis.findings if rank.number in finding.ranks]
        finding = min(blaming, key=lambda finding: finding.name != self.finding, default=None)
        return inside_view(view.diagnosis.snapshot, rank, finding, self.beside_peers, self.room.width)

    def open_on(self, finding: Finding, rank: int) -> None:
        self.finding, self.beside_peers, self.top = finding.name, finding.code == "slow-compute", 0
        self.choices.shown_rank = rank

    def turn_rank(self, by: int) -> None:
        if self.view is not None and (numbers := sorted(rank.number for rank in self.ranks(self.view))):
            at = bisect_left(numbers, self.choices.shown_rank)
            self.choices.rank = self.choices.shown_rank = numbers[(at + by) % len(numbers)]


class Groups(Pane):
    def lines(self, view: View) -> list[Text]:
        return groups_view(view.diagnosis, self.room.width)


class Output(Pane):
    following = True

    def lines(self, view: View) -> list[Text]:
        if view.output is None:
            return [Text(" A job's output is not recorded, as it may hold secrets.")]
        if not view.output:
            return [Text(" No output yet. Under `ddptop attach`, it shows only if it goes to a file.")]
        width, wanted = max(1, self.room.width), self.choices.wanted.lower()
        kept = [line for line in view.output if wanted in line.lower()]
        rows = [line[start : start + width] for line in kept for start in range(0, len(line) or 1, width)]
        self.following = self.following or self.top >= len(rows) - self.room.height
        if self.following:
            self.top = len(rows)
        return [Text(row) for row in rows]

    def move(self, by: int) -> None:
        self.following = False
        super().move(by)


VIEWS: dict[str, type[Pane]] = {
    each.__name__.lower(): each for each in (Overview, Loaders, Stacks, Kernels, Findings, Output, Groups, Inside)
}
