"""A pipeline waits: for a stage that has more to compute than the others, or because of its own schedule."""

import math
from collections.abc import Iterator
from statistics import mean

from ...job import causes
from ...job.snapshot import Snapshot
from ...stacks.stack_profile import Among
from ...wire import codes
from .. import slowdown, words
from ..blamed_lines import hottest_line
from ..finding import Finding
from ..thresholds import INFO, MOST, NOTABLE

_CLEARLY_SLOWER = 1.1
_INTERLEAVED = (1.4, 1.9)  # messages for each backward pass


def check(snapshot: Snapshot) -> Iterator[Finding]:
    if len(snapshot.stages) > 1:
        yield from _slow_stage(snapshot)
        yield from _bubble(snapshot)


def _slow_stage(snapshot: Snapshot) -> Iterator[Finding]:
    cost = slowdown.measure(snapshot, causes.STAGE)
    if cost.level < INFO:
        return
    tallies = cost.period.tallies
    # A stage is as fast as its fastest replica: whatever the others take beyond that is their own.
    fastest = [
        min(ranks, key=cost.period.by_rank("steady_phases_us", *codes.COMPUTE_PHASES).__getitem__)
        for ranks in snapshot.stages
    ]
    shares = [sum(tallies[number].compute_us) / max(1, tallies[number].steady_us) for number in fastest]
    surplus = {stage: share - mean(shares) for stage, share in enumerate(shares)}
    slow = slowdown.leaders(surplus)
    if not slow or max(shares) < _CLEARLY_SLOWER * mean(shares[each] for each in surplus if each not in slow):
        return
    worst, light = (fastest[shares.index(pick(shares))] for pick in (max, min))
    step_us = tallies[worst].steady_us / tallies[worst].steady_steps
    others_us = mean(shares[each] for each in surplus if each not in slow) * step_us
    culprits = sorted(number for stage in slow for number in snapshot.stages[stage])
    usual = snapshot.ranks[light].stack_profile.line_shares(Among((*codes.COMPUTE_PHASES, codes.GPU_WORK)))
    hottest = snapshot.ranks[worst].stack_profile.hottest(Among(codes.COMPUTE_PHASES), usual)
    where = hottest_line(hottest, MOST * (max(shares) - min(shares)))
    named = f"{words.ranks(slow, 'Stage')} of {len(shares)} ({words.ranks(culprits)})"
    last = " The last stage also has the output layer and the loss." if slow == [len(shares) - 1] else ""
    yield Finding(
        "slow-compute",
        "stage",
        cost.severity,
        f"{named} {'computes' if len(slow) == 1 else 'compute'} for {words.duration(max(shares) * step_us)} a step"
        f"{words.at(where, ', mostly at ')}, while the others take {words.duration(others_us)} and wait.",
        f"Move about {1 - mean(shares) / max(shares):.0%} of stage {shares.index(max(shares))}'s work to the other "
        f"stages, by splitting the layers elsewhere. The cost shown is the time that balanced stages would save.{last}",
        culprits,
        cost=cost.whole_cost,
        where=where,
        evidence={
            "slow_stages": slow,
            "ms_per_step_by_stage": [round(share * step_us / 1000, 1) for share in shares],
            "waiting_ranks": slowdown.victims(cost.period, culprits),
        },
        recent_cost=cost.recent_cost,
        suspects=[(worst, -1, -1), (light, -1, -1)],
    )


def _bubble(snapshot: Snapshot) -> Iterator[Finding]:
    whole = snapshot.whole
    cost = whole.mean.bubble_us / max(1, whole.wall_us)
    # The bubble is this share of a step in which nothing else is lost.
    share = whole.mean.bubble_us / max(1, whole.mean.bubble_us + sum(whole.mean.compute_us))
    if cost < NOTABLE or share >= 1:
        return
    factor, count = (2 - share) / (1 - share), _microbatches(snapshot)
    wanted = count and math.ceil(round(count * factor, 1))
    yield Finding(
        "pipeline-bubble",
        "schedule",
        slowdown.severity_of(cost / 2),  # no schedule is without one, so only what the advice gives back counts
        f"Each step fills and drains a pipeline of {len(snapshot.stages)} stages. Even with equal stages, "
        f"that would keep every rank waiting for {share:.0%} of the time.",
        f"Split a step into {wanted} microbatches, not {count}, to halve that. An interleaved schedule shrinks it too."
        if count
        else f"Keep {factor:.1f} times as many microbatches in flight, to halve that.",
        cost=cost,
        evidence={"stages": len(snapshot.stages), "microbatches": count, "microbatches_to_halve": wanted},
    )


def _microbatches(snapshot: Snapshot) -> int | None:
    """From the first stage's backward passes. With v chunks it sends 2 - 1/v messages for each."""
    tally = snapshot.whole.tallies[snapshot.stages[0][0]]
    if not tally.steps or not tally.passes:
        return None
    sends = tally.sends / tally.passes
    return (
        round(tally.passes / tally.steps / (round(1 / (2 - sends)) if _INTERLEAVED[0] < sends < _INTERLEAVED[1] else 1))
        or None
    )
