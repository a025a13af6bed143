"""The line, the words and the fix for each kind of idle time."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ...job import gpu_idle, gpu_memory
from ...job.gpu_idle import Piece
from ...job.snapshot import Rank, Snapshot
from ...stacks.stack_profile import UNBIASED
from ...wire import codes
from ...wire.frames import own_frame
from ...wire.samples import Frame, HostLine, HostLines
from .. import settings, words
from ..slowdown import Slowdown
from ..thresholds import ENOUGH_FOR_A_LINE, MOST, NOTABLE

SAVED_BY_PINNING = 0.7  # of a pageable copy. From pinned memory it is two to four times as fast, but not free.
_MANY_SYNCS = 8  # in a step
_LOOP_OF_LAUNCHES = 100
_LOOP_OF_TINY_KERNELS = 200  # at one line. A model's layers seldom have as many.
_WORTH_A_DURATION_US = 500
_OTHERS_NAMED = 2
_TORCHS_OPTIMIZERS = ("_single_tensor", "_multi_tensor")

_SYNC_FIXES = {
    "alpha=": "Multiply by the tensor, as in x.add_(y * factor). PyTorch calls item() on a tensor given as alpha.",
    "value=": "Multiply by the tensor, or use torch.where(). PyTorch calls item() on a tensor passed as the value= "
    "argument.",
    "condition": "Replace the `if` with torch.where(), or read all the conditions with one tolist() before the loop. "
    "In place of Python's max(), min(), any() or sorted(), call the tensor's own method.",
    "boolean mask": "Avoid data-dependent shapes: use torch.where(), masked_fill() or a product with the mask.",
    "Python number": "Assign a tensor that is already on the GPU, or use fill_(), index_fill_() or scatter_().",
    "nonzero": "Avoid data-dependent shapes with torch.where(mask, a, b), or sort once and read the counts in one "
    "tolist().",
    "a list or a CPU tensor": "Make the index a tensor on the GPU once, as with register_buffer(), or use a slice.",
    "copy from the CPU": "Create the tensor on the GPU, or copy it from pinned memory with non_blocking=True.",
    "repeat_interleave": "Pass output_size= to it.",
    "one_hot": "Pass num_classes= to it.",
    "linalg.inv": "Use torch.linalg.inv_ex(), which does not check for errors.",
    "linalg.cholesky": "Use torch.linalg.cholesky_ex(), which does not check for errors.",
    "linalg.solve": "Use torch.linalg.solve_ex(), which does not check for errors.",
    "size": "Compute the size on the CPU, as in the DataLoader's collate_fn, and pass a Python int.",
    "slice": "Keep the bounds as Python ints, or read them all with one tolist() before the loop.",
    "index": "Keep the indices as Python ints, or read them all with one tolist() before the loop.",
    "synchronize": "Remove the call. To time the GPU without waiting for it, use torch.cuda.Event(enable_timing=True).",
}
_READS = ("item", "tolist", "int(", "float(", "to the CPU", "formatting", "printing")


class Idling(NamedTuple):
    """One kind of idle time, on the rank that has most."""

    snapshot: Snapshot
    rank: Rank
    cost: Slowdown
    pieces: list[Piece]

    @property
    def seen(self) -> HostLines:
        return self.rank.host_lines or HostLines()

    @property
    def takes(self) -> str:
        """`12 ms a step`."""
        tally = self.cost.period.tallies[self.rank.number]
        share, steps = self.cost.recent_cost or self.cost.whole_cost, max(1, tally.steps or tally.batches)
        lost_us = share * self.cost.period.wall_us
        if lost_us < _WORTH_A_DURATION_US * steps:
            return f"{share:.0%} of the time"
        return f"{words.duration(lost_us / steps)} a step" if tally.steps or tally.batches else words.duration(lost_us)

    @property
    def copying(self) -> HostLine:
        """The line whose copies to the GPU take longest."""
        return max(self.seen.lines, key=lambda line: line.work.copy_us)

    def by_line(self) -> list[tuple[HostLine, float]]:
        """Each with its share of this kind, the largest first."""
        lines, times_us = {id(piece.line): piece.line for piece in self.pieces}, Counter[int]()
        for piece in self.pieces:
            times_us[id(piece.line)] += round(piece.us)
        return [(lines[key], us / max(1, times_us.total())) for key, us in times_us.most_common()]

    def in_top_function(self) -> tuple[list[HostLine], float]:
        """The lines of the function that has most of this kind, and its share."""
        placed = [(line, share) for line, share in self.by_line() if line.frames]
        shares: dict[tuple[str, str], float] = {}
        for line, share in placed:
            shares[_function_of(line)] = shares.get(_function_of(line), 0) + share
        top = max(shares, key=shares.__getitem__, default=("", ""))
        lines = {id(line): line for line in (*(line for line, _ in placed), *self.seen.lines) if line.frames}
        return [line for line in lines.values() if _function_of(line) == top], shares.get(top, 0)


class Said(NamedTuple):
    summary: str
    fix: str
    where: Frame | None
    evidence: dict[str, object]
    cause: str | None = None  # in place of its kind's


def explain(idling: Idling, kind: str) -> Said | None:
    return _EXPLAIN[kind](idling)


def caveat(snapshot: Snapshot, kind: str) -> str:
    slowed = snapshot.job.can.see_kernels and kind in (gpu_idle.LAUNCH, gpu_idle.SYNC)
    return " The profiler slows each launch, so less time is lost when you are not profiling." if slowed else ""


def _function_of(line: HostLine) -> tuple[str, str]:
    return line.frames[0].file, line.frames[0].function.partition(".<locals>.<")[0]


def _at(line: HostLine) -> str:
    """A line of a library is given with the user's line that leads to it."""
    where = own_frame(line.frames)
    if where is None:
        return f" in {line.call}" if line.call else ""
    return (
        words.at(where)
        if where[:2] == line.frames[0][:2]
        else f"{words.at(line.frames[0])}, called from {words.place(where)}"
    )


