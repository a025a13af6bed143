"""A hang in which no rank is absent: they wait in different collectives, or in one that does not end."""

from collections import Counter, defaultdict

from ...job.snapshot import Snapshot
from ...job.state import HangSnapshot, Position, ranks_of
from ...wire import codes
from ...wire.pace import START_UP_US
from .. import hosts, words
from . import divergence
from .verdict import Verdict, ends_of_chains, out_of_view, ran_out, uneven, with_divergence

_RECENT_STEPS = 3
_TRANSPORT_FIX = "All ranks have reached the collective, so check the network. Run with NCCL_DEBUG=INFO."
_P2P_FIX = (
    "This is the job's first collective, on one host. Run once with NCCL_P2P_DISABLE=1. If it then works, direct "
    "transfers between the GPUs are broken, usually because of the IOMMU or ACS in the BIOS. That environment "
    "variable makes "
    "transfers slower."
)


def all_waiting(snapshot: Snapshot, still: HangSnapshot, waiters: list[Position]) -> Verdict | None:
    if (
        not waiters
        or ends_of_chains(still, waiters)
        or sum(position.waiting is not None for position in still.positions) > len(waiters)
    ):
        return None
    everyone_waits, waiters = len(waiters) == len(still.positions), _at_the_root(waiters)
    sides = by_collective(waiters)
    sync = sides[0][0].waiting
    assert sync is not None
    sampled, ops = waiters[0].sampled, {side[0].waiting.op for side in sides if side[0].waiting}
    groups = [side[0].waiting.group for side in sides if side[0].waiting and not side[0].waiting.message]
    # Groups that each have all their members in one collective do not contradict each other.
    at_odds = len(set(groups)) < len(groups) or any(position.waits_for for position in waiters)
    if len(sides) > 1 and at_odds and not (sampled and ops & {"send", "recv"}):
        found, short = divergence.explain(snapshot, waiters), ran_out(still, waiters)
        if short and (found is None or found.why == "left-loop"):
            return uneven(snapshot, short)
        verdict = _mismatched(sides)
        others = [position for position in waiters if position not in verdict.culprits]
        return with_divergence(
            verdict, found or (divergence.extra_collective(snapshot, verdict.culprits, others) if others else None)
        )
    unsure = not all(position.warm for position in waiters) or (sampled and ops <= {"wait", "rendezvous"})
    if unsure and still.for_us < START_UP_US:
        return None
    here = f"{words.collective(sync)}{words.at(waiters[0].where)}"
    if hidden := out_of_view(snapshot, still):
        summary = f"All ranks that ddptop can see are waiting in {here}. The culprit {hosts.may_be(snapshot, hidden)}."
        return Verdict(None, [], summary, hosts.where_to_look(snapshot))
    if sampled:
        return Verdict(
            None,
            [],
            f"Every rank waits, {words.ranks(ranks_of(sides[0]))} in {here}. "
            "Without the probe, ddptop cannot tell whether a network link is broken or the ranks are in different "
            "calls.",
            "Compare the ranks' stacks. To tell the two apart next time, start the job with `ddptop run`.",
            waiters[0].where,
        )
    if not everyone_waits and sync.op in codes.UNMATCHED_OPS and not sync.message:
        who = words.ranks_do(ranks_of(waiters), "waits")
        moving = any(position.for_us < still.threshold_us for position in still.positions if not position.waiting)
        return (
            None
            if moving
            else Verdict(None, [], f"{who} in {here}, for an unknown peer.", "Compare the ranks' stacks.")
        )
    if sync.op in codes.MESSAGE_OPS and not sync.message:
        summary = f"Every rank waits in {here}, and ddptop cannot tell which peer it is waiting for."
        return Verdict(None, [], summary, "Check that each send has a receive, in the same order.", waiters[0].where)
    return Verdict(
        "transport",
        [],
        f"Rank {sides[0][0].rank} is in {words.call(sync)}{words.at(waiters[0].where)}, and its peer has made the "
        "matching "
        "call, but it does not finish."
        if sync.message
        else f"Every rank of the group is in {here}, but it does not finish.",
        _P2P_FIX if _is_the_first_on_one_host(snapshot, waiters) else _TRANSPORT_FIX,
        waiters[0].where,
    )


def _is_the_first_on_one_host(snapshot: Snapshot, waiters: list[Position]) -> bool:
    sync = waiters[0].waiting
    is_first = sync is not None and (sync.op == "setup" or (sync.seq <= 1 and not sync.message))
    uses_nccl = any("nccl" in group.backend for group in snapshot.groups.values())
    one_host = len({node.host for node in snapshot.nodes.values()}) == 1
    return is_first and uses_nccl and one_host and not snapshot.steps and not any(one.familiar for one in waiters)


