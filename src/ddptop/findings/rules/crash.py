"""A rank has failed. The first to fail of its own accord is the culprit, and the others are its victims."""

import re
import signal
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...job.incidents import SLACK_US
from ...job.snapshot import Rank, Snapshot
from ...stacks.classify import classify
from ...wire import codes
from ...wire.frames import frame_json, own_frame
from ...wire.samples import Death, Failure, Frame, Raised
from .. import gpu_faults, hosts, settings, words
from ..crashes import cut_short, known_errors, out_of_gpu_memory
from ..finding import Finding

_OWN, _TIMED_OUT, _VICTIM, _ENDED, _FINISHED, _UNKNOWN = "own", "timed out", "victim", "ended", "finished", "unknown"
_ENDING = codes.ENDED_BY_OTHERS
_HOST_MEMORY = re.compile(r"can't allocate memory|Cannot allocate memory")
_BY_THE_LAUNCHER_US = 10_000_000  # after the first failure; it kills the ranks that a gentler signal did not end
_NOTICED_US = 1_000_000  # by then the collector has seen that a rank is gone
_LATELY_US = 5_000_000
_FRAMES_TOLD = 12
_BY_THE_WATCHDOG_US = 100_000_000  # after a timeout; it first waits for dumps to be written
_KILLED, _ABORTED = -9, -6  # exit codes


def check(snapshot: Snapshot) -> Iterator[Finding]:
    dead = sorted((rank for rank in snapshot.ranks.values() if rank.life.death), key=lambda rank: rank.life.died_us)
    if snapshot.exit_code == 0:
        yield from _passed_over(snapshot, dead)
        return
    by_kind: defaultdict[str, list[Rank]] = defaultdict(list)
    for rank in dead:
        by_kind[_kind(snapshot, rank, dead[0])].append(rank)
    own = sorted(by_kind[_OWN], key=lambda rank: rank.steps)  # clocks differ from node to node, and steps do not
    left, hidden = by_kind[_FINISHED] or by_kind[_UNKNOWN][:1], snapshot.unseen + snapshot.lost
    told_to_end = snapshot.exit_code in _ENDING or bool(snapshot.exit_code and snapshot.interrupted and not dead)
    failure = next((node.end.failure for node in snapshot.nodes.values() if node.end and node.end.failure), None)
    if by_kind[_TIMED_OUT] and not any(_death(rank).fatal or _death(rank).oom_killed for rank in own):
        found = _timeout(snapshot, by_kind[_TIMED_OUT])
    elif own:
        found = _failure(snapshot, [rank for rank in own if _likeness(rank) == _likeness(own[0])])
    elif stopped := cut_short.finding(snapshot):
        found = stopped
    elif failure and not failure.is_launcher and not told_to_end:
        found = _failed_early(snapshot, failure)
    elif told_to_end or (by_kind[_ENDED] and not (by_kind[_VICTIM] and (left or hidden or _came_first(by_kind)))):
        found = _ended_from_outside(snapshot, by_kind[_ENDED] or dead)
    elif by_kind[_VICTIM]:
        found = _lost_a_peer(snapshot, by_kind[_VICTIM][0], left)
    elif by_kind[_UNKNOWN] and snapshot.exit_code:
        summary = f"The job failed {_when(dead[0])}, with no error that Python reported, and it is not known where."
        found = Finding("crash", "exit", "critical", summary, "Read the end of its output.")
    elif snapshot.ended and (abrupt := [rank for rank in by_kind[_UNKNOWN] if _death(rank).abrupt]):
        found = _vanished(abrupt)
    elif snapshot.exit_code:
        found = _failed_early(snapshot, failure or Failure())
    else:
        return
    found = _with_hardware(snapshot, found, dead)
    others: defaultdict[str, list[Rank]] = defaultdict(list)
    for rank in (rank for rank in dead if rank.number not in found.ranks and found.severity != "info"):
        if _death(rank).exit_code != 0:
            others[_likeness(rank)].append(rank)
    victims = [{"ranks": sorted(rank.number for rank in other), "ended": _how(other[0])} for other in others.values()]
    # An exception may be what its rank then hangs in, so the crash is certain only once that rank has gone.
    onset_us = min((rank.life.alive_us for rank in dead if rank.number in found.ranks and not rank.now), default=None)
    yield replace(found, evidence={**found.evidence, "victims": victims[:8]}, ended_job=True, onset_us=onset_us)


