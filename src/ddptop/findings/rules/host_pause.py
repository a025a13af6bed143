"""Time outside the step: the job's own code, the garbage collector or the compiler."""

from collections import Counter
from collections.abc import Iterator

from ...job import causes, gpu_idle, step_parts
from ...job.snapshot import Rank, Snapshot
from ...job.totals import Incident
from ...stacks.classify import activity_of
from ...stacks.signs import SAVING
from ...stacks.stack_profile import Among
from ...wire import codes, roles
from ...wire.frames import own_frame
from ...wire.pace import SEEN_US
from ...wire.samples import Frame
from .. import lone_evaluation, settings, slowdown, words
from ..blamed_lines import behind_a_lead, blamed_line, to_sample
from ..finding import Finding, Severity
from ..slowdown import Slowdown
from ..thresholds import ENOUGH_FOR_A_LINE, INFO, MOST, REPEATED

_KINDS = (
    ("code", "host", causes.PAUSE, codes.HOST),
    ("gc", "gc", causes.GC, codes.GC),
    ("compile", "compile", causes.COMPILE, codes.COMPILE),
)
_THE_JOBS_WORK = (roles.EVALUATION, roles.ROLLOUT, roles.GENERATION)
_SLOW_ENVIRONMENT_US = 3000  # for one action
_SHORTER = 3  # times, for pauses to be of another kind
_AT_ONE_LINE = 0.8  # of a pause's samples, for it to be at one line


def check(snapshot: Snapshot) -> Iterator[Finding]:
    for name, kind, cause, phase in _KINDS:
        if name == "code" and snapshot.job.can.see_kernels and not snapshot.steps:
            continue  # with no step in it, nothing is outside the step
        cost = slowdown.measure(snapshot, cause)
        # A long pause in progress is worth showing however long the run has been.
        if cost.level < INFO and not snapshot.hang_snapshot:
            continue
        lost_us = cost.lost_us(cause)
        if name == "code" and any((lone_us := lone_evaluation.lost_us(cost)).values()):
            lost_us = {number: max(0, us - lone_us[number]) for number, us in lost_us.items()}
            portion = max(lone_us.values()) / (max(lone_us.values()) + max(lost_us.values()))
            if cost.level * portion >= INFO:
                yield lone_evaluation.finding(snapshot, cost.scaled(portion), lone_us)
            cost = cost.scaled(1 - portion)
        paused = [
            rank
            for rank in snapshot.ranks.values()
            if rank.now and rank.now.phase == phase and rank.now.for_us > SEEN_US
            if not rank.idles
            and not rank.waiting
            and rank.warm_up_us is not None
            and not rank.facts.in_profiler
            and not rank.life.death
        ]
        lasting = [rank.number for rank in paused if snapshot.hang_snapshot]
        if culprits := slowdown.leaders(lost_us) if cost.level >= INFO else lasting:
            rank = snapshot.ranks[max(culprits, key=lambda number: lost_us[number])]
            if name != "code" or rank in paused or not _only_waits_for_work(snapshot, rank):
                yield _finding(
                    snapshot, cost, (name, kind, cause), culprits, rank, lost_us[rank.number], rank in paused
                )


def _only_waits_for_work(snapshot: Snapshot, rank: Rank) -> bool:
    """A server's short waits for requests look like pauses, so its stacks must show that it has others."""
    looks = rank.stack_profile.looks()
    if rank.trains or not (rank.idle_us or looks[roles.IDLE]):
        return False
    has_stalls = slowdown.stalls(snapshot, snapshot.whole, "host", [rank.number])
    return not has_stalls and sum(looks[role] for role in roles.PAUSES) < INFO * max(1, looks.total())


