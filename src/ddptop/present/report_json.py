"""The report as JSON. Its fields are a public contract: they may be added to, and never change."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec

from ..findings import gpu_faults
from ..findings.diagnose import Diagnosis
from ..findings.finding import Finding
from ..job import gpu_idle, incidents
from ..job.arithmetic import flops_per_step
from ..job.mesh import GroupUse
from ..job.overhead import overhead
from ..job.snapshot import Loader, Rank, Snapshot
from ..job.tally import Tally
from ..job.totals import GpuState, LoaderTally
from ..wire import codes
from ..wire.frames import frame_json
from ..wire.samples import Usage, WorkerRow
from . import inside_view, memory_view, whole_run
from .environment import environment
from .figures import kernel_figures, slowdown_reasons
from .notices import notices_of

SCHEMA = 1
Json = dict[str, Any]


def dumps(value: object) -> str:
    """Python's own indenting is several times slower. But msgspec refuses a file name that was not UTF-8."""
    text = json.dumps(value, allow_nan=False)
    return json.dumps(value, indent=2) if "\\ud" in text else msgspec.json.format(text, indent=2)


def report(diagnosis: Diagnosis, notices: Sequence[str] = ()) -> Json:
    snapshot = diagnosis.snapshot
    return {
        "schema": SCHEMA,
        "job": job(diagnosis),
        "ranks": [_rank(snapshot, rank) for rank in snapshot.ranks.values()],
        "groups": [_group(use) for use in snapshot.uses.values()],
        "findings": [
            *map(finding, diagnosis.findings),
            *({**finding(one), "ignored": True} for one in diagnosis.ignored),
        ],
        "incidents": [_incidents(group) for group in incidents.grouped(snapshot.incidents)],
        "details": inside_view.details_json(diagnosis),
        "notices": notices_of(snapshot, notices),
    }


def job(diagnosis: Diagnosis) -> Json:
    snapshot = diagnosis.snapshot
    return {
        "id": snapshot.job.id,
        "source": snapshot.job.source,
        "state": diagnosis.state,
        "world_size": snapshot.world_size,
        "exit_code": shell_code(snapshot.exit_code),
        "attempt": snapshot.attempt,
        "command": snapshot.job.command,
        "started_at": _seconds(snapshot.first_us or None),
        "updated_at": _seconds(snapshot.at_us or None),
        "overhead": None if (share := overhead(snapshot)) is None else round(share, 5),
        "replay_error": None if (error := snapshot.whole.replay_error) is None else round(error, 4),
        "environment": environment(snapshot),
        **whole_run.as_json(diagnosis),
    }


def shell_code(exit_code: int | None) -> int | None:
    """As `$?` shows it: 128 plus the number of a fatal signal."""
    return exit_code if exit_code is None or exit_code >= 0 else 128 - exit_code


def finding(other: Finding) -> Json:
    return {
        "code": other.code,
        "cause": other.cause,
        "severity": other.severity,
        "ranks": other.ranks,
        "workers": other.workers,
        "cost": None if other.cost is None else round(other.cost, 4),
        "recent_cost": None if other.recent_cost is None else round(other.recent_cost, 4),
        "where": frame_json(other.where),
        "summary": other.summary,
        "fix": other.fix,
        "evidence": other.evidence,
        "ignored": False,
    }


def _rank(snapshot: Snapshot, rank: Rank) -> Json:
    parts, tally = snapshot.whole.parts[rank.number], snapshot.whole.tallies[rank.number]
    seconds = {"total": parts.total, **parts._asdict()}
    allocators = dict(zip(rank.facts.gpus, rank.allocator_mb, strict=False))
    return {
        "rank": rank.number,
        "host": rank.host,
        "pid": rank.facts.pid,
        "steps": rank.steps if rank.steps or snapshot.job.can.see_inside else None,
        "clock": rank.facts.clock,
        "seconds": {name: _seconds(us if parts.total else None) for name, us in seconds.items()},
        "host_seconds": _host_seconds(rank, parts.host, tally),
        "flops_per_step": flops_per_step(rank),
        "caused_wait_s": _seconds(tally.caused_us if parts.total and rank.facts.timed else None),
        "phase": codes.PHASE_NAMES[rank.now.phase] if rank.now else None,
        "waits_for": rank.blames,
        "stage": rank.stage,
        "loaders": [
            _loader(loader, tally.loaders.get(loader.facts.id)) | inside_view.loader_json(snapshot, rank, loader)
            for loader in rank.loaders
        ],
        "workers": [_worker(loader, row) for loader in rank.loaders for row in loader.state.workers],
        "gpus": [_gpu(gpu, allocators.get(gpu.facts.uuid)) for gpu in rank.gpus],
        "gpu_memory": memory_view.as_json(rank),
        "threads": [
            {
                "name": thread.name,
                "cpu_pct": thread.cpu_pct,
                "gil_pct": thread.gil_pct,
                "where": frame_json(thread.where),
            }
            for thread in rank.threads
        ],
        "kernels": kernel_figures(rank.profile) if rank.profile else None,
        **inside_view.rank_json(snapshot, rank),
    }


