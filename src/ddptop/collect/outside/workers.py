"""A rank's DataLoader workers, from /proc and from stacks taken while the rank starves."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future

from ...wire import codes, ring
from ...wire.samples import LoaderTick, WorkerRow
from .. import procfs, pyspy
from ..background import in_thread
from ..frames import RawFrame, bare
from ..process import Process

_MAX_DUMPS = 8  # a second, of one rank's workers
_FRESH_NS = 3_000_000_000


class Worker(Process):
    def __init__(self, pid: int, folder: str) -> None:
        super().__init__(pid, folder, ring.WORKER)
        self.identity: Future[tuple[int, int] | None] = in_thread(lambda: _identify(pid))
        self.stack: list[RawFrame] = []
        self.seen_ns = 0  # when that stack was taken
        self.since_ns = 0  # when it was first seen in this state
        self.delivered_ns = 0
        self._writes = procfs.write_calls(pid)
        self._dump: Future[list[RawFrame]] | None = None

    @property
    def state(self) -> int:
        if not self.stack or time.monotonic_ns() - self.seen_ns > _FRESH_NS:
            return codes.UNKNOWN
        return codes.IDLE if _is_idle(self.stack) else codes.FETCHING

    def look(self) -> None:
        self._dump = self._dump or in_thread(lambda: pyspy.dump(self.pid))

    def poll(self) -> None:
        now_ns, writes = time.monotonic_ns(), procfs.write_calls(self.pid)
        if writes != self._writes:  # it hands each batch over through a pipe
            self._writes, self.delivered_ns, self.since_ns = writes, now_ns, now_ns
        if self._dump is not None and self._dump.done():
            done, self._dump, before = self._dump, None, self.state
            with contextlib.suppress(pyspy.SpyFailed):
                self.stack, self.seen_ns = done.result(), now_ns
                self.since_ns = self.since_ns if self.state == before else now_ns

    def row(self, number: int) -> WorkerRow:
        state = self.state
        for_ms = None if state == codes.UNKNOWN else (time.monotonic_ns() - self.since_ns) // 1_000_000
        return WorkerRow(number, self.pid, state, for_ms, usage=self.meter.usage())


class Loader:
    def __init__(self, seed: int | None) -> None:
        self.seed = seed  # which the workers of one iterator share
        self.workers: dict[int, Worker] = {}

    @property
    def next_worker(self) -> int | None:
        """Once the others have filled their queues and gone idle, the one that still fetches is owed."""
        states = {number: worker.state for number, worker in self.workers.items()}
        busy = [number for number, state in states.items() if state == codes.FETCHING]
        if codes.UNKNOWN in states.values():
            return None
        return min(busy, key=lambda number: self.workers[number].since_ns, default=None)


class Crew:
    def __init__(self, folder: str) -> None:
        self.loaders: dict[int, Loader] = {}
        self._folder = folder
        self._workers: dict[int, Worker] = {}  # by pid

    @property
    def delivered_ns(self) -> int:
        return max((worker.delivered_ns for worker in self._workers.values()), default=0)

    @property
    def in_use(self) -> int:
        """The loader with a worker that is fetching, or else the one that delivered last."""

        def activity(number: int) -> tuple[bool, int]:
            workers = self.loaders[number].workers.values()
            return any(each.state == codes.FETCHING for each in workers), max(
                (each.delivered_ns for each in workers), default=0
            )

        return max(self.loaders, key=activity, default=0)

    def update(self, pids: Sequence[int]) -> None:
        self._workers = {pid: self._workers.get(pid) or Worker(pid, self._folder) for pid in pids}
        for loader in self.loaders.values():
            loader.workers = {number: each for number, each in loader.workers.items() if each.pid in self._workers}

    def poll(self) -> None:
        seated = {worker.pid for loader in self.loaders.values() for worker in loader.workers.values()}
        for worker in self._workers.values():
            worker.poll()
            if worker.pid not in seated and worker.identity.done():
                self._seat(worker)

    def look(self) -> None:
        for worker in sorted(self._workers.values(), key=lambda worker: worker.seen_ns)[:_MAX_DUMPS]:
            worker.look()

    def ticks(self) -> list[LoaderTick]:
        return [
            LoaderTick(
                number, [worker.row(each) for each, worker in sorted(loader.workers.items())], loader.next_worker
            )
            for number, loader in self.loaders.items()
        ]

    def _seat(self, worker: Worker) -> None:
        seed, number = worker.identity.result() or (None, None)
        loaders = self.loaders.values()
        loader = next((each for each in loaders if each.workers and each.seed == seed), None)
        loader = loader or next((each for each in loaders if not each.workers), None)
        loader = loader or self.loaders.setdefault(len(self.loaders), Loader(seed))
        loader.seed = seed
        if number is None or number in loader.workers:
            number = next(each for each in itertools.count() if each not in loader.workers)
        loader.workers[number] = worker


def _identify(pid: int) -> tuple[int, int] | None:
    """Its iterator's seed and its id. A spawned worker may take seconds to reach its loop."""
    for _ in range(4):
        try:
            if numbers := pyspy.whole_numbers(pid, "_worker_loop", ("base_seed", "worker_id")):
                return numbers[0], numbers[1]
        except pyspy.SpyUnavailable:
            break
        except pyspy.SpyFailed:
            pass
        time.sleep(0.5)
    return None


def _is_idle(stack: Sequence[RawFrame]) -> bool:
    """Whether its loop waits on the queue of indices."""
    for (file, _, function), (_, _, caller) in itertools.pairwise(stack):
        if caller == "_worker_loop":
            return bare(function) in ("get", "is_alive") and ("/multiprocessing/" in file or "/_utils/" in file)
    return True
