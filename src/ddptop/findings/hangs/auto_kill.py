"""Whether a hung job may be ended. In doubt it may not."""

from ...job.snapshot import Rank, Snapshot
from ...job.state import Position, ranks_of
from ...stacks import signs
from ...wire import codes
from .. import words
from .rendezvous import is_joining


def reason_to_spare(snapshot: Snapshot) -> str | None:
    still = snapshot.hang_snapshot
    if still is None:
        return "it moves"
    if still.interrupted:
        return "it was already asked to stop"
    for position in still.positions:
        if why := _reason(position):
            why = "is on a lost node, so ddptop cannot tell what it is doing" if position.rank in snapshot.lost else why
            return f"rank {position.rank} {why}"
    # Ranks that are out of view may be saving, and all that are in view only wait for them.
    stuck = [position for position in still.positions if not position.waiting]
    rendezvous = all(is_joining(position.waiting) for position in still.positions)
    if rendezvous or 0 < len(stuck) < len(still.positions):
        return None
    if lost := sorted(snapshot.ranks.keys() - ranks_of(still.positions)):
        return f"{words.ranks(lost)} may be saving a checkpoint on a lost node"
    if snapshot.unseen:
        return f"{words.ranks(snapshot.unseen)} cannot be seen from here. With a shared --out folder, one node decides"
    return None


def asleep_us(snapshot: Snapshot) -> int:
    """For how long each rank has either waited for a peer, or not run at all."""
    longest_us = snapshot.hang_snapshot.for_us if snapshot.hang_snapshot else 0
    return min([longest_us, *(rank.asleep_us for rank in snapshot.ranks.values() if _is_on_its_own(snapshot, rank))])


def _is_on_its_own(snapshot: Snapshot, rank: Rank) -> bool:
    return rank.now is not None and not rank.waiting and rank.number not in snapshot.lost


def _reason(position: Position) -> str | None:
    if position.phase is None:
        return None
    if position.process_state in ("T", "t"):
        return "is stopped, as by a debugger"
    if position.phase == codes.COMPILE:
        return f"is {signs.COMPILING}"
    if position.doing is None:
        return None if position.waiting else "has no stack trace, so ddptop cannot tell what it is doing"
    # A rank that waits in a collective evaluates nothing, and never will unless another comes.
    if position.doing and not (position.waiting and position.doing == signs.EVALUATING):
        return f"is {position.doing}"
    return "keeps waking up, so it may be polling and not really hung" if position.polls else None
