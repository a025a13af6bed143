"""Takes a process's stacks, singly or in bursts: with py-spy, or else from inside."""

import random
import time
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple, TypeVar

from ...stacks.classify import Meaning, classify
from ...stacks.source_files import RawFrame, Sources
from ...wire import codes, procfs, roles
from ...wire.background import in_thread
from ...wire.debug import ignoring
from ...wire.samples import Burst, Stack
from ..probed import ProbedRank
from ..process import Process, RankProcess
from . import pyspy, questions
from .interning import Taken, interned

_BURST_S = 2
_BURST_HZ, _LOADING_HZ = 100, 200  # the second for a rank that is its own loader's only worker
_OTHERS_FROM_INSIDE_S = 0.5
_BUSY_THREAD_PCT = 10
_CHILDREN = 2
_FAILURES_IN_A_ROW = 5
_UNNAMED = "another thread"

T = TypeVar("T")
Raw = list[RawFrame]


class Target(NamedTuple):
    rank: int
    loader: int = -1
    worker: int = -1


class Sampler:
    def __init__(self, has_probe: bool) -> None:
        self.notice = ""
        self._has_probe = has_probe
        self._inside = False
        self._failures = 0

    def dump(self, since_ns: int | None, target: Target, process: Process, rank: RankProcess) -> Stack | None:
        """One stack. `since_ns` is the start of the stall that it is to show, if any."""
        probed = rank if isinstance(rank, ProbedRank) and process is rank else None
        began_ns, gpu_busy = time.monotonic_ns(), bool(probed and probed.gpu_busy)
        origin, raw, role = "py-spy", self._spy(process, rank, lambda: pyspy.dump(process.pid)), ""
        if raw is None:
            origin, raw = "inside", questions.stack(process)
        if probed and raw and not gpu_busy:
            role, raw = self._follow(probed, raw)
        if not raw or (since_ns is not None and not (isinstance(rank, ProbedRank) and rank.is_still(since_ns))):
            return None  # the stall ended first, so the stack may show something else
        stack = Stack(target.rank, rank.sources.stack(raw), target.worker, target.loader, origin, role=role)
        if probed:
            stack.beyond_step = probed.loop.beyond_step(stack.frames)
            stack.in_loop = probed.has_trained and probed.loop.is_inside(rank.sources.frames(raw))
            if since_ns is not None and not stack.in_loop:
                stack.waits_for = _waits_for(probed, _meaning(probed, raw)) or self._native_wait(probed)
        if since_ns is not None:
            stack.stall_age_us, stack.age_us, stack.gpu_busy = -since_ns // 1000, -began_ns // 1000, gpu_busy
            if probed and role in roles.INPUTS:
                relayed = [loader.id for loader in probed.facts.loaders if loader.relayed and role == roles.LOADER]
                probed.input_stall = since_ns, relayed[0] if relayed else -1
        return stack

    def _native_wait(self, rank: ProbedRank) -> str:
        """An idle process lets go of the GIL. py-spy sees one instant, so the probe must be silent too."""
        stuck = not questions.stack(rank) and self._spy(rank, rank, lambda: pyspy.sleeps_with_the_gil(rank.pid))
        return roles.NATIVE_CODE if stuck else ""

    def _follow(self, rank: ProbedRank, raw: Raw) -> tuple[str, Raw]:
        """The role and the stack. A wait for a thread is shown as that thread's stack, on top of the one that waits."""
        if (role := _meaning(rank, raw).role) != roles.THREAD:
            return role, raw
        behind = _making_input(rank, questions.other_threads(rank))
        behind = behind or _making_input(rank, self._children(rank, lambda pid: [pyspy.dump(pid)]))
        only_serves = not (rank.has_trained or rank.facts.has_optimizer)
        if only_serves and (behind is None or classify(rank.sources.telling(behind[1])).has_no_work):
            return roles.IDLE, raw
        return (behind[0], behind[1] + raw) if behind else (roles.UNFED, raw)

    def burst(self, survey: bool, target: Target, process: Process, rank: RankProcess) -> Burst | None:
        """Two seconds of stacks: of all of a rank's Python threads, or of the one in a worker that fetches."""
        probed = rank if isinstance(rank, ProbedRank) and process is rank else None
        before = questions.positions(probed) if probed else {}
        threads = self._threads(process, rank, is_loading=bool(before))
        main = threads[0].stacks
        if probed and not probed.meter.alive():
            drop_tear_down(main, rank.sources)
        if not main:
            return None
        if probed:
            moved = [loader for loader, at in questions.positions(probed).items() if at != before.get(loader)]
            loaders = moved + [loader for loader in before if loader not in moved and len(before) == 1]
            waits = any(_meaning(probed, list(raw)).role == roles.THREAD for raw in set(map(tuple, main)))
            if waits and not _making_input(probed, [raw for thread in threads if thread.name for raw in thread.stacks]):
                children = self._children(probed, lambda pid: pyspy.record(pid, 1))
                threads.append(Taken("a child process", "py-spy", pyspy.RATE_HZ, children))
        elif process is rank:
            loaders = [loader.id for loader in rank.facts.loaders if loader.num_workers == 0]
        else:
            loaders, threads = [target.loader], threads[:1]
        burst = Burst(target.rank, target.worker, target.loader, survey)
        loop = probed.loop if probed else None
        return interned(burst, threads, rank.sources, loop, lambda: questions.methods(process, loaders))

    def _threads(self, process: Process, rank: RankProcess, is_loading: bool) -> list[Taken]:
        """The one that trains or fetches comes first. On CUDA only the probe can tell whether the stream has work."""
        on_gpu = isinstance(rank, ProbedRank) and process is rank and rank.gpu_busy is not None
        rate_hz = _LOADING_HZ if is_loading else pyspy.RATE_HZ if on_gpu else _BURST_HZ
        before_ns, began_ns = procfs.scheduled_ns(process.pid) if process is rank else {}, time.monotonic_ns()
        spied = in_thread(
            lambda: self._spy(process, rank, lambda: pyspy.record_threads(process.pid, _BURST_S, rate_hz))
        )
        threads = []
        if on_gpu:
            samples = _repeated(lambda: questions.answer(rank, "sample", tuple[bool, Raw]))
            busy = [at for at, (has_work, _) in enumerate(samples) if has_work]
            threads.append(Taken("", "inside", pyspy.RATE_HZ, [raw for _, raw in samples], busy))
        if recorded := spied.result():
            names = ["", *(thread.name or _UNNAMED for thread in recorded[1:])]
            usages = _usages(process.pid, recorded, before_ns, began_ns)
            return threads + [
                Taken(name, "py-spy", rate_hz, thread.stacks, usage=usage)
                for name, thread, usage in zip(names, recorded, usages, strict=True)
            ]
        threads = threads or [Taken("", "inside", pyspy.RATE_HZ, _repeated(lambda: questions.stack(process)))]
        others = _repeated(lambda: questions.other_threads(rank), _OTHERS_FROM_INSIDE_S) if process is rank else []
        return [*threads, Taken(_UNNAMED, "inside", pyspy.RATE_HZ, [raw for stacks in others for raw in stacks])]

    def _children(self, rank: ProbedRank, take: Callable[[int], list[Raw]]) -> list[Raw]:
        """The stacks of the latest processes that it started, less the frames that they inherited."""
        workers = {worker.pid for loader in list(rank.loaders.values()) for worker in list(loader.workers.values())}
        stacks = []
        for pid in [pid for pid in procfs.children(rank.pid) if pid not in workers and not self._inside][-_CHILDREN:]:
            with ignoring(pyspy.SpyFailed):
                stacks += take(pid)
        return [list(takewhile(lambda at: not at[0].endswith("/multiprocessing/process.py"), raw)) for raw in stacks]

    def _spy(self, process: Process, rank: RankProcess, take: Callable[[], T]) -> T | None:
        """py-spy's stacks, or None to take them from inside the process."""
        if self._inside or (self._has_probe and not rank.sources.is_utf8):  # py-spy drops other files' frames
            return None
        try:
            stacks = take()
        except pyspy.SpyUnavailable as error:
            self._fall_back(str(error))
        except pyspy.SpyFailed as error:
            self._failures += process.meter.alive()
            if self._failures >= _FAILURES_IN_A_ROW:
                self._fall_back(f"py-spy keeps failing ({error}).")
        else:
            self._failures = 0
            return stacks
        return None

    def _fall_back(self, reason: str) -> None:
        if self._has_probe:
            self._inside = True
            self.notice = f"{reason} Without py-spy, ddptop gets no stack traces while the GIL is held."