def _passed_over(snapshot: Snapshot, dead: list[Rank]) -> Iterator[Finding]:
    """The command has exited with 0, as one does that never looks at its processes' exit codes."""
    own = [rank for rank in dead if _kind(snapshot, rank, dead[0]) == _OWN]
    if own := [rank for rank in own if _death(rank).fatal or (_death(rank).exit_code or 0) < 0]:
        found = _failure(snapshot, [rank for rank in own if _likeness(rank) == _likeness(own[0])])
        yield replace(found, severity="warning", summary=f"{found.summary} The command still exited with code 0.")


def _came_first(by_kind: dict[str, list[Rank]]) -> bool:
    """Whether a collective failed while all ranks still ran. One with a signal handler may leave its group first."""
    failed_us = by_kind[_VICTIM][0].life.died_us
    return all(
        _death(rank).exit_code == -signal.SIGTERM and rank.life.died_us > failed_us + _NOTICED_US
        for rank in by_kind[_ENDED]
    )


def _with_hardware(snapshot: Snapshot, found: Finding, dead: list[Rank]) -> Finding:
    """A GPU's fault explains what a GPU can cause: an error of CUDA or NCCL, a timeout, or a fatal signal."""
    errors = [error for rank in dead if rank.number in found.ranks and (error := _error(rank))]
    by_script = errors and not any(map(known_errors.can_come_from_a_gpu, errors))
    if not dead or by_script or found.severity == "info" or found.cause not in ("exception", "timeout", "signal"):
        return found
    began_us = dead[0].life.died_us - max(rank.life.waited.for_us if rank.life.waited else 0 for rank in dead)
    faulty = gpu_faults.faulty(snapshot, found.ranks or snapshot.ranks, began_us - gpu_faults.BEFORE_US)
    if not faulty:
        return found
    return replace(
        found,
        summary=f"{faulty[0].sentence} {found.summary}",
        fix=faulty[0].fix,
        ranks=[other.rank for other in faulty],
        evidence={**found.evidence, **gpu_faults.evidence(faulty)},
    )


def _death(rank: Rank) -> Death:
    assert rank.life.death is not None
    return rank.life.death


def _kind(snapshot: Snapshot, rank: Rank, first: Rank) -> str:
    death = _death(rank)
    code, error = death.exit_code, death.error
    if code == 0:
        return _FINISHED
    if error and known_errors.is_timeout(error):
        return _TIMED_OUT
    if error and known_errors.is_about_a_peer(error):
        return _VICTIM
    if error and (error.type == "KeyboardInterrupt" or "killed by signal: Terminated" in error.message):
        return _ENDED
    if error and (death.fatal or (code is None and snapshot.exit_code)):
        return _OWN
    if code in _ENDING or (code == _KILLED and rank.life.died_us - first.life.died_us > _BY_THE_LAUNCHER_US):
        return _ENDED
    waited = rank.life.waited
    if code == _ABORTED and waited and rank.life.died_us - waited.at_us < _BY_THE_WATCHDOG_US:  # NCCL's watchdog aborts
        group = snapshot.groups.get(waited.sync.group)
        if group and group.timeout_s and waited.for_us + _LATELY_US >= group.timeout_s * 1e6:
            return _TIMED_OUT
    if code is None:  # its parent has not told
        return _OWN if death.oom_killed and rank is first else _UNKNOWN
    return _VICTIM if code == _ABORTED and death.phase == codes.BLOCKED and _followed(rank, first) else _OWN


def _followed(rank: Rank, first: Rank) -> bool:
    """A peer's error about this rank is known at once, and this rank's own end only when the collector next looks."""
    error = _death(first).error
    if error and known_errors.is_about_a_peer(error):  # then only NCCL's watchdog aborts a rank
        return rank.facts.on_device and rank.life.died_us > first.life.died_us + _NOTICED_US
    return rank is not first


def _error(rank: Rank) -> Raised | None:
    """One that was caught says nothing of a signal that came later."""
    death = _death(rank)
    return (
        death.error
        if death.fatal or death.exit_code is None or death.exit_code > 0 or death.exit_code in _ENDING
        else None
    )


