"""A long kernel makes the launch queue fill. A second thread must still get turns until that kernel ends."""

import threading
import time

import torch
from gpu_time import keep_busy, take_gpu

take_gpu(0)
model, inputs = torch.nn.Linear(1, 1).cuda(), torch.ones(1).cuda()
passed, turns = torch.cuda.Event(), []


def count_turns():
    time.sleep(1)
    while not passed.query():
        turns.append(time.sleep(0.01))


model(inputs), inputs.add_(1)
keep_busy(4000), passed.record()
(thread := threading.Thread(target=count_turns)).start()
model(inputs)
for _ in range(3000):
    inputs.add_(1)
thread.join()
assert turns
