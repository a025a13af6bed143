"""Symptom: the job dies of a collective timeout on rank 1, at a checkpoint.
Right answer: rank 0 was still writing its checkpoint to slow storage. Rank 1 is only the victim.
Kind: crash
Ranks: 0
Source: https://github.com/ByteDance-Seed/VeOmni/pull/1164
"""

import datetime
import tempfile
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


class SlowMount:
    def __init__(self, file):
        self.file = file

    def write(self, data):
        time.sleep(0.1)  # culprit
        return self.file.write(data)

    def flush(self):
        pass


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=8))
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, x in enumerate(make_loader(200)):
        update(optimizer, model(x).square().mean())
        if step == 80 and dist.get_rank() == 0:
            with tempfile.TemporaryFile(buffering=0) as file:
                torch.save([torch.randn(1000) for _ in range(100)], SlowMount(file))  # culprit
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
