"""One node of a 16-rank mesh. Each of its 8 ranks makes RATE collectives a second in the node, and 50 across nodes.

    python dense_job.py RATE

No two cores could carry those, so the ranks go through the probe's own timer and ring, and send nothing.
"""

import sys
import time

import torch

from ddptop.probe.rank import rank
from ddptop.wire.codes import BACKWARD, BLOCKED, DATA, FORWARD, HOST, OPS, OPTIMIZER

RANKS = 8
STEP_S = 0.5
LAYERS = 25  # each has one collective across nodes


def collective(group: int, seq: int, op: str, phase: int) -> None:
    rank.set_sync((group, seq, OPS.index(op), 1 << 24, 0))
    rank.switch(BLOCKED)
    rank.end_span(phase, True)


def train(number: int, rate: int) -> None:
    rank.after_fork()
    rank.start()
    within = {"key": 1, "name": "tp", "ranks": [(0, RANKS - 1)]}
    across = {"key": 2 + number, "name": f"dp{number}", "ranks": [(number, number + RANKS)], "stride": RANKS}
    rank.facts.update(rank=number, world_size=2 * RANKS, joined=True, family="dense", groups=[within, across])
    rank.publish()
    near = far = 0
    while True:
        rank.switch(DATA)
        rank.batches += 1
        rank.end_span(HOST)
        for layer in range(LAYERS):
            rank.switch(phase := FORWARD if layer < LAYERS // 3 else BACKWARD)
            time.sleep(STEP_S / LAYERS - time.monotonic() % (STEP_S / LAYERS))
            for _ in range(round(rate * STEP_S / LAYERS)):
                collective(1, near := near + 1, "all_reduce", phase)
            collective(2 + number, far := far + 1, "all_gather", phase)
        rank.switch(OPTIMIZER)
        rank.steps += 1
        rank.end_span(HOST)
        if rank.steps == 5 and number == 0:
            print("training", flush=True)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, (int(sys.argv[1]),), RANKS, start_method="fork")
