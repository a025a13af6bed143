"""Symptom: A sequential recommender spends about as long between epochs as inside them.
Right answer: Rank 0 evaluates one user per forward pass after each epoch while rank 1 waits.
Scoring the users in batches shortens the evaluation.
Kind: pause
Ranks: 0
Source: https://github.com/pmixer/TiSASRec.pytorch/issues/7
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

ITEMS = 500


class NextItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(ITEMS, 16)

    def forward(self, history):
        time.sleep(0.03 if self.training else 0.008)
        return self.items(history).mean(1) @ self.items.weight.T


@torch.no_grad()
def hit_rate(net, users):
    hits = 0
    for seq in users:  # culprit
        scores = net(seq[None, :-1])[0]  # culprit
        hits += int(seq[-1] in scores.topk(10).indices)
    return hits / len(users)


dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
train, held_out = torch.randint(ITEMS, (1280, 21)), torch.randint(ITEMS, (150, 21))
model = DDP(NextItem())
opt = torch.optim.Adam(model.parameters())
for epoch in range(5):
    model.train()
    for ids in torch.randperm(len(train)).split(32):
        loss = nn.functional.cross_entropy(model(train[ids, :-1]), train[ids, -1])
        opt.zero_grad()
        loss.backward()
        opt.step()
    if rank == 0:
        model.eval()
        print(f"epoch {epoch} HR@10 {hit_rate(model.module, held_out):.3f}")  # culprit
    dist.barrier()
dist.destroy_process_group()
