"""Symptom: With a full replay buffer, updates take several times as long as they should.
Right answer: Drawing indices without replacement permutes the whole buffer for each batch.
Drawing with replacement fixed it.
Kind: input
Ranks: 0 1
Source: https://github.com/sdpkjc/abcdrl/pull/31
"""

import copy
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn


class ReplayBuffer:
    def __init__(self, size):
        self.size = size
        self.obs = np.random.randint(0, 255, (size, 4), dtype=np.uint8)
        self.actions = np.random.randint(0, 3, size, dtype=np.uint8)
        self.rewards = np.random.rand(size).astype(np.float32)

    def states(self, rows):
        return torch.from_numpy(self.obs[rows % self.size]) / 255

    def sample(self, count):
        rows = np.random.choice(self.size, size=count, replace=False)  # culprit
        actions = torch.from_numpy(self.actions[rows]).long()
        rewards = torch.from_numpy(self.rewards[rows])
        return self.states(rows), actions, rewards, self.states(rows + 1)


class QNetwork(nn.Sequential):
    def forward(self, obs):
        time.sleep(0.015)
        return super().forward(obs)


class Agent:
    def __init__(self):
        net = QNetwork(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3))
        self.online = nn.parallel.DistributedDataParallel(net)
        self.target = copy.deepcopy(net)
        self.optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)

    def learn(self, obs, actions, rewards, next_obs):
        with torch.no_grad():
            goal = rewards + 0.99 * self.target(next_obs).amax(1)
        value = self.online(obs).gather(1, actions[:, None]).squeeze(1)
        self.optimizer.zero_grad()
        nn.functional.smooth_l1_loss(value, goal).backward()
        self.optimizer.step()


dist.init_process_group("gloo")
np.random.seed(dist.get_rank())
agent, buffer = Agent(), ReplayBuffer(2_000_000)
for update in range(90):
    batch = buffer.sample(32)  # culprit
    agent.learn(*batch)
    if update % 50 == 49:
        agent.target.load_state_dict(agent.online.module.state_dict())
dist.destroy_process_group()
