"""What held a GPU's memory when it ran out, and the one change that frees most."""

import re
from typing import NamedTuple

from ...job import gpu_memory
from ...job.gpu_memory import Use
from ...job.snapshot import Rank, Snapshot
from ...wire import codes
from ...wire.frames import own_frame
from ...wire.reading_names import ALLOCATED_MB
from ...wire.samples import Frame, GpuMemory, OutOfMemory, Raised
from .. import memory_advice, words
from ..memory_advice import Change

_MESSAGE = re.compile(r"(CUDA|HIP|cuda).{0,30}out of memory")
_FIGURES = {
    "wanted": re.compile(r"Tried to allocate ([\d.]+ \w+)"),
    "capacity": re.compile(r"total capacit?y of ([\d.]+ \w+)"),
    "allocated": re.compile(r"([\d.]+ \w+) is allocated by PyTorch"),
    "reserved_unused": re.compile(r"([\d.]+ \w+) is reserved by PyTorch but unallocated"),
    "free": re.compile(r"of which ([\d.]+ \w+) is free"),
}
_MB = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 1024}
_GROWN, _GROWN_HALFWAY = 1.2, 1.05  # times the first reading of allocated memory
_MUCH = 0.25
_FIRST = 10
_WHOLE_STATE = 1.99  # times the gradients, for Adam
_OF_THE_DRIVER = "CUDA error: out of memory"  # and not of torch's allocator, which gives its figures
_NO_ROOM_FOR_A_CONTEXT = "CUDA found no room for its own use, which usually means that another process fills this GPU."
_CHOOSE_ANOTHER = "Choose a free GPU with CUDA_VISIBLE_DEVICES, or stop the other process, which nvidia-smi lists."
_TOO_LARGE = (
    "One tensor is larger than the whole GPU. Check its shape for a mistake in broadcasting, or compute it in chunks."
)


class Explained(NamedTuple):
    how: str
    fix: str
    evidence: dict[str, object]
    where: Frame | None  # the line to change


def matches(error: Raised) -> bool:
    return error.type == "OutOfMemoryError" or bool(_MESSAGE.search(error.message))


def explain(snapshot: Snapshot, rank: Rank | None, error: Raised, where: Frame | None) -> Explained:
    figures = {name: found[1] for name, pattern in _FIGURES.items() if (found := pattern.search(error.message))}
    how = f"its GPU ran out of memory{words.at(where)}"
    memory, wanted_mb = rank and rank.gpu_memory, _mb(figures.get("wanted"))
    failure = memory.failure if memory else None
    # An earlier failure that the job caught says nothing of one on another GPU, or outside the allocator.
    if rank and memory and failure and abs(failure.wanted_mb - wanted_mb) <= max(20, wanted_mb / 100) and wanted_mb:
        said, fix, evidence, line = _by_the_probe(snapshot, rank, memory, failure)
        evidence = {"allocator": figures, "allocator_trend": _trend(rank), **evidence}
        return Explained(how + said, fix, evidence, line or where)
    if not figures and _OF_THE_DRIVER in error.message and not (rank and rank.life.began_us):
        return Explained(how, f"{_NO_ROOM_FOR_A_CONTEXT} {_CHOOSE_ANOTHER}", {"allocator": {}}, where)
    if {"wanted", "allocated", "capacity"} <= figures.keys():
        how += ", asking for {wanted} with {allocated} of {capacity} allocated".format(**figures)
    said, fix = _by_the_message(rank, {name: _mb(size) for name, size in figures.items()})
    return Explained(how + said, fix, {"allocator": figures, "allocator_trend": _trend(rank)}, where)


def _mb(size: str | None) -> float:
    number, _, unit = (size or "").partition(" ")
    return float(number) * _MB.get(unit, 0) if re.fullmatch(r"\d+(\.\d+)?", number) else 0


def _by_the_probe(snapshot: Snapshot, rank: Rank, memory: GpuMemory, failure: OutOfMemory) -> Explained:
    use = gpu_memory.use_at_failure(rank, failure)
    during = " in evaluation" if failure.evaluates and rank.steps and memory.gradients_mb is not None else ""
    kept = memory.kept_in_evaluation if during else memory.kept
    change = memory_advice.best(_changes(snapshot, rank, memory, failure, use))
    how = f"{during}, asking for {words.memory(failure.wanted_mb)}"
    if change.name == "leak":
        how = f"{during}.{memory_advice.keeper(kept)[0]} GPU memory had grown from step to step"
        how += f", by {words.memory(failure.grown_mb)}" if failure.grown_mb else ""
    how += f". The GPU has {words.memory(use.limit)}, and held {held}" if (held := memory_advice.holders(use)) else ""
    blocks = failure.blocks or (kept.blocks if kept and change.name == "leak" else [])
    if failure.blocks and (top := own_frame(blocks[0].frames)):
        how += f". The line that has allocated most is {words.place(top)}, with {words.memory(blocks[0].mb)}"
    evidence = {"change": change.name, "blocks": memory_advice.blocks_json(blocks), **memory_advice.evidence(use)}
    return Explained(how, change.fix, evidence, change.where)


