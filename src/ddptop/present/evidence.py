"""A finding's evidence as a person reads it: each value with a label and its unit."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..findings import words
from ..findings.finding import Finding
from ..wire.samples import Frame, Sync
from . import units


class Row(NamedTuple):
    key: str  # as in the JSON
    label: str
    text: str


# Where the key, less its unit, does not say it well.
_LABELS = {
    "loader": "DataLoader made at", "num_workers": "num_workers", "data_wait_s": "Worst rank waited",
    "waiting_ranks": "Other ranks that wait", "mean_fetch_ms": "Mean time for a batch", "fetch_on_cpu": "Workers on "
    "CPU",
    "fetch_queued_for_cpu": "Workers waiting for a core", "typical_ms_per_step": "On a typical rank",
    "ms_per_step": "On the slow rank", "paused_s": "Paused in all", "first_ms_per_step": "At first",
    "latest_ms_per_step": "Now", "ms_per_step_by_stage": "Compute of each stage", "top_of": "Breakdown", "top": "",
    "module_forward": "Its forward", "why": "Why ranks diverged", "lone_batches": "Batches run alone",
    "steps_at_least": "Steps, at least", "growth_mb_per_min": "Growth", "growth_mb_per_step": "Growth",
    "free_mb": "Free memory", "limit_in_s": "Time until the limit", "provoked_at": "Collections start at",
    "timeout_in_s": "Time until the timeout", "gc_s": "Garbage collection", "read_mb_s": "Workers read",
    "missing": "Missing ranks", "pid": "Process id", "least_free_mb": "Least free memory",
    "exposed_ms_per_step": "Not hidden by compute", "times_last_with_largest_batch": "Last with the largest batch",
    "allocator": "From torch's message", "change": "Suggested change", "peak_mb": "Peak GPU memory",
    "limit_mb": "GPU size", "parts_mb": "GPU memory", "all_syncs_per_step": "Syncs per step, all lines",
    "estimate": "The gain is an estimate", "gil_pct": "Holds the GIL", "thread_cpu_pct": "Its CPU use",
    "pageable": "From pageable memory", "blocks": "Largest blocks", "cuda_frees_per_step": "cudaFree calls per step",
    "module_ms": "Time in the module", "tflop_per_step": "TFLOP per step", "allocator_trend": "Allocated GPU memory",
    "for_s": "Time taken", "code_s": "Your own code", "workers_s": "Starting workers", "mounts": "File systems",
    "sockets_mb_s": "Sent over TCP", "rdma_mb_s": "Sent over InfiniBand", "per_minute": "New per minute",
    "by_rank": "Waited for data, in all", "share": "Share of the run", "host": "Host", "bytes_per_step": "Sent per "
    "step",
}  # fmt: skip
_SHARES = (
    "fetch_on_cpu", "fetch_queued_for_cpu", "share_of_steps", "peer_wait", "comm", "host", "idle_between_kernels",
    "padding", "share",
)  # fmt: skip
_RANK_LISTS = ("waiting_ranks", "present", "missing")  # a bare 0 would read as a count
_UNITS: dict[str, Callable[[float], str]] = {  # by how a key ends, the longest first
    "_mb_per_min": lambda mb: f"{words.memory(mb)} per minute",
    "_mb_per_step": lambda mb: f"{words.memory(mb)} per step",
    "ms_per_step_by_stage": lambda ms: words.duration(ms * 1e3),
    "ms_per_step": lambda ms: f"{words.duration(ms * 1e3)} per step",
    "bytes_per_step": words.size,
    "_gb_s": lambda gb: f"{words.size(gb * 1e9)}/s",
    "_mb_s": lambda mb: f"{words.size(mb * 1e6)}/s",
    "_mb": words.memory,
    "_ms": lambda ms: words.duration(ms * 1e3),
    "_pct": lambda percent: f"{percent:.0f}%",
    "_s": lambda seconds: words.duration(seconds * 1e6),
}


def rows(finding: Finding) -> list[Row]:
    found = []
    for key, value in finding.evidence.items():
        several = isinstance(value, list) and value and isinstance(value[0], dict)
        items = value if several and isinstance(value, list) else [value]
        found += [Row(key, _label(key), _text(item, key)) for item in items if item not in (None, [], "")]
    return found


def _unit(key: str) -> str:
    return next((ending for ending in _UNITS if key.endswith(ending)), "")


def _label(key: str) -> str:
    return _LABELS.get(key, key.removesuffix(_unit(key)).strip("_").replace("_", " ").capitalize())


def _text(value: object, key: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if _unit(key):
            return _UNITS[_unit(key)](value)
        return units.fine_share(value, 1) if key in _SHARES else str(value) if key == "pid" else f"{round(value, 2):,}"
    if isinstance(value, dict):
        return _of_record(value, key)
    if not isinstance(value, list):
        return str(value)
    if key in _RANK_LISTS:
        return words.ranks(value)
    if all(isinstance(item, int) for item in value) and value == sorted(value):
        return words.numbers(value)
    return ", ".join(_text(item, key) if isinstance(item, float) else str(item) for item in value)


def _of_record(value: dict[str, Any], key: str) -> str:
    where = value.get("where")
    where = Frame(where["file"], where["line"], "") if isinstance(where, dict) else None
    match key:
        case "top":
            return f"{units.fine_share(value['share'], 1)} {value['name']}{words.at(where)}"
        case "blocks":
            return f"{words.memory(value['mb'])} in {words.count(value['count'], 'block')}{words.at(where, ' from ')}"
        case "files" | "mounts":
            return f"{value['share']:.0%} {value.get('path') or value['mount']}"
        case "traceback" | "module_forward":
            place = f"{words.place(Frame(value['file'], value['line'], ''))} in {value['function']}"
            return f"{place}: {value['source']}" if value["source"] else place
        case "by_rank":
            return f"{words.duration(value['data_wait_s'] * 1e6)} on rank {value['rank']}"
        case "victims":
            return f"{words.ranks(value['ranks'], 'Rank')} ended {value['ended']}"
        case "exception":
            return f"{value['type']}: {value['message']}".removesuffix(": ")
        case "parts_mb":
            return ", ".join(f"{name.replace('_', ' ')} {words.memory(mb)}" for name, mb in value.items() if mb)
        case "free_memory" | "allocator_trend":
            at_s, mb = value.values()
            return f"{words.memory(mb)}, {f'{-at_s} s before the end' if at_s else 'at the end'}"
        case "collectives":
            seq, peer = value.get("seq"), value.get("peer")
            name = words.call(Sync(bool(seq), seq or (-1 if peer is None else peer), value.get("op") or ""))
            missing = f", without {words.ranks(value['missing'])}" if value.get("missing") else ""
            return f"{words.ranks_do(value['present'], 'is', 'are')} in {name}{missing}"
        case "slow_batches":
            indices = f", samples {_text(value['indices'], '')}" if value.get("indices") else ""
            return (
                f"{words.duration(value['seconds'] * 1e6)} on rank {value['rank']}, worker {value['worker']}{indices}"
            )
    return ", ".join(
        f"{_label(own).lower()} {_text(item, own)}" for own, item in value.items() if item not in (None, [])
    )
