"""Much time is lost, and no other rule claims it."""

from collections.abc import Sequence

from ..job import causes
from ..job.inside import sample_trees
from ..job.snapshot import Snapshot
from ..stacks.stack_profile import Among
from ..wire import codes
from . import slowdown, words
from .finding import Finding
from .thresholds import NOTABLE, WARNING

_MOST_OF_THE_BLAME = 2 / 3
_NEARLY_ALL, _ENOUGH_SAMPLES = 0.95, 20
_OWN_WORK = Among((codes.HOST, *codes.COMPUTE_PHASES))
_LATE_TOO = 1 / 3  # of the waiting that the worst rank is charged with
_WAITS_LESS = 0.5  # of any other rank's waiting, for a late one


def check(snapshot: Snapshot, found: Sequence[Finding]) -> list[Finding]:
    whole, usual = snapshot.whole, snapshot.whole.mean
    if not snapshot.job.can.time_phases or snapshot.unseen or not whole.wall_us or not snapshot.steps:
        return []  # the screen says what is out of view
    if snapshot.hang_snapshot or any(
        finding.code in ("hang", "crash") and finding.reaches("warning") for finding in found
    ):
        return []
    outside = [finding for finding in found if finding.slows_steps and not finding.within_compute]
    claimed = sum(finding.cost or 0 for finding in outside if finding.code != "comm-bound")
    # A GPU that waits for its host between steps, or for a peer's, is the matter of the same findings.
    claimed += min(
        sum(finding.cost or 0 for finding in found if finding.within_compute and finding.code != "inefficient"),
        (usual.steady_phases_us[codes.HOST] - usual.lost_us[causes.PAUSE] + usual.steady_peer_us) / whole.wall_us,
    )
    claimed = max(claimed, usual.slack_us / whole.wall_us)  # the screen says which ranks were out of view
    stall_us = max((rank.now.for_us for rank in snapshot.ranks.values() if rank.now and rank.waiting), default=0)
    share = (usual.steady_us - sum(usual.compute_us) - stall_us) / whole.wall_us - claimed  # that may become a hang
    comm = (usual.steady_phases_us[codes.BLOCKED] - usual.steady_peer_us) / whole.wall_us
    if costs := [finding.cost or 0 for finding in found if finding.code == "comm-bound"]:
        share, comm = share - max(comm, *costs), 0
    if share < WARNING:
        return []
    # A transfer that only its receiver waits for looks like a late peer, but the replay comes out short by as much.
    comm += max(0.0, -(whole.replay_error or 0))
    host = (usual.steady_phases_us[codes.HOST] - usual.lost_us[causes.PAUSE]) / whole.wall_us
    waiting = min(share - comm - host, usual.steady_peer_us / whole.wall_us)
    parts = {"peer-wait": waiting, "comm": comm, "host": host}
    cause = max(parts, key=parts.__getitem__)
    if parts[cause] < NOTABLE:
        return []  # every job has a little of each
    late = _late_ranks(snapshot) if cause == "peer-wait" else []
    if named := _in_one_function(snapshot, cause, late, min(share, parts[cause])):
        return [named]
    summary, fix = _explain(snapshot, cause, late)
    on_cpu = not any(rank.facts.on_device for rank in snapshot.ranks.values())
    crowded = (slowdown.needs_cores_to_transfer if cause == "comm" else slowdown.waits_for_cores)(
        snapshot, parts[cause]
    )
    if crowded:
        summary += " The job's threads may be waiting for a core."
    return [
        Finding(
            "unexplained",
            cause,
            "info" if crowded or (cause == "host" and on_cpu) else slowdown.severity_of(min(share, parts[cause])),
            f"{share:.0%} of the time is lost, and ddptop cannot name the cause. {summary}",
            fix,
            [] if crowded else late,
            cost=share,
            suspects=[(number, -1, -1) for number in [*late[:1], *(n for n in snapshot.ranks if n not in late)][:2]],
            evidence={name.replace("-", "_"): round(min(share, max(0.0, part)), 2) for name, part in parts.items()},
        )
    ]


def _in_one_function(snapshot: Snapshot, cause: str, late: list[int], share: float) -> Finding | None:
    """The profile can tell what no rule could."""
    if cause == "host":
        trees = {number: sample_trees.functions(snapshot, rank) for number, rank in snapshot.ranks.items()}
        tops = {number: tree.top(1)[0] for number, tree in trees.items() if tree and tree.samples >= _ENOUGH_SAMPLES}
        if not (numbers := [number for number, row in tops.items() if row.share >= _NEARLY_ALL and row.where]):
            return None
        row, on_cpu = tops[numbers[0]], not snapshot.ranks[numbers[0]].facts.on_device
        summary = f"{share:.0%} of the time goes into short calls of {row.name}{words.at(row.where)}, between steps."
        fix = "Make that cheaper, or do more work in each step, as with larger batches."
        severity = "info" if on_cpu else slowdown.severity_of(share)
        return Finding("host-pause", "code", severity, summary, fix, numbers, cost=share, where=row.where)
    other = next((rank for number, rank in snapshot.ranks.items() if number not in late), None)
    if not late or other is None:
        return None
    hottest = snapshot.ranks[late[0]].stack_profile.hottest(_OWN_WORK, other.stack_profile.line_shares(_OWN_WORK))
    if hottest is None or not other.stack_profile.samples or hottest.share < _NEARLY_ALL * share:
        return None
    summary = f"Other ranks wait for {words.ranks(late)}, which spends more time than they do{words.at(hottest.where)}."
    fix = f"Give all ranks the same amount of work{words.at(hottest.where)}."
    return Finding(
        "slow-compute", "one-rank", slowdown.severity_of(share), summary, fix, late, cost=share, where=hottest.where
    )


def _late_ranks(snapshot: Snapshot) -> list[int]:
    """Those that are charged with most of the waiting, if the others are charged with little."""
    caused_us = snapshot.whole.by_rank("caused_us")
    late = slowdown.leaders(caused_us, _LATE_TOO)
    stand_out = sum(caused_us[each] for each in late) >= _MOST_OF_THE_BLAME * sum(caused_us.values())
    shares = snapshot.whole.peer_shares
    others = [share for number, share in shares.items() if number not in late]
    return (
        late
        if stand_out and others and max(map(shares.__getitem__, late), default=0) < _WAITS_LESS * min(others)
        else []
    )


def _explain(snapshot: Snapshot, cause: str, late: list[int]) -> tuple[str, str]:
    if cause == "host":
        return (
            "Most of it is Python overhead in the training loop, between data, model and optimizer calls, in gaps of "
            "under 3 ms.",
            "Do more work in each step, as with larger batches, or do less between the calls.",
        )
    use = max(snapshot.uses.values(), key=lambda use: use.peer_us + use.comm_us * (cause == "comm"), default=None)
    place = f" in the process group {use.label}" if use and use.calls else ""
    if cause == "comm":
        return (
            f"Most of it is in transfers{place}, or in waits that look like transfers to ddptop.",
            "Send less data, or communicate less often, and compare the groups' times in the Groups view.",
        )
    who = f"{words.ranks_do(late, 'comes')} late most often" if late else "No rank is a steady straggler"
    return (
        f"Most of it is ranks waiting for each other{place}. {who}.",
        "Look for work that differs from rank to rank within a step, such as sequence lengths or tokens for each "
        "expert. `ddptop profile` shows what each rank runs.",
    )
