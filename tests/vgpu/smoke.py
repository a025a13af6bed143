"""Checks the stand-in itself, on one process with two devices. It needs no ddptop."""

import os
import time

import torch
from torch import nn

MS = torch.cuda.get_device_properties(0).clock_rate  # cycles


def lasts(start, end, ms):
    """The stand-in is exact. A real GPU's clock varies."""
    return abs(start.elapsed_time(end) - ms) < (0.1 if "VGPU_DIR" in os.environ else 0.3 * ms)


def check_copies():
    data = torch.arange(1000)
    assert torch.equal(data.cuda(0).clone().cuda(1).cpu(), data)
    assert torch.full((), 2.5, device="cuda").item() == 2.5
    assert data.pin_memory().is_pinned() and not data.is_pinned()


def check_training():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 10)).cuda()
    for optimizer in (torch.optim.Adam(model.parameters()), torch.optim.AdamW(model.parameters(), fused=True)):
        labels = torch.zeros(4, dtype=torch.long, device="cuda")
        nn.functional.cross_entropy(model(torch.randn(4, 3, 8, 8, device="cuda")), labels).backward()
        optimizer.step()
    nn.DataParallel(model)(torch.randn(4, 3, 8, 8, device="cuda")).sum().backward()


def check_the_device_runs_behind():
    start, end, side = torch.cuda.Event(True), torch.cuda.Event(True), torch.cuda.Stream()
    torch.cuda._sleep(100 * MS)
    began = time.monotonic()
    start.record()
    torch.cuda._sleep(200 * MS)
    side.wait_stream(torch.cuda.current_stream())
    end.record(side)
    assert not end.query()
    end.synchronize()
    assert time.monotonic() - began > 0.2 and lasts(start, end, 200)


def check_the_queue_fills():
    began = time.monotonic()
    torch.cuda._sleep(300 * MS)
    for _ in range(1100):
        torch.cuda._sleep(1)
    assert time.monotonic() - began >= 0.3


def check_graphs():
    graph, start, end = torch.cuda.CUDAGraph(), torch.cuda.Event(True), torch.cuda.Event(True)
    with torch.cuda.graph(graph):
        torch.cuda._sleep(50 * MS)
    torch.cuda._sleep(300 * MS)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    assert lasts(start, end, 50)


def check_the_profiler_gets_kernels_and_copies():
    for _ in range(2):
        with torch.profiler.profile() as profiler:
            torch.cuda._sleep(20 * MS)
            torch.ones(8).cuda()
        events = [each for each in profiler.events() if each.device_type.name == "CUDA"]
        (kernel,) = [each for each in events if "spin_kernel" in each.name]
        assert 14_000 < kernel.device_time < 26_000 and any("HtoD" in each.name for each in events)


def check_a_forked_child_is_refused():
    event = torch.cuda.Event()
    event.record()
    if not (child := os.fork()):
        try:
            event.query()
        except RuntimeError as error:
            os._exit("initialization error" not in str(error))
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def check_a_query_breaks_a_capture():
    event = torch.cuda.Event()
    event.record()
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            event.query()
    except RuntimeError as error:
        assert "capture" in str(error)
    else:
        raise AssertionError("the capture survived")


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print("ok", name, flush=True)
