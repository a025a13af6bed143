"""The samples that travel from a collector to viewers and into recordings.

Everything that one node saw in one second is a `Tick`. Dataclasses are encoded as maps and grow by
fields with defaults. Named tuples are the frequent rows: they are encoded as arrays, and a longer one is a new major
version of the format. docs/contributing/recording.md specifies them all.
Only `Tick.at_us` is a point in time. All else is a duration, so nodes need no common clock.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .profiles import Profile
from .sources import Abilities, abilities


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    user: bool = False  # in the user's own code, not in a library
    source: str = ""


class Sync(NamedTuple):
    """A rank's part in a collective, a send or a receive. A collective has one `group` and `seq` on all ranks."""

    group: int  # a `Group.key`, or 0
    seq: int  # for send and recv, the peer's rank, or -1 for any
    op: str  # one of `codes.OPS`
    nbytes: int = 0
    message: int = 0  # the same for a send and its receive, and 0 where that is not known


class Span(NamedTuple):
    """A stretch of one rank's time. It ends with a batch, a sync point or an optimizer step.

    A rank's spans follow each other with no gap. The time blocked in `sync` is `us[BLOCKED]`.
    """

    us: tuple[int, ...]  # by phase; trailing zeros may be left out
    steps: int = 0  # optimizer steps that ended in it
    batches: int = 0
    sync: Sync | None = None
    loader: int = -1  # the loader that its data wait belongs to
    worker: int = -1  # the worker that owed the batch
    items: int = 0  # elements in the batch's tensors
    flags: int = 0
    calls: int = 1  # collectives of that group that are folded into it; `sync` is the last, with the bytes of all
    stays_us: tuple[int, ...] = ()  # the time blocked in each, or in place of those the sum of their transfers
    inferences: int = 0  # calls of the model that train nothing


class Now(NamedTuple):
    """What a rank is in the middle of: its GPU, where the tick has a `StreamView`, and otherwise its host."""

    phase: int
    for_us: int
    open_us: tuple[int, ...] = ()  # by phase: time since the last span, less the phase in progress
    sync: Sync | None = None  # the latest that it entered
    loader: int = -1
    worker: int = -1


class Usage(NamedTuple):
    """A process as /proc shows it."""

    state: str  # R, S, D, T and so on; X once it is gone
    cpu_pct: int | None = None
    io_kb_s: int | None = None  # for a worker, reads; for a rank, reads and writes
    memory_mb: int | None = None  # private memory


class WorkerRow(NamedTuple):
    id: int
    pid: int
    state: int  # one of the worker states in `codes`
    for_ms: int | None
    outstanding: int | None = None  # batches asked of it that the rank has not taken off the queue
    parked: int | None = None  # taken off the queue, but waiting for an earlier batch
    ready: int | None = None  # fetched and not yet used, parked ones included
    usage: Usage | None = None


class SlowFetch(NamedTuple):
    worker: int
    ms: int
    indices: tuple[int, ...]  # of the batch's first samples


class Held(NamedTuple):
    """Something that a dataset holds."""

    name: str
    where: Frame | None = None  # a line that uses it
    items: int = 0


class OpenFiles(NamedTuple):
    """Of a rank, or of that worker of its which is nearest to its limit."""

    number: int
    limit: int
    worker: int = -1
    shared_memory: bool = False  # the latest are tensors that came from a worker
    kept_at: Frame | None = None  # the line that keeps each batch


@dataclass
class LoaderTick:
    """One loader's live workers, and the fetches that they finished during the tick."""

    id: int
    workers: list[WorkerRow] | None = None  # None leaves the last list standing
    next_worker: int | None = None
    fetch_us: list[int] = field(default_factory=list)  # each fetch, to two significant digits
    cpu_us: int = 0  # of those fetches: on a core
    delay_us: int = 0  # and runnable, but waiting for a core
    slow: list[SlowFetch] = field(default_factory=list)
    mount: str | None = None  # where the files that the workers have open lie
    position: int | None = None  # batches given in the pass that is under way
    copied_mb: int | None = None  # of the rank's memory, by all workers, as they touched it
    largest: Held | None = None  # the longest Python list or dict
    generator: Held | None = None  # a random generator that gives all workers the same numbers


