"""The job at one moment. Nothing in a snapshot changes after it is taken, so any thread may read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from ..stacks.stack_profile import StackProfile
from ..wire import roles
from ..wire.codes import DATA_PHASES
from ..wire.pace import Pace
from ..wire.profiles import Profile
from ..wire.samples import (
    Activity,
    Death,
    Frame,
    GpuMemory,
    Group,
    HostLines,
    JobFacts,
    LoaderFacts,
    Modules,
    Now,
    OpenFiles,
    RankFacts,
    RegionTimes,
    SetUp,
    Sync,
    Usage,
    Volume,
    Work,
    WorkerRow,
)
from . import details, gpu_idle, incidents, inference, mesh, readings, signs_of_life, spans, waits
from .details import Details
from .periods import Period
from .process_groups import Groups
from .scale import routine_s
from .series import Series
from .state import HangSnapshot, RankState, State, Unread, values_of
from .totals import (
    BusyThread,
    ChartPoint,
    GpuState,
    Incident,
    LoaderState,
    NodeState,
    Seen,
    StreamAverages,
    Table,
    Trend,
    Waited,
)

_MANY_BATCHES = 50  # more than a look at the data takes
STALE_US = 5_000_000


class Loader(Struct, frozen=True, gc=False):
    facts: LoaderFacts
    state: LoaderState  # but for its tally, which the periods have
    held_share: float = 0  # of the rank's waits for data, held as costs are


class Life(Struct, frozen=True, gc=False):
    """A rank from its first batch to its end. Each field is as in `RankTotals`."""

    began_us: int
    worked_us: int
    alive_us: int
    evaluation_us: int
    evaluation_compute_us: int
    volume: Volume | None
    waited: Waited | None
    death: Death | None
    died_us: int


_LIFE, _DETAILS = attrgetter(*Life.__struct_fields__), attrgetter(*details.NAMES)


class Rank(Struct, frozen=True, gc=False):
    number: int
    facts: RankFacts
    node: str
    host: str | None
    steps: int  # optimizer steps, or batches where no optimizer is going to step
    batches: int | None  # while they stand in for steps, or no step has been made
    age_us: int  # of its latest reading
    now: Now | None
    asleep_us: int  # how long it has neither moved on nor run, or the worker that it waits for
    usage: Usage | None
    warm_up_us: int | None
    pace: Pace
    waiting: Sync | None
    waits_for: list[int]
    held_by: tuple[int, int] | None  # the rank that it has waited for most, and in which group
    stage: int | None  # of a pipeline
    upstream: int | None
    blames: list[int]  # the ranks at the end of the chain that it waits on now
    owing: WorkerRow | None  # the worker that it waits for now
    where: Frame | None  # the line at which it, or that worker, is stalled
    loaders: list[Loader]
    gpus: list[GpuState]
    allocator_mb: list[tuple[int, int]]
    stream_averages: StreamAverages | None
    stacks: Sequence[Seen]
    details: Details
    pause_shares: tuple[float, ...] | None
    has_host_lines: bool
    files: OpenFiles | None
    pauses: dict[int, tuple[int, int]]
    life: Life
    profile: Profile | None
    latest_part: int | None  # an index of `Parts`
    work: Work | None
    items_per_step: float | None
    padding: float | None
    probe_share: float | None
    threads: list[BusyThread]
    gil_wait: float
    trains: bool
    activity: Activity | None
    idles: bool  # it is waiting for work
    idle_us: int  # in long waits for work, the present one included
    dropped_batches: int  # read before the first call of a model, by a rank that has an optimizer
    dropping_us: int
    gpu_memory: GpuMemory | None
    outside_torch_mb: tuple[int | None, int | None] | None

    @property
    def stack_profile(self) -> StackProfile:
        return cast("StackProfile", self.details.get("stack_profile"))

    @property
    def modules(self) -> Modules | None:
        return cast("Modules | None", self.details.get("modules"))

    @property
    def regions(self) -> RegionTimes | None:
        return cast("RegionTimes | None", self.details.get("regions"))

    @property
    def series(self) -> dict[str, Series]:
        return cast("dict[str, Series]", self.details.get("series"))

    @property
    def host_lines(self) -> HostLines | None:
        return cast("HostLines | None", self.details.get("host_lines"))

    @property
    def idle_pieces(self) -> list[gpu_idle.Piece]:
        return gpu_idle.pieces(self.host_lines, tunes=gpu_idle.keeps_tuning(self.facts.tuning))

    def reading(self, name: str) -> Series:
        return self.series.get(name) or Series()

    def loader(self, number: int) -> Loader | None:
        return next((loader for loader in self.loaders if loader.facts.id == number), None)

    @property
    def loader_in_use(self) -> Loader | None:
        """Among those that have workers."""
        live = [loader for loader in self.loaders if loader.state.workers]
        return next(
            (loader for loader in live if self.now and loader.facts.id == self.now.loader), live[0] if live else None
        )


@dataclass(frozen=True)
class Snapshot:
    job: JobFacts
    attempt: int
    first_us: int
    at_us: int
    age_us: int
    ended: bool
    exit_code: int | None
    world_size: int | None
    ranks: dict[int, Rank]
    nodes: dict[str, NodeState]
    groups: dict[int, Group]
    members: dict[int, list[int]]  # of each
    counters: Table
    traffic: Table
    whole: Period
    recent: Period
    held: list[list[float]]
    hang_snapshot: HangSnapshot | None
    incidents: tuple[Incident, ...]
    incident_count: int
    incidents_lost: int  # to damage in the recording
    step_times_us: list[int]
    trend: Trend
    chart: list[ChartPoint]
    recent_chart: list[ChartPoint]
    set_up: SetUp
    marks: list[Table]
    overflows: int
    unmatched: int
    failures: dict[str, str]  # ddptop's own errors, by what they cost
    claims: set[str] | None = None  # in a large job: the local rules that any of its nodes has found something with
    cut_short: bool = False  # this is the last of a recording that has no end, and that nobody writes to

    @cached_property
    def interrupted(self) -> bool:
        return any(node.interrupted for node in self.nodes.values())

    @cached_property
    def steps(self) -> int:
        return max((rank.steps for rank in self.ranks.values()), default=0)

    @cached_property
    def failed_us(self) -> int | None:
        """If a rank has failed: when the first rank last computed. What the others did after that was in vain."""
        lives = [rank.life for rank in self.ranks.values()]
        failed = self.exit_code != 0 and any(life.death.exit_code != 0 for life in lives if life.death)
        return min((life.worked_us for life in lives if life.worked_us), default=None) if failed else None

    @cached_property
    def uses(self) -> dict[int, mesh.GroupUse]:
        """By group: what it is for, and its traffic."""
        keys, replicas = self.traffic.keys, {rank.facts.replicas for rank in self.ranks.values()}
        return mesh.uses(self.groups, keys, values_of(self.traffic, keys, mesh.TRAFFIC), replicas)

    @cached_property
    def stages(self) -> list[list[int]]:
        """The ranks of each stage of the pipeline. Empty without one."""
        found: dict[int, list[int]] = {}
        for number, rank in self.ranks.items():
            if rank.stage is not None:
                found.setdefault(rank.stage, []).append(number)
        return [found[stage] for stage in sorted(found)]

    @cached_property
    def unseen(self) -> list[int]:
        """Ranks that the job has and that no reading covers."""
        return [number for number in range(self.world_size or 0) if number not in self.ranks]

    @cached_property
    def is_over(self) -> bool:
        """Each node has ended, is lost, or has been silent since before the job failed."""
        if self.ended or (self.cut_short and self.exit_code):
            return True
        deaths_us = [rank.life.died_us for rank in self.ranks.values() if rank.life.death] if self.exit_code else []
        since_us = max(self.at_us - STALE_US, min(deaths_us, default=0))
        return bool(self.nodes) and all(node.end or node.at_us < since_us for node in self.nodes.values())

    @cached_property
    def lost(self) -> list[int]:
        """Ranks whose node has fallen silent while others go on."""
        return [
            number
            for number, rank in self.ranks.items()
            if rank.age_us - self.age_us > STALE_US and rank.node in self.nodes and not self.nodes[rank.node].end
        ]


def take_snapshot(
    state: State,
    groups: Groups,
    periods: tuple[Period, Period],
    counters: Table,
    traffic: Table,
    past: tuple[Incident, ...],
    now_us: int | None,
) -> Snapshot:
    nodes = {name: replace(node) for name, node in state.nodes.items()}
    ends = [node.end for node in nodes.values() if node.end]
    ended = state.ended
    now_us = state.at_us if now_us is None or ended else max(now_us, state.at_us)
    codes = [end.exit_code for end in ends]
    exit_code = next((code for code in codes if code), 0 if ended and None not in codes else None)
    kept = incidents.before_tear_down(past, state.ranks) if exit_code == 0 else past
    kept = incidents.before_failure(kept, state.ranks)
    sizes = [rank.facts.world_size for rank in state.ranks.values() if rank.facts.world_size]
    name, node, by_uuid = None, NodeState(), dict[str, GpuState]()
    blames, stages = waits.chain_ends_by_rank(state), mesh.stages(state.ranks)
    ranks = {}
    for number, rank in sorted(state.ranks.items()):
        if rank.node != name:
            node = nodes.get(name := rank.node) or NodeState()
            by_uuid = {gpu.facts.uuid: gpu for gpu in node.gpus.values()}
        gpus = list(filter(None, map(by_uuid.get, rank.facts.gpus))) or readings.gpus_by_pid(rank.facts.pid, node)
        ranks[number] = _rank(
            rank, node, state.unread.get(rank.node), gpus, blames[number], stages.get(number), now_us, ended
        )
    return Snapshot(
        job=state.job or JobFacts(""),
        attempt=state.attempt,
        first_us=state.first_us,
        at_us=state.at_us,
        age_us=now_us - state.at_us if state.at_us else 0,
        ended=ended,
        exit_code=exit_code,
        world_size=max(sizes, default=len(ranks) or None),
        ranks=ranks,
        nodes=nodes,
        groups=dict(groups.by_key),
        members=dict(groups.members_by_key),
        counters=counters,
        traffic=traffic,
        whole=periods[0],
        recent=periods[1],
        held=state.held,
        hang_snapshot=state.hang_snapshot,
        incidents=kept,
        incident_count=state.incidents - len(past) + len(kept),
        incidents_lost=max(0, min(state.incidents, incidents.KEPT) - len(past)),
        step_times_us=list(state.step_times_us),
        trend=state.trend,
        chart=state.chart,
        recent_chart=state.recent_chart,
        set_up=state.set_up or SetUp(),
        marks=state.marks,
        overflows=state.overflows,
        unmatched=state.unmatched,
        failures=dict(state.failures),
        claims=_claims(state),
    )


def _claims(state: State) -> set[str] | None:
    if routine_s(len(state.ranks)) == 1 or state.ended or state.claims.keys() != state.nodes.keys():
        return None
    return set().union(*state.claims.values())


def _rank(
    rank: RankState,
    node: NodeState,
    unread: Unread | None,
    gpus: list[GpuState],
    blames: list[int],
    stage: int | None,
    now_us: int,
    ended: bool,
) -> Rank:
    facts, owing = rank.facts, waits.owing_worker(rank) if rank.now and rank.now.phase in DATA_PHASES else None
    trains, idles = rank.trains or rank.steps > 0, bool(rank.stacks) and spans.idles_now(rank)
    dropped = rank.untrained if facts.has_optimizer and rank.untrained[0] >= _MANY_BATCHES else (0, 0)
    return Rank(
        number=facts.rank,
        facts=facts,
        node=rank.node,
        host=node.host or None,
        steps=rank.steps
        or (rank.batches if (ended and rank.has_computed and rank.batches > 1) or not facts.has_optimizer else 0),
        batches=None if rank.steps else rank.batches,
        age_us=now_us - rank.at_us if rank.at_us else 0,
        now=rank.now,
        asleep_us=signs_of_life.asleep_us(rank) if rank.vitals or rank.moved_us else rank.now.for_us if rank.now else 0,
        usage=rank.usage,
        warm_up_us=rank.warm_up_us,
        pace=rank.pace,
        waiting=rank.waiting,
        waits_for=rank.waits_for,
        held_by=rank.held_by and rank.held_by[:2],
        stage=stage,
        upstream=rank.upstream,
        blames=blames,
        owing=owing,
        where=incidents.where_now(rank, owing.id if owing else -1)
        if rank.stacks or (rank.stream and rank.stream.called_at) or (rank.stream and rank.flight)
        else None,
        loaders=_loaders(rank),
        gpus=gpus,
        allocator_mb=rank.allocator_mb,
        stream_averages=rank.stream_averages,
        stacks=list(map(replace, rank.stacks)) if rank.stacks else (),
        details=Details(_DETAILS(rank), unread, facts.rank),
        pause_shares=rank.pause_shares,
        has_host_lines=rank.launch_shares is not None,
        files=rank.files,
        pauses=rank.pauses,
        life=_life(rank, trains),
        profile=rank.profile,
        latest_part=rank.latest_part,
        work=rank.work,
        items_per_step=rank.items_per_step,
        padding=rank.padding,
        probe_share=rank.probe_share,
        threads=rank.threads,
        gil_wait=rank.gil_wait,
        trains=trains,
        activity=rank.activity,
        idles=idles,
        idle_us=rank.idle_us + (rank.now.for_us if idles and rank.now else 0),
        dropped_batches=dropped[0],
        dropping_us=dropped[1],
        gpu_memory=rank.gpu_memory,
        outside_torch_mb=rank.outside_torch_mb,
    )


def _life(rank: RankState, trains: bool) -> Life:
    """The spans take any four calls in a row that train nothing for evaluation. The probe's runs tell better."""
    life = Life(*_LIFE(rank))
    if rank.activity is None or not (life.evaluation_us and trains):
        return life
    evaluations = inference.of_kind(rank.activity, roles.EVALUATION, trains, rank.steps)
    if evaluations and len(evaluations) == len(rank.activity.runs):
        return life
    portion = min(1, sum(runs.us for runs in evaluations) / life.evaluation_us)
    own_us, compute_us = (round(portion * us) for us in (life.evaluation_us, life.evaluation_compute_us))
    return replace(life, evaluation_us=own_us, evaluation_compute_us=compute_us)


def _loaders(rank: RankState) -> list[Loader]:
    described, states, shares = rank.facts.loaders, rank.loaders, rank.held_shares
    if len(described) == 1 == len(states) and (state := states.get(described[0].id)):
        return [Loader(described[0], state, shares.get(described[0].id, 0))]
    facts = {loader.id: loader for loader in described}
    return [
        Loader(facts.get(key) or LoaderFacts(key), states.get(key) or LoaderState(), shares.get(key, 0))
        for key in sorted(facts.keys() | states.keys())
    ]
