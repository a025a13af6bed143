"""Settles what the rules claim, so that each root cause has one finding and no time is counted twice.

Rules never see each other's findings. Each says in the fields of its own what it can explain.
"""

from dataclasses import replace

from ..job.snapshot import Snapshot
from . import slowdown
from .finding import SEVERITIES, Finding
from .thresholds import INFO, MOST

_NEAR_LINES = 3
_ESTIMATE_ERROR = 0.25  # an estimate that comes so near to a measured cost explains all of it
_MOST_OF_THE_GROWTH = 0.5
_ADDITIONS = ("slow-start", "slowing-down", "crash")  # among equals, these only add to the others


def resolved(snapshot: Snapshot, claims: list[Finding]) -> list[Finding]:
    findings = _with_provoked_gc(_with_symptoms_explained(_paid_by_trainers(snapshot, claims)))
    findings = _with_growth_explained(_with_one_end(snapshot, findings))
    return _with_overlap_told(snapshot, _with_order_told(findings))


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(
        findings,
        key=lambda finding: (
            not (finding.ended_job and finding.reaches("warning")),
            finding.code != "hang",
            -SEVERITIES.index(finding.severity),
            finding.code in _ADDITIONS,
            not finding.ranks,  # among equals, what somebody can mend comes first
            -(finding.recent_cost or finding.cost or 0),
        ),
    )


def _without(findings: list[Finding], *gone: Finding) -> list[Finding]:
    return [finding for finding in findings if not any(finding is other for other in gone)]


def _swapped(findings: list[Finding], old: Finding, new: Finding) -> list[Finding]:
    return [new if finding is old else finding for finding in findings]


def _paid_by_trainers(snapshot: Snapshot, claims: list[Finding]) -> list[Finding]:
    """A rank that trains nothing, such as a teacher or an actor, costs only what the trainers wait for it."""
    if not (trainers := {number for number, rank in snapshot.ranks.items() if rank.trains}):
        return claims
    findings = []
    for finding in claims:
        if finding.slows_steps and finding.cost and finding.ranks and trainers.isdisjoint(finding.ranks):
            period = snapshot.whole if finding.recent_cost is None else snapshot.recent
            if (waited := max(period.peer_shares[number] for number in trainers)) < INFO:
                continue
            finding = _less(finding, max(0, (finding.recent_cost or finding.cost) - waited))
        findings.append(finding)
    return findings


def _with_symptoms_explained(findings: list[Finding]) -> list[Finding]:
    for cause in [finding for finding in findings if finding.explains]:
        left = cause.cost  # of its estimate
        for symptom in [
            finding
            for finding in _without(findings, cause)
            if finding.code in cause.explains and {*finding.ranks} & {*cause.ranks} and not _is_apart(cause, finding)
        ]:
            if cause.code == "hang":
                findings = _without(findings, symptom)
            elif _explains_all(cause, left, symptom):
                findings = _swapped(_without(findings, symptom), cause, _with_cost_of(cause, symptom))
                break
            elif left and symptom.cost:
                findings, left = _swapped(findings, symptom, _less(symptom, left)), 0
    return findings


def _is_apart(cause: Finding, symptom: Finding) -> bool:
    """A few ranks are slow at a line of their own, and others have the cause too."""
    is_own = symptom.where not in (None, cause.where) and not symptom.at_a_module
    return cause.within_compute and {*cause.ranks} > {*symptom.ranks} and is_own


def _explains_all(cause: Finding, estimate: float | None, symptom: Finding) -> bool:
    """What other ranks have too cannot be why these are slower than they are."""
    if estimate is None or symptom.cost is None:
        return cause.ranks == symptom.ranks
    return symptom.cost - estimate < max(INFO, _ESTIMATE_ERROR * symptom.cost)


def _with_cost_of(cause: Finding, symptom: Finding) -> Finding:
    """The symptom's is measured, which beats an estimate."""
    if cause.within_compute:
        return cause
    severity = max(cause.severity, symptom.severity, key=SEVERITIES.index)
    return replace(cause, cost=symptom.cost, recent_cost=symptom.recent_cost, severity=severity)


def _less(symptom: Finding, taken: float) -> Finding:
    cost, recent = max(0, (symptom.cost or 0) - taken), symptom.recent_cost and symptom.recent_cost - taken
    severity = min(symptom.severity, slowdown.severity_of(recent or cost), key=SEVERITIES.index)
    return replace(symptom, cost=cost, recent_cost=recent, severity=severity)


