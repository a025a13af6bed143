"""A small job in each framework, as its users write them. Rank 1 has the fault at the line that is marked."""

import sys
import time

import forked
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

STEPS = 24


class Tokens(Dataset):
    def __init__(self, slow):
        self.slow = slow

    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        if self.slow and dist.get_rank() == 1:
            time.sleep(0.15)  # slow data
        tokens = torch.randint(32, (8,), generator=torch.Generator().manual_seed(index + 1000 * dist.get_rank()))
        return {"input_ids": tokens, "labels": tokens}


class Block(nn.Linear):
    slow = False

    def forward(self, inputs):
        if self.slow and dist.get_rank() == 1:
            time.sleep(0.15)  # slow forward
        return super().forward(inputs.float())


def loop(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _, batch in zip(range(STEPS), loader, strict=False):
        model(batch["input_ids"]).mean().backward()
        optimizer.step()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.block = Block(8, 1)

        def training_step(self, batch):
            return self.block(batch["input_ids"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1e-4)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    loader = DataLoader(Tokens(slow=True))  # made for Lightning
    trainer.fit(Module(), loader)


def lightning_saves(rank):
    """To a file system that takes 0.2 s for each checkpoint."""
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem
    from lightning.fabric.plugins import TorchCheckpointIO

    class Remote(MemoryFileSystem):
        def _open(self, *args, **kwargs):
            time.sleep(0.2)
            return super()._open(*args, **kwargs)

    fsspec.register_implementation("remote", Remote)
    model = Block(8, 1)
    for step in range(6):
        model(torch.ones(8)).backward()
        if step < 5:
            TorchCheckpointIO().save_checkpoint(model.state_dict(), f"remote://run/{step}.ckpt")


def reshards(rank):
    """What DTensor calls on a GPU, to shard a tensor along another dimension."""
    model = Block(8, 8)
    model.slow = True
    for _ in range(STEPS):
        torch.ops._dtensor.shard_dim_alltoall(model(torch.ones(2, 8)).detach(), 0, 1, dist.group.WORLD.group_name)


def transformers():
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    settings = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=1, num_train_epochs=1,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    Trainer(model, settings, train_dataset=Tokens(slow=True)).train()


def fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = nn.Sequential(Block(8, 8), Block(8, 2)), init_device_mesh("cpu", (2,))
    model[0].slow = True
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    loop(model, DataLoader(Tokens(slow=False)))


def stateful(rank):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(Tokens(slow=True), num_workers=1, multiprocessing_context="fork")
    loop(nn.parallel.DistributedDataParallel(Block(8, 1)), loader)


def groups(rank):
    """Rank 0 shares no group with rank 1: it waits for rank 2, which waits for rank 1."""
    near, far = dist.new_group([1, 2]), dist.new_group([0, 2])
    for batch, _ in zip(DataLoader(Tokens(slow=True)), range(STEPS), strict=False):
        outputs = nn.ReLU()(batch["input_ids"].float())
        for group in (near, far):
            if dist.get_rank(group) >= 0:
                dist.all_reduce(outputs, group=group)
    time.sleep(3 * (rank == 0))  # tear-down, which is nobody's fault
    dist.barrier()


def pipeline(rank):
    model = Block(8, 8)
    model.slow = True
    for _ in range(STEPS):
        activations = torch.ones(8)
        if rank == 0:
            dist.recv(activations, 1)
        outputs = model(activations).detach()
        if rank == 1:
            dist.send(outputs, 0)


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    job() if job in (lightning, transformers) else forked.run(job, 3 if job is groups else 2)
