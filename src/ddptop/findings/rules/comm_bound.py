"""The ranks arrive together, and the transfer itself takes the time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ...job import causes, mesh, series
from ...job.snapshot import Snapshot
from ...wire.reading_names import RDMA_SENT_MB, SOCKETS_SENT_MB
from ...wire.samples import RankFacts
from .. import slowdown, words
from ..finding import Finding
from ..slowdown import Slowdown
from ..thresholds import MOST, NOTABLE, REPEATED, WARNING

_SPREAD = 2  # of transfers that are not held up, over the quickest of their kind
_NEARLY_ALL = 0.75
_OF_THE_TRAFFIC, _IDLE_CARD = 0.1, 0.05
_BY_ROLE: dict[str | None, str] = {
    "tensor": "Keep each tensor-parallel group within one node, or make it smaller.",
    "expert": "Keep each expert-parallel group within fewer nodes, or send each token to fewer experts.",
    "pipeline": "Split the model where its activations are smaller.",
}


def check(snapshot: Snapshot) -> Iterator[Finding]:
    cost, extra = (slowdown.measure(snapshot, cause) for cause in (causes.TRANSFER, causes.EXTRA_SYNC))
    members = [number for number, syncs in cost.period.by_rank("syncs").items() if syncs]
    if not members:
        yield from _out_of_view(snapshot)
        return
    lost_us = cost.lost_us(causes.TRANSFER)
    tally = cost.period.tallies[max(lost_us, key=lost_us.__getitem__)]
    steps, comm_us = tally.steady_steps, max(1, tally.lost_us[causes.TRANSFER])
    evidence: dict[str, object] = {
        "syncs_per_step": round(tally.syncs / steps, 1),
        "bytes_per_step": tally.sync_bytes // steps,
        "exposed_ms_per_step": round(comm_us / steps / 1000, 2),
    }
    if tally.extra_syncs >= max(REPEATED, MOST * tally.steps):
        yield Finding(
            "comm-bound",
            "missing-no-sync",
            extra.severity,
            f"Gradients are all-reduced {1 + round(tally.extra_syncs / steps)} times for each optimizer step, "
            "but once is enough.",
            "Run forward and backward inside `with model.no_sync():` for every micro-batch but the last.",
            members,
            cost=extra.whole_cost,
            evidence=evidence,
            recent_cost=extra.recent_cost,
        )
        return
    if slowdown.needs_cores_to_transfer(snapshot, cost.level):  # beyond its best, a transfer then waits for a core
        cost, comm_us = (
            cost.scaled(min(1.0, _SPREAD * tally.quickest_us / comm_us)),
            min(comm_us, _SPREAD * tally.quickest_us + 1),
        )
    if cost.level >= NOTABLE and (found := _over_sockets(snapshot, cost) or _own_calls(snapshot, cost, members)):
        yield replace(
            found,
            ranks=members,
            cost=cost.whole_cost,
            recent_cost=cost.recent_cost,
            evidence={**evidence, **found.evidence},
        )
    elif cost.level >= NOTABLE:
        # Part of the transfer may have been hidden behind backward, so this rate is the most it can be.
        role, portion, of_bytes = _main_role(snapshot)
        nbytes, own_us = tally.sync_bytes * of_bytes, comm_us * portion
        rate = nbytes / own_us * 1e6
        moved = f" to move {words.size(nbytes / steps)}, at {words.size(rate)}/s at most" if rate else ""
        mostly = f", {words.duration(own_us / steps)} of it in {mesh.ROLES[role]}" if role else ""
        nccl = any("nccl" in group.backend for group in snapshot.groups.values())
        transport = "see which transport NCCL_DEBUG=INFO names" if nccl else "check GLOO_SOCKET_IFNAME, or use NCCL"
        yield Finding(
            "comm-bound",
            "transfer",
            cost.severity,
            "Communication is the bottleneck. Even with no straggler, collectives block each step for "
            f"{words.duration(comm_us / steps)}"
            f"{mostly}{moved}.",
            f"{_BY_ROLE.get(role) or _sync_less(snapshot.ranks[members[0]].facts)} "
            f"If this is far below the network's bandwidth, {transport}.",
            members,
            cost=cost.whole_cost,
            evidence={
                **evidence,
                "exposed_ms_per_step": round(comm_us / steps / 1000, 2),
                "bandwidth_gb_s": round(rate / 1e9, 3) if rate else None,
            },
            recent_cost=cost.recent_cost,
        )


def _own_calls(snapshot: Snapshot, cost: Slowdown, members: list[int]) -> Finding | None:
    """One line outside the model has most of the bytes, or nearly all of the calls."""
    rank, tally = snapshot.ranks[members[0]], snapshot.whole.tallies[members[0]]
    if (own := rank.activity.own_collectives if rank.activity else None) is None or own.where is None or not rank.steps:
        return None
    if (
        own.nbytes <= MOST * tally.sync_bytes * rank.steps / tally.steady_steps
        and own.calls < _NEARLY_ALL * tally.calls
    ):
        return None
    return Finding(
        "comm-bound",
        "own-collectives",
        cost.severity,
        f"The job's own collectives{words.at(own.where)} take most of the communication time: "
        f"{own.calls / rank.steps:,.1f} calls and {words.size(own.nbytes / rank.steps)} in a step.",
        "Call them less often, or once on one flat tensor. Keep an EMA or a metric on each rank's own shard, and "
        "gather it only when it is used.",
        where=own.where,
        evidence={"own_calls_per_step": round(own.calls / rank.steps, 1)},
    )


def _over_sockets(snapshot: Snapshot, cost: Slowdown) -> Finding | None:
    """The counters are the whole host's, so the traffic must be about as much as the job's."""
    wanted_mb_s = cost.period.mean.sync_bytes / 2**20 / max(1, cost.period.steady_us) * 1e6
    for node in snapshot.nodes.values() if any("nccl" in group.backend for group in snapshot.groups.values()) else ():
        if RDMA_SENT_MB in node.series and SOCKETS_SENT_MB in node.series:
            sockets, rdma = (series.rate(node.series[name].recent) for name in (SOCKETS_SENT_MB, RDMA_SENT_MB))
            if sockets > _OF_THE_TRAFFIC * wanted_mb_s > 0 and rdma < _IDLE_CARD * sockets:
                return Finding(
                    "comm-bound",
                    "sockets",
                    cost.severity,
                    f"Collectives between nodes seem to go over TCP. {node.host} sends {words.size(sockets * 2**20)}/s "
                    "through its network cards, while its InfiniBand is idle.",
                    "Unset NCCL_IB_DISABLE, and in a container, add the /dev/infiniband devices and install "
                    "libibverbs. "
                    "NCCL_DEBUG=INFO should then say NET/IB, and not NET/Socket.",
                    evidence={"sockets_mb_s": round(sockets), "rdma_mb_s": round(rdma)},
                )
    return None


def _main_role(snapshot: Snapshot) -> tuple[str | None, float, float]:
    """In a mesh, the kind of group with the most transfer time, and its shares of that time and of the bytes."""
    times_us: Counter[str | None] = Counter()
    sizes: Counter[str | None] = Counter()
    for use in snapshot.uses.values():
        times_us[use.role] += use.comm_us
        sizes[use.role] += use.bytes * len(use.group.members)
    role = max(times_us, key=times_us.__getitem__, default=None)
    if role is None or not times_us[role] or (role == "data" and times_us.keys() <= {role, None}):
        return None, 1, 1
    return role, times_us[role] / times_us.total(), sizes[role] / (sizes.total() or 1)


def _sync_less(facts: RankFacts) -> str:
    if facts.fsdp == 2:
        return (
            "Use larger batches. With memory to spare, set reshard_after_forward=False, or accumulate gradients "
            "after model.set_requires_gradient_sync(False)."
        )
    if facts.fsdp or facts.replicas is not None:
        return "Sync less often: accumulate gradients under no_sync(), or use larger batches."
    return "Use fewer or smaller collectives per sample, for example with larger batches."


def _out_of_view(snapshot: Snapshot) -> Iterator[Finding]:
    parts = snapshot.whole.parts.values()
    share = sum(part.comm for part in parts) / max(1, sum(part.total for part in parts))
    if share >= WARNING and (unseen := snapshot.unseen):
        yield Finding(
            "comm-bound",
            None,
            "info",
            f"Collectives block the visible ranks for {share:.0%} of the time. Without {words.ranks(unseen)}, "
            "ddptop cannot tell whether transfers are slow or the ranks wait for a straggler.",
            "Give the traces of every rank."
            if snapshot.job.can.see_kernels
            else "Let ddptop see the other nodes, with a shared --out folder or --hosts.",
            evidence={"blocked": round(share, 2), "unseen_ranks": unseen},
        )
