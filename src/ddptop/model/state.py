"""All that the model remembers. It is bounded, and a recording's summaries are this, encoded.

So these classes are part of the recording format: they grow by fields with defaults, and that is all.
"""

from __future__ import annotations

from msgspec import Struct, field

from ..wire.profiles import Profile
from ..wire.samples import (
    End,
    Frame,
    GpuFacts,
    GpuFault,
    GpuReading,
    HostReading,
    JobFacts,
    Now,
    RankFacts,
    SlowFetch,
    Stack,
    StreamView,
    Sync,
    Usage,
    WorkerRow,
)
from .tally import Tally, by_cause


class Stretch(Struct, omit_defaults=True, gc=False):
    """A rank's time since it last left a collective together with its peers."""

    lost_us: list[int] = field(default_factory=by_cause)
    busy_us: int = 0
    compute_us: int = 0
    batches: int = 0
    items: int = 0
    unsteady: bool = False  # in warm-up, profiled, or merged
    has_incident: bool = False


class Leg(Struct, omit_defaults=True, gc=False):
    """One rank's way to a collective, kept until the other ranks' are known."""

    sync: Sync
    blocked_us: int
    end_us: int
    stretch: Stretch
    anchor: tuple[int, int, int] | None = None  # a collective left together, and the time from it to here
    work: int = 0  # the rank's `work` count, negated if this span held none
    extra: bool = False
    wait_us: int | None = None  # of the time blocked, once that is settled
    culprit: int | None = None
    step: int | None = None  # the rank's, which may have gone on by the time its peers are heard from


class Tail(Struct, omit_defaults=True, gc=False):
    """What a rank's tally has gained since its last work, besides time."""

    lost_us: list[int] = field(default_factory=by_cause)
    events: list[int] = field(default_factory=by_cause)
    caused_us: int = 0
    stalls: int = 0  # incidents in its name
    slow_transfers: int = 0  # and in nobody's, to which it came last


class Seen(Struct, omit_defaults=True, gc=False):
    stack: Stack
    at_us: int
    stall_us: int | None = None  # when the stall that it shows began
    count: int = 1  # times in a row


class LineCounts(Struct, omit_defaults=True, gc=False):
    loader: int
    worker: int
    samples: int = 0
    counts: list[tuple[int, Frame, int]] = []


class LoaderState(Struct, omit_defaults=True, gc=False):
    workers: list[WorkerRow] = []
    at_us: int = 0
    next_worker: int | None = None
    slow: list[SlowFetch] = []
    mount: str | None = None
    started: bool = False  # it has given a batch
    held_share: float = 0  # of the rank's waits for data, held as costs are


class StreamHabits(Struct, omit_defaults=True, gc=False, frozen=True):
    """The shares of a `StreamView`, averaged over about the last 30 ticks in which the rank trained."""

    ahead: float = 0
    launch_gaps: float = 0
    hidden_data_wait: float = 0
    ticks: int = 0


class RankState(Struct, omit_defaults=True, gc=False):
    facts: RankFacts
    node: str
    at_us: int = 0
    steps: int = 0
    batches: int = 0
    now: Now | None = None
    usage: Usage | None = None
    allocator_mb: list[tuple[int, int]] = []
    stream: StreamView | None = None
    habits: StreamHabits | None = None
    loaders: dict[int, LoaderState] = {}

    tally: Tally = field(default_factory=Tally)
    marks: list[Tally] = []  # earlier readings of it, oldest first
    warm_up_us: int | None = None  # None while it lasts
    work: int = 0  # spans that held a batch or compute
    tail_us: tuple[int, int, int] = (0, 0, 0)  # comm, peer wait and host since the last of those
    tail: Tail | None = None
    reading: int = -1  # the loader whose pass it is in
    step_us: int = 0
    recent_steps_us: list[int] = []
    usual_step_us: int | None = None

    stretch: Stretch = field(default_factory=Stretch)
    anchor: tuple[int, int, int] | None = None  # group, seq, and the rank's total time as it left
    gradient_bytes: int | None = None  # of the last gradient sync, if no optimizer has run since
    entered: dict[int, int] = {}  # the highest seq, by group
    last_op: str = ""  # of the latest collective that it got through
    turns: set[tuple[str, str, int]] = set()  # each op, with each op and size that has followed it
    flight: list[Sync] = []
    flight_called_at: Frame | None = None
    waiting: Sync | None = None
    waits_for: list[int] = []
    left_behind: Sync | None = None
    held_up: tuple[int, int, int] | None = None  # in its last collective: group, by which rank, how long

    stacks: list[Seen] = []
    moved_us: dict[int, int] = {}  # when it (-1) or a worker was last seen to move inside a stall
    lines: list[LineCounts] = []
    memory_mb: list[list[tuple[int, int]]] = []  # a fine and a coarse series of time and size
    profile: Profile | None = None
    history: str = ""  # for each recent beat, the digit of the part that marked it
    parts_us: tuple[int, ...] = ()  # as of the latest beat


