"""A recording stops without the job's end, as when a whole container is killed and the collector with it."""

from ...job.series import Point
from ...job.snapshot import Rank, Snapshot
from ...job.totals import NodeState
from ...wire.reading_names import FREE_MB
from .. import settings, words
from ..finding import Finding

_LOW_MB = 100
_AHEAD = 10  # steps, which no rank makes once a peer has died
_RUNS_OUT_US = 5_000_000  # at the latest rate; the last reading may be a second or two before the end
_CHANGE = 0.1  # of the free memory, for it to have fallen

_MEMORY_FIX = (
    f"{settings.HOST_MEMORY} The scheduler's log says whether it was killed for "
    "lack of memory, shown as OOMKilled or OUT_OF_MEMORY."
)
_OTHER_FIX = (
    "Read the scheduler's log: look for a time limit, preemption or a failed node. "
    "If the job is still running, check the disk that ddptop records to."
)


def finding(snapshot: Snapshot) -> Finding | None:
    """None where the ranks had all ended by then, so that how they did is known."""
    if not snapshot.cut_short:
        return None
    alone = {
        rank.node
        for rank in map(snapshot.ranks.__getitem__, snapshot.lost)
        if trained_on(snapshot, rank) and not _ran_out(snapshot.nodes[rank.node])
    }
    live = {rank.node for rank in snapshot.ranks.values() if rank.now} - alone
    silent = {
        name: node for name, node in snapshot.nodes.items() if not node.end and (name in live or not snapshot.ranks)
    }
    if not silent:
        return None
    name, node = min(silent.items(), key=lambda item: (not _ran_out(item[1]), item[1].at_us))
    step = max((rank.steps for rank in snapshot.ranks.values() if rank.node == name), default=0)
    is_low, when = _ran_out(node), f"at step {step:,}" if step else "before the first step"
    return Finding(
        "crash",
        "cut-short",
        "critical" if is_low else "warning",
        f"The recording was cut short on {node.host or name}, {when}, and does not say how the job ended. "
        f"ddptop was probably killed together with the job. {_memory(node, is_low)}",
        _MEMORY_FIX if is_low else _OTHER_FIX,
        evidence={
            "host": node.host,
            "step": step,
            "free_memory": [{"at_s": round((at_us - node.at_us) / 1e6), "free_mb": mb} for at_us, mb in _free_mb(node)],
        },
    )


def trained_on(snapshot: Snapshot, lost: Rank) -> bool:
    """If other ranks have made many more steps, then only ddptop has stopped on that rank's node."""
    return lost.steps + _AHEAD < snapshot.steps


def _free_mb(node: NodeState) -> list[Point]:
    """Over about the last minute."""
    return node.series[FREE_MB].recent if FREE_MB in node.series else []


def _ran_out(node: NodeState) -> bool:
    if not _free_mb(node):
        return False
    end_us, last_mb = _free_mb(node)[-1]
    rates = [(mb - last_mb) / (end_us - at_us) for at_us, mb in _free_mb(node) if at_us < end_us]
    return last_mb < max(_LOW_MB, max(rates, default=0) * _RUNS_OUT_US)


def _memory(node: NodeState, is_low: bool) -> str:
    if not _free_mb(node):
        return "Its memory use was not measured."
    (start_us, first_mb), (end_us, last_mb) = max(_free_mb(node), key=lambda point: point[1]), _free_mb(node)[-1]
    first, last = words.size(first_mb << 20), words.size(last_mb << 20)
    if last_mb < (1 - _CHANGE) * first_mb:
        said = f"Free memory fell from {first} to {last} in the last {words.duration(end_us - start_us)}"
    else:
        said = f"Free memory was steady at {last}"
    return f"{said}, so it probably ran out of memory." if is_low else f"{said}."
