"""Right answer: rank 0 evaluates alone under no_grad in evaluate(); no rank is slow
and no hardware is at fault.
Kind: pause
Ranks: 0
"""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")


class M(torch.nn.Linear):
    def forward(s, x):
        time.sleep(0.03)
        return super().forward(x)


net = M(8, 1)
m = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.SGD(m.parameters(), 0.01)


@torch.no_grad()
def evaluate():
    net.eval()
    for _ in range(40):
        net(torch.randn(8, 8))  # culprit
    net.train()


for step in range(160):
    if step % 30 == 0 and dist.get_rank() == 0:
        evaluate()
    opt.zero_grad()
    m(torch.randn(8, 8)).pow(2).mean().backward()
    opt.step()
dist.destroy_process_group()