def _often(count: float) -> str:
    return "once a step" if round(count) == 1 else f"{count:,.0f} times a step" if count > 1 else ""


def _sync(idling: Idling) -> Said:
    (line, _), *others = idling.by_line()
    what, count = line.work.sync or "synchronize()", line.work.syncs
    also = [words.place(other.frames[0]) for other, share in others if other.frames and share > ENOUGH_FOR_A_LINE / 2]
    return Said(
        f"The host waits for the GPU{_at(line)}{f', {_often(count)}' if _often(count) else ''}: {what} forces a sync. "
        f"The GPU is then idle for {idling.takes} until the host launches more kernels."
        + (f" The job also syncs at {' and '.join(also[:_OTHERS_NAMED])}." if also else ""),
        _sync_fix(line),
        own_frame(line.frames),
        {
            "operation": what,
            "syncs_per_step": round(count, 1) or None,
            "all_syncs_per_step": round(sum(one.work.syncs for one in idling.seen.lines), 1),
        },
    )


def _sync_fix(line: HostLine) -> str:
    what = line.work.sync or "synchronize()"
    if fix := next((fix for sign, fix in _SYNC_FIXES.items() if sign in what), ""):
        return fix
    if not any(sign in what for sign in _READS):
        return (
            "This operation's output depends on the tensor's values, so it always syncs. "
            "Call it once for the whole batch, or on the CPU."
        )
    if line.work.syncs >= _MANY_SYNCS:
        return (
            "Read all the values at once, with one tolist() before or after the loop. If they are separate tensors, "
            "torch.stack() them first."
        )
    return "Keep the value on the GPU with detach(), add it up there, and read it only when you log it."