def _usages(
    pid: int, recorded: list[pyspy.Recorded], before_ns: dict[int, tuple[int, int]], began_ns: int
) -> list[tuple[int | None, int | None, int | None]]:
    """Each thread's, as in `Taken`. Who holds the GIL takes a further burst, so only busy threads get one."""
    after_ns, for_ns = procfs.scheduled_ns(pid) if before_ns else {}, time.monotonic_ns() - began_ns
    percents: dict[int | None, list[int]] = {
        thread: [round(100 * (new - old) / for_ns) for new, old in zip(own, before_ns.get(thread, (0, 0)), strict=True)]
        for thread, own in after_ns.items()
    }
    held: dict[int | None, int] = {}
    if any(percents.get(thread.id, [0])[0] >= _BUSY_THREAD_PCT and thread.name for thread in recorded[1:]):
        with ignoring(pyspy.SpyFailed):
            held = {thread.id: len(thread.stacks) for thread in pyspy.record_threads(pid, 1, 100, with_gil=True)}
    return [
        (percents[thread.id][0], percents[thread.id][1], held.get(thread.id)) if thread.id in percents else (None,) * 3
        for thread in recorded
    ]


def drop_tear_down(stacks: list[Raw], sources: Sources) -> None:
    """For a burst that ended with its process. What followed the last work is no part of any step."""
    while stacks and classify(sources.frames(stacks[-1])).phase in (codes.HOST, codes.BLOCKED):
        stacks.pop()


def _meaning(rank: ProbedRank, raw: Raw) -> Meaning:
    frames = rank.sources.telling(raw)
    return classify(frames, rank.loop.role_of(frames))


def _making_input(rank: ProbedRank, others: list[Raw]) -> tuple[str, Raw] | None:
    """Of other threads' stacks, the first that is at work on input, with the role that it gives a wait for it."""
    for raw in dict.fromkeys(map(tuple, others)):
        frames = rank.sources.telling(raw)
        if role := classify(frames, rank.loop.role_in_another_thread(frames)).role_behind_a_wait:
            return role, list(raw)
    return None


def _waits_for(rank: ProbedRank, meaning: Meaning) -> str:
    """For a stall outside the training loop: work from outside, or a lock of its own. Empty if that is not known."""
    others = questions.other_threads(rank) if meaning.waits_for_a_message else []
    if meaning.serves or any(classify(rank.sources.frames(raw)).serves for raw in others):
        return roles.REQUEST
    return roles.LOCK if meaning.waits_for_a_lock else ""


def _repeated(take: Callable[[], T | None], seconds: float = _BURST_S) -> list[T]:
    samples, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline and (sample := take()):
        samples.append(sample)
        time.sleep(random.uniform(0, 2 / pyspy.RATE_HZ))
    return samples
