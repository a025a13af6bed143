"""The job has stopped moving."""

from collections.abc import Iterator

from ...job.snapshot import Snapshot
from ...job.state import HangSnapshot, Position, ranks_of
from ...stacks import signs
from ...wire import codes, roles
from ...wire.pace import IN_DOUBT, START_UP_US
from .. import gpu_faults, slowdown, words
from ..finding import Finding
from ..hangs import divergence, rendezvous
from ..hangs.in_collectives import all_waiting, by_collective, with_other_thread
from ..hangs.verdict import Verdict, ends_of_chains, is_frozen, out_of_view, ran_out, uneven, with_divergence

_FIND_THE_KERNEL = "Run again with CUDA_LAUNCH_BLOCKING=1: the stack then shows the kernel that does not finish."


def check(snapshot: Snapshot) -> Iterator[Finding]:
    still = snapshot.hang_snapshot
    if still is None:
        return
    waiters = [position for position in still.positions if position.waiting and position.for_us >= still.threshold_us]
    verdict = _stopped(still) or _unfilled(snapshot) or _stuck_worker(still)
    verdict = verdict or _with_reason(snapshot, still, _absent(snapshot, still, waiters)) or _left_behind(waiters)
    verdict = verdict or _on_the_gpu(snapshot, still, waiters) or all_waiting(snapshot, still, waiters)
    verdict = with_other_thread(snapshot, verdict, waiters) or _frozen_alone(still, waiters)
    if verdict is None:
        return
    verdict, faulty = _with_hardware(snapshot, still, verdict)
    culprits = ranks_of(verdict.culprits)
    blamed = set(culprits)
    victims = [position for position in waiters if position.rank not in blamed]
    left_s = slowdown.time_left(
        snapshot, [(position.waiting.group, position.for_us) for position in waiters if position.waiting]
    )
    # A long pause that ends in a hang is hung only from its last sign of life.
    lived_us = min((position.for_us - position.frozen_us for position in verdict.culprits if position.signs), default=0)
    hung_us = still.for_us - (lived_us if lived_us > still.threshold_us else 0)
    polling = [position.rank for position in verdict.culprits if position.polls]
    doubt = f" {words.ranks_do(polling, 'wakes', 'wake')} up now and then, as in a loop that polls." if polling else ""
    least = "at least " if not snapshot.job.can.time_phases else ""  # it may have begun before anyone watched
    lead = f"Hung for {least}{words.duration(hung_us)}{', until the job ended' if snapshot.is_over else ''}."
    timed = snapshot.job.can.see_time
    lead, left_s = (lead, left_s) if timed else ("Hung when the dumps were written.", None)
    chain = ""
    if victims and verdict.cause not in (None, "mismatched-collective", "transport", "rendezvous"):
        calls = {words.collective(position.waiting) for position in victims if position.waiting}
        where = " or ".join(sorted(calls)) if len(calls) <= 2 else "collectives"
        chain = f" {words.ranks_do(ranks_of(victims), 'waits')} in {where}."
    busy = slowdown.busy_but_waiting(snapshot, ranks_of(victims))
    yield Finding(
        "hang",
        verdict.cause,
        "critical",
        f"{lead} {verdict.summary}{doubt}{chain}{slowdown.timeout_sentence(left_s)}{busy}",
        verdict.fix,
        culprits,
        sorted(
            {position.worker.id for position in verdict.culprits if position.worker and verdict.cause == "stuck-worker"}
        ),
        min(1.0, hung_us / snapshot.whole.wall_us) if snapshot.whole.wall_us else None,
        verdict.where,
        {
            "hung_for_s": round(hung_us / 1e6, 1) if timed else None,
            "timeout_in_s": None if left_s is None else round(left_s),
            "collectives": [_describe(snapshot, members) for members in by_collective(waiters)[:8]],
            **verdict.evidence,
            **gpu_faults.evidence(faulty),
        },
        explains=("slow-input", "host-pause", "slow-compute", "idle-gpu"),
        onset_us=_onset_us(still, verdict),
    )


def _onset_us(still: HangSnapshot, verdict: Verdict) -> int:
    """A wait for a rank that has exited comes after that rank's end, whatever the two nodes' clocks say."""
    exited = any(position.phase is None for position in verdict.culprits)
    return still.at_us if exited else still.at_us - max(p.for_us for p in still.positions) + still.threshold_us


