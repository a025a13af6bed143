"""The stand-in's own checks, which need no ddptop. On real GPUs they show whether it is like them."""

from pathlib import Path

import pytest
from harness import python, torchrun

HERE = Path(__file__).parent


def assert_all_pass(done, script):
    checks = [line[4:].partition("(")[0] for line in script.read_text().splitlines() if line.startswith("def check_")]
    assert done.returncode == 0, done.stderr
    assert [line[3:] for line in done.stdout.splitlines() if line.startswith("ok ")] == checks


@pytest.mark.gpu(count=2)
def test_cuda(sandbox):
    assert_all_pass(sandbox.call(python(HERE / "smoke.py")), HERE / "smoke.py")


@pytest.mark.gpu(count=3)
def test_nccl(sandbox):
    assert_all_pass(sandbox.call(torchrun(3, HERE / "smoke_nccl.py")), HERE / "smoke_nccl.py")
