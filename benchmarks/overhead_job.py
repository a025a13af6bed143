"""One DDP rank with a tiny model, pinned to one core, that times its own steps. Run by overhead.py."""

import argparse
import contextlib
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WARM_UP_STEPS = 300
PROFILER_CYCLE_STEPS = 100
MEMORY_READINGS = 10

StepContext = Callable[[], contextlib.AbstractContextManager[object]]


@contextlib.contextmanager
def watched(tool: str, model: nn.Module) -> Iterator[StepContext]:
    """What each tool asks of the script. ddptop asks nothing."""
    if tool == "traceml":
        import traceml_ai

        traceml_ai.init(mode="auto")
        yield lambda: traceml_ai.trace_step(model)
    elif tool == "profiler":
        with (
            tempfile.TemporaryDirectory() as folder,
            torch.profiler.profile(
                schedule=torch.profiler.schedule(wait=0, warmup=0, active=PROFILER_CYCLE_STEPS),
                on_trace_ready=lambda profiler: profiler.export_chrome_trace(f"{folder}/trace.json"),
            ) as profiler,
        ):
            yield lambda: contextlib.nullcontext(profiler.step())
    else:
        yield contextlib.nullcontext


def pin() -> None:
    """Every thread, so that a tool's own threads take their time from the job."""
    core = max(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), {core})


def resident_mb(own: np.ndarray) -> float:
    """Less files' pages, which the kernel drops at will, and the job's own table of times."""
    lines = Path("/proc/self/status").read_text().splitlines()
    sizes_kb = [int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:"))]
    return (1024 * sum(sizes_kb) - own.nbytes) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("tool")
    parser.add_argument("steps", type=int)
    parser.add_argument("result", type=Path)
    options = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    criterion, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), lr=1e-3)
    loader = DataLoader(TensorDataset(torch.randn(8000, 32), torch.randint(10, (8000,))), batch_size=8)
    warm_up = min(WARM_UP_STEPS, options.steps)
    ends_ns = np.full(warm_up + options.steps, -1)  # filled, so that its pages count from the start
    memory_mb, step = [], 0

    with watched(options.tool, model) as step_context:
        pin()
        while step < len(ends_ns):
            for inputs, labels in loader:
                with step_context():
                    optimizer.zero_grad()
                    criterion(model(inputs), labels).backward()
                    optimizer.step()
                ends_ns[step] = time.monotonic_ns()
                step += 1
                if step == len(ends_ns):
                    break
                if options.steps > 50_000 and step % (options.steps // MEMORY_READINGS) == 0:
                    memory_mb.append(resident_mb(ends_ns))
        memory_mb = memory_mb or [resident_mb(ends_ns)]

    steps_us = np.diff(ends_ns[warm_up - 1 :]) / 1000
    result = {
        "first_step_ns": int(ends_ns[0]),
        "low_us": np.percentile(steps_us, 1),
        "mean_us": steps_us.mean(),
        "worst_us": steps_us.max(),
        "memory_mb": memory_mb,
    }
    options.result.write_text(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
