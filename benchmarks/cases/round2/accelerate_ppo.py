"""Symptom: PPO freezes without an error after a few updates, and only with several processes.
Right answer: Rank 1 leaves the PPO epochs because its own KL is over the limit, and gathers
statistics while rank 0 is in backward. Averaging the KL over ranks before the test fixed it.
Kind: hang
Ranks: 1
Source: https://github.com/huggingface/trl/pull/254
"""

import time

import torch
from accelerate import Accelerator
from torch import nn


class Policy(nn.Linear):
    def forward(self, states, actions):
        time.sleep(0.03)
        return super().forward(states).log_softmax(-1).gather(1, actions)


class PPOTrainer:
    def __init__(self, target_kl=0.1, epochs=4):
        self.accelerator = Accelerator(cpu=True)
        self.target_kl, self.epochs = target_kl, epochs
        policy = Policy(8, 4)
        optimizer = torch.optim.SGD(policy.parameters(), lr=0.01)
        self.policy, self.optimizer = self.accelerator.prepare(policy, optimizer)

    def step(self, states, actions, advantages):
        with torch.no_grad():
            old = self.policy(states, actions)
        for _ in range(self.epochs):
            shift = self.policy(states, actions) - old
            ratio = shift.exp()
            loss = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            self.optimizer.zero_grad()
            self.accelerator.backward(loss)
            self.optimizer.step()
            kl = shift.detach().square().mean() / 2
            if kl > 1.5 * self.target_kl:  # culprit
                break  # culprit
        return self.accelerator.gather(kl[None]).mean()  # culprit


def rollout(update, rank):
    states = torch.randn(16, 8)
    if (update, rank) == (14, 1):  # An episode far from the usual states.
        states *= 40
    return states, torch.randint(4, (16, 1)), torch.randn(16, 1)


torch.manual_seed(0)
trainer = PPOTrainer()
rank = trainer.accelerator.process_index
torch.manual_seed(1 + rank)
for update in range(80):
    mean_kl = trainer.step(*rollout(update, rank))
    trainer.accelerator.print(f"update {update}: kl {mean_kl:.5f}", flush=True)
trainer.accelerator.end_training()
