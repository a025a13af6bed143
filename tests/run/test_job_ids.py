"""The ids that ddptop chooses, under SLURM and torchrun."""

import pytest
from harness import DDPTOP, until

from ddptop.cli.hostlist import slurm_job
from ddptop.launch.identity import identify

TRAIN = ["torchrun", "train.py"]
SLURM = {"SLURM_JOB_ID": "4711"}


def test_each_step_of_an_allocation_is_a_job():
    ids = [identify(TRAIN, None, {**SLURM, "SLURM_STEP_ID": step}).id for step in "012"]
    assert ids == ["train-4711", "train-4711.1", "train-4711.2"]


def test_nodes_with_a_step_each_are_one_job():
    command = ["torchrun", "--nnodes=2", "--master-addr=n1", "train.py"]
    steps = [{**SLURM, "SLURM_STEP_ID": step, "SLURM_STEP_NUM_TASKS": "1"} for step in "34"]
    assert {identify(command, None, each).id for each in steps} == {"train-4711"}


def test_torchruns_variables_count_as_its_options():
    options = ["torchrun", "--nnodes=2", "--node-rank=1", "--rdzv-endpoint=n1:29400", "train.py"]
    variables = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_RDZV_ENDPOINT": "n1:29400"}
    assert identify(TRAIN, None, variables) == identify(options, None, {})
    assert identify(TRAIN, None, {"PET_RDZV_ID": "exp"}).id == "train-exp"


def test_a_task_of_an_array_is_found_by_its_array_id(sandbox, monkeypatch):
    array = {"SLURM_JOB_ID": "4714", "SLURM_ARRAY_JOB_ID": "4711", "SLURM_ARRAY_TASK_ID": "3"}
    sandbox.start(["sleep", "600"], env=array)
    assert sandbox.report("4711_3")["job"]["id"] == "job"
    squeue = sandbox.folder / "squeue"
    squeue.write_text('#!/bin/sh\ncase "$*" in *4711_3*%N) echo "n[1-2]";; *4711_3*%A) echo 4714;; esac\n')
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(sandbox.folder))
    assert slurm_job("4711_3") == ("4714", ["n1", "n2"])


@pytest.mark.parametrize(
    ("options", "folders"), [((), ["sh-4711", "sh-4711-2", "sh-4711-3"]), (("--out", "out"), ["out", "out-2", "out-3"])]
)
def test_runs_of_one_script_in_one_allocation_all_start(sandbox, options, folders):
    for number in range(3):
        sandbox.spawn([*DDPTOP, "run", *options, "--", "sh", "-c", f"touch {number}; sleep 600"], f"run{number}", SLURM)
    until(lambda: all((sandbox.folder / str(number)).exists() for number in range(3)), "all three")
    listed = until(lambda: len(jobs := sandbox.listed()) == 3 and jobs)
    assert sorted(job["recording"].rpartition("/")[2] for job in listed) == folders


def test_later_steps_are_attempts_in_the_same_out_and_a_later_allocation_records_beside_it(sandbox):
    for job, step in (("4711", "0"), ("4711", "1"), ("4720", "0")):
        done = sandbox.ddptop("run", "--out", "out", "--", "true", env={"SLURM_JOB_ID": job, "SLURM_STEP_ID": step})
        assert done.returncode == 0, done.stderr
    assert "recording to out-2" in done.stderr
    assert sandbox.report("out")["job"]["attempt"] == 1
