"""The job has stopped moving."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..model.snapshot import Snapshot
from ..model.state import Position, Standstill
from ..model.waits import chain_ends
from ..wire import codes
from ..wire.samples import Frame
from . import slowdown, words
from .finding import Finding

_START_UP_US = 60_000_000  # downloads, rendezvous and communicator set-up are slow and silent
_WORKER_START_US = 20_000_000
_SAMPLED_BUSY_US = 30_000_000  # from outside, the length of a normal step is not known
_COMPILE_US = 600_000_000


class _Verdict(NamedTuple):
    cause: str | None
    culprits: list[Position]
    summary: str
    fix: str
    where: Frame | None = None


def check(snapshot: Snapshot) -> Iterator[Finding]:
    still = snapshot.standstill
    if still is None:
        return
    waiters = [each for each in still.positions if each.waiting and each.for_us >= still.threshold_us]
    verdict = _stopped(still) or _stuck_worker(still) or _absent(still, waiters) or _left_behind(waiters)
    verdict = verdict or _all_waiting(snapshot, still, waiters) or _frozen_alone(still, waiters)
    if verdict is None:
        return
    culprits = [each.rank for each in verdict.culprits]
    victims = [each for each in waiters if each.rank not in culprits]
    left_s = slowdown.time_left(snapshot, [(each.waiting.group, each.for_us) for each in waiters if each.waiting])
    least = "at least " if snapshot.job.source == "outside" else ""  # it may have begun before anyone watched
    lead = f"Hung for {least}{words.duration(still.for_us)}{' before it ended' if snapshot.ended else ''}."
    chain = ""
    if victims and verdict.cause not in (None, "mismatched-collective", "transport"):
        calls = {words.collective(each.waiting) for each in victims if each.waiting}
        where = calls.pop() if len(calls) == 1 else "collectives"
        chain = f" {words.ranks_do([each.rank for each in victims], 'waits')} in {where}."
    busy = slowdown.busy_but_waiting(snapshot, [each.rank for each in victims])
    yield Finding(
        "hang",
        verdict.cause,
        "critical",
        f"{lead} {verdict.summary}{chain}{slowdown.timeout_sentence(left_s)}{busy}",
        verdict.fix,
        culprits,
        sorted({each.worker.id for each in verdict.culprits if each.worker and verdict.cause == "stuck-worker"}),
        min(1.0, still.for_us / snapshot.whole.wall_us) if snapshot.whole.wall_us else None,
        verdict.where,
        {
            "hung_for_s": round(still.for_us / 1e6, 1),
            "timeout_in_s": None if left_s is None else round(left_s),
            "collectives": [_describe(snapshot, members) for members in _by_collective(waiters)[:8]],
        },
    )


def _stopped(still: Standstill) -> _Verdict | None:
    stopped = [
        each for each in still.positions if each.process_state in ("T", "t") and each.for_us >= still.threshold_us
    ]
    if not stopped:
        return None
    return _Verdict(
        "rank-stopped",
        stopped,
        f"{words.ranks_do([each.rank for each in stopped], 'is', 'are')} stopped by a signal or a debugger.",
        "Resume it with `kill -CONT PID`, or detach the debugger.",
        stopped[0].where,
    )


def _is_frozen(still: Standstill, position: Position) -> bool:
    """A process whose stack or files still move is pausing. So is one that is busy starting up."""
    patience_us = still.threshold_us
    if position.phase == codes.COMPILE:
        patience_us = _COMPILE_US
    elif position.sampled and position.busy:
        patience_us = _SAMPLED_BUSY_US
    elif position.worker and position.worker.state == codes.STARTING:
        patience_us = _START_UP_US if position.busy else _WORKER_START_US
    elif not position.warm and (position.busy or not (position.batches or position.worker)):
        patience_us = _START_UP_US
    return position.frozen_us >= max(patience_us, still.threshold_us)


def _stuck_worker(still: Standstill) -> _Verdict | None:
    stuck = [each for each in still.positions if each.worker and _is_frozen(still, each)]
    if not stuck:
        return None
    first = next((each for each in stuck if each.worker_where), stuck[0])
    worker = first.worker
    assert worker is not None
    state = worker.usage.state if worker.usage else ""
    how = {"D": "in disk wait", "T": "stopped", "X": "gone"}.get(
        state, "idle" if worker.state == codes.IDLE else "stuck"
    )
    fix = {
        "in disk wait": "The storage does not answer: check the mount that this line reads from.",
        "stopped": f"Resume it with `kill -CONT {worker.pid}`.",
        "idle": "The batch was made but never arrived: check that it pickles, and that /dev/shm has room.",
    }.get(
        how,
        "Give that call a timeout. If it takes a lock or uses a client made before the fork, make those inside "
        'the worker, or pass multiprocessing_context="spawn".',
    )
    others = (
        f" So do workers of {words.ranks([each.rank for each in stuck if each is not first])}."
        if len(stuck) > 1
        else ""
    )
    how += words.at(first.worker_where)
    summary = f"Rank {first.rank}'s worker {worker.id} owes the next batch and is {how}.{others}"
    return _Verdict("stuck-worker", stuck, summary, fix, first.worker_where)


def _absent(still: Standstill, waiters: list[Position]) -> _Verdict | None:
    """The ranks at the end of the chain of waits, which are in no collective themselves."""
    absent = _chain_ends(still, waiters)
    short = [each for each in absent if _ran_out(still, each) and (each.phase is None or _is_frozen(still, each))]
    if short:
        return _uneven(short)
    if gone := [each for each in absent if each.phase is None]:
        return _Verdict(
            "rank-stopped",
            gone,
            f"{words.ranks_do([each.rank for each in gone], 'has', 'have')} exited.",
            "Read its output for an error, and `dmesg` for the out-of-memory killer.",
        )
    frozen = [each for each in absent if _is_frozen(still, each)]
    if not frozen:
        return None
    first = frozen[0]
    return _Verdict(
        "missing-rank",
        frozen,
        f"{words.ranks_do([each.rank for each in frozen], 'is', 'are')} frozen{words.at(first.where) or ' elsewhere'}, "
        "and never reached the collective.",
        f"Find what rank {first.rank} waits for{words.at(first.where)}, and give that call a timeout.",
        first.where,
    )


def _left_behind(waiters: list[Position]) -> _Verdict | None:
    """On CUDA the host goes on launching, so a rank whose GPU has stopped seems to be present everywhere."""
    behind = [each for each in waiters if each.left_behind]
    if not behind or (sync := behind[0].left_behind) is None:
        return None
    return _Verdict(
        "missing-rank",
        behind,
        f"{words.ranks_do([each.rank for each in behind], 'has', 'have')} not got past {words.collective(sync)} "
        f"#{sync.seq}, which peers have finished: the device is stuck.",
        f"Look for an Xid in `dmesg` on rank {behind[0].rank}'s node, and leave its GPU out.",
    )


def _chain_ends(still: Standstill, waiters: list[Position]) -> list[Position]:
    by_rank = {each.rank: each for each in still.positions}
    ends = chain_ends(
        lambda number: by_rank[number].waits_for, {number for each in waiters for number in each.waits_for}
    )
    return [by_rank[number] for number in ends if not by_rank[number].waiting]


def _ran_out(still: Standstill, position: Position) -> bool:
    """Whether its loader ended while another rank, in the same epoch, went on to further batches."""
    return position.ran_out is not None and any(
        other.epoch <= position.epoch and other.batches > position.batches
        for other in still.positions
        if other.ran_out is None or other.ran_out > position.ran_out
    )


def _uneven(short: list[Position]) -> _Verdict:
    return _Verdict(
        "uneven-inputs",
        short,
        f"{words.ranks_do([each.rank for each in short], 'ran')} out of data after "
        f"{words.count(short[0].ran_out or 0, 'batch', 'batches')}, while others have more.",
        "Give every rank the same number of batches, as DistributedSampler does, or loop inside `with model.join():`.",
        short[0].where,
    )


def _all_waiting(snapshot: Snapshot, still: Standstill, waiters: list[Position]) -> _Verdict | None:
    if (
        not waiters
        or _chain_ends(still, waiters)
        or any(each.waiting and each not in waiters for each in still.positions)
    ):
        return None
    camps = _by_collective(waiters)
    sync = camps[0][0].waiting
    assert sync is not None
    sampled, ops = waiters[0].sampled, {camp[0].waiting.op for camp in camps if camp[0].waiting}
    groups = {camp[0].waiting.group for camp in camps if camp[0].waiting}
    # Groups that each have all their members in one collective do not contradict each other.
    at_odds = len(groups) < len(camps) or any(each.waits_for for each in waiters)
    if len(camps) > 1 and at_odds and not (sampled and ops & {"send", "recv"}):
        short = [each for each in waiters if _ran_out(still, each)]
        return _uneven(short) if short else _mismatched(camps)
    unsure = not all(each.warm for each in waiters) or (sampled and ops <= {"wait", "rendezvous"})
    if unsure and still.for_us < _START_UP_US:
        return None
    here = f"{words.collective(sync)}{words.at(waiters[0].where)}"
    if hidden := snapshot.unseen + snapshot.lost:
        return _Verdict(
            None,
            [],
            f"All the ranks in view wait in {here}. The culprit may be among {words.ranks(hidden)}, out of view.",
            "Look at the other nodes too, with a shared --out folder or `ddptop attach --hosts`.",
        )
    if sampled:
        return _Verdict(
            None,
            [],
            f"Every rank waits, {words.ranks([each.rank for each in camps[0]])} in {here}. "
            "From outside, a dead link cannot be told from ranks that are in different calls.",
            "Press s for stacks. Under `ddptop run`, sequence numbers tell the two apart.",
            waiters[0].where,
        )
    if len(waiters) < len(still.positions) and sync.op in codes.UNMATCHED_OPS:
        who = words.ranks_do([each.rank for each in waiters], "waits")
        moving = any(each.for_us < still.threshold_us for each in still.positions if not each.waiting)
        return (
            None
            if moving
            else _Verdict(None, [], f"{who} in {here}, for a peer that is not known.", "Press s for stacks.")
        )
    return _Verdict(
        "transport",
        [],
        f"Every rank of the group is in {here}, and it does not end.",
        "No rank is late, so suspect the network or a GPU: run with NCCL_DEBUG=INFO, and look for Xid in `dmesg`.",
        waiters[0].where,
    )


def _by_collective(waiters: list[Position]) -> list[list[Position]]:
    """The largest camp first. Between equals, the one in DDP's own collectives is on the usual path."""
    camps: defaultdict[object, list[Position]] = defaultdict(list)
    for each in waiters:
        assert each.waiting is not None
        camps[each.waiting if each.waiting.op == "all_reduce" else each.waiting[:3]].append(each)
    return sorted(camps.values(), key=_weight, reverse=True)


