"""This process as a rank: the phase that it is in, its counters and its ring."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import torch

from ..wire import ring
from ..wire.codes import HOST
from ..wire.ring import GROUP, LAST_STAMP, LOADER, NBYTES, OP, PHASE, SEQ, SINCE_NS, STAMP, WORKER_ID
from ..wire.runtime import JOB_VARIABLE
from . import aide, guard
from .clock import Clock, HostClock, Ledger, UnstartedClock

SyncFields = tuple[int, int, int, int]  # group, seq, op, nbytes
NO_SYNC: SyncFields = (0, 0, 0, 0)


class Rank:
    """Hooks act only on `thread`, so no lock is needed. It is None where the probe must stay inert."""

    def __init__(self) -> None:
        self.requests: dict[str, Callable[[dict[str, Any]], object]] = {}
        self.resets: list[Callable[[], None]] = []
        self.reset(threading.main_thread().ident)

    def reset(self, thread: int | None) -> None:
        self.thread = thread
        self.ring: ring.RingWriter | None = None
        self.clock: Clock = UnstartedClock()
        self.started = False
        self.phase = HOST
        self.steps = 0
        self.batches = 0
        self.backwards = 0
        self.flags = 0
        self.sync = NO_SYNC  # the latest that it entered
        self.loader = -1
        self.worker = -1
        self.between_steps: Callable[[], None] | None = None
        self.facts: dict[str, Any] = {"loaders": [], "groups": [], "killed_workers": [], "gpus": []}
        for reset in self.resets:
            reset()

    def after_fork(self) -> None:
        """A rank's child is no rank, but the child of a plain process may become one."""
        inert = self.thread is None or self.facts.get("joined")
        self.reset(None if inert else threading.get_ident())

    def recover(self) -> None:
        """The hook that would have ended the phase in progress may be off now."""
        if threading.get_ident() == self.thread:
            self.phase = HOST

    def open(self) -> bool:
        """Show this process to the collector. Launchers and helpers that merely import torch never do."""
        if self.ring is not None:
            return True
        if torch.utils.data.get_worker_info() is None:
            self.ring = open_ring(ring.RANK)
        if self.ring is None:
            self.thread = None
            return False
        self.ledger, self._slot = Ledger(self.ring), self.ring.slot_array()
        self._slot[LOADER] = self._slot[WORKER_ID] = -1
        self.facts.update(
            torch=str(torch.__version__),
            problems=guard.problems,
            script=getattr(sys.modules.get("__main__"), "__file__", None),
            rank=_whole_number("RANK"),
            world_size=_whole_number("WORLD_SIZE"),
        )
        self.publish()
        self.switch(HOST)
        self._slot[STAMP] = self._slot[LAST_STAMP] = 1
        aide.start(self.ring, self.requests, lambda: self.thread)
        return True

    def start(self) -> bool:
        """Begin the breakdown, at the first batch or forward."""
        if not self.open():
            return False
        self.started = True
        self.ledger.begin(monotonic_ns())
        self.clock = HostClock(self.ledger)
        self.note_membership()
        return True

    def note_membership(self) -> None:
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            self.facts.update(rank=distributed.get_rank(), world_size=distributed.get_world_size(), joined=True)
        self.publish()

    def note_model_parallel(self) -> None:
        if not self.facts.get("model_parallel"):
            self.facts["model_parallel"] = True
            self.publish()

    def publish(self) -> None:
        if self.ring is not None:
            self.facts.update(clock=self.clock.name, threads=torch.get_num_threads())
            if not self.ring.post(ring.FACTS, self.facts):
                guard.report("describing new loaders and groups", "there are too many")

    def switch(self, phase: int, sync: SyncFields | None = None, items: int = 0) -> None:
        """Enter `phase`. Giving `sync`, even NO_SYNC, also ends the span."""
        ended, slot = self.phase, self._slot
        slot[SINCE_NS] = now_ns = monotonic_ns()
        slot[PHASE] = self.phase = phase
        try:
            self.clock.mark(
                ended, now_ns, sync and (self.steps, self.batches, self.flags, *sync, self.loader, self.worker, items)
            )
        except RuntimeError as error:
            self._drop_device_clock(error)
            self.phase = phase

    def wait_for_data(self, phase: int, loader: int, worker: int) -> None:
        if loader != self.loader or worker != self.worker:
            self._slot[LOADER], self._slot[WORKER_ID] = self.loader, self.worker = loader, worker
        self.switch(phase)

    def set_sync(self, sync: SyncFields) -> None:
        slot = self._slot
        slot[GROUP], slot[SEQ], slot[OP], slot[NBYTES] = self.sync = sync

    def _drop_device_clock(self, error: RuntimeError) -> None:
        if self.clock.name == "host":
            raise error
        guard.Guard("the CUDA clock").fail(error)
        self.clock = HostClock(self.ledger)
        self.publish()


def open_ring(layout: ring.Layout) -> ring.RingWriter | None:
    folder = os.environ.get(JOB_VARIABLE)
    if not folder:
        return None
    try:
        return ring.RingWriter(folder, layout)
    except OSError as error:
        reason = errno.errorcode.get(error.errno or 0, "error")
        with contextlib.suppress(OSError):  # an empty file fits even where a ring does not
            os.close(os.open(os.path.join(folder, f"{reason}.failed"), os.O_CREAT | os.O_WRONLY, 0o600))
        return None


def _whole_number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


rank = Rank()