def _fetch(idling: Idling) -> Said:
    lines = [line for line, _ in idling.by_line()]
    line, nbytes = max(lines, key=lambda line: line.work.fetch_bytes), sum(line.work.fetch_bytes for line in lines)
    computes = any(line.work.cpu_bytes for line in lines)
    return Said(
        f"Each step copies {words.size(nbytes)} from the GPU to the CPU{_at(line)}"
        f"{', and computes on it there' if computes else ''}. The GPU is idle for {idling.takes} meanwhile.",
        "Keep these tensors on the GPU, and do that work there. If they do not fit, do it less often."
        if computes
        else "Reduce the tensors on the GPU first, as with argmax() or a sum, and copy only the result.",
        own_frame(line.frames),
        {"bytes_per_step": round(nbytes)},
        "host-code" if computes else None,
    )


def _code(idling: Idling) -> Said:
    lines, share = idling.in_top_function()
    if share < ENOUGH_FOR_A_LINE:
        where, at, evidence = None, "", {}
    else:
        where, at, evidence = own_frame(lines[0].frames), _at(lines[0]), {"function": lines[0].frames[0].function}
        if lines[0].work.launches and not lines[0].work.cpu_bytes and (python := _python_before(idling)):
            where, at, evidence = python, words.at(python), {"function": python.function}
    if any(line.work.cpu_bytes for line in lines):
        work, fix = "computes tensors on the CPU", (
            "Create these tensors on the GPU, with device=x.device. If they are the same in each step, build them once "
            "and keep them with register_buffer()."
        )  # fmt: skip
    else:
        work, fix = "runs CPU code", (
            "If its result is the same in each step, compute it once. If it depends only on the batch, move it to the "
            "DataLoader's workers. Otherwise write it with tensor operations on the GPU."
        )  # fmt: skip
    if where is None and idling.snapshot.job.can.see_kernels:
        fix = "Profile with with_stack=True to get the function."
    summary = (
        f"The GPU is idle for {idling.takes} while the host {work} inside the model or the loss{at and ', mostly'}{at}."
    )
    return Said(summary, fix, where, dict(evidence))


def _python_before(idling: Idling) -> Frame | None:
    """A look needs the GIL, so a short stretch of Python shows at the torch call after it. py-spy needs no GIL."""
    launching = {
        line.frames[0] for line in idling.seen.lines if line.frames and (line.work.launches or line.work.views)
    }
    samples, lines = idling.rank.stack_profile.in_tree(UNBIASED), Counter[Frame]()
    for sample in samples:
        if sample.where and sample.where not in launching:
            lines[sample.where] += sample.samples
    least = ENOUGH_FOR_A_LINE * idling.cost.whole_cost * sum(sample.samples for sample in samples)
    return next((where for where, count in lines.most_common(1) if count > max(2, least)), None)


def loop_of_launches(idling: Idling) -> list[HostLine]:
    """The lines of a loop that one call could replace.

    It has most of the idle time and is outside the model, or it has most of the step's launches and they are tiny.
    """
    lines, share = idling.in_top_function()
    lines = [line for line in lines if line.idle_us[1] > line.idle_us[0] or _is_an_optimizers(line)]
    if share >= MOST and sum(map(_own_launches, lines)) >= _LOOP_OF_LAUNCHES:
        return lines
    placed = [line for line in idling.seen.lines if line.frames and not (line.work.syncs or line.call == "forward")]
    tiny = [line for line in placed if min(line.work.tiny, line.work.launches) >= _LOOP_OF_TINY_KERNELS]
    return tiny if sum(map(_own_launches, tiny)) > MOST * sum(map(_own_launches, idling.seen.lines)) else []


def _own_launches(line: HostLine) -> float:
    return line.work.launches - line.work.for_backward


