"""A hang: every rank is in the same gradient exchange, which never ends, as when a link goes down."""

import dataclasses
import threading

import torch
import torch.distributed as dist
from torch import Tensor
from toy_data import RandomImages, shared_loader
from toy_models import Offloaded
from training_loop import distribute, join, parse_options, train


@dataclasses.dataclass
class Link:
    timeout_s: float
    exchanges_left: int = 60


def exchange(link: Link, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    link.exchanges_left -= 1
    work = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
    if link.exchanges_left >= 0:
        return work.get_future().then(lambda done: done.value()[0])
    lost = torch.futures.Future()
    timeout = threading.Timer(link.timeout_s, lost.set_exception, [TimeoutError("the link is down")])
    timeout.daemon = True
    timeout.start()
    return lost


def main() -> None:
    job = join(parse_options(__doc__))
    model = distribute(job, Offloaded())
    model.register_comm_hook(Link(job.timeout_s), exchange)
    train(job, model, shared_loader(job, RandomImages()))


if __name__ == "__main__":
    main()