class GpuState(Struct, omit_defaults=True, gc=False):
    facts: GpuFacts
    reading: GpuReading | None = None
    at_us: int = 0
    while_waiting: GpuReading | None = None  # the latest that was taken while its rank waited for a peer
    faults: list[tuple[int, GpuFault]] = []  # the latest of each kind, with its time
    # The rest counts readings taken while the job trained.
    readings: int = 0
    rated: int = 0  # those with a utilisation
    utilization_pct: int = 0
    utilization_squares: int = 0
    unrated: tuple[int, int, int] = (0, 0, 0)  # for those three, once it is known not to be tear-down
    thermal: int = 0
    hardware: int = 0
    slowed_mhz: int = 0
    crowded: int = 0  # with a foreign process
    foreign: str | None = None


class NodeState(Struct, omit_defaults=True, gc=False):
    host: str = ""
    at_us: int = 0
    reading: HostReading | None = None
    free_cores: float | None = None  # smoothed, while the job trains
    fullest_shm: tuple[int, int] | None = None  # used and total
    least_free_mb: int | None = None
    gpus: dict[int, GpuState] = {}
    notices: dict[str, str] = {}
    end: End | None = None


class Position(Struct, omit_defaults=True, gc=False):
    """Where a rank stands while the job does not move."""

    rank: int
    phase: int | None = None  # None once it is gone
    for_us: int = 0
    frozen_us: int = 0  # with no change of stack, and no I/O; its worker's, if it waits for one
    process_state: str | None = None
    waiting: Sync | None = None
    waits_for: list[int] = []
    where: Frame | None = None
    worker: WorkerRow | None = None
    worker_where: Frame | None = None
    loader: int = -1
    ran_out: int | None = None  # the length of the pass that its training loader has just finished
    epoch: int = 0
    batches: int = 0
    warm: bool = False
    busy: bool = False  # on the CPU
    sampled: bool = False  # seen from outside
    left_behind: Sync | None = None  # a collective that a peer has finished, and it has not
    gpu_busy: bool = False
    on_its_way: bool = False  # it has come to this collective from the one before at other times too


class Standstill(Struct, omit_defaults=True, gc=False):
    positions: list[Position]
    for_us: int
    threshold_us: int
    at_us: int
    final: bool = False  # processes have begun to die, so this is how the job stood before


class Incident(Struct, omit_defaults=True, gc=False):
    """A stall that is over."""

    at_us: int  # its start
    for_us: int
    step: int
    kind: str  # data, host, gc, compile, compute or comm
    rank: int | None
    worker: int = -1
    loader: int = -1
    where: Frame | None = None
    stacks: list[Stack] = []


class State(Struct, omit_defaults=True, gc=False):
    job: JobFacts | None = None
    attempt: int = 0
    first_us: int = 0
    at_us: int = 0
    beat_us: int = 0
    mark_us: int = 0
    nodes: dict[str, NodeState] = {}
    ranks: dict[int, RankState] = {}
    pending: dict[int, dict[int, dict[int, Leg]]] = {}  # by group, seq and rank
    step_times_us: list[int] = []
    held: list[list[float]] = []  # for the whole run and for the recent past, by cause
    standstill: Standstill | None = None
    stepped_us: int = 0  # when a rank last made a step during one
    incidents: int = 0
    overflows: int = 0
    unmatched: int = 0  # collectives that could not be kept until all ranks had reported them
    failures: dict[str, str] = {}  # the first error of each part of the model that has had any


def is_sampled(state: State) -> bool:
    """Whether its figures are estimates from stack samples."""
    return "estimate" in [rank.facts.clock for rank in state.ranks.values()]
