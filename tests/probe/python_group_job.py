"""A backend that is written in Python, with a `Work` of its own. It prints what each call came to."""

import torch
import torch.distributed as dist


class Done(dist.Work):
    def wait(self, timeout=None):
        return True


class Group(dist.ProcessGroup):
    def getBackendName(self):
        return "python"

    def allreduce(self, tensors, options=None):
        return super().allreduce(tensors, options)

    def allgather(self, outputs, tensors, options=None):
        outputs[0][0].copy_(tensors[0])
        return Done()


dist.Backend.register_backend("python", lambda store, rank, size, timeout: Group(rank, size), devices=["cpu"])
dist.init_process_group("python", store=dist.HashStore(), rank=0, world_size=1)
tensor = torch.nn.ReLU()(torch.ones(1))
calls = (
    lambda: dist.broadcast(tensor, 0),
    lambda: dist.all_reduce(tensor),
    lambda: dist.all_gather([torch.zeros(1)], tensor),
    lambda: dist.ProcessGroup.barrier(dist.group.WORLD),
)
for call in calls:
    try:
        print(call())
    except RuntimeError as error:
        print(type(error).__name__, str(error).partition("\n")[0])
