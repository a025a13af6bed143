"""What a summary holds for good: totals by name, and the latest readings. docs/contributing/format.md specifies it.

Every later release reads these. So they grow by fields with defaults, and no field changes its name or meaning.
"""

from typing import NamedTuple

from msgspec import Struct, field

from ..stacks.stack_profile import StackProfile
from ..wire import samples as s
from ..wire.profiles import Profile
from .series import Series


class Record(Struct, omit_defaults=True, gc=False):
    pass


class Table(Record):
    keys: list[int] = []
    columns: dict[str, bytes] = {}  # by name: a little-endian int64 for each key


class LoaderTally(Record):
    batches: int = 0
    wait_us: int = 0
    restart_us: int = 0  # of the wait
    restarts: int = 0
    pass_us: int = 0  # all of the rank's time during passes over this loader
    owed_us: dict[int, int] = {}  # the wait, by the worker that owed the batch
    fetches: dict[int, int] = {}  # how many, by `bucket_of` their length
    fetch_us: int = 0
    cpu_us: int = 0
    delay_us: int = 0
    read_kb_s: int = 0  # summed over `readings`, each of which covers all of its workers
    readings: int = 0


class LoaderState(Record):
    tally: LoaderTally = field(default_factory=LoaderTally)
    workers: list[s.WorkerRow] = []
    at_us: int = 0
    next_worker: int | None = None
    slow: list[s.SlowFetch] = []
    mount: str | None = None
    started: bool = False  # it has given a batch
    position: int | None = None
    copied_mb: list[int] = []  # each clearly more than the one before, in the workers that have copied most
    copying_mb: list[int] = []  # the same for the present workers
    largest: s.Held | None = None
    generator: s.Held | None = None


class Seen(Record):
    stack: s.Stack
    at_us: int
    stall_us: int | None = None  # when the stall that it shows began
    count: int = 1  # times in a row


class StreamAverages(Record):
    """The shares of a `StreamView`, averaged over about the last 30 ticks in which the rank trained."""

    ahead: float = 0
    launch_gaps: float = 0
    hidden_data_wait: float = 0
    ticks: int = 0


class Waited(Record):
    """A rank's latest long wait for others."""

    sync: s.Sync
    at_us: int  # when it was last seen to go on
    for_us: int
    ranks: list[int]
    where: s.Frame | None = None  # the first of those was at
    doing: str = ""


class BusyThread(Record):
    """One of a rank's other Python threads, or a pool of them."""

    name: str
    cpu_pct: int = 0
    gil_pct: int = 0
    where: s.Frame | None = None


class Trend(Record):
    """The whole run's steps in at most 64 stretches of equal count, as the lowest rank made them."""

    steps: int = 4  # in each
    step_us: list[int] = []  # the median
    items: list[int] = []  # in a step's batches