def _launch(idling: Idling) -> Said:
    all_launches = sum(line.work.launches for line in idling.seen.lines)
    summary = f"The GPU finishes kernels faster than the host launches them, which costs {idling.takes}."
    evidence: dict[str, object] = {"launches_per_step": round(all_launches) or None}
    evidence["idle_between_kernels"] = round(idling.cost.whole_cost, 2)
    if lines := loop_of_launches(idling):
        line, launches = max(lines, key=_own_launches), sum(map(_own_launches, lines))
        fix = (
            "Pass fused=True to the optimizer, or foreach=True if it has no such option."
            if line.call.startswith(_TORCHS_OPTIMIZERS)
            else "Replace the loop with operations on whole tensors, by stacking or broadcasting. For a loop over "
            "parameters, put them in lists once, and use one call such as torch._foreach_lerp_ or torch._foreach_add_."
        )
        said = f"A loop{_at(line)} launches {launches:,.0f} small kernels in each step, which costs {idling.takes}."
        return Said(said, fix, own_frame(line.frames), {**evidence, "function": line.frames[0].function})
    forward = [line for line in idling.seen.lines if line.frames and line.call != "_engine_run_backward"]
    by_function = Counter[tuple[str, str]]()
    for line in forward:
        by_function[_function_of(line)] += round(_own_launches(line))
    where, fix = None, fewer_launches(idling.rank)
    for function, count in by_function.most_common(1 if by_function.total() else 0):
        most = max((line for line in forward if _function_of(line) == function), key=lambda line: line.work.launches)
        summary += (
            f" The function {function[1]}{_at(most)} launches {count:,} of the "
            f"{all_launches:,.0f} or so kernels in each step."
        )
        where = own_frame(most.frames) if idling.cost.level >= NOTABLE else None
        syncing = [line for line in forward if _function_of(line) == function and line.work.syncs]
        if (syncs := sum(line.work.syncs for line in syncing)) >= _MANY_SYNCS:
            most = max(syncing, key=lambda line: line.work.syncs)
            where = where and own_frame(most.frames)
            summary += f" It also waits for the GPU {_often(syncs)}, mostly for {most.work.sync}{_at(most)}."
            fix = f"First remove the syncs, as no CUDA graph can hold one. {_sync_fix(most)}"
    return Said(summary, fix, where, evidence)


def _is_an_optimizers(line: HostLine) -> bool:
    """One of torch's, or of the job's own."""
    return line.call.startswith(_TORCHS_OPTIMIZERS) or any(
        frame.function.endswith(".step") for frame in line.frames[:2]
    )


def fewer_launches(rank: Rank) -> str:
    is_compiled = rank.host_lines is not None and any(line.call == codes.COMPILED for line in rank.host_lines.lines)
    fix = (
        'Pass mode="reduce-overhead" to torch.compile if you do not already, and remove graph breaks '
        "(TORCH_LOGS=graph_breaks)."
        if is_compiled
        else 'Launch fewer kernels with torch.compile(mode="reduce-overhead"). It works best when shapes rarely change.'
    )
    if factor := gpu_memory.headroom(rank):
        return (
            f"{fix} Or raise the batch size, if training allows: a batch {factor} times as large would fit in memory."
        )
    return fix


def _allocator(idling: Idling) -> Said:
    seen = idling.seen
    frees = seen.frees / max(1, seen.steps)
    evidence: dict[str, object] = {
        "cuda_frees_per_step": round(frees, 1),
        "retries_per_step": round(seen.retries / max(1, seen.steps), 2),
    }
    effect = f"The GPU is idle for {idling.takes} in cudaFree and cudaMalloc."
    if line := next((line for line, _ in idling.by_line() if line.call == "empty_cache"), None):
        return Said(
            f"torch.cuda.empty_cache(){_at(line)} gives memory back to the driver, and the next step must allocate it "
            f"again. {effect}",
            "Remove the call. PyTorch reuses cached memory by itself, and frees the cache before GPU memory runs out.",
            own_frame(line.frames),
            evidence,
        )
    if not seen.retries:
        return Said(
            f"The allocator gives memory back to the driver {_often(frees) or 'every few steps'}. {effect}",
            "",
            None,
            evidence,
        )
    return Said(
        f"The GPU's memory is nearly full, so the allocator keeps freeing its cache and trying again. {effect}",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If that is not enough, lower the batch size.",
        None,
        evidence,
    )


