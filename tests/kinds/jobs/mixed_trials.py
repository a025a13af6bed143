"""Three trials at once. One is slow to begin, one has a process group, and one ends as soon as it has begun."""

import time

import torch
import torch._dynamo  # the first optimizer would import it, in each trial
import torch.distributed as dist


def train(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for _ in range(steps):
        model(torch.ones(4)).backward()
        optimizer.step()


def trial(number, turn):
    model = torch.nn.Linear(4, 1)
    if number == 0:
        model(torch.ones(4))
        time.sleep(2)
        turn.wait(), turn.wait()
        train(model, 10)
    elif number == 1:
        turn.wait()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        time.sleep(2)
        train(model, 20)
        dist.destroy_process_group()
        turn.wait()
    else:
        turn.wait(), turn.wait()
        with torch.inference_mode():
            for _ in range(30):
                model.eval()(torch.ones(4))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        trial, (torch.multiprocessing.get_context("fork").Barrier(3),), 3, start_method="fork"
    )