@dataclass
class StreamView:
    """A rank's CUDA training stream, as the probe saw it a moment ago."""

    busy: bool = False  # it has work
    called_at: Frame | None = None  # the line that called the collective that it has long been in
    # These cover about the last second. Formats up to 2.1 have the first two, and later ones a `GpuTime`.
    ahead: bool = False  # the host began each phase with work still queued
    launch_gaps: float = 0  # the share of the time in which it had no work while the host was in the model
    hidden_data_wait: float = 0  # and in which it had work while the host waited for data


class GpuTime(NamedTuple):
    """What a GPU did, in the time that counts as forward, backward and the optimizer."""

    model_us: int  # that looks at its stream stand for, since the last tick
    idle_us: int  # of that: with nothing to run
    copy_us: int  # in the tick's spans: copies from the host that no kernel hid


@dataclass
class LineWork:
    """What a line of the job does in one step, less what the job's other lines that it calls do."""

    launches: float = 0  # calls that run kernels, with an estimate for backward
    views: float = 0  # and torch calls that run none
    syncs: float = 0
    sync: str = ""  # what it is that syncs
    cpu_bytes: float = 0  # of the CPU tensors that it computes
    copy_bytes: float = 0  # in large copies to the GPU
    copy_us: float = 0
    pageable: bool = False
    convolves: bool = False
    for_backward: float = 0  # the part of its launches that is that estimate
    tiny: float = 0  # kernels with next to no work, with those that they lead to in backward
    fetch_bytes: float = 0  # in large copies to the CPU
    fetch_us: float = 0


@dataclass
class HostLine:
    """The time for which the training thread was at one line, by what its GPU did meanwhile."""

    frames: list[Frame]  # that line, and the user's that lead to it. Empty for all the lines that are not listed.
    call: str  # the function of torch's that it was mostly in
    idle_us: tuple[int, int]  # in the model, and between steps
    busy_us: int
    work: LineWork = field(default_factory=LineWork)


@dataclass
class HostLines:
    """Of about the last two minutes."""

    of_us: int = 0
    steps: float = 0
    frees: float = 0  # blocks that the allocator gave back to the driver
    retries: float = 0  # allocations for which it had to
    inspected: bool = False  # or else no line's work is known
    lines: list[HostLine] = field(default_factory=list)


@dataclass
class SlowCall:
    """Calls at one line that run on a needlessly slow kernel. The figures are of one step."""

    kind: str  # of `slow_kinds`
    why: str = ""
    where: Frame | None = None
    flops: int = 0
    nbytes: int = 0  # of attention's scores
    # Of the modules that make these calls, without their children.
    modules_us: int | None = None
    modules_flops: int = 0
    modules_nbytes: int = 0


@dataclass
class Work:
    """A rank's arithmetic: matrix products, convolutions and attention, with backward and no recomputation."""

    flops_per_item: dict[str, float]  # by number type, for each element of a batch
    unknown: str = ""  # why they cannot be counted
    slow: list[SlowCall] = field(default_factory=list)


@dataclass
class InferenceRuns:
    """All runs so far, at one line, of calls of a model that train nothing."""

    role: str  # ROLLOUT or EVALUATION, if its stack or the job's source tells
    where: Frame | None = None
    runs: int = 0
    calls: int = 0
    us: int = 0  # to the end of each run's last call. Where it generates, only that.
    after_us: int = 0  # the rest, until training went on
    prompts: int = 0
    tokens: int = 0  # generated
    acts: bool = False  # its loop steps an environment


@dataclass
class OwnCollectives:
    """At the line that sends most, of those outside forward, backward and the optimizer. So far."""

    where: Frame | None = None
    calls: int = 0
    nbytes: int = 0


@dataclass
class OtherThread:
    """The latest one beside the training thread that has called a collective."""

    group: int
    thread: str
    where: Frame | None = None
    step: int = 0


