"""Symptom: memory climbs through the epoch although nothing is kept. Each worker's RSS stays flat.
Right answer: the workers of every rank copy the pages of a big Python list as they touch its reference counts.
Kind: memory
Ranks: 0 1
Source: https://github.com/referit3d/referit3d/issues/5
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset
from toy import Net, update


class Annotations(Dataset):
    """400 MB of small objects, of which each sample reads twenty."""

    def __init__(self):
        self.records = [bytes([n % 251]) * 2000 for n in range(200_000)]

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        size = sum(len(record) for record in self.records[index * 20 : index * 20 + 20])  # culprit
        return torch.randn(16) * (size > 0)


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    loader = DataLoader(
        Annotations(), batch_size=16, shuffle=True, num_workers=2, generator=torch.Generator().manual_seed(rank)
    )
    for step, x in enumerate(loader):
        update(optimizer, model(x).square().mean())
        if step == 420:
            break
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
