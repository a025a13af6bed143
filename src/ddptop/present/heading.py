"""The top of every screen: the job in one line, and its worst finding in plain words."""

from rich.text import Text

from ..findings import slowdown, words
from ..findings.diagnose import Diagnosis
from ..findings.finding import Finding
from ..job.once import once
from ..job.periods import Period
from ..job.snapshot import STALE_US, Snapshot
from . import glyphs, units, whole_run
from .notices import blind_spots, pauses
from .periods import shown_period, window
from .wrapping import wrapped

_STAYS_SAID = 3
_STILL_US = 1_500_000


@once
def _facts(diagnosis: Diagnosis) -> list[tuple[float, str]]:
    """Those with the highest number give way first."""
    snapshot = diagnosis.snapshot
    period = shown_period(diagnosis)
    facts: list[tuple[float, str]] = [(3, units.extent(snapshot))] if snapshot.ranks else []
    batches = [rank.batches for rank in snapshot.ranks.values()]
    if any(batches) and None not in batches and snapshot.job.can.see_inside:
        facts.append((0, f"batch {max(filter(None, batches)):,}"))
    elif snapshot.steps:
        facts.append((0, f"step {snapshot.steps:,}"))
    if period.wall_us and not diagnosis.hang and not _is_idle(snapshot):
        if step_us := units.step_us(period, min(snapshot.ranks)):
            facts.append((2, f"{1e6 / step_us:{'.2f' if step_us > 1e5 else ',.0f'}} steps/s"))
        facts += [(2 + at / 2, text) for at, text in enumerate(whole_run.rates(snapshot, period), -1)]
        facts += zip((1.75, 1.25), whole_run.speeds(snapshot, period), strict=False)
        facts.append((4, units.clock(snapshot)))
    if not snapshot.job.can.time_phases:
        facts = [*(fact for fact in facts if fact[0] != 4), (-1, "estimated from outside")]
    if snapshot.attempt:
        facts.append((2, f"attempt {snapshot.attempt}"))
    return facts