def _with_hardware(
    snapshot: Snapshot, still: HangSnapshot, verdict: Verdict
) -> tuple[Verdict, list[gpu_faults.Faulty]]:
    """A fault of a culprit's GPU explains the hang, and so does any GPU's where no rank is to blame."""
    if verdict.cause in ("stuck-worker", "uneven-inputs", "mismatched-collective", "rendezvous"):
        return verdict, []
    suspects = {position.rank: position for position in verdict.culprits or still.positions}
    began_us = still.at_us - max(position.for_us for position in still.positions)
    faulty = gpu_faults.faulty(snapshot, suspects, began_us - gpu_faults.BEFORE_US)
    if not faulty:
        return verdict, []
    culprits = verdict.culprits or [suspects[other.rank] for other in faulty]
    summary = f"{faulty[0].sentence} {verdict.summary}"
    return verdict._replace(culprits=culprits, summary=summary, fix=faulty[0].fix), faulty


def _stopped(still: HangSnapshot) -> Verdict | None:
    stopped = [
        position
        for position in still.positions
        if position.process_state in ("T", "t") and position.for_us >= still.threshold_us
    ]
    if not stopped:
        return None
    return Verdict(
        "rank-stopped",
        stopped,
        f"{words.ranks_do(ranks_of(stopped), 'is', 'are')} stopped by a signal or a debugger.",
        "Resume it with `kill -CONT PID`, or detach the debugger.",
        stopped[0].where,
    )


def _unfilled(snapshot: Snapshot) -> Verdict | None:
    if (found := rendezvous.unfilled(snapshot)) is None or not found.hung:
        return None
    evidence = {"world_size": snapshot.world_size, "missing": found.missing}
    return Verdict(
        "rendezvous", list(map(Position, found.missing)), found.sentence, found.fix, found.present[0].where, evidence
    )


def _with_reason(snapshot: Snapshot, still: HangSnapshot, verdict: Verdict | None) -> Verdict | None:
    """A rank that has failed or finished may be frozen in its clean-up, which is not what to mend."""
    if verdict is None or verdict.cause != "missing-rank":
        return verdict
    found = divergence.explain(snapshot, still.positions)
    if found is None or found.culprits != verdict.culprits:
        return verdict
    if found.why == "left-loop" and not (found.culprits[0].loop_state and found.culprits[0].loop_state.leaves_at):
        return verdict
    return with_divergence(verdict, found)


def _stuck_worker(still: HangSnapshot) -> Verdict | None:
    stuck = [position for position in still.positions if position.worker and is_frozen(still, position)]
    if not stuck:
        return None
    first = next((position for position in stuck if position.worker_where), stuck[0])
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
        "Give that call a timeout. If it takes a lock or uses a client made before the fork, create the lock or "
        'client inside the worker, or pass multiprocessing_context="spawn".',
    )
    others = (
        f" So do workers of {words.ranks([position.rank for position in stuck if position is not first])}."
        if len(stuck) > 1
        else ""
    )
    how += words.at(first.worker_where)
    summary = f"Rank {first.rank}'s worker {worker.id} has not returned the next batch. It is {how}.{others}"
    return Verdict("stuck-worker", stuck, summary, fix, first.worker_where)


def _absent(snapshot: Snapshot, still: HangSnapshot, waiters: list[Position]) -> Verdict | None:
    """The ranks at the end of the chain of waits, which are in no collective themselves."""
    absent = ends_of_chains(still, waiters)
    short = [position for position in ran_out(still, absent) if position.phase is None or is_frozen(still, position)]
    if short:
        return uneven(snapshot, short)
    return _away(still, absent)


def _away(still: HangSnapshot, absent: list[Position]) -> Verdict | None:
    """Those of these ranks that are gone, or frozen on the host."""
    if gone := [position for position in absent if position.phase is None]:
        return Verdict(
            "rank-stopped",
            gone,
            f"{words.ranks_do(ranks_of(gone), 'has', 'have')} exited.",
            "Read its output for an error, and `dmesg` for the out-of-memory killer.",
            evidence={"exited": True},
        )
    frozen = [position for position in absent if is_frozen(still, position) and not position.gpu_busy]
    if not frozen:
        return None
    first = frozen[0]
    return Verdict(
        "missing-rank",
        frozen,
        f"{words.ranks_do(ranks_of(frozen), 'is', 'are')} stuck{words.at(first.where) or ' elsewhere'}"
        f"{f' while {first.doing}' if first.doing else ''}, and never reached the call that others wait in.",
        f"It waits for input{words.at(first.where)}, but no thread or child process is producing data. If the producer "
        "has died, its error is in the output: pass such errors through the queue, and raise them here."
        if first.role == roles.UNFED
        else f"Find what rank {first.rank} waits for{words.at(first.where)}, and give that call a timeout.",
        first.where,
    )


