"""Every private torch API that the probe touches. docs/reference/limits.md lists the versions that it was run on.

A name that is missing raises where it is used, and the guard turns off that one feature.
"""

from __future__ import annotations

import math
import os
import pickle
import sys
from collections.abc import Callable
from functools import partial
from operator import attrgetter, methodcaller
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ..wire.debug import ignoring


class Target(NamedTuple):
    module: str
    name: str  # may be dotted

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"


def resolve(target: Target) -> tuple[Any, str]:
    owner: Any = sys.modules[target.module]
    *owners, name = target.name.split(".")
    for part in owners:
        owner = getattr(owner, part)
    return owner, name


_DDP = "torch.nn.parallel.distributed"
_LOADER = "torch.utils.data.dataloader"
_LOADER_PARTS = "torch.utils.data._utils"
_PROFILER = "torch.autograd.profiler"
DYNAMO_CALLBACKS = "torch._dynamo.callback"
DYNAMO_FRAMES = "torch._dynamo.eval_frame"
DYNAMO_GRAPHS = "torch._dynamo.output_graph"
STATEFUL_LOADER = "torchdata.stateful_dataloader.stateful_dataloader"
STATEFUL_WORKER = "torchdata.stateful_dataloader.worker"

RUN_BACKWARD = Target("torch.autograd", "_engine_run_backward")
COMPILE_START = Target(DYNAMO_CALLBACKS, "CompilationCallbackHandler.run_start_callbacks")
COMPILE_END = Target(DYNAMO_CALLBACKS, "CompilationCallbackHandler.run_end_callbacks")
COMPILE_CONTEXT = Target(DYNAMO_FRAMES, "OptimizeContext.__init__")
COMPILE_GRAPH = Target(DYNAMO_GRAPHS, "OutputGraph.call_user_compiler")
NAME_GRAPH = Target(DYNAMO_GRAPHS, "OutputGraph.install_global_unsafe")
GRAPH_PREFIX = "__compiled_fn"
DDP_INIT = Target(_DDP, "DistributedDataParallel.__init__")
DDP_SETUP = Target(_DDP, "_verify_param_shape_across_processes")
DDP_PRE_FORWARD = Target(_DDP, "DistributedDataParallel._pre_forward")
DDP_NEW_GROUP = Target(_DDP, "DistributedDataParallel._update_process_group")
DDP_SYNC_BUFFERS = Target(_DDP, "DistributedDataParallel._sync_buffers")
DDP_REBUILD_BUCKETS = Target("torch.distributed", "Reducer._rebuild_buckets")
DDP_DELAYED_REDUCE = Target("torch.distributed", "Reducer._delay_all_reduce")
START_BATCH = Target("torch.distributed", "ProcessGroup._start_coalescing")
END_BATCH = Target("torch.distributed", "ProcessGroup._end_coalescing")
ITERATOR_INIT = Target(_LOADER, "_BaseDataLoaderIter.__init__")
ITERATOR_NEXT = Target(_LOADER, "_BaseDataLoaderIter.__next__")
WORKER_LOOP = Target(f"{_LOADER_PARTS}.worker", "_worker_loop")
STATEFUL_WORKER_LOOP = Target(STATEFUL_WORKER, "_worker_loop")
FETCHER_INIT = Target(f"{_LOADER_PARTS}.fetch", "_BaseDatasetFetcher.__init__")
MAP_FETCH = Target(f"{_LOADER_PARTS}.fetch", "_MapDatasetFetcher.fetch")
ITERABLE_FETCH = Target(f"{_LOADER_PARTS}.fetch", "_IterableDatasetFetcher.fetch")
WORKER_CHECK = Target(f"{_LOADER_PARTS}.signal_handling", "_error_if_any_worker_fails")
PROCESS_RUN = Target("multiprocessing.process", "BaseProcess.run")
SPAWN_JOIN = Target("torch.multiprocessing", "ProcessContext.join")
ELASTIC = "torch.distributed.elastic.multiprocessing.api"
ELASTIC_REAPS = (Target(ELASTIC, "SubprocessContext._poll"), Target(ELASTIC, "SubprocessContext._close"))
PROFILER_STARTS = (Target(_PROFILER, "_prepare_profiler"), Target(_PROFILER, "_enable_profiler"))
RECORD_HISTORY = tuple(Target("torch", f"_C._cuda_record_memory_history{end}") for end in ("", "_legacy"))
CACHE_CELL = Target("IPython.core.compilerop", "CachingCompiler.cache")
PROFILER_STOP = Target(_PROFILER, "_disable_profiler")

