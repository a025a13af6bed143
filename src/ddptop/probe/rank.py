"""This process as a rank: its ring, its training thread, and the facts that it publishes."""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..wire import ring
from ..wire.codes import BACKWARD, HOST
from ..wire.debug import ignoring
from ..wire.runtime import JOB_VARIABLE
from . import guard, private, responder
from .meter import meter
from .timer import Timer


class Rank(Timer):
    """Hooks act only on `thread`, so no lock is needed. It is None where the probe must stay inert."""

    def __init__(self) -> None:
        self.requests: dict[str, Callable[[dict[str, Any]], object]] = {}
        self.openings: list[Callable[[], None]] = []  # called as a process becomes a rank
        self.loaded_ns: int | None = None  # when torch had been imported; None if the probe came later
        self.resets: list[Callable[[], None]] = []
        self.reset(threading.main_thread().ident)

    def reset(self, thread: int | None) -> None:
        self.reset_timer()
        meter.reset()
        self.thread = thread
        self.ring: ring.RingWriter | None = None
        self.backwards = 0
        self.has_loader = False  # that the training thread iterates over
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

    def is_training_thread(self) -> bool:
        """On CUDA, backward runs on a thread of autograd's, which stands in for the training thread as that sleeps."""
        return threading.get_ident() == self.thread or (self.phase == BACKWARD and private.is_in_backward())

    def open(self) -> bool:
        """Show this process to the collector. Launchers and helpers that merely import torch never do."""
        if self.ring is not None:
            return True
        if torch.utils.data.get_worker_info() is None:
            self.ring = open_ring(ring.RANK)
        if self.ring is None:
            self.thread = None
            return False
        self.open_timer(self.ring)
        self.facts.update(
            torch=str(torch.__version__),
            versions=_versions(),
            problems=guard.problems,
            script=getattr(sys.modules.get("__main__"), "__file__", None),
            rank=self.facts.get("rank", whole_number("RANK")),
            world_size=self.facts.get("world_size", whole_number("WORLD_SIZE")),
        )
        self.publish()
        responder.start(self.ring, self.requests, lambda: self.thread)
        for opening in self.openings:
            opening()
        return True

    def start(self) -> bool:
        """Begin the breakdown, at the first batch or forward."""
        if not self.open():
            return False
        waited_ns = self.start_timer()
        meter.start()
        if self.loaded_ns is not None:
            self.facts["began"] = {"loaded_ns": self.loaded_ns, "waited_ns": waited_ns, "at_ns": self.through_ns}
        self.note_membership()
        return True

    def note_membership(self) -> None:
        distributed = torch.distributed
        if distributed.is_available() and distributed.is_initialized():
            self.facts.update(rank=distributed.get_rank(), world_size=distributed.get_world_size(), joined=True)
        self.publish()

    def note(self, fact: str, value: object) -> None:
        if self.facts.get(fact) != value:
            self.facts[fact] = value
            self.publish()

    def publish(self) -> None:
        if self.ring is not None:
            self.facts.update(clock=self.clock.name if self.clock else "host", threads=torch.get_num_threads())
            facts = self.facts
            while not self.ring.post(ring.FACTS, facts) and (facts["loaders"] or facts["groups"]):
                longest = max(("loaders", "groups"), key=lambda name: len(str(facts[name])))
                guard.note(f"some {longest} are not described, as there are too many")
                facts = {**facts, longest: facts[longest][: len(facts[longest]) * 3 // 4]}


def open_ring(layout: ring.Layout) -> ring.RingWriter | None:
    folder = os.environ.get(JOB_VARIABLE)
    if not folder:
        return None
    try:
        return ring.RingWriter(folder, layout)
    except OSError as error:
        reason = errno.errorcode.get(error.errno or 0, "error")
        with ignoring(OSError):  # an empty file fits even where a ring does not
            os.close(os.open(os.path.join(folder, f"{reason}.failed"), os.O_CREAT | os.O_WRONLY, 0o600))
        return None


def _versions() -> dict[str, str]:
    """Asking for NCCL's touches no GPU."""
    versions = {"python": sys.version.split()[0]}
    if torch.version.cuda:
        versions["cuda"] = torch.version.cuda
        with ignoring(AttributeError, RuntimeError):
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def whole_number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else None


rank = Rank()
