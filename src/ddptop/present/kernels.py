"""The Kernels view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from ..wire import codes
from ..wire.profiles import Collective, Profile, Ranking, match_collectives
from ..wire.text import printable
from . import glyphs

_MAX_DEVICES = 16
_MAX_COLLECTIVES = 200
_SIDE_BY_SIDE_WIDTH = 130


@dataclass
class CollectiveRow:
    """One collective, over the loaded ranks that recorded it."""

    op: str
    nbytes: int | None
    group: str | None
    group_size: int | None
    step: int | None
    duration_us: dict[int, float]  # by rank
    exposed_us: dict[int, float]
    transfer_us: float | None = None  # the shortest duration, which holds no waiting
    bandwidth_gb_s: float | None = None  # size over transfer time
    last_rank: int | None = None


def collective_rows(profiles: Sequence[Profile], rank: int | None = None) -> list[CollectiveRow]:
    """The collectives in each rank's latest profile, or only those of `rank`, in its order."""
    by_rank = {number: profile.collectives for number, profile in _latest(profiles).items()}
    matches = {visit: match for match in match_collectives(by_rank) for visit in match.items()}
    rows = []
    for number in sorted(by_rank) if rank is None else by_rank.keys() & {rank}:
        for index, collective in enumerate(by_rank[number]):
            match = matches.get((number, index), {number: index})
            if rank is not None or number == next(iter(match)):
                rows.append(_row(collective, {peer: by_rank[peer][at] for peer, at in match.items()}))
    return rows


def kernel_lines(profiles: Sequence[Profile], rank: int, width: int, ascii_only: bool = False) -> list[Text]:
    """A digest that fits a small screen, then the longer lists. No line is wider than `width`."""
    profile = _latest(profiles).get(rank)
    if profile is None:
        lines = [Text(f"No torch.profiler window of rank {rank}. On a live job, p records one.")]
    else:
        lines = _view(profile, collective_rows(profiles, rank), max(width, 40))
    for line in lines:
        line.rstrip()
        line.truncate(max(width, 1), overflow="ellipsis")
        if ascii_only:
            line.plain = line.plain.translate(glyphs.TO_ASCII).encode("ascii", "replace").decode()
    return lines


def _latest(profiles: Sequence[Profile]) -> dict[int, Profile]:
    return {profile.rank: profile for profile in profiles}


def _row(collective: Collective, visits: dict[int, Collective]) -> CollectiveRow:
    durations = {rank: visit.duration_us for rank, visit in visits.items()}
    exposed = {rank: visit.exposed_us for rank, visit in visits.items()}
    row = CollectiveRow(
        collective.op, collective.nbytes, collective.group, collective.group_size, collective.step,
        durations, exposed,
    )  # fmt: skip
    if len(visits) > 1:
        row.transfer_us = min(durations.values())
        shortest = [rank for rank, us in durations.items() if us == row.transfer_us]
        row.last_rank = shortest[0] if len(shortest) == 1 else None
        if row.nbytes and row.transfer_us:
            row.bandwidth_gb_s = row.nbytes / row.transfer_us / 1000
    return row


def _view(profile: Profile, rows: list[CollectiveRow], width: int) -> list[Text]:
    blank = Text()
    idle = ("GPU idle while the host was in", profile.idle_by_label)
    kernels, operators = ("Kernels", profile.kernels), ("Operators, by self time", profile.operators)
    longest = sorted(rows, key=lambda row: -row.duration_us[profile.rank])
    lines = [
        _heading(profile),
        *(_gpu_time(profile, width) if profile.devices else _host_time(profile, width)),
    ]
    if not profile.devices:
        lines += [blank, *_ranking(*operators, width, 8 if rows else _MAX_COLLECTIVES)]
    elif width >= _SIDE_BY_SIDE_WIDTH:
        half = (width - 3) // 2
        lines += [blank, *_beside(_ranking(*idle, half, 7), _ranking(*kernels, half, 7), half)]
    else:
        lines += [blank, *_ranking(*idle, width, 3), blank, *_ranking(*kernels, width, 3)]
    if rows:
        title = f"Longest of first {len(rows)}" if profile.collectives_left_off else "Longest collectives"
        lines += [blank, *_collectives(profile, title, longest[:4], width)]
    if profile.devices:
        for title, ranking in (operators, kernels, idle):
            if ranking.top:
                lines += [blank, *_ranking(title, ranking, width, len(ranking.top))]
    elif rows and len(profile.operators.top) > 8:
        lines += [blank, *_ranking(*operators, width, len(profile.operators.top))]
    if len(rows) > 4:
        lines += [blank, *_ranking("Collectives by kind", profile.collective_totals, width, len(codes.OPS))]
        lines += [blank, *_collectives(profile, "Collectives in order", rows[:_MAX_COLLECTIVES], width)]
        if left_off := profile.collectives_left_off + max(0, len(rows) - _MAX_COLLECTIVES):
            lines.append(Text(f"and {left_off:,} later ones, which the totals include", "dim"))
    return [line.copy() for line in lines]


