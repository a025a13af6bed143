"""CUDA and NCCL for a CPU build of torch, put in below `torch.cuda`, whose own Python code runs on top.

Work is queued and passed later, by the wall clock, so the host runs ahead. Whatever real CUDA would punish
raises, and is written to the file `violations`. Import this before torch. Like many jobs, this one never sets
its current device, and CUDA numbers the GPUs the other way round from NVML.
"""

import json
import mmap
import os
import queue
import sys
import threading
import time
import types

from stand_in_driver import uuid_of

GPUS = 4
MAX_LEAD_S = 0.5  # beyond this the launch queue is full, and the host blocks
TRANSFER_S = 0.002
_MAX_COLLECTIVES = 20_000
_arrivals = memoryview(mmap.mmap(-1, 8 * GPUS * _MAX_COLLECTIVES)).cast("d")  # shared with forked ranks
_local = threading.local()
state = types.SimpleNamespace(pid=None, device=0, rank=0, world=1, capture=None, streams=[], collectives=[], events=0)


def _require(condition, violation):
    if not condition:
        with open("violations", "a") as file:
            print(violation, file=file)
        raise RuntimeError(f"CUDA error: {violation}")


def _in_owner(call):
    _require(os.getpid() == state.pid, f"{call} in a forked child")


def _on_current_device(call):
    _require(getattr(_local, "device", 0) == state.device, f"{call} made a context on another GPU")


class _Queue:
    """One stream. Its thread works out when each entry is passed, which only a wait can hold up."""

    def __init__(self, device):
        self.device, self.at, self.busy_s, self.waited_s = device, 0.0, 0.0, 0.0
        self._entries = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            issued, entry = self._entries.get()
            self.at = max(self.at, issued)
            entry()

    def put(self, entry):
        self._entries.put((time.monotonic(), entry))

    def kernel(self, seconds):
        def run():
            self.at += seconds
            self.busy_s += seconds

        self.put(run)

    def stamp(self):
        stamp = _Stamp()
        self.put(lambda: stamp.set_to(self.at))
        return stamp

    def wait(self, stamp):
        self.put(lambda: stamp.wait() and self._stall_until(stamp.at))

    def collective(self):
        seq = len(state.collectives) + 1
        slots = range(seq * GPUS, seq * GPUS + state.world)

        def run():
            _arrivals[slots[state.rank]] = self.at
            while not all(_arrivals[slot] for slot in slots):
                time.sleep(0.002)
            self._stall_until(max(_arrivals[slot] for slot in slots) + TRANSFER_S)

        self.put(run)
        state.collectives.append(self.stamp())
        return state.collectives[-1]

    def _stall_until(self, at):
        self.waited_s += max(0.0, at - self.at)
        self.at = max(self.at, at)


class _Stamp(threading.Event):
    def set_to(self, at):
        self.at = at
        self.set()

    def passed(self):
        return self.is_set() and self.at <= time.monotonic()

    def block(self, lead_s=0.0):
        self.wait()
        time.sleep(max(0.0, self.at - lead_s - time.monotonic()))


def stream():
    return state.streams[getattr(_local, "stream", 0)]


def launch(seconds):
    if state.capture is not None:
        state.capture.seconds += seconds
        return
    stream().kernel(seconds)
    time.sleep(max(0.0, stream().at - time.monotonic() - MAX_LEAD_S))


def drain():
    """What `.item()` does."""
    stream().stamp().block()


class _EventBase:
    def __new__(cls, enable_timing=False, **options):
        self = object.__new__(cls)
        self.timing, self.stamp = enable_timing, None
        state.events += 1
        return self

    def record(self, stream):
        _in_owner("record")
        _require(state.capture is None, "record during capture")
        self.stamp = state.streams[stream.stream_id].stamp()

    def wait(self, stream):
        state.streams[stream.stream_id].wait(self.stamp)

    def query(self):
        _in_owner("query")
        _require(state.capture is None, "query during capture")
        _require(threading.current_thread() is threading.main_thread(), "query from another thread")
        return self.stamp is None or self.stamp.passed()

    def elapsed_time(self, end):
        _require(self.timing and end.timing and self.stamp and end.stamp, "elapsed_time of untimed events")
        _require(self.query() and end.query(), "elapsed_time of unfinished events")
        return 1000 * (end.stamp.at - self.stamp.at)

    def synchronize(self):
        _require(False, "Event.synchronize")

    def __del__(self):
        if self.stamp is not None and os.getpid() != state.pid:
            _in_owner("destroying an event")


class _StreamBase:
    def __new__(cls, stream_id=None, **options):
        self = object.__new__(cls)
        if stream_id is None:
            stream_id = len(state.streams)
            state.streams.append(_Queue(state.device))
        self.stream_id = self.cuda_stream = stream_id
        self.device = state.device
        return self

    def __eq__(self, other):
        return self.stream_id == other.stream_id

    def synchronize(self):
        _require(False, "Stream.synchronize")


