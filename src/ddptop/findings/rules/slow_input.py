"""Ranks starve because the DataLoader does not keep up."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ...job import causes
from ...job.loader_totals import bucket_us, share_of_waits
from ...job.snapshot import Snapshot
from ...stacks.classify import classify
from ...stacks.stack_profile import Among, Hottest
from ...wire import codes, roles
from .. import slowdown, words
from ..blamed_lines import AS_LONG, HIDDEN_SHARE, blamed_line, hottest_line
from ..finding import Finding
from ..inputs import in_fetches, own_input
from ..inputs.advice import explain, slow_batches
from ..inputs.starved import FREE_CORE, MANY_LEAVES, Member, Starved
from ..slowdown import Slowdown
from ..thresholds import CLEARLY_MOST, INFO, MOST

_SLOW_FACTOR, _SLOW_FLOOR_US = 4, 30_000  # for a fetch, beside the usual one
_THROUGHPUT = ("io-bound", "too-few-workers", "cpu-starved", None)
_AS_SLOWLY = 0.85  # of the starved ranks' time for a fetch
_AS_LONG, _A_PART = 2 / 3, 1 / 3  # of the worst rank's wait
_QUEUED = 0.35  # of a fetch, for a core
_OWES_TOO = 0.25  # of the wait for the worst worker
_RANKS_SAMPLED = 4
_RANKS_LISTED = 8


def check(snapshot: Snapshot) -> Iterator[Finding]:
    cost = slowdown.measure(snapshot, causes.INPUT)
    if cost.level < INFO:
        return
    by_site: defaultdict[object, list[Member]] = defaultdict(list)
    tallies = {number: cost.period.tallies[number] for number, us in cost.lost_us(causes.INPUT).items() if us}
    for number, tally in tallies.items():
        rank = snapshot.ranks[number]
        for loader in rank.loaders:
            if (waits := tally.loaders.get(loader.facts.id)) and waits.wait_us:
                by_site[loader.facts.where, loader.facts.dataset, loader.facts.num_workers].append(
                    (rank, loader, waits)
                )
    own_us = {number: tally.own_input_us for number, tally in tallies.items()}
    held_us = slowdown.held_up_us(own_us.values()) * snapshot.job.can.see_inside
    all_us = held_us + sum(map(_held_up_us, by_site.values()))
    if held_us and cost.level * held_us / all_us >= INFO:
        yield own_input.finding(snapshot, cost.scaled(held_us / all_us), own_us)
    for members in by_site.values():
        portion = _held_up_us(members) / all_us
        members.sort(key=lambda member: -member[2].wait_us)
        culprits = [member for member in members if _shares_the_blame(cost, member, members[0])]
        if cost.level * portion >= INFO:
            yield _finding(Starved(snapshot, _steadied(snapshot, cost.scaled(portion), members[0]), culprits), portion)


def _steadied(snapshot: Snapshot, cost: Slowdown, worst: Member) -> Slowdown:
    """Loaders take turns, so each one's share of the waiting swings with every epoch."""
    rank, loader, _ = worst
    share = share_of_waits(snapshot.whole.tallies[rank.number].loaders, loader.facts.id)
    return cost if snapshot.ended or not share else replace(cost, level=cost.level * max(1, loader.held_share / share))


def _held_up_us(members: list[Member]) -> int:
    return slowdown.held_up_us(waits.wait_us for _, _, waits in members)


def _shares_the_blame(cost: Slowdown, member: Member, worst: Member) -> bool:
    """A shorter wait counts only if it holds other ranks up, and does not merely overlap the worst one."""
    share = member[2].wait_us / worst[2].wait_us
    caused_us, worst_caused_us = (cost.period.tallies[each[0].number].caused_us for each in (member, worst))
    waiter = cost.period.tallies[worst[0].number]
    caused_us -= waiter.peer_us - waiter.steady_peer_us  # in warm-up, as for a compile, which is no wait for data
    return share >= _AS_LONG or (share >= _A_PART and caused_us >= _A_PART * worst_caused_us > 0)


