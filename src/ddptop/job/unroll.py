"""The run in full detail, for exports: every span with its wait settled, and every incident."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..wire.codes import PHASES
from ..wire.samples import Span, Tick
from . import rows
from .model import Model
from .settlement import Settlement
from .state import RankState
from .totals import Incident


class Settled(NamedTuple):
    rank: int
    span: Span  # with a duration for every phase
    end_us: int
    steps: int  # the rank's counts as it ended
    batches: int
    no_kernel_us: tuple[int, int]  # of its compute: idle, and in copies
    wait_us: int = 0  # of its time blocked
    culprit: int | None = None


def unroll(model: Model, ticks: Iterable[Tick]) -> Iterator[Tick | Settled | Incident]:
    """Each rank's spans come in order, once its peers have reported the collectives in them."""
    queues: defaultdict[int, deque[tuple[Settled, bool]]] = defaultdict(deque)

    def hold(rank: RankState, span: Span, end_us: int) -> None:
        whole = span._replace(us=(span.us + (0,) * PHASES)[:PHASES])
        row = np.frombuffer(rank.rows[-8 * rows.WIDTH :], "<i8")
        no_kernel_us = int(row[rows.IDLE_US]), int(row[rows.COPY_US])
        settled = Settled(rank.facts.rank, whole, end_us, rank.steps, rank.batches, no_kernel_us)
        queues[rank.facts.rank].append((settled, rows.has_sync(row[None])[0]))

    def release(settlement: Settlement | None, everything: bool) -> Iterator[Settled]:
        verdicts = defaultdict(list)
        for number, *verdict in settlement.verdicts() if settlement else ():
            verdicts[number].append(verdict)
        for number, queue in queues.items() if settlement else ():
            # A model that starts from a summary has rows from before the first span here.
            own = iter(verdicts[number][len(verdicts[number]) - sum(synced for _, synced in queue) :])
            while queue:
                wait_us, culprit, settled = next(own) if queue[0][1] else (0, None, True)
                if not (settled or everything):
                    break
                yield queue.popleft()[0]._replace(wait_us=wait_us or 0, culprit=culprit)

    model.on_span, model.in_full = hold, True
    for tick in ticks:
        model.incidents.clear()
        settlement = model.apply(tick)
        yield tick
        yield from release(settlement, everything=False)
        yield from model.incidents
    yield from release(model.settlement(), everything=True)
