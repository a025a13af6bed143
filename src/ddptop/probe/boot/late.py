"""Loads ddptop's probe into a process that is running already. It is run by its path, never imported."""

import os
import runpy

_HERE = os.path.dirname(os.path.abspath(__file__))


def load(job_folder: str) -> None:
    """The variables also reach the processes that this one starts from now on."""
    os.environ["DDPTOP_JOB_DIR"] = job_folder
    path = os.environ.get("PYTHONPATH", "")
    if _HERE not in path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_HERE, path)))
    runpy.run_path(os.path.join(_HERE, "sitecustomize.py"))
