"""Which process is which rank, and when a new attempt has begun."""

import os
from collections.abc import Callable

from ..wire import procfs, ring
from ..wire.debug import dropped, ignoring
from ..wire.runtime import ASK_SUFFIX
from .probed import ProbedRank
from .strangers import Stranger
from .suspensions import Suspensions

_Start = Callable[[str, list[int]], None]


class Roster:
    def __init__(self, folder: str, attempt: int, family: str | None = None, start_job: _Start | None = None) -> None:
        """With a `family`, only those processes are ranks. With `start_job`, any other family is a job of its own."""
        self._family, self._start_job = family, start_job
        self._strangers: dict[int, Stranger] = {}  # whose records are not read until it is known whose they are
        self._given_away: set[str] = set()
        self.attempt = attempt
        self.ranks: dict[int, ProbedRank] = {}
        self.notices: dict[str, str] = {}
        self.suspensions = Suspensions()
        self._folder = folder
        self._processes: dict[int, ProbedRank] = {}
        self._refused: set[int] = set()
        self._begun = False  # some rank had, by the last tick

    def poll(self) -> None:
        for name in self._names(ring.RANK.suffix, ".failed"):
            stem, suffix = os.path.splitext(name)
            if suffix == ring.RANK.suffix and stem.isdecimal():
                self._admit(int(stem))
            elif suffix == ".failed":
                self.notices["ring"] = (
                    f"Some processes are not watched: their event buffers could not be created ({stem[:12]}). "
                    "Set DDPTOP_RUNTIME_DIR to a local folder with room."
                )
        self._sort_strangers()
        self._read(ProbedRank.poll)

    def glance(self) -> None:
        """Between ticks."""
        self._read(ProbedRank.glance)

    def _read(self, read: Callable[[ProbedRank], None]) -> None:
        for process in list(self._processes.values()):
            try:
                read(process)
            except ring.DamagedRing as error:
                self.refuse(process.pid, error)

    def refuse(self, pid: int, error: Exception) -> None:
        self._refused.add(pid)
        self.notices["damaged"] = f"Process {pid} is no longer watched: its event buffer is damaged ({error})."
        if (process := self._processes.pop(pid, None)) is not None:
            process.close(remove=False)
            self.ranks = {number: rank for number, rank in self.ranks.items() if rank is not process}

    def unbegun(self) -> list[int] | None:
        """The pids of the ranks that have had no batch yet. None while there is no live rank. Any thread may ask."""
        live = [rank for rank in list(self._processes.values()) if not rank.gone]
        return [rank.pid for rank in live if not rank.has_begun] if live else None

    def has_newcomers(self) -> bool:
        self.poll()
        return bool(self.ranks) and len(self._processes) > len(self.ranks)

    def settle(self) -> None:
        """Give new processes their ranks. A rank that changes hands, as in a restart, begins an attempt."""
        self._reassign()
        self._begun = any(rank.has_begun for rank in self.ranks.values())

    def _reassign(self) -> None:
        assigned = {rank.pid for rank in self.ranks.values()}
        waiting = [rank for rank in self._processes.values() if rank.pid not in assigned and rank.facts.torch]
        renumbered = any(rank.claims.rank not in (None, number) for number, rank in self.ranks.items())
        if not waiting and not renumbered:
            return
        running = [rank for rank in self.ranks.values() if not rank.gone and (not self._begun or rank.meter.alive())]
        if any(rank.claims.rank is not None for rank in running):
            # A rank's own helper inherits RANK, and may run a model, but it is no rank.
            waiting = [rank for rank in waiting if rank.claims.joined or rank.claims.rank not in (None, *self.ranks)]
        by_rank = _assign_ranks([*running, *waiting])
        moved = any(rank.pid in assigned and self.ranks.get(number) is not rank for number, rank in by_rank.items())
        # With MPI, numbers are guessed until the rendezvous ends. They may swap while no time is on record.
        swapped = (
            not self._begun
            and by_rank.keys() >= self.ranks.keys()
            and assigned <= {rank.pid for rank in by_rank.values()}
        )
        taken = any(self.ranks.get(number, rank) is not rank for number, rank in by_rank.items())
        if (moved or taken) and not swapped:
            if not self._drained():
                return
            self.attempt += 1
            self.ranks = {}
        self.ranks = dict(sorted({**self.ranks, **by_rank}.items()))
        for number, rank in by_rank.items():
            rank.facts_changed |= rank.facts.rank != number
            rank.facts.rank = number

    def sweep(self) -> None:
        """Drop the files of processes that ended without being ranks, or without tidying up."""
        assigned = {rank.pid for rank in self.ranks.values()}
        for pid, process in list(self._processes.items()):
            if pid not in assigned and (process.gone or not process.meter.alive()):
                process.close()
                del self._processes[pid]
        in_use = {
            worker.pid
            for rank in self.ranks.values()
            for loader in rank.loaders.values()
            for worker in loader.workers.values()
        }
        for name in self._names(ring.WORKER.suffix, ASK_SUFFIX) if self._family is None else ():
            stem = name.partition(".")[0]
            if stem.isdecimal() and int(stem) not in in_use and not procfs.is_alive(int(stem)):
                with ignoring(OSError):
                    os.unlink(os.path.join(self._folder, name))

    def _drained(self) -> bool:
        """Whether the ranks that have ended have had their last tick, which belongs to their own attempt."""
        return all(rank.gone or rank.meter.alive() for rank in self.ranks.values())

    def _admit(self, pid: int) -> None:
        if pid not in self._processes and pid not in self._refused and pid not in self._strangers:
            self._strangers[pid] = Stranger(pid, self._folder)

    def _sort_strangers(self) -> None:
        separate: dict[str, list[int]] = {}
        everyone = list(self._strangers.values())
        for stranger in everyone:
            stranger.look()
        for pid, stranger in sorted(self._strangers.items()):
            if (is_ours := self._is_ours(stranger, everyone)) is None:
                continue
            del self._strangers[pid]
            if is_ours:
                try:
                    self._processes[pid] = process = ProbedRank(pid, self._folder, self.suspensions)
                    process.claims.family = stranger.rendezvous
                except (ring.DamagedRing, OSError) as error:
                    self.refuse(pid, error)
            else:
                self._refused.add(pid)
                if stranger.rendezvous or stranger.has_worked:
                    separate.setdefault(stranger.family, []).append(pid)
        for family in separate.keys() - self._given_away if self._start_job else ():
            assert self._start_job is not None
            self._given_away.add(family)
            self._start_job(family, separate[family])

    def _is_ours(self, stranger: Stranger, everyone: list[Stranger]) -> bool | None:
        """None while it may yet join this job's process group."""
        if self._family is not None:
            return stranger.family == self._family if stranger.is_settled or stranger.family == self._family else None
        if stranger.rendezvous in self._given_away:
            return False
        others = [other for other in self._processes.values() if self._given_away or other.meter.alive()]
        if self._start_job is None or not others or stranger.is_damaged:
            return True
        if any(procfs.descends_from(stranger.pid, other.pid) for other in others):  # a helper, or a rank of mp.spawn
            return True
        if stranger.rendezvous is None:
            return False if stranger.is_settled else None
        families = [(self._rendezvous_of(other), other) for other in others]
        if any(family == stranger.rendezvous for family, _ in families):
            return True
        # A process that has joined no group yet may be about to, unless it trains already or the group is full.
        members = sum(other.rendezvous == stranger.rendezvous for other in everyone)
        is_full = stranger.group_size is not None and members >= stranger.group_size
        if is_full or stranger.has_worked or all(family or other.has_trained for family, other in families):
            return False
        return stranger.awaits_others or None

    def _rendezvous_of(self, process: ProbedRank) -> str | None:
        """Its claims are read only once a second, and it may have joined and begun to train since then."""
        if process.claims.family is None:
            (latest := Stranger(process.pid, self._folder)).look()
            return latest.rendezvous
        return process.claims.family

    def _names(self, *suffixes: str) -> list[str]:
        try:
            return [name for name in os.listdir(self._folder) if name.endswith(suffixes)]
        except OSError:
            dropped()
            self.notices["folder"] = "The runtime folder is gone, so new ranks, workers and viewers cannot join."
            return []


def _assign_ranks(processes: list[ProbedRank]) -> dict[int, ProbedRank]:
    """Processes that know their rank push aside those that do not, such as the parent of mp.spawn."""
    by_rank: dict[int, ProbedRank] = {}
    for rank in sorted(processes, key=lambda rank: not rank.claims.joined):
        if rank.claims.rank is not None:
            by_rank.setdefault(rank.claims.rank, rank)
    if by_rank:
        return by_rank
    by_rank = {rank.facts.rank: rank for rank in processes if rank.facts.rank >= 0}
    for rank in processes:
        if rank.facts.rank < 0:
            by_rank[max(by_rank, default=-1) + 1] = rank
    return by_rank