def _left_behind(waiters: list[Position]) -> Verdict | None:
    """On CUDA the host goes on launching, so a rank whose GPU has stopped seems to be present everywhere."""
    behind = [position for position in waiters if position.left_behind]
    if not behind or (sync := behind[0].left_behind) is None:
        return None
    return Verdict(
        "missing-rank",
        behind,
        f"{words.ranks_do(ranks_of(behind), 'has', 'have')} not finished {words.collective(sync)} "
        f"#{sync.seq}, which other ranks have finished. The GPU is stuck.",
        _FIND_THE_KERNEL,
    )


def _on_the_gpu(snapshot: Snapshot, still: HangSnapshot, waiters: list[Position]) -> Verdict | None:
    """A stream stands still outside any collective that the probe knows of.

    It may be in one all the same, as inside a CUDA graph. So it is blamed only when no other rank could be.
    """
    stuck = [
        position
        for position in still.positions
        if position.gpu_busy and not position.waiting and is_frozen(still, position)
    ]
    if not stuck:
        return None
    who, numbers = words.ranks(ranks_of(stuck)), {position.rank for position in stuck}
    if others := [position for position in still.positions if not position.waiting and position.rank not in numbers]:
        verdict = _away(still, others)
        return verdict and verdict._replace(summary=f"{verdict.summary} On {who} the GPU is making no progress.")
    first = stuck[0]
    launched = "between steps" if first.phase == codes.OPTIMIZER else f"in {codes.PHASE_NAMES[first.phase or 0]}"
    summary = f"On {who} the GPU has not finished the work that was launched {launched}."
    if waiters and not out_of_view(snapshot, still):
        return Verdict("missing-rank", stuck, summary, _FIND_THE_KERNEL)
    if len(still.positions) == 1 == snapshot.world_size:
        # Outside the model, long work on one GPU may be all that the script wants.
        patient = first.phase == codes.OPTIMIZER and still.for_us < START_UP_US
        return None if patient else Verdict(None, stuck, summary, _FIND_THE_KERNEL)
    return Verdict(None, [], f"{summary} It may be a collective that the probe cannot see.", _FIND_THE_KERNEL)


def _frozen_alone(still: HangSnapshot, waiters: list[Position]) -> Verdict | None:
    """Nobody waits in a collective, and every rank is frozen by itself."""
    frozen = [
        position
        for position in still.positions
        if _is_at_work(still, position)
        and is_frozen(still, position)
        and not position.waiting
        and not position.gpu_busy
    ]
    if waiters or not frozen or len(frozen) < sum(position.phase is not None for position in still.positions):
        return None
    first = frozen[0]
    phase = words.during(first.phase or codes.HOST)
    how = "and not in a collective or a wait for a worker"
    fix = f"Find what the call{words.at(first.where)} waits for, and give it a timeout."
    if all(position.idle_for == roles.NATIVE_CODE for position in frozen):
        how = "in native code that holds the GIL"
        fix = f"Run `py-spy dump --native --pid PID` on rank {first.rank} to see the C++ call that does not return."
    summary = f"{words.ranks_do(ranks_of(frozen), 'is', 'are')} stuck {phase}{words.at(first.where)}, {how}."
    return Verdict(None, frozen, summary, fix, first.where)


def _is_at_work(still: HangSnapshot, position: Position) -> bool:
    """Outside its training loop a job may just be idle, as a notebook or a server is."""
    if position.doing in (signs.DEBUGGING, signs.ASKING) or position.role == roles.IDLE:
        return False
    if position.phase == codes.HOST:
        patience_us = max(IN_DOUBT * still.threshold_us, START_UP_US if position.doing else 0)
        is_stuck = position.in_loop or position.idle_for in (roles.LOCK, roles.NATIVE_CODE)
        return bool(is_stuck) and position.frozen_us >= patience_us
    if position.role in roles.INPUTS and position.loader < 0:
        return position.in_loop is not False
    return position.phase in (*codes.DATA_PHASES, *codes.COMPUTE_PHASES)


def _describe(snapshot: Snapshot, side: list[Position]) -> dict[str, object]:
    sync = side[0].waiting
    assert sync is not None
    group = snapshot.groups.get(sync.group)
    return {
        "op": sync.op,
        "group": group.name if group else None,
        "seq": None if sync.op in codes.UNMATCHED_OPS or not sync.group else sync.seq,
        "peer": sync.seq if sync.op in codes.MESSAGE_OPS and sync.seq >= 0 else None,
        "present": ranks_of(side),
        "missing": side[0].waits_for,
        "line": words.place(side[0].where) if side[0].where else None,
    }