def _with_provoked_gc(findings: list[Finding]) -> list[Finding]:
    """Collections that begin at a line which is slow itself are a part of that line's cost."""
    gc = next((finding for finding in findings if finding.provoked), None)
    if gc is None or (at := gc.where) is None:
        return findings
    for own in _without(findings, gc):
        near = own.where and own.where.file == at.file and abs(own.where.line - at.line) <= _NEAR_LINES
        if near and own.code in ("host-pause", "slow-input"):
            cost = min(1.0, (own.cost or 0) + (gc.cost or 0))
            merged = replace(
                own,
                cost=cost,
                severity=max(own.severity, gc.severity, slowdown.severity_of(cost), key=SEVERITIES.index),
                summary=f"{own.summary} This time includes garbage collection triggered by that code.",
                evidence={**own.evidence, "gc_s": gc.evidence["paused_s"]},
            )
            return _swapped(_without(findings, gc), own, merged)
    return findings


def _with_one_end(snapshot: Snapshot, findings: list[Finding]) -> list[Finding]:
    """A job that hung or ran out of something has one cause, however it then died."""
    failure = next((finding for finding in findings if finding.ended_job), None)
    if failure is None:
        return findings
    rest = _without(findings, failure)
    hung = next((finding for finding in rest if finding.code == "hang"), None)
    if hung and (hung.cost or 0) > MOST:  # a collective that the timeout has aborted looks like one long transfer
        rest = [finding for finding in rest if finding.code != "comm-bound"]
    if hung and not _came_first(failure, hung):
        said = ""
        if failure.cause == "timeout":
            said = " The timeout then ended the job."
        elif failure.cause == "cut-short" or (failure.cause == "exception" and {*failure.ranks} & {*hung.ranks}):
            said = f" {failure.summary}"
        return _swapped(rest, hung, replace(hung, summary=hung.summary + said))
    of_gpus = [finding for finding in rest if finding.name.startswith("memory/gpu-")]
    if "allocator" in failure.evidence:  # it says what these foretold
        findings = _without(findings, *(finding for finding in of_gpus if {*finding.ranks} & {*failure.ranks}))
    for lack in (
        finding for finding in _without(rest, *of_gpus) if finding.code == "memory" and finding.cause != "growth"
    ):
        is_unplaced = failure.cause == "exit" and not failure.ranks
        if is_unplaced or (failure.cause == "exception" and {*failure.ranks} & {*lack.ranks}):
            summary, evidence = f"{lack.summary} {failure.summary}", {**lack.evidence, **failure.evidence}
            told = replace(lack, severity="critical", summary=summary, evidence=evidence, ended_job=True)
            return _swapped(rest, lack, told)
    if failure.severity == "info" or failure.cause == "cut-short":
        return findings
    # The pause that ran into the timeout is the same fault, and a job that died young shows no trend.
    young = snapshot.whole.steady_us < slowdown.LIVE_EVIDENCE_US
    late = {*failure.ranks} if failure.cause == "timeout" else set()
    priced = (
        finding for finding in rest if finding.cost is not None and finding.code not in ("hang", "duplicate-data")
    )
    moot = [finding for finding in priced if young or late & {*finding.ranks}]
    return _without(findings, *moot, *([hung] if hung and snapshot.ended else []))


def _came_first(one: Finding, other: Finding) -> bool:
    return one.onset_us is not None and other.onset_us is not None and one.onset_us <= other.onset_us


def _with_growth_explained(findings: list[Finding]) -> list[Finding]:
    """Where other warnings have most of the time that is lost, that steps have grown only says since when."""
    claimed = sum(finding.cost or 0 for finding in findings if finding.slows_steps and finding.reaches("warning"))
    return [
        replace(finding, severity="info")
        if finding.code == "slowing-down" and claimed > _MOST_OF_THE_GROWTH * (finding.cost or 0)
        else finding
        for finding in findings
    ]


def _with_order_told(findings: list[Finding]) -> list[Finding]:
    first = next((finding for finding in findings if finding.sets_the_pace), None)
    told = "Fix the slow input first: otherwise the time saved here is lost again in waiting for data."
    return [
        replace(finding, fix=f"{finding.fix} {told}")
        if first and finding.cost and finding.code in ("host-pause", "slow-compute", "comm-bound")
        else finding
        for finding in findings
    ]


def _with_overlap_told(snapshot: Snapshot, findings: list[Finding]) -> list[Finding]:
    faults = [
        finding
        for finding in findings
        if finding.slows_steps and finding.cost and finding.ranks and finding.code != "hang"
    ]
    for finding in faults if snapshot.whole.shared and len(faults) > 1 else ():
        told = f"{finding.fix} This overlaps with another problem. You gain most of the time only when both are fixed."
        findings = _swapped(findings, finding, replace(finding, fix=told))
    return findings
