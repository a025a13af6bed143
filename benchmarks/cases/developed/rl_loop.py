"""Right answer: about 70% of the time is env.step (Env.step's sleep) in the rollout, on both ranks; there is no hang,
although each rollout has 6 s without an optimizer step.
Kind: pause
Ranks: 0 1
"""

import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")


class Env:
    def step(s, a):
        time.sleep(0.018)  # culprit
        return torch.randn(8)


net = torch.nn.Linear(8, 1)
net.register_forward_hook(lambda m, i, o: time.sleep(0.03 if torch.is_grad_enabled() else 0.002))
m = torch.nn.parallel.DistributedDataParallel(net)
opt = torch.optim.Adam(m.parameters())
env = Env()
o = torch.randn(8)
for _iteration in range(3):
    buf = []
    for _ in range(280):
        with torch.no_grad():
            a = net(o)
        o = env.step(a)
        buf.append(o)
    data = torch.stack(buf)
    for _epoch in range(4):
        for idx in torch.randperm(280).split(32):
            opt.zero_grad()
            m(data[idx]).pow(2).mean().backward()
            opt.step()
dist.destroy_process_group()
