import os
from pathlib import Path

import pytest
from harness import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    box = Sandbox(tmp_path)
    yield box
    box.close()


@pytest.fixture(scope="module")
def module_sandbox(tmp_path_factory):
    """For one job that several tests look at."""
    box = Sandbox(tmp_path_factory.mktemp("sandbox"))
    yield box
    box.close()


@pytest.fixture(scope="session")
def reference_data():
    folder = os.environ.get("DDPTOP_REFERENCE_DATA")
    if not folder:
        pytest.skip("DDPTOP_REFERENCE_DATA does not name the folder of reference traces and NVML captures")
    return Path(folder)
