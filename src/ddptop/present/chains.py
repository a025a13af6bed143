"""Who waits for whom, and through which groups, in a line each."""

from ..findings import slowdown, words
from ..findings.diagnose import Diagnosis
from ..job.once import once
from ..job.snapshot import Rank, Snapshot
from ..wire.pace import SEEN_US
from .periods import latest_period

_SHARED = ("duplicate-data", "comm-bound")  # their ranks keep nobody waiting


@once
def chains(diagnosis: Diagnosis) -> list[str]:
    """Those of the stall in progress, or else those that lead to a finding's ranks. The most ranks first."""
    snapshot = diagnosis.snapshot
    stalled = {
        number: (rank.waits_for[0], rank.waiting.group)
        for number, rank in snapshot.ranks.items()
        if rank.waiting and rank.waits_for and _is_stalled(rank)
    }
    if stalled:
        return _described(snapshot, stalled, {peer for peer, _ in stalled.values()} - stalled.keys())
    culprits = {
        number
        for finding in diagnosis.findings
        if finding.cost and finding.code not in _SHARED
        for number in finding.ranks
    }
    waiting = slowdown.victims(latest_period(snapshot), culprits)
    return _described(snapshot, {each: edge for each in waiting if (edge := snapshot.ranks[each].held_by)}, culprits)


def _is_stalled(rank: Rank) -> bool:
    return rank.now is not None and rank.now.for_us > max(SEEN_US, rank.pace.slow_us)


def _described(snapshot: Snapshot, edges: dict[int, tuple[int, int]], culprits: set[int]) -> list[str]:
    """`edges` gives for each rank the peer that it waits for, and the group."""
    behind: dict[int, list[int]] = {}
    for number, (peer, _) in edges.items():
        behind.setdefault(peer, []).append(number)
    found: dict[tuple[str, ...], tuple[list[int], list[int]]] = {}
    for culprit in sorted(culprits & behind.keys()):
        waiting = list(behind[culprit])
        for number in waiting:  # which grows, from the culprit outward
            waiting += behind.get(number, ())
        uses = (snapshot.uses.get(edges[number][1]) for number in waiting)
        labels = {use.label: use.nearness for use in uses if use}
        known = found.setdefault(tuple(sorted(labels, key=labels.__getitem__)), ([], []))
        known[0].extend(waiting)
        known[1].append(culprit)
    return [
        f"{words.numbers(waiting)} {'waits' if len(waiting) == 1 else 'wait'} for {words.numbers(late)}"
        + (f" through {', '.join(labels)}" if labels else "")
        for labels, (waiting, late) in sorted(found.items(), key=lambda each: -len(each[1][0]))
    ]