def _finding(starved: Starved, portion: float) -> Finding:
    snapshot, cost, cause = starved.snapshot, starved.cost, _cause(starved)
    rank, loader, tally = starved.members[0]
    alike = _starved_behind_a_lead(starved) | (_loading_as_slowly(starved) if cause in _THROUGHPUT else set())
    numbers = sorted({rank.number for rank, _, _ in starved.members} | alike)
    past = [
        incident
        for incident in slowdown.stalls(snapshot, cost.period, "data", [rank.number])
        if incident.loader == loader.facts.id
    ]
    stalled = [(incident.where, incident.for_us) for incident in past]
    stalled += [(rank.where, rank.now.for_us) for rank in starved.stalled_now() if rank.now]
    where = blamed_line(stalled, tally.wait_us, _hottest(starved, cause))
    if cause == "sampler":
        where = hottest_line(rank.stack_profile.hottest(Among(roles=(roles.SAMPLER,))))
    if cause == "handover" or (cause is None and starved.workers_idle):
        where = loader.facts.where
    if cause == "worker-restart":
        cost, where = slowdown.measure(snapshot, causes.RESTART).scaled(portion), loader.facts.where
    workers = _late_workers(starved) if cause == "slow-samples" or not rank.facts.timed else []
    detail, fix = explain(starved, cause, workers, where)
    if cause == "slow-samples":
        detail += in_fetches.slowest_file(rank, loader)
    elif cause in ("no-workers", *_THROUGHPUT) and not starved.workers_idle:
        detail += in_fetches.slowest_stage(snapshot, rank, loader)
    if (blocked := _blocked_worker(starved)) is not None:
        cause, detail = None, f"DataLoader worker {blocked} is waiting for a lock{words.at(where)}."
        fix = "Find what holds that lock. A lock that was held when the worker was forked is never released."
    busy = slowdown.busy_but_waiting(snapshot, slowdown.victims(cost.period, numbers))
    return Finding(
        "slow-input",
        cause,
        cost.severity,
        f"{words.ranks_do(numbers, 'waits')} for data{slowdown.chain(cost.period, numbers)}. {detail}{busy}",
        fix,
        numbers,
        workers,
        cost.whole_cost,
        where,
        {**_evidence(starved, cause, numbers), **slowdown.stall_evidence(past)},
        cost.recent_cost,
        _suspects(starved, alike),
        loader.facts.id,
        sets_the_pace=cause in _THROUGHPUT and cause is not None,
    )


def _blocked_worker(starved: Starved) -> int | None:
    """One that a rank has waited for through most of its loss. This may soon be a hang, and no sample is to blame."""
    for rank in starved.stalled_now():
        own = [seen.stack for seen in rank.stacks if rank.owing and seen.stack.worker == rank.owing.id]
        is_most = rank.now and rank.now.for_us > MOST * starved.members[0][2].wait_us
        if own and is_most and classify(own[-1].frames).waits_for_a_lock:
            return own[-1].worker
    return None


def _suspects(starved: Starved, alike: set[int]) -> list[tuple[int, int, int]]:
    """The worst rank, and whatever fetches for it and for the next few."""
    _, loader, _ = starved.members[0]
    owed_us = {rank.number: tally.owed_us for rank, _, tally in starved.members}
    found: list[tuple[int, int, int]] = []
    for number in list(dict.fromkeys([*owed_us, *sorted(alike)]))[:_RANKS_SAMPLED]:
        owed = owed_us.get(number, {})
        owing = sorted(owed, key=owed.__getitem__, reverse=True)[:2] or [0, 1]
        workers = [(number, loader.facts.id, each) for each in owing[: loader.facts.num_workers or 0]]
        found += workers + [(number, -1, -1)] * (not workers or not found)
    return found


def _starved_behind_a_lead(starved: Starved) -> set[int]:
    """Ranks whose hosts wait as long for data, where their GPUs wait for the last rank and so never show it."""
    tallies = starved.cost.period.tallies
    shares = {
        number: rank.stream_averages.hidden_data_wait
        + tallies[number].lost_us[causes.INPUT] / max(1, tallies[number].steady_us)
        for number, rank in starved.snapshot.ranks.items()
        if rank.stream_averages
    }
    worst = starved.members[0][0]
    own = tallies[worst.number].lost_us[causes.INPUT] / max(1, tallies[worst.number].steady_us)
    own += worst.stream_averages.hidden_data_wait if worst.stream_averages else 0
    return {number for number, share in shares.items() if share >= max(HIDDEN_SHARE, AS_LONG * own)}


def _loading_as_slowly(starved: Starved) -> set[int]:
    """Ranks whose workers take as long. Their batches get ready while they wait for the rank that starves first."""
    facts, tallies = starved.members[0][1].facts, starved.cost.period.tallies
    if starved.usual_fetch_us is None or starved.workers_idle:
        return set()
    return {
        number
        for number, rank in starved.snapshot.ranks.items()
        for loader in rank.facts.loaders
        if (loader.where, loader.num_workers) == (facts.where, facts.num_workers)
        if (own := tallies[number].loaders.get(loader.id)) and (fetches := sum(own.fetches.values()))
        if own.fetch_us / fetches >= _AS_SLOWLY * starved.mean_fetch_us
    }


def _hottest(starved: Starved, cause: str | None) -> Hottest | None:
    """None if the workers are seldom at any line: idle workers pass through the dataset's lines too."""
    rank, loader, tally = starved.members[0]
    among = Among(codes.DATA_PHASES, workers_of=loader.facts.id if loader.facts.num_workers else -1)
    if loader.facts.relayed and not loader.facts.num_workers:
        among = Among(roles=(roles.LOADER,))
    waiting = tally.wait_us / max(1, starved.cost.period.tallies[rank.number].steady_us)
    is_seldom = sum(rank.stack_profile.line_shares(among).values()) < _A_PART * waiting
    return None if cause is None and (starved.workers_idle or is_seldom) else rank.stack_profile.hottest(among)


