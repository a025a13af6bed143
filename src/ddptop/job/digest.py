"""What a node passes on, so that one process can join all nodes without their ticks.

A digest is a cache. It is read only by a ddptop with the same `CACHE_VERSION`, and ticks can rebuild it.
"""

import zlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, Struct, structs

from ..wire.samples import End, JobFacts, SetUp
from . import details, loader_totals, shifting
from . import rows as r
from .state import CACHE_VERSION, RankState, State, Unread
from .totals import Incident, LoaderState, LoaderTally, NodeState

NEW_KIND_OF_STEP = (-1, 0)  # among `steps`: until here, batches stood in for them


class Move(NamedTuple):
    """A rank has got on after a long stay."""

    rank: int
    for_us: int
    killed: bool


class Digest(Struct, array_like=True, gc=False):
    node: str
    at_us: int  # of the last tick in it
    attempt: int = 0
    ranks: list[int] = []
    rows: list[r.Block] = []
    stays_us: list[tuple[int, int, int, bytes]] = []  # by group, seq and calls: in each call, as int64
    steps: list[tuple[int, int]] = []  # of its lowest rank: time and items
    incidents: list[Incident] = []
    moves: list[Move] = []
    stepped: bool = False
    is_stalled: bool = False  # some rank, or it is gone
    overflows: int = 0
    interrupted: bool = False
    end: End | None = None
    # The rest is set only on the way to another process.
    changes: dict[str, Raw] = {}  # by the names of `KINDS`
    details: dict[str, bytes] = {}  # more of those, each compressed
    claims: list[str] | None = None  # the local rules that its collector has found something with
    is_bulk: bool = False  # of a large job, so changes are held back and details left packed
    ends: list[tuple[int, int, int]] = []  # when it left a few collectives, to set its clock by
    version: int = CACHE_VERSION


# Of a rank's state, the joining process works these out itself.
_JOINED = {"waiting", "waits_for", "left_behind", "waited", "held_by", "loader_baselines", "held_shares", "latest_part"}
_OF_RANKS = [each for each in structs.fields(RankState) if each.name not in {*_JOINED, "origin"}]
# Only the folding of further ticks needs these.
SCRATCH = frozenset(
    {
        "rows", "recent_steps_us", "step_us", "step_items", "last_readings", "looked_us", "nvml_excess", "gpu_shares",
        "last_pauses_us", "reading", "gradient_bytes", "opening",
    }
)  # fmt: skip
# These change all the time, and no verdict on time or on a hang waits for them while the ranks move.
ROUTINE = frozenset(
    {
        "node_state", "usage", "series", "allocator_mb", "regions", "stream_averages", "loaders", "files", "pauses",
        "host_lines", "items_per_step", "padding", "gpu_memory", "outside_torch_mb", "activity", "moved_us", "turns",
        "alive_us", "worked_us", "total_us", "untrained", "last_op", "launch_shares", "probe_share",
    }
)  # fmt: skip
KINDS: dict[str, Any] = {
    **{each.name: list[each.type] for each in _OF_RANKS},  # type: ignore[name-defined]
    "tallies": list[dict[int, LoaderTally]],  # after `loaders`, of which they are the part that cannot wait
    "node_state": NodeState,
    "job": tuple[JobFacts | None, SetUp | None, dict[str, str]],
}
_DECODE: dict[str, Callable[[Raw], Any]] = {name: msgspec.msgpack.Decoder(kind).decode for name, kind in KINDS.items()}


def values_of_node(state: State, node: str, ranks: Sequence[RankState]) -> dict[str, object]:
    """By the names of `KINDS`, from a node's own state."""
    return {
        **{each.name: [getattr(rank, each.name) for rank in ranks] for each in _OF_RANKS},
        "tallies": [{number: loader.tally for number, loader in rank.loaders.items()} for rank in ranks],
        "node_state": state.nodes.get(node) or NodeState(),
        "job": (state.job, state.set_up, state.failures),
    }


def set_details_apart(digest: Digest) -> None:
    digest.details = {name: zlib.compress(digest.changes.pop(name)) for name in details.NAMES if name in digest.changes}


def install(state: State, digest: Digest, ranks: list[RankState], offset_us: int) -> None:
    """`offset_us` is added to the node's times."""
    if digest.details:
        earlier = unread.fields if (unread := state.unread.get(digest.node)) and unread.ranks == digest.ranks else {}
        state.unread[digest.node] = Unread(digest.ranks, {**earlier, **digest.details}, offset_us)
    elif not digest.is_bulk:
        state.unread.pop(digest.node, None)
    for name, data in digest.changes.items():
        values = _DECODE[name](data)
        if offset_us and name in shifting.OF_RANKS:
            values = [shifting.OF_RANKS[name](value, offset_us) for value in values]
        if name == "tallies":
            for rank, tallies in zip(ranks, values, strict=True):
                _set_tallies(rank, tallies)
        elif name == "node_state":
            state.nodes[digest.node] = shifting.node(values, offset_us) if offset_us else values
        elif name == "job":
            state.job, state.set_up = values[0] or state.job, state.set_up or values[1]
            state.failures = {**values[2], **state.failures}
        else:
            deque(map(setattr, ranks, repeat(name), values), 0)
    if digest.claims is not None:
        state.claims[digest.node] = digest.claims
    if ranks and ranks[0].origin:
        for rank in ranks:
            count_from_origin(rank, digest.changes)


def _set_tallies(rank: RankState, tallies: dict[int, LoaderTally]) -> None:
    loaders = rank.loaders
    rank.loaders = {
        number: structs.replace(loaders[number], tally=tally) if number in loaders else LoaderState(tally)
        for number, tally in tallies.items()
    }


def count_from_origin(rank: RankState, changed: Container[str]) -> None:
    """The job's counters began later than the node's own, so the node's totals must too."""
    if (origin := rank.origin) is None:
        return
    rank.began_us, rank.warm_up_us = -1, rank.warm_up_us and 0
    rank.evaluation_us -= origin.evaluation_us * ("evaluation_us" in changed)
    rank.evaluation_compute_us -= origin.evaluation_compute_us * ("evaluation_compute_us" in changed)
    if "tallies" in changed or "loaders" in changed:
        earlier = origin.tallies
        _set_tallies(rank, {n: loader_totals.minus(each.tally, earlier.get(n)) for n, each in rank.loaders.items()})
