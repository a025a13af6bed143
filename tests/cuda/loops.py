"""Loops that are unlike planted.py's. Run it on 2 ranks. Usage: loops.py SCENARIO"""

import ctypes
import os
import sys
import time
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from gpu_time import keep_busy, take_gpu
from torch import nn

RANK = int(os.environ["RANK"])
PEER = 1 - RANK


class Net(nn.Linear):
    def __init__(self, step_ms=30):
        super().__init__(64, 64, device="cuda")
        self.step_ms = step_ms

    def forward(self, inputs):
        keep_busy(self.step_ms)
        return super().forward(inputs)


def steps(model, count):
    """Yields each step's number, from 1, and its loss."""
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=0.1), torch.zeros(8, 64, device="cuda")
    for number in range(1, count + 1):
        optimizer.zero_grad()
        loss = model(inputs).sum()
        loss.backward()
        optimizer.step()
        yield number, loss.detach()


def replicated():
    return nn.parallel.DistributedDataParallel(Net(), [RANK])


def both_receive():
    """The ranks swap a tensor after each step, until rank 0 too begins by receiving."""
    for number, loss in steps(Net(), 1000):
        if RANK == 0 and number < 20:
            dist.send(loss, PEER)
        dist.recv(loss, PEER)  # the receive
        if RANK == 1:
            dist.send(loss, PEER)
        loss.item()


def batch_unanswered():
    """The swap is one batch, and rank 1 freezes before the 20th."""
    for number, loss in steps(Net(), 1000):
        if RANK == 1 and number == 20:
            time.sleep(3600)  # never answers
        swap = [dist.P2POp(dist.isend, loss, PEER), dist.P2POp(dist.irecv, torch.empty_like(loss), PEER)]
        for work in dist.batch_isend_irecv(swap):
            work.wait()
        loss.item()


def late_then_save():
    """Healthy enough: rank 0 waits 4 s for its peer, and then saves while the peer waits for it."""
    for number, loss in steps(replicated(), 60):
        loss.item()
        if number == 20 and RANK == 1:
            time.sleep(4)
        if number == 21 and RANK == 0:
            for _ in range(40):
                time.sleep(0.2 * bool(Path("checkpoint").write_bytes(bytes(1 << 20))))  # the save


def slow_to_compile_backward():
    """Healthy: the backward graph is compiled when it is first run, on autograd's thread."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def compiler(seconds):
        return lambda graph, inputs: (time.sleep(seconds), make_boxed_func(graph.forward))[1]

    backend = aot_autograd(fw_compiler=compiler(0), bw_compiler=compiler(8 * RANK))
    model = nn.Sequential(Net(), torch.compile(nn.Linear(64, 64, device="cuda"), backend=backend))
    for _, loss in steps(nn.parallel.DistributedDataParallel(model, [RANK]), 20):
        loss.item()


def optimizers_in_backward():
    """25 steps, each made by one optimizer for each parameter, on autograd's thread."""
    model = Net()
    optimizers = {each: torch.optim.SGD([each], lr=0.1) for each in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(25):
        model(torch.zeros(8, 64, device="cuda")).sum().backward()
        model(torch.zeros(8, 64, device="cuda"))  # a second call, so that calls cannot stand in for steps


def frozen_beside_a_graph():
    """The collective is inside a graph, where no hook and no recorder sees it. Rank 1 freezes."""
    model, graph = Net(), torch.cuda.CUDAGraph()
    for _, loss in steps(model, 4):
        dist.all_reduce(loss)
    with torch.cuda.graph(graph):
        keep_busy(30)
        dist.all_reduce(loss)
    for number in range(1000):
        if RANK == 1 and number == 20:
            time.sleep(3600)  # beside the graph
        graph.replay()
        loss.item()


def stall_holding_the_gil():
    """With its host 30 steps ahead, rank 1 spends 3 s in a call that lets no other thread run."""
    for number, _ in steps(replicated(), 90):
        if RANK == 1 and number == 50:
            ctypes.PyDLL(None).sleep(3)  # holds the GIL


def captures_in_native_code():
    """An extension captures a graph for 2 s, past all of torch's Python. A query from any thread would spoil it."""
    runtime, stream, graph = ctypes.CDLL(None), torch.cuda.Stream(), ctypes.c_void_p()
    for number, _ in steps(Net(300), 8):
        if number == 6:
            assert runtime.cudaStreamBeginCapture(ctypes.c_void_p(stream.cuda_stream), 0) == 0
            time.sleep(2)
            assert runtime.cudaStreamEndCapture(ctypes.c_void_p(stream.cuda_stream), ctypes.byref(graph)) == 0


def events_of_a_side_stream():
    """As FSDP does, it drops an event for each collective. A weak reference to one dangles in 2.10 to 2.12."""
    side = torch.cuda.Stream()
    for _, loss in steps(Net(1), 300):
        with torch.cuda.stream(side):
            dist.all_reduce(loss)
        event = side.record_event()
        assert weakref.getweakrefcount(event) + weakref.getweakrefcount(side) == 0
        torch.cuda.current_stream().wait_event(event)


def functional_collective_unanswered():
    """A collective that passes no hook of the probe's. Rank 1 freezes."""
    from torch.distributed._functional_collectives import all_reduce

    for number, loss in steps(Net(), 1000):
        if RANK == 1 and number == 20:
            time.sleep(3600)  # before the functional collective
        all_reduce(loss, "sum", dist.group.WORLD).item()


def gathers_alone():
    """After 20 steps of FSDP2, rank 0 alone gathers the weights, with functional collectives. All then meet."""
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Net())
    for number, _ in steps(model, 1000):
        if number == 20:
            if RANK == 0:
                model.weight.full_tensor().cpu()  # the lone gather
            dist.barrier()


if __name__ == "__main__":
    take_gpu(RANK)
    dist.init_process_group("nccl")
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
    dist.destroy_process_group()
