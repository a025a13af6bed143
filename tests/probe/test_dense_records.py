"""Reading a ring as an array gives the spans that reading it record by record gives."""

import os
import random

import pytest

from ddptop.node import dense_records
from ddptop.node.probed import ProbedRank
from ddptop.node.suspensions import Suspensions
from ddptop.probe.timer import Timer
from ddptop.wire import codes, ring


def write(timer, rng, seqs):
    """A step of three groups, with launches, waits that follow at once or later, pauses and other operations."""
    for _ in range(rng.randrange(300)):
        group = rng.choice([1, 1, 1, 2, 3])
        seqs[group] += 1
        op = "broadcast" if rng.random() < 0.01 else "all_reduce"
        timer.set_sync((group, seqs[group], codes.OPS.index(op), 64 * group, 0))
        for synced in rng.choice([[1], [1], [codes.LAUNCH, 1], [codes.LAUNCH]]):
            phase = codes.HOST if rng.random() < 0.02 else codes.FORWARD
            timer.advance(phase, timer.through_ns + rng.choice([9_000, 200_000, 900_000, 4_000_000]), None)
            close = bytearray(timer.close_of(timer.counts_now(), timer.sync))
            close[8 * (ring.SYNCED - ring.STEPS)] = synced
            timer.advance(codes.BLOCKED, timer.through_ns + rng.randrange(90_000), bytes(close))
    timer.steps += 1
    timer.advance(codes.OPTIMIZER, timer.through_ns + 50_000, timer.close_of(timer.counts_now(), (0,) * 5))


def spans_of(folder, seed):
    folder.mkdir()
    rng, timer, seqs, spans = random.Random(seed), Timer(), dict.fromkeys((1, 2, 3), 0), []
    timer.reset_timer()
    timer.open_timer(ring.RingWriter(str(folder), ring.RANK))
    timer.start_timer()
    rank = ProbedRank(os.getpid(), str(folder), Suspensions())
    for step in range(40):
        write(timer, rng, seqs)
        if step % 2:
            rank.poll()
            spans += (tick := rank.tick(0, timer.through_ns, False)).spans
    rank.close()
    return spans, tick.entered


@pytest.mark.parametrize("seed", range(4))
def test_they_are_the_same(tmp_path, monkeypatch, seed):
    stretches, real = [], dense_records._stretch
    monkeypatch.setattr(dense_records, "_stretch", lambda *arrays: stretches.append(real(*arrays)) or stretches[-1])
    spans, entered = spans_of(tmp_path / "arrays", seed)
    monkeypatch.setattr(dense_records, "_WORTH_AN_ARRAY", 1 << 20)
    true_spans, true_entered = spans_of(tmp_path / "singly", seed)
    assert len(stretches) > 50 and sorted(entered) == sorted(true_entered)
    assert sorted(spans, key=repr) == sorted(true_spans, key=repr)
