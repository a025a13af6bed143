"""Joins several nodes in one model, on one clock and as one attempt."""

import gc
from collections.abc import Iterable
from dataclasses import replace

from msgspec import Raw, Struct, structs

from ..findings.diagnose import Diagnosis, suspects
from ..job import digest as digests
from ..job.digest import Digest
from ..job.model import Model
from ..job.scale import is_bulk
from ..job.state import CACHE_VERSION, Origin, State
from ..job.totals import Incident
from ..recording.codec import Damaged, encode, unpack
from ..wire.debug import ignoring
from ..wire.samples import Tick
from . import clocks

ROUND_US = 30_000_000  # between corrections of the clocks
FOCUS_EVERY_S = 2.5  # a collector samples a culprit for 3 s after each request
OTHER_VERSION = "its ddptop is of another version. Install the same one on every host"
_FILES = 10_000
_OBJECTS_TO_A_COLLECTION = 500_000
_ENDS_KEPT = 48  # of a node's digests, in a round

Sample = Tick | Digest


class Checkpoint(Struct):
    """All that a merge needs to go on. Recordings hold these, so it grows by fields with defaults."""

    state: State
    offsets_us: dict[str, int]  # added to each node's times
    taken_us: dict[str, int]  # each node's latest tick in `state`, by its own clock
    partial: bool = False  # the totals begin at `state.first_us`, and the run began earlier
    incomplete: set[str] = set()  # the nodes that have held back some of their state, which ticks would build on


class Merge:
    def __init__(self, start: Checkpoint, past: Iterable[Incident] = ()) -> None:
        self.model = Model(start.state, past)
        self.offsets_us = dict(start.offsets_us)
        self.taken_us = dict(start.taken_us)
        self.partial = start.partial
        self.incomplete = set(start.incomplete)
        self._attempt = start.state.attempt
        self._ends: dict[str, clocks.Ends] = {}
        self._round = start.state.at_us // ROUND_US

    def checkpoint(self) -> Checkpoint:
        """It shares the model's state, so pack it before the next tick."""
        return Checkpoint(self.model.state, self.offsets_us, self.taken_us, self.partial, self.incomplete)

    def begins_round(self, at_us: int) -> bool:
        return at_us // ROUND_US > self._round

    def begin_round(self, at_us: int) -> None:
        """Clocks drift by seconds a day. Nothing else is carried over, so a checkpoint taken now is complete."""
        clocks.align(self._ends, self.offsets_us, clocks.DRIFT_US)
        self._ends, self._round = {}, at_us // ROUND_US

    def aligned_us(self, sample: Sample) -> int:
        return sample.at_us + self.offsets_us[sample.node]

    def admit(self, tick: Tick) -> Tick:
        """The tick as the model must see it. The caller applies it."""
        clocks.note_ends(self._ends.setdefault(tick.node, {}), tick)
        self.taken_us[tick.node] = tick.at_us
        return replace(tick, at_us=self.aligned_us(tick), attempt=self._attempt)

    def join(self, digest: Digest) -> None:
        if len(ends := self._ends.setdefault(digest.node, {})) < _ENDS_KEPT:
            clocks.note_ends(ends, digest)
        self.taken_us[digest.node], digest.attempt = digest.at_us, self._attempt
        if digest.is_bulk:
            self.incomplete.add(digest.node)
        self.model.join(digest, self.offsets_us[digest.node])

    def restore(self, node: str, own: State, is_bulk: bool = False) -> None:
        """Take all that the node's own model knows of its ranks. Ticks can follow only if that is not `is_bulk`."""
        ranks = [rank for _, rank in sorted(own.ranks.items())]
        changes = {name: Raw(encode(value)) for name, value in digests.values_of_node(own, node, ranks).items()}
        digest = Digest(node, own.at_us, self._attempt, sorted(own.ranks), changes=changes, is_bulk=is_bulk)
        if is_bulk:
            digests.set_details_apart(digest)
        self.model.take_in(digest, self.offsets_us[node])
        (self.incomplete.add if is_bulk else self.incomplete.discard)(node)


def unpack_digest(packed: bytes) -> Digest:
    """Raises Damaged."""
    digest = unpack(packed, Digest)
    if digest.version != CACHE_VERSION:
        raise Damaged(OTHER_VERSION)
    return digest


def from_the_middle(states: dict[str, State], offsets_us: dict[str, int], attempt: int) -> Merge:
    """A start from each node's own state of about the same moment.

    A node alone cannot tell a wait for another node from a transfer, so its totals are left behind.
    What it knows of how its ranks stand is kept: a hang that began hours ago is diagnosed all the same.
    """
    at_us = max(state.at_us + offsets_us[node] for node, state in states.items())
    taken_us = {node: state.at_us for node, state in states.items()}
    merge = Merge(Checkpoint(State(None, attempt, at_us, at_us, baseline_us=at_us), offsets_us, taken_us, partial=True))
    for node, state in sorted(states.items()):
        merge.restore(node, state, is_bulk(state))
    merged = merge.model.state
    for rank in merged.ranks.values():
        tallies = {number: loader.tally for number, loader in rank.loaders.items()}
        rank.origin = Origin(tallies, rank.evaluation_us, rank.evaluation_compute_us)
        digests.count_from_origin(rank, digests.KINDS)
    merged.step_times_us = next((state.step_times_us for state in states.values() if 0 in state.ranks), [])
    merged.cache = 0  # so that a model finds out who waits for whom
    return Merge(merge.checkpoint())


def take_earlier_incidents(merge: Merge, own: dict[str, Iterable[Incident]]) -> None:
    """The nodes' own, up to that start. One without a rank may have been a wait for another node."""
    moved = [
        structs.replace(incident, at_us=incident.at_us + merge.offsets_us[node])
        for node, incidents in own.items()
        for incident in incidents
        if incident.rank is not None and incident.at_us + incident.for_us <= merge.taken_us.get(node, 0)
    ]
    merge.model.state.incidents = len(moved)
    merge.model.incidents += sorted(moved, key=lambda incident: incident.at_us)


def partial_notice(partial: bool) -> list[str]:
    text = (
        "Times and costs cover only the last part of the run, as the nodes' earlier samples are not available. "
        "Step counts and stalls cover all of it."
    )
    return [text] if partial else []


def wanted_focus(diagnosis: Diagnosis) -> list[tuple[int, int, int]]:
    """The processes to sample for a warning. Their own collectors, seeing one node, may not suspect them."""
    return [] if diagnosis.snapshot.ended else [target for target, urgent in suspects(diagnosis).items() if urgent]


def allow_many_nodes(count: int) -> None:
    """Each keeps a file or a connection open, and the usual soft limit is 1,024. Each has thousands of objects too."""
    if count > clocks.MANY_NODES:
        gc.set_threshold(_OBJECTS_TO_A_COLLECTION)
    with ignoring(ImportError, ValueError, OSError):
        import resource  # not on Windows, where recordings open too

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_FILES if hard < 0 else min(_FILES, hard), hard))
