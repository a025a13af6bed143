"""What a rule says."""

from dataclasses import dataclass, field
from typing import Literal

from ..wire.samples import Frame

Severity = Literal["info", "warning", "critical"]
SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
CODES = (
    "comm-bound", "crash", "data-parallel", "debug-mode", "duplicate-data", "evaluation", "hang", "host-pause",
    "idle-gpu", "inefficient", "memory", "pipeline-bubble", "repeated-order", "shared-gpu", "slow-compute",
    "slow-input", "slow-start", "slowing-down", "throttled-gpu", "unexplained", "unsynced-gradients",
)  # fmt: skip
LOCAL_CODES = ("crash", "hang")  # of which a node may know better than rank 0's does


@dataclass(frozen=True)
class Finding:
    code: str
    cause: str | None
    severity: Severity
    summary: str
    fix: str
    ranks: list[int] = field(default_factory=list)  # culprits, never victims
    workers: list[int] = field(default_factory=list)
    cost: float | None = None
    where: Frame | None = None
    evidence: dict[str, object] = field(default_factory=dict)
    recent_cost: float | None = None  # where the last minute is clearly worse than the whole run
    # The processes whose stacks would give it a line: rank, loader and worker, with -1 for the rank itself.
    suspects: list[tuple[int, int, int]] = field(default_factory=list)
    loader: int | None = None  # that it is about
    # For the resolver.
    explains: tuple[str, ...] = ()  # codes of the symptoms that it can cause; its cost is then an estimate, or None
    ended_job: bool = False
    onset_us: int | None = None  # of a crash or a hang: when it was first certain
    sets_the_pace: bool = False  # workers that never rest, so time that is saved elsewhere goes into waiting for them
    within_compute: bool = False  # its cost is its own, and is of time in forward, backward or the optimizer
    at_a_module: bool = False  # its line stands for a whole module, which may hold another finding's line
    provoked: bool = False  # garbage collection, by its line

    @property
    def name(self) -> str:
        return f"{self.code}/{self.cause}" if self.cause else self.code

    @property
    def slows_steps(self) -> bool:
        """The others' costs are of other time, or of time that one of these has too."""
        return self.code not in ("duplicate-data", "slow-start", "slowing-down")

    def reaches(self, severity: Severity) -> bool:
        return SEVERITIES.index(self.severity) >= SEVERITIES.index(severity)