def _heading(profile: Profile) -> Text:
    facts = [f"{profile.steps:,} step{'s' * (profile.steps != 1)}" if profile.steps else "steps -"]
    if profile.windows > 1:
        facts.append(f"{profile.windows} windows")
    facts.append(profile.devices[0].name if profile.devices else "no GPU data: host times")
    return Text.assemble(
        (f"Rank {profile.rank}", "bold"),
        printable("".join(f"   {fact}" for fact in facts if fact)),
        (f"   {printable(profile.file)}", "dim"),
    )


def _gpu_time(profile: Profile, width: int) -> list[Text]:
    bar_width = max(width - 56, 8)
    header = Text(f"GPU {'SPAN':>8} {'':{bar_width}}", "bold")
    for part, title in (
        (glyphs.COMPUTE, "COMPUTE"),
        (glyphs.COMM, "COMM"),
        (glyphs.COPY, "COPY"),
        (glyphs.HOST, "IDLE"),
    ):
        header.append_text(Text.assemble("  ", (part.glyph, part.style), title))
    lines = [header.append("  OVERLAPPED")]
    for gpu in profile.devices[:_MAX_DEVICES]:
        parts = [
            (glyphs.COMPUTE, gpu.compute_us),
            (glyphs.COMM, gpu.exposed_comm_us),
            (glyphs.COPY, gpu.copy_us),
        ]
        parts.append((glyphs.HOST, gpu.idle_us))
        shares = "".join(
            f"{_share(us, gpu.span_us):>{column}}" for (_, us), column in zip(parts, (10, 7, 7, 7), strict=True)
        )
        overlap = f"{_share(gpu.overlapped_comm_us, gpu.comm_us)} of comm" if gpu.comm_us else "-"
        lines.append(
            Text.assemble(
                f"{gpu.device:>3} {_time(gpu.span_us):>8} ",
                _bar(parts, bar_width),
                f"{shares}{overlap.replace('100% of comm', 'all comm'):>12}",
            )
        )
    if len(profile.devices) > _MAX_DEVICES:
        lines.append(Text(f"and {len(profile.devices) - _MAX_DEVICES} more GPUs", "dim"))
    by_name: dict[str, float] = {}
    for name, us in zip(codes.PHASE_NAMES, profile.idle_by_phase_us, strict=False):
        by_name[name] = by_name.get(name, 0.0) + us
    if idle_us := sum(by_name.values()):
        ordered = sorted(by_name.items(), key=lambda item: -item[1])
        causes = ", ".join(f"{_share(us, idle_us)} {name}" for name, us in ordered if us >= idle_us / 100)
        subject = "Idle" if len(profile.devices) == 1 else "All GPUs idle"
        lines.append(Text(f"{subject} for {_time(idle_us)}: {causes}"))
    return lines


def _host_time(profile: Profile, width: int) -> list[Text]:
    total_us = sum(profile.phases_us)
    if not total_us:
        return [Text("No operators were recorded either. Was the profiler active during a step?")]
    by_phase = dict(enumerate(profile.phases_us))
    kinds = [
        (glyphs.COMPUTE, "compute", codes.COMPUTE_PHASES),
        (glyphs.COMM, "in collectives", (codes.BLOCKED,)),
        (glyphs.DATA, "data", codes.DATA_PHASES),
        (glyphs.HOST, "host", codes.HOST_PHASES + codes.DATA_PARALLEL_PHASES),
    ]
    parts = [(part, sum(by_phase.get(phase, 0.0) for phase in phases)) for part, _, phases in kinds]
    legend = Text(" " * 9)
    for (part, us), (_, title, _) in zip(parts, kinds, strict=True):
        legend.append(part.glyph, part.style).append(f" {title} {_share(us, total_us)}   ")
    return [Text.assemble(f"{_time(total_us):>8} ", _bar(parts, width - 9)), legend]