def _cause(starved: Starved) -> str | None:
    rank, loader, _ = starved.members[0]
    wait_us, fetch_us, usual_us = starved.total("wait_us"), starved.total("fetch_us"), starved.usual_fetch_us
    if starved.mostly_in(roles.SAMPLER):
        return "sampler"
    if loader.facts.num_workers == 0:
        return "no-workers"
    if starved.total("restart_us") > CLEARLY_MOST * wait_us and starved.total("restarts") >= 2:
        return "worker-restart"
    if usual_us is None or not loader.facts.num_workers:
        return None
    # Each rank is measured against itself: one whose every fetch is slow has no slow samples.
    if (
        sum(_slow_fetches_us(replace(starved, members=[member])) for member in starved.members)
        >= CLEARLY_MOST * wait_us
    ):
        return "slow-samples"
    if starved.mostly_in(roles.HANDOVER) and (starved.workers_idle or loader.facts.leaves >= MANY_LEAVES):
        return "handover"
    if starved.workers_idle:  # a thread that pins memory takes the batches in, out of the rank's sight
        return "handover" if loader.facts.leaves >= MANY_LEAVES and starved.mostly_in(roles.LOADING) else None
    running, queued = starved.total("cpu_us") / fetch_us, starved.total("delay_us") / fetch_us
    if running + queued < MOST:
        return "io-bound"
    node = starved.snapshot.nodes.get(rank.node)
    pinned = node and node.reading and (rank.facts.cores or 0) < (node.reading.cores or 0)
    if queued > _QUEUED or (pinned and (rank.facts.cores or 0) <= loader.facts.num_workers):
        return "cpu-starved"
    if starved.free_cores is None:
        return None
    return "too-few-workers" if starved.free_cores >= FREE_CORE else "cpu-starved"


def _slow_fetches_us(starved: Starved) -> float:
    """The time in fetches that took far longer than most, one still in progress included."""
    lengths_us = [(bucket_us(bucket), count) for bucket, count in starved.fetches.items()]
    lengths_us += [
        ((rank.owing.for_ms or 0) * 1000, 1)
        for rank in starved.stalled_now()
        if rank.owing and rank.owing.state == codes.FETCHING
    ]
    slow_from_us = max(_SLOW_FACTOR * (starved.usual_fetch_us or math.inf), _SLOW_FLOOR_US)
    return sum(us * count for us, count in lengths_us if us > slow_from_us)


def _late_workers(starved: Starved) -> list[int]:
    owed_us = sum((Counter(tally.owed_us) for _, _, tally in starved.members), Counter[int]())
    slow = {fetch.worker for _, loader, _ in starved.members for fetch in loader.state.slow}
    slow |= {rank.owing.id for rank in starved.stalled_now() if rank.owing}
    return slowdown.leaders(owed_us, _OWES_TOO) or sorted(slow)


def _evidence(starved: Starved, cause: str | None, culprits: list[int]) -> dict[str, object]:
    rank, loader, tally = starved.members[0]
    evidence: dict[str, object] = {
        "loader": words.place(loader.facts.where) if loader.facts.where else None,
        "num_workers": loader.facts.num_workers,
        "data_wait_s": round(tally.wait_us / 1e6, 2),
        "waiting_ranks": slowdown.victims(starved.cost.period, culprits),
        "free_cores": starved.free_cores,
    }
    if len(culprits) > 1:
        parts = starved.snapshot.whole.parts
        evidence["by_rank"] = [
            {"rank": number, "data_wait_s": round(parts[number].data_wait / 1e6, 3)}
            for number in culprits[:_RANKS_LISTED]
        ]
    if fetch_us := starved.total("fetch_us"):
        evidence["mean_fetch_ms"] = round(starved.mean_fetch_us / 1000, 1)
        evidence["fetch_on_cpu"] = round(min(1, starved.total("cpu_us") / fetch_us), 2)
        evidence["fetch_queued_for_cpu"] = round(min(1, starved.total("delay_us") / fetch_us), 2)
    if cause == "handover":
        evidence["objects_per_batch"] = loader.facts.leaves
    if cause == "io-bound":
        evidence["mount"] = loader.state.mount
        evidence["read_mb_s"] = round(tally.read_kb_s / tally.readings / 1000, 4) if tally.readings else None
    if cause in ("slow-samples", "io-bound", "no-workers"):
        evidence.update(in_fetches.open_files(rank, loader))
    if cause == "slow-samples":
        evidence["slow_batches"] = [
            {
                "rank": rank.number,
                "worker": fetch.worker,
                "seconds": fetch.ms / 1000,
                "indices": list(fetch.indices),
            }
            for fetch in slow_batches(loader)
        ]
    return evidence
