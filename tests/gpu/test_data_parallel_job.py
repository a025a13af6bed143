"""One process on two simulated GPUs, watched while the stand-in driver works, hangs and fails."""

import re

import pytest
from gpu_fixtures import SIMULATED_JOB, build_driver, cpu_build_only
from harness import finding, python

pytestmark = cpu_build_only()


@pytest.fixture(scope="module")
def driver(module_sandbox):
    return build_driver(module_sandbox.folder / "driver", count=4)


@pytest.fixture(scope="module")
def job(module_sandbox, driver):
    driver.set(1, utilization=15, power=74_000, temperature=None)
    process = module_sandbox.start(python(SIMULATED_JOB, "data_parallel"), env=driver.env)
    module_sandbox.report_when(lambda report: finding(report, "data-parallel") and report["ranks"][0]["gpus"])
    yield module_sandbox
    driver.set(2, utilization="hang")  # which must not keep the job from ending
    (module_sandbox.folder / "stop").touch()
    assert process.wait(120) == 0
    assert not (module_sandbox.folder / "violations").exists(), module_sandbox.read("violations")


def test_the_copies_are_timed_beside_the_model(job):
    evidence = finding(job.report("job"), "data-parallel")["evidence"]
    assert evidence["replicate_s"] > evidence["model_s"] > evidence["scatter_s"] > 0


def test_each_gpu_has_a_row(job):
    frame = job.ddptop("attach", "job", "--once", env={"COLUMNS": "80"}).stdout
    assert re.search(r"0 +2 .* 100% +634/700W", frame), frame
    assert re.search(r" 1 .* 15% +74/700W +same process", frame), frame


def test_an_unsupported_field_is_unknown_and_says_why(job):
    report = job.report("job")
    assert [gpu["temperature_c"] for gpu in report["ranks"][0]["gpus"]] == [61, None]
    assert "NVML gives no temperature (Not Supported)." in report["notices"]


def test_the_first_window_on_cuda_warns_of_cupti_before_it_opens(job):
    first, second = (job.ddptop("profile", "job", "--steps", "1") for _ in range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    assert re.match(r"ddptop: Recording 1 step from step \d+\. .*CUPTI", first.stderr)
    assert "CUPTI" not in second.stderr
    report = job.report("job")
    assert any("CUPTI" in notice for notice in report["notices"])
    assert report["ranks"][0]["kernels"] is None, "a trace with no kernels is no idle GPU"


def test_all_else_goes_on_while_nvml_hangs_and_after_it_fails(job, driver):
    steps = job.report("job")["ranks"][0]["steps"]
    driver.set(2, utilization="hang")
    report = job.report_when(lambda report: any("NVML does not answer" in each for each in report["notices"]))
    assert (report["job"]["state"], report["ranks"][0]["steps"] > steps) == ("running", True)
    assert "634/700W" not in job.ddptop("attach", "job", "--once").stdout

    driver.set(2, utilization="!15", power=500_000)
    report = job.report_when(lambda report: report["ranks"][0]["gpus"][0]["power_w"] == 500)
    assert report["ranks"][0]["gpus"][0]["utilization_pct"] is None
    assert not any("does not answer" in each for each in report["notices"])
    assert any("utilisation (GPU is lost)" in each for each in report["notices"])
