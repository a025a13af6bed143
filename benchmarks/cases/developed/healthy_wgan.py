"""A healthy job: a WGAN with two DDP models and two optimizers, and five critic steps for each generator step.
Right answer: no warning.
Kind: healthy
Ranks: none
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from toy import Net, make_loader, update


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    generator, critic = DDP(nn.Sequential(Net(0.015), nn.Linear(1, 16))), DDP(Net(0.015))
    generator_optimizer = torch.optim.RMSprop(generator.parameters(), lr=1e-4)
    critic_optimizer = torch.optim.RMSprop(critic.parameters(), lr=1e-4)
    for step, real in enumerate(make_loader(160, num_workers=1), start=1):
        with torch.no_grad():
            fake = generator(torch.randn(8, 16))
        update(critic_optimizer, critic(fake).mean() - critic(real).mean())
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.01, 0.01)
        if step % 5 == 0:
            update(generator_optimizer, -critic(generator(torch.randn(8, 16))).mean())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
