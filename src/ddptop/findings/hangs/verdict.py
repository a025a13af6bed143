"""A verdict on a hang, and what every kind of hang asks of a rank that stands still."""

from collections.abc import Mapping
from typing import NamedTuple

from ...job.snapshot import Snapshot
from ...job.state import HangSnapshot, Position, ranks_of
from ...job.waits import chain_ends
from ...wire import codes, pace, roles
from ...wire.samples import Frame
from .. import settings, words
from . import divergence


class Verdict(NamedTuple):
    cause: str | None
    culprits: list[Position]
    summary: str
    fix: str
    where: Frame | None = None
    evidence: Mapping[str, object] = {}


def with_divergence(verdict: Verdict, found: divergence.Divergence | None) -> Verdict:
    if found is None:
        return verdict._replace(evidence={"why": None})
    summary, evidence = f"{found.sentence} {verdict.summary}", {"why": found.why, **found.evidence}
    return Verdict(verdict.cause, found.culprits, summary, found.fix, found.where, evidence)


def is_frozen(still: HangSnapshot, position: Position) -> bool:
    """A process that shows signs of life is pausing. So is one that is starting up, or that waits for work."""
    patience_us = still.threshold_us
    if waits_for_work(position):
        return False
    if position.phase == codes.COMPILE:
        patience_us = pace.COMPILE_US
    elif position.sampled and position.busy:
        patience_us = pace.SAMPLED_BUSY_US
    elif position.worker and position.worker.state == codes.STARTING:
        patience_us = pace.START_UP_US if position.busy else pace.WORKER_START_US
    elif not position.warm and (position.busy or not (position.batches or position.worker)):
        patience_us = pace.START_UP_US
    elif position.polls:
        patience_us *= pace.IN_DOUBT
    return position.frozen_us >= max(patience_us, still.threshold_us)


def waits_for_work(position: Position) -> bool:
    """It waits for a request, or it trains nothing and waits for input that no DataLoader is to deliver."""
    is_own_input = position.role in (roles.INPUT, roles.THREAD, roles.UNFED) and position.in_loop is not None
    return position.idle_for == roles.REQUEST or position.role == roles.IDLE or (is_own_input and not position.trains)


def out_of_view(snapshot: Snapshot, still: HangSnapshot) -> list[int]:
    return sorted({*snapshot.unseen, *snapshot.lost, *snapshot.ranks.keys() - ranks_of(still.positions)})


def ends_of_chains(still: HangSnapshot, waiters: list[Position]) -> list[Position]:
    by_rank = {position.rank: position for position in still.positions}
    ends = chain_ends(
        lambda number: by_rank[number].waits_for, {number for position in waiters for number in position.waits_for}
    )
    return [by_rank[number] for number in ends if not by_rank[number].waiting]


def ran_out(still: HangSnapshot, among: list[Position]) -> list[Position]:
    """Those whose loader ended while another rank, in the same epoch, went on to further batches."""
    kinds = {(position.epoch, position.batches, position.ran_out, position.pass_length) for position in still.positions}
    return [
        position
        for position in among
        if position.ran_out is not None
        if any(
            epoch <= position.epoch
            and (batches > position.batches or 0 < position.pass_length < pass_length)
            and (length is None or length > position.ran_out)
            for epoch, batches, length, pass_length in kinds
        )
    ]


def uneven(snapshot: Snapshot, short: list[Position]) -> Verdict:
    return Verdict(
        "uneven-inputs",
        short,
        f"{words.ranks_do(ranks_of(short), 'ran')} out of data after "
        f"{words.count(short[0].ran_out or 0, 'batch', 'batches')}, while others have more.",
        "Give every rank the same number of batches, as DistributedSampler does."
        + settings.join(snapshot.ranks[short[0].rank].facts),
        short[0].where,
    )
