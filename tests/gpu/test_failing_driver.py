"""A running job, watched while NVML works, hangs and fails."""

import pytest
from gpu_fixtures import build_driver
from harness import JOBS, python
from stand_in_driver import MIB


@pytest.fixture(scope="module")
def driver(module_sandbox):
    return build_driver(module_sandbox.folder / "driver", count=4)


@pytest.fixture(scope="module")
def job(module_sandbox, driver):
    process = module_sandbox.start(python(JOBS / "patient.py", 0), env=driver.env)
    report = module_sandbox.report_when(lambda report: [rank["steps"] > 5 for rank in report["ranks"]] == [True] * 2)
    for gpu, rank in zip((2, 1), report["ranks"], strict=True):
        driver.set(gpu, processes=f"{rank['pid']} {MIB}")
    driver.set(1, temperature=None)
    module_sandbox.report_when(lambda report: any("no temperature" in each for each in report["notices"]))
    yield module_sandbox
    driver.set(2, utilization="hang")  # which must not keep the job from ending
    (module_sandbox.folder / "finish").touch()
    assert process.wait(120) == 0


def test_an_unsupported_field_is_unknown_and_says_why(job):
    report = job.report("job")
    assert [gpu["temperature_c"] for rank in report["ranks"] for gpu in rank["gpus"]] == [61, None]
    assert "NVML gives no temperature (Not Supported)." in report["notices"]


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