class RankTotals(Record):
    facts: s.RankFacts
    node: str
    at_us: int = 0
    steps: int = 0
    batches: int = 0
    total_us: int = 0  # of its spans
    worked_us: int = 0  # when its last batch or computation ended
    warm_up_us: int | None = None  # None while it lasts
    usual_step_us: int | None = None
    upstream: int | None = None  # the rank that feeds it in a pipeline
    now: s.Now | None = None
    usage: s.Usage | None = None
    allocator_mb: list[tuple[int, int]] = []
    stream: s.StreamView | None = None
    stream_averages: StreamAverages | None = field(default=None, name="habits")
    loaders: dict[int, LoaderState] = {}
    entered: dict[int, int] = {}  # the highest seq, by group
    flight: list[s.Sync] = []
    stacks: list[Seen] = []
    moved_us: dict[int, int] = {}  # when it (-1) or a worker was last seen to move inside a stall
    stack_profile: StackProfile = field(default_factory=StackProfile)
    modules: s.Modules | None = None
    regions: s.RegionTimes | None = None  # without its slices
    series: dict[str, Series] = {}  # by `reading_names`
    files: s.OpenFiles | None = None  # the latest while it worked, or the nearest to the limit
    pauses: dict[int, tuple[int, int]] = {}  # that work followed, by `bucket_of` their length: how many, and their sum
    loop_state: s.LoopState | None = field(default=None, name="standing")
    began_us: int = 0  # when its first batch or forward pass did; -1 if the totals begin later
    alive_us: int = 0  # when it was last seen to be
    evaluation_us: int = 0  # in runs of calls of the model that train nothing
    evaluation_compute_us: int = 0
    volume: s.Volume | None = None
    waited: Waited | None = None
    death: s.Death | None = None
    died_us: int = 0
    profile: Profile | None = None
    latest_part: int | None = None  # of the five: the one that had most of its latest second
    host_lines: s.HostLines | None = None
    work: s.Work | None = None
    items_per_step: float | None = None
    padding: float | None = None
    threads: list[BusyThread] = []
    gil_wait: float = 0  # the share of the time for which those keep the training thread waiting
    thread_bursts: int = 0  # that both rest on
    activity: s.Activity | None = None
    idle_us: int = 0  # in long waits for work, which are in no span
    untrained: tuple[int, int] = (0, 0)  # its batches and its time before the first call of a model
    has_computed: bool = False
    probe_share: float | None = None
    gpu_memory: s.GpuMemory | None = None
    outside_torch_mb: tuple[int | None, int | None] | None = None  # on its GPU: its own, and other processes'


class GpuState(Record):
    facts: s.GpuFacts
    reading: s.GpuReading | None = None
    at_us: int = 0
    activity: s.GpuActivity | None = None  # the latest while the job trained
    while_waiting: s.GpuReading | None = None  # the latest that was taken while its rank waited for a peer
    faults: list[tuple[int, s.GpuFault]] = []  # the latest of each kind, with its time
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


class NodeState(Record):
    host: str = ""
    at_us: int = 0
    reading: s.HostReading | None = None
    free_cores: float | None = None  # smoothed, while the job trains
    fullest_shm: tuple[int, int] | None = None  # used and total
    least_free_mb: int | None = None
    series: dict[str, Series] = {}
    interrupted: bool = False  # a signal has told the job to end
    gpus: dict[int, GpuState] = {}
    notices: dict[str, str] = {}
    end: s.End | None = None


class ChartPoint(NamedTuple):
    from_us: int
    until_us: int
    parts_us: tuple[int, ...]  # the five, in the mean over the ranks
    steps: int  # that the lowest rank ended in it
    steps_us: int


class JobTotals(Record):
    job: s.JobFacts | None = None
    attempt: int = 0
    first_us: int = 0
    at_us: int = 0
    nodes: dict[str, NodeState] = {}
    counters: Table = field(default_factory=Table)  # by rank, with the names of `tally.NAMES`; up to its last span
    traffic: Table = field(default_factory=Table)  # by group, with those of `mesh.TRAFFIC`
    step_times_us: list[int] = []
    trend: Trend = field(default_factory=Trend)
    stretch: list[tuple[int, int]] = []  # some steps of the trend's next stretch: time and items
    stretch_steps: int = 0
    chart: list[ChartPoint] = []  # the whole run
    set_up: s.SetUp | None = None
    incidents: int = 0
    overflows: int = 0
    unmatched: int = 0  # collectives that some rank in view never reported
    failures: dict[str, str] = {}  # the first error of each part of the model that has had any


class Totals(JobTotals):
    ranks: dict[int, RankTotals] = {}


class Incident(Record):
    """A stall that is over."""

    at_us: int  # its start
    for_us: int
    step: int
    kind: str  # data, host, gc, compile, compute or comm
    rank: int | None
    worker: int = -1
    loader: int = -1
    where: s.Frame | None = None
    stacks: list[s.Stack] = []
    signs: list[str] = []  # of life, the last that it showed
