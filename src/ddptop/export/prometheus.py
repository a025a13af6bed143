"""Metrics in Prometheus's text format, as node_exporter's textfile collector reads them."""

from collections.abc import Iterator

from ..findings import words
from ..findings.diagnose import Diagnosis
from ..findings.finding import LOCAL_CODES, Finding
from ..job import gpu_memory
from ..job.arithmetic import arithmetic
from ..job.snapshot import Rank, Snapshot
from ..job.throughput import throughput
from ..wire.text import printable
from .parts import known_parts_us

_HELP = {
    "last_update_timestamp_seconds": "When the node's latest samples were taken.",
    "hung": "1 if the job is hung, and 0 if it is known not to be hung.",
    "rank_info": "Where a rank runs, with the labels that DCGM gives its GPU.",
    "steps_total": "Optimizer steps, or batches where there is no optimizer.",
    "seconds_total": "A rank's time, by part.",
    "blocked_seconds_total": "A rank's time in comm and peer_wait together, which can be measured without data from "
    "other nodes.",
    "caused_wait_seconds_total": "Other ranks' waiting that this rank's work caused.",
    "gpu_memory_bytes": "A rank's GPU memory by category. Each category shows its own peak.",
    "gpu_memory_peak_bytes": "Peak GPU memory allocated by the rank's tensors.",
    "gpu_memory_limit_bytes": "The total memory of a rank's GPU, or the limit that the job has set.",
    "finding_info": "A finding, with its severity, its line, and its culprit if that is one rank.",
    "finding_cost_ratio": "The share of the time that a finding costs.",
    "finding_recent_cost_ratio": "A finding's share of the last minute, if clearly higher than over the whole run.",
    "world_size": "The ranks that the job has.",
    "ranks_seen": "The ranks that the findings cover.",
    "goodput_ratio": "The share of the wall time that went into computing training steps.",
    "samples_per_second": "Over all data-parallel ranks.",
    "tokens_per_second": "Over all data-parallel ranks.",
    "flops_per_second": "Counts matmuls, convolutions and attention only, averaged over the ranks.",
    "mfu_ratio": "That, as a share of the GPU's peak.",
}
OPENING = "# HELP ddptop_"

_Labels = dict[str, object]
_Sample = tuple[str, _Labels, float | None]


class Metrics:
    """Of a whole recording, or those that one `node` of a running job answers for."""

    def __init__(self, node: str | None = None) -> None:
        self._node = node
        self._attempt = 0
        self._counters: dict[str, float] = {}

    def text(self, diagnosis: Diagnosis, updated_us: int) -> str:
        snapshot = diagnosis.snapshot
        if snapshot.attempt != self._attempt:
            self._attempt, self._counters = snapshot.attempt, {}
        families: dict[str, list[str]] = {name: [] for name in _HELP}
        for name, labels, value in self._samples(diagnosis, updated_us):
            if value is not None:
                series = f"ddptop_{name}{{{_joined({'job_id': snapshot.job.id, **labels})}}}"
                if name.endswith("_total"):  # time can move to another part, and a fall would be read as a restart
                    value = self._counters[series] = max(value, self._counters.get(series, 0))
                families[name].append(f"{series} {round(value, 6)}\n")
        return "".join(_heading(name) + "".join(lines) for name, lines in families.items() if lines)

    def _samples(self, diagnosis: Diagnosis, updated_us: int) -> Iterator[_Sample]:
        snapshot, node = diagnosis.snapshot, self._node
        leads = node is None or 0 in snapshot.ranks  # its own, or it joins all nodes
        here: _Labels = {"node": node}
        yield "last_update_timestamp_seconds", here, updated_us / 1e6 or None
        yield "hung", here, _hung(diagnosis)
        for rank in snapshot.ranks.values():
            yield from _of_rank(snapshot, rank, own=node in (None, rank.node))
        # Findings of one name, as for two loaders, differ in their culprit, or else the worst stands for them.
        named = {(finding.name, _sole_culprit(finding)): finding for finding in reversed(diagnosis.findings)}
        for (_, culprit), finding in named.items():
            if leads or (finding.code in LOCAL_CODES and finding.ranks):
                labels = {**here, "code": finding.code, "cause": finding.cause, "rank": culprit}
                where = finding.where and words.place(finding.where)
                yield "finding_info", {**labels, "severity": finding.severity, "where": where}, 1
                yield "finding_cost_ratio", labels, finding.cost
                yield "finding_recent_cost_ratio", labels, finding.recent_cost
        if leads:
            time, rates = diagnosis.wall_time, throughput(snapshot, snapshot.recent if node else snapshot.whole)
            yield "world_size", {}, snapshot.world_size
            yield "ranks_seen", {}, len(snapshot.ranks) - len(snapshot.lost)
            yield "goodput_ratio", {}, time.useful_us / time.total_us if time and time.total_us else None
            yield "samples_per_second", {}, rates.samples_per_s
            yield "tokens_per_second", {}, rates.tokens_per_s
            tflops, mfu = arithmetic(snapshot, snapshot.recent if node else snapshot.whole)
            yield "flops_per_second", {}, tflops and round(tflops * 1e12)
            yield "mfu_ratio", {}, mfu


def _hung(diagnosis: Diagnosis) -> int | None:
    if any(finding.code == "hang" for finding in diagnosis.findings):
        return 1
    return None if diagnosis.state == "unknown" or diagnosis.snapshot.failures else 0


def _sole_culprit(finding: Finding) -> int | None:
    return finding.ranks[0] if len(finding.ranks) == 1 else None


def _of_rank(snapshot: Snapshot, rank: Rank, own: bool) -> Iterator[_Sample]:
    """What takes all ranks to tell comes from the node that sees them all, and the rest from the rank's own."""
    labels: _Labels = {"rank": rank.number}
    if own:
        for uuid in dict.fromkeys([gpu.facts.uuid for gpu in rank.gpus] or rank.facts.gpus or [""]):
            yield "rank_info", {**labels, "Hostname": rank.host, "UUID": uuid, "clock": rank.facts.clock}, 1
        yield "steps_total", labels, rank.steps if rank.steps or snapshot.job.can.see_inside else None
    if own and (use := gpu_memory.use(rank)):
        sizes = {name: None if mb is None else mb << 20 for name, mb in use._asdict().items()}
        yield from (("gpu_memory_bytes", {**labels, "part": part}, sizes[part]) for part in gpu_memory.PARTS)
        yield from ((f"gpu_memory_{name}_bytes", labels, sizes[name]) for name in ("peak", "limit"))
    if not (parts := snapshot.whole.parts[rank.number]).total:
        return
    for part, us in known_parts_us(snapshot, rank.number).items():
        if own or part in ("comm", "peer_wait"):
            yield "seconds_total", {**labels, "part": part}, us / 1e6
    if own:
        yield "blocked_seconds_total", labels, (parts.comm + parts.peer_wait) / 1e6
    if rank.facts.timed and not snapshot.unseen:
        yield "caused_wait_seconds_total", labels, snapshot.whole.tallies[rank.number].caused_us / 1e6


def _heading(name: str) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    return f"{OPENING}{name} {_HELP[name]}\n# TYPE ddptop_{name} {kind}\n"


def _joined(labels: _Labels) -> str:
    values = {name: printable(str(value)) for name, value in labels.items() if value not in (None, "")}
    escaped = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in values.items()}
    return ",".join(f'{name}="{value}"' for name, value in escaped.items())
