"""Symptom: every step is several times slower than it should be.
Right answer: autograd's anomaly mode was left on, on all ranks. The last few steps run without it, to compare.
Kind: debug
Ranks: 0 1
Source: https://github.com/yenchenlin/nerf-pytorch/issues/42
"""

import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    torch.autograd.set_detect_anomaly(True)  # culprit
    model = DDP(nn.Sequential(Net(0.01), *(nn.Tanh() for _ in range(150))))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for steps in (100, 10):
        started = time.monotonic()
        for x in make_loader(steps):
            update(optimizer, model(x).square().mean())
        print(f"anomaly mode {torch.is_anomaly_enabled()}: {(time.monotonic() - started) / steps * 1000:.0f} ms a step")
        torch.autograd.set_detect_anomaly(False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
