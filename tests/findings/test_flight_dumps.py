"""Flight-recorder dumps of two real 16-rank NCCL jobs, and dumps that are not what they should be."""

import json
import os
import pickle

import pytest
from harness import warnings_of

JOBS = [("lock_gil_1st", [9, 14], "frozen"), ("gpu_error_1st", [12, 14], "device is stuck")]


@pytest.mark.parametrize(("job", "culprits", "said"), JOBS)
def test_the_stalled_ranks_and_no_others_are_named_from_pickles_and_from_json(
    sandbox, reference_data, job, culprits, said
):
    folder = reference_data / "nvml" / "flight-recorder" / job
    assert f"Fault ranks: {culprits}" in (folder / "fault_injection.log").read_text()
    (as_json := sandbox.folder / "json").mkdir()
    for path in folder.glob("_dump_*"):
        (as_json / f"{path.name}.json").write_text(json.dumps(pickle.loads(path.read_bytes())), "utf-8-sig")
    for report in map(sandbox.report, (folder, as_json)):
        (found,) = warnings_of(report)
        assert (found["code"], found["cause"], found["ranks"]) == ("hang", "missing-rank", culprits)
        assert said in found["summary"]
        assert (report["job"]["world_size"], report["ranks"][0]["steps"], found["evidence"]["hung_for_s"]) == (
            16,
            None,
            None,
        )
    assert "Hung when the dumps were written" in sandbox.ddptop("replay", folder, "--once").stdout


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def dump(*pending):
    entries = [{"process_group": ("0", ""), "profiling_name": f"nccl:{op}", "collective_seq_id": 7} for op in pending]
    return pickle.dumps({"pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": entries})


def test_no_pickle_runs_code(sandbox):
    (sandbox.folder / "rank_0").write_bytes(pickle.dumps({"pg_config": Hostile()}))
    done = sandbox.ddptop("report", "./rank_0")
    assert (done.returncode, "only plain data" in done.stderr, (sandbox.folder / "ran").exists()) == (2, True, False)


@pytest.mark.parametrize(
    ("second", "verdict"),
    [(dump(), ("missing-rank", [1])), (dump("broadcast"), ("mismatched-collective", [0, 1])), (dump()[:9], (None, []))],
    ids=["absent", "in another", "cut short"],
)
def test_a_rank_is_blamed_only_if_its_dump_can_be_read(sandbox, second, verdict):
    (folder := sandbox.folder / "dumps").mkdir()
    (folder / "rank_0").write_bytes(dump("all_reduce"))
    (folder / "rank_1").write_bytes(second)
    assert [(each["cause"], each["ranks"]) for each in sandbox.report(folder)["findings"]] == [verdict]