def with_other_thread(snapshot: Snapshot, verdict: Verdict | None, waiters: list[Position]) -> Verdict | None:
    """Two threads that share a group put their collectives in another order on each rank."""
    if verdict is None or verdict.cause not in ("mismatched-collective", "transport"):
        return verdict
    groups = {position.waiting.group for position in waiters if position.waiting}
    users = {
        number: other
        for number, rank in snapshot.ranks.items()
        if (other := rank.activity and rank.activity.other_thread)
        if other.group in groups and rank.steps - other.step <= _RECENT_STEPS
    }
    positions = snapshot.hang_snapshot.positions if snapshot.hang_snapshot else waiters
    if not users:
        return verdict
    other = users[min(users)]
    return Verdict(
        "mismatched-collective",
        [position for position in positions if position.rank in users],
        f'The thread "{other.thread}"{words.at(other.where, ", from ")}{"," if other.where else ""} calls collectives '
        "in the same process group as the training thread, so their order differs from rank to rank. "
        f"{verdict.summary}",
        f'Give that thread a group of its own: make one with dist.new_group(backend="gloo") at the start, and pass it'
        f"{words.at(other.where)}.",
        other.where or verdict.where,
        {"why": "another-thread", "thread": other.thread},
    )


def _at_the_root(waiters: list[Position]) -> list[Position]:
    """Those that wait for nobody or in a circle, and the others of their collective's group. The rest are victims."""
    by_rank = {position.rank: position for position in waiters}
    waited_for = Counter(number for position in waiters for number in position.waits_for)
    loose = [position for position in waiters if position.waits_for and not waited_for[position.rank]]
    for position in loose:  # which grows as it is read
        del by_rank[position.rank]
        waited_for.subtract(position.waits_for)
        freed = (by_rank[number] for number in position.waits_for if number in by_rank and not waited_for[number])
        loose += [other for other in freed if other.waits_for]
    syncs = [position.waiting for position in by_rank.values() if position.waiting]
    groups = {sync.group for sync in syncs if sync.op not in codes.MESSAGE_OPS}
    kept = [
        position
        for position in waiters
        if position.rank in by_rank
        or (position.waiting and position.waiting.group in groups and not position.waiting.message)
    ]
    return kept or waiters


def by_collective(waiters: list[Position]) -> list[list[Position]]:
    """The ranks that wait in each collective, the most first.

    Between equals, the usual path is the one taken before, or else that of every step.
    """
    sides: defaultdict[object, list[Position]] = defaultdict(list)
    sizes = Counter(position.waiting for position in waiters if position.waiting and position.waiting.nbytes)
    usual = {sync[:3]: sync.nbytes for sync, _ in reversed(sizes.most_common())}  # for a rank that has given no size
    for position in waiters:
        sync = position.waiting
        assert sync is not None
        sides[sync[:3], (sync.nbytes or usual.get(sync[:3])) if sync.op == "all_reduce" else None].append(position)
    return sorted(sides.values(), key=_weight, reverse=True)


def _weight(side: list[Position]) -> tuple[int, bool, bool, bool]:
    return len(side), side[0].on_its_way, _is_implicit(side), side[0].routine


def _is_implicit(side: list[Position]) -> bool:
    return bool(side[0].waiting and side[0].waiting.op in ("gradients", "buffers", "wait"))


def _mismatched(sides: list[list[Position]]) -> Verdict:
    tie = _weight(sides[0]) == _weight(sides[1])
    minority = sorted(
        (position for side in sides[0 if tie else 1 :] for position in side), key=lambda position: position.rank
    )
    by_size = len({side[0].waiting and side[0].waiting[:3] for side in sides[:2]}) == 1
    said = [
        f"{words.ranks(ranks_of(side))} in {words.call(sync)}{f' of {sync.nbytes:,} bytes' * by_size}"
        f"{words.at(side[0].where)}"
        for side in (sides[1], sides[0])
        if (sync := side[0].waiting)
    ]
    # A rank that has gone on to DDP's own collective has skipped the others' call. A barrier mostly just waits.
    waits = tie and sides[1][0].waiting is not None and sides[1][0].waiting.op == "barrier"
    where = sides[0 if (waits or _is_implicit(sides[1])) and not _is_implicit(sides[0]) else 1][0].where
    swapping = all(side[0].waiting and side[0].waiting.op in ("send", "recv") for side in sides)
    return Verdict(
        "mismatched-collective",
        minority,
        f"Ranks wait in different collectives: {said[0]}, but {said[1]}.",
        f"Each receive needs a send on the other rank, in the same order. Let one side send first{words.at(where)}, "
        "or post both with batch_isend_irecv."
        if swapping
        else "Every rank must call the same collectives in the same order. Look for a condition on the rank or on "
        f"the data around the call{words.at(where)}.",
        where,
    )
