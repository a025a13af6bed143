"""Symptom: the job waits for data although making a sample costs almost nothing.
Right answer: each batch crosses from the worker as hundreds of tiny tensors, with a file descriptor for each.
Pack them in collate_fn; more workers will not help. All ranks.
Kind: input
Ranks: 0 1
Source: https://github.com/roboflow/rf-detr/pull/1399
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset
from toy import Net, update


class Detections(Dataset):
    def __len__(self):
        return 16 * 60

    def __getitem__(self, index):
        return {f"field{n}": torch.randn(16) for n in range(7)}  # culprit


def main():
    dist.init_process_group("gloo")
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for samples in DataLoader(Detections(), batch_size=16, num_workers=2, collate_fn=list):  # culprit
        x = torch.stack([sample["field0"] for sample in samples])
        update(optimizer, model(x).square().mean())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