def _changes(snapshot: Snapshot, rank: Rank, memory: GpuMemory, failure: OutOfMemory, use: Use) -> list[Change]:
    if failure.wanted_mb > use.limit:
        smaller = f" Or use smaller batches than {failure.samples:,}." if failure.samples > 1 else ""
        return [Change(failure.wanted_mb, "one-tensor", _TOO_LARGE + smaller)]
    in_optimizer = failure.phase == codes.OPTIMIZER
    if in_optimizer and not rank.steps:  # it was making its state
        use = use._replace(optimizer=max(use.optimizer or 0, 2 * (use.gradients or 0)))
    trains = not failure.evaluates
    use = use._replace(gradients=use.gradients if trains else None)
    found = memory_advice.changes(snapshot, rank, use, failure.samples, failure.wanted_mb * (not in_optimizer))
    has_its_state = rank.steps or failure.optimizer_mb >= _WHOLE_STATE * failure.gradients_mb
    if in_optimizer and has_its_state and not failure.grown_mb and (use.other or 0) > _MUCH * failure.gradients_mb:
        fix = "Pass fused=True to the optimizer. By default, its step needs room for one more copy of the weights."
        found.append(Change(use.limit, "fused-optimizer", fix))
    if failure.evaluates and failure.with_graph:
        at = words.at(next(iter(rank.facts.evaluates_at[-1:]), None))
        fix = (
            f"Call the model{at} under torch.no_grad(). With only model.eval(), all "
            "activations are still kept for backward."
        )
        found.append(Change((use.activations or 0) + failure.wanted_mb, "no-grad", fix))
    elif grown_mb := failure.grown_mb:
        kept = memory.kept_in_evaluation if failure.evaluates and memory.gradients_mb is not None else memory.kept
        if (kept and kept.where) or gpu_memory.growth(rank) or grown_mb > _MUCH * use.limit:
            _, fix, where = memory_advice.keeper(kept)
            # Any other change would only put the crash off.
            found.append(
                Change(
                    use.limit * _FIRST if grown_mb > min(failure.wanted_mb, _MUCH * use.limit) else grown_mb,
                    "leak",
                    fix,
                    where,
                )
            )
    if (use.unused or 0) >= failure.wanted_mb:
        found.append(Change(use.unused or 0, "expandable-segments", memory_advice.EXPANDABLE))
    return found


def _by_the_message(rank: Rank | None, mb: dict[str, float]) -> tuple[str, str]:
    """For a failure before the first forward pass, and for recordings that have no census."""
    points = rank.reading(ALLOCATED_MB).points if rank else []
    first, middle, last = (points[at][1] for at in (0, len(points) // 2, -1)) if len(points) > 2 else (0, 0, 0)
    if rank and last > _GROWN * first and middle > _GROWN_HALFWAY * first:
        said = (
            f". Between steps, that had grown from {words.memory(first)} to {words.memory(last)} in "
            f"{words.duration(points[-1][0] - points[0][0])}"
        )
        return (
            said,
            f"Each step keeps more tensors in memory{words.at(rank.facts.keeps_loss_at)}. Store only their .item().",
        )
    capacity = mb.get("capacity", 0)
    outside = capacity - sum(mb.get(name, capacity) for name in ("free", "allocated", "reserved_unused"))
    if outside > max(_MUCH * capacity, mb.get("wanted", 0) - mb.get("free", 0)) > 0:
        return f". Another {words.memory(outside)} was in use outside this process's tensors", _CHOOSE_ANOTHER
    if mb.get("wanted", 0) > capacity > 0:
        return "", _TOO_LARGE
    if rank is None or not rank.life.began_us:
        fix = (
            'Memory ran out before training began. Keep the dataset on the CPU, pass map_location="cpu" to '
            "torch.load, or, "
            "if the model is too large, shard it with FSDP2 or use a smaller dtype."
        )
        return "", fix
    return "", "Use smaller batches with gradient accumulation, or activation checkpointing."


def _trend(rank: Rank | None) -> list[dict[str, int]]:
    points, died_us = (rank.reading(ALLOCATED_MB).points, rank.life.died_us) if rank else ([], 0)
    return [{"at_s": round((at - died_us) / 1e6), "allocated_mb": mb} for at, mb in points[:: len(points) // 4 + 1]]