@dataclass
class Activity:
    runs: list[InferenceRuns] = field(default_factory=list)
    starts_threads_at: Frame | None = None  # most of those that are alive
    makes_groups_at: Frame | None = None
    own_collectives: OwnCollectives | None = None
    other_thread: OtherThread | None = None


@dataclass
class Blocks:
    """GPU memory in use that one stack has allocated."""

    frames: list[Frame]
    mb: int = 0
    count: int = 0


@dataclass
class Kept:
    """What a few steps left behind while memory grew."""

    kind: str = ""  # of `keeper_kinds`, or empty if the line that keeps it was not found
    where: Frame | None = None  # that line
    blocks: list[Blocks] = field(default_factory=list)


@dataclass
class Batch:
    step: int
    shape: list[int]  # of the model's first input
    items: int


@dataclass
class OutOfMemory:
    """The GPU's memory at the moment that an allocation failed."""

    wanted_mb: int = 0
    allocated_mb: int = 0
    reserved_mb: int = 0
    free_mb: int = 0
    weights_mb: int = 0
    gradients_mb: int = 0
    optimizer_mb: int = 0
    grown_mb: int = 0  # since warm-up, if it kept growing
    phase: int = 0
    evaluates: bool = False
    with_graph: bool = False  # autograd was on
    samples: int = 0  # in the batch
    blocks: list[Blocks] = field(default_factory=list)  # if the job had the allocator's history on


@dataclass
class GpuMemory:
    """Of a rank's first GPU. Each part is at its own largest, so they need not all be there at once."""

    limit_mb: int = 0
    allocator: str = ""  # unless it is torch's own
    weights_mb: int | None = None
    gradients_mb: int | None = None
    optimizer_mb: int | None = None
    activations_mb: int | None = None
    rest_mb: int | None = None  # in use between steps, beside those
    peak_mb: int | None = None
    peak_is_exact: bool = False  # or else it is the highest reading
    reserved_mb: int | None = None
    outside_mb: int | None = None  # in use on the card beside that, at the latest census
    unusable_mb: int | None = None  # at the end of forward: free, in segments that are partly in use
    retries: int = 0
    largest: Batch | None = None
    block: str = ""  # the class that the model repeats
    blocks: int = 0
    recomputes: bool = False
    copies: int = 0  # models of one class that are alive, with as many optimizers
    optimizers: list[str] = field(default_factory=list)
    kept: Kept | None = None
    kept_in_evaluation: Kept | None = None
    failure: OutOfMemory | None = None  # the latest, which the job may have caught


@dataclass
class Error:
    type: str
    message: str = ""  # with secrets masked
    frames: list[Frame] = field(default_factory=list)  # its traceback, innermost first
    worker: int = -1  # the DataLoader worker in which it began


@dataclass
class Raised(Error):
    cause: Error | None = None  # the first of its chain
    raised_from: bool = False  # that one, by `raise ... from`, and not only while it was handled


@dataclass
class Death:
    """How a rank ended, as far as is known yet."""

    exit_code: int | None = None  # negative for a signal
    error: Raised | None = None
    fatal: bool = False  # the error ended it; otherwise it is only the last thing that happened
    phase: int = 0
    frames: list[Frame] = field(default_factory=list)  # its last stack, if no error has one
    oom_killed: bool = False  # the kernel counted such a kill at that time
    abrupt: bool = False  # Python ran no exit handler, as after a signal or os._exit()
    age_us: int = 0  # how long before the tick


class Volume(NamedTuple):
    """What a rank has been through in all."""

    samples: int = 0
    tokens: int = 0
    saved_us: int = 0  # in writing checkpoints, between steps


@dataclass
class ModuleRow:
    """A module, or all the repeated blocks that differ only by a number in their name."""

    parent: int  # an earlier row, or -1 for what the job itself calls
    name: str  # the last part of it, with * for that number
    type: str
    where: Frame | None = None  # its forward
    copies: list[str] = field(default_factory=list)  # the numbers of each, from the outermost, joined by dots
    forward_us: list[int] = field(default_factory=list)  # of each copy, in a step, with its children
    backward_us: list[int] = field(default_factory=list)
    flops: list[int] = field(default_factory=list)  # the same; empty if they are not known
    activations_kb: list[int] = field(default_factory=list)  # that its forward leaves for backward


