"""Recordings in each released format, with the report that the release gave. Neither may ever be changed."""

import gzip
import json
import re
import sys

import pytest
from harness import FIXTURES

from ddptop.feed.cursor import Cursor
from ddptop.feed.opening import open_recording
from ddptop.findings.diagnose import diagnose
from ddptop.present.report_json import report

NAMES = ["format-1", *(f"format-1.0/{each}" for each in ("plain", "killed", "thinned", "two-nodes"))]
NAMES += [f"format-2.0/{each}" for each in ("plain", "killed", "thinned", "two-nodes", "cuda")]
NAMES += [f"format-2.1/{each}" for each in ("pauses", "stalls", "leak")]
NAMES += [f"format-2.2/{each}" for each in ("cuda", "two-nodes")]
_WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, pynvml=None); from ddptop.cli.main import main; main()"
# A later model may draw the line between waiting and transfer a little differently, and predict another cost.
_ESTIMATES = {
    "comm": 0.01,
    "peer_wait": 0.01,
    "caused_wait_s": 0.01,
    "cost": 0.01,
    "started_at": 0.01,
    "updated_at": 0.01,
    # The offset between two nodes' clocks is estimated again.
    **dict.fromkeys(("wall", "start_up", "training", "tear_down"), 0.001),
}


def released(name):
    (path,) = FIXTURES.glob(f"{name}.json*")
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def assert_holds(found, wanted, name=""):
    """Fields may be added, and sentences reworded."""
    if isinstance(wanted, dict):
        for key in wanted.keys() - {"summary", "fix", "overhead"}:  # the last was a guess from constants
            assert_holds(found[key], wanted[key], key)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_holds(*pair, name)
    elif name == "notices":
        assert re.findall(r"\d+", found) == re.findall(r"\d+", wanted)
    else:
        assert found == (pytest.approx(wanted, abs=_ESTIMATES[name]) if name in _ESTIMATES else wanted), name


def end_of(folder):
    cursor = Cursor(open_recording(folder))
    cursor.seek_end()
    return report(diagnose(cursor.snapshot()), cursor.archive.notices)


@pytest.mark.parametrize("name", NAMES)
def test_it_gives_the_report_that_it_gave_when_it_was_made(name):
    wanted = released(name)
    if name == "format-1.0/plain":  # the release counted five gaps of some 25 ms among the job's 41 calls of 250 ms
        wanted["findings"][0]["evidence"].update(pauses=41, paused_s=10.31)
    if name == "format-1.0/two-nodes":  # it spread the time of 463 steady steps over all 465
        wanted["findings"][0]["evidence"].update(ms_per_step=72.5, typical_ms_per_step=32.0)
    if name == "format-2.2/two-nodes":  # as with its wall time, the offset between the clocks is estimated again
        wanted["job"]["attempts"][0]["seconds"] = pytest.approx(wanted["job"]["attempts"][0]["seconds"], abs=0.001)
    found = end_of(FIXTURES / name)
    if name == "format-1.0/plain":  # and it had no rule for steps that grow, as these do from 46 to 66 ms
        assert found["findings"].pop()["code"] == "slowing-down"
    if name.endswith("/killed"):  # and neither release said that this recording has no end
        assert found["findings"].pop(0)["cause"] == "cut-short"
    assert_holds(found, wanted)


@pytest.mark.parametrize(("name", "summaries"), [("format-1.0/thinned", 2), ("format-2.0/thinned", 1)])
def test_thinned_time_has_its_totals_and_its_finding(name, summaries):
    cursor = Cursor(open_recording(FIXTURES / name))
    seen = []
    while cursor.step() and cursor.at_us < cursor.archive.whole_from_us():
        seen.append(report(diagnose(cursor.model.snapshot())))
    assert len(seen) >= summaries
    for moment in seen:
        first = moment["findings"][0]
        assert (first["cause"], first["ranks"], first["where"]["line"]) == ("slow-samples", [1], 25)
        assert 0.3 < first["cost"] < 0.7
        assert all(
            rank["seconds"]["total"] > 0.6 * (moment["job"]["updated_at"] - moment["job"]["started_at"])
            for rank in moment["ranks"]
        )


@pytest.mark.parametrize(
    "name", ["format-1.0/plain", "format-1.0/two-nodes", "format-2.0/plain", "format-2.0/cuda", *NAMES[-5:-1]]
)
def test_its_states_alone_give_those_figures_too(name, monkeypatch):
    monkeypatch.setattr("ddptop.feed.summaries._REBUILT_US", 0)
    assert_holds(end_of(FIXTURES / name), {part: released(name)[part] for part in ("ranks", "findings")})


def test_replay_needs_neither_torch_nor_nvml(sandbox):
    done = sandbox.call([sys.executable, "-c", _WITHOUT_TORCH, "replay", FIXTURES / NAMES[0], "--at", "20s"])
    assert (done.returncode, done.stderr) == (0, "")
    assert "PAUSED" in done.stdout and "Rank 1 waits for data" in done.stdout