class _GraphBase:
    def __new__(cls, *options):
        return object.__new__(cls)

    def capture_begin(self, **options):
        self.seconds, state.capture = 0.0, self

    def capture_end(self):
        state.capture = None

    def replay(self):
        launch(self.seconds)


class on_stream:
    def __init__(self, stream):
        self._id = stream.stream_id

    def __enter__(self):
        _local.stream = self._id

    def __exit__(self, *error):
        _local.stream = 0


def _exchange_device(index):
    before, _local.device = getattr(_local, "device", 0), index
    return before


def _current_device():
    _on_current_device("current_device")
    return state.device


def _current_stream(index):
    _require(index == state.device, "current_stream of another GPU")
    return getattr(_local, "stream", 0), index, 1


def _synchronize():
    """Only torch.profiler may, as it stops."""
    _on_current_device("synchronize")
    frame = sys._getframe(2)
    _require("profiler" in frame.f_code.co_filename, f"synchronize in {frame.f_code.co_filename}")
    drain()


def _dump_nccl_trace_json(with_collectives, only_active):
    _on_current_device("the flight recorder's dump")
    _require(state.capture is None, "dump during capture")
    open(f"nccl-dump-{state.rank}", "w").close()
    entries = [
        {
            "process_group": ["0", "default_pg"], "pg_id": 0, "collective_seq_id": seq, "is_p2p": False,
            "profiling_name": "nccl:all_reduce", "state": "scheduled", "retired": False,
        }
        for seq, stamp in enumerate(list(state.collectives), 1)
        if not stamp.passed()
    ]  # fmt: skip
    status = {"0": {"last_completed_collective": str(len(state.collectives) - len(entries))}}
    return json.dumps({"pg_status": status, **({"entries": entries} if entries else {})}).encode()


class _BeforeTheProbe:
    """The probe wraps ProcessGroup's methods once torch is imported, so NCCL's must be there by then."""

    @staticmethod
    def find_spec(name, *arguments):
        if name == "torch.distributed.distributed_c10d":
            group = sys.modules["torch._C._distributed_c10d"].ProcessGroup

            def allreduce(self, tensors, options):
                stream().collective()  # and no Work, as NCCL gives none for a call that is not asynchronous

            group.allreduce = allreduce
            group._get_sequence_number_for_group = lambda self: len(state.collectives)


sys.meta_path.insert(0, _BeforeTheProbe)
import torch  # noqa: E402


class _DeviceThreadEngine:
    """On CUDA, backward and its final callbacks run on a thread of autograd's."""

    def __init__(self, engine):
        self._engine, self._calls = engine, queue.SimpleQueue()
        self.queue_callback = engine.queue_callback
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        _local.device = state.device
        while True:
            args, kwargs, results = self._calls.get()
            results.put(self._engine.run_backward(*args, **kwargs))

    def run_backward(self, *args, **kwargs):
        results = queue.SimpleQueue()
        self._calls.put((args, kwargs, results))
        return results.get()


class _OnDevice(torch.nn.Parameter):
    is_cuda = True
    device = property(lambda self: torch.device("cuda", state.device))


def to_device(model):
    for parameter in model.parameters():
        parameter.__class__ = _OnDevice
    return model


def use_nccl(ddp):
    """As the reducer does: buckets go to NCCL's stream, and the training stream waits for them after backward."""
    nccl = _Queue(state.device)

    def reduce(_, bucket):
        nccl.wait(stream().stamp())
        done = nccl.collective()
        torch.autograd.Variable._execution_engine.queue_callback(lambda: stream().wait(done))
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    ddp.register_comm_hook(None, reduce)


def initialise(device, rank=0, world=1):
    vars(state).update(pid=os.getpid(), device=device, rank=rank, world=world, streams=[_Queue(device)])
    native, cuda = torch._C, torch.cuda
    bases = {native._CudaEventBase: _EventBase, native._CudaStreamBase: _StreamBase, native._CUDAGraph: _GraphBase}
    for base, simulated in bases.items():
        base.__init__ = lambda *args, **kwargs: None
        for name, member in vars(simulated).items():
            if callable(member) and name != "__hash__":
                setattr(base, name, member)
    torch.backends.cuda.is_built = lambda: True
    cuda._initialized = True
    cuda._is_in_bad_fork = lambda: os.getpid() != state.pid
    cuda.device_count = lambda: GPUS
    cuda._exchange_device = cuda._maybe_exchange_device = _exchange_device
    cuda._get_device_properties = lambda index: types.SimpleNamespace(uuid=uuid_of(GPUS - 1 - index))
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: state.capture is not None
    native._cuda_getDevice = _current_device
    native._cuda_getCurrentStream = _current_stream
    native._cuda_synchronize = _synchronize
    native._cuda_memoryStats = lambda index: {
        name: {"all": {"current": mb << 20}} for name, mb in (("allocated_bytes", 20_000), ("reserved_bytes", 30_000))
    }
    native._distributed_c10d._dump_nccl_trace_json = _dump_nccl_trace_json
    torch.autograd.Variable._execution_engine = _DeviceThreadEngine(torch.autograd.Variable._execution_engine)
