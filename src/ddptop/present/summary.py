"""The report as plain text, for logs and terminals alike."""

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..findings.finding import Finding
from ..job import incidents
from ..job.periods import Period
from ..job.snapshot import Snapshot
from . import evidence, periods, units, whole_run
from .chains import chains
from .groups_view import group_table, has_mesh
from .notices import blind_spots, notices_of

_MAX_ROWS = 16
_LEAST_WIDTH, _WIDTH = 60, 100


def summary(diagnosis: Diagnosis, notices: Sequence[str] = (), brief: bool = False) -> str:
    snapshot = diagnosis.snapshot
    lines = [title(diagnosis)]
    failures = [finding for finding in diagnosis.findings[:1] if finding.code == "crash" and finding.reaches("warning")]
    for finding in failures:
        lines += ["", *_finding(finding, brief)]
    if snapshot.whole.wall_us:
        lines += ["", *rank_table(diagnosis)]
    if said_of_life := whole_run.sentences(diagnosis):
        lines += ["", *(line for label, text in said_of_life for line in _wrap(text, f"  {label + ':':<12}"))]
    if attempts := whole_run.attempt_lines(diagnosis):
        lines += ["", *(f"  {line}" for line in attempts)]
    if not brief and (plot := whole_run.step_plot(snapshot, _width())):
        lines.append(f"  {'Step time:':<12}{plot.plain.removeprefix(' whole run ')}")
    if snapshot.whole.wall_us and has_mesh(snapshot):
        table = [f" {line.plain}" for line in group_table(snapshot, each=False)]
        lines += ["", *table, *(f"  Waits: {chain}" for chain in chains(diagnosis)[:4])]
    for finding in diagnosis.findings[len(failures) :]:
        lines += ["", *_finding(finding, brief)]
    if (snapshot.whole.wall_us or not snapshot.job.can.see_time) and not diagnosis.findings:
        lines += [
            "",
            f"No verdict: {blind[0]}"
            if (blind := blind_spots(snapshot))
            else "No other findings."
            if diagnosis.ignored
            else "No findings.",
        ]
    lines += ["", *(f"Ignored: {one_line(finding)}" for finding in diagnosis.ignored)] if diagnosis.ignored else []
    if groups := incidents.grouped(snapshot.incidents):
        lines += [
            "",
            "Stalls:",
            *(f"  {describe_incidents(group)}" for group in groups[: 3 if brief else 10]),
        ]
    said = [each for each in notices_of(snapshot, notices) if not (brief and each.startswith("No GPU readings: no"))]
    if said:
        lines += ["", *(line for each in said for line in _wrap(each, "Note: "))]
    return "\n".join(lines)


def of_a_cell(diagnosis: Diagnosis) -> str:
    """A notebook's cell has no start-up or end of its own."""
    snapshot = diagnosis.snapshot
    lines = [f"ddptop: {words.count(snapshot.steps, 'step')} in {words.duration(snapshot.whole.wall_us)}"]
    lines += ["", *rank_table(diagnosis), ""]
    for label, text in whole_run.sentences(diagnosis):
        lines += _wrap(text, f"  {label + ':':<12}") if label not in ("Wall time", "Start-up") else []
    for finding in diagnosis.findings:
        lines += ["", *_finding(finding, brief=True)]
    return "\n".join(lines if diagnosis.findings else [*lines, "", "No findings."])


def closing(diagnosis: Diagnosis, notices: Sequence[str], shared_folder: str | None = None) -> str:
    """Every node or task of a job prints this, so those without rank 0 keep to a line unless something is wrong.

    `shared_folder` is given if another node leads. This one then reports only a culprit of its own.
    """
    snapshot = diagnosis.snapshot
    warnings = [finding for finding in diagnosis.findings if finding.reaches("warning")]
    if not (notices or snapshot.exit_code or warnings) and 0 in snapshot.unseen:
        return title(diagnosis)
    if shared_folder and not notices and not any(finding.ranks for finding in warnings):
        return f"{title(diagnosis)}\n  This is one node. For the whole job: ddptop report {shared_folder}"
    return summary(diagnosis, notices, brief=True)


def one_line(finding: Finding) -> str:
    lost = f" ({units.loss(finding)})" if finding.cost and finding.code != "hang" else ""
    return f"{finding.severity} {finding.name}{lost}: {finding.summary} Fix: {finding.fix}"


