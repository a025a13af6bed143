"""Folds in what is measured from outside: stack samples, memory and GPUs."""

from collections import Counter
from collections.abc import Iterable
from operator import add

from ..stacks.stack_profile import FILES, Sample
from ..wire import reading_names as names
from ..wire import roles
from ..wire.codes import BLOCKED
from ..wire.samples import GpuProcess, GpuReading, RankTick, Tick
from . import gpu_idle, pause_kinds
from .series import with_readings
from .state import RankState
from .totals import GpuState, NodeState, StreamAverages

_GPU_READING_AGE_US = 1_500_000  # it is taken a tick early, and looks back up to a second
_AVERAGED_TICKS = 30
_FAULTS_KEPT = 8
FILES_FULL = 0.9
_THERMAL_BITS = 0x20 | 0x40
_HARDWARE_BITS = 0x8 | 0x80
_SLOWED = 0.9  # of a GPU's top clock
_SMOOTHING = 0.2  # the weight of a new reading


def fold_samples(rank: RankState, samples: Iterable[Sample]) -> None:
    rank.stack_profile = rank.stack_profile.with_added(samples)
    for number, loader in rank.loaders.items():
        mounts: Counter[str] = Counter()
        for sample in rank.stack_profile.in_tree(FILES, number):
            mounts.update(dict.fromkeys(sample.path[:1], sample.samples))
        loader.mount = max(mounts, key=mounts.__getitem__, default=loader.mount)


def fold_stream(rank: RankState, tick: RankTick) -> None:
    rank.stream = view = tick.stream
    trained = _is_under_way(rank) and any(span.steps or span.batches for span in tick.spans)
    if view is not None and trained:
        old = rank.stream_averages or StreamAverages()
        weight = 1 / min(old.ticks + 1, _AVERAGED_TICKS)
        rank.stream_averages = StreamAverages(
            round(old.ahead + weight * (view.ahead - old.ahead), 3),
            round(old.launch_gaps + weight * (view.launch_gaps - old.launch_gaps), 3),
            round(old.hidden_data_wait + weight * (view.hidden_data_wait - old.hidden_data_wait), 3),
            old.ticks + 1,
        )


def _is_under_way(rank: RankState) -> bool:
    """Whether a reading of its GPU no longer covers any of its warm-up."""
    return rank.warm_up_us is not None and rank.total_us - rank.warm_up_us > _GPU_READING_AGE_US


def fold_resources(rank: RankState, tick: RankTick) -> None:
    """A reading counts once work has followed it, so that what a job frees as it ends never hides a leak."""
    if rank.warm_up_us is None or not any(span.steps or span.batches for span in tick.spans):
        return
    readings = dict(tick.readings)
    if rank.usage and rank.usage.memory_mb is not None:
        workers = [row.usage for loader in rank.loaders.values() for row in loader.workers if row.usage]
        readings[names.MEMORY_MB] = rank.usage.memory_mb + sum([usage.memory_mb or 0 for usage in workers])
    if tick.files:
        readings[names.OPEN_FILES] = tick.files.number
    if tick.allocator_mb:  # the last one before a crash matters most
        rank.series = with_readings(rank.series, rank.at_us, {names.ALLOCATED_MB: tick.allocator_mb[0][0]})
    (at_us, readings, files), rank.last_readings = (
        rank.last_readings or (0, {}, None),
        (rank.at_us, readings, tick.files),
    )
    rank.series, known = with_readings(rank.series, at_us, readings), rank.files
    if files and (known is None or known.number < FILES_FULL * known.limit or files.number > known.number):
        rank.files = files


def fold_gpu_memory(rank: RankState, tick: RankTick, gpu: GpuReading | None) -> None:
    """The probe tells how much of the card is in use outside torch, and NVML how much of that other processes have."""
    before, rank.gpu_memory = rank.gpu_memory, tick.gpu_memory or rank.gpu_memory
    if (memory := rank.gpu_memory) is None:
        return
    context_mb, others_mb = rank.outside_torch_mb or (None, None)
    if gpu and not tick.death and (own := own_process(gpu, rank.facts.pid, memory.reserved_mb or 0)):
        others_mb = sum(process.memory_mb or 0 for process in gpu.processes if process is not own)
    is_new = before is None or before.outside_mb != memory.outside_mb or (rank.outside_torch_mb or (0, None))[1] is None
    if memory.outside_mb is not None and is_new and memory.outside_mb > (others_mb or 0):
        context_mb = memory.outside_mb - (others_mb or 0)
    rank.outside_torch_mb = context_mb, others_mb


def own_process(gpu: GpuReading, pid: int | None, reserved_mb: int) -> GpuProcess | None:
    """In a container, NVML has other pids. It is then the process that is nearest in size."""
    if own := next((process for process in gpu.processes if process.pid == pid), None):
        return own
    unnamed = [process for process in gpu.processes if not process.foreign] or gpu.processes
    return min(unnamed, key=lambda process: abs((process.memory_mb or 0) - reserved_mb), default=None)


