"""Checks the stand-in's NCCL. Run it under torchrun, with 2 ranks or more. It needs no ddptop."""

import os

import torch
import torch.distributed as dist

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
MS = torch.cuda.get_device_properties(RANK).clock_rate  # cycles


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def check_collectives_move_data():
    dist.all_reduce(total := on_gpu(RANK + 1.0))
    assert total.item() == WORLD * (WORLD + 1) / 2
    dist.broadcast(shared := on_gpu(RANK), 1)
    assert shared.item() == 1
    dist.all_gather(parts := [on_gpu(-1) for _ in range(WORLD)], on_gpu(RANK))
    assert [part.item() for part in parts] == list(range(WORLD))
    dist.reduce_scatter(own := on_gpu(-1), [on_gpu(each) for each in range(WORLD)])
    assert own.item() == RANK * WORLD
    dist.all_to_all_single(got := on_gpu(*[-1] * WORLD), on_gpu(*[RANK] * WORLD))
    assert got.tolist() == list(range(WORLD))


def check_sends_go_round_a_ring():
    got, after, before = on_gpu(-1), (RANK + 1) % WORLD, (RANK - 1) % WORLD
    ring = [dist.P2POp(dist.isend, on_gpu(RANK), after), dist.P2POp(dist.irecv, got, before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert got.item() == before


def check_a_subgroup():
    group = dist.new_group([0, 1])
    if RANK < 2:
        dist.all_reduce(total := on_gpu(1), group=group)
        assert total.item() == 2


def check_the_device_waits_and_the_host_does_not():
    start, end, tensor = torch.cuda.Event(True), torch.cuda.Event(True), on_gpu(0.0)
    dist.barrier()
    start.record()
    torch.cuda._sleep(1000 * MS * (RANK == 1))
    dist.all_reduce(tensor)
    end.record()
    assert not end.query()
    end.synchronize()
    assert 800 < start.elapsed_time(end) < 1200


if __name__ == "__main__":
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", device_id=torch.device("cuda", RANK))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            if RANK == 0:
                print("ok", name, flush=True)
    dist.destroy_process_group()