def _ranking(title: str, ranking: Ranking, width: int, count: int) -> list[Text]:
    total_us, name_width = ranking.total_us, width - 24
    lines = [Text(f"{_fit(title, name_width)} {'TIME':>8} {'SHARE':>5} {'COUNT':>8}", "bold")]
    for entry in ranking.top[:count]:
        figures = f"{_time(entry.us):>8} {_share(entry.us, total_us):>5} {entry.count:>8,}"
        lines.append(Text(f"{_fit(' ' + (entry.name or '-'), name_width)} {figures}"))
    if not ranking.top:
        lines.append(Text(" -"))
    elif count >= len(ranking.top) and ranking.left_off:
        figures = f"{_time(ranking.left_off_us):>8} {_share(ranking.left_off_us, total_us):>5}"
        lines.append(Text(f"{_fit(f' and {ranking.left_off:,} more', name_width)} {figures}", "dim"))
    return lines


def _collectives(profile: Profile, title: str, rows: Sequence[CollectiveRow], width: int) -> list[Text]:
    roomy = width >= 110
    bar_width = min(width - (87 if roomy else 72), 60)

    def cells(name: str, size: str, time: str, exposed: str, speed: str, last: str, more: str) -> str:
        return f"{_fit(name, 21)} {size:>8} {time:>8} {exposed:>8} {speed:>8} {last:>12} " + more * roomy

    more = f"{'GROUP':>7} {'STEP':>6} "
    header = Text(cells(title, "SIZE", "TIME", "EXPOSED", "GB/s", "LAST ARRIVAL", more), "bold")
    if bar_width >= 7 and any(row.transfer_us is not None for row in rows):
        header.append(glyphs.PEERS.glyph, glyphs.PEERS.style).append(" peers")
        if bar_width >= 18:
            header.append(f" {glyphs.COMM.glyph}", glyphs.COMM.style).append(" transfer")
    lines = [header]
    longest_us = max(row.duration_us[profile.rank] for row in rows)
    for row in rows:
        own_us = row.duration_us[profile.rank]
        if row.bandwidth_gb_s is not None:
            speed = _significant(row.bandwidth_gb_s)
        else:  # one rank's time includes its wait for the others
            speed = f"≥{_significant(row.nbytes / own_us / 1000)}" if row.nbytes and own_us else "-"
        last = "-" if row.last_rank is None else f"rank {row.last_rank}"
        more = f"{printable(row.group or '-')[:7]:>7} {'-' if row.step is None else row.step:>6} "
        exposed = _time(row.exposed_us[profile.rank])
        line = Text(cells(f" {row.op or '-'}", _size(row.nbytes), _time(own_us), exposed, speed, last, more))
        if bar_width >= 4 and longest_us:
            transfer_us = own_us if row.transfer_us is None else row.transfer_us
            parts = [(glyphs.PEERS, own_us - transfer_us), (glyphs.COMM, transfer_us)]
            line.append_text(_bar(parts, round(bar_width * own_us / longest_us)))
        lines.append(line)
    return lines


def _beside(left: Sequence[Text], right: Sequence[Text], left_width: int) -> list[Text]:
    return [
        Text.assemble(first, " " * (left_width + 3 - first.cell_len), second)
        for first, second in zip_longest(left, right, fillvalue=Text())
    ]


def _bar(parts: Sequence[tuple[glyphs.Part, float]], width: int) -> Text:
    return glyphs.bar([us for _, us in parts], width, [part for part, _ in parts])


def _fit(text: str, width: int) -> str:
    text = printable(text)
    return set_cell_size(text, width) if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def _significant(value: float) -> str:
    if value >= 99.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 9.995 else f"{value:.2f}" if value >= 0.01 else f"{value:.4f}"


def _time(us: float) -> str:
    if us < 999.5:
        return f"{us:.1f} µs" if 0 < us < 9.95 else f"{us:.0f} µs"
    return f"{_significant(us / 1e3)} ms" if us < 999_500 else f"{_significant(us / 1e6)} s"


def _size(nbytes: int | None) -> str:
    if nbytes is None:
        return "-"
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale * 0.9995:
            return f"{_significant(nbytes / scale)} {unit}"
    return f"{nbytes} B"


def _share(part_us: float, whole_us: float) -> str:
    if whole_us <= 0:
        return "-"
    return "<1%" if 0 < part_us < whole_us / 200 else f"{part_us / whole_us:.0%}"