def fold_node(node: NodeState, tick: Tick, ranks: list[RankState], worked: bool) -> None:
    training = any(rank.warm_up_us is not None and rank.now for rank in ranks)
    node.host = tick.job.host if tick.job else node.host
    node.notices = {topic: text for topic, text in {**node.notices, **tick.notices}.items() if text}
    for facts in tick.gpu_facts:
        node.gpus.setdefault(facts.index, GpuState(facts)).facts = facts
    for reading in tick.gpus:
        if (gpu := node.gpus.get(reading.gpu)) is not None:
            gpu.reading, gpu.at_us = reading, tick.at_us
            if training:
                _count_gpu(gpu, reading)
    for activity in tick.gpu_activity if worked else ():
        if (gpu := node.gpus.get(activity.gpu)) is not None:
            gpu.activity = activity
    for rank in ranks if tick.gpus else ():
        _note_waiting_gpu(rank, node)
    if tick.gpus and any(map(_is_under_way, ranks)):
        _rate_gpus(node, tick, worked)
    for fault in tick.gpu_faults:
        if (gpu := node.gpus.get(fault.gpu)) is not None:
            gpu.faults = [*[each for each in gpu.faults if each[1] != fault][1 - _FAULTS_KEPT :], (tick.at_us, fault)]
    node.series = with_readings(node.series, tick.at_us, tick.readings) if tick.readings else node.series
    host, node.interrupted = tick.host, node.interrupted or tick.interrupted
    if host is not None and host.memory_free_mb is not None:
        node.series = with_readings(node.series, tick.at_us, {names.FREE_MB: host.memory_free_mb})
    if host is None or not training:
        return
    node.reading = host
    if host.free_cores is not None:
        earlier = host.free_cores if node.free_cores is None else node.free_cores
        node.free_cores = round(earlier + _SMOOTHING * (host.free_cores - earlier), 3)
    if host.shm_used_mb is not None and host.shm_total_mb and host.shm_used_mb >= (node.fullest_shm or (0,))[0]:
        node.fullest_shm = (host.shm_used_mb, host.shm_total_mb)
    if host.memory_free_mb is not None:
        least_mb = host.memory_free_mb if node.least_free_mb is None else node.least_free_mb
        node.least_free_mb = min(host.memory_free_mb, least_mb)


def _rate_gpus(node: NodeState, tick: Tick, worked: bool) -> None:
    """A utilisation counts once work has followed it, so that a job's tear-down is never averaged in."""
    for reading in tick.gpus:
        gpu, pct = node.gpus.get(reading.gpu), reading.utilization_pct
        if gpu is None or pct is None:
            continue
        count, total, squares = map(add, gpu.unrated, (1, pct, pct**2))
        if worked:
            gpu.rated += count
            gpu.utilization_pct += total
            gpu.utilization_squares += squares
        gpu.unrated = (0, 0, 0) if worked else (count, total, squares)


def _note_waiting_gpu(rank: RankState, node: NodeState) -> None:
    now = rank.now
    if now and now.for_us > _GPU_READING_AGE_US and (now.phase == BLOCKED or (rank.waiting and rank.flight)):
        named = [gpu for gpu in node.gpus.values() if gpu.facts.uuid in rank.facts.gpus[:1]]
        for gpu in named + gpus_by_pid(rank.facts.pid, node):
            gpu.while_waiting = gpu.reading


def own_reading(rank: RankState, node: NodeState, tick: Tick) -> GpuReading | None:
    """NVML's, of the rank's GPU in this tick."""
    for reading in tick.gpus if rank.facts.gpus else ():
        if reading.gpu in node.gpus and node.gpus[reading.gpu].facts.uuid == rank.facts.gpus[0]:
            return reading
    return None


def gpus_by_pid(pid: int | None, node: NodeState) -> list[GpuState]:
    """Without a UUID from inside the rank, or with that of a MIG slice, NVML's process lists must do."""
    return [
        gpu
        for gpu in node.gpus.values()
        if gpu.reading and any(process.pid == pid for process in gpu.reading.processes)
    ]


def _count_gpu(gpu: GpuState, reading: GpuReading) -> None:
    gpu.readings += 1
    top_mhz, reasons = gpu.facts.max_clock_mhz, reading.reasons or 0
    if (
        reasons & (_THERMAL_BITS | _HARDWARE_BITS)
        and top_mhz
        and reading.clock_mhz
        and reading.clock_mhz < _SLOWED * top_mhz
    ):
        gpu.slowed_mhz += reading.clock_mhz
        gpu.thermal += bool(reasons & _THERMAL_BITS)
        gpu.hardware += not reasons & _THERMAL_BITS
    for process in reading.processes:
        if process.foreign:
            gpu.crowded += 1
            gpu.foreign = f"{process.foreign} (pid {process.pid})"
            break


def sum_up_samples(rank: RankState) -> None:
    rank.pause_shares, rank.relayed = pause_kinds.shares_of(rank), _relayed(rank)
    rank.launch_shares = gpu_idle.launch_shares(rank.host_lines) if rank.host_lines else None


def _relayed(rank: RankState) -> int:
    """The loader that a thread iterates over, if most of the rank's own input is a wait for that thread."""
    if not (relayed := [loader.id for loader in rank.facts.loaders if loader.relayed]):
        return -1
    looks = rank.stack_profile.looks(roles.INPUTS)
    relayed = relayed if looks[roles.LOADER] > looks.total() / 2 else []
    return max(relayed, key=lambda each: rank.loaders[each].tally.fetch_us if each in rank.loaders else 0, default=-1)
