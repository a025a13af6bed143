"""Ranks or workers that should share the data out each read all of it. Only equal content proves it."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator

from ...job.snapshot import Rank, Snapshot
from ...wire.samples import Held, LoaderFacts
from .. import settings, words
from ..finding import Finding

Members = list[tuple[Rank, LoaderFacts]]


def check(snapshot: Snapshot) -> Iterator[Finding]:
    same_batches: defaultdict[object, Members] = defaultdict(list)
    repeating: defaultdict[object, Members] = defaultdict(list)
    for rank, facts in _candidates(snapshot):
        hashes = tuple(facts.passes[0].hashes)
        # Batches that are all alike are a benchmark's dummy data.
        if None in hashes or (len(hashes) > 1 and len(set(hashes)) == 1):
            continue
        # Tensor-parallel and pipeline ranks share batches on purpose.
        if rank.facts.replicas is not None or not rank.facts.model_parallel:
            same_batches[facts.where, facts.dataset, rank.facts.replicas, hashes].append((rank, facts))
        if _copies_among_workers(facts) > 1:
            repeating[facts.where].append((rank, facts))
    by_site: defaultdict[object, list[Members]] = defaultdict(list)
    for members in same_batches.values():
        if len({rank.number for rank, _ in members}) > 1:
            by_site[members[0][1].where].append(members)
    yield from (_across_ranks(snapshot, sets) for sets in by_site.values())
    yield from (_across_workers(snapshot, members) for members in repeating.values())
    yield from _one_generator(snapshot, repeating.keys())


def _candidates(snapshot: Snapshot) -> Members:
    """In a healthy job, the first batches all differ, and that rules the loader out."""
    hashed = [
        (rank, facts, facts.passes[0].hashes[0])
        for rank in snapshot.ranks.values()
        for facts in rank.facts.loaders
        if facts.passes and facts.passes[0].hashes
    ]
    counts = Counter([first for _, _, first in hashed])
    return [(rank, facts) for rank, facts, first in hashed if counts[first] > 1 or _copies_among_workers(facts) > 1]


def _copies_among_workers(facts: LoaderFacts) -> int:
    """Workers take turns, so each round of batches holds one from each."""
    workers, hashes = facts.num_workers or 0, facts.passes[0].hashes
    if workers < 2 or len(set(hashes)) == len(hashes):
        return 1
    rounds = (hashes[:workers], hashes[workers : 2 * workers])
    return min(max(Counter(each).values()) for each in rounds if len(each) > 1) if len(hashes) > 1 else 1


def _wasted(snapshot: Snapshot, rank: Rank, facts: LoaderFacts, copies: int) -> float | None:
    tally, wall_us = snapshot.whole.tallies[rank.number].loaders.get(facts.id), snapshot.whole.wall_us
    return min(1.0, tally.pass_us / wall_us) * (copies - 1) / copies if tally and wall_us else None


def _across_ranks(snapshot: Snapshot, sets: list[Members]) -> Finding:
    rank, facts = sets[0][0]
    copies = len({rank.number for rank, _ in sets[0]})
    culprits = sorted({rank.number for members in sets for rank, _ in members})
    return Finding(
        "duplicate-data",
        "across-ranks",
        "warning",
        f"{words.ranks_do(culprits, 'gets')} the same batches from {settings.loader(facts)}, "
        f"so {copies - 1}/{copies} of that work is wasted.",
        _sharing_fix(rank, facts),
        culprits,
        cost=_wasted(snapshot, rank, facts, copies),
        where=facts.where,
        evidence={
            "batches_compared": len(facts.passes[0].hashes),
            "dataset": facts.dataset,
            "sampler": facts.sampler,
        },
    )


def _sharing_fix(rank: Rank, facts: LoaderFacts) -> str:
    if facts.iterable:
        by = "its rank in the data-parallel group" if rank.facts.model_parallel else "torch.distributed.get_rank()"
        return f"Split the stream by {by} inside the dataset."
    if facts.sampler == "DistributedSampler":
        return f"Check the sampler's rank and num_replicas, and that {facts.dataset} does not ignore the index."
    if rank.facts.framework == "lightning":
        return "Leave use_distributed_sampler on in the Trainer, or pass the DataLoader a DistributedSampler."
    within = ", with the data-parallel group's num_replicas and rank" if rank.facts.model_parallel else ""
    return f"Pass sampler=DistributedSampler(dataset) to the DataLoader{words.at(facts.where, ' made at ')}{within}."


def _across_workers(snapshot: Snapshot, members: Members) -> Finding:
    rank, facts = members[0]
    copies = _copies_among_workers(facts)
    generator = None if facts.iterable or not (loader := rank.loader(facts.id)) else loader.state.generator
    return Finding(
        "duplicate-data",
        "across-workers",
        "warning",
        f"{copies} workers of {settings.loader(facts)} yield the same batches, "
        f"so each sample of {facts.dataset} is used {copies} times an epoch.",
        f"In {facts.dataset}.__iter__, take only this worker's share, using torch.utils.data.get_worker_info()."
        if facts.iterable
        else _seeding_fix(generator),
        sorted({rank.number for rank, _ in members}),
        list(range(facts.num_workers or 0)),
        _wasted(snapshot, rank, facts, copies),
        (generator and generator.where) or facts.where,
        {"batches_compared": len(facts.passes[0].hashes), "copies": copies},
    )


def _one_generator(snapshot: Snapshot, told: Container[object]) -> Iterator[Finding]:
    """The samples differ, but each worker augments them with the same numbers. A stream may share one on purpose."""
    by_site: defaultdict[object, list[tuple[int, LoaderFacts, Held]]] = defaultdict(list)
    for rank in snapshot.ranks.values():
        for facts, generator in ((loader.facts, loader.state.generator) for loader in rank.loaders):
            if (
                generator
                and not facts.iterable
                and facts.where not in told
                and any(epoch.trained for epoch in facts.passes)
            ):
                by_site[facts.where].append((rank.number, facts, generator))
    for members in by_site.values():
        _, facts, generator = members[0]
        yield Finding(
            "duplicate-data",
            "across-workers",
            "warning",
            f"The workers of {settings.loader(facts)} all draw the same random numbers from {generator.name}"
            f"{words.at(generator.where)}.",
            _seeding_fix(generator),
            sorted({number for number, _, _ in members}),
            list(range(facts.num_workers or 0)),
            where=generator.where or facts.where,
            evidence={"generator": generator.name, "dataset": facts.dataset},
        )


def _seeding_fix(generator: Held | None) -> str:
    name = generator.name if generator else "the dataset's random generator"
    return f"Seed {name} in a worker_init_fn, from get_worker_info().seed, which differs for each worker and epoch."