def _finding(
    snapshot: Snapshot,
    cost: Slowdown,
    of: tuple[str, str, int],
    culprits: list[int],
    rank: Rank,
    lost_us: int,
    paused: bool,
) -> Finding:
    (name, kind, cause), tally = of, cost.period.tallies[rank.number]
    past = slowdown.stalls(snapshot, cost.period, kind, [rank.number])
    pauses = [(incident.where, incident.for_us) for incident in past]
    pauses += [(rank.where, rank.now.for_us)] if paused and rank.now else []
    long = sum(us for _, us in pauses) > MOST * lost_us
    wanted = [role for role in roles.PAUSES if role != roles.EVALUATION or not tally.lone_batches]
    profile, among = rank.stack_profile, Among((codes.COMPILE if name == "compile" else codes.HOST,))
    if name == "code" and any(profile.looks()):
        among = Among(roles=wanted)
    sampled = profile.line_shares(among)
    syncing = gpu_idle.working_the_gpu(rank.host_lines) if rank.host_lines else set()  # these are an idle GPU's
    hottest = profile.hottest(among, {frame: 1 for frame in sampled if frame[:2] in syncing})
    where = blamed_line(pauses, lost_us, hottest, ENOUGH_FOR_A_LINE * lost_us / max(1, tally.steady_us))
    provoked = name == "gc" and rank.facts.collects_at is not None
    where = rank.facts.collects_at if provoked else where
    seen = Counter(stack.role for incident in past for stack in incident.stacks) if long else profile.looks(wanted)
    role = max(seen, key=seen.__getitem__, default=roles.CODE) if name == "code" else ""

    if role == roles.EVALUATION and step_parts.only_rolls_out(rank):
        role = roles.ROLLOUT

    calls: tuple[int, int] | None = (
        (len(pauses), sum(us for _, us in pauses)) if long else (max(1, tally.events[cause]), lost_us)
    )
    if name == "code" and rank.pauses and not paused:
        share = lost_us / max(1, tally.lost_us[cause])
        calls = slowdown.counted_pauses(rank, round(share * snapshot.whole.tallies[rank.number].lost_us[cause])) or (
            calls if long else None
        )
    if role == roles.REWARD:  # the other pauses are between the tokens that it generates
        cost, lost_us = cost.scaled(portion := seen[role] / seen.total()), round(lost_us * portion)
        calls = slowdown.counted_pauses(rank, round(portion * snapshot.whole.tallies[rank.number].lost_us[cause]))
    calls = None if role == roles.PICKLING else calls  # one call pauses on both sides of its collectives
    saving = name == "code" and _is_saving(rank, past, where)
    if saving and calls and pauses and _SHORTER * calls[1] / calls[0] < min(us for _, us in pauses):
        # Under a framework all pauses are at one line, and a few long saves say nothing of the many short ones.
        saving, calls = long, (len(pauses), sum(us for _, us in pauses)) if long else calls
    times, paused_us = calls or (max(1, tally.events[cause]), lost_us)
    what, fix = _explain(role or name, where)
    if name == "code" and not long and where in sampled and sampled[where] < _AT_ONE_LINE * sum(sampled.values()):
        what = what.replace(words.at(where), words.at(where, ", most of all at "))
    if saving:
        what, fix = f"to save a checkpoint{words.at(where)}", _saving_fix(snapshot, rank, culprits)
    if where in sampled:
        culprits = sorted({*culprits, *behind_a_lead(snapshot, rank, where)})
    waiting = [(rank.waiting.group, rank.now.for_us) for rank in snapshot.ranks.values() if rank.waiting and rank.now]
    left_s = slowdown.time_left(snapshot, waiting) if paused else None
    lasted = "had lasted {} when its node was lost" if rank.number in snapshot.lost else "has lasted {}"
    so_far = f" This pause {lasted.format(words.duration(rank.now.for_us))}." if paused and rank.now else ""
    how = words.times(*calls) if calls else f"{words.duration(lost_us)} in all"
    # What all ranks do as a part of the job is no fault, unless each call of it is slow.
    is_slow = role == roles.ROLLOUT and paused_us > _SLOW_ENVIRONMENT_US * _calls_of_the_model(rank, times)
    is_the_job = role in _THE_JOBS_WORK and len(culprits) == len(snapshot.ranks) and not is_slow
    severity = _severity(snapshot, cost, name, times, paused_us / times, saving)
    severity = "warning" if severity == "critical" and role == roles.REWARD else severity
    return Finding(
        "host-pause",
        name,
        "info" if is_the_job else severity,
        f"{words.ranks_do(culprits, 'pauses')} {what} ({how})"
        f"{slowdown.chain(cost.period, culprits)}.{so_far}{slowdown.timeout_sentence(left_s)}",
        fix,
        culprits,
        cost=cost.whole_cost,
        where=where,
        evidence={
            "pauses": calls and times,
            "paused_s": round(paused_us / 1e6, 2),
            "waiting_ranks": slowdown.victims(cost.period, culprits),
            **({"provoked_at": words.place(where)} if provoked and where else {}),
            **({} if left_s is None else {"timeout_in_s": round(left_s)}),
            **slowdown.stall_evidence(past),
        },
        recent_cost=cost.recent_cost,
        suspects=to_sample(snapshot, rank, culprits),
        provoked=bool(provoked and where) and name == "gc",
    )


