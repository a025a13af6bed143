"""`ddptop doctor`, on this host as it is and with things taken from it."""

import re
import sys

import pytest

from ddptop.doctor.self_test import Claim, Figure, Outcome


def outcomes(text):
    return {
        name.strip(): outcome for outcome, name in re.findall(r"^(ok|limited|missing) +(.{18})", text, re.MULTILINE)
    }


def test_the_self_test_sets_measured_beside_planted(sandbox):
    done = sandbox.ddptop("doctor", "--self-test", env={"CUDA_VISIBLE_DEVICES": ""})
    assert [outcomes(done.stdout)[name] for name in ("runtime folder", "stacks", "torch")] == ["ok"] * 3
    rows = re.findall(r"^ +(\d) +(\w+) +([\d.]+) +([\d.]+) +(ok|OFF)$", done.stdout, re.MULTILINE)
    measured = {(int(rank), part): float(ms) for rank, part, _, ms, _ in rows}
    # A loaded machine makes any delay longer, and may fail the self-test. It makes none shorter.
    assert len(measured) == 10 and measured[1, "data_wait"] >= 60 > measured[0, "data_wait"]
    assert min(measured[0, "compute"], measured[1, "compute"]) >= 80
    assert re.search(r"starved rank +1 +1 +ok", done.stdout) and re.search(r"steps +24 +24 +ok", done.stdout)
    assert done.returncode == ("OFF" in done.stdout)


@pytest.mark.parametrize(("measured_ms", "found", "passed"), [(64, "1", True), (75, "1", False), (60, "0", False)])
def test_a_wrong_figure_or_a_wrong_rank_fails_it(measured_ms, found, passed):
    outcome = Outcome([Figure(1, "data_wait", 60, measured_ms, 180)], [Claim("starved rank", "1", found)], [])
    assert outcome.passed == passed


def test_what_is_missing_comes_with_its_remedy(sandbox):
    spy = sandbox.folder / "py-spy"
    spy.write_text("#!/bin/sh\necho 'Permission Denied' >&2; exit 1\n")
    spy.chmod(0o755)
    (sandbox.folder / "torch.py").write_text("raise ImportError('libcudart is gone')")
    broken = {"DDPTOP_PY_SPY": str(spy), "DDPTOP_RUNTIME_DIR": "/proc/none", "PYTHONPATH": str(sandbox.folder)}
    done = sandbox.call([sys.executable, "-m", "ddptop", "doctor", "--self-test"], env={**broken, "PATH": ""})
    found, text = outcomes(done.stdout), " ".join(done.stdout.split())
    assert [found[name] for name in ("runtime folder", "stacks", "torch")] == ["missing", "limited", "missing"]
    assert all(each in text for each in ("Set DDPTOP_RUNTIME_DIR", "py-spy may not read", "libcudart is gone"))
    assert (done.returncode, "the self-test needs torch" in done.stderr) == (2, True)
