"""The job has stopped moving."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..model.snapshot import Snapshot
from ..model.state import Position, Standstill
from ..model.waits import chain_ends
from ..wire import codes, roles
from ..wire.samples import Frame
from . import gpu_faults, parting, rendezvous, slowdown, words
from .finding import Finding

_START_UP_US = 60_000_000  # downloads, rendezvous and communicator set-up are slow and silent
_WORKER_START_US = 20_000_000
_SAMPLED_BUSY_US = 30_000_000  # from outside, the length of a normal step is not known
_COMPILE_US = 600_000_000
_FAULT_BEFORE_US = 30_000_000
_FIND_THE_KERNEL = "Run again with CUDA_LAUNCH_BLOCKING=1: the stack then stops at the kernel that does not end."


class _Verdict(NamedTuple):
    cause: str | None
    culprits: list[Position]
    summary: str
    fix: str
    where: Frame | None = None
    evidence: Mapping[str, object] = {}


def check(snapshot: Snapshot) -> Iterator[Finding]:
    still = snapshot.standstill
    if still is None:
        return
    waiters = [each for each in still.positions if each.waiting and each.for_us >= still.threshold_us]
    verdict = _stopped(still) or _unfilled(snapshot) or _stuck_worker(still)
    verdict = verdict or _with_reason(snapshot, still, _absent(still, waiters)) or _left_behind(waiters)
    verdict = verdict or _on_the_gpu(snapshot, still, waiters) or _all_waiting(snapshot, still, waiters)
    verdict = verdict or _frozen_alone(still, waiters)
    if verdict is None:
        return
    verdict, faulty = _with_hardware(snapshot, still, verdict)
    culprits = [each.rank for each in verdict.culprits]
    blamed = set(culprits)
    victims = [each for each in waiters if each.rank not in blamed]
    left_s = slowdown.time_left(snapshot, [(each.waiting.group, each.for_us) for each in waiters if each.waiting])
    least = "at least " if not snapshot.job.can.time_phases else ""  # it may have begun before anyone watched
    lead = f"Hung for {least}{words.duration(still.for_us)}{' before it ended' if snapshot.ended else ''}."
    timed = snapshot.job.can.see_time
    lead, left_s = (lead, left_s) if timed else ("Hung when the dumps were written.", None)
    chain = ""
    if victims and verdict.cause not in (None, "mismatched-collective", "transport", "rendezvous"):
        calls = {words.collective(each.waiting) for each in victims if each.waiting}
        where = " or ".join(sorted(calls)) if len(calls) <= 2 else "collectives"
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
            "hung_for_s": round(still.for_us / 1e6, 1) if timed else None,
            "timeout_in_s": None if left_s is None else round(left_s),
            "collectives": [_describe(snapshot, members) for members in _by_collective(waiters)[:8]],
            **verdict.evidence,
            **gpu_faults.evidence(faulty),
        },
    )


def _with_hardware(
    snapshot: Snapshot, still: Standstill, verdict: _Verdict
) -> tuple[_Verdict, list[gpu_faults.Faulty]]:
    """A fault of a culprit's GPU explains the hang, and so does any GPU's where no rank is to blame."""
    if verdict.cause in ("stuck-worker", "uneven-inputs", "mismatched-collective", "rendezvous"):
        return verdict, []
    suspects = {each.rank: each for each in verdict.culprits or still.positions}
    began_us = still.at_us - max(each.for_us for each in still.positions)
    faulty = gpu_faults.faulty(snapshot, suspects, began_us - _FAULT_BEFORE_US)
    if not faulty:
        return verdict, []
    culprits = verdict.culprits or [suspects[each.rank] for each in faulty]
    summary = f"{faulty[0].sentence} {verdict.summary}"
    return verdict._replace(culprits=culprits, summary=summary, fix=faulty[0].fix), faulty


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


def _unfilled(snapshot: Snapshot) -> _Verdict | None:
    if (found := rendezvous.unfilled(snapshot)) is None or not found.hung:
        return None
    evidence = {"world_size": snapshot.world_size, "missing": found.missing}
    return _Verdict(
        "rendezvous", list(map(Position, found.missing)), found.sentence, found.fix, found.present[0].where, evidence
    )


def _with_reason(snapshot: Snapshot, still: Standstill, verdict: _Verdict | None) -> _Verdict | None:
    """A rank that has failed or finished may be frozen in its clean-up, which is not what to mend."""
    if verdict is None or verdict.cause != "missing-rank":
        return verdict
    found = parting.explain(snapshot, still.positions)
    if found is None or found.culprits != verdict.culprits:
        return verdict
    if found.why == "left-loop" and not (found.culprits[0].standing and found.culprits[0].standing.leaves_at):
        return verdict
    return _parted(verdict, found)


def _parted(verdict: _Verdict, found: parting.Parting | None) -> _Verdict:
    if found is None:
        return verdict._replace(evidence={"why": None})
    summary, evidence = f"{found.sentence} {verdict.summary}", {"why": found.why, **found.evidence}
    return _Verdict(verdict.cause, found.culprits, summary, found.fix, found.where, evidence)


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
    short = [each for each in _ran_out(still, absent) if each.phase is None or _is_frozen(still, each)]
    if short:
        return _uneven(short)
    return _away(still, absent)


def _away(still: Standstill, absent: list[Position]) -> _Verdict | None:
    """Those of these ranks that are gone, or frozen on the host."""
    if gone := [each for each in absent if each.phase is None]:
        return _Verdict(
            "rank-stopped",
            gone,
            f"{words.ranks_do([each.rank for each in gone], 'has', 'have')} exited.",
            "Read its output for an error, and `dmesg` for the out-of-memory killer.",
        )
    frozen = [each for each in absent if _is_frozen(still, each) and not each.gpu_busy]
    if not frozen:
        return None
    first = frozen[0]
    return _Verdict(
        "missing-rank",
        frozen,
        f"{words.ranks_do([each.rank for each in frozen], 'is', 'are')} frozen{words.at(first.where) or ' elsewhere'}"
        f"{f' while {first.doing}' if first.doing else ''}, and never reached the call that others wait in.",
        f"It waits for input{words.at(first.where)}, and no thread or child process is at work on any. If the producer "
        "has died, its error is in the output: pass such errors through the queue, and raise them here."
        if first.role == roles.UNFED
        else f"Find what rank {first.rank} waits for{words.at(first.where)}, and give that call a timeout.",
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
        _FIND_THE_KERNEL,
    )


def _on_the_gpu(snapshot: Snapshot, still: Standstill, waiters: list[Position]) -> _Verdict | None:
    """A stream stands still outside any collective that the probe knows of.

    It may be in one all the same, as inside a CUDA graph. So it is blamed only when no other rank could be.
    """
    stuck = [each for each in still.positions if each.gpu_busy and not each.waiting and _is_frozen(still, each)]
    if not stuck:
        return None
    who, numbers = words.ranks([each.rank for each in stuck]), {each.rank for each in stuck}
    if others := [each for each in still.positions if not each.waiting and each.rank not in numbers]:
        verdict = _away(still, others)
        return verdict and verdict._replace(summary=f"{verdict.summary} On {who} the GPU stands still meanwhile.")
    first = stuck[0]
    launched = "between steps" if first.phase == codes.OPTIMIZER else f"in {codes.PHASE_NAMES[first.phase or 0]}"
    summary = f"On {who} the GPU has not finished the work that was launched {launched}."
    if waiters and not snapshot.unseen + snapshot.lost:
        return _Verdict("missing-rank", stuck, summary, _FIND_THE_KERNEL)
    if len(still.positions) == 1 == snapshot.world_size:
        # Outside the model, long work on one GPU may be all that the script wants.
        patient = first.phase == codes.OPTIMIZER and still.for_us < _START_UP_US
        return None if patient else _Verdict(None, stuck, summary, _FIND_THE_KERNEL)
    return _Verdict(None, [], f"{summary} It may be a collective that the probe cannot see.", _FIND_THE_KERNEL)


def _chain_ends(still: Standstill, waiters: list[Position]) -> list[Position]:
    by_rank = {each.rank: each for each in still.positions}
    ends = chain_ends(
        lambda number: by_rank[number].waits_for, {number for each in waiters for number in each.waits_for}
    )
    return [by_rank[number] for number in ends if not by_rank[number].waiting]


def _ran_out(still: Standstill, among: list[Position]) -> list[Position]:
    """Those whose loader ended while another rank, in the same epoch, went on to further batches."""
    kinds = {(each.epoch, each.batches, each.ran_out) for each in still.positions}
    return [
        each
        for each in among
        if each.ran_out is not None
        if any(
            epoch <= each.epoch and batches > each.batches and (length is None or length > each.ran_out)
            for epoch, batches, length in kinds
        )
    ]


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
        or sum(each.waiting is not None for each in still.positions) > len(waiters)
    ):
        return None
    everyone_waits, waiters = len(waiters) == len(still.positions), _at_the_root(waiters)
    camps = _by_collective(waiters)
    sync = camps[0][0].waiting
    assert sync is not None
    sampled, ops = waiters[0].sampled, {camp[0].waiting.op for camp in camps if camp[0].waiting}
    groups = [camp[0].waiting.group for camp in camps if camp[0].waiting and not camp[0].waiting.message]
    # Groups that each have all their members in one collective do not contradict each other.
    at_odds = len(set(groups)) < len(groups) or any(each.waits_for for each in waiters)
    if len(camps) > 1 and at_odds and not (sampled and ops & {"send", "recv"}):
        found, short = parting.explain(snapshot, waiters), _ran_out(still, waiters)
        if short and (found is None or found.why == "left-loop"):
            return _uneven(short)
        verdict = _mismatched(camps)
        others = [each for each in waiters if each not in verdict.culprits]
        return _parted(verdict, found or (parting.extra_collective(verdict.culprits, others) if others else None))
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
    if not everyone_waits and sync.op in codes.UNMATCHED_OPS and not sync.message:
        who = words.ranks_do([each.rank for each in waiters], "waits")
        moving = any(each.for_us < still.threshold_us for each in still.positions if not each.waiting)
        return (
            None
            if moving
            else _Verdict(None, [], f"{who} in {here}, for a peer that is not known.", "Press s for stacks.")
        )
    if sync.op in codes.MESSAGE_OPS and not sync.message:
        summary = f"Every rank waits in {here}, and it is not known for which peer."
        return _Verdict(None, [], summary, "Check that each send has a receive, in the same order.", waiters[0].where)
    return _Verdict(
        "transport",
        [],
        f"Rank {camps[0][0].rank} is in {words.call(sync)}{words.at(waiters[0].where)}, which its peer has answered, "
        "and it does not end."
        if sync.message
        else f"Every rank of the group is in {here}, and it does not end.",
        "No rank is late, so look at the transport: run with NCCL_DEBUG=INFO.",
        waiters[0].where,
    )


def _at_the_root(waiters: list[Position]) -> list[Position]:
    """Those that wait for nobody or in a circle, and the others of their collective's group. The rest are victims."""
    by_rank = {each.rank: each for each in waiters}
    waited_for = Counter(number for each in waiters for number in each.waits_for)
    loose = [each for each in waiters if each.waits_for and not waited_for[each.rank]]
    for each in loose:  # which grows as it is read
        del by_rank[each.rank]
        waited_for.subtract(each.waits_for)
        freed = (by_rank[number] for number in each.waits_for if number in by_rank and not waited_for[number])
        loose += [other for other in freed if other.waits_for]
    syncs = [each.waiting for each in by_rank.values() if each.waiting]
    groups = {sync.group for sync in syncs if sync.op not in codes.MESSAGE_OPS}
    kept = [
        each
        for each in waiters
        if each.rank in by_rank or (each.waiting and each.waiting.group in groups and not each.waiting.message)
    ]
    return kept or waiters


