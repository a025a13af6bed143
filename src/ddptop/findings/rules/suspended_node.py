"""Some nodes were suspended, and the others ran on and waited for them."""

from collections import defaultdict
from collections.abc import Iterator

from ...job.snapshot import Snapshot
from ...wire.pace import LASTING_US
from .. import hosts, slowdown, words
from ..finding import Finding
from ..thresholds import INFO

_ABOUT_AS_LONG = 0.8


def check(snapshot: Snapshot) -> Iterator[Finding]:
    """A node leaves the time in which it was suspended out of its figures, so no other rule can see that time."""
    whole, suspended = snapshot.whole, {name for name, node in snapshot.nodes.items() if "suspended" in node.notices}
    if not suspended or len(snapshot.nodes) == 1 or not whole.wall_us:
        return
    by_node: defaultdict[str, list[int]] = defaultdict(list)
    for number, rank in snapshot.ranks.items():
        if rank.node in suspended and number not in snapshot.lost:
            by_node[rank.node].append(number)
    # What a node lacks may also be time before its ranks began, for which nobody is counted as waiting.
    waited_us = max(whole.by_rank("peer_us").values())
    lost_us = {
        name: min(whole.wall_us - max(map(whole.totals_us.__getitem__, own)), waited_us)
        for name, own in by_node.items()
    }
    most_us = max(lost_us.values(), default=0)
    if (share := most_us / whole.wall_us) < INFO or most_us < LASTING_US:  # nodes' readings are up to a tick apart
        return
    ranks = sorted(number for name, us in lost_us.items() if us > _ABOUT_AS_LONG * most_us for number in by_node[name])
    yield Finding(
        "host-pause",
        "suspended",
        slowdown.severity_of(share),
        f"Other ranks waited {words.duration(most_us)} for {hosts.with_hosts(snapshot, ranks)}, "
        "where the job and ddptop were suspended or frozen.",
        "Read the scheduler's log and `dmesg` on that host: look for a suspension, a migration or heavy swapping.",
        ranks,
        cost=share,
        evidence={"paused_s": round(most_us / 1e6, 1)},
    )
