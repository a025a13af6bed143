"""Which collectives can stand as sync points, from which the model tells who waited for whom."""

from __future__ import annotations

from collections.abc import Mapping

from ..wire import codes
from ..wire.profiles import match_collectives
from ..wire.ranges import to_ranges
from ..wire.samples import Group, Sync
from .ranks import Rank, TraceSet
from .reader import join_collectives

_SLACK_US = 5.0


def find_syncs(traces: TraceSet) -> tuple[dict[int, dict[int, Sync]], dict[int, list[Group]]]:
    """By rank: the sync of each collective that has one, by its index over all windows; and the groups.

    A group holds only its loaded ranks, as nothing will ever be heard of the others.
    """
    syncs: dict[int, dict[int, Sync]] = {rank: {} for rank in traces.ranks}
    groups_of: dict[int, list[Group]] = {rank: [] for rank in traces.ranks}
    if len(traces.ranks) < 2:
        return syncs, groups_of
    collectives = {number: join_collectives(rank.windows) for number, rank in traces.ranks.items()}
    blocked_us = {number: _blocked_us(rank) for number, rank in traces.ranks.items()}
    groups: dict[tuple[str | None, tuple[int, ...]], Group] = {}
    latest: dict[int, tuple[int, dict[int, int]]] = {}  # by group key: its last seq and match
    matches = match_collectives(collectives)
    for match in sorted(matches, key=lambda match: next(iter(match.items()))):
        first = min(match)
        collective = collectives[first][match[first]]
        members = traces.ranks[first].groups.get(collective.group or "")
        known_members = members is not None or collective.group is None
        if known_members and match.keys() != traces.ranks.keys() & (members or traces.ranks):
            continue
        if not _names_the_last_arrival(
            {rank: blocked_us[rank][index] for rank, index in match.items()},
            {rank: collectives[rank][index].duration_us for rank, index in match.items()},
        ):
            continue
        identity = (collective.group, tuple(match))
        if identity not in groups:
            groups[identity] = Group(len(groups) + 1, collective.group or "", to_ranges(match), traces.backend)
            for rank in match:
                groups_of[rank].append(groups[identity])
        key = groups[identity].key
        seq, before = latest.get(key, (0, {}))
        # Collectives on several streams can end in another order on each rank, but seq must rise on all.
        if all(index > before.get(rank, -1) for rank, index in match.items()):
            latest[key] = (seq + 1, match)
            sync = Sync(key, seq + 1, collective.op, collective.nbytes or 0)
            for rank, index in match.items():
                syncs[rank][index] = sync
    return syncs, groups_of


def _blocked_us(rank: Rank) -> list[int | None]:
    """For each collective, the blocked time of the piece that it ends."""
    blocked: list[int | None] = []
    for window in rank.windows:
        pieces = dict(zip(window.closers, window.pieces_us[:, codes.BLOCKED].tolist(), strict=True))
        blocked += [pieces.get(index) for index in range(len(window.collectives))]
    return blocked


def _names_the_last_arrival(blocked_us: Mapping[int, int | None], duration_us: Mapping[int, float]) -> bool:
    """Whether exposed times tell the same story as whole durations, which overlap with compute can hide."""
    known = {rank: us for rank, us in blocked_us.items() if us is not None}
    if len(known) < len(blocked_us):
        return False
    least_us, shortest_us = min(known.values()), min(duration_us.values())
    if max(known.values()) == least_us:
        return True  # nobody is charged with anything
    return all(
        duration_us[rank] == shortest_us
        if us == least_us
        else us - least_us <= 1.1 * (duration_us[rank] - shortest_us) + _SLACK_US
        for rank, us in known.items()
    )