def _by_collective(waiters: list[Position]) -> list[list[Position]]:
    """The largest camp first. Between equals, the usual path is the one taken before, or else that of every step."""
    camps: defaultdict[object, list[Position]] = defaultdict(list)
    for each in waiters:
        assert each.waiting is not None
        camps[each.waiting if each.waiting.op == "all_reduce" else each.waiting[:3]].append(each)
    return sorted(camps.values(), key=_weight, reverse=True)


def _weight(camp: list[Position]) -> tuple[int, bool, bool, bool]:
    return len(camp), camp[0].on_its_way, _is_implicit(camp), camp[0].routine


def _is_implicit(camp: list[Position]) -> bool:
    return bool(camp[0].waiting and camp[0].waiting.op in ("gradients", "buffers", "wait"))


def _mismatched(camps: list[list[Position]]) -> _Verdict:
    tie = _weight(camps[0]) == _weight(camps[1])
    minority = sorted((each for camp in camps[0 if tie else 1 :] for each in camp), key=lambda each: each.rank)
    sides = [
        f"{words.ranks([each.rank for each in camp])} in {words.call(sync)}{words.at(camp[0].where)}"
        for camp in (camps[1], camps[0])
        if (sync := camp[0].waiting)
    ]
    # A rank that has gone on to DDP's own collective has skipped the others' call. A barrier mostly just waits.
    waits = tie and camps[1][0].waiting is not None and camps[1][0].waiting.op == "barrier"
    where = camps[0 if (waits or _is_implicit(camps[1])) and not _is_implicit(camps[0]) else 1][0].where
    swapping = all(camp[0].waiting and camp[0].waiting.op in ("send", "recv") for camp in camps)
    return _Verdict(
        "mismatched-collective",
        minority,
        f"Ranks wait in different collectives: {sides[0]}, but {sides[1]}.",
        f"Each receive needs a send on the other rank, in the same order. Let one side send first{words.at(where)}, "
        "or post both with batch_isend_irecv."
        if swapping
        else "Every rank must call the same collectives in the same order. Look for a condition on the rank or on "
        f"the data around the call{words.at(where)}.",
        where,
    )


def _frozen_alone(still: Standstill, waiters: list[Position]) -> _Verdict | None:
    """Nobody waits in a collective. Between steps that is no fault: a notebook may just be idle."""
    working = (*codes.DATA_PHASES, *codes.COMPUTE_PHASES)
    frozen = [
        each
        for each in still.positions
        if each.phase in working and _is_frozen(still, each) and not each.waiting and not each.gpu_busy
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