def status_line(diagnosis: Diagnosis, mode: Text, width: int) -> Text:
    snapshot, facts = diagnosis.snapshot, list(_facts(diagnosis))
    line = Text.assemble(
        (" ddptop ", "bold reverse"),
        " ",
        glyphs.fit(Text(snapshot.job.id, "bold"), max(12, width // 4)),
        "  ",
        mode,
    )
    while facts and line.cell_len + sum(len(text) + 2 for _, text in facts) > width:
        facts.remove(max(facts))
    return line.append("".join(f"  {text}" for _, text in facts))


def state_label(diagnosis: Diagnosis, mode: str, speed: float = 1) -> Text:
    snapshot = diagnosis.snapshot
    if snapshot.job.can.see_kernels:
        return Text("TRACE", "bold cyan")
    if snapshot.is_over:
        return Text(diagnosis.state.upper().replace("UNKNOWN", "ENDED"), "bold red" if snapshot.exit_code else "bold")
    if mode in ("paused", "playing"):
        label = "PAUSED" if mode == "paused" else f"PLAYING {speed:g}x"
        return Text(f"{label} {units.time_of_day(snapshot.at_us)}", "bold yellow")
    if snapshot.age_us > STALE_US:
        return Text(f"STALE {units.age(snapshot.age_us)}", "bold yellow")
    return Text("HUNG", "bold red") if diagnosis.state == "hung" else Text("LIVE", "bold green")


def badge(finding: Finding) -> Text:
    mark, style = glyphs.SEVERITY[finding.severity]
    label = units.loss(finding) if finding.cost and finding.code != "hang" else finding.code
    return Text(f" {mark} {label}  ", style)


def verdict(diagnosis: Diagnosis, width: int) -> tuple[Text, list[Text], Text | None]:
    """The top panel: its title, its lines, which are never cut, and a note for its corner."""
    if not diagnosis.findings:
        label, style, text = without_findings(diagnosis)
        return Text(label, style), wrapped(text, width), None
    worst, others = diagnosis.findings[0], len(diagnosis.findings) - 1
    mark, style = glyphs.SEVERITY[worst.severity]
    lost = f": {units.loss(worst)}" if worst.cost and worst.code != "hang" else ""
    lines = wrapped(worst.summary, width, style="bold" if worst.reaches("warning") else "")
    lines += wrapped(worst.fix, width, Text(" Fix  ", "bold green"))
    note = Text(worst.name + (f", and {others} more" if others else ""), "dim")
    return Text(f"{mark} {worst.severity.title()}{lost}", style), lines, note


def without_findings(diagnosis: Diagnosis) -> tuple[str, str, str]:
    """A label, its style and a sentence."""
    snapshot = diagnosis.snapshot
    if not snapshot.job.can.see_time:
        text = [*blind_spots(snapshot), "In these dumps, no rank is blocking the others."][0]
    elif not snapshot.ranks:
        text = (
            "No rank was seen."
            if snapshot.ended
            else _starting(snapshot) or "Waiting for the job to import torch and begin."
        )
    elif not snapshot.whole.wall_us and not snapshot.job.can.time_phases:
        text = "No stacks have been taken yet. The figures below come from /proc and NVML."
    elif not snapshot.whole.wall_us:
        text = (
            "The job ran no batch or forward pass."
            if snapshot.ended
            else _starting(snapshot) or "Starting: no batch or forward pass yet."
        )
    elif snapshot.failures:
        text = f"ddptop failed in {next(iter(snapshot.failures))}."
    elif _is_idle(snapshot):
        return "Idle", "bold", f"The job has been waiting for work for {words.duration(_longest_us(snapshot))}."
    elif not slowdown.has_settled(snapshot):
        text = (
            "Too short to judge."
            if snapshot.ended
            else _starting(snapshot) or "Warming up: a verdict needs a few seconds of steps."
        )
    elif blind := blind_spots(snapshot):
        return "? No verdict", "bold yellow", blind[0]
    elif not snapshot.ended and (still_us := _still_us(snapshot)):
        text = next(iter(pauses(snapshot)), f"No rank has made progress for {words.duration(still_us)}.")
    else:
        stalls = (
            f" There {'was' if snapshot.incident_count == 1 else 'were'} "
            f"{words.count(snapshot.incident_count, 'stall')}."
            if snapshot.incident_count
            else ""
        )
        ignored = f" Ignored: {', '.join(one.name for one in diagnosis.ignored)}." if diagnosis.ignored else ""
        text = f"The ranks compute for {_computing(shown_period(diagnosis))} of the time ({window(diagnosis)})."
        return "✔ No findings", "bold green", text + stalls + ignored
    return "No verdict" if snapshot.ended else "No verdict yet", "bold", text


@once
def _is_idle(snapshot: Snapshot) -> bool:
    return not snapshot.ended and bool(snapshot.ranks) and all(rank.idles for rank in snapshot.ranks.values())


def _starting(snapshot: Snapshot) -> str:
    """Where those that have yet to make a step are, the longest stay first."""
    stays = [(rank.now.for_us, rank) for rank in snapshot.ranks.values() if rank.now and not rank.steps]
    stays.sort(key=lambda stay: (stay[1].waiting is not None, -stay[0]))
    said = [
        f"rank {rank.number} has been at {words.place(rank.where)} for {words.duration(for_us)}"
        for for_us, rank in stays
        if rank.where
    ]
    said = (
        said[:_STAYS_SAID] or [text for node in snapshot.nodes.values() if (text := node.notices.get("starting"))][:1]
    )
    return f"Starting: {'; '.join(said).removeprefix('Starting: ').rstrip('.')}." if said else ""


def _longest_us(snapshot: Snapshot) -> int:
    return max((rank.now.for_us for rank in snapshot.ranks.values() if rank.now), default=0)


def _still_us(snapshot: Snapshot) -> int:
    """How long all ranks have stayed where they are, if that is unusual. A hang is called only later."""
    ranks = [(rank.now.for_us, rank.pace) for rank in snapshot.ranks.values() if rank.now]
    still = all(pace.usual_step_us and for_us > max(_STILL_US, pace.slow_us) for for_us, pace in ranks)
    return min(ranks)[0] if ranks and still else 0


def _computing(period: Period) -> str:
    parts = period.parts.values()
    return units.share(sum(part.compute for part in parts), sum(part.total for part in parts))