@dataclass
class Modules:
    steps: int  # that were timed
    compute_us: int  # in one, with the optimizer
    rows: list[ModuleRow]


@dataclass
class Region:
    """A range that the job marks with record_function or NVTX."""

    name: str
    parent: int = -1  # an earlier one
    where: Frame | None = None


@dataclass
class RegionTimes:
    of_us: int  # the rank's time so far
    totals: list[tuple[int, int, int]]  # for each region so far: calls, those that were timed, and their time
    slices: list[tuple[int, int, int]] = field(
        default_factory=list
    )  # new calls: the region, start before the tick, length


class Life(NamedTuple):
    """What a stalled rank, with its threads and child processes, did during the tick."""

    worker: int  # or the worker that it waits for did; -1 for the rank
    signs: list[str]  # of `signs`


@dataclass
class RankTick:
    rank: int
    steps: int = 0  # totals after the last span
    batches: int = 0
    spans: list[Span] = field(default_factory=list)
    now: Now | None = None
    usage: Usage | None = None
    loaders: list[LoaderTick] = field(default_factory=list)
    allocator_mb: list[tuple[int, int]] = field(default_factory=list)  # allocated and reserved, per GPU
    stream: StreamView | None = None
    entered: list[Sync] = field(default_factory=list)  # the latest collectives of groups whose spans are held back
    files: OpenFiles | None = None
    volume: Volume | None = None
    death: Death | None = None
    modules: Modules | None = None
    regions: RegionTimes | None = None
    life: list[Life] = field(default_factory=list)
    readings: dict[str, int] = field(default_factory=dict)  # by `reading_names`
    gpu_time: GpuTime | None = None
    host_lines: HostLines | None = None
    work: Work | None = None
    items_per_step: float | None = None  # elements of the batches that it has trained on
    padding: float | None = None  # the share of zeros in their attention masks
    gpu_memory: GpuMemory | None = None  # on change
    activity: Activity | None = None  # the same
    probe_share: float | None = None  # of its time, in the steps in which that was measured; the same


@dataclass
class Pass:
    """One of the first iterations over a loader."""

    hashes: list[str | None] = field(default_factory=list)  # of its first batches; None if unreadable
    sampler_epoch: int | None = None  # of a shuffling DistributedSampler
    trained: bool = False


@dataclass
class LoaderFacts:
    id: int
    where: Frame | None = None  # the line that made it
    dataset: str = ""
    sampler: str = ""
    iterable: bool = False
    num_workers: int | None = None
    batch_size: int | None = None
    prefetch_factor: int | None = None
    persistent: bool = False
    passes: list[Pass] = field(default_factory=list)
    epochs: int = 0  # iterations begun
    last_length: int | None = None  # batches in the latest iteration that ran out
    length: int | None = None  # of a pass, where torch's own sampler tells it
    relayed: bool = False  # another thread than the training one iterates over it
    leaves: int = 0  # the tensors and other values in its first batch
    maker: str = ""  # the framework that made it, if the user did not
    pin_memory: bool = False
    unpinnable: str = ""  # a class in its batches that holds tensors, and that pin_memory does not reach


@dataclass
class Group:
    key: int
    name: str
    ranks: list[tuple[int, int]]  # inclusive ranges
    backend: str = ""
    timeout_s: float | None = None
    description: str = ""  # as the job gave it, such as mesh_tp
    stride: int = 1  # within each range

    @property
    def members(self) -> list[int]:
        return [number for first, last in self.ranks for number in range(first, last + 1, max(1, self.stride))]


@dataclass
class Switch:
    """A debugging switch that slows the job."""

    name: str  # anomaly, launch-blocking or distributed-debug
    share: float = 1  # of the backward passes for which it was on
    on: bool = True
    where: Frame | None = None


