"""Ranks wait for one whose forward or backward takes longer."""

from collections.abc import Iterator

from ...job import causes
from ...job.inside import module_tree
from ...job.snapshot import Snapshot
from ...stacks.stack_profile import Among
from ...wire import codes
from ...wire.frames import frame_json
from ...wire.samples import Frame
from .. import gpu_faults, slowdown, words
from ..blamed_lines import blamed_line
from ..finding import Finding
from ..slowdown import Slowdown
from ..thresholds import CLEARLY_MOST, ENOUGH_FOR_A_LINE, INFO, MOST, NOTABLE

_NOISE = 0.1  # of a typical rank's compute
_PHASES = ("forward", "backward", "optimizer")
_BEYOND_JITTER = 3  # times the loss of a typical rank
_BY_SIZE = 0.8  # of the steps in which it was late, it had the largest batch
_LATE_TOO = 0.2  # of the steps in which the worst rank was late


def check(snapshot: Snapshot) -> Iterator[Finding]:
    cost, by_shape = slowdown.measure(snapshot, causes.STRAGGLE), slowdown.measure(snapshot, causes.IMBALANCE)
    is_uneven = by_shape.level >= NOTABLE
    if cost.level < INFO:
        yield from [_rotating(by_shape, snapshot)] if is_uneven and snapshot.stages else ()
        return
    lost_us = cost.lost_us(causes.STRAGGLE)
    # The time that a rank computed alone, as in evaluation on rank 0, is not in its loss.
    computes_us, steady_us = (
        cost.period.by_rank("steady_phases_us", *codes.COMPUTE_PHASES),
        cost.period.by_rank("steady_phases_us"),
    )
    by_stage: dict[int | None, list[int]] = {}
    for number in sorted(filter(steady_us.__getitem__, computes_us), key=computes_us.__getitem__):
        by_stage.setdefault(snapshot.ranks[number].stage, []).append(number)
    typicals = {number: alike[(len(alike) - 1) // 2] for alike in by_stage.values() for number in alike}
    culprits = [
        number
        for number in slowdown.leaders(lost_us)
        if _stands_out(
            lost_us[number], lost_us[typicals[number]], _noise_us(snapshot, cost, number, typicals[number]), is_uneven
        )
    ]
    if culprits:
        # Other ranks' jitter lies side by side, so its sum would grow with their number and mean nothing.
        critical_us = max(1.0, cost.period.costs[causes.STRAGGLE] * cost.period.wall_us)
        portion = min(1.0, sum(lost_us[each] - lost_us[typicals[each]] for each in culprits) / critical_us)
        yield _one_rank(snapshot, cost.scaled(portion), culprits, typicals[max(culprits, key=lost_us.__getitem__)])
    elif is_uneven:
        yield _rotating(by_shape, snapshot)
    else:
        yield from _scattered(snapshot, cost)


def _stands_out(lost_us: int, typical_us: int, noise_us: float, is_uneven: bool) -> bool:
    """Where all ranks vary much, it takes a wider margin. Batches of different sizes can give any."""
    if lost_us >= _BEYOND_JITTER * typical_us:
        return lost_us - typical_us >= noise_us
    return lost_us - typical_us >= _BEYOND_JITTER * noise_us and not is_uneven


def _noise_us(snapshot: Snapshot, cost: Slowdown, slow: int, typical: int) -> float:
    """How much longer than the other a rank may compute with no fault of its own, as it waits longer for a core."""
    rank, tally = snapshot.ranks[slow], cost.period.tallies[typical]
    noise_us = _NOISE * sum(tally.compute_us)
    own, usual = slowdown.core_wait(rank), slowdown.core_wait(snapshot.ranks[typical])
    if own is None or usual is None:
        return noise_us if rank.facts.on_device else 2 * noise_us
    return noise_us + min(noise_us, max(0, own - usual) * tally.steady_us)


def _one_rank(snapshot: Snapshot, cost: Slowdown, culprits: list[int], typical: int) -> Finding:
    tallies = cost.period.tallies
    worst = max(culprits, key=lambda number: tallies[number].lost_us[causes.STRAGGLE])
    own_us, usual_us = tallies[worst].compute_us, tallies[typical].compute_us
    index = max(range(len(_PHASES)), key=lambda each: own_us[each] - usual_us[each])
    phase, steps = _PHASES[index], tallies[worst].steady_steps
    in_module, its_forward, of_module = _module(snapshot, worst, typical, (sum(own_us) - sum(usual_us)) / steps)
    # The line to blame is the one where this rank spends more than a normal rank does. In a stack, a loss that no
    # module computes looks like host time, so such lines count unless a module has the difference.
    looked_at = (codes.FORWARD, codes.HOST) if index == 0 and not of_module else (codes.FORWARD + index,)
    normal = snapshot.ranks[typical].stack_profile.line_shares(Among((*looked_at, codes.GPU_WORK)))
    excess = snapshot.ranks[worst].stack_profile.hottest(Among(looked_at), normal)
    past = slowdown.stalls(snapshot, cost.period, "compute", [worst])
    lost_us = tallies[worst].lost_us[causes.STRAGGLE]
    lost_share = lost_us / max(1, tallies[worst].steady_us)
    stalled = [(incident.where, incident.for_us) for incident in past]
    where = blamed_line(stalled, lost_us, excess, ENOUGH_FOR_A_LINE * lost_share)
    suspects = [(worst, -1, -1), (typical, -1, -1)]
    faulty = gpu_faults.faulty(snapshot, culprits)
    if sum(incident.for_us for incident in past) > MOST * lost_us:
        longest = words.duration(max(incident.for_us for incident in past))
        detail = f"stalled {words.count(len(past), 'time')} in {phase}, for up to {longest}"
    else:
        detail = (
            f"takes {words.duration(own_us[index] / steps)} a step in {phase} (rank {typical} takes "
            f"{words.duration(usual_us[index] / steps)})"
        )
    detail += f"{words.at(where, ', mostly at ')}.{in_module}"
    if where is None and (snapshot.ended or snapshot.ranks[worst].facts.on_device):  # no sample will give a finer line
        where = its_forward
    larger = tallies[worst].events[causes.IMBALANCE] > _BY_SIZE * tallies[worst].events[causes.STRAGGLE]
    return Finding(
        "slow-compute",
        "one-rank",
        cost.severity,
        f"{words.ranks_do(culprits, 'is a straggler', 'are stragglers')}{slowdown.chain(cost.period, culprits)}. "
        f"{'It' if len(culprits) == 1 else f'Rank {worst}'} {detail}"
        + "".join(f" {other.sentence}" for other in faulty[:1]),
        faulty[0].fix
        if faulty
        else f"Rank {worst} gets the larger batches: balance the data across ranks by size."
        if larger
        else f"Count the tokens that rank {worst}'s experts get: if they get more than others, balance the router or "
        "set a capacity limit."
        if any(use.role == "expert" and worst in use.group.members for use in snapshot.uses.values())
        else f"See what rank {worst} does differently in {phase}{words.at(where)}."
        if where
        else f"See what rank {worst} does differently in {phase}: `ddptop profile` shows what each rank runs.",
        culprits,
        cost=cost.whole_cost,
        where=where,
        evidence={
            "phase": phase,
            "ms_per_step": round(own_us[index] / steps / 1000, 1),
            "typical_ms_per_step": round(usual_us[index] / steps / 1000, 1),
            "waiting_ranks": slowdown.victims(cost.period, culprits),
            **of_module,
            **slowdown.stall_evidence(past),
            **gpu_faults.evidence(faulty),
        },
        recent_cost=cost.recent_cost,
        suspects=suspects,
        at_a_module=where is its_forward,
    )


def _module(snapshot: Snapshot, slow: int, typical: int, gap_us: float) -> tuple[str, Frame | None, dict[str, object]]:
    """The module in which the two ranks differ: a sentence, its line and evidence."""
    found = module_tree.difference(snapshot.ranks[slow].modules, snapshot.ranks[typical].modules, gap_us)
    if found is None:
        return "", None, {}
    module, usual_us = found
    return (
        f" The difference is in {module.label}{words.at(module.own_where)}: "
        f"{words.duration(module.us)} against {words.duration(usual_us)}.",
        module.own_where,
        {"module": module.name, "module_type": module.type, "module_forward": frame_json(module.where)},
    )


def _rotating(cost: Slowdown, snapshot: Snapshot) -> Finding:
    late = cost.period.by_rank("events", causes.IMBALANCE)
    times = sum(late.values())
    evidence: dict[str, object] = {}
    if snapshot.stages:
        summary = "Some microbatches take much longer than others, and each long one blocks the other stages."
        fix = "Give the microbatches of a step similar amounts of work: bucket samples by length, or pack them."
    else:
        summary = (
            "Batches differ in size, and at each step all ranks wait for the rank with the largest batch. "
            f"That happened in {words.count(times, 'step')}, on different ranks."
        )
        fix = (
            "Give the ranks batches of similar size in each step: "
            "bucket samples by length, or pack them to a fixed budget."
        )
        evidence["times_last_with_largest_batch"] = times
    return Finding(
        "slow-compute",
        "rotating",
        cost.severity,
        summary,
        fix,
        slowdown.leaders(late, _LATE_TOO),
        cost=cost.whole_cost,
        evidence=evidence,
        recent_cost=cost.recent_cost,
    )


def _scattered(snapshot: Snapshot, cost: Slowdown) -> Iterator[Finding]:
    """Ranks always differ a little. Only outright stalls make that worth a word."""
    lost_us = cost.lost_us(causes.STRAGGLE)
    past = slowdown.stalls(snapshot, cost.period, "compute", lost_us)
    stalled_us = sum(incident.for_us for incident in past)
    if len(past) >= 2 and stalled_us >= CLEARLY_MOST * sum(lost_us.values()):
        culprits = sorted({incident.rank for incident in past if incident.rank is not None})
        where = blamed_line([(incident.where, incident.for_us) for incident in past], stalled_us, None)
        yield Finding(
            "slow-compute",
            None,
            cost.severity,
            f"{words.ranks_do(culprits, 'stalls')} now and then in forward or backward{words.at(where)}. "
            "It is not always the same rank, and batch size does not explain it.",
            "Read the stack traces recorded during the stalls, or record a few steps with `ddptop profile`.",
            culprits,
            cost=cost.whole_cost,
            where=where,
            evidence=slowdown.stall_evidence(past),
            recent_cost=cost.recent_cost,
        )
