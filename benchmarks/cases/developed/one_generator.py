"""Right answer: each worker has a copy of the transform's generator, so all add the same noise.
Kind: wrong-data
Ranks: 0 1
"""

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset
from toy import Net, update


class Noise:
    def __init__(self):
        self.rng = np.random.default_rng(dist.get_rank())

    def __call__(self, row):
        return row + float(self.rng.normal())  # culprit


class Rows(Dataset):
    def __init__(self):
        self.rows, self.transforms = torch.randn(1600, 16) + dist.get_rank(), [Noise()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.transforms[0](self.rows[index])


dist.init_process_group("gloo")
rank = dist.get_rank()
model = DDP(Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for x in DataLoader(Rows(), batch_size=8, num_workers=2):
    update(optimizer, model(x).square().mean())
dist.destroy_process_group()
