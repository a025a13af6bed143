"""Finds this user's training jobs on this host."""

from __future__ import annotations

from . import jobs


def find(wanted: str | None) -> jobs.Job:
    """The job that `wanted` names, with a runtime folder in which a collector can start."""
    return jobs.choose(jobs.running(), wanted)
