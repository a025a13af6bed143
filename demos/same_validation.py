"""Every rank prints the same accuracy, because the validation loader has no DistributedSampler."""

import torch
from torch.utils.data import DataLoader
from toy_data import BATCH, RandomImages, share, shared_loader
from toy_models import small_cnn
from training_loop import distribute, join, parse_options, train


def main() -> None:
    job = join(parse_options(__doc__, fix="give the validation loader a DistributedSampler"))
    model = distribute(job, small_cnn())
    held_out = RandomImages(count=80 * BATCH, seed=1)
    sampler = share(job, held_out) if job.fixed else None
    validation = DataLoader(held_out, BATCH, sampler=sampler, num_workers=1, persistent_workers=True)

    @torch.no_grad()
    def validate() -> None:
        model.eval()
        right = seen = 0
        for images, labels in validation:
            right += (model(images.to(job.device)).argmax(dim=1).cpu() == labels).sum().item()
            seen += len(labels)
        model.train()
        print(f"rank {job.rank}: accuracy {right / seen:.2%} on {seen} images\n", end="", flush=True)

    loader = shared_loader(job, RandomImages(count=60 * BATCH * job.world_size))
    train(job, model, loader, after_epoch=validate)


if __name__ == "__main__":
    main()
