"""The job's shape, as its traffic shows it: which stage of a pipeline each rank is, and what each group is for."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..wire import codes
from ..wire.samples import Group, Span
from . import rows as r
from .arrays import Floats, Ints, Mask, following, largest, position, quantile
from .matching import Graph
from .state import RankState

ROLES = {"tensor": "tp", "expert": "ep", "pipeline": "pp", "data": "dp"}
TRAFFIC = ("calls", "bytes", "comm_us", "peer_us", "stays", "votes.all", *(f"votes.{role}" for role in ROLES))
_WORDS = {"data": "dp|ddp|fsdp|data|edp", "pipeline": "pp|pipeline", "tensor": "tp|tensor", "expert": "ep|expert"}
_MORE_THAN_METRICS = 64  # bytes
_A_PASS = 0.25  # of a rank's median backward
_ENOUGH_VOTES = 1 / 8  # of a group's calls


class GroupUse(NamedTuple):
    """Calls and bytes count each operation once. Times are summed over the group's ranks."""

    group: Group
    role: str | None
    calls: int
    bytes: int
    comm_us: int
    peer_us: int

    @property
    def label(self) -> str:
        return ROLES[self.role] if self.role else self.group.description or f"group {self.group.name}"

    @property
    def nearness(self) -> int:
        """Orders groups from the innermost of a mesh outward."""
        return [*ROLES, None].index(self.role)


def follow_messages(rank: RankState, span: Span, worked: bool) -> None:
    """A stage of a pipeline begins each step by receiving, and computes before it sends. In a ring none does."""
    sync, opening = span.sync, rank.opening
    if opening and worked and not opening[1]:
        rank.opening = opening = (opening[0], True)
    if sync and sync.op == "send" and not (opening and opening[1]):
        rank.opening = (None, True)
    elif sync and sync.op == "recv" and opening is None and not span.flags & codes.LAUNCH:
        rank.opening = (sync.seq if sync.seq >= 0 else None, False)
    if span.steps:
        rank.upstream, rank.opening = rank.opening and rank.opening[0], None
    elif span.batches and not rank.steps:  # in inference, messages go one way
        heard, told = ({key[1] for key in rank.posted if key[2] == op} for op in ("recv", "send"))
        rank.upstream = min(heard - told, default=None)


def stages(ranks: Mapping[int, RankState]) -> dict[int, int]:
    """By rank, for those that are in a pipeline."""
    fed: dict[int, list[int]] = {}
    for number, rank in ranks.items():
        if rank.upstream is None:
            continue
        source = ranks.get(rank.upstream)
        # A teacher or an actor feeds a rank that trains, and is no stage of its model.
        only_infers = source is not None and source.has_computed and not (source.trains or source.steps)
        if not (only_infers and rank.trains):
            fed.setdefault(rank.upstream, []).append(number)
    found: dict[int, int] = {}
    layer = [number for number in fed if number not in ranks or ranks[number].upstream is None]
    for stage in range(len(ranks) + 1 if layer else 0):
        found.update((number, stage) for number in layer if number in ranks)
        if not (layer := [each for number in layer for each in fed.get(number, ())]):
            break
    return found


def passes(graph: Graph) -> Ints:
    """The microbatches' backward passes in a pipeline: each receive that a good part of backward follows."""
    if not graph.message.any():
        return graph.rows[:, r.PASSES]
    begins = (graph.waits & (graph.rows[:, r.OP] == r.OPS["recv"])) | (np.diff(graph.rank, prepend=-1) != 0)
    backward_us = np.zeros(len(begins))
    backward_us[begins] = np.bincount(np.cumsum(begins) - 1, np.roll(graph.rows[:, codes.BACKWARD], -1))
    found = backward_us > _A_PASS * quantile(2 * graph.rank + (backward_us > 0), backward_us, 0.5)
    return np.asarray((found & graph.message) + graph.rows[:, r.PASSES])


def traffic(graph: Graph, wait_us: Floats, staged: Ints, sharded: Ints, late: Mask) -> Floats:
    """What each row adds to its group's `TRAFFIC`. `staged` and `sharded` tell of its rank.

    A row that is too `late` to be matched has been counted with the other ranks' part.
    """
    rows, kind = graph.rows, graph.rows[:, r.OP]
    call = largest(graph.op, graph.launches, graph.ops)[graph.op] == np.arange(len(rows))
    call &= graph.launches | ~(r.flagged(rows, r.LAUNCH) | (kind == r.OPS["recv"]))
    call |= graph.exchange
    in_forward = r.flagged(rows, r.IN_FORWARD)
    forward, backward = rows[:, codes.FORWARD] > 0, rows[:, codes.BACKWARD] > 0
    latest = np.arange(len(rows)) - position(forward | backward)
    coming = following(np.append((forward | backward)[1:], True)).clip(max=len(rows) - 2) + 1
    sums_up = r.is_one_of(kind, frozenset({"all_reduce", "reduce_scatter"})) & (rows[:, r.NBYTES] >= _MORE_THAN_METRICS)
    sharding = (sharded > 0) & r.is_one_of(kind, frozenset({"all_gather", "reduce_scatter"}))
    votes = (voting := call & ~r.flagged(rows, r.FOLDED)) * np.array(
        [
            sums_up & ~sharding & (in_forward | (forward[latest] & ~backward[latest])),
            kind == r.OPS["all_to_all"],
            (graph.message | graph.exchange) & (staged > 0),
            (kind == r.OPS["gradients"]) | sharding | (sums_up & ~in_forward & backward[latest] & ~backward[coming]),
        ]
    )
    sizes = (call & ~late)[:, None] * rows[:, [r.CALLS, r.NBYTES]]
    stays = graph.waits * rows[:, r.CALLS]
    return np.column_stack([sizes, rows[:, r.WAIT_US] - wait_us, wait_us, stays, voting, *votes])


def uses(groups: Mapping[int, Group], keys: list[int], totals: Ints, replicas: set[int | None]) -> dict[int, GroupUse]:
    by_key = dict(zip(keys, totals.tolist(), strict=True))
    found = {}
    for key, group in groups.items():
        calls, nbytes, comm_us, peer_us, _, voters, *votes = by_key.get(key, [0] * len(TRAFFIC))
        shown = list(ROLES)[votes.index(max(votes))] if max(votes) > _ENOUGH_VOTES * voters else None
        role = "data" if key in replicas else _named_role(group.description) or shown
        found[key] = GroupUse(group, role, calls, nbytes, comm_us, peer_us)
    return found


@lru_cache(maxsize=256)
def _named_role(description: str) -> str | None:
    words = re.split("[^a-z]+", description.lower())
    return next((role for role, pattern in _WORDS.items() if any(re.fullmatch(pattern, word) for word in words)), None)
