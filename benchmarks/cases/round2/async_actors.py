"""Symptom: None; slow simulators run in threads, and each rollout is trained on four times.
Right answer: Nothing is wrong. The next rollout is ready before the learner needs it, and
several epochs over one rollout are part of the algorithm.
Kind: healthy
Ranks: none
"""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class Critic(nn.Sequential):
    def forward(self, states):
        time.sleep(0.03)
        return super().forward(states).squeeze(1)


def play_episode(seed):
    rng = np.random.default_rng(seed)
    time.sleep(rng.uniform(0.05, 0.09))  # The simulator's reply.
    return torch.from_numpy(rng.standard_normal((12, 6), dtype=np.float32))


def rollouts(pool, rank, count):
    def launch(index):
        return [pool.submit(play_episode, (rank, index, actor)) for actor in range(4)]

    pending = launch(0)
    for index in range(1, count + 1):
        states = torch.cat([episode.result() for episode in pending])
        pending = launch(index)
        yield states, -states.abs().mean(1)


def main():
    dist.init_process_group("gloo")
    critic = Critic(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))
    critic = nn.parallel.DistributedDataParallel(critic)
    optimizer = torch.optim.Adam(critic.parameters())
    with ThreadPoolExecutor(4) as pool:
        for states, returns in rollouts(pool, dist.get_rank(), 95):
            for _ in range(4):
                optimizer.zero_grad()
                nn.functional.mse_loss(critic(states), returns).backward()
                optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
