"""Finds where DistributedDataParallel blocks: its collectives run in C++, past the hooks on process groups.

A comm hook would be simpler, but a job can set only one, and it changes the rounding of the weights.
"""

from __future__ import annotations

import weakref
from threading import get_ident
from typing import Any

from ..wire.codes import BACKWARD, BLOCKED, OPS
from . import collectives, groups, private
from .guard import guarded, wrap
from .rank import SyncFields, rank

Args = tuple[Any, ...]

_GRADIENTS, _BUFFERS, _SETUP = map(OPS.index, ("gradients", "buffers", "setup"))


class Marker:
    """Splits one DDP module's backward into compute and waiting.

    A callback that is queued as backward begins runs ahead of the one in which DDP waits for its buckets.
    """

    latest: Marker | None = None  # of the module that ran forward last

    def __init__(self, ddp: Any) -> None:
        self.ddp = weakref.ref(ddp)
        self.group = groups.known(ddp.process_group)
        self.nbytes = sum(p.numel() * p.element_size() for p in ddp.parameters() if p.requires_grad)
        self.collectives = 0  # in the last backward that had any
        self.rebuilding = True
        self._seq_before = 0
        self._sync: SyncFields | None = None
        self._handle: Any = None
        self._at_end = guarded("timing DDP's gradient wait", self._computed)
        self._at_nested_end = guarded("timing DDP's gradient wait", self._computed_nested)
        self._queue = guarded("timing DDP's gradient wait", self._queue_at_end)
        self._queue_nested = guarded("timing DDP's gradient wait", self._queue_at_nested_end)

    def seq(self) -> int:
        ddp = self.ddp()
        return self._seq_before if ddp is None else self.group.seq(ddp.process_group)

    def watch(self, node: Any) -> None:
        self._seq_before = self.seq()
        self._sync = None
        self._handle = node.register_prehook(self._queue)

    def watch_nested(self, node: Any) -> None:
        if self._handle is not None:
            node.register_prehook(self._queue_nested)

    def finish(self) -> SyncFields | None:
        self._handle.remove()
        self._handle = None
        return self._sync if rank.phase == BLOCKED else None

    def reduce_all(self) -> None:
        """Under static_graph, the first backward sends no bucket until it has ended."""
        if self._handle is not None and rank.phase == BACKWARD:
            self._block(self.seq() + 1)

    def _block(self, seq: int) -> None:
        self._sync = (self.group.key, seq, _GRADIENTS, self.nbytes)
        collectives.enter(self._sync)

    def _queue_at_end(self, gradients: object) -> None:
        private.queue_after_backward(self._at_end)

    def _queue_at_nested_end(self, gradients: object) -> None:
        private.queue_after_backward(self._at_nested_end)

    def _computed(self) -> None:
        seq = self.seq()
        # Under no_sync nothing was launched, or only collectives that have been waited for already.
        if rank.phase == BACKWARD and seq > self._seq_before:
            waited = rank.sync[:2] == (self.group.key, seq) and not collectives.is_in_flight(rank.sync)
            if not waited:
                self.collectives = seq - self._seq_before
                self._block(seq)

    def _computed_nested(self) -> None:
        """DDP waits at the end of whichever backward makes its last bucket ready, a nested one too."""
        if self.seq() - self._seq_before == self.collectives and not self.rebuilding:
            self._computed()


_markers: weakref.WeakKeyDictionary[Any, Marker] = weakref.WeakKeyDictionary()


def install() -> None:
    rank.resets.append(_forget)
    wrap("timing DDP's gradient wait", private.DDP_PRE_FORWARD, _before_forward)
    wrap("timing DDP's gradient wait", private.DDP_DELAYED_REDUCE, _before_delayed_reduce)
    wrap("timing DDP's buffer broadcast", private.DDP_SYNC_BUFFERS, _enter_buffers, _leave)
    wrap("timing DDP's set-up", private.DDP_REBUILD_BUCKETS, _enter_rebuild, _leave)
    wrap("timing DDP's set-up", private.DDP_SETUP, lambda args, kwargs: _enter(args[0], _SETUP), _leave)


def watch_backward(outputs: Any) -> Marker | None:
    marker = Marker.latest
    node = _root(outputs) if marker else None
    if marker is None or node is None:
        return None
    marker.watch(node)
    return marker


def watch_nested_backward(outputs: Any) -> None:
    if Marker.latest is not None and (node := _root(outputs)) is not None:
        Marker.latest.watch_nested(node)


def _root(outputs: Any) -> Any:
    return getattr(outputs[0], "grad_fn", None) if outputs else None


def _forget() -> None:
    Marker.latest = None
    _markers.clear()


def _before_forward(args: Args, kwargs: object) -> None:
    ddp, marker = args[0], Marker.latest
    if get_ident() != rank.thread or not (rank.started or rank.start()):
        return
    if marker is None or marker.ddp() is not ddp:
        marker = _markers.get(ddp)
        if marker is None:
            marker = _markers[ddp] = Marker(ddp)
            rank.facts["replicas"] = marker.group.key
            rank.publish()
        Marker.latest = marker
    if marker.rebuilding:
        marker.rebuilding = private.will_rebuild_buckets(ddp)


def _before_delayed_reduce(args: Args, kwargs: object) -> None:
    if Marker.latest is not None:
        Marker.latest.reduce_all()


def _enter(process_group: Any, op: int) -> tuple[int, Any, int] | None:
    if not collectives.can_block():
        return None
    group = groups.known(process_group)
    seq = group.seq(process_group)
    return collectives.enter((group.key, seq + 1, op, 0)), process_group, seq


def _leave(token: tuple[int, Any, int], result: object) -> None:
    phase, process_group, seq = token
    if groups.known(process_group).seq(process_group) > seq:
        collectives.leave(phase, result)
    else:  # it had nothing to send
        rank.sync = (rank.sync[0], seq, rank.sync[2], 0)
        rank.phase = phase
        rank.switch(phase)


def _enter_buffers(args: Args, kwargs: object) -> tuple[int, Any, int] | None:
    return _enter(args[0].process_group, _BUFFERS)


def _enter_rebuild(args: Args, kwargs: object) -> tuple[int, Any, int] | None:
    marker = Marker.latest
    ddp = marker.ddp() if marker is not None and marker.rebuilding and marker.collectives else None
    return None if ddp is None else _enter(ddp.process_group, _SETUP)
