"""A loader's workers, from the rank's view of their queues and from their own rings."""

import time
from collections import deque

import msgspec

from ..stacks.source_files import Sources
from ..wire import codes, procfs, ring
from ..wire.debug import dropped
from ..wire.samples import Held, LoaderTick, SlowFetch, WorkerRow
from ..wire.text import printable
from .process import Process

QueueRow = tuple[int, int, int, int, int]  # id, pid, outstanding, parked, not yet begun

_SLOW_FACTOR = 4
_SLOW_FLOOR_US = 20_000


class _Inspection(msgspec.Struct):
    generators: list[tuple[str, Held]] = []  # those in use, by a hash of their state after the first fetch
    largest: Held | None = None


class Worker(Process):
    def __init__(self, queue: QueueRow, folder: str) -> None:
        super().__init__(queue[1], folder, ring.WORKER)
        self.queue = queue
        self.state = codes.STARTING
        self.since_ns: int | None = None
        self.inspection: _Inspection | None = None

    def fetches(self) -> list[tuple[int, ...]]:
        try:
            slot = self.ring.slot() if self.open_ring() and self.ring else None
            if slot is None or self.ring is None:
                return []
            self.since_ns, self.state, _ = slot
            if self.inspection is None:
                self.inspection = msgspec.convert(self.ring.news(ring.FACTS), _Inspection | None)
            return list(ring.WORKER.record.iter_unpack(self.ring.take(slot)))
        except (ring.DamagedRing, msgspec.ValidationError):
            dropped()
            self.state = codes.UNKNOWN
            return []

    def row(self, probed_for_s: float) -> WorkerRow:
        number, pid, outstanding, parked, not_begun = self.queue
        usage = self.meter.usage()
        state = self.state if 0 <= self.state < len(codes.WORKER_STATES) else codes.UNKNOWN
        for_ms = None if self.since_ns is None else max(0, time.monotonic_ns() - self.since_ns) // 1_000_000
        if usage is procfs.GONE:
            # One that came and went between two looks left no sign of how it ended.
            state, for_ms = codes.DEAD if state in (codes.IDLE, codes.FETCHING) else codes.DONE, None
        elif self.since_ns is None:
            age_s = procfs.age_s(self.meter.started)
            state, for_ms = (codes.UNKNOWN, None) if age_s > probed_for_s else (state, round(age_s * 1000))
        ready = None
        if state != codes.UNKNOWN:
            ready = max(parked, outstanding + parked - not_begun - (state in (codes.FETCHING, codes.DEAD)))
        return WorkerRow(number, pid, state, for_ms, outstanding, parked, ready, usage)


class Loader:
    def __init__(self, number: int, folder: str) -> None:
        self.workers: dict[int, Worker] = {}  # by id
        self.next_worker: int | None = None
        self._folder = folder
        self._tick = LoaderTick(number)
        self.position: int | None = None  # until the next tick has told of it
        self._unopened: list[Worker] = []
        self._changed = False
        self._inspected = False
        self._copied_mb = 0
        self._recent_us: deque[int] = deque(maxlen=32)

    def update(self, queues: list[QueueRow], next_worker: int) -> None:
        self.next_worker = next_worker if next_worker >= 0 else None
        pids = {row[1] for row in queues}
        for number, worker in list(self.workers.items()):
            if worker.pid not in pids:
                self._drain(number, worker)
                worker.close(remove=False)
                del self.workers[number]
                self._changed = True
        for row in queues:
            if row[0] in self.workers:
                self.workers[row[0]].queue = row
            else:
                self.workers[row[0]] = Worker(row, self._folder)
                self._changed = True
        self._unopened = [worker for worker in self.workers.values() if worker.ring is None]
        self.open_rings()

    def open_rings(self) -> None:
        """A worker removes its ring when it ends, so the file must be opened soon."""
        self._unopened = [worker for worker in self._unopened if not worker.open_ring()]

    def tick(self, detailed: bool, probed_for_s: float, sources: Sources) -> LoaderTick | None:
        for number, worker in self.workers.items():
            self._drain(number, worker)
        tick, self._tick = self._tick, LoaderTick(self._tick.id)
        if self._changed or (self.workers and detailed):
            tick.workers = [worker.row(probed_for_s) for _, worker in sorted(self.workers.items())]
            tick.next_worker = self.next_worker
            self._changed = False
        tick.position, self.position = self.position, None
        copied_mb = sum([worker.meter.copied_mb for worker in self.workers.values()])
        if copied_mb != self._copied_mb:
            tick.copied_mb = self._copied_mb = copied_mb
        if not self._inspected:
            self._compare_datasets(tick, sources)
        return None if tick == LoaderTick(tick.id) else tick

    def _compare_datasets(self, tick: LoaderTick, sources: Sources) -> None:
        def placed(held: Held) -> Held:
            return Held(printable(held.name)[:80], sources.placed(held.where), held.items)

        seen = [worker.inspection for worker in self.workers.values() if worker.inspection]
        if seen and len(seen) >= min(2, len(self.workers)):
            self._inspected, tick.largest = True, seen[0].largest and placed(seen[0].largest)
            shared = [
                held for state, held in seen[0].generators if len(seen) > 1 and (state, held) in seen[1].generators
            ]
            tick.generator = placed(shared[0]) if shared else None

    def _drain(self, number: int, worker: Worker) -> None:
        tick = self._tick
        for fetch in worker.fetches():
            wall_ns, cpu_ns, delay_ns, count = fetch[:4]
            wall_us = max(1, wall_ns // 1000)
            usual_us = (
                sorted(self._recent_us)[len(self._recent_us) // 3]
                if wall_us > _SLOW_FLOOR_US and self._recent_us
                else wall_us
            )
            if wall_us > _SLOW_FACTOR * usual_us and len(tick.slow) < 4:
                tick.slow.append(SlowFetch(number, wall_us // 1000, fetch[4:-1][:count]))
            elif fetch[-1] == 1:
                continue  # a new worker's first fetch pays for its imports and page faults
            self._recent_us.append(wall_us)
            tick.fetch_us.append(round(wall_us, 2 - len(str(wall_us))))
            tick.cpu_us += cpu_ns // 1000
            tick.delay_us += delay_ns // 1000
