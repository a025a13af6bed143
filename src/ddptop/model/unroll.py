"""The run in full detail, for exports: every span with its wait settled, and every incident."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..wire.codes import PHASES
from ..wire.samples import Span, Tick
from .model import Model
from .spans import unmatched_wait_us
from .state import Incident, Leg, RankState


class Settled(NamedTuple):
    rank: int
    span: Span  # with a duration for every phase
    end_us: int
    steps: int  # the rank's counts as it ended
    batches: int
    wait_us: int  # of its time blocked
    culprit: int | None


def unroll(model: Model, ticks: Iterable[Tick]) -> Iterator[Tick | Settled | Incident]:
    """Each rank's spans come in order, once its peers have reported the collectives in them."""
    queues: defaultdict[int, deque[tuple[Settled, Leg | None]]] = defaultdict(deque)

    def hold(rank: RankState, span: Span, end_us: int, leg: Leg | None) -> None:
        whole = span._replace(us=(span.us + (0,) * PHASES)[:PHASES])
        entry = Settled(rank.facts.rank, whole, end_us, rank.steps, rank.batches, unmatched_wait_us(rank, span), None)
        queues[entry.rank].append((entry, leg))

    def release(everything: bool) -> Iterator[Settled]:
        for queue in queues.values():
            while queue and (everything or (leg := queue[0][1]) is None or leg.wait_us is not None):
                entry, leg = queue.popleft()
                if leg is not None:  # one that no peer ever reported counts as waiting, as it does on screen
                    entry = entry._replace(
                        wait_us=leg.blocked_us if leg.wait_us is None else leg.wait_us, culprit=leg.culprit
                    )
                yield entry

    model.on_span = hold
    for tick in ticks:
        model.incidents.clear()
        model.apply(tick)
        yield tick
        yield from release(everything=False)
        yield from model.incidents
    yield from release(everything=True)