def _first_of_chain(error: Raised) -> Raised:
    """The error that the job's own code has wrapped. A library that wraps one mostly explains it better."""
    is_wrapped = error.raised_from and error.frames and error.frames[0].user
    return Raised(**vars(error.cause)) if error.cause and is_wrapped and own_frame(error.cause.frames) else error


def _likeness(rank: Rank) -> str:
    """The same for ranks that ended alike. Their errors may differ in an address or a size."""
    return re.sub(r"[0-9]+", "", _how(rank))[:60] if _error(rank) else _how(rank)


def _how(rank: Rank) -> str:
    code = _death(rank).exit_code
    if error := _error(rank):
        error = _first_of_chain(error)
        message = re.sub(r"^\[\S+\] ", "", error.message)
        return (
            f"with {error.type}: {textwrap.shorten(message, 100, placeholder='...')}"
            if message
            else f"with {error.type}"
        )
    return (
        "for an unknown reason"
        if code is None
        else f"by {_signal_name(-code)}"
        if code < 0
        else f"with exit code {code}"
    )


def _told(error: Raised | None) -> dict[str, str] | None:
    return {"type": error.type, "message": error.message} if error else None


def _raised(error: Raised, where: Frame | None) -> str:
    cut = " [cut]" if len(error.message) > 200 else ""
    return f"{error.type}{words.at(where)}" + (f": {error.message[:200]}{cut}" if error.message else "")


def _traceback(frames: list[Frame]) -> list[dict[str, object] | None]:
    return [frame_json(frame) for frame in frames if frame.user or frame is frames[0]][:_FRAMES_TOLD]


def _signal_name(number: int) -> str:
    return next((member.name for member in signal.Signals if member == number), f"signal {number}")


def _on(rank: Rank) -> str:
    return f" on {rank.host}" if rank.host else ""


def _when(rank: Rank) -> str:
    return f"at step {rank.steps:,}" if rank.life.began_us else "before its first step"


def _failure(snapshot: Snapshot, alike: list[Rank]) -> Finding:
    rank = alike[0]
    death, error = _death(rank), _error(rank)
    first = _first_of_chain(error) if error else None
    frames = first.frames if first else death.frames or _recent_stack(rank)
    where, code = own_frame(frames), death.exit_code
    evidence: dict[str, object] = {"host": rank.host, "step": rank.steps, "exit_code": code}
    if error and error.type == "SystemExit":
        cause, how = "exit", f"it called sys.exit({error.message[:200]}){words.at(where)}"
        fix = "Read its last output."
    elif error and first:
        evidence["exception"], again = _told(error), ""
        if first is not error:
            evidence["raised_from"] = _told(first)
            again, error = f". It was raised again as {_raised(error, own_frame(error.frames))}", first
        in_worker = f"its worker {error.worker} raised " if error.worker >= 0 else ""
        cause, how = "exception", in_worker + _raised(error, where).rstrip(".") + again
        own_fix = f"Fix this exception{words.at(where)}. The traceback is in this finding's evidence section."
        if frames and (framework := classify(frames[:1]).framework):
            own_fix = (
                f"{framework.title()} raised this, inside the call{words.at(where)}. Its message says what to change."
            )
        fix = known_errors.fix(error, rank.facts) or own_fix
        if out_of_gpu_memory.matches(error):
            cause, (how, fix, figures, where) = "out-of-memory", out_of_gpu_memory.explain(snapshot, rank, error, where)
            evidence.update(figures)
        elif error.type == "MemoryError" or _HOST_MEMORY.search(error.message):
            cause, fix = "out-of-memory", settings.HOST_MEMORY
        elif known_errors.is_of_the_device(error) and not _waits_for_each_kernel(rank):
            how = f"{error.type}{words.at(where, ' at or before ')}: {error.message[:200]}"
            fix, evidence["line_is_unsure"] = _DEVICE_FIX, True
    elif death.oom_killed and code in (None, _KILLED, 128 - _KILLED):
        cause, how, fix = "out-of-memory", _KILLED_FOR_MEMORY, settings.HOST_MEMORY
        evidence["least_free_mb"] = snapshot.nodes[rank.node].least_free_mb
    elif code is not None and code < 0:
        evidence["signal"] = name = _signal_name(-code)
        cause, how = "signal", f"it was killed by {name} {words.during(death.phase)}{words.at(where)}"
        fix = (
            _KILLED_FIX
            if code == _KILLED
            else (_ABORTED_IN_NCCL if rank.facts.on_device else _ABORTED_IN_GLOO)
            if name == "SIGABRT" and death.phase == codes.BLOCKED
            else f"Native code crashed{words.at(where, ' inside the call at ')}. Read the rank's last output."
        )
    else:
        cause, how = (
            "exit",
            f"it exited{'' if code is None else f' with code {code}'}, with no error that Python reported",
        )
        fix = "Read its last output, and look for os._exit() or a SystemExit."
    evidence["traceback"] = _traceback(frames)
    rest = [rank.number for rank in alike[1:]]
    return Finding(
        "crash",
        cause,
        "critical",
        f"Rank {rank.number}{_on(rank)} failed{' first' if len(snapshot.ranks) > 1 else ''}, "
        f"{_when(rank)}: {how.rstrip('.')}."
        + (f" {words.ranks(rest, 'Rank')} failed in the same way." if rest else ""),
        fix,
        sorted([rank.number, *rest]),
        [error.worker] if error and error.worker >= 0 else [],
        where=where,
        evidence=evidence,
    )


