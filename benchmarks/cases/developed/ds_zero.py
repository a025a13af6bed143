"""Right answer: slow-compute/one-rank, rank 1, at M.forward's sleep; 80 optimizer steps of 2 micro-batches. argv[1] is
the ZeRO stage.
Kind: compute
Ranks: 1
"""

import sys
import time

import deepspeed
import deepspeed.comm.torch
import torch
import torch.distributed as dist
from deepspeed.ops import __compatible_ops__ as ops

ops["deepspeed_shm_comm"] = False
deepspeed.comm.torch.build_shm_op = lambda: None  # skip a JIT build
deepspeed.init_distributed("gloo")
r = dist.get_rank()


class M(torch.nn.Module):
    def __init__(s):
        super().__init__()
        s.a = torch.nn.Linear(16, 16)
        s.b = torch.nn.Linear(16, 1)

    def forward(s, x):
        time.sleep(0.05 if r == 1 else 0.015)  # culprit
        return s.b(s.a(x)).pow(2).mean()


m = M()
e, _, dl, _ = deepspeed.initialize(
    model=m,
    optimizer=torch.optim.AdamW(m.parameters()),
    training_data=list(torch.randn(2 * 4 * 160, 16)),
    config={
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": int(sys.argv[1]) if sys.argv[1:] else 2,
            "reduce_bucket_size": 10000,
            "allgather_bucket_size": 10000,
        },
    },
)
for x in dl:
    e.backward(e(x))
    e.step()
