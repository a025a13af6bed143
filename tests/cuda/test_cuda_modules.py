"""Modules and regions on CUDA, where the host runs far ahead and only device time tells them apart."""

import pytest
from cuda_jobs import HERE, assert_probe_held
from harness import finding, forking

JOB = HERE.parent / "inside" / "layered_job.py"
pytestmark = pytest.mark.gpu(count=2, stand_in=True)


@pytest.mark.parametrize(("flags", "prefix"), [((), "module."), (("fsdp",), "")], ids=["ddp", "fsdp2"])
def test_each_module_has_the_time_of_its_kernels(sandbox, flags, prefix):
    report = sandbox.record(forking(JOB, "cuda", "slow", *flags))
    assert_probe_held(report)
    true_ms = {"head": (10, 20), "blocks.0.attention": (6, 12), "blocks.1.mlp": (63, 6), "blocks.3.attention": (6, 18)}
    modules = {each["name"]: each for each in report["ranks"][1]["modules"]}
    for name, times_ms in true_ms.items():
        own = modules[prefix + name]
        assert (1000 * own["forward_s"], 1000 * own["backward_s"]) == pytest.approx(times_ms, abs=3), name
    assert finding(report, "slow-compute")["evidence"]["module"] == f"{prefix}blocks.1.mlp"
    loss = next(each for each in report["ranks"][1]["regions"] if each["name"] == "loss")
    assert loss["seconds"] / loss["timed"] == pytest.approx(0.106, rel=0.2)