# ProcessGroup's methods come and go between releases, so those that are absent are passed over.
GROUP_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced",
        "all_gather_single", "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single", "reduce_scatter_single_coalesced",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "barrier": ("barrier", "monitored_barrier"),
    "broadcast": ("broadcast",),
    "reduce": ("reduce",),
    "gather": ("gather", "gather_single"),
    "scatter": ("scatter",),
    "send": ("send",),
    "recv": ("recv", "recv_anysource"),
}  # fmt: skip

# Functional collectives. DTensor and compiled graphs call them through `_op`.
_FUNCTIONAL_SPACES = ("_c10d_functional", "_c10d_functional_autograd", "_dtensor")
RESHARD = "shard_dim_alltoall"  # it waits for its own result
FUNCTIONAL_OPS = {
    "all_reduce": ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    "all_gather": ("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    "reduce_scatter": ("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    "all_to_all": ("all_to_all_single",),
    "broadcast": ("broadcast", "broadcast_"),
    "send": ("isend",),
    "recv": ("irecv",),
}


def functional_targets(name: str) -> list[Target]:
    """The calls of that operator, with and without the overload's name, in the namespaces that have it."""
    spaces = [space for space in _FUNCTIONAL_SPACES if hasattr(getattr(torch.ops, space), name)]
    return [Target("torch", f"ops.{space}.{name}{overload}._op") for space in spaces for overload in ("", ".default")]


def range_method(name: str) -> Target:
    return Target(_PROFILER, f"record_function.{name}")


def waits_at_once(caller: FrameType, options: object) -> bool:
    """Whether torch's own function made this launch, and will call `wait` next. It says so from 2.8 on."""
    return (
        not getattr(options, "asyncOp", True)
        and caller.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
    )


def group_named(name: Any) -> Any:
    return torch._C._distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def process_groups() -> list[Any]:
    return list(torch.distributed.distributed_c10d._world.pg_map) if torch.distributed.is_available() else []


def storage_id(tensor: Any) -> int:
    """By which torch, too, finds the work that a tensor waits for."""
    return int(torch._C._storage_id(tensor))


is_dynamo_compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", lambda: False)
# As torch.cuda.is_initialized(), but true in a forked child too, and with no call of Python code.
cuda_is_up: Callable[[], bool] = partial(vars(torch.cuda).get, "_initialized", True)
# As torch.cuda.is_current_stream_capturing() and Stream.query(), with no Python code around them.
is_capturing: Callable[[], bool] = getattr(torch._C, "_cuda_isCurrentStreamCapturing", bool)
is_drained: Callable[[Any], bool] = getattr(torch.cuda.Stream.__mro__[1], "query", bool)
# And as Event's methods and torch.cuda.current_stream(). The last gives a stream's id, device and type of device.
_EVENT = torch.cuda.Event.__mro__[1]
record: Callable[[Any, Any], object] = getattr(_EVENT, "record", max)
has_passed: Callable[[Any], bool] = getattr(_EVENT, "query", bool)
ms_between: Callable[[Any, Any], float] = getattr(_EVENT, "elapsed_time", max)
current_stream: Callable[[int], tuple[int, int, int]] = getattr(torch._C, "_cuda_getCurrentStream", lambda _: (0, 0, 0))
# Under torch.jit.trace, a look at a tensor's shape would go into the job's graph.
is_tracing: Callable[[], bool] = torch._C._is_tracing
# Within it, the job's own TorchFunctionMode does not hear of what the probe asks a tensor.
unobserved: Callable[[], Any] = torch._C.DisableTorchFunction
is_observed: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
# All that Module.__call__ does is to run the first of these that is set. modules.py does so in its place.
MODULE_CALLS = ("_compiled_call_impl", "_call_impl")


def hide_from_dynamo(code: CodeType, and_callees: bool) -> None:
    """Keep torch.compile from compiling a frame of ours, which would add graph breaks."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if and_callees else default))
    else:  # before 2.7
        frames.skip_code(code)


def around_compiled_calls(context: Any, enter: Callable[[], Callable[[], None]]) -> None:
    """Run `enter` before each call of what `context` compiles, and the function that it returns after."""
    context.enter_exit_hooks.append(enter)


def calls_compiled(code: CodeType) -> bool:
    """Whether it is the wrapper that torch.compile returns, and not that of torch.compiler.disable."""
    return "callback" in code.co_freevars and code.co_filename.endswith("/_dynamo/eval_frame.py")


def has_compiled() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def example_of(node: Any) -> Any:
    """The fake tensor that a node of a traced graph gave."""
    return node.meta.get("example_value")


def plain_size(length: Any) -> int:
    """A dynamic size as it was when it was traced. `int()` would add a guard on it."""
    return length if type(length) is int else int(getattr(getattr(length, "node", None), "hint", None) or 0)


def is_operator(function: object) -> bool:
    return isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def shards_of(tensor: Any) -> int:
    """Over how many ranks the work for a DTensor is spread. 1 for any other tensor."""
    if type(tensor).__name__ != "DTensor":
        return 1
    spread = zip(tensor._spec.placements, tensor._spec.mesh.shape, strict=True)
    return math.prod(ranks for placement, ranks in spread if not placement.is_replicate())


def allows_tf32(in_cudnn: bool) -> bool:
    """From 2.9 on there are two sets of switches, and reading the older one raises if the job has used the newer."""
    if (precision_of := getattr(torch._C, "_get_fp32_precision_getter", None)) is not None:
        return bool(precision_of("cuda", "conv" if in_cudnn else "matmul") == "tf32")
    return bool(torch.backends.cudnn.allow_tf32 if in_cudnn else torch.backends.cuda.matmul.allow_tf32)


def in_function_forward() -> bool:
    """Whether this is the forward of a torch.autograd.Function. That turns off both kinds of autograd."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def own_parameters(module: Any) -> list[Any]:
    return list(vars(module).get("_parameters", {}).values())


def function_modes() -> list[Any]:
    """This thread's TorchFunctionModes, from the bottom of their stack."""
    return [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def default_device_mode() -> Any:
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def has_dispatch_mode() -> bool:
    return bool(torch._C._len_torch_dispatch_stack())


def cudnn_benchmark_switch() -> Any:
    """The descriptor behind torch.backends.cudnn.benchmark. Its `setter` is a plain attribute."""
    return vars(type(torch.backends.cudnn))["benchmark"]


def local_parts(tensor: Any) -> list[Any]:
    """The plain tensors that hold its values on this rank: a DTensor's shard, or a quantized weight's parts."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    inner = [getattr(tensor, name) for name in flatten(tensor)[0]] if flatten else None
    return [tensor] if inner is None else [part for one in inner if torch.is_tensor(one) for part in local_parts(one)]


def storage_bytes(tensor: Any) -> int:
    """A view keeps all of its base alive."""
    parts = [part for part in local_parts(tensor) if part.layout == torch.strided and torch._C._has_storage(part)]
    return sum(part.untyped_storage().nbytes() for part in parts)


def is_freed(tensor: Any) -> Callable[[], bool]:
    """A function that tells whether its memory has been freed. It does not keep that alive."""
    expired: Callable[[], bool] = (
        sys.modules["torch.multiprocessing.reductions"].StorageWeakRef(tensor.untyped_storage()).expired
    )
    return expired


def memory_limit(device: Any) -> int:
    """In bytes. The share that the job has set can be read from 2.6 on."""
    is_native = torch.cuda.get_allocator_backend() == "native"
    share = getattr(torch.cuda, "get_per_process_memory_fraction", None) if is_native else None
    return int(torch.cuda.get_device_properties(device).total_memory * (share(device) if share else 1))


def observe_out_of_memory(observer: Callable[..., None]) -> None:
    """It gets the device's index and the bytes that were asked for, allowed and free. It cannot be removed."""
    torch._C._cuda_attach_out_of_memory_observer(observer)


def records_history() -> bool:
    return bool(torch._C._cuda_isHistoryEnabled())


def record_history(on: bool) -> None:
    """Only the Python stack of each block that is in use, and no list of events."""
    kept = "state" if on else None
    torch.cuda.memory._record_memory_history(kept, context=kept, stacks="python", max_entries=1)


def blocks_in_use(device: Any) -> list[tuple[int, list[tuple[str, int, str]]]]:
    """The size of each, and the stack that allocated it, innermost first."""
    return [
        (block["size"], [(frame["filename"], frame["line"], frame["name"]) for frame in block.get("frames", ())])
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == device.index
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    ]


def cell_numbers(compiler: Any) -> dict[str, int]:
    """IPython's, by the file name that it gives each cell."""
    return dict(getattr(compiler, "_filename_map", {}))


def is_compiling_now() -> bool:
    """Whether torch.compile is tracing on this thread, with fake tensors."""
    return torch._guards.CompileContext.try_get() is not None


def optimizer_steps_running() -> int:
    """How many calls of `Optimizer.step` this thread is inside."""
    count, file = 0, torch.optim.Optimizer.profile_hook_step.__code__.co_filename
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        count += frame.f_code.co_name == "wrapper" and frame.f_code.co_filename == file
        frame = frame.f_back
    return count


def backward_queue() -> Callable[[Callable[[], None]], None]:
    """The function that queues a callback for the end of the backward in progress."""
    queue: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
    return queue


def node_hooker(hook: Callable[[Any], None]) -> Callable[[Any], None]:
    """A function that makes `hook` run before an autograd node does, at a third of register_prehook's cost."""
    carrier = torch.empty(0, device="cpu")
    carrier._backward_hooks = {0: hook}
    return methodcaller("_register_hook_dict", carrier)


def is_profiling() -> bool:
    """On any thread."""
    return bool(getattr(sys.modules[_PROFILER], "_is_profiler_enabled", False) or torch.autograd._profiler_enabled())


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def collective_counter(group: Any) -> Callable[[Any], Callable[[], int]] | None:
    """A function that, given this group, gives its counter of collectives. None if it has none, as under MPI."""
    own = attrgetter("_get_sequence_number_for_group")
    # Up to 2.6, a group that was given no backend's name, or several, does not ask any of them.
    devices = sorted(group._device_types, key=lambda device: device.type == "cpu")[:1]
    candidates: list[Callable[[Any], Callable[[], int]]] = [own, lambda each: own(each._get_backend(devices[0]))]
    for counter in candidates[: 1 + len(devices)]:
        with ignoring(RuntimeError):
            counter(group)()
            return counter
    return None


def timeout_s(group: Any) -> float | None:
    for device in getattr(group, "_device_types", ()):
        timeout = getattr(getattr(group._get_backend(device), "options", None), "_timeout", None)
        if timeout is not None:
            return float(timeout.total_seconds())
    return None


def will_rebuild_buckets(ddp: Any) -> bool:
    return not ddp._has_rebuilt_buckets and (ddp.static_graph or not ddp.find_unused_parameters)


def reduces_in_python(ddp: Any) -> bool:
    """Then its forward may be compiled whole, and pass every hook by."""
    return bool(getattr(ddp, "_use_python_reducer", False))


# Each thread numbers the autograd nodes that it makes, and backward runs the highest that is ready first.
number_of_node: Callable[[Any], int] = methodcaller("_sequence_nr")


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def compiles_backward() -> bool:
    """Then hooks on nodes would be traced."""
    return bool(getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False))


def gradient_hooks(tensor: Any) -> dict[object, Any] | None:
    """Of a tensor that is no leaf. Torch calls them in the order in which they were put in."""
    return tensor._backward_hooks if tensor.grad_fn is not None else None


def jit_builtin(function: object) -> str | None:
    """The operator that TorchScript compiles a call of this function into. It knows functions by identity."""
    name: str | None = torch.jit._builtins._find_builtin(function)
    return name


def make_jit_builtin(function: object, name: str) -> None:
    torch.jit._builtins._register_builtin(function, name)


def children_of(module: Any) -> list[tuple[str, Any]]:
    """As `named_children`, which a subclass may override."""
    return [(name, each) for name, each in module._modules.items() if each is not None]


def compiled_module(module: Any) -> Any:
    """The module whose forward is compiled when this one is called, if any."""
    own = vars(module)
    if type(module).__name__ == "OptimizedModule":
        return own["_modules"].get("_orig_mod")
    return module if own.get("_compiled_call_impl") else None


def leaves_among(nodes: list[Any]) -> tuple[set[int], bool]:
    """The ids of the tensors that a graph leads to, and whether reentrant checkpointing hides a part of it."""
    opaque = any("Checkpoint" in type(node).__name__ for node in nodes)
    return {id(node.variable) for node in nodes if type(node).__name__ == "AccumulateGrad"}, opaque


def enable_flight_recorder() -> None:
    """Older torch keeps no record unless asked. Newer torch warns if it sees the variable's old name."""
    names = ("TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE")
    if not any(name in os.environ for name in names):
        os.environ[names[torch.__version__ >= "2.8"]] = "2000"


def _flight_dumps(nccl: bool, *options: bool) -> list[bytes]:
    """A pickle of each recorder that a backend may write to."""
    c10d = torch._C._distributed_c10d
    generic = getattr(c10d, "_dump_fr_trace", None)
    own = getattr(c10d, "_dump_nccl_trace", None) if nccl else generic
    dumps = [own(*options)] if own else []
    if nccl and generic:
        with ignoring(TypeError):  # from 2.15 on, "nccl" is a new backend, which the generic one records
            dumps += [generic(*options, backend=name) for name in ("nccl", "nccl2")]
    return dumps


def unfinished_collectives(backend: str) -> list[dict[str, Any]]:
    """Flight recorder entries, oldest first."""
    nccl = "nccl" in backend
    dumps = _flight_dumps(nccl, True, nccl, True)  # collectives; their frames; and active ones only
    active = [entry for dump in dumps for entry in pickle.loads(dump).get("entries", ()) if not _has_ended(entry)]
    if not (nccl and active):
        return active
    # NCCL never retires the parts of a coalesced call, but it works in order. A group's status would not tell,
    # as its number may be that of a send.
    every = (each for dump in _flight_dumps(nccl, True, False, False) for each in pickle.loads(dump).get("entries", ()))
    ended = dict(map(_numbered, filter(_has_ended, every)))
    return [entry for entry in active for series, number in [_numbered(entry)] if number > ended.get(series, -1)]


def _has_ended(entry: dict[str, Any]) -> bool:
    return bool(entry["retired"] or entry.get("state") == "completed")


def _numbered(entry: dict[str, Any]) -> tuple[tuple[str, int], int]:
    """A group's collectives are one series. Messages to different peers end in any order, so each is its own."""
    if entry.get("is_p2p"):
        return (entry["process_group"][0], entry["p2p_seq_id"]), 0
    return (entry["process_group"][0], -1), entry["collective_seq_id"]


def flight_dump(nccl: bool) -> bytes | None:
    """All of the recorder that is in use, as torch itself writes it at a timeout."""
    return max(_flight_dumps(nccl), key=lambda dump: len(pickle.loads(dump).get("entries", ())), default=None)


def ending_of(process: Any) -> tuple[int, int | None]:
    """The pid and exit code of an mp.Process, without reaping it."""
    return (0, None) if process._popen is None else (process._popen.pid, process._popen.returncode)


def spawned(context: Any) -> list[tuple[int, int | None]]:
    """The same for each process of an mp.spawn."""
    return list(map(ending_of, context.processes))


def launched(context: Any) -> list[tuple[int, int | None]]:
    """The same for torchrun's."""
    return [(handler.proc.pid, handler.proc.returncode) for handler in context.subprocess_handlers.values()]


def pass_length(iterator: Any) -> int | None:
    """Only torch's own samplers are asked. Theirs is the length of the dataset, which they ask for anyway."""
    sampler = iterator._index_sampler
    kinds = {type(each) for each in (sampler, getattr(sampler, "sampler", sampler))}
    known = all(kind.__module__.startswith("torch.utils.data.") and hasattr(kind, "__len__") for kind in kinds)
    with ignoring(TypeError), unobserved():  # the dataset may have none
        return len(sampler) if known else None
    return None


def position(state: dict[str, Any]) -> int:
    """The batches that an iterator has given, from its `__dict__`."""
    return int(state.get("_num_yielded", 0))


def dataset_of(state: dict[str, Any]) -> object:
    return state.get("_dataset")


def describe_iterator(iterator: Any) -> dict[str, Any]:
    sampler = iterator._index_sampler
    return {
        "dataset": type(iterator._dataset).__name__,
        "sampler": type(getattr(sampler, "sampler", sampler)).__name__,
        "iterable": isinstance(iterator._dataset, torch.utils.data.IterableDataset),
        "num_workers": int(iterator._num_workers),
        "batch_size": size if isinstance(size := getattr(sampler, "batch_size", None), int) else None,
    }


def sampler_of(iterator: Any) -> Any:
    return getattr(iterator._index_sampler, "sampler", iterator._index_sampler)


batches_yielded: Callable[[Any], int] = attrgetter("_num_yielded")


def owing_worker(state: dict[str, Any]) -> int:
    """The worker whose batch an iterator needs next, given the iterator's `__dict__`; -1 if any will do."""
    tasks = state.get("_task_info")
    if not tasks or not state.get("_in_order", True):
        return -1
    task = tasks.get(state["_rcvd_idx"])
    return task[0] if task else -1


def worker_queues(state: dict[str, Any]) -> list[list[int]]:
    """For each live worker: id, pid, and its batches outstanding, parked and not yet begun."""
    if state.get("_shutdown", True):
        return []
    rows = [[number, worker.pid, 0, 0, 0] for number, worker in enumerate(state.get("_workers", ()))]
    for task in state.get("_task_info", {}).copy().values():  # the training thread may be changing it
        rows[task[0]][2 if len(task) == 1 else 3] += 1
    for row, queue in zip(rows, state.get("_index_queues", ()), strict=False):
        row[4] = queue.qsize()
    return rows


def signalled_workers(iterator: Any) -> list[tuple[int, int]]:
    """The pid of each worker that a signal has ended, and that signal."""
    return [(each.pid, -each.exitcode) for each in getattr(iterator, "_workers", ()) if (each.exitcode or 0) < 0]