_KILLED_FOR_MEMORY = "the kernel killed it, as the host or its cgroup ran out of memory"
_ABORTED_IN_GLOO = (
    "Gloo aborts when ranks pass tensors of different sizes to one collective. If the rank's last output says that "
    "a size does not match, pad the tensors to one shape."
)
_ABORTED_IN_NCCL = (
    "NCCL's watchdog aborts a rank whose collective fails, so the cause may be on another rank. Read the error in the "
    'rank\'s last output. "message truncated" or "mismatch" means that the ranks called different collectives.'
)
_KILLED_FIX = "The OOM killer did not send this signal, so a person or a scheduler did."
_DEVICE_FIX = (
    "CUDA reports an error late, so this line may not be the cause. "
    "Run once with CUDA_LAUNCH_BLOCKING=1 to get the right line."
)


def _waits_for_each_kernel(rank: Rank) -> bool:
    return any(switch.name == "launch-blocking" and switch.on for switch in rank.facts.switches)


def _recent_stack(rank: Rank) -> list[Frame]:
    """That of the stall in which it died."""
    own = [seen for seen in rank.stacks if seen.stack.worker < 0 and rank.life.died_us - seen.at_us < _LATELY_US]
    return next(
        (seen.stack.frames for seen in reversed(own) if (seen.stall_us or 0) >= rank.life.worked_us - SLACK_US), []
    )


def _unheard_since(snapshot: Snapshot, failed: Rank) -> list[int]:
    """Peers fail at once when a node dies, long before that node counts as lost."""
    since_us = snapshot.at_us + snapshot.age_us - failed.life.died_us
    silent = (number for number, rank in snapshot.ranks.items() if not rank.life.death and rank.age_us > since_us)
    return sorted({*snapshot.unseen, *snapshot.lost, *silent})


def _timeout(snapshot: Snapshot, timed_out: list[Rank]) -> Finding:
    waiter = next((rank for rank in timed_out if rank.life.waited), timed_out[0])
    waited, error = waiter.life.waited, _death(waiter).error
    evidence: dict[str, object] = {
        "step": waiter.steps,
        "exception": _told(error),
    }
    if waited is None or (error and waiter.life.died_us - waited.at_us > _LATELY_US):
        hidden = _unheard_since(snapshot, waiter)
        late = f"The late rank {hosts.may_be(snapshot, hidden)}." if hidden else "No rank was seen to be late."
        summary = f"A collective timed out on rank {waiter.number}, {_when(waiter)}. {late}"
        fix = hosts.where_to_look(snapshot) if hidden else "Check the network, and the group's timeout."
        return Finding("crash", "timeout", "critical", summary, fix, evidence=evidence)
    first, group = snapshot.ranks[waited.ranks[0]], snapshot.groups.get(waited.sync.group)
    limit = f" after {words.duration(group.timeout_s * 1e6)}" if group and group.timeout_s else ""
    doing = f", which was {waited.doing or 'busy'}{words.at(waited.where)}" if waited.where or waited.doing else ""
    return Finding(
        "crash",
        "timeout",
        "critical",
        f"Rank {waiter.number} timed out in {words.collective(waited.sync)}{limit}, {_when(waiter)}. It waited for "
        f"{words.ranks(waited.ranks)}{_on(first)}{doing}.",
        f"Speed up that work{words.at(waited.where)}, do it in the background, or raise the group's timeout.",
        waited.ranks,
        where=waited.where,
        evidence={**evidence, "host": first.host, "waited_s": round(waited.for_us / 1e6, 1)},
    )