@dataclass
class Tuning:
    """Forward passes under cudnn.benchmark: those whose input had a known shape, and those with a new one."""

    passes: tuple[float, float]
    times_us: tuple[int, int]  # of compute, each until the next pass
    where: Frame | None = None  # the line that turned it on


@dataclass
class Unsynced:
    """A DDP module that is trained, and whose gradients or weights have not been averaged."""

    steps: int  # at least
    bypassed: bool  # its forward is not called; otherwise that is, but always under no_sync
    where: Frame | None = None


@dataclass
class Rendezvous:
    """What a rank brought to init_process_group."""

    launched: int | None = None  # the ranks that its launcher starts
    local: int | None = None  # of those, on this node
    timeout_s: float | None = None


@dataclass
class StartUp:
    """A rank's time from the launch to its first batch or forward pass."""

    launcher_us: int = 0  # before its process began
    imports_us: int = 0
    waiting_us: int = 0  # in the rendezvous, and in collectives
    code_us: int = 0
    lines: list[tuple[Frame, int]] = field(default_factory=list)  # of that, by samples

    @property
    def total_us(self) -> int:
        return self.launcher_us + self.imports_us + self.waiting_us + self.code_us


@dataclass
class RankFacts:
    """What seldom changes about a rank. Sent on change, and repeated now and then."""

    rank: int
    pid: int | None = None
    world_size: int | None = None
    clock: str = "host"  # or "cuda", or "estimate" without a probe
    torch: str | None = None
    gpus: list[str] = field(default_factory=list)  # UUIDs
    loaders: list[LoaderFacts] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    replicas: int | None = None  # key of the group that its gradients are averaged over
    model_parallel: bool = False
    fsdp: int | None = None  # 1 or 2, if its model is sharded by that version
    cores: int | None = None  # that it may run on
    threads: int | None = None  # in torch's intra-op pool
    killed_workers: list[tuple[int, int | None, str]] = field(default_factory=list)  # pid, id and signal
    in_profiler: bool = False  # starting or exporting a window of ours
    problems: list[str] = field(default_factory=list)  # hooks that are off, and why
    untimed: list[int] = field(default_factory=list)  # keys of groups whose collectives pass the probe by
    has_optimizer: bool = False
    framework: str = ""  # whose loop calls the model
    evaluates_at: list[Frame] = field(default_factory=list)  # lines that call the model and train nothing
    keeps_loss_at: Frame | None = None  # the only line of its loop that keeps the model's result, graph and all
    collects_at: Frame | None = None  # the line at which most of the garbage collector's time begins
    switches: list[Switch] = field(default_factory=list)
    unsynced: Unsynced | None = None
    rendezvous: Rendezvous | None = None
    start_up: StartUp | None = None
    regions: list[Region] = field(default_factory=list)
    gpu_name: str | None = None
    tuning: Tuning | None = None
    trains_at: Frame | None = None  # the line that calls the model
    saved_at_step: int | None = None  # its latest checkpoint
    changes_models: bool = False  # it trains several in turn, each with an optimizer of its own
    versions: dict[str, str] = field(default_factory=dict)  # of python, and torch's cuda and nccl

    @property
    def timed(self) -> bool:
        """Whether its phases are measured, and not estimated from stacks."""
        return self.clock != "estimate"

    @property
    def on_device(self) -> bool:
        """Whether its times are a GPU's, which runs behind the host."""
        return self.clock == "cuda"


@dataclass
class Stack:
    """A process's training thread at one moment, innermost frame first."""

    rank: int
    frames: list[Frame]
    worker: int = -1
    loader: int = -1
    origin: str = "py-spy"  # or "inside"
    stall_age_us: int | None = None  # if taken during a stall: how long before the tick that began
    age_us: int | None = None  # and how long before the tick it was taken
    gpu_busy: bool = False  # the stream had work, so it shows where the host waited, and no cause
    role: str = ""  # one of `roles`
    beyond_step: int | None = None  # how many of the innermost frames are in no function that a training step is in
    in_loop: bool | None = None  # in the loop of a job that trains
    waits_for: str = ""  # outside it: `roles.REQUEST`, `roles.LOCK` or `roles.NATIVE_CODE`


