"""Ranks wait in init_process_group for a world that does not fill."""

from typing import NamedTuple

from ...job.snapshot import Snapshot
from ...job.state import Position, ranks_of
from ...wire.pace import START_UP_US
from ...wire.samples import Rendezvous, Sync
from .. import words


class Unfilled(NamedTuple):
    present: list[Position]
    missing: list[int]
    hung: bool  # or else they may yet come
    sentence: str
    fix: str


def is_joining(waiting: Sync | None) -> bool:
    return waiting is not None and waiting.op == "rendezvous"


def unfilled(snapshot: Snapshot) -> Unfilled | None:
    still, world = snapshot.hang_snapshot, snapshot.world_size or 0
    present = [position for position in (still.positions if still else ()) if is_joining(position.waiting)]
    if still is None or not present or not snapshot.job.can.see_inside:
        return None
    lost = [number for number in snapshot.lost if is_joining(snapshot.ranks[number].waiting)]
    missing = sorted(set(range(world)) - {*ranks_of(present), *lost})
    if not missing:
        return None
    brought = snapshot.ranks[present[0].rank].facts.rendezvous or Rendezvous()
    too_few = brought.launched is not None and brought.launched < world
    if (
        not too_few
        and len(snapshot.nodes) == 1
        and (brought.local or world) < world
        and set(missing) & set(snapshot.unseen)
    ):
        return None  # they may be waiting too, on a node that is out of view
    patience_us = min(START_UP_US, (brought.timeout_s or START_UP_US) * 1e6 / 2)
    sentence = (
        f"{words.ranks_do(ranks_of(present), 'waits')} in init_process_group{words.at(present[0].where)} "
        f"for a world of {world:,}, and {words.ranks(missing)} {'has' if len(missing) == 1 else 'have'} not joined."
    )
    if too_few:
        sentence += f" The launcher starts only {brought.launched:,}."
    fix = (
        "Leave world_size and rank out of init_process_group, so that the launcher's values are used, or start "
        f"{world:,} ranks."
        if too_few
        else f"Check that {world:,} processes were started, each with a rank of its own and the same MASTER_ADDR and "
        "MASTER_PORT, and read the output of those that are missing."
    )
    return Unfilled(present, missing, too_few or still.for_us >= patience_us or snapshot.ended, sentence, fix)
