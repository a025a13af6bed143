"""Fixtures for the tests that need a stand-in driver or the simulated device."""

import subprocess
from pathlib import Path

import pytest
from stand_in_driver import Driver

HERE = Path(__file__).parent
SIMULATED_JOB = HERE / "simulated_job.py"


def build_driver(folder, count, old=False):
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old]
    subprocess.run(["cc", *options, "-o", folder / "libnvidia-ml.so.1", HERE / "stand_in_nvml.c"], check=True)
    return Driver(folder / "state", folder, count)


def cpu_build_only():
    from importlib.metadata import distributions

    has_cuda = any("libtorch_cuda" in file.name for each in distributions(name="torch") for file in each.files or ())
    return pytest.mark.skipif(has_cuda, reason="the simulated device fits under a CPU build of torch")
