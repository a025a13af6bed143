"""Right answer: slow input on rank 1, in decode(), run by torchdata.nodes' ParallelMapper threads.
Kind: input
Ranks: 1
"""

import time

import torch
import torch.distributed as dist
import torchdata.nodes as tn

dist.init_process_group("gloo")
r = dist.get_rank()


def decode(i):
    time.sleep(0.025 if r == 1 else 0.001)  # culprit
    return torch.randn(8)


node = tn.Batcher(tn.ParallelMapper(tn.IterableWrapper(range(8 * 100)), decode, num_workers=2, method="thread"), 8)
net = torch.nn.Linear(8, 1)
net.register_forward_hook(lambda *a: time.sleep(0.03))
m = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(m.parameters(), 0.01)
for b in tn.Loader(tn.Prefetcher(node, 2)):
    opt.zero_grad()
    m(torch.stack(b)).pow(2).mean().backward()
    opt.step()
dist.destroy_process_group()