def _host_seconds(rank: Rank, host_us: int, tally: Tally) -> Json | None:
    """Time in the model and time between steps are each split as the looks at them were."""
    if not host_us:
        return None
    split_us = dict.fromkeys((gpu_idle.LAUNCH, gpu_idle.SYNC, gpu_idle.ALLOCATOR, gpu_idle.CODE), 0.0)
    pieces, between_us = rank.idle_pieces, tally.phases_us[codes.HOST]
    in_model, between = sum(piece.in_model_us for piece in pieces), sum(piece.between_us for piece in pieces)
    not_the_gil = max(0, 1 - rank.gil_wait * tally.steady_us / host_us) if rank.facts.on_device else 1
    for piece in (piece for piece in pieces if piece.kind in (*split_us, gpu_idle.FETCH)):
        us = tally.idle_us * piece.in_model_us / (in_model or 1) + between_us * piece.between_us / (between or 1)
        split_us[gpu_idle.SYNC if piece.kind == gpu_idle.FETCH else piece.kind] += us * not_the_gil
    if not between:
        split_us[gpu_idle.CODE] += between_us
    rounded_us = {name: int(us) for name, us in split_us.items()}
    return {
        name: _seconds(us) for name, us in {**rounded_us, "other": max(0, host_us - sum(rounded_us.values()))}.items()
    }


def _group(use: GroupUse) -> Json:
    return {
        "name": use.group.name,
        "description": use.group.description or None,
        "ranks": use.group.members,
        "role": use.role,
        "calls": use.calls,
        "bytes": use.bytes,
        "comm_s": _seconds(use.comm_us),
        "peer_wait_s": _seconds(use.peer_us),
    }


def _loader(loader: Loader, tally: LoaderTally | None) -> Json:
    fetches = sum(tally.fetches.values()) if tally else 0
    return {
        "id": loader.facts.id,
        "where": frame_json(loader.facts.where),
        "dataset": loader.facts.dataset or None,
        "num_workers": loader.facts.num_workers,
        "wait_s": _seconds(tally.wait_us if tally else None),
        "mean_fetch_s": _seconds(tally.fetch_us // fetches if tally and fetches else None),
    }


def _worker(loader: Loader, row: WorkerRow) -> Json:
    usage = row.usage or Usage("")
    return {
        "id": row.id,
        "pid": row.pid,
        "state": codes.WORKER_STATES[row.state],
        "loader": loader.facts.id,
        "state_s": None if row.for_ms is None else row.for_ms / 1000,
        "owes_next": row.id == loader.state.next_worker,
        "ready": row.ready,
        "outstanding": row.outstanding,
        "parked": row.parked,
        "cpu_pct": usage.cpu_pct,
        "read_kb_s": usage.io_kb_s,
        "memory_mb": usage.memory_mb,
    }


def _gpu(gpu: GpuState, allocator_mb: tuple[int, int] | None) -> Json:
    reading = gpu.reading._asdict() if gpu.reading else {}
    return {
        "index": gpu.facts.index,
        "uuid": gpu.facts.uuid,
        "name": gpu.facts.name,
        **{
            name: reading.get(name)
            for name in ("utilization_pct", "power_w", "memory_mb", "temperature_c", "clock_mhz")
        },
        **{name: getattr(gpu.activity, name, None) for name in ("sm_pct", "tensor_pct", "dram_pct")},
        "power_limit_w": gpu.facts.power_limit_w,
        "memory_total_mb": gpu.facts.memory_mb,
        "allocated_mb": allocator_mb[0] if allocator_mb else None,
        "reserved_mb": allocator_mb[1] if allocator_mb else None,
        "slowdown_reasons": slowdown_reasons(reading.get("reasons")),
        "faults": [
            {"at": _seconds(at_us), "xid": fault.xid, "hardware": gpu_faults.is_hardware(fault)}
            for at_us, fault in gpu.faults
        ],
        "pids": [each.pid for each in reading.get("processes", ())],
    }


def _incidents(group: incidents.IncidentGroup) -> Json:
    return {
        "kind": group.kind,
        "where": frame_json(group.where),
        "count": len(group.members),
        "seconds": _seconds(group.total_us),
        "stalls": [
            {
                "at": _seconds(incident.at_us),
                "seconds": _seconds(incident.for_us),
                "step": incident.step,
                "rank": incident.rank,
                "worker": incident.worker if incident.worker >= 0 else None,
                "signs_of_life": incident.signs,
                "stacks": [
                    {
                        "worker": stack.worker if stack.worker >= 0 else None,
                        "frames": [frame_json(frame) for frame in stack.frames],
                    }
                    for stack in incident.stacks
                ],
            }
            for incident in group.members
        ],
    }


def _seconds(us: int | None) -> float | None:
    return None if us is None else us / 1e6