class SeenStack(NamedTuple):
    frames: tuple[int, ...]  # indices of a burst's frames, innermost first
    by_source: str  # the role that the source of the job's loop gives it


class Method(NamedTuple):
    """Of a dataset, or of a transform that it holds."""

    file: str
    first: int  # line
    last: int
    classes: list[str]  # that have it


@dataclass
class ThreadSamples:
    name: str  # empty for the thread that trains or fetches
    origin: str  # "py-spy" or "inside"
    period_us: int
    stacks: list[int]  # indices of a burst's stacks, in order
    gpu_busy: list[int] = field(default_factory=list)  # the places in that list at which the stream had work
    cpu_pct: int | None = None
    core_wait_pct: int | None = None
    gil_pct: int | None = None  # measured only for other threads that use much CPU


@dataclass
class Burst:
    """A few seconds of a process's stacks, as they were seen. What they mean is worked out on reading."""

    rank: int
    worker: int = -1
    loader: int = -1
    survey: bool = False  # no finding asked for it
    frames: list[Frame] = field(default_factory=list)
    stacks: list[SeenStack] = field(default_factory=list)
    threads: list[ThreadSamples] = field(default_factory=list)  # the one that trains or fetches is first
    methods: dict[int, list[Method]] = field(default_factory=dict)  # by each loader that it may have fetched for


@dataclass
class Lines:
    """A burst as formats up to 2.1 have it: how often each line of user code was the innermost one."""

    rank: int
    samples: int
    counts: list[tuple[int, Frame, int]]  # phase, line, count; the phase is GPU_WORK if the stream had work
    worker: int = -1
    loader: int = -1
    roles: list[tuple[str, Frame | None, int]] = field(default_factory=list)  # the same samples by `roles`


class Branch(NamedTuple):
    path: tuple[str, ...]  # outermost first
    where: Frame | None
    samples: int


@dataclass
class Sampled:
    """The files that were open while a rank waited. Formats up to 2.1 have the trees of a burst so too."""

    rank: int
    kind: str  # a tree of `stack_profile`
    branches: list[Branch]
    loader: int = -1


@dataclass
class LoopState:
    """How a stalled rank came to be where it is."""

    rank: int
    step: int = 0
    handling: Raised | None = None
    backwards: int = 0
    skipped: int = 0  # backward passes that usually follow so many batches or calls of the model, and did not
    skipped_steps: list[int] = field(default_factory=list)  # the latest of them
    owes_backward: bool = False  # for the batch that it has now
    inferred: bool = False  # its latest call of the model trains nothing
    inferring: bool = False  # and its host is still inside that
    unused: list[str] = field(default_factory=list)  # the first parameters that its last backward did not reach
    unused_count: int = 0
    unused_at: Frame | None = None  # the line that uses the first of them, or the condition around that
    loops: int = 0  # around the training step, in the user's code
    loops_left: int = 0  # of those, the ones that it is outside of
    leaves_at: Frame | None = None  # the only line that breaks out of them
    skips_at: Frame | None = None  # the only line that can pass backward by
    condition_at: Frame | None = None  # the innermost `if` of the user's that it is under


@dataclass
class Flight:
    """The oldest unfinished collective of each group, from a stalled rank's flight recorder."""

    rank: int
    pending: list[Sync]
    called_at: Frame | None = None  # the line that called the first of them


@dataclass
class GpuFacts:
    index: int
    uuid: str
    name: str | None = None
    memory_mb: int | None = None
    power_limit_w: int | None = None
    max_clock_mhz: int | None = None
    driver: str | None = None
    unknown: dict[str, str] = field(default_factory=dict)  # field to NVML's reason


class GpuReading(NamedTuple):
    gpu: int  # a `GpuFacts.index`
    utilization_pct: int | None = None
    memory_mb: int | None = None
    power_w: int | None = None
    temperature_c: int | None = None
    clock_mhz: int | None = None
    reasons: int | None = None  # NVML's clock event bits
    processes: tuple[GpuProcess, ...] = ()


