"""Under torchrun, rank 1 fails after 12 steps of the first attempt, and the second attempt makes 7."""

import os
import sys

import torch
import torch.distributed as dist

attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=int(os.environ["RANK"]), world_size=2)
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.utils.data.DataLoader(torch.randn(12 if attempt == "0" else 7, 4) + dist.get_rank()):
    model(batch).sum().backward()
    optimizer.step()
dist.barrier()
rank = dist.get_rank()
dist.destroy_process_group()
if attempt == "0" and rank == 1:
    sys.exit(5)
