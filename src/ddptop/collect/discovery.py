"""Finds this user's training jobs on this host."""

from __future__ import annotations

from . import jobs


def find(wanted: str | None) -> jobs.Job:
    return find_all(wanted)[0]


def find_all(wanted: str | None) -> list[jobs.Job]:
    """The parts of the job that `wanted` names, each with a runtime folder in which a collector can start."""
    return jobs.choose(jobs.running(), wanted)