def _autotune(idling: Idling) -> Said:
    tuning = idling.rank.facts.tuning
    where = tuning.where if tuning else next((own_frame(line.frames) for line, _ in idling.by_line()), None)
    subject = f"cudnn.benchmark, set at {words.place(where)}," if tuning and where else "cudnn.benchmark"
    summary = f"{subject} tunes the convolutions again for each new input shape, which costs {idling.takes}."
    if tuning and min(tuning.passes):
        summary += f" One forward pass in {round(sum(tuning.passes) / tuning.passes[1])} has a new shape."
    fix = "Set torch.backends.cudnn.benchmark = False, or pad the inputs to a few fixed shapes."
    return Said(summary, fix, where, {"new_shapes": round(tuning.passes[1]) if tuning else None})


def _copy(idling: Idling) -> Said | None:
    line = idling.copying
    if not (nbytes := sum(one.work.copy_bytes for one in idling.seen.lines)):
        return None
    loader = max((loader.facts for loader in idling.rank.loaders), key=lambda facts: facts.epochs, default=None)
    costs = "Pinned memory would save about" if line.work.pageable else "That takes"
    smaller = "Or send a smaller dtype, such as uint8 or bfloat16, and convert it on the GPU."
    if not line.work.pageable:
        why, fix = "", "Copy the next batch on a second CUDA stream, with non_blocking=True, while this one trains."
    elif loader is None or not (loader.num_workers or loader.pin_memory) or idling.snapshot.job.can.see_kernels:
        # Without workers, pin_memory=True would only move the slow copy to the training thread.
        why, fix = (
            "",
            "Keep the data on the GPU if it fits. If not, keep it in pinned memory, and copy with non_blocking=True.",
        )
    elif not loader.pin_memory:
        why, fix = "", f"Set {settings.pin_memory(loader)}, and copy with non_blocking=True."
    elif loader.unpinnable:
        why = f" pin_memory=True has no effect, as the DataLoader cannot pin tensors inside {loader.unpinnable}."
        fix = f"Give {loader.unpinnable} a pin_memory() method that pins its tensors and returns self."
    else:
        why = " The DataLoader pins its batches, so this tensor was made or changed on the CPU afterwards."
        fix = "Copy the batch to the GPU first, and stack, slice or convert it there."
    return Said(
        f"Each step copies {words.size(nbytes)} to the GPU{' from pageable memory' if line.work.pageable else ''}"
        f"{_at(line)}, and no kernel runs meanwhile. {costs} {idling.takes}.{why}",
        f"{fix} {smaller}",
        own_frame(line.frames),
        {"bytes_per_step": round(nbytes), "pageable": line.work.pageable},
    )


def _held(idling: Idling) -> Said:
    line, share = idling.by_line()[0]
    if not idling.snapshot.job.can.see_kernels:
        at = f", mostly{_at(line)}" if share >= MOST else ""
        summary = f"The GPU is idle for {idling.takes} inside the model{at}. The cause is unknown."
        return Said(
            summary, "`ddptop profile` shows what the host runs meanwhile.", own_frame(line.frames) if at else None, {}
        )
    return Said(
        f"The GPU is idle for {idling.cost.whole_cost:.0%} of the time while the host is blocked inside operators, "
        "mostly"
        f" {line.call}. The trace does not say why. One possible cause is warm-up, when kernels are loaded and tuned.",
        "Profile after a few steps of warm-up, with the profiler's schedule.",
        None,
        {"idle_inside_operators": round(idling.cost.whole_cost, 2), "operator": line.call},
    )


_EXPLAIN: dict[str, Callable[[Idling], Said | None]] = {
    gpu_idle.SYNC: _sync,
    gpu_idle.CODE: _code,
    gpu_idle.FETCH: _fetch,
    gpu_idle.LAUNCH: _launch,
    gpu_idle.ALLOCATOR: _allocator,
    gpu_idle.AUTOTUNE: _autotune,
    gpu_idle.COPY: _copy,
    gpu_idle.HELD: _held,
}
