"""The Groups view: who waits for whom, the time in each process group, and the ranks by stage and replica."""

import math
from itertools import groupby, repeat

from rich.text import Text

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..job.mesh import GroupUse
from ..job.once import once
from ..job.snapshot import Snapshot
from . import glyphs, units
from .chains import chains
from .periods import latest_period
from .wrapping import wrapped

_GROUPS_LISTED = 64
# From which multiple of the median rank's compute each mark is used.
_HEAT = ((1.5, "█", "bold red"), (1.15, "▆", "yellow"), (0.85, "▃", "green"), (0, "▁", "blue"))


def groups_view(diagnosis: Diagnosis, width: int) -> list[Text]:
    snapshot = diagnosis.snapshot
    if not _used(snapshot):
        return [Text(" No collective, send or receive has been matched to a process group.")]
    blocks = [chain_lines(diagnosis, width, most=8), heat_map(snapshot, width), group_table(snapshot, each=True)]
    if (error := snapshot.whole.replay_error) is not None:
        said = (
            "Costs come from a simulation of the run, whose total time is within "
            f"{abs(error):.1%} of the real run time."
        )
        blocks.append(wrapped(said, width, style="dim"))
    return [line.copy() for block in blocks if block for line in (*block, Text())]


def chain_lines(diagnosis: Diagnosis, width: int, most: int) -> list[Text]:
    return [glyphs.fit(Text.assemble((" Waits  ", "bold"), chain), width) for chain in chains(diagnosis)[:most]]


@once
def has_mesh(snapshot: Snapshot) -> bool:
    return len(snapshot.stages) > 1 or any(use.role in ("tensor", "expert") for use in _used(snapshot))


@once
def group_table(snapshot: Snapshot, each: bool) -> list[Text]:
    """A row for the groups of each role, and if wanted, for each group. Shares are of their ranks' time."""
    by_label: dict[str, list[GroupUse]] = {}
    for use in sorted(_used(snapshot), key=lambda use: (use.nearness, -use.peer_us)):
        by_label.setdefault(use.label, []).append(use)
    lines = [Text(f" {'GROUP':<14}{'RANKS':<22}{'calls/step':>10}{'size':>9}{'comm':>7}{'peers':>7}", "bold")]
    for label, uses in list(by_label.items())[:_GROUPS_LISTED]:
        lines.append(_row(snapshot, label, uses))
        for use in uses[:_GROUPS_LISTED] if each and len(uses) > 1 else ():
            lines.append(_row(snapshot, f"  {use.group.name}", [use]))
            lines[-1].stylize("dim")
        if each and len(uses) > _GROUPS_LISTED:
            lines.append(Text(f"   and {len(uses) - _GROUPS_LISTED:,} more that wait less, in `report --json`", "dim"))
    return lines


@once
def _used(snapshot: Snapshot) -> list[GroupUse]:
    return [use for use in snapshot.uses.values() if use.calls]


def _row(snapshot: Snapshot, label: str, uses: list[GroupUse]) -> Text:
    members, totals_us = [snapshot.members[use.group.key] for use in uses], snapshot.whole.totals_us
    total_us = sum(map(totals_us.get, set().union(*members), repeat(0)))
    who = words.numbers(members[0]) if len(uses) == 1 else f"{len(uses):,} groups of {len(members[0]):,}"
    calls = sum(use.calls for use in uses)
    per_step = f"{calls / len(uses) / snapshot.steps:,.1f}".removesuffix(".0") if snapshot.steps else units.UNKNOWN
    size = words.size(nbytes / calls) if (nbytes := sum(use.bytes for use in uses)) else units.UNKNOWN
    comm, peers = (units.share(sum(us), total_us) for us in zip(*((u.comm_us, u.peer_us) for u in uses), strict=True))
    cells = (glyphs.fit(Text(text), room - 1) for text, room in ((label, 14), (who, 22)))
    return Text(f" {next(cells).plain:<14}{next(cells).plain:<22}{per_step:>10}{size:>9}{comm:>7}{peers:>7}")


@once
def heat_map(snapshot: Snapshot, width: int) -> list[Text]:
    """A row for each stage, with a gap between replicas. Where ranks outnumber columns, a cell shows its slowest."""
    if not has_mesh(snapshot):
        return []
    parts = latest_period(snapshot).parts
    shares = {number: part.compute / total for number, part in parts.items() if (total := sum(part))}
    usual = sorted(shares.values())[(len(shares) - 1) // 2] if shares else 0
    inner = sorted((use for use in _used(snapshot) if use.role in ("tensor", "expert")), key=lambda use: -use.nearness)
    stages = snapshot.stages or [list(snapshot.ranks)]
    room, most, digits = max(8, width - 11), max(map(len, stages)), len(str(max(snapshot.ranks)))

    def cell(ranks: list[int], named: bool) -> Text:
        known = [shares[number] / usual for number in ranks if number in shares and usual]
        _, glyph, style = next((each for each in _HEAT if known and max(known) >= each[0]), (0, "?", "dim"))
        return Text(f"{ranks[0]:>{digits}}{glyph * 2} " if named else glyph, style)

    title = Text.assemble((" Compute by stage and replica, compared with the median rank", "bold"))
    for (_, glyph, style), meaning in zip(reversed(_HEAT), ("less", "same", "1.15x", "1.5x"), strict=True):
        title.append_text(Text.assemble(" ", (glyph, style), (meaning, "dim")))
    lines = [glyphs.fit(title, width)]
    for index, ranks in enumerate(stages):
        line = Text(f" stage {index:<3} " if snapshot.stages else " ranks     ")
        if most * 2 <= room:
            replicas = {number: use.group.key for use in inner for number in use.group.members}
            for _, replica in groupby(ranks, key=lambda number: replicas.get(number, -1 - number)):
                line.append_text(Text().join(cell([each], most * (digits + 4) <= room) for each in replica)).append(" ")
        else:
            size = math.ceil(most / room)
            line.append_text(Text().join(cell(ranks[at : at + size], False) for at in range(0, len(ranks), size)))
        lines.append(line)
    return lines
