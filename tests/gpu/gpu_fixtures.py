"""Builds the stand-in NVML library whose every field can be set, or made to fail."""

import subprocess
from pathlib import Path

from harness import needs
from stand_in_driver import Driver

HERE = Path(__file__).parent


def build_driver(folder, count, old=False):
    needs("cc")
    folder.mkdir(parents=True, exist_ok=True)
    options = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old]
    subprocess.run(["cc", *options, "-o", folder / "libnvidia-ml.so.1", HERE / "stand_in_nvml.c"], check=True)
    return Driver(folder / "state", folder, count)