def _lost_a_peer(snapshot: Snapshot, victim: Rank, finished: list[Rank]) -> Finding:
    error, hidden = _death(victim).error, _unheard_since(snapshot, victim)
    said = f"a collective failed on rank {victim.number}, {_when(victim)}"
    evidence: dict[str, object] = {
        "step": victim.steps,
        "exception": _told(error),
    }
    if finished and not hidden:
        numbers = sorted(rank.number for rank in finished)
        summary = f"{words.ranks(numbers, 'Rank')} exited {_when(finished[0])}, while others went on: {said}."
        fix = "Give every rank the same number of steps, and decide to stop on all of them together."
        return Finding("crash", "exit", "critical", summary, fix, numbers, evidence=evidence)
    cause = f"The first failure {hosts.may_be(snapshot, hidden)}" if hidden else "No rank failed before it"
    message = f" ({textwrap.shorten(error.message, 160, placeholder='...')})" if error else ""
    summary = f"{cause}: {said}{message}."
    fix = hosts.where_to_look(snapshot) if hidden else "Check the network: run with NCCL_DEBUG=INFO."
    return Finding(
        "crash",
        "exception",
        "critical",
        summary,
        fix,
        where=own_frame(error.frames) if error else None,
        evidence=evidence,
    )


def _failed_early(snapshot: Snapshot, failure: Failure) -> Finding:
    """The command has failed, and no rank that was seen is the cause."""
    error, code = failure.error, failure.exit_code or snapshot.exit_code or 0
    who = "The command" if failure.exit_code is None else "A process of the job"
    who = who if failure.rank is None else f"Rank {failure.rank}"
    is_early = not snapshot.ranks or failure.exit_code is not None
    finished = all(rank.life.death for rank in snapshot.ranks.values())
    later = "outside its ranks, which had finished" if finished else f"at step {snapshot.steps:,}"
    when = "before its first step" if is_early else later
    where = own_frame(error.frames) if error else None
    evidence: dict[str, object] = {"exit_code": code}
    cause, how, fix = "exit", f"it exited with code {code}", "Read the end of its output."
    if error and not (failure.oom_killed and failure.is_launcher):
        cause, how = "exception", _raised(error, where)
        fix = known_errors.fix(error) or f"Fix this exception{words.at(where)}."
        evidence.update(exception=_told(error), traceback=_traceback(error.frames))
        if out_of_gpu_memory.matches(error):
            cause, (how, fix, figures, _) = "out-of-memory", out_of_gpu_memory.explain(snapshot, None, error, where)
            evidence.update(figures)
    elif failure.oom_killed:
        cause, how, fix = "out-of-memory", _KILLED_FOR_MEMORY, settings.HOST_MEMORY
    elif code < 0:
        cause, how = "signal", f"it died of {_signal_name(-code)}"
    ranks = [] if failure.rank is None else [failure.rank]
    summary = f"{who} failed {when}: {how.rstrip('.')}."
    return Finding("crash", cause, "critical", summary, fix, ranks, where=where, evidence=evidence)


def _vanished(ranks: list[Rank]) -> Finding:
    """No parent of theirs has the probe, so nobody has told their exit codes."""
    summary = (
        f"{words.ranks([rank.number for rank in ranks], 'Rank')} ended abruptly {_when(ranks[0])}, by a signal or "
        "os._exit(). The exit code is not known, as the job was not started by `ddptop run`."
    )
    fix = "Read the end of its output, and the scheduler's log."
    return Finding("crash", "exit", "warning", summary, fix, evidence={"step": ranks[0].steps})


def _ended_from_outside(snapshot: Snapshot, dead: list[Rank]) -> Finding:
    code = _death(dead[0]).exit_code if dead else snapshot.exit_code
    name = _signal_name(-code) if code and code < 0 else "a signal"
    when = _when(dead[0]) if dead else "before its first step"
    return Finding(
        "crash",
        "signal",
        "info",
        f"The job was ended from outside, by {name}, {when}. No rank caused that.",
        "If a scheduler did that, its log says why: for example a time limit or preemption.",
        evidence={"step": dead[0].steps if dead else 0},
    )