class GpuActivity(NamedTuple):
    """From NVML's GPM, on Hopper and newer."""

    gpu: int  # a `GpuFacts.index`
    sm_pct: int | None = None
    tensor_pct: int | None = None
    dram_pct: int | None = None


class GpuProcess(NamedTuple):
    pid: int
    memory_mb: int | None = None
    foreign: str | None = None  # its name, only if it is proven not to belong to the job


@dataclass
class GpuFault:
    """An event of the driver's."""

    gpu: int  # a `GpuFacts.index`
    xid: int | None = None  # None for an uncorrected ECC error


class HostReading(NamedTuple):
    cores: float | None = None  # that the job may use, after affinity and cgroup quota
    free_cores: float | None = None
    memory_free_mb: int | None = None  # until the nearer of the cgroup's limit and the machine's
    shm_used_mb: int | None = None
    shm_total_mb: int | None = None


class Attempt(NamedTuple):
    number: int
    us: int
    steps: int
    ended: str  # a state of the job, or the name of the finding that ended it
    repeated_us: int | None  # of training since its last checkpoint


class WallTime(NamedTuple):
    """Of one or more attempts. The first five add up to all of it."""

    start_up_us: int = 0
    training_us: int = 0
    hung_us: int = 0
    tear_down_us: int = 0
    between_attempts_us: int = 0
    useful_us: int = 0  # of the training: computing its steps, in the mean over the ranks
    evaluation_us: int = 0
    checkpoints_us: int = 0

    @property
    def total_us(self) -> int:
        return sum(self[:5])


@dataclass
class SetUp:
    """How the job's first rank on a node was started."""

    variables: dict[str, str] = field(default_factory=dict)  # of a fixed list
    git_commit: str | None = None  # of its script's folder


@dataclass
class JobFacts:
    id: str
    host: str = ""
    source: str = "probe"  # or "outside", "trace" or "dumps"
    command: list[str] = field(default_factory=list)  # with secrets masked
    earlier: WallTime | None = None  # up to this attempt's launch
    endings: list[str] = field(default_factory=list)  # how the latest of those attempts failed
    peak_tflops: float | None = None  # of one GPU, as the user gave it
    ignored: list[str] = field(default_factory=list)  # findings, by code or by code and cause
    attempts: list[Attempt] = field(default_factory=list)  # the latest of the earlier ones

    @property
    def can(self) -> Abilities:
        return abilities(self.source)


@dataclass
class Failure:
    """Of a process that had not yet become a rank."""

    rank: int | None = None  # that its launcher gave it
    exit_code: int | None = None
    error: Raised | None = None
    oom_killed: bool = False
    is_launcher: bool = False


@dataclass
class End:
    exit_code: int | None = None  # negative for a signal
    failure: Failure | None = None


@dataclass
class Tick:
    node: str  # the writer: one per `ddptop run`
    at_us: int  # Unix time on that node
    attempt: int = 0
    job: JobFacts | None = None
    facts: list[RankFacts] = field(default_factory=list)
    ranks: list[RankTick] = field(default_factory=list)
    gpu_facts: list[GpuFacts] = field(default_factory=list)
    gpus: list[GpuReading] = field(default_factory=list)
    gpu_faults: list[GpuFault] = field(default_factory=list)
    gpu_activity: list[GpuActivity] = field(default_factory=list)
    set_up: SetUp | None = None
    readings: dict[str, int] = field(default_factory=dict)  # of the node, by `reading_names`
    host: HostReading | None = None
    stacks: list[Stack] = field(default_factory=list)
    bursts: list[Burst] = field(default_factory=list)
    lines: list[Lines] = field(default_factory=list)
    sampled: list[Sampled] = field(default_factory=list)
    flights: list[Flight] = field(default_factory=list)
    standings: list[LoopState] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)  # topic to text; empty text withdraws it
    end: End | None = None
    interrupted: bool = False  # the job has just been told to end, by a signal
