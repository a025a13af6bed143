"""All that the model remembers: the totals, and beside them a cache that ticks can rebuild."""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
from msgspec import field

from ..wire.pace import Pace
from ..wire.samples import Frame, JobFacts, LoopState, OpenFiles, Sync, WorkerRow
from ..wire.sources import Abilities
from .arrays import Array, Ints
from .rows import Block
from .totals import ChartPoint, JobTotals, LoaderTally, RankTotals, Record, Table, Totals

# Raise this with any change to the classes here, or to the answers that the model gives.
CACHE_VERSION = 15


class Vitals(Record):
    """Of a rank or worker, in a stall."""

    signs: list[str] = []  # of work, when it last showed any
    signs_us: int = 0
    wakes: int = 0  # ticks since then in which it only woke up
    woke_us: int = 0


class Origin(Record):
    """A rank's own totals at the moment when the job's counters began, if that was later."""

    tallies: dict[int, LoaderTally] = {}
    evaluation_us: int = 0
    evaluation_compute_us: int = 0


class Unread(Record):
    """Some fields of a node's ranks, as `details.py` reads them."""

    ranks: list[int]
    fields: dict[str, bytes]
    offset_us: int = 0


class RankState(RankTotals):
    rows: bytearray = field(default_factory=bytearray)  # that its node holds back until the step ends
    held_us: list[int] = []  # in those, by phase
    origin: Origin | None = None
    # What its stack profile and its host's lines come to, for those who add up all ranks.
    pause_shares: tuple[float, ...] | None = None
    launch_shares: tuple[float, float] | None = None
    relayed: int = -1  # the loader that a thread iterates over, if most of its own input is a wait for that thread
    reading: int = -1  # the loader whose pass it is in
    step_us: int = 0
    recent_steps_us: list[int] = []
    inferring: tuple[int, int, int] = (0, 0, 0)  # the run that it is in: calls, time, and of that compute
    step_items: int = 0
    looked_us: tuple[int, int] = (0, 0)  # a `GpuTime` that waits for its spans
    nvml_excess: list[float] = []  # in the latest ticks: its utilisation, less what the looks gave
    gpu_shares: tuple[float, float] = (0, 0)  # of the latest spans' compute: idle, and in copies
    last_pauses_us: list[int] = []  # that no work has followed yet
    last_readings: tuple[int, dict[str, int], OpenFiles | None] | None = None  # the same, with their time
    gradient_bytes: int | None = None  # of the last gradient sync, if no optimizer has run since
    opening: tuple[int | None, bool] | None = None  # who sent this step's first message, and whether compute followed
    loader_baselines: list[dict[int, LoaderTally]] = []
    held_shares: dict[int, float] = {}  # each loader's share of the waits for data, held as costs are
    held_by: tuple[int, int, int] | None = None  # the rank that it waits for most, in which group, and a weight

    vitals: dict[int, Vitals] = {}  # by worker, or -1
    trains: bool = False  # it has run a backward pass
    last_op: str = ""  # of the latest collective that it got through
    turns: dict[tuple[str, str, int], int] = {}  # how often each op was followed by each op and size
    posted: dict[tuple[int, int, str, int], int] = {}  # the latest message by group, peer, op and tag
    joined: list[Sync] = []  # the rest of the batch that it waits for
    flight_called_at: Frame | None = None
    waiting: Sync | None = None
    waits_for: list[int] = []
    left_behind: Sync | None = None

    @property
    def pace(self) -> Pace:
        return Pace(self.usual_step_us)


