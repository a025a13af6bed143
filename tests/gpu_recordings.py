"""Reads a folder of recordings of the jobs in `benchmarks/gpu_jobs/`."""

import functools
import json

from hardware import BUSY, IDLING, ON_THE_HOST, WASTEFUL
from simulated_jobs import model_of

from ddptop.feed.opening import open_recording
from ddptop.findings.diagnose import diagnose
from ddptop.present.report_json import report

ANSWERS = IDLING | BUSY | WASTEFUL | ON_THE_HOST
FAULTY = [job for job, (name, _) in ANSWERS.items() if name]


def readers(folder):
    """Two functions of a recording's name: for its report by today's rules, and for what its job printed."""

    @functools.cache
    def report_of(name):
        return report(diagnose(model_of(open_recording(folder / name).ticks(0)).snapshot()))

    return report_of, lambda name: json.loads((folder / name / "figures.json").read_text())
