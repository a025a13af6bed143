"""Runs every rule over a snapshot."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType

from ..job.snapshot import STALE_US, Snapshot
from ..job.state import HangSnapshot
from ..wire.debug import Contained
from ..wire.samples import WallTime
from . import resolver, slowdown, top_rows, unexplained
from .finding import Finding
from .rules import (
    comm_bound,
    crash,
    data_parallel,
    debug_mode,
    duplicate_data,
    evaluation,
    first_batch,
    gpu_imbalance,
    gpu_memory,
    hang,
    host_pause,
    idle_gpu,
    inefficient,
    leaks,
    memory,
    open_files,
    pipeline,
    repeated_order,
    shared_gpu,
    slow_compute,
    slow_input,
    slow_start,
    slowing_down,
    suspended_node,
    throttled_gpu,
    unsynced_gradients,
)
from .thresholds import INFO, NOTABLE
from .wall_time import wall_time

_FAULTS = (
    crash,
    hang,
    slow_start,
    first_batch,
    duplicate_data,
    repeated_order,
    unsynced_gradients,
    debug_mode,
    memory,
    gpu_memory,
    leaks,
    open_files,
    shared_gpu,
)
_SLOWDOWNS = (
    slow_input,
    slow_compute,
    pipeline,
    host_pause,
    suspended_node,
    comm_bound,
    data_parallel,
    gpu_imbalance,
    idle_gpu,
    inefficient,
    throttled_gpu,
    slowing_down,
    evaluation,
)
# Whatever these find in a whole job, they find on one of its nodes too.
_LOCAL = (repeated_order, unsynced_gradients, debug_mode, memory, gpu_memory, leaks, open_files, throttled_gpu)


@dataclass(frozen=True)
class Diagnosis:
    snapshot: Snapshot
    findings: list[Finding]  # the worst first
    ignored: list[Finding] = field(default_factory=list)  # by --ignore
    claims: frozenset[str] = frozenset()  # the local rules that have found anything, before the resolver

    @cached_property
    def wall_time(self) -> WallTime | None:
        return wall_time(self.snapshot, hung=self.hang is not None)

    @property
    def hang(self) -> HangSnapshot | None:
        """If the job hangs, or ended in a hang."""
        is_hung = any(finding.code == "hang" or finding.cause == "timeout" for finding in self.findings + self.ignored)
        return self.snapshot.hang_snapshot if is_hung else None

    @cached_property
    def state(self) -> str:
        snapshot = self.snapshot
        if snapshot.is_over:
            return "unknown" if snapshot.exit_code is None else "failed" if snapshot.exit_code else "finished"
        if any(finding.code == "hang" for finding in self.findings + self.ignored):
            return "hung"
        if snapshot.cut_short and any(rank.now for rank in snapshot.ranks.values()):
            return "unknown"
        if any(finding.ended_job for finding in self.findings) and not any(
            rank.now for rank in snapshot.ranks.values()
        ):
            return "failed"  # and its launcher goes on, to start it again
        if snapshot.age_us > STALE_US:
            return "unknown"
        return "running" if snapshot.whole.wall_us else "unknown" if not snapshot.job.can.time_phases else "starting"


def diagnose(snapshot: Snapshot) -> Diagnosis:
    rules = _FAULTS + _slowdowns(snapshot) if slowdown.has_settled(snapshot) else _FAULTS
    failures = dict(snapshot.failures)
    if snapshot.claims is not None:
        rules = tuple(rule for rule in rules if rule not in _LOCAL or _name_of(rule) in snapshot.claims)
    found = {rule: _checked(snapshot, (rule,), failures) for rule in rules}
    claims = frozenset(_name_of(rule) for rule in _LOCAL if found.get(rule))
    findings = resolver.resolved(snapshot, [finding for own in found.values() for finding in own])
    with Contained(failures, "the rule unexplained"):
        findings += unexplained.check(snapshot, findings) if slowdown.has_settled(snapshot) and not failures else ()
    with Contained(failures, "ranking what is inside"):
        findings = [top_rows.with_top_rows(snapshot, finding) for finding in findings]
    snapshot = replace(snapshot, failures=failures) if failures else snapshot
    return ignoring(Diagnosis(snapshot, resolver.worst_first(findings), claims=claims), snapshot.job.ignored)


def ignoring(diagnosis: Diagnosis, names: Collection[str]) -> Diagnosis:
    """Each name is a code, or a code and a cause."""
    if not (ignored := [finding for finding in diagnosis.findings if finding.code in names or finding.name in names]):
        return diagnosis
    kept = [finding for finding in diagnosis.findings if not any(finding is other for other in ignored)]
    return replace(diagnosis, findings=kept, ignored=diagnosis.ignored + ignored)


def _checked(snapshot: Snapshot, rules: tuple[ModuleType, ...], failures: dict[str, str]) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        with Contained(failures, f"the rule {_name_of(rule)}"):
            findings += rule.check(snapshot)
    return findings


def _name_of(rule: ModuleType) -> str:
    return rule.__name__.rpartition(".")[2].replace("_", "-")


def suspects(diagnosis: Diagnosis) -> dict[tuple[int, int, int], bool]:
    """The processes whose stacks are worth sampling, and whether for a warning.

    A hint is enough for this, so that a short job's lines are known by the time its findings are.
    """
    snapshot, findings = diagnosis.snapshot, diagnosis.findings
    if not slowdown.has_settled(snapshot):
        findings = _checked(snapshot, _slowdowns(snapshot), {})
    return {
        suspect: finding.reaches("warning")
        for finding in reversed(findings)
        if finding.where is None or finding.reaches("warning")
        if (finding.recent_cost or finding.cost or 1) > (INFO if finding.name == "host-pause/code" else NOTABLE)
        for suspect in finding.suspects
    }


def _slowdowns(snapshot: Snapshot) -> tuple[ModuleType, ...]:
    """In a stack, a wait for the GPU looks like a pause on the host, and a wait for peers like backward."""
    return (slow_input, throttled_gpu) if not snapshot.job.can.time_phases else _SLOWDOWNS
