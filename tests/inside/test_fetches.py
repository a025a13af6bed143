"""The stages of a fetch, against the job's own stopwatch, and the files behind a wait."""

import json
from pathlib import Path

import pytest
from harness import finding, line_of, python

JOB = Path(__file__).with_name("fetching_job.py")


def loader_of(report):
    return report["ranks"] and report["ranks"][0]["loaders"] and report["ranks"][0]["loaders"][0]


@pytest.mark.parametrize("workers", [2, 0])
def test_each_stage_is_within_five_points(sandbox, workers):
    sandbox.start(python(JOB, "stages", workers))
    report = sandbox.report_when(
        lambda report: finding(report, "slow-input") and loader_of(report)["stage_samples"] >= 1500
    )
    watch, stages = json.loads(sandbox.read("watch.json")), {each["name"]: each for each in loader_of(report)["stages"]}
    assert {name: stages[name]["share"] for name in watch} == pytest.approx(
        {name: seconds / sum(watch.values()) for name, seconds in watch.items()}, abs=0.05
    )
    assert stages["Blur"]["where"]["line"] == line_of(JOB, "the blur")
    found = finding(report, "slow-input")
    assert "Blur takes" in found["summary"]
    assert [each["name"] for each in found["evidence"]["top"][:2]] == ["Blur", "read"]


@pytest.mark.parametrize("kind", ["map", "iterable"])
def test_the_slow_shard_is_named(sandbox, kind):
    sandbox.start(python(JOB, "files", kind))
    report = sandbox.report_when(lambda report: "was open" in (finding(report, "slow-input") or {}).get("summary", ""))
    found, loader = finding(report, "slow-input"), loader_of(report)
    assert (found["cause"], "shard-7.bin was open" in found["summary"]) == ("slow-samples", True)
    assert loader["files"][0]["path"] == found["evidence"]["files"][0]["path"] == str(sandbox.folder / "shard-7.bin")
    assert str(sandbox.folder).startswith(loader["mounts"][0]["mount"].partition(" (")[0])
