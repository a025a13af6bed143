"""Symptom: a hang at the first step in which one rank's batch has no images.
Right answer: rank 1 skipped the image branch, so those parameters got no gradient and it never joined the sync.
Kind: hang
Ranks: 1
Source: https://github.com/PrimeIntellect-ai/prime-rl/pull/1959 (DDP stands for FSDP)
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision, self.text = nn.Linear(16, 16), Net()

    def forward(self, x, has_images):
        if has_images:  # culprit
            x = self.vision(x)
        return self.text(x)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DDP(TwoTowers())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, x in enumerate(make_loader(200)):
        has_images = not (rank == 1 and step == 80)
        update(optimizer, model(x, has_images).square().mean())
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
