"""Starts this folder's jobs, and reads what the stand-in says that they did."""

import re
from pathlib import Path

import truth
from harness import finding, forking, warnings_of

HERE = Path(__file__).parent
PLANTED, LOOPS = HERE / "planted.py", HERE / "loops.py"


def planted(flags=""):
    return forking(PLANTED, *flags.split())


def loop(scenario):
    return forking(LOOPS, scenario)


def verdict(report):
    return [(f"{each['code']}/{each['cause']}", each["ranks"]) for each in warnings_of(report)]


def line(found):
    return found["where"] and found["where"]["line"]


def announced(log):
    return re.findall(r"^ddptop: (?:warning|critical) (\S+?):? ", log, re.MULTILINE)


def assert_probe_held(report):
    assert not [notice for notice in report["notices"] if notice.startswith("Probe")]
    assert {rank["clock"] for rank in report["ranks"]} == {"cuda"}


def hung(sandbox, command, settled=lambda found: True):
    """The report and its hang, once that is named."""
    sandbox.start(command)
    report = sandbox.report_when(lambda report: (found := finding(report, "hang")) and settled(found), what="the hang")
    assert_probe_held(report)
    return report, finding(report, "hang")


def true_seconds(sandbox, output):
    """By rank: what its GPU did, by activity, in the window that the job printed."""
    spans = truth.read(sandbox.env["VGPU_DIR"])
    windows = [map(int, each) for each in re.findall(r"window (\d+) (\d+) (\d+) (\d+)", output)]
    return {
        rank: truth.seconds([span for key, own in spans.items() if key[0] == pid for span in own], since_ns, until_ns)
        for rank, pid, since_ns, until_ns in windows
    }


def tell_nvml(sandbox, gpu, xid=None):
    """Have the stand-in's driver report an Xid, or else a double-bit ECC error."""
    with open(Path(sandbox.env["VGPU_DIR"], "events"), "a") as events:
        print(gpu, *((2, 0) if xid is None else (8, xid)), file=events)
