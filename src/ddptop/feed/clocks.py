"""Puts the nodes of a job on one clock. All ranks leave a collective together, which gives the offsets."""

from collections.abc import Iterable
from itertools import chain, islice, zip_longest
from statistics import median_low

from ..job.digest import Digest
from ..wire import codes
from ..wire.samples import Tick

ENOUGH = 8  # collectives in common, for a median that one late wake-up does not move
MANY_NODES = 64
_PASSED_ON = 12  # collectives, in a digest
_AGREED_US = 20_000  # among so many, it is not worth the work to move a node's times by less
DRIFT_US = 250_000  # once a clock is set it is moved only by more than this, as each move jolts its ranks' times

Ends = dict[tuple[int, int], int]  # when a node left each collective by its own clock, by group and seq


def note_ends(ends: Ends, tick: Tick | Digest) -> None:
    """One rank stands for its node."""
    if isinstance(tick, Digest):
        ends.update({(group, seq): end_us for group, seq, end_us in tick.ends})
        return
    rank = next((rank for rank in tick.ranks if rank.spans and rank.now), None)
    if rank is None or rank.now is None:
        return
    end_us = tick.at_us - rank.now.for_us - sum(rank.now.open_us)
    for span in reversed(rank.spans):
        sync = span.sync
        waited = sync and sync.group and not span.flags & codes.LAUNCH
        if sync and waited and sync.message:
            ends[sync.group, hash((*sorted((rank.rank, sync.seq)), sync.message))] = end_us
        elif sync and waited and sync.op not in codes.ROOTED_OPS | codes.UNMATCHED_OPS:
            ends[sync.group, sync.seq] = end_us
        end_us -= sum(span.us)


def align(ends: dict[str, Ends], offsets_us: dict[str, int], tolerance_us: int = 0) -> dict[str, list[str]]:
    """Correct `offsets_us` in place. Gives, for each collective that a node's rests on, the node that it is set by.

    The first node by name that has left a collective keeps its offset. So does one with none in common.
    """
    tolerance_us = max(tolerance_us, _AGREED_US * (len(offsets_us) > MANY_NODES))
    todo = sorted(node for node in ends if ends[node])
    first: dict[tuple[int, int], str] = {}  # to have left each collective, of the nodes that are set
    support: dict[str, list[str]] = {}
    while todo:
        for node in todo:
            own = ends[node]
            common = _spread_out([key for key in own if key in first])
            if common:
                offset_us = median_low(ends[first[key]][key] + offsets_us[first[key]] - own[key] for key in common)
                if abs(offset_us - offsets_us[node]) > tolerance_us:
                    offsets_us[node] = offset_us
            if common or not first:
                support[node] = [first[key] for key in common] or [node] * ENOUGH
                first.update((key, node) for key in own if key not in first)
        if not any(node in support for node in todo):
            break
        todo = [node for node in todo if node not in support]  # they may meet a node that came later
    return support


def a_few(ends: Ends) -> list[tuple[int, int, int]]:
    """Of each group in turn, as most may be within the node. All nodes choose alike, so they have many in common."""
    by_group: dict[int, list[tuple[int, int]]] = {}
    for key in sorted(ends, key=hash):
        by_group.setdefault(key[0], []).append(key)
    in_turn = filter(None, chain.from_iterable(zip_longest(*by_group.values())))
    return [(group, seq, ends[group, seq]) for group, seq in islice(in_turn, _PASSED_ON)]


def ends_of(digests: Iterable[Digest]) -> Ends:
    ends: Ends = {}
    for digest in digests:
        note_ends(ends, digest)
    return ends


def _spread_out(keys: list[tuple[int, int]]) -> list[tuple[int, int]]:
    return keys[:: 1 + len(keys) // 256]