def _weight(camp: list[Position]) -> tuple[int, bool]:
    return len(camp), bool(camp[0].waiting and camp[0].waiting.op in ("gradients", "buffers", "wait"))


def _mismatched(camps: list[list[Position]]) -> _Verdict:
    tie = _weight(camps[0]) == _weight(camps[1])
    minority = sorted((each for camp in camps[0 if tie else 1 :] for each in camp), key=lambda each: each.rank)
    sides = [
        f"{words.ranks([each.rank for each in camp])} in {words.collective(sync)}"
        f"{f' #{sync.seq}' if sync.group else ''}{words.at(camp[0].where)}"
        for camp in (camps[1], camps[0])
        if (sync := camp[0].waiting)
    ]
    return _Verdict(
        "mismatched-collective",
        minority,
        f"Ranks wait in different collectives: {sides[0]}, but {sides[1]}.",
        f"Every rank must call the same collectives in the same order. Look for a condition on the rank or on "
        f"the data around the call{words.at(camps[1][0].where)}.",
        camps[1][0].where,
    )


def _frozen_alone(still: Standstill, waiters: list[Position]) -> _Verdict | None:
    """Nobody waits in a collective. Between steps that is no fault: a notebook may just be idle."""
    working = (*codes.DATA_PHASES, *codes.COMPUTE_PHASES)
    frozen = [
        each for each in still.positions if each.phase in working and _is_frozen(still, each) and not each.waiting
    ]
    if waiters or not frozen or len(frozen) < sum(each.phase is not None for each in still.positions):
        return None
    first = frozen[0]
    return _Verdict(
        None,
        frozen,
        f"{words.ranks_do([each.rank for each in frozen], 'is', 'are')} frozen in "
        f"{codes.PHASE_NAMES[first.phase or 0]}{words.at(first.where)}, with no collective or worker to blame.",
        f"Find what the call{words.at(first.where)} waits for.",
        first.where,
    )


def _describe(snapshot: Snapshot, camp: list[Position]) -> dict[str, object]:
    sync = camp[0].waiting
    assert sync is not None
    group = snapshot.groups.get(sync.group)
    return {
        "op": sync.op,
        "group": group.name if group else None,
        "seq": None if sync.op in codes.UNMATCHED_OPS or not sync.group else sync.seq,
        "present": [each.rank for each in camp],
        "missing": camp[0].waits_for,
        "line": words.place(camp[0].where) if camp[0].where else None,
    }
