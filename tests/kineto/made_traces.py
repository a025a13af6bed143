"""Small traces with known figures, in Kineto's format."""

import itertools
import json

from ddptop.wire import codes

EPOCH_US = 1_700_000_000_000_000
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
_correlations = itertools.count(1)


def host(name, ts, dur, cat="cpu_op", tid=1, **args):
    return dict(ph="X", cat=cat, name=name, pid=9, tid=tid, ts=EPOCH_US + ts, dur=dur, args=args)  # noqa: C408


def note(name, ts, dur, **more):
    return host(name, ts, dur, "user_annotation", **more)


def kernel(name, ts, dur, launched=None, device=0, cat="kernel", **args):
    """The GPU event, and the call that launched it."""
    correlation = next(_correlations)
    return [
        host(
            "cudaLaunchKernel",
            ts if launched is None else launched,
            1,
            "cuda_runtime",
            correlation=correlation,
        ),
        host(name, ts, dur, cat, tid=7, device=device, correlation=correlation, **args),
    ]


def all_reduce(ts, dur, group="0", **more):
    args = {"Collective name": "allreduce", "In msg nelems": 250_000, "dtype": "Float"}
    return kernel("ncclDevKernel_Generic", ts, dur, **args, **{"Process Group Name": group}, **more)


def step(number, ts, arrives=600):
    """1,000 µs: 200 in the loader, compute, an all-reduce until 900, then the optimizer."""
    return [
        note(f"ProfilerStep#{number}", ts, 1000),
        note(LOADER, ts, 200),
        host("aten::mm", ts + 200, 50),
        *kernel("gemm", ts + 200, arrives - 200),
        *all_reduce(ts + arrives, 900 - arrives),
        note("Optimizer.step#SGD.step", ts + 900, 100),
        *kernel("sgd", ts + 900, 100),
    ]


def write(path, events, rank=None, world_size=None, **header):
    if rank is not None:
        header.setdefault("distributedInfo", {"backend": "nccl", "rank": rank, "world_size": world_size})
    path.write_text(json.dumps({"schemaVersion": 1, "deviceProperties": [], **header, "traceEvents": events}))
    return path


def spans_of(ticks, rank):
    return [span for tick in ticks for each in tick.ranks if each.rank == rank for span in each.spans]


def phase_totals(ticks, rank):
    totals = [0] * codes.PHASES
    for span in spans_of(ticks, rank):
        for phase, us in enumerate(span.us):
            totals[phase] += us
    return totals


def blocked_us(span):
    return span.us[codes.BLOCKED] if len(span.us) > codes.BLOCKED else 0
