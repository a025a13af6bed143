"""Time outside the step: the job's own code, the garbage collector or the compiler."""

from __future__ import annotations

from collections.abc import Iterator

from ..model import causes
from ..model.snapshot import Rank, Snapshot
from ..model.totals import Incident
from ..wire import codes
from ..wire.samples import Frame
from . import slowdown, words
from .finding import Finding, Severity
from .slowdown import Slowdown

_KINDS = (
    ("code", "host", causes.PAUSE, codes.HOST),
    ("gc", "gc", causes.GC, codes.GC),
    ("compile", "compile", causes.COMPILE, codes.COMPILE),
)
_SAVING = ("/torch/serialization.py", "/torch/distributed/checkpoint/", "/safetensors/")
_LONG_US = 5_000_000
_WORTH_NAMING_US = 1_000_000


def check(snapshot: Snapshot) -> Iterator[Finding]:
    for name, kind, cause, phase in _KINDS:
        if name == "code" and snapshot.job.can.see_kernels and not snapshot.steps:
            continue  # with no step in it, nothing is outside the step
        cost = slowdown.measure(snapshot, cause)
        # A long pause in progress is worth showing however long the run has been.
        if cost.level < slowdown.INFO and not snapshot.standstill:
            continue
        paused = [
            rank
            for rank in snapshot.ranks.values()
            if rank.now and rank.now.phase == phase and rank.now.for_us > _WORTH_NAMING_US
            if not rank.waiting and rank.warm_up_us is not None and not rank.facts.in_profiler
        ]
        lost_us = cost.lost_us(cause)
        culprits = slowdown.leaders(lost_us, 0.5) if cost.level >= slowdown.INFO else [rank.number for rank in paused]
        if culprits:
            rank = snapshot.ranks[max(culprits, key=lambda number: lost_us[number])]
            yield _finding(snapshot, cost, name, kind, cause, culprits, rank, rank in paused)


def _finding(
    snapshot: Snapshot,
    cost: Slowdown,
    name: str,
    kind: str,
    cause: int,
    culprits: list[int],
    rank: Rank,
    paused: bool,
) -> Finding:
    tally = cost.period.tallies[rank.number]
    lost_us, times = tally.lost_us[cause], max(1, tally.events[cause])
    past = slowdown.stalls(snapshot, cost.period, kind, [rank.number])
    pauses = [(each.where, each.for_us) for each in past] + (
        [(rank.where, rank.now.for_us)] if paused and rank.now else []
    )
    alone = name == "code" and tally.lone_batches > 0
    phases = (codes.COMPILE,) if name == "compile" else range(codes.BLOCKED) if alone else (codes.HOST,)
    sampled = slowdown.line_shares(rank, phases)
    where = slowdown.blamed_line(pauses, lost_us, sampled, 0 if alone else 0.25 * lost_us / max(1, tally.steady_us))
    if 2 * sum(us for _, us in pauses) > lost_us:
        times, lost_us = len(pauses), sum(us for _, us in pauses)
    saving = _is_saving(rank, past)
    what, fix = _explain(name, where, tally.lone_batches if alone else 0)
    if saving and name == "code" and not alone:
        what, fix = f"to save a checkpoint{words.at(where)}", _saving_fix(snapshot, culprits)
    # A lead hides a rank's pauses from its GPU, though they would hold the job up as soon as the others' were gone.
    on_gpus = [each for each in snapshot.ranks.values() if each.habits and each.number not in culprits]
    if where in sampled:
        hidden = {each.number: slowdown.line_shares(each, (*phases, codes.GPU_WORK)).get(where, 0) for each in on_gpus}
        own = slowdown.line_shares(rank, (*phases, codes.GPU_WORK))[where]
        culprits = sorted([*culprits, *(number for number, share in hidden.items() if share >= max(0.5, 0.75 * own))])
    how = f"{words.count(times, 'time')}, {words.duration(lost_us / times)}{' each' if times > 1 else ''}"
    waiting = [(each.waiting.group, each.now.for_us) for each in snapshot.ranks.values() if each.waiting and each.now]
    left_s = slowdown.time_left(snapshot, waiting) if paused else None
    so_far = f" This pause has lasted {words.duration(rank.now.for_us)}." if paused and rank.now else ""
    return Finding(
        "host-pause",
        name,
        _severity(snapshot, cost, name, times, lost_us / times, saving),
        f"{words.ranks_do(culprits, 'pauses')} {what} ({how}){slowdown.chain(cost.period, culprits)}."
        f"{so_far}{slowdown.timeout_sentence(left_s)}",
        fix,
        culprits,
        cost=cost.whole_cost,
        where=where,
        evidence={
            "pauses": times,
            "paused_s": round(lost_us / 1e6, 2),
            "waiting_ranks": slowdown.victims(cost.period, culprits),
            **({} if left_s is None else {"timeout_in_s": round(left_s)}),
            **slowdown.stall_evidence(past),
        },
        recent_cost=cost.recent_cost,
        suspects=[(each.number, -1, -1) for each in (rank, *on_gpus[:7])],
    )


def _severity(snapshot: Snapshot, cost: Slowdown, name: str, times: int, each_us: float, saving: bool) -> Severity:
    """A rare checkpoint or a second compilation is normal, however large it looms in a short run."""
    if times >= slowdown.REPEATED or snapshot.job.can.see_kernels:
        return cost.severity
    glaring = snapshot.ended and (each_us >= _LONG_US or cost.level >= slowdown.CRITICAL)
    return cost.severity if glaring and not saving and name != "compile" else "info"


def _is_saving(rank: Rank, past: list[Incident]) -> bool:
    stacks = [stack for each in past[-3:] for stack in each.stacks] or [seen.stack for seen in rank.stacks]
    return any(
        "checkpoint" in frame.function.lower() or any(path in frame.file for path in _SAVING)
        for stack in stacks
        for frame in stack.frames
    )


def _saving_fix(snapshot: Snapshot, culprits: list[int]) -> str:
    """`async_save` is a collective, which needs every rank and a backend for the CPU."""
    if len(culprits) < (snapshot.world_size or 1):
        return "Save less often, or copy the state to the CPU and write it from a background thread."
    backends = {group.backend for group in snapshot.groups.values()}
    gpu_only = backends and not any("cpu" in each or "gloo" in each for each in backends)
    return "Save less often, or call torch.distributed.checkpoint.async_save on every rank." + (
        ' It needs init_process_group("cpu:gloo,cuda:nccl").' if gpu_only else ""
    )


def _explain(name: str, where: Frame | None, lone_batches: int) -> tuple[str, str]:
    if name == "gc":
        return f"for garbage collection{words.at(where)}", (
            "Call gc.freeze() once set-up is done, so that collections skip the long-lived objects. To make all "
            "ranks pause together, disable automatic collection and call gc.collect() every few hundred steps."
        )
    if name == "compile":
        return f"to compile again after warm-up{words.at(where)}", (
            "Run with TORCH_LOGS=recompiles to see which guard fails. Pad to a few shapes or mark them dynamic, "
            "and pass changing numbers as tensors."
        )
    if lone_batches:
        return f"to go through {words.count(lone_batches, 'batch', 'batches')} alone{words.at(where)}", (
            "Share the evaluation over all ranks with a DistributedSampler, or run it less often."
        )
    return f"outside the step{words.at(where)}", (
        f"Run the code{words.at(where) or ' between steps'} less often, or hand it to a background thread."
    )
