"""The job's environment: the user's own, and the two variables that load the probe."""

from __future__ import annotations

import os
from pathlib import Path

from ..wire.debug import dropped
from ..wire.runtime import BOOT_FOLDER, JOB_VARIABLE


def as_received() -> dict[str, str]:
    """Python adds LC_CTYPE to its own environment in the C locale. The job must not inherit that."""
    environment = dict(os.environ)
    try:
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    except OSError:
        dropped()
    return environment


def with_probe(environment: dict[str, str], job_folder: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (BOOT_FOLDER, environment.get("PYTHONPATH"))))
    return {**environment, "PYTHONPATH": path, JOB_VARIABLE: job_folder}
