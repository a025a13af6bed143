"""Right answer: slow-input on rank 1, at DS.__getitem__'s sleep, in its 2 workers; the home-made prefetch thread only
relays batches.
Kind: input
Ranks: 1
"""

import queue
import threading
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

dist.init_process_group("gloo")
r = dist.get_rank()


class DS(Dataset):
    def __len__(s):
        return 2 * 8 * 110

    def __getitem__(s, i):
        time.sleep(0.025 if r == 1 else 0.001)  # culprit
        return torch.randn(8)


def prefetch(loader):
    q = queue.Queue(4)

    def fill():
        for b in loader:
            q.put(b)
        q.put(None)

    threading.Thread(target=fill, daemon=True).start()
    while (b := q.get()) is not None:
        yield b


net = torch.nn.Linear(8, 1)
net.register_forward_hook(lambda *a: time.sleep(0.03))
m = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(m.parameters(), 0.01)
ds = DS()
for x in prefetch(DataLoader(ds, 8, sampler=DistributedSampler(ds), num_workers=2)):
    opt.zero_grad()
    m(x).pow(2).mean().backward()
    opt.step()
dist.destroy_process_group()
