"""Each of 60 steps copies 512 MB from pageable memory, and computes for 30 ms."""

import torch
from gpu_time import keep_busy, take_gpu

take_gpu(0)
model, fields = torch.nn.Linear(1, 1).cuda(), torch.empty(1 << 27, 1)
model.register_forward_hook(lambda *_: keep_busy(30))
optimizer = torch.optim.SGD(model.parameters(), 0)


def next_batch():
    return fields.to("cuda", non_blocking=True)  # the copy


for _ in range(60):
    batch = next_batch()
    model(batch[:1]).sum().backward()
    optimizer.step()
torch.cuda.synchronize()
