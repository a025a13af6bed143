"""`ddptop report`."""

from __future__ import annotations

import argparse

from ..present.report import dumps, report
from ..present.summary import summary
from .targets import verdict


def run(options: argparse.Namespace) -> int:
    diagnosis, notices = verdict(options.targets, options.attempt, options.hosts, options.via)
    print(dumps(report(diagnosis, notices)) if options.json else summary(diagnosis, notices))
    return int(bool(options.fail_on) and any(each.reaches(options.fail_on) for each in diagnosis.findings))