def describe_incidents(group: incidents.IncidentGroup) -> str:
    ranks = {incident.rank for incident in group.members if incident.rank is not None}
    longest = max(group.members, key=lambda incident: incident.for_us)
    return (
        f"{words.count(len(group.members), f'{group.kind} stall')}{f' on {words.ranks(ranks)}' if ranks else ''}"
        f"{words.at(group.where)}, {words.duration(group.total_us)} in all; "
        f"the longest {words.duration(longest.for_us)}{f' at step {longest.step:,}' if longest.step else ''}"
        f"{f', while it was {words.signs_of_life(longest.signs)}' if longest.signs else ''}"
    )


def title(diagnosis: Diagnosis) -> str:
    snapshot = diagnosis.snapshot
    facts = [units.ending(snapshot) or diagnosis.state]
    if snapshot.job.can.see_kernels:
        facts = ["trace"]
    if snapshot.attempt:
        facts.append(f"attempt {snapshot.attempt}")
    if snapshot.ranks:
        facts.append(units.extent(snapshot))
    if snapshot.whole.wall_us:
        took = words.duration(max(parts.total for parts in snapshot.whole.parts.values()))
        facts.append(f"{words.count(snapshot.steps, 'step')} in {took}" if snapshot.steps else took)
        facts.append(units.clock(snapshot))
    return f"{snapshot.job.id}: {', '.join(facts)}"


def shown_ranks(diagnosis: Diagnosis) -> list[int]:
    """The ranks that findings name, then their other culprits, and as many more as a table has room for."""
    said = " ".join(f"{finding.summary} {finding.fix}" for finding in diagnosis.findings)
    named = {int(number) for number in re.findall(r"\b[Rr]anks? (\d+)", said)}
    named |= {number for finding in diagnosis.findings if len(finding.ranks) <= 8 for number in finding.ranks}
    culprits = {number for finding in diagnosis.findings for number in finding.ranks}
    order = sorted(diagnosis.snapshot.ranks, key=lambda number: (number not in named, number not in culprits))
    return sorted(order[:_MAX_ROWS])


def rank_table(diagnosis: Diagnosis) -> Iterator[str]:
    snapshot, shown, period = diagnosis.snapshot, shown_ranks(diagnosis), periods.whole_period(diagnosis)
    if diagnosis.hang:
        yield "  Before the hang:"
    yield "  RANK    STEPS  ms/step  compute  comm  data  peers  host  OTHERS WAITED"
    for number in shown:
        yield _row(snapshot, period, number, diagnosis.hang is not None)
    if len(shown) < len(snapshot.ranks):
        yield f"  and {len(snapshot.ranks) - len(shown):,} more ranks, which --json has"


def _row(snapshot: Snapshot, period: Period, number: int, is_hung: bool) -> str:
    """The waiting that a rank has caused includes a hang, which the period leaves out."""
    parts, tally = period.parts[number], snapshot.whole.tallies[number]
    shares = "".join(
        f"{units.share(us, parts.total):>{width}}" for us, width in zip(parts, (9, 6, 6, 7, 6), strict=True)
    )
    steps = units.number(snapshot.ranks[number].steps or None)
    caused = words.duration(tally.caused_us) if tally.caused_us and not is_hung else units.UNKNOWN
    return f"  {number:>4} {steps:>8} {units.step_ms(period, number):>8}{shares}  {caused:>13}"


def _finding(finding: Finding, brief: bool) -> Iterator[str]:
    yield f"{finding.severity.upper()} {finding.name}" + (f": {units.loss(finding)}" if finding.cost else "")
    yield from _wrap(finding.summary, "  ")
    if where := finding.where:
        yield f"  Where: {where.file}:{where.line} in {where.function}"
        if where.source:
            yield f"         {where.source}"
    yield from _wrap(finding.fix, "  Fix:   ")
    for row in (row for row in evidence.rows(finding) if not brief or row.key == "victims"):
        yield from _wrap(row.text, f"    {row.label}: " if row.label else "      ")


def _width() -> int:
    return max(_LEAST_WIDTH, min(_WIDTH, shutil.get_terminal_size((_WIDTH, 0)).columns))


def _wrap(text: str, lead: str) -> list[str]:
    return textwrap.wrap(
        text,
        _width(),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
        break_long_words=False,
    )
