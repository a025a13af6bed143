"""The hang rules on two real 16-rank NCCL jobs, told by their flight recorders as the probe would tell them."""

import json
import pickle

import pytest

from ddptop.collect.frames import op_of
from ddptop.findings.diagnose import diagnose
from ddptop.model.model import Model
from ddptop.wire import codes
from ddptop.wire.ranges import to_ranges
from ddptop.wire.samples import Flight, Group, JobFacts, Now, RankFacts, RankTick, Span, Sync, Tick

STALLED_US = 180_000_000  # the dumps were written at the timeout


class PlainUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        raise pickle.UnpicklingError(f"{module}.{name}")


def read(path):
    with open(path, "rb") as file:
        return PlainUnpickler(file).load()


def findings_of(folder):
    dumps = [read(folder / f"_dump_{rank}") for rank in range(16)]
    warm = Tick("node", 1, job=JobFacts("dumps"))
    stalled = Tick("node", STALLED_US + 1_000_000)
    for rank, dump in enumerate(dumps):
        groups = [
            Group(int(name) + 1, name, to_ranges(json.loads(config["ranks"])), "nccl")
            for name, config in dump["pg_config"].items()
        ]
        calls = [
            Sync(int(each["process_group"][0]) + 1, each["collective_seq_id"], op_of(each["profiling_name"]))
            for each in dump["entries"]
            if not each["is_p2p"]
        ]
        oldest = [call for index, call in enumerate(calls) if call.group not in (each.group for each in calls[:index])]
        warm.facts.append(RankFacts(rank, world_size=16, clock="cuda", groups=groups))
        warm.ranks.append(RankTick(rank, 3, 3, [Span((0, 0, 0, 1000), 1, 1)] * 3))
        stalled.ranks.append(
            RankTick(rank, 3, 3, now=Now(codes.FORWARD, STALLED_US, (0,), calls[-1] if calls else None))
        )
        stalled.flights.append(Flight(rank, oldest))
    model = Model()
    for tick in (warm, stalled):
        model.apply(tick)
    return diagnose(model.snapshot()).findings


@pytest.mark.parametrize(
    ("job", "culprits", "said"), [("lock_gil_1st", [9, 14], "frozen"), ("gpu_error_1st", [12, 14], "device is stuck")]
)
def test_the_stalled_ranks_and_no_others_are_named(reference_data, job, culprits, said):
    folder = reference_data / "nvml" / "flight-recorder" / job
    assert f"Fault ranks: {culprits}" in (folder / "fault_injection.log").read_text()
    (found,) = [each for each in findings_of(folder) if each.reaches("warning")]
    assert (found.name, found.ranks) == ("hang/missing-rank", culprits)
    assert said in found.summary
