"""A job that ended well is measured up to each rank's last work. What followed is its tear-down."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from ..wire import codes
from .state import Incident, RankState, Tail
from .tally import Tally

_NONE = Tail()


def take_out(tallies: Mapping[int, Tally], ranks: Mapping[int, RankState]) -> None:
    """Changes the tallies, which are to be copies."""
    worked = {number: rank for number, rank in ranks.items() if rank.work}
    most_us = [*map(max, zip(*[(rank.tail or _NONE).lost_us for rank in worked.values()], strict=True))]
    for number, rank in worked.items():
        tally, tail, (comm_us, peer_us, host_us) = tallies[number], rank.tail or _NONE, rank.tail_us
        for phase in (codes.HOST, codes.GC, codes.COMPILE):
            taken_us = min(host_us, tally.phases_us[phase])
            tally.phases_us[phase] -= taken_us
            host_us -= taken_us
        tally.phases_us[codes.BLOCKED] -= comm_us + peer_us
        tally.peer_us -= peer_us
        tally.caused_us -= tail.caused_us
        tally.steady_us = max(0, tally.steady_us - sum(rank.tail_us))
        tally.lost_us, tally.events = _less(tally.lost_us, tail.lost_us), _less(tally.events, tail.events)
        # A last collective hands the slowest tear-down's lead to the ranks that waited for it.
        gained_us = [min(most, own + peer_us) for most, own in zip(most_us, tail.lost_us, strict=True)]
        tally.lead_us = _less(tally.lead_us, gained_us)


def incidents_before(past: Sequence[Incident], ranks: Mapping[int, RankState]) -> tuple[Incident, ...]:
    later = Counter[int | None]({number: rank.tail.stalls for number, rank in ranks.items() if rank.tail})
    later[None] = sum(rank.tail.slow_transfers for rank in ranks.values() if rank.tail)
    kept = []
    for incident in reversed(past):
        later[incident.rank] -= 1
        if later[incident.rank] < 0:
            kept.append(incident)
    return tuple(reversed(kept))


def _less(amounts: list[int], parts: list[int]) -> list[int]:
    return [max(0, amount - part) for amount, part in zip(amounts, parts, strict=True)]