class Position(Record):
    """Where a rank stands while the job does not move."""

    rank: int
    phase: int | None = None  # None once it is gone
    for_us: int = 0
    before_us: int = 0  # all of its counted time until it came to stand there
    frozen_us: int = 0  # with no change of stack, and no sign of life; its worker's, if it waits for one
    signs: list[str] = []  # of life, the latest in this stall
    polls: bool = False
    in_loop: bool | None = None  # as its stack says
    idle_for: str = ""  # what it waits for outside that loop
    trains: bool = False
    process_state: str | None = None
    waiting: Sync | None = None
    waits_for: list[int] = []
    where: Frame | None = None
    worker: WorkerRow | None = None
    worker_where: Frame | None = None
    loader: int = -1
    ran_out: int | None = None  # the length of the pass that its training loader has just finished
    pass_length: int = 0  # of that loader, if its sampler tells
    epoch: int = 0
    batches: int = 0
    warm: bool = False
    busy: bool = False  # on the CPU
    sampled: bool = False  # seen from outside
    left_behind: Sync | None = None  # a collective that a peer has finished, and it has not
    gpu_busy: bool = False
    on_its_way: bool = False  # it has come to this collective from the one before at other times too
    familiar: bool = False  # it has been through the like of this collective before
    routine: bool = False  # and that in most steps
    loop_state: LoopState | None = None
    role: str = ""  # of its stack
    doing: str | None = None  # an activity of `signs`, or empty; None without a stack


def ranks_of(positions: Iterable[Position]) -> list[int]:
    return [position.rank for position in positions]


class HangSnapshot(Record):
    positions: list[Position]
    for_us: int
    threshold_us: int
    at_us: int
    final: bool = False  # processes have begun to die, so this is how the job stood before
    interrupted: bool = False  # and that by a signal to end the job


class State(JobTotals):
    ranks: dict[int, RankState] = {}
    cache: int = 0  # its version, once a model has it
    beat_us: int = 0
    settled_us: int = 0
    stalled_us: int = 0  # when a rank was last seen to stand still
    unread: dict[str, Unread] = {}  # by node
    claims: dict[str, list[str]] = {}  # by node, as in a snapshot
    rows: Block = field(default_factory=Block)  # the latest that a settlement has seen
    arrived: list[Block] = []  # since
    fresh: bool = False  # no tick has come since the counters were made
    current: Table = field(default_factory=Table)  # the counters with the time in progress
    settled: Table = field(default_factory=Table)  # the counters, less what the ranks' rows have yet to add
    current_traffic: Table = field(default_factory=Table)
    settled_traffic: Table = field(default_factory=Table)
    stays_us: dict[tuple[int, int, int], list[bytes]] = {}  # as digests have them, by group, seq and calls
    baselines: list[Table] = []  # earlier readings of `current`, oldest first
    baseline_us: int = 0
    marks: list[Table] = []  # the ranks' parts and steps, at up to 9 moments spread over the run
    held: list[list[float]] = []  # costs for the whole run and for the recent past, by cause
    hang_snapshot: HangSnapshot | None = None
    stepped_us: int = 0  # when a rank last made a step during one
    resumed_us: int = 0  # when one last ended, or a lost node came back
    recent_chart: list[ChartPoint] = []
    new_steps: tuple[int, int] = (0, 0)  # since the chart's last point: their number and their time

    @property
    def can(self) -> Abilities:
        return (self.job or JobFacts("")).can

    @property
    def ended(self) -> bool:
        return bool(self.nodes) and all(node.end for node in self.nodes.values())

    @property
    def ended_well(self) -> bool:
        return all(node.end and node.end.exit_code == 0 for node in self.nodes.values())


def from_totals(totals: Totals) -> State:
    """A state to go on from, with an empty cache."""
    ranks = {number: RankState(**msgspec.structs.asdict(rank)) for number, rank in totals.ranks.items()}
    state = State(**{**msgspec.structs.asdict(totals), "ranks": ranks}, baseline_us=totals.at_us)
    state.current = state.settled = state.counters
    state.current_traffic = state.settled_traffic = state.traffic
    return state


def table_of(keys: Sequence[int], names: Sequence[str], values: Array) -> Table:
    columns = np.rint(values.T).astype("<i8")
    return Table(list(keys), {name: each.tobytes() for name, each in zip(names, columns, strict=True) if each.any()})


def values_of(table: Table, keys: Sequence[int], names: Sequence[str]) -> Ints:
    """A row for each of these keys, and a column for each name. What the table lacks is 0."""
    size = 8 * (len(table.keys) + 1)
    data = b"".join([table.columns.get(name, b"")[: size - 8].ljust(size, b"\0") for name in names])
    values = np.frombuffer(data, "<i8").reshape(len(names), -1).T
    if table.keys == keys:
        return values[:-1].copy("F")
    at = {key: index for index, key in enumerate(table.keys)}
    return values[[at.get(key, -1) for key in keys]]