def _calls_of_the_model(rank: Rank, pauses: int) -> int:
    """Where the policy acts with autograd on, they are not counted. A pause then ends at each slow one."""
    return sum(runs.calls for runs in step_parts.runs_of(rank, roles.ROLLOUT)) or (
        pauses if pauses > _SHORTER * rank.steps else 10**9
    )


def _severity(snapshot: Snapshot, cost: Slowdown, name: str, times: int, each_us: float, saving: bool) -> Severity:
    """A rare checkpoint or a second compilation is normal, however large it looms in a short run."""
    if times >= REPEATED or snapshot.job.can.see_kernels:
        return cost.severity
    glaring = snapshot.ended and slowdown.is_glaring(cost, each_us)
    return cost.severity if glaring and not saving and name != "compile" else "info"


def _is_saving(rank: Rank, past: list[Incident], where: Frame | None) -> bool:
    """Whether the stacks at that line show a save."""
    stacks = [stack for incident in past[-3:] for stack in incident.stacks] or [seen.stack for seen in rank.stacks]
    stacks = [stack for stack in stacks if where is None or own_frame(stack.frames) in (where, None)]
    return any(activity_of(stack) == SAVING for stack in stacks)


def _saving_fix(snapshot: Snapshot, rank: Rank, culprits: list[int]) -> str:
    """`async_save` is a collective, which needs every rank and a backend for the CPU."""
    if own := settings.saving(rank.facts.framework):
        return own
    if len(culprits) < (snapshot.world_size or 1):
        return "Save less often, or copy the state to the CPU and write it from a background thread."
    backends = {group.backend for group in snapshot.groups.values()}
    gpu_only = backends and not any("cpu" in backend or "gloo" in backend for backend in backends)
    return "Save less often, or call torch.distributed.checkpoint.async_save on every rank." + (
        ' It needs init_process_group("cpu:gloo,cuda:nccl").' if gpu_only else ""
    )


def _explain(name: str, where: Frame | None) -> tuple[str, str]:
    """`name` is the kind of pause, or for the job's own code its role."""
    if name == "gc" and where and "collect(" in where.source:
        return f"to collect garbage{words.at(where)}", (
            f"Call gc.collect(){words.at(where)} every few hundred steps at most, or call gc.freeze() once set-up is "
            "done, "
            "so that garbage collection skips long-lived objects."
        )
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
    if name == roles.ROLLOUT:
        return f"in the rollout{words.at(where)}", (
            f"Step several environments at once, in processes of their own, and call the model on all their "
            f"observations together. Or make each step cheaper{words.at(where)}."
        )
    if name == roles.REWARD:
        return f"in the reward function{f' {where.function}' if where else ''}{words.at(where)}", (
            "Score the whole batch in one call, or score its samples in parallel with threads or processes. "
            "A reward model can run on a GPU of its own."
        )
    if name == roles.GENERATION:
        return f"in generation, between the calls of the model{words.at(where)}", (
            "Generate for more prompts in each call, so that this work is shared by more tokens."
        )
    if name == roles.BACKGROUND:
        return f"to wait for another thread or process{words.at(where)}", (
            "Make that call less often, or give the other thread or process less work."
        )
    if name == roles.PICKLING:
        return f"to pickle objects for a collective{words.at(where)}", (
            "Send tensors, with all_gather or all_reduce, or keep the results and gather them once, at the end."
        )
    if name == roles.EVALUATION:
        return f"in evaluation, between the calls of the model{words.at(where)}", (
            f"Do less for each batch{words.at(where)}, or evaluate less often."
        )
    return f"outside the step{words.at(where)}", (
        f"Run the code{words.at(where) or ' between steps'} less often, or move it to a background thread."
    )
